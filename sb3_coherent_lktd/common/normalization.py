"""Running normalization of a task's features."""

import torch as th
from torch import Tensor, nn

#: A value is an outlier if its distance from the median exceeds this many times the range of its column's middle 75%.
_FENCE = 20
#: The smallest scale of a feature, relative to its magnitude. float32 has only about a hundred values in such a span.
_RESOLUTION = 1e-5


def weight_of_newest(count: float, least: float) -> float:
    """Return the weight of the newest of ``count`` batches in a running mean that mostly reflects the last third of them."""
    return min(max(3 / count, least), 1.0)


class Normalizer(nn.Module):
    """Normalizes features to mean 0, and to a root mean square norm of ``length``."""

    origin: Tensor
    moments: Tensor
    shift: Tensor
    factor: Tensor
    length: Tensor

    def __init__(self, features: int, length: float = 1.0) -> None:
        super().__init__()
        # The moments (mean, variance, minimum and maximum) are measured from `origin`, the median of the first batch. A large
        # constant offset then costs no float32 precision.
        self.register_buffer("origin", th.zeros(features))
        self.register_buffer("moments", th.zeros(4, features))
        self.register_buffer("shift", th.zeros(features))
        self.register_buffer("factor", th.ones(features))
        self.register_buffer("length", th.tensor(length))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.shift) * self.factor

    def folded(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Fold the normalization into a first layer's weight and bias, so that the layer takes raw features.

        The weights of any inputs that follow the features are left unchanged.
        """
        ours, others = weight.tensor_split([len(self.factor)], -1)
        ours = ours * self.factor
        return th.cat([ours, others], -1), bias - ours @ self.shift

    def follow(self, features: Tensor, weight: float, pooled: bool) -> None:
        """Update the running moments with a batch, which gets the given ``weight``.

        :param pooled: Whether all features share one scale. Learned features must, because some of them are almost always 0,
            and a scale of their own would blow them up.
        """
        if weight == 1 and not self.moments.any():
            self.origin.copy_(features.median(0).values)
        offsets, (mean, variance, low, high) = features - self.origin, self.moments
        th.minimum(low, offsets.amin(0), out=low)
        th.maximum(high, offsets.amax(0), out=high)
        offsets = offsets if pooled else _without_outliers(offsets, low, high)
        change = offsets.mean(0) - mean
        variance.lerp_((offsets - offsets.mean(0)).square().mean(0), weight).add_(change.square(), alpha=weight * (1 - weight))
        mean.add_(change, alpha=weight)
        self.shift.copy_(self.origin + mean)
        if variance.any():
            scales = th.ones_like(mean) if pooled else _scales(mean, variance, low, high)
            if not pooled:  # Do not amplify the rounding errors of a large feature that hardly changes.
                scales = scales.maximum(self.shift.abs() * th.where(variance > 0, _RESOLUTION, 1.0))
            self.factor.copy_(self.length / (scales * (variance / scales.square()).sum().sqrt()))


def _without_outliers(features: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Replace a column's extreme value by the median if it is far outside the bulk, as a code for "no reading" would be.

    Other distant values are kept. They may be all that matters, as with the speed of an object that is mostly at rest.
    """
    ordered, tail = features.sort(0).values, len(features) // 8
    middle, bulk = ordered[len(features) // 2], ordered[-1 - tail] - ordered[tail]
    is_far = (bulk > 0) & ((features - middle).abs() > _FENCE * bulk)
    return th.where(is_far & ((features == low) | (features == high)), middle, features)


def _scales(mean: Tensor, variance: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Return each feature's scale: its standard deviation, or its range if it takes only two values.

    Dividing by the standard deviation would blow up a flag that is rarely set. Two-valued features are recognized by their
    variance, since only theirs reaches the bound (high - mean)(mean - low). A feature that has never varied gets the median
    scale.
    """
    two_valued = (variance / ((high - mean) * (mean - low))).nan_to_num(1.0).clamp(0, 1)
    scales = th.maximum(variance.sqrt(), two_valued * (high - low))
    return th.where(scales > 0, scales, scales[scales > 0].median())
