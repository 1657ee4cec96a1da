import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.helpers import ToyEnv, toy_envs


def discrete_env(**kwargs):
    return ToyEnv(action_space=spaces.Discrete(3), **kwargs)


def discrete_envs(*lengths, **kwargs):
    return toy_envs(*lengths, action_space=spaces.Discrete(3), **kwargs)


def make(algo, env=None, policy="MlpPolicy", **kwargs):
    """A small seeded model of DQN or a subclass."""
    defaults = {"buffer_size": 200, "learning_starts": 8, "batch_size": 8, "seed": 0, "device": "cpu"}
    kwargs["policy_kwargs"] = {"net_arch": [5]} | kwargs.get("policy_kwargs", {})
    return algo(policy, discrete_env() if env is None else env, **defaults | kwargs)


class Counter(gym.Env):
    """It observes its name and how many steps it has ever taken, and keeps its actions. The reward is that count."""

    observation_space = spaces.Box(0, np.inf, (2,))
    action_space = spaces.Discrete(5)

    def __init__(self, name, length, terminates=False):
        self.name, self.length, self.terminates, self.actions = name, length, terminates, []

    def observe(self):
        return np.array([self.name, len(self.actions)], dtype=np.float32)

    def reset(self, *, seed=None, options=None):
        return self.observe(), {}

    def step(self, action):
        self.actions.append(int(action))
        ends = len(self.actions) % self.length == 0
        return self.observe(), float(len(self.actions)), ends and self.terminates, ends and not self.terminates, {}
