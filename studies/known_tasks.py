"""Small tasks whose values can be computed. They also run many episodes at once, which makes large logs cheap."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.random import Generator
from scipy import stats

from sb3_coherent_lktd.envs import escape, escape_solution

#: A chance, the next state, the mean reward, and whether the episode ends
Outcome = tuple[float, int, float, bool]


class KnownTask(gym.Env[Any, Any]):
    """A subclass works on batches of states."""

    limit = 100

    def __init__(self, gamma: float = 0.9) -> None:
        self.gamma = gamma

    def initial(self, rng: Generator, count: int) -> np.ndarray:
        raise NotImplementedError

    def advance(self, rng: Generator, states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the next states, the rewards, and whether the episodes end."""
        raise NotImplementedError

    def observe(self, states: np.ndarray) -> np.ndarray:
        return states.astype(np.float32)

    def random_actions(self, rng: Generator, count: int) -> np.ndarray:
        space: Any = self.action_space
        if isinstance(space, spaces.Discrete):
            return rng.integers(space.n, size=count)
        return rng.uniform(space.low, space.high, (count, *space.shape)).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state, self.steps = self.initial(self.np_random, 1), 0
        return self.observe(self.state)[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.state, rewards, ended = self.advance(self.np_random, self.state, np.asarray(action)[None])
        self.steps += 1
        return self.observe(self.state)[0], float(rewards[0]), bool(ended[0]), self.steps >= self.limit, {}

    def log(self, size: int, seed: int, act: Callable[[Generator, np.ndarray], np.ndarray] | None = None) -> dict[str, Any]:
        """Return whole episodes, one after the other, and a last one that is cut short.

        :param act: From a batch of states to actions. By default they are uniformly random.
        """
        rng, parts = np.random.default_rng([seed, 1]), []
        self.np_random = rng
        while sum(len(part[0]) for part in parts) < size:
            states = self.initial(rng, count := size // self.limit + 1)
            observations, alive, steps = self.observe(states), np.ones(count, bool), []
            for step in range(1, self.limit + 1):
                actions = act(rng, states) if act else self.random_actions(rng, count)
                states, rewards, ended = self.advance(rng, states, actions)
                following = self.observe(states)
                steps.append((alive, observations, actions, rewards, following, ended, ~ended & (step == self.limit)))
                observations, alive = following, alive & ~ended
            kept, *columns = (np.stack(column, 1) for column in zip(*steps, strict=True))
            parts.append([column[kept] for column in columns])
        names = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"
        return {name: np.concatenate(column)[:size] for name, column in zip(names, zip(*parts, strict=True), strict=True)}


class FiniteTask(KnownTask):
    """A table of what may follow each state and action. The observation is the state, as a Discrete or in a Box."""

    states: int
    actions: int
    discrete, reward_std = False, 0.0

    def __init__(self, gamma: float = 0.9) -> None:
        super().__init__(gamma)
        self.observation_space = spaces.Discrete(self.states) if self.discrete else spaces.Box(0, self.states - 1, (1,))
        self.action_space = spaces.Discrete(self.actions)
        listed = {pair: [*self.outcomes(*pair)] for pair in np.ndindex(self.states, self.actions)}
        table = np.zeros((self.states, self.actions, max(map(len, listed.values())), 4))
        for pair, outcomes in listed.items():
            table[pair][: len(outcomes)] = outcomes
        self.chances, following, self.rewards, ends = np.moveaxis(table, -1, 0)
        self.following, self.ends, self.thresholds = following.astype(int), ends > 0, self.chances.cumsum(-1) * (1 + 1e-12)

    def outcomes(self, state: int, action: int) -> Iterator[Outcome]:
        raise NotImplementedError

    @property
    def starts(self) -> np.ndarray:
        return np.arange(self.states)

    def initial(self, rng: Generator, count: int) -> np.ndarray:
        return self.starts[rng.integers(len(self.starts), size=count)]

    def advance(self, rng: Generator, states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        at = states, actions, (self.thresholds[states, actions] < rng.random((len(states), 1))).sum(1)
        return self.following[at], self.rewards[at] + self.reward_std * rng.normal(size=len(states)), self.ends[at]

    def observe(self, states: np.ndarray) -> np.ndarray:
        return states if self.discrete else states.astype(np.float32)[..., None]

    def q_values(self, policy: np.ndarray | None = None) -> np.ndarray:
        """Return Q* for every state, or the Q-values of a policy's (states, actions) probabilities."""
        q = np.zeros((self.states, self.actions))
        for _ in range(round(25 / max(1 - self.gamma, 0.01))):
            values = q.max(1) if policy is None else (q * policy).sum(1)
            q = (self.chances * (self.rewards + self.gamma * ~self.ends * values[self.following])).sum(2)
        return q


class Inventory(FiniteTask):
    """Costs in the hundreds. Order 0, 4, 8 or 12 items for a store that holds 20, against a Poisson demand."""

    states, actions = 21, 4

    def outcomes(self, state: int, action: int) -> Iterator[Outcome]:
        stock, chances = min(state + 4 * action, 20), stats.poisson.pmf(np.arange(16), 4)
        for demand, chance in enumerate(chances / chances.sum()):
            cost = 100 * (action > 0) + 80 * action + 5 * max(stock - demand, 0) + 80 * max(demand - stock, 0)
            yield chance, max(stock - demand, 0), -cost, False


class NoisyInventory(Inventory):
    """The same with four more observations, which are noise."""

    def __init__(self, gamma: float = 0.9) -> None:
        super().__init__(gamma)
        self.observation_space = spaces.Box(-np.inf, np.inf, (5,))

    def observe(self, states: np.ndarray) -> np.ndarray:
        return np.column_stack([states, self.np_random.normal(size=(len(states), 4))]).astype(np.float32)


class NoisyRing(FiniteTask):
    """Noisy rewards. Step back, stay or step on around a ring, with noise twice the size of the rewards' differences."""

    states, actions, discrete, reward_std = 8, 3, True, 1.0

    def outcomes(self, state: int, action: int) -> Iterator[Outcome]:
        yield 1, (state + action - 1) % 8, np.random.default_rng(0).normal(0, 0.5, (8, 3))[state, action], False


class SlipperyLake(FiniteTask):
    """Noisy transitions. Cross a 4 x 4 lake with holes, and slip sideways one time in five."""

    states, actions, discrete = 16, 4, True
    starts = np.array([0, 1, 2, 3, 4, 6, 8, 9, 10, 13, 14])

    def outcomes(self, state: int, action: int) -> Iterator[Outcome]:
        for turn, chance in (0, 0.8), (1, 0.1), (3, 0.1):
            move = ((0, -1), (1, 0), (0, 1), (-1, 0))[(action + turn) % 4]
            following = int(np.clip(np.add(divmod(state, 4), move), 0, 3) @ (4, 1))
            yield chance, following, float(following == 15), following not in self.starts


class RareReward(FiniteTask):
    """Rare, small rewards. Along a line, the chance of 0.01 grows from 0.2% to 3.2%."""

    states, actions = 10, 2

    def outcomes(self, state: int, action: int) -> Iterator[Outcome]:
        following = min(max(state + 2 * action - 1, 0), 9)
        chance = 0.002 + 0.03 * (following / 9) ** 2
        yield from ((chance, following, 0.01, False), (1 - chance, following, 0.0, False))


class Machine(FiniteTask):
    """Run, service or replace a machine that earns less, and breaks more often, as it wears."""

    states, actions, reward_std = 12, 3, 2.0

    def outcomes(self, state: int, action: int) -> Iterator[Outcome]:
        if action:
            yield (1, max(state - 3, 0), -5.0, False) if action == 1 else (1, 0, -25.0, False)
            return
        breaks = 0.02 * state
        yield breaks, 11, -30.0, False
        yield from (((1 - breaks) / 2, min(state + wear, 11), 20 - 1.5 * state, False) for wear in (0, 1))


class Queue(FiniteTask):
    """Serve a queue slowly, at a middling speed or fast. Speed costs, and so do waiting and a customer who finds it full."""

    states, actions = 15, 3

    def outcomes(self, state: int, action: int) -> Iterator[Outcome]:
        served = (0.2, 0.5, 0.8)[action]
        for arrives, leaves in np.ndindex(2, 2):
            length = max(state + arrives - leaves, 0)
            cost = 0.3 * state + (0, 1, 3)[action] + 10 * (length > 14)
            yield (0.55, 0.45)[arrives] * (1 - served, served)[leaves], min(length, 14), -cost, False


class RiverSwim(FiniteTask):
    """Drift downstream to a small reward, or swim against the current to a large one."""

    states, actions, discrete = 6, 2, True

    def outcomes(self, state: int, action: int) -> Iterator[Outcome]:
        for move, chance in ((1, 0.35), (0, 0.6), (-1, 0.05)) if action else ((-1, 1),):
            yield chance, min(max(state + move, 0), 5), {-1: 0.05, 6: 1.0}.get(state + move, 0.0), False


class Forest(FiniteTask):
    """Let a stand of trees grow, thin it or fell it. Older timber sells for more, and a fire may take it first."""

    states, actions = 10, 3

    def outcomes(self, state: int, action: int) -> Iterator[Outcome]:
        following = min(state + 1, 9), max(state - 1, 0), 0
        sale = 0.0, 0.5 * state - 1, 0.2 * state**2 - 2
        yield from ((0.95, following[action], sale[action], False), (0.05, 0, -1.0, False))


class Escape(KnownTask):
    """The LKTD paper's indoor escape task, whose values have sharp edges."""

    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(4)
    starts = escape_solution.grid_centres()

    def initial(self, rng: Generator, count: int) -> np.ndarray:
        points = rng.random((2 * count + 8, 2))
        return points[points.min(1) < escape.GOAL][:count]

    def advance(self, rng: Generator, states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        axes, signs = np.array(escape.MOVES)[actions].T
        following = (states + np.eye(2)[axes] * (signs * escape.MAX_STEP * rng.random(len(states)))[:, None]).clip(0, 1)
        return following, -np.ones(len(states)), following.min(1) >= escape.GOAL


class Thermostat(KnownTask):
    """A Box action. Hold a drifting temperature at 0, with a cost for its square and for that of the heating."""

    action_space = spaces.Box(-1, 1, (1,))
    #: The state's own motion, the action's effect, and the standard deviation of the noise
    drift, effect, noise = np.array([[0.9]]), np.array([[0.5]]), 0.3
    #: The states are held within ± this, and the values are computed on so many points along each axis.
    reach, points = 4.0, 161

    def __init__(self, gamma: float = 0.9) -> None:
        super().__init__(gamma)
        self.observation_space = spaces.Box(-self.reach, self.reach, (len(self.drift),))
        self.axis = np.linspace(-self.reach, self.reach, self.points)
        self.grid = np.stack(np.meshgrid(*[self.axis] * len(self.drift), indexing="ij"), -1).reshape(-1, len(self.drift))

    @functools.cached_property
    def starts(self) -> np.ndarray:
        return self.initial(np.random.default_rng(0), 200)

    def initial(self, rng: Generator, count: int) -> np.ndarray:
        return rng.uniform(-2, 2, (count, len(self.drift)))

    def reward(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return -np.square(states[:, 0]) - 0.3 * np.square(actions).sum(1)

    def advance(self, rng: Generator, states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        following = rng.normal(states @ self.drift + actions @ self.effect, self.noise).clip(-self.reach, self.reach)
        return following, self.reward(states, actions), np.zeros(len(states), bool)

    def _chances(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return (n, grid points). Rounding to the grid adds a variance of its own, which the noise is spared."""
        step, means = self.axis[1] - self.axis[0], states @ self.drift + actions @ self.effect
        edges = np.concatenate([[-np.inf], self.axis[1:] - step / 2, [np.inf]])
        along = np.diff(stats.norm.cdf(edges, means.T[..., None], np.sqrt(self.noise**2 - step**2 / 12)))
        return functools.reduce(lambda first, second: (first[..., None] * second[:, None]).reshape(len(states), -1), along)

    def q_values(self, states: np.ndarray, actions: np.ndarray, policy: list[np.ndarray]) -> np.ndarray:
        """Return the Q-values of a policy that takes, with equal chances, one of some (grid points, dimensions) actions."""
        chances, rewards = (np.mean([part(self.grid, item) for item in policy], 0) for part in (self._chances, self.reward))
        values = np.linalg.solve(np.eye(len(self.grid)) - self.gamma * chances, rewards)
        return self.reward(states, actions) + self.gamma * self._chances(states, actions) @ values


class Cart(Thermostat):
    """A Box action that changes a speed, which changes the position that is paid for."""

    drift, effect, noise, points = np.array([[0.95, 0], [0.3, 0.8]]), np.array([[0, 0.5]]), 0.25, 41


#: No rule of the intervals was chosen on the second group.
TUNED_ON = Inventory, NoisyInventory, NoisyRing, SlipperyLake, RareReward, Escape, Thermostat, Machine
HELD_BACK = Queue, RiverSwim, Forest, Cart
TASKS = {task.__name__: task for task in (*TUNED_ON, *HELD_BACK)}


def random_log(env: gym.Env[Any, Any], size: int, seed: int, actions: int | None = None) -> dict[str, np.ndarray]:
    """Log uniformly random Discrete actions, or those among the first few."""
    drawn = iter(np.random.default_rng([seed, 1]).integers(actions or env.action_space.n, size=size))
    return record(env, lambda _: next(drawn), size, seed)


def record(env: gym.Env[Any, Any], act: Callable[[Any], Any], size: int, seed: int) -> dict[str, np.ndarray]:
    """Log any environment, one step at a time."""
    rows, (observation, _) = [], env.reset(seed=seed)
    for _ in range(size):
        action = act(observation)
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, reward, following, terminated, truncated))
        observation = env.reset()[0] if terminated or truncated else following
    names = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
