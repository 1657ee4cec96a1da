"""Small tasks whose Q* can be computed. Each is a table of what may follow a state and an action."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from scipy import stats

#: A chance, the next state, the mean reward, and whether the episode ends
Outcome = tuple[float, int, float, bool]


class KnownTask(gym.Env[Any, int]):
    """Episodes start in any of ``starts``. The observation is the state, as a Discrete or as a number in a Box."""

    states: int
    actions: int
    discrete = False
    gamma, reward_std, limit = 0.9, 0.0, 50

    def __init__(self) -> None:
        self.observation_space = spaces.Discrete(self.states) if self.discrete else spaces.Box(0, self.states - 1, (1,))
        self.action_space = spaces.Discrete(self.actions)
        self.table = [[[*self.outcomes(state, action)] for action in range(self.actions)] for state in range(self.states)]

    def outcomes(self, state: int, action: int) -> Iterator[Outcome]:
        raise NotImplementedError

    @property
    def starts(self) -> np.ndarray:
        return np.arange(self.states)

    def observe(self, states: Any) -> Any:
        return np.asarray(states) if self.discrete else np.asarray(states, np.float32)[..., None]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state, self.steps = self.np_random.choice(self.starts), 0
        return self.observe(self.state), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        outcomes = self.table[self.state][action]
        index = np.searchsorted(np.cumsum([outcome[0] for outcome in outcomes[:-1]]), self.np_random.random())
        (_, self.state, reward, ended), self.steps = outcomes[index], self.steps + 1
        return (
            self.observe(self.state),
            reward + self.reward_std * self.np_random.normal(),
            ended,
            self.steps >= self.limit,
            {},
        )

    @functools.cached_property
    def matrices(self) -> tuple[np.ndarray, np.ndarray]:
        chances, rewards = np.zeros((self.states, self.actions, self.states)), np.zeros((self.states, self.actions))
        for state, action in np.ndindex(rewards.shape):
            for chance, following, reward, ended in self.table[state][action]:
                chances[state, action, following] += chance * (not ended)
                rewards[state, action] += chance * reward
        return chances, rewards

    def q_values(self, policy: np.ndarray | None = None) -> np.ndarray:
        """Return Q* for every state, or the Q-values of a policy's action in each."""
        chances, rewards = self.matrices
        q = np.zeros_like(rewards)
        for _ in range(round(30 / (1 - self.gamma))):
            q = rewards + self.gamma * chances @ (q.max(1) if policy is None else q[np.arange(self.states), policy])
        return q


class Inventory(KnownTask):
    """Costs in the hundreds. Order 0, 4, 8 or 12 items for a store that holds 20, against a Poisson demand."""

    states, actions = 21, 4

    def outcomes(self, state: int, action: int) -> Iterator[Outcome]:
        stock, chances = min(state + 4 * action, 20), stats.poisson.pmf(np.arange(16), 4)
        for demand, chance in enumerate(chances / chances.sum()):
            cost = 100 * (action > 0) + 80 * action + 5 * max(stock - demand, 0) + 80 * max(demand - stock, 0)
            yield chance, max(stock - demand, 0), -cost, False


class LongInventory(Inventory):
    """The same with a horizon ten times as long."""

    gamma, limit = 0.99, 200


class NoisyRing(KnownTask):
    """Noisy rewards. Step back, stay or step on around a ring, with noise twice the size of the rewards' differences."""

    states, actions, discrete, reward_std = 8, 3, True, 1.0

    def outcomes(self, state: int, action: int) -> Iterator[Outcome]:
        yield 1, (state + action - 1) % 8, np.random.default_rng(0).normal(0, 0.5, (8, 3))[state, action], False


class SlipperyLake(KnownTask):
    """Noisy transitions. Cross a 4 x 4 lake with holes, and slip sideways one time in five."""

    states, actions, discrete, gamma = 16, 4, True, 0.95
    starts = np.array([0, 1, 2, 3, 4, 6, 8, 9, 10, 13, 14])

    def outcomes(self, state: int, action: int) -> Iterator[Outcome]:
        for turn, chance in (0, 0.8), (1, 0.1), (3, 0.1):
            move = ((0, -1), (1, 0), (0, 1), (-1, 0))[(action + turn) % 4]
            following = int(np.clip(np.add(divmod(state, 4), move), 0, 3) @ (4, 1))
            yield chance, following, float(following == 15), following not in self.starts


class RareReward(KnownTask):
    """Rare, small rewards. Along a line, the chance of 0.01 grows from 0.2% to 3.2%."""

    states, actions = 10, 2

    def outcomes(self, state: int, action: int) -> Iterator[Outcome]:
        following = min(max(state + 2 * action - 1, 0), 9)
        chance = 0.002 + 0.03 * (following / 9) ** 2
        yield from ((chance, following, 0.01, False), (1 - chance, following, 0.0, False))


class Machine(KnownTask):
    """Run, service or replace a machine that earns less, and breaks more often, as it wears. `learn` was not tuned on it."""

    states, actions, gamma, reward_std = 12, 3, 0.95, 2.0

    def outcomes(self, state: int, action: int) -> Iterator[Outcome]:
        if action:
            yield (1, max(state - 3, 0), -5.0, False) if action == 1 else (1, 0, -25.0, False)
            return
        breaks = 0.02 * state
        yield breaks, 11, -30.0, False
        yield from (((1 - breaks) / 2, min(state + wear, 11), 20 - 1.5 * state, False) for wear in (0, 1))


TASKS = {task.__name__: task for task in (Inventory, LongInventory, NoisyRing, SlipperyLake, RareReward, Machine)}


def random_log(env: gym.Env[Any, int], size: int, seed: int, actions: int | None = None) -> dict[str, np.ndarray]:
    """Log uniformly random actions, or those among the first few."""
    drawn = iter(np.random.default_rng([seed, 1]).integers(actions or env.action_space.n, size=size))
    return record(env, lambda _: next(drawn), size, seed)


def record(env: gym.Env[Any, int], act: Callable[[Any], int], size: int, seed: int) -> dict[str, np.ndarray]:
    rows, (observation, _) = [], env.reset(seed=seed)
    for _ in range(size):
        action = act(observation)
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, reward, following, terminated, truncated))
        observation = env.reset()[0] if terminated or truncated else following
    names = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
