import copy
import io

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn


class ToyEnv(gym.Env):
    """Random observations from any space. It keeps the actions that it gets, and refuses any outside its space."""

    def __init__(self, observation_space=None, action_space=None, length=11, scale=1.0):
        self.observation_space = copy.deepcopy(observation_space) or spaces.Box(-scale, scale, (3,))
        self.action_space = action_space or spaces.Box(-1, 1, (2,))
        self.length = length
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.age = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(np.array(action))
        self.age += 1
        return self.observation_space.sample(), float(np.mean(action)), False, self.age >= self.length, {}


def toy_envs(*lengths, **kwargs):
    """One environment for each episode length."""
    return DummyVecEnv([lambda length=length: ToyEnv(length=length, **kwargs) for length in lengths])


class Extractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 7)
        self.layers = nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.BatchNorm1d(7))

    def forward(self, observations):
        return self.layers(observations)


def make(algo, env=None, policy="MlpPolicy", **kwargs):
    """A small seeded model of a stock or a coherent class."""
    defaults = {"n_steps": 16, "seed": 0, "device": "cpu"}
    if issubclass(algo, PPO):
        defaults |= {"n_epochs": 2, "batch_size": 16}
    kwargs["policy_kwargs"] = {"net_arch": [5]} | kwargs.get("policy_kwargs", {})
    return algo(policy, ToyEnv() if env is None else env, **defaults | kwargs)


def weights(model):
    return th.nn.utils.parameters_to_vector(model.policy.parameters()).detach().clone()


def saved(model):
    file = io.BytesIO()
    model.save(file)
    return file


def passing_on(parent, name, calls):
    """A subclass whose override of a method notes the call and passes it on."""

    def method(self, *args, **kwargs):
        calls.append(args)
        return getattr(super(cls, self), name)(*args, **kwargs)

    cls = type("Passing", (parent,), {name: method, "__module__": __name__})
    return cls


class Call(BaseCallback):
    """Call functions of the callback itself. ``step`` may return False to stop the run."""

    def __init__(self, start=None, step=None, end=None):
        super().__init__()
        self.start, self.step, self.end = start, step, end

    def _on_rollout_start(self):
        if self.start:
            self.start(self)

    def _on_step(self):
        return self.step is None or self.step(self) is not False

    def _on_rollout_end(self):
        if self.end:
            self.end(self)


class Rollouts(BaseCallback):
    """Keep what the buffer and the logger hold at the end of each rollout."""

    def __init__(self):
        super().__init__()
        self.rollouts, self.logs = [], []

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        buffer = self.model.rollout_buffer
        names = ("observations", "gaussian_actions", "episode_starts", "log_probs", "restarts")
        self.rollouts.append({name: th.as_tensor(getattr(buffer, name)).clone() for name in names})
        self.logs.append(dict(self.logger.name_to_value))

    def __getitem__(self, name):
        """(all steps, envs, ...)"""
        return th.cat([rollout[name] for rollout in self.rollouts])
