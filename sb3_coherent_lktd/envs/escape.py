"""The indoor escape task of *A Sampling Framework for Value-Based Reinforcement Learning*, section 4.1."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_coherent_lktd.common import checks

ACTION_NAMES = ("North", "South", "East", "West")
#: For each action, the coordinate that it changes and in which direction.
MOVES = ((1, 1), (1, -1), (0, 1), (0, -1))
MAX_STEP = 0.3
#: The goal is where both coordinates are at least this.
GOAL = 0.9

_PIXELS = 240


class IndoorEscape(gym.Env[np.ndarray, int]):
    """Reach the top right corner of the unit square, with steps of a uniformly random length up to 0.3.

    The observation is (x, y). Walls stop the agent, and every step costs 1, the last one too. An episode starts
    anywhere outside the goal, or at ``options["state"]``.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        if render_mode not in (None, "rgb_array"):
            checks.refuse("render_mode", render_mode, "'rgb_array' or None")
        self.render_mode = render_mode
        self.observation_space = spaces.Box(0, 1, (2,), np.float32)
        self.action_space = spaces.Discrete(len(MOVES))  # type: ignore[assignment]
        self.state = np.zeros(2, dtype=np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if options and "state" in options:
            state = np.array(options["state"], dtype=np.float32)
            if not self.observation_space.contains(state) or _escaped(state):
                checks.refuse("state", options["state"], "a point (x, y) of the unit square outside the goal")
        else:
            while _escaped(state := self.np_random.random(2, dtype=np.float32)):
                pass
        self.state = state
        return state.copy(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if action not in (0, 1, 2, 3):
            checks.refuse("action", action, "0, 1, 2 or 3 (north, south, east, west)")
        axis, sign = MOVES[int(action)]
        self.state[axis] = min(max(self.state[axis] + sign * MAX_STEP * self.np_random.random(), 0), 1)
        return self.state.copy(), -1.0, _escaped(self.state), False, {}

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        centres = (np.arange(_PIXELS) + 0.5) / _PIXELS
        x, y = np.meshgrid(centres, centres[::-1])
        image = np.full((_PIXELS, _PIXELS, 3), 240, dtype=np.uint8)
        image[np.minimum(x, y) >= GOAL] = 60, 170, 90
        image[np.hypot(x - self.state[0], y - self.state[1]) < 0.025] = 200, 50, 50
        return image


def _escaped(state: np.ndarray) -> bool:
    return bool(state[0] >= GOAL and state[1] >= GOAL)
