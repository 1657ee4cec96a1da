"""A swing-up with a sparse reward, and an example of a study's own task."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import PendulumEnv


class SparsePendulum(PendulumEnv):
    """Pendulum-v1, but it starts hanging down, and a step pays 1 within 30 degrees of upright and nothing elsewhere."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        _, info = super().reset(seed=seed, options={"x_init": 0.1, "y_init": 0.1})
        self.state[0] += np.pi
        return self._get_obs(), info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, _, terminated, truncated, info = super().step(action)
        return observation, float(observation[0] > np.cos(np.pi / 6)), terminated, truncated, info


gym.register("SparsePendulum-v0", SparsePendulum, max_episode_steps=200)
