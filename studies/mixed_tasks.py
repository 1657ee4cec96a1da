"""Tasks whose actions mix a choice with numbers, and the usual wrapper that makes a Box of such actions."""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_coherent_lktd.common.action_codec import ActionCodec


class Gearbox(gym.Env[Any, Any]):
    """The load decides which gear is best, and each gear has its own best throttle, which the slope shifts."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Dict(gear=spaces.Discrete(3), throttle=spaces.Box(0, 10, (1,)))
    loads, throttles, steps = np.array([-2, 0, 2]) / 3, np.array([8.0, 2.0, 6.0]), 25
    #: The load is uniform, so its mean distance from the nearest gear's is a sixth.
    best_return = steps * (1 - 1 / 6)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state, self.age = self.np_random.uniform(-1, 1, 2).astype(np.float32), 0
        return self.state, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        (load, slope), gear = self.state, action["gear"]
        miss = (action["throttle"][0] - self.throttles[gear] - 1.5 * slope) / 2
        reward = np.exp(-(miss**2)) - abs(load - self.loads[gear])
        self.state, self.age = self.np_random.uniform(-1, 1, 2).astype(np.float32), self.age + 1
        return self.state, float(reward), False, self.age == self.steps, {}


class Platform(gym.Env[Any, Any]):
    """Like the task in *Reinforcement Learning with Parameterized Actions*, with simpler physics.

    Run, hop over an enemy that patrols, or leap over a gap, each by a distance of its own. The return is the share of the way.
    """

    observation_space = spaces.Box(-2, 2, (5,))
    action_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (3,))])
    #: The platforms' ends, and the greatest distance of a run, a hop and a leap
    platforms, reaches = np.array([[0, 25], [42, 68], [88, 100]]), np.array([6.0, 10.0, 30.0])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position, self.age, self.phase = 0.0, 0, self.np_random.uniform(0, 2 * np.pi)
        return self._observe(), {}

    def _enemies(self) -> np.ndarray:
        return self.platforms[:2].mean(1) + 4 * np.sin(self.phase + 0.6 * self.age)

    def _observe(self) -> np.ndarray:
        index = min(np.searchsorted(self.platforms[:, 1], self.position), 2)
        enemy = self._enemies()[index] - self.position if index < 2 else -20
        to_edge, speed = self.platforms[index, 1] - self.position, np.cos(self.phase + 0.6 * self.age)
        return np.array([self.position / 100, enemy / 20, to_edge / 20, speed, index / 2], np.float32)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        move, before, enemies = action[0], self.position, self._enemies()
        distance = self.reaches[move] * action[1][move] * self.np_random.normal(1, 0.03)
        self.position, self.age = min(before + distance, 100), self.age + 1
        # Only a hop is high enough to pass an enemy, and none may land on one.
        passes = (before < enemies) != (self.position < self._enemies())
        is_hit = (abs(self._enemies() - self.position) < 1).any() or (move != 1 and passes.any())
        has_fallen = not ((self.platforms[:, 0] <= self.position) & (self.position <= self.platforms[:, 1])).any()
        is_over = bool(is_hit or has_fallen)
        reward = 0.0 if is_over else (self.position - before) / 100
        return self._observe(), reward, is_over or self.position == 100, self.age == 50, {}


class SwitchedPendulum(gym.ActionWrapper[Any, Any, Any]):
    """Gymnasium's pendulum behind a switch for left, off or right, and a dial for the torque's size."""

    signs: ClassVar[list[int]] = [-1, 0, 1]

    def __init__(self) -> None:
        super().__init__(gym.make("Pendulum-v1"))
        self.action_space = spaces.Dict(switch=spaces.Discrete(3), size=spaces.Box(0, 2, (1,)))

    def action(self, action: Any) -> Any:
        return self.signs[action["switch"]] * action["size"]


class AsBox(gym.ActionWrapper[Any, Any, Any]):
    """A Box with an entry for each number and for each option, of which the largest is chosen. Whole numbers are rounded."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self.codec = ActionCodec(env.action_space)
        self.action_space = self.codec.flat_space

    def action(self, action: Any) -> Any:
        return self.codec.decode(action, is_batch=False)


gym.register("Gearbox-v0", Gearbox)
