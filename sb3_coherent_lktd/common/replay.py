"""Sample a replay buffer by position, which SB3's ``sample`` does not expose.

Positions are needed to look up action masks, to compute n-step returns for several n, and to assign each transition to the
same bootstrap members every time.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import PyTorchObs, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

#: The age in steps below which recent transitions are all about equally likely
_FRESH = 30
#: The most attempts to redraw transitions whose next action mask is unknown
_REDRAWS = 20


class Outcome(NamedTuple):
    """The result of following each of n transitions for one step or more. A TD target is ``rewards + discounts * value``."""

    rewards: np.ndarray
    discounts: np.ndarray
    observations: PyTorchObs
    #: (n, actions), true for those that are allowed at ``observations``
    masks: np.ndarray | None = None
    #: The buffer positions and environment indices of the last transition in each return, if the buffer is plain
    places: tuple[np.ndarray, np.ndarray] | None = None


class Batch(NamedTuple):
    observations: PyTorchObs
    #: (n, dimensions): indices for discrete actions, and values scaled to [-1, 1] for a Box
    actions: np.ndarray
    #: An integer that identifies each transition, and is the same whenever that transition is drawn
    identities: np.ndarray
    #: Whether an episode ends there. Time limits count in a plain buffer, and any other buffer's own ``dones`` decide.
    ends: np.ndarray
    outcomes: list[Outcome]
    #: Whether HER relabelled the transitions, so that some lead to states that the agent can never visit
    is_relabelled: bool = False


def each(function: Callable[..., Any], *observations: Any) -> Any:
    """Apply a function to arrays, or key by key to dicts of them."""
    if isinstance(observations[0], dict):
        return {key: function(*(item[key] for item in observations)) for key in observations[0]}
    return function(*observations)


def rows(observations: Any, index: Any) -> Any:
    return each(lambda array: array[index], observations)


def length(observations: Any) -> int:
    return len(next(iter(observations.values())) if isinstance(observations, dict) else observations)


def is_plain(buffer: Any) -> bool:
    """Whether a buffer, or a buffer class, is *plain*: it keeps SB3's sampling, so reading its arrays bypasses no override."""
    cls: Any = buffer if isinstance(buffer, type) else type(buffer)
    readers = ReplayBuffer._get_samples, DictReplayBuffer._get_samples, NStepReplayBuffer._get_samples
    return cls.sample in (ReplayBuffer.sample, DictReplayBuffer.sample) and cls._get_samples in readers


def next_masks(buffer: Any, options: int = 0) -> np.ndarray | None:
    """Return the (steps, envs, options) action masks of each transition's next state. A row of ``False`` means unknown.

    :param options: If it is not 0, a buffer that has no masks is given masks with this many options.
    """
    if options and not hasattr(buffer, "next_action_masks"):
        buffer.next_action_masks = np.ones((buffer.buffer_size, buffer.n_envs, options), bool)
    return getattr(buffer, "next_action_masks", None)


def allowing_unknown(masks: np.ndarray) -> np.ndarray:
    """Allow every action where the mask is unknown."""
    return masks | ~masks.any(-1, keepdims=True)


def sample(
    buffer: ReplayBuffer, size: int, gamma: float, lengths: Sequence[int], env: VecNormalize | None, recent: float = 0.0
) -> Batch:
    """Draw a batch of transitions, with an n-step outcome for each n in ``lengths``.

    A buffer that is not plain is sampled through its own ``sample``, and gives a single outcome.

    :param recent: The share of the transitions whose age is drawn log-uniformly, and not uniformly, which favours new ones.
    """
    if not is_plain(buffer):
        return _from_samples(buffer, size, gamma, env)
    ages, envs = _draw(buffer, size, recent)
    # (size, steps): each transition and its successors. Only the first `available` of them can be part of one return.
    places, columns = (buffer.pos - 1 - ages[:, None] + np.arange(max(lengths))) % buffer.buffer_size, envs[:, None]
    dones, masks = buffer.dones[places, columns] > 0, next_masks(buffer)
    joined = ~dones[:, :-1] & (np.arange(1, max(lengths)) <= ages[:, None])
    if masks is not None:
        joined &= masks[places[:, 1:], columns].any(-1)
    available = 1 + np.logical_and.accumulate(joined, 1).sum(1)
    returns = (buffer._normalize_reward(buffer.rewards[places, columns], env) * gamma ** np.arange(max(lengths))).cumsum(1)

    def read(arrays: Any, at: np.ndarray) -> PyTorchObs:
        values = buffer._normalize_obs(each(lambda array: array[at, envs], arrays), env)
        return each(lambda array: th.as_tensor(array, device=buffer.device), values)

    def outcome(steps: np.ndarray) -> Outcome:
        index = np.arange(size), steps - 1
        last = places[index]
        terminal = dones[index] & (buffer.timeouts[last, envs] == 0)
        if buffer.optimize_memory_usage:
            following = read(buffer.observations, (last + 1) % buffer.buffer_size)
        else:
            following = read(buffer.next_observations, last)
        allowed = None if masks is None else allowing_unknown(masks[last, envs])
        return Outcome(returns[index], ~terminal * gamma**steps, following, allowed, (last, envs))

    first, outcomes = places[:, 0], [outcome(np.minimum(available, most)) for most in lengths]
    actions = _typed(buffer.actions[first, envs], buffer.action_space)
    return Batch(read(buffer.observations, first), actions, first * buffer.n_envs + envs, dones[:, 0], outcomes)


def as_samples(batch: Batch, device: th.device) -> ReplayBufferSamples:
    """Convert a batch with one outcome to SB3's ``ReplayBufferSamples``."""
    (outcome,) = batch.outcomes
    rewards, discounts = (th.as_tensor(column, dtype=th.float32, device=device)[:, None] for column in outcome[:2])
    observations: list[Any] = [batch.observations, outcome.observations]
    actions = th.as_tensor(batch.actions, device=device)
    return ReplayBufferSamples(observations[0], actions, observations[1], (discounts == 0).float(), rewards, discounts)


class NStepView(NamedTuple):
    """A stand-in for a plain buffer in SB3's ``train``, whose ``sample`` gives n-step returns."""

    buffer: ReplayBuffer
    n_steps: int
    gamma: float

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> ReplayBufferSamples:
        return as_samples(sample(self.buffer, batch_size, self.gamma, [self.n_steps], env), self.buffer.device)


def _draw(buffer: ReplayBuffer, size: int, recent: float) -> tuple[np.ndarray, np.ndarray]:
    """Return ages, with 0 for the newest step, and environments. Transitions whose next mask is unknown are avoided."""
    count = buffer.size() - (buffer.optimize_memory_usage and buffer.full)  # The oldest observation is overwritten.
    uniform, choice, share = np.random.random_sample((3, size))
    ages = np.where(choice < recent, _FRESH * ((1 + count / _FRESH) ** uniform - 1), count * uniform).astype(np.int64)
    envs, masks = (share * buffer.n_envs).astype(np.int64), next_masks(buffer)
    for _ in range(_REDRAWS):
        if masks is None or not (unknown := ~masks[(buffer.pos - 1 - ages) % buffer.buffer_size, envs].any(-1)).any():
            break
        ages[unknown] = np.random.randint(count, size=unknown.sum())
    return ages, envs


def _typed(actions: np.ndarray, space: spaces.Space) -> np.ndarray:
    return actions.astype(np.float32 if isinstance(space, spaces.Box) else np.int64, copy=False)


def _from_samples(buffer: ReplayBuffer, size: int, gamma: float, env: VecNormalize | None) -> Batch:
    """Draw a batch through the buffer's own ``sample``.

    That gives no positions, so a transition is identified by a hash of its contents, and equal transitions count as one. They
    are drawn unnormalized, and normalized here. Otherwise the hash would change as ``VecNormalize``'s statistics drift.
    """
    samples: Any = buffer.sample(size, env=None)
    rewards, dones = (item.flatten().cpu().numpy() for item in (samples.rewards, samples.dones))
    actions = _typed(samples.actions.cpu().numpy().reshape(len(dones), -1), buffer.action_space)
    discounts = getattr(samples, "discounts", None)
    discounts = (1 - dones) * (gamma if discounts is None else discounts.flatten().cpu().numpy())
    pair = [each(lambda part: part.cpu().numpy(), item) for item in (samples.observations, samples.next_observations)]
    parts = [actions, rewards]
    for item in pair:
        parts += item.values() if isinstance(item, dict) else [item]
    contents = np.concatenate([np.ascontiguousarray(part).reshape(len(dones), -1).view(np.uint8) for part in parts], 1)
    identities = np.array([zlib.crc32(row) for row in contents])
    first, following = (each(buffer.to_torch, buffer._normalize_obs(item, env)) for item in pair)
    outcome = Outcome(buffer._normalize_reward(rewards, env), discounts, following)
    return Batch(first, actions, identities, dones > 0, [outcome], isinstance(buffer, HerReplayBuffer))
