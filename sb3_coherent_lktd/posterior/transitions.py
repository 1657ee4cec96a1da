"""Read one-step transitions from a replay buffer, normalized as the networks see them."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_coherent_lktd.common import replay
from sb3_coherent_lktd.posterior.lstd.encoding import Rows
from sb3_coherent_lktd.posterior.lstd.steps import sampling_chances


def most_rows(buffer: ReplayBuffer, rows: int, numbers: int) -> int:
    """Return ``rows``, lowered (but not below 100) so that their observations hold at most ``numbers`` numbers."""
    return min(rows, max(numbers // spaces.flatdim(buffer.observation_space), 100))


def _latest(buffer: ReplayBuffer, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the buffer positions and environment indices of the latest steps, one environment after another."""
    steps = min(steps, buffer.size() - (buffer.optimize_memory_usage and buffer.full))
    envs, offsets = np.divmod(np.arange(steps * buffer.n_envs), steps)
    return (buffer.pos - steps + offsets) % buffer.buffer_size, envs


def all_rewards(buffer: ReplayBuffer, normalizer: Any, gamma: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each transition's reward, and the discount of what follows it."""
    rewards, dones, timeouts = (part[: buffer.size()].ravel() for part in (buffer.rewards, buffer.dones, buffer.timeouts))
    _check_finite("reward", rewards)
    return buffer._normalize_reward(rewards, normalizer).astype(float), gamma * (dones <= timeouts)


def sample_rows(buffer: ReplayBuffer, normalizer: Any, size: int) -> Rows:
    """Return all transitions, or a weighted sample of about ``size``. One with a rare, large reward is always included."""
    (places, envs), masks = _latest(buffer, buffer.size()), replay.next_masks(buffer)
    if masks is not None and (known := masks[places, envs].any(1)).any():
        places, envs = places[known], envs[known]
    rewards = th.as_tensor(buffer.rewards[places, envs], dtype=th.float64)
    chances = sampling_chances(th.ones_like(rewards), (rewards - rewards.median()).abs(), size).numpy()
    kept = np.random.default_rng(0).random(len(chances)) < chances
    return _read(buffer, normalizer, places[kept], envs[kept])._replace(weights=1 / chances[kept])


def latest_rows(buffer: ReplayBuffer, normalizer: Any, size: int) -> tuple[Rows, np.ndarray, np.ndarray]:
    """Return about ``size`` of the latest transitions, whether each leads to the next, and each one's age in rows."""
    places, envs = _latest(buffer, max(size // buffer.n_envs, 1))
    ages = (buffer.pos - 1 - places) % buffer.buffer_size
    return _read(buffer, normalizer, places, envs), (buffer.dones[places, envs] == 0) & (ages > 0), ages * buffer.n_envs


def _check_finite(what: str, values: Any) -> None:
    if not all(np.isfinite(part).all() for part in (values.values() if isinstance(values, dict) else [values])):
        raise ValueError(f"The replay buffer holds a non-finite {what}. Remove those transitions.")


def _read(buffer: ReplayBuffer, normalizer: Any, places: np.ndarray, envs: np.ndarray) -> Rows:
    def observations(arrays: Any, later: int = 0) -> Any:
        _check_finite("observation", found := replay.each(lambda part: part[(places + later) % len(part), envs], arrays))
        return buffer._normalize_obs(found, normalizer)

    masks = replay.next_masks(buffer)
    _check_finite("action", actions := buffer.actions[places, envs])
    return Rows(
        observations(buffer.observations),
        actions,
        buffer._normalize_reward(buffer.rewards[places, envs], normalizer),
        observations(buffer.observations, 1) if buffer.optimize_memory_usage else observations(buffer.next_observations),
        buffer.dones[places, envs] > buffer.timeouts[places, envs],
        None if masks is None else replay.allowing_unknown(masks[places, envs]),
    )
