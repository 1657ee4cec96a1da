"""A replay buffer with SARSA's next actions."""

import functools
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from torch import Tensor

_UNKNOWN = -1


class _Remembering(np.ndarray):
    """An array that tells which positions were last read from it. SB3 keeps those of its samples to itself."""

    def __getitem__(self, index: Any) -> Any:
        self.last_read = index
        return np.asarray(self)[index]


class SarsaBuffer(ReplayBuffer):
    """Adds the action that followed each transition to any of SB3's replay buffers, or to a user's."""

    actions: _Remembering
    next_actions: np.ndarray

    @classmethod
    def of(cls, buffer: Any) -> "SarsaBuffer":
        """Extend a buffer in place, as its owner may hold it too."""
        if isinstance(buffer, cls):
            return buffer
        if not hasattr(buffer, "next_actions"):
            buffer.next_actions = np.full((buffer.buffer_size, buffer.n_envs), _UNKNOWN, dtype=np.int32)
        buffer.actions, buffer.__class__ = buffer.actions.view(_Remembering), _extended(buffer.__class__)
        return buffer

    def __reduce__(self) -> tuple[Any, ...]:
        """Files and copies hold the class that was extended, with the one more array, so that any DQN opens them."""
        return object.__new__, (type(self).__bases__[1],), vars(self) | {"actions": np.asarray(self.actions)}

    def add(self, *args: Any, **kwargs: Any) -> None:
        self.next_actions[self.pos] = _UNKNOWN
        super().add(*args, **kwargs)

    def check(self) -> None:
        """Refuse transitions that SARSA did not store. If Ctrl-C came before the last actions were chosen, they repeat."""
        for row in self.pos - 1, self.pos % self.buffer_size:
            if self.next_actions[row].min() == _UNKNOWN:
                self.next_actions[row] = self.actions[row, :, 0]
        if (self.next_actions[: self.size()] == _UNKNOWN).any():
            raise ValueError("This replay buffer has transitions with no next action. SARSA needs one that it has filled.")

    def sample_with_next_actions(self, batch_size: int, env: Any) -> tuple[Any, Tensor]:
        """Return one of the buffer's own batches, and the actions taken at its ``next_observations``, (n,)."""
        samples = self.sample(batch_size, env=env)
        (steps, envs, *_), newest = self.actions.last_read, (self.pos - 1) % self.buffer_size
        for _ in range(self.n_steps - 1 if isinstance(self, NStepReplayBuffer) else 0):
            goes_on = (self.dones[steps, envs] + self.timeouts[steps, envs] == 0) & (steps != newest)
            steps = (steps + goes_on) % self.buffer_size
        return samples, self.to_torch(self.next_actions[steps, envs])


@functools.cache
def _extended(base: type[ReplayBuffer]) -> type[SarsaBuffer]:
    return type(f"Sarsa{base.__name__}", (SarsaBuffer, base), {})
