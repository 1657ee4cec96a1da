"""Tasks that others wrote, each with a simple controller whose one setting makes it better or worse.

Beside Gymnasium's Box2D and MuJoCo extras they need `pip install --no-deps gym-electric-motor highway-env or-gym-inventory`.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from studies.training import make_task

Act = Callable[[np.ndarray], Any]
MINATAR = "Breakout", "SpaceInvaders"


def make(task: str, steps: int | None = None) -> gym.Env[Any, Any]:
    """:param steps: The time limit, in place of the task's own."""
    if task == "Motor":
        import gym_electric_motor as gem
        from gym_electric_motor.physical_system_wrappers import DqToAbcActionProcessor

        wrappers = [DqToAbcActionProcessor.make("PMSM")]
        motor = gem.make("Cont-CC-PMSM-v0", physical_system_wrappers=wrappers, visualization=(), disable_env_checker=True)
        return gym.wrappers.TimeLimit(gym.wrappers.FlattenObservation(motor), steps or 200)
    if task == "Highway":
        return gym.make("highway_env:highway-fast-v0", config={"duration": steps} if steps else {})
    if task == "Inventory":
        from or_gym_inventory.inventory_management import InvManagementLostSalesEnv

        return InvManagementLostSalesEnv(periods=steps or 30)
    if task in MINATAR:
        return gym.make(f"studies.minatar_task:MinAtar/{task}-v1", max_episode_steps=steps or 2000)
    return gym.make(task, max_episode_steps=steps) if task in gym.registry else make_task(task)


def _motor(state: np.ndarray, setting: float) -> np.ndarray:
    """Proportional control of the two currents."""
    return 8 * setting * (state[-2:] - state[5:7])


def _pendulum(state: np.ndarray, setting: float) -> np.ndarray:
    """Swing up with a part of the torque, and hold too loosely."""
    cosine, sine, speed = state
    if cosine > 0.9:
        return np.array([-6 * sine - speed])
    return np.array([setting * np.sign(speed) * np.sign(15 * (1 - cosine) - speed**2 / 2) / 2])


@functools.cache
def _hopper_weights() -> np.ndarray:
    return np.loadtxt(Path(__file__).with_name("hopper_controller.txt"))


def _hopper(state: np.ndarray, setting: float) -> np.ndarray:
    """A linear policy, fitted to an actor that had trained for 8,000 steps. It hops a few times, and falls."""
    return np.tanh(setting * np.append(state, 1) @ _hopper_weights())


def _reacher(state: np.ndarray, setting: float) -> np.ndarray:
    """Pull the fingertip towards the target through the arm's Jacobian, with damping."""
    angles = np.arctan2(state[2:4], state[:2]).cumsum()
    along = 0.1 * np.array([-np.sin(angles), np.cos(angles)]).T
    return -2 * setting * np.array([along.sum(0), along[1]]) @ state[8:10] - 0.02 * state[6:8]


def _cart_pole(state: np.ndarray, setting: float) -> int:
    """Push towards the pole's lean, with too little heed to how fast it falls."""
    return int(state[2] + 0.02 * setting * state[3] > 0)


def _lander(is_continuous: bool, state: np.ndarray, setting: float) -> Any:
    """Gymnasium's own pilot, who sees only a part of the sideways drift."""
    from types import SimpleNamespace

    from gymnasium.envs.box2d.lunar_lander import heuristic

    env = SimpleNamespace(unwrapped=SimpleNamespace(continuous=is_continuous))
    return heuristic(env, state * [0.3 * setting, 1, 0.3 * setting, 1, 1, 1, 1, 1])


def _inventory(state: np.ndarray, setting: float) -> np.ndarray:
    """At each stage, order what lacks to a base stock of 20 items for each period of its lead time and one more."""
    leads, orders = np.array([3, 5, 10]), state[3:].reshape(10, 3)
    orders = orders[: max(np.flatnonzero(orders.any(1)), default=-1) + 1]  # They are padded at the end in the first periods.
    on_order = [orders[-lead:, stage].sum() for stage, lead in enumerate(leads)]
    return 20 * setting * (leads + 1) - state[:3] - on_order


CONTROLLERS: dict[str, Callable[[np.ndarray, float], Any]] = {
    "Motor": _motor,
    "Pendulum-v1": _pendulum,
    "Hopper-v5": _hopper,
    "Reacher-v5": _reacher,
    "CartPole-v1": _cart_pole,
    "LunarLander-v3": functools.partial(_lander, False),
    "LunarLanderContinuous-v3": functools.partial(_lander, True),
    "Inventory": _inventory,
}


def controller(task: str, space: Any, setting: float = 1.0, noise: float = 0.0, seed: int = 0) -> Act:
    """:param noise: The share of Discrete actions that are random, or that on a Box's, over half of its range."""
    rng, rule = np.random.default_rng([seed, 1]), CONTROLLERS[task]

    def act(state: np.ndarray) -> Any:
        if isinstance(space, gym.spaces.Discrete):
            return rng.integers(space.n) if rng.random() < noise else rule(state, setting)
        action = rng.normal(np.clip(rule(state, setting), space.low, space.high), noise * (space.high - space.low) / 2)
        return (action.round() if space.dtype.kind == "i" else action).clip(space.low, space.high).astype(space.dtype)

    return act


def returns(env: gym.Env[Any, Any], act: Act, episodes: int, gamma: float = 1.0, seed: int = 0) -> np.ndarray:
    """Return each episode's discounted return. Policies with the same seed meet the same starts."""
    totals = np.zeros(episodes)
    for episode in range(episodes):
        (state, _), over, weight = env.reset(seed=100_000 + 1000 * seed + episode), False, 1.0
        while not over:
            state, reward, terminated, truncated, _ = env.step(act(state))
            totals[episode] += weight * float(reward)
            over, weight = terminated or truncated, weight * gamma
    return totals
