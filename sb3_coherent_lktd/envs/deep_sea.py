"""DeepSea, from *Behaviour Suite for Reinforcement Learning*."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_coherent_lktd.common import checks

#: The total cost of moving right at every step of an episode
COST = 0.01


class DeepSea(gym.Env[np.ndarray, int]):
    """Descend a square grid, one row a step. Each move right has a small cost, but only moving right every time is rewarded.

    The observation marks the diver's cell. Random actions find the reward once in 2^``size`` episodes.

    :param mapping_seed: The seed that decides, for each cell, which of the two actions goes right.
    """

    def __init__(self, size: int = 10, mapping_seed: int = 42, render_mode: str | None = None) -> None:
        if render_mode is not None:
            checks.refuse("render_mode", render_mode, "None")
        self.size = checks.count("size", size)
        self.right = np.random.RandomState(checks.whole("mapping_seed", mapping_seed)).binomial(1, 0.5, (self.size, self.size))
        self.observation_space = spaces.Box(0, 1, self.right.shape, np.float32)
        self.action_space = spaces.Discrete(2)  # type: ignore[assignment]
        self.row = self.column = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.row = self.column = 0
        return self._observation(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if action not in (0, 1):
            checks.refuse("action", action, "0 or 1")
        goes_right = bool(action == self.right[self.row, self.column])
        found = goes_right and self.column == self.size - 1
        self.row, self.column = self.row + 1, min(max(self.column + (1 if goes_right else -1), 0), self.size - 1)
        ended = self.row == self.size
        return self._observation(), found - goes_right * COST / self.size, ended, False, {"is_success": found} if ended else {}

    def _observation(self) -> np.ndarray:
        observation = np.zeros(self.right.shape, np.float32)
        observation[self.row : self.row + 1, self.column] = 1  # There is no such row after the last step.
        return observation
