"""Fixed input features for the prior functions.

They are used when the features extractor has weights, since it would learn to hide an observation's novelty from those
functions.
"""

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_coherent_lktd.common.normalization import Normalizer


class FrozenFeatures(nn.Module):
    """The flattened observation. If it has more than ``limit`` values, neighbouring ones are averaged."""

    def __init__(self, observation_space: spaces.Space, limit: int) -> None:
        super().__init__()
        self.observation_space, self.size = observation_space, min(spaces.flatdim(observation_space), limit)
        self.normalizer = Normalizer(self.size)

    def forward(self, obs: PyTorchObs) -> Tensor:
        """Return (n, size), before normalization."""
        numbers = preprocess_obs(obs, self.observation_space)
        parts = [numbers[key] for key in sorted(numbers)] if isinstance(numbers, dict) else [numbers]
        flat = th.cat([part.reshape(len(part), -1) for part in parts], 1)
        return flat if flat.shape[1] == self.size else nn.functional.adaptive_avg_pool1d(flat, self.size)
