"""A task in other units."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import RescaleAction, RescaleObservation, TransformReward


def in_other_units(
    env: gym.Env[Any, Any],
    reward: float,
    observations: tuple[float, float] | None = None,
    actions: tuple[float, float] | None = None,
) -> gym.Env[Any, Any]:
    """Multiply the rewards, and map the other bounds to ranges. RL Zoo still reports the task's own rewards."""
    env = TransformReward(env, lambda value: reward * value)
    env = RescaleAction(env, *np.float32(actions)) if actions else env
    return RescaleObservation(env, *np.float32(observations)) if observations else env
