"""Rollout buffers that hand out whole blocks of consecutive steps, each with its forward message."""

import functools
import itertools
import math
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_coherent_lktd.core.chain import with_bias
from sb3_coherent_lktd.core.filter import CHUNK_LENGTH, Message, factorize, working_dtype

#: The size in bytes above which a minibatch refers to each stored excess, and does not copy it.
LARGE_MESSAGE = 2**19


class Blocks(NamedTuple):
    """A minibatch's observations, and the context that its likelihood needs.

    It travels through SB3's ``train`` in the place of the observations, which only the policy reads.
    """

    observations: PyTorchObs  # (steps, ...), block after block, with no padding
    rows: th.Tensor  # (blocks, length): each position's row of ``observations``. Padding repeats a block's last row
    steps: th.Tensor  # (steps,): each row's position in the flattened (blocks, length) grid
    gaussian_actions: th.Tensor  # (blocks, length, actions)
    restarts: th.Tensor  # (blocks, length)
    message_mean: th.Tensor  # one for each block
    message_excess: th.Tensor | list[th.Tensor]
    critic_observations: PyTorchObs | None = None  # (steps, ...), if the critic has steps of its own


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
def _layout(edges: tuple[int, ...], n_envs: int) -> tuple[np.ndarray, ...]:
    """Return the step and the environment of each position in each block, and whether it is real and not padding."""
    blocks, envs = np.divmod(np.arange((len(edges) - 1) * n_envs)[:, None], n_envs)
    starts, stops = np.take(edges, blocks), np.take(edges, blocks + 1)
    times = starts + np.arange((stops - starts).max())
    # Padding comes last in its block, where it cannot change the marginal of a real step.
    return *np.broadcast_arrays(np.minimum(times, stops - 1), envs), times < stops


class CoherentRolloutBuffer(RolloutBuffer):
    """SB3's ``RolloutBuffer``, with the Gaussian actions and one forward message for each block.

    Its arrays keep the (n_steps, n_envs) layout throughout training.
    """

    #: Whether a minibatch's ``returns`` and ``old_values`` are those of single steps, shuffled as in SB3.
    #: Only the actor needs blocks, and a critic learns much more slowly from so few distinct stretches of time.
    shuffle_critic_steps: bool = False
    #: Whether a minibatch's ``advantages`` are standardised by the mean and the spread of the whole rollout.
    normalize_advantage: bool = False

    edges: np.ndarray  # see :func:`block_edges`
    gaussian_actions: th.Tensor  # (n_steps, n_envs, actions)
    restarts: th.Tensor  # (n_steps, n_envs)
    messages: Message | None  # (blocks * n_envs, ...): block b of environment e is at b * n_envs + e

    def reset(self) -> None:
        super().reset()
        self.messages = None

    @th.inference_mode()
    def compute_log_probs(
        self,
        features: th.Tensor,
        means: th.Tensor,
        gaussian_actions: th.Tensor,
        restarts: th.Tensor,
        weight_std: th.Tensor,
        action_std: th.Tensor,
        beta: float,
        edges: np.ndarray,
        message: Message | None,
    ) -> Message:
        """Filter the finished rollout: fill in ``log_probs``, and store the message at the start of each block.

        :param features: (n_steps, n_envs, features)
        :param means: (n_steps, n_envs, actions), the output of the mean weights.
        :param message: The message at the rollout's first step. ``None`` is the prior.
        :return: The message at the next rollout's first step.
        """
        self.edges, self.gaussian_actions, self.restarts = edges, gaussian_actions, restarts
        dtype = working_dtype(features, weight_std, action_std, beta)
        if message is not None:
            dtype = th.promote_types(dtype, message.mean.dtype)
        shape = ((len(edges) - 1) * self.n_envs, *weight_std.shape)
        self.messages = Message(features.new_empty(shape, dtype=dtype), features.new_empty(*shape, shape[-1], dtype=dtype))

        means_by_block, excesses_by_block = (part.split(self.n_envs) for part in self.messages)
        first = Message(means_by_block[0], excesses_by_block[0])
        first.mean[:], first.excess[:] = message or (0, 0)
        message = first

        inputs, residuals = (x.transpose(0, 1).to(dtype) for x in (with_bias(features), gaussian_actions - means))
        stds, restarts = (weight_std.to(dtype), action_std.to(dtype)), restarts.T
        for block, (begin, end) in enumerate(itertools.pairwise(edges.tolist()), start=1):
            for start in range(begin, end, CHUNK_LENGTH):
                steps = slice(start, min(start + CHUNK_LENGTH, end))
                factors = factorize(inputs[:, steps], residuals[:, steps], restarts[:, steps], *stds, beta, *message)
                self.log_probs[steps] = factors.marginal().log_prob().T.cpu().numpy()
                is_stored = steps.stop == end and block < len(means_by_block)
                message = factors.next_message(message, out=excesses_by_block[block] if is_stored else None)
                if is_stored:
                    means_by_block[block].copy_(message.mean)
        return message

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
        normalize = self.normalize_advantage and n_steps > 1
        mean, std = (float(self.advantages.mean()), float(self.advantages.std(ddof=1))) if normalize else (0, 1)
        # Evenly, so that no gradient step rests on a few blocks that were left over.
        for chosen in np.array_split(order, n_batches) if n_batches > 1 else [order]:
            samples = self._get_blocks(chosen)
            if normalize:
                samples = samples._replace(advantages=(samples.advantages - mean) / (std + 1e-8))
            if unused is not None:
                steps, unused = unused[: len(samples.returns)], unused[len(samples.returns) :]
                critic = self._get_steps(*np.divmod(steps, self.n_envs))
                blocks = samples.observations._replace(critic_observations=critic.observations)
                samples = samples._replace(observations=blocks, returns=critic.returns, old_values=critic.old_values)
            yield samples

    def _get_steps(self, times: np.ndarray, envs: np.ndarray) -> Any:
        # SB3 indexes its flattened arrays with one array. A pair does the same for ours.
        return self._get_samples((times, envs))  # type: ignore[arg-type]

    def _get_blocks(self, chosen: np.ndarray) -> Any:
        assert self.messages is not None
        times, envs, real = (part[chosen] for part in _layout(tuple(self.edges.tolist()), self.n_envs))
        samples = self._get_steps(times[real], envs[real])
        if len(self.edges) == 2 and len(chosen) == self.n_envs == 1:  # A2C's usual case, which needs no indexing
            steps = th.arange(self.buffer_size, device=self.device)
            whole = self.gaussian_actions.transpose(0, 1), self.restarts.T, *self.messages
            return samples._replace(observations=Blocks(samples.observations, steps.unsqueeze(0), steps, *whole))
        grid, which, rows, steps = (
            th.from_numpy(index).to(self.device)
            for index in (times * self.n_envs + envs, chosen, real.cumsum().reshape(real.shape) - 1, np.flatnonzero(real))
        )
        mean, excess = self.messages
        is_large = excess.nbytes > LARGE_MESSAGE * len(excess)
        context = Blocks(
            samples.observations,
            rows,
            steps,
            gaussian_actions=self.gaussian_actions.flatten(0, 1)[grid],
            restarts=self.restarts.take(grid),
            message_mean=mean.index_select(0, which),
            message_excess=[excess[index] for index in chosen] if is_large else excess.index_select(0, which),
        )
        return samples._replace(observations=context)


class CoherentDictRolloutBuffer(CoherentRolloutBuffer, DictRolloutBuffer):
    """The same, for Dict observations."""
