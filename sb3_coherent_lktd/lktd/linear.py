"""Linear function approximation (section 3.1 and eq. 41 of the LKTD paper).

With ``net_arch=[]`` the Q-network is one linear layer on an extractor's features, and its bias is the constant feature.
Saved models refer to these classes by module path.
"""

import itertools
import math

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_coherent_lktd.common import checks

MAX_FEATURES = 1_000_000


def convergent_step_size(total_updates: int, scale: float = 1.0, exponent: float = 0.9) -> float:
    """Return the constant step size of Remark 1, t0 / T^α, with which the chain converges as the run grows longer.

    :param total_updates: T, the number of gradient steps in the run.
    :param scale: t0.
    :param exponent: α, between 4/5 and 1.
    """
    updates = checks.count("total_updates", total_updates)
    return checks.positive("scale", scale) / updates ** checks.between(0.8, 1)("exponent", exponent)


class _BoxFeatures(BaseFeaturesExtractor):
    """Fixed features of a Box observation, which is first mapped from its bounds to [0, 1]."""

    low: th.Tensor
    span: th.Tensor

    def __init__(self, space: spaces.Box, n_features: int, remedy: str, low: ArrayLike | None, high: ArrayLike | None) -> None:
        if n_features > MAX_FEATURES:
            raise ValueError(f"{type(self).__name__} would have more than {MAX_FEATURES:,} features. Lower `{remedy}`.")
        super().__init__(space, n_features)
        try:
            lows, highs = (
                np.broadcast_to(np.asarray(own if given is None else given, dtype=np.float64), space.shape).flatten()
                for given, own in ((low, space.low), (high, space.high))
            )
        except ValueError:
            checks.refuse("low` and `high", (low, high), f"numbers, or arrays of shape {space.shape}")
        # Some environments write "unbounded" as the largest float32.
        if not ((np.abs([lows, highs]) < 1e30).all() and (lows < highs).all()):
            allowed = "finite with low < high. Pass them in `features_extractor_kwargs` if the space has no bounds"
            checks.refuse("low` and `high", (lows.tolist(), highs.tolist()), allowed)
        self.register_buffer("low", th.tensor(lows, dtype=th.float32))
        self.register_buffer("span", th.tensor(highs - lows, dtype=th.float32))

    def _scaled(self, observations: th.Tensor) -> th.Tensor:
        return (observations.flatten(1) - self.low) / self.span


def _size(space: spaces.Space) -> int:
    if not isinstance(space, spaces.Box):
        checks.refuse("observation_space", space, "a Box")
    return math.prod(space.shape)


class PolynomialExtractor(_BoxFeatures):
    """Every monomial of degree 1 to ``degree`` in the observation, mapped to [-1, 1].

    :param low: Lower bounds to use in place of the space's.
    :param high: Upper bounds to use in place of the space's.
    """

    factors: th.Tensor

    def __init__(
        self, observation_space: spaces.Box, degree: int = 2, low: ArrayLike | None = None, high: ArrayLike | None = None
    ) -> None:
        size, degree = _size(observation_space), checks.count("degree", degree)
        super().__init__(observation_space, math.comb(size + degree, degree) - 1, "degree", low, high)
        # Index 0 stands for a factor of 1. The first combination, all ones, is the layer's bias.
        factors = list(itertools.combinations_with_replacement(range(size + 1), degree))[1:]
        self.register_buffer("factors", th.tensor(factors), persistent=False)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        values = th.nn.functional.pad(2 * self._scaled(observations) - 1, (1, 0), value=1.0)
        return values[:, self.factors].prod(dim=2)


class GaussianKernelExtractor(_BoxFeatures):
    """Gaussian bumps of height 1, at the centres of a regular grid of cells over the observation space.

    :param grid_size: Cells along each dimension. There are ``grid_size ** dimensions`` features.
    :param width: Standard deviation of a bump, in cells.
    :param low: Lower bounds to use in place of the space's.
    :param high: Upper bounds to use in place of the space's.
    """

    def __init__(
        self,
        observation_space: spaces.Box,
        grid_size: int = 5,
        width: float = 1.0,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
    ) -> None:
        grid_size = checks.count("grid_size", grid_size)
        super().__init__(observation_space, grid_size ** _size(observation_space), "grid_size", low, high)
        self.grid_size, self.width = grid_size, checks.positive("width", width)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        centres = th.arange(self.grid_size, device=observations.device) + 0.5
        distances = (self.grid_size * self._scaled(observations)[:, :, None] - centres) / self.width
        features, *others = th.exp(-0.5 * distances.square()).unbind(1)
        for bumps in others:
            features = (features[:, :, None] * bumps[:, None, :]).flatten(1)
        return features
