"""Rollout buffers that yield blocks of consecutive steps, each with the Kalman filter's forward message at its start."""

import contextlib
import functools
import itertools
import math
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_coherent_lktd.coherent.blocks import Advantages, Blocks
from sb3_coherent_lktd.core.filter import CHUNK_LENGTH, Message, factorize, memory, scaled_inputs, working_dtype

#: If one message's excess covariance is larger than this many bytes, minibatches hold views of it instead of copies.
LARGE_MESSAGE = 2**19


def block_edges(n_steps: int, sequence_length: int | None, batch_size: int | None) -> np.ndarray:
    """Cut one environment's rollout into blocks of nearly equal length.

    :return: (blocks + 1,), the step at which each block starts, and then ``n_steps``.
    """
    length = n_steps
    if sequence_length is not None and batch_size is not None:
        # Whole blocks should fill a minibatch: 48 steps are two blocks of 24, not one of 32.
        length = batch_size // math.ceil(batch_size / sequence_length)
    elif sequence_length is not None:
        length = sequence_length
    n_blocks = math.ceil(n_steps / length)
    return np.arange(n_blocks + 1) * n_steps // n_blocks


@functools.lru_cache(maxsize=4)
def _layout(edges: tuple[int, ...], n_envs: int) -> np.ndarray:
    """Return the step, the environment and a flag that is 0 for padding, for each position in each block."""
    blocks, envs = np.divmod(np.arange((len(edges) - 1) * n_envs)[:, None], n_envs)
    starts, stops = np.take(edges, blocks), np.take(edges, blocks + 1)
    times = starts + np.arange((stops - starts).max())
    # Padding comes last in its block, where it cannot change the marginal of a real step.
    return np.stack(np.broadcast_arrays(np.minimum(times, stops - 1), envs, times < stops))


class CoherentRolloutBuffer(RolloutBuffer):
    """SB3's ``RolloutBuffer``, with the Gaussian actions and one forward message for each block.

    Its arrays keep the (n_steps, n_envs) layout throughout training.
    """

    #: Whether a minibatch's ``returns`` and ``old_values`` come from different steps than its observations
    shuffle_critic_steps: bool = False

    edges: np.ndarray  # see :func:`block_edges`
    gaussian_actions: th.Tensor  # (n_steps, n_envs, actions)
    restarts: th.Tensor  # (n_steps, n_envs)
    beta: float | th.Tensor  # a tensor is (n_steps, n_envs)
    scale: th.Tensor | None  # (n_steps, n_envs), the factor on the weight noise. ``None`` if no episode is bold
    messages: Message | None  # (blocks * n_envs, ...): block b of environment e is at b * n_envs + e

    def reset(self) -> None:
        super().reset()
        self.messages = None
        # The likelihood needs the Gaussian sample, which a Box of integers would round.
        if isinstance(self.action_space, spaces.Box) and self.actions.dtype.kind != "f":
            self.actions = self.actions.astype(np.float32)

    def to_torch(self, array: np.ndarray, copy: bool = True) -> th.Tensor:
        """Convert as in SB3, but let NumPy make the copy, which takes a third of the time for a minibatch."""
        return (
            th.from_numpy(array.copy()).to(self.device)
            if copy and type(array) is np.ndarray
            else super().to_torch(array, copy)
        )

    @contextlib.contextmanager
    def shuffling_critic_steps(self) -> Iterator[None]:
        """Give the critic single steps, shuffled as in SB3, because it learns much more slowly from a few contiguous blocks.

        A minibatch's ``returns`` and ``old_values`` then line up only with the values from ``evaluate_actions``, and not with
        its other fields.
        """
        before, self.shuffle_critic_steps = self.shuffle_critic_steps, True
        try:
            yield
        finally:
            self.shuffle_critic_steps = before

    @th.inference_mode()
    def compute_log_probs(
        self,
        features: th.Tensor,
        means: th.Tensor,
        gaussian_actions: th.Tensor,
        restarts: th.Tensor,
        weight_std: th.Tensor,
        action_std: th.Tensor,
        beta: float | th.Tensor,
        edges: np.ndarray,
        message: Message | None,
        scale: th.Tensor | None = None,
    ) -> Message:
        """Filter the finished rollout: fill in ``log_probs``, and store the message at the start of each block.

        :param features: (n_steps, n_envs, features)
        :param means: (n_steps, n_envs, actions), the output of the mean weights.
        :param action_std: (actions,) or (n_steps, n_envs, actions)
        :param message: The message at the rollout's first step. ``None`` is the prior.
        :return: The message at the next rollout's first step.
        """
        self.edges, self.gaussian_actions, self.restarts = edges, gaussian_actions, restarts
        self.beta, self.scale, self._layout = beta, scale, _layout(tuple(edges.tolist()), self.n_envs)
        dtype = working_dtype(features, weight_std, action_std, beta, scale)
        if message is not None:
            dtype = th.promote_types(dtype, message.mean.dtype)
        size, lengths = weight_std.shape[1], np.diff(edges)
        span = math.inf if isinstance(beta, th.Tensor) else memory(beta, dtype)
        rows = int(span) if span <= lengths.min() <= lengths.max() <= CHUNK_LENGTH and 2 * span < size else None
        # All stored messages share one shape. If the incoming one has another rank, store full matrices.
        stored_rows = rows if message is None or message.excess.shape[2] == rows else None
        if len(lengths) == 1 and message is not None and message.excess.shape[2] == (stored_rows or size):
            self.messages = message = Message(*(part.to(dtype, copy=True) for part in message))
        else:
            shape, ends = (len(lengths) * self.n_envs, len(weight_std)), ((), (stored_rows or size,))
            self.messages = Message(*(features.new_empty(*shape, *end, size, dtype=dtype) for end in ends))
            first = self._stored_message(0)
            first.mean[:], first.excess[:] = (0, 0) if message is None else message if stored_rows else message.dense()
            message = first

        by_step = scaled_inputs(features, scale), gaussian_actions - means, action_std.expand_as(means)
        inputs, residuals, action_std = (x.transpose(0, 1).to(dtype) for x in by_step)
        weight_std, restarts = weight_std.to(dtype), restarts.T
        for block, (begin, end) in enumerate(itertools.pairwise(edges.tolist()), start=1):
            for start in range(begin, end, CHUNK_LENGTH):
                steps = slice(start, min(start + CHUNK_LENGTH, end))
                noise = weight_std, action_std[:, steps], beta[steps].T if isinstance(beta, th.Tensor) else beta
                factors = factorize(inputs[:, steps], residuals[:, steps], restarts[:, steps], *noise, *message)
                self.log_probs[steps] = factors.marginal().log_prob().T.cpu().numpy()
                if steps.stop == end and block < len(lengths):
                    stored = self._stored_message(block)
                    message = factors.next_message(message, stored.excess, stored_rows)
                    stored.mean.copy_(message.mean)
                else:
                    message = factors.next_message(message, rows=rows)
        return message

    def _stored_message(self, block: int) -> Message:
        """Return views of the messages at the start of a block, for all environments."""
        assert self.messages is not None
        return Message(*(part[block * self.n_envs : (block + 1) * self.n_envs] for part in self.messages))

    @th.no_grad()
    def evaluate_log_probs(self, policy: ActorCriticPolicy) -> None:
        """Recompute ``log_probs`` with the policy, for when they differ from the Gaussian's, as with squashed actions."""
        for chosen in np.arange(len(self._layout[0])).reshape(-1, self.n_envs):
            times, envs, real = self._layout[:, chosen]
            samples = self._get_blocks(chosen)
            actions = samples.actions.long().flatten() if isinstance(self.action_space, spaces.Discrete) else samples.actions
            log_probs = policy.evaluate_actions(samples.observations, actions)[1]
            self.log_probs[times[real > 0], envs[real > 0]] = log_probs.cpu().numpy()

    def get(self, batch_size: int | None = None) -> Generator[Any, None, None]:
        """Yield every block once, in random minibatches of at most ``batch_size`` steps but at least one block."""
        if self.messages is None:
            raise ValueError(
                "The buffer holds no complete coherent rollout. A coherent model has to be loaded and trained by its own "
                "class, such as `CoherentPPO.load`. Its `to_plain()` gives a model for the stock class."
            )
        order, n_steps = np.random.permutation(len(self.messages.mean)), self.buffer_size * self.n_envs
        n_batches = 1
        if batch_size is not None and batch_size < n_steps:
            n_batches = math.ceil(len(order) / max(batch_size // np.diff(self.edges).max(), 1))
        unused = np.random.permutation(n_steps) if self.shuffle_critic_steps and n_batches > 1 else None
        moments = (
            th.tensor([self.advantages.mean(), self.advantages.std(ddof=1)], device=self.device) if n_batches > 1 else None
        )
        # Split the blocks evenly, so that no gradient step is based on only a few leftover blocks.
        for chosen in np.array_split(order, n_batches) if n_batches > 1 else [order]:
            samples = self._get_blocks(chosen)
            if moments is not None:
                samples = samples._replace(advantages=samples.advantages.as_subclass(Advantages))
                samples.advantages.rollout = moments
            if unused is not None:
                steps, unused = unused[: len(samples.returns)], unused[len(samples.returns) :]
                critic, history = self._get_steps(*np.divmod(steps, self.n_envs))
                actions = critic.actions.long().flatten() if isinstance(self.action_space, spaces.Discrete) else critic.actions
                samples.actions.history.critic = critic.observations, actions, history
                samples = samples._replace(returns=critic.returns, old_values=critic.old_values)
            yield samples

    def _get_steps(self, times: np.ndarray, envs: np.ndarray) -> tuple[Any, Blocks]:
        """Return SB3's samples, and their history as single steps."""
        # SB3 indexes its flattened arrays with one index array. Ours are not flattened, so they take a pair of arrays.
        samples = self._get_samples((times, envs))  # type: ignore[arg-type]
        if not isinstance(self.action_space, spaces.Box):
            return samples, Blocks(len(times), self.gaussian_actions[times, envs])
        if self.gaussian_actions.dtype == th.float64:  # SB3's samples are cast to float32.
            samples = samples._replace(actions=self.to_torch(self.actions[times, envs]).double())
        return samples, Blocks(len(times))

    def _get_blocks(self, chosen: np.ndarray) -> Any:
        assert self.messages is not None
        times, envs, real = self._layout[:, chosen]
        if real[:, -1].all():
            samples, blocks = self._get_steps(times.ravel(), envs.ravel())
        else:
            samples, blocks = self._get_steps(times[real > 0], envs[real > 0])
            blocks.rows, blocks.steps = self._index(real.cumsum().reshape(real.shape) - 1), self._index(np.flatnonzero(real))
        grid, (mean, excess) = self._index(times * self.n_envs + envs), self.messages
        if len(mean) == 1:
            blocks.message = mean, excess
        else:
            which, is_large = self._index(chosen), excess.nbytes > LARGE_MESSAGE * len(excess)
            excesses = [excess[index] for index in chosen] if is_large else excess.index_select(0, which)
            blocks.message = mean.index_select(0, which), excesses
        blocks.restarts, blocks.beta = self.restarts.view(-1)[grid], self.beta
        if self.scale is not None and isinstance(self.beta, th.Tensor):
            blocks.beta, blocks.scale = self.beta.view(-1)[grid], self.scale.view(-1)[grid]
        return samples._replace(actions=blocks.attach(samples.actions))

    def _index(self, index: np.ndarray) -> th.Tensor:
        return th.as_tensor(index, dtype=th.int64, device=self.device)


class CoherentDictRolloutBuffer(CoherentRolloutBuffer, DictRolloutBuffer):
    """The same, for Dict observations."""
