"""SARSA's next actions, as one more array of any replay buffer. So any DQN opens a buffer that SARSA has saved."""

from typing import Any

import numpy as np
from stable_baselines3.common.buffers import NStepReplayBuffer
from torch import Tensor

UNKNOWN = -1


def next_actions(buffer: Any) -> np.ndarray:
    """Return the buffer's (size, envs) array of them, which is made when first needed."""
    if not hasattr(buffer, "next_actions"):
        buffer.next_actions = np.full((buffer.buffer_size, buffer.n_envs), UNKNOWN, dtype=np.int32)
    return buffer.next_actions


def check(buffer: Any) -> None:
    """Refuse transitions that SARSA did not store. If Ctrl-C came before the last actions were chosen, they repeat."""
    following = next_actions(buffer)
    for row in buffer.pos - 1, buffer.pos % buffer.buffer_size:
        if following[row].min() == UNKNOWN:
            following[row] = buffer.actions[row, :, 0]
    if (following[: buffer.size()] == UNKNOWN).any():
        raise ValueError("This replay buffer has transitions with no next action. SARSA needs one that it has filled.")


class _Remembering(np.ndarray):
    """An array that tells which positions were last read from it. SB3 keeps those of its samples to itself."""

    last_read: Any

    def __getitem__(self, index: Any) -> Any:
        self.last_read = index
        return np.asarray(self)[index]


def sample(buffer: Any, batch_size: int, env: Any) -> tuple[Any, Tensor]:
    """Return one of the buffer's own batches, and the actions taken at its ``next_observations``, (n,)."""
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
