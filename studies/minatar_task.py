"""MinAtar's games, and the small convolutional network of *MinAtar: An Atari-Inspired Testbed*."""

import minatar.gym
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

minatar.gym.register_envs()


class SmallCNN(BaseFeaturesExtractor):
    def __init__(self, observation_space: spaces.Box, features_dim: int = 128) -> None:
        super().__init__(observation_space, features_dim)
        height, width, channels = observation_space.shape
        dense = nn.Linear(16 * (height - 2) * (width - 2), features_dim)
        self.layers = nn.Sequential(nn.Conv2d(channels, 16, 3), nn.ReLU(), nn.Flatten(), dense, nn.ReLU())

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.layers(observations.permute(0, 3, 1, 2))
