"""What the members believe where there is no data."""

import math

import torch as th
from torch import Tensor, nn

#: The sizes of the constant and of the random features, beside inputs of length 1
_CONSTANT, _RANDOM = 1 / 2, 1 / 6
#: An input counts as no larger than this. The prior at an outlier would otherwise dwarf every error in its batch.
_REACH = 10.0
#: Most rows in one conditioning, since its cost is cubic in them
_MAX_ROWS = 128


class Prior(nn.Module):
    """A random function for each member and output, linear in the inputs and in some rarely active features of them.

    The functions sum to 0 over the members. They are conditioned on being 0 wherever an action has been tried, so they
    can be large enough to pay for a long search, and yet leave a network nothing to cancel.
    """

    projection: Tensor
    thresholds: Tensor
    weights: Tensor

    def __init__(self, inputs: int, members: int, outputs: int, random_features: int) -> None:
        super().__init__()
        size = _RANDOM * math.sqrt(2 / random_features)
        # A last feature with no projection is the constant.
        self.register_buffer("projection", th.cat([size * th.randn(inputs, random_features), th.zeros(inputs, 1)], 1))
        self.register_buffer("thresholds", th.cat([size * (th.randn(random_features) / 2 - 1), th.tensor([_CONSTANT])]))
        weights = th.randn(inputs + random_features + 1, members, outputs)
        self.register_buffer("weights", weights - weights.mean(1, keepdim=True))
        #: The functions' median size at the tried actions of each batch, since they last had a chance to shrink
        self._remainders: list[Tensor] = []

    def features(self, inputs: Tensor) -> Tensor:
        inputs = inputs[:, -len(self.projection) :].clamp(-_REACH, _REACH)
        return th.cat([inputs, th.addmm(self.thresholds, inputs, self.projection).relu_()], 1)

    def forward(self, inputs: Tensor) -> Tensor:
        """From (n, inputs) to (members, n, outputs)."""
        weights = self.weights
        return (self.features(inputs) @ weights.flatten(1)).view(-1, *weights.shape[1:]).transpose(0, 1)

    def rotate(self) -> None:
        """Give each member its neighbour's function. Only the beliefs about what is untried change."""
        self.weights.copy_(self.weights.roll(1, 1))

    def condition(self, inputs: Tensor, directions: Tensor, damping: float) -> Tensor:
        """Make a Kalman analysis of observing 0 at (n, inputs), along (n, outputs) directions. The members share its gain.

        :param damping: The observations' noise, over their mean prior variance.
        :return: (rows, members), what the functions were there before.
        """
        features, directions, weights = self.features(inputs[:_MAX_ROWS]), directions[:_MAX_ROWS], self.weights.flatten(1)
        values = ((features @ weights).view(-1, *self.weights.shape[1:]) * directions.unsqueeze(1)).sum(2)
        gram = (features @ features.T).mul_(directions @ directions.T)
        gram.diagonal().add_(gram.trace(), alpha=damping / len(gram))
        factors = th.linalg.solve_ex(gram, values).result
        weights.addmm_(features.T, (factors.unsqueeze(2) * directions.unsqueeze(1)).flatten(1), alpha=-1)
        return values

    def shrink(self, values: Tensor, tolerance: float, batches: int) -> None:
        """Take what :meth:`condition` returned. After so many batches, scale down if each left more than a tolerance.

        A discovery leaves much for a few batches, and more features than the conditioning can follow leave much in all.
        """
        self._remainders.append(values.abs().median())
        if len(self._remainders) == batches:
            if (least := th.stack(self._remainders).min().item()) > tolerance:
                self.weights.mul_(tolerance / least)
            self._remainders.clear()
