"""SARSA's next actions, as one more array of SB3's own replay buffers, so that all of them work and save as before."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

ATTRIBUTE = "next_actions"


class _Positions:
    """Stands in for a buffer's ``actions``, and answers with the positions asked for, which SB3 keeps to itself."""

    def __init__(self, actions: np.ndarray) -> None:
        self.actions = actions

    def __getitem__(self, index: tuple[Any, ...]) -> np.ndarray:
        self.steps, self.envs = index[:2]
        return self.actions[index]


def store(buffer: ReplayBuffer, actions: np.ndarray) -> None:
    """Keep the actions that follow the newest transition of each environment."""
    if not hasattr(buffer, ATTRIBUTE):
        setattr(buffer, ATTRIBUTE, np.full((buffer.buffer_size, buffer.n_envs), -1, dtype=np.int32))
    getattr(buffer, ATTRIBUTE)[buffer.pos - 1] = actions


def check(buffer: ReplayBuffer) -> None:
    if buffer.size() and not (hasattr(buffer, ATTRIBUTE) and getattr(buffer, ATTRIBUTE)[: buffer.size()].min() >= 0):
        raise ValueError("This replay buffer has transitions with no next action. SARSA needs one that LKTDSARSA has filled.")


def sample(buffer: ReplayBuffer, batch_size: int, env: VecNormalize | None) -> tuple[Any, th.Tensor]:
    """Return one of the buffer's own batches, and the actions taken at its ``next_observations``."""
    positions = buffer.actions = _Positions(buffer.actions)  # type: ignore[assignment]
    try:
        batch = buffer.sample(batch_size, env=env)
    finally:
        buffer.actions = positions.actions
    steps, envs = positions.steps, positions.envs
    if isinstance(buffer, NStepReplayBuffer):
        newest = (buffer.pos - 1) % buffer.buffer_size
        for _ in range(buffer.n_steps - 1):
            goes_on = (buffer.dones[steps, envs] + buffer.timeouts[steps, envs] == 0) & (steps != newest)
            steps = (steps + goes_on) % buffer.buffer_size
    return batch, buffer.to_torch(getattr(buffer, ATTRIBUTE)[steps, envs])
