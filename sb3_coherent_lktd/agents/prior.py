"""Randomized prior functions, which make the members disagree where there is no data."""

import math

import torch as th
from torch import Tensor, nn

#: The scales of the constant feature and of the random features, relative to inputs of norm 1
_CONSTANT, _RANDOM = 1 / 2, 1 / 6
#: Inputs are clipped to this magnitude. Otherwise a prior function's value at an outlier would dwarf every TD error in its
#: batch.
_REACH = 10.0
#: The most rows that one call of ``condition`` uses, since its cost is cubic in their number
_MAX_ROWS = 128


class Prior(nn.Module):
    """A random function for each member and output, linear in the inputs and in sparse random ReLU features of them.

    The functions sum to 0 over the members. They are conditioned on being 0 wherever an action has been tried. So they can be
    large enough to make a long search look worthwhile, and yet the networks do not have to learn to cancel them on the data.
    """

    projection: Tensor
    thresholds: Tensor
    weights: Tensor

    def __init__(self, inputs: int, members: int, outputs: int, random_features: int) -> None:
        super().__init__()
        size = _RANDOM * math.sqrt(2 / random_features)
        # The last feature has a projection of 0, which makes it the constant.
        self.register_buffer("projection", th.cat([size * th.randn(inputs, random_features), th.zeros(inputs, 1)], 1))
        self.register_buffer("thresholds", th.cat([size * (th.randn(random_features) / 2 - 1), th.tensor([_CONSTANT])]))
        weights = th.randn(inputs + random_features + 1, members, outputs)
        self.register_buffer("weights", weights - weights.mean(1, keepdim=True))
        #: For each batch since ``shrink`` last checked, the functions' median absolute value at its actions
        self._remainders: list[Tensor] = []

    def features(self, inputs: Tensor) -> Tensor:
        inputs = inputs[:, -len(self.projection) :].clamp(-_REACH, _REACH)
        return th.cat([inputs, th.addmm(self.thresholds, inputs, self.projection).relu_()], 1)

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (n, inputs) to (members, n, outputs)."""
        weights = self.weights
        return (self.features(inputs) @ weights.flatten(1)).view(-1, *weights.shape[1:]).transpose(0, 1)

    def condition(self, inputs: Tensor, directions: Tensor, damping: float) -> Tensor:
        """Condition the functions on being 0 at (n, inputs), along (n, outputs) directions.

        This is a Kalman update of their weights, in which all members share one Gram matrix.

        :param damping: The variance of the measurement noise, relative to the functions' mean prior variance at these rows.
        :return: (rows, members), the functions' values at these rows before the update.
        """
        features, directions, weights = self.features(inputs[:_MAX_ROWS]), directions[:_MAX_ROWS], self.weights.flatten(1)
        values = ((features @ weights).view(-1, *self.weights.shape[1:]) * directions.unsqueeze(1)).sum(2)
        gram = (features @ features.T).mul_(directions @ directions.T)
        gram.diagonal().add_(gram.trace(), alpha=damping / len(gram))
        factors = th.linalg.solve_ex(gram, values).result
        weights.addmm_(features.T, (factors.unsqueeze(2) * directions.unsqueeze(1)).flatten(1), alpha=-1)
        return values

    def shrink(self, values: Tensor, tolerance: float, batches: int) -> None:
        """Record the values that :meth:`condition` returned, and scale the functions down if those stay large.

        The check is made every ``batches`` calls, and applies only if every one of those batches exceeded ``tolerance``. A
        discovery leaves large values for just a few batches. Large values in all of them mean that there are more features
        than the conditioning can keep up with.
        """
        self._remainders.append(values.abs().median())
        if len(self._remainders) == batches:
            if (least := th.stack(self._remainders).min().item()) > tolerance:
                self.weights.mul_(tolerance / least)
            self._remainders.clear()
