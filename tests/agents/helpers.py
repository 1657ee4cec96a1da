import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_coherent_lktd import CoherentDDPG, CoherentDQN
from tests.helpers import ToyEnv


def make_ddpg(env=None, policy="MlpPolicy", cls=CoherentDDPG, **kwargs):
    kwargs["policy_kwargs"] = {"net_arch": [16, 8]} | kwargs.get("policy_kwargs", {})
    defaults = {"learning_starts": 20, "batch_size": 32, "buffer_size": 1000, "seed": 0, "device": "cpu"}
    return cls(policy, env or ToyEnv(), **defaults | kwargs)


def make(env=None, policy="MlpPolicy", cls=CoherentDQN, **kwargs):
    kwargs["policy_kwargs"] = {"net_arch": [16, 8]} | kwargs.get("policy_kwargs", {})
    defaults = {"learning_starts": 20, "batch_size": 16, "buffer_size": 1000, "seed": 0, "device": "cpu"}
    defaults |= {"n_chains": 4} if issubclass(cls, CoherentDQN) else {"ensemble_interval": 1}
    return cls(policy, env or ToyEnv(action_space=spaces.Discrete(3)), **defaults | kwargs)


class Masked(gym.Env):
    """Two states take turns. Action 2 pays 10 in state 0, and is forbidden in state 1. Any other pays 1."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def action_masks(self):
        return np.array([True, True, self.steps % 2 == 0])

    def step(self, action):
        assert self.action_masks()[action]
        self.steps += 1
        return self.steps % 2, 10.0 if action == 2 else 1.0, False, self.steps == 7, {}
