import numpy as np
from gymnasium import spaces

from tests.helpers import ToyEnv, toy_envs

#: One observation, to within 1e-6, so that the features stay as they are.
STILL = spaces.Box(np.float32(1), np.float32(1 + 1e-6), (3,))


def make(algo, env=None, policy="MlpPolicy", **kwargs):
    """A small seeded model of a stock or a coherent class."""
    defaults = {"buffer_size": 5000, "learning_starts": 0, "batch_size": 8, "seed": 0, "device": "cpu"}
    kwargs["policy_kwargs"] = {"net_arch": [5]} | kwargs.get("policy_kwargs", {})
    return algo(policy, ToyEnv() if env is None else env, **defaults | kwargs)


def still_envs(*lengths):
    return toy_envs(*lengths, observation_space=STILL)


def before_tanh(env):
    """(steps, envs, actions), from what environments with actions in [-1, 1] received."""
    return np.arctanh(np.stack([each.actions for each in env.envs], axis=1).astype(float))
