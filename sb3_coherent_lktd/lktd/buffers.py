"""Store SARSA's next actions as an extra array on any replay buffer, so that any DQN can load a buffer saved by SARSA."""

from typing import Any

import numpy as np
from stable_baselines3.common.buffers import NStepReplayBuffer
from torch import Tensor

UNKNOWN = -1


def next_actions(buffer: Any) -> np.ndarray:
    """Return the buffer's (size, envs) array of next actions, creating it on first use."""
    if not hasattr(buffer, "next_actions"):
        buffer.next_actions = np.full((buffer.buffer_size, buffer.n_envs), UNKNOWN, dtype=np.int32)
    return buffer.next_actions


def check(buffer: Any) -> None:
    """Raise if the buffer has transitions that SARSA did not store.

    Ctrl-C can interrupt a step before its next actions are chosen. Those are filled in by repeating the step's actions.
    """
    following = next_actions(buffer)
    for row in buffer.pos - 1, buffer.pos % buffer.buffer_size:
        if following[row].min() == UNKNOWN:
            following[row] = buffer.actions[row, :, 0]
    if (following[: buffer.size()] == UNKNOWN).any():
        raise ValueError("This replay buffer has transitions with no next action. SARSA needs one that it has filled.")


class _Remembering(np.ndarray):
    """An array that records the last index that was read from it. SB3's buffers do not return the indices they sample."""

    last_read: Any

    def __getitem__(self, index: Any) -> Any:
        self.last_read = index
        return np.asarray(self)[index]


def sample(buffer: Any, batch_size: int, env: Any) -> tuple[Any, Tensor]:
    """Return a batch from the buffer's own ``sample``, and the actions taken at its ``next_observations``, (n,)."""
    actions = buffer.actions
    try:
        buffer.actions = watched = actions.view(_Remembering)
        samples = buffer.sample(batch_size, env=env)
    finally:
        buffer.actions = actions
    (steps, envs, *_), newest = watched.last_read, (buffer.pos - 1) % buffer.buffer_size
    for _ in range(buffer.n_steps - 1 if isinstance(buffer, NStepReplayBuffer) else 0):
        goes_on = (buffer.dones[steps, envs] + buffer.timeouts[steps, envs] == 0) & (steps != newest)
        steps = (steps + goes_on) % buffer.buffer_size
    return samples, buffer.to_torch(next_actions(buffer)[steps, envs])
