"""What the chains believe where there is no data."""

import math

import torch as th
from torch import Tensor, nn

RANDOM_FEATURES = 64
#: The sizes of the constant and of the random features, beside inputs of length 1
_CONSTANT, _RANDOM = 1 / 2, 1 / 6
#: Most rows in one conditioning, since its cost is cubic in them
_MAX_ROWS = 128


class Prior(nn.Module):
    """A random function for each chain and action, linear in the inputs and in some rarely active features of them.

    The functions sum to 0 over the chains. They are conditioned on being 0 wherever an action has been tried, so they
    can be large enough to pay for a long search, and yet leave a network nothing to cancel.
    """

    projection: Tensor
    thresholds: Tensor
    weights: Tensor

    def __init__(self, inputs: int, chains: int, actions: int) -> None:
        super().__init__()
        size = _RANDOM * math.sqrt(2 / RANDOM_FEATURES)
        # A last feature with no projection is the constant.
        self.register_buffer("projection", th.cat([size * th.randn(inputs, RANDOM_FEATURES), th.zeros(inputs, 1)], 1))
        self.register_buffer("thresholds", th.cat([size * (th.randn(RANDOM_FEATURES) / 2 - 1), th.tensor([_CONSTANT])]))
        weights = th.randn(inputs + RANDOM_FEATURES + 1, chains, actions)
        self.register_buffer("weights", weights - weights.mean(1, keepdim=True))

    def features(self, inputs: Tensor) -> Tensor:
        return th.cat([inputs, th.addmm(self.thresholds, inputs, self.projection).relu_()], 1)

    def forward(self, inputs: Tensor) -> Tensor:
        """From (n, inputs) to (chains, n, actions)."""
        weights = self.weights
        return (self.features(inputs) @ weights.flatten(1)).unflatten(1, weights.shape[1:]).transpose(0, 1)

    def pass_on(self) -> None:
        """Give each chain its neighbour's function. Only the beliefs about what is untried change."""
        self.weights.copy_(self.weights.roll(1, 1))

    def condition(self, inputs: Tensor, tried: Tensor, damping: float) -> None:
        """Make a Kalman analysis of observing 0 at (n, inputs), for the one-hot actions ``tried``. The chains share its gain.

        :param damping: The observations' noise, over their mean prior variance.
        """
        features, tried, weights = self.features(inputs[:_MAX_ROWS]), tried[:_MAX_ROWS], self.weights.flatten(1)
        values = ((features @ weights).unflatten(1, self.weights.shape[1:]) @ tried[..., None])[..., 0]
        gram = (features @ features.T).mul_(tried @ tried.T)
        gram.diagonal().add_(gram.trace(), alpha=damping / len(gram))
        factors = th.linalg.solve_ex(gram, values).result
        weights.addmm_(features.T, (factors[..., None] * tried[:, None]).flatten(1), alpha=-1)
