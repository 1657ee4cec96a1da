"""Running normalization of a task's features."""

import torch as th
from torch import Tensor, nn

#: An outlier lies this many times the range of its column's middle three quarters from the median.
_FENCE = 20
#: The least scale of a feature, over its size. float32 has about a hundred values in such a span.
_RESOLUTION = 1e-5


def weight_of_newest(count: float, least: float) -> float:
    """Return the share of the newest of some batches in a running mean that mostly reflects their last third."""
    return min(max(3 / count, least), 1.0)


class Normalizer(nn.Module):
    """Takes features to inputs with mean 0 and a given root mean square length."""

    origin: Tensor
    moments: Tensor
    shift: Tensor
    factor: Tensor
    length: Tensor

    def __init__(self, features: int, length: float = 1.0) -> None:
        super().__init__()
        # The mean, variance, least and greatest value are counted from the first one seen, which spares float32 an offset.
        self.register_buffer("origin", th.zeros(features))
        self.register_buffer("moments", th.zeros(4, features))
        self.register_buffer("shift", th.zeros(features))
        self.register_buffer("factor", th.ones(features))
        self.register_buffer("length", th.tensor(length))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.shift) * self.factor

    def folded(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first layer that does to features what a given one does to inputs. Further inputs may follow those."""
        ours, others = weight.tensor_split([len(self.factor)], -1)
        ours = ours * self.factor
        return th.cat([ours, others], -1), bias - ours @ self.shift

    def follow(self, features: Tensor, weight: float, pooled: bool) -> None:
        """Mix a batch into the moments.

        :param pooled: Whether all features share one scale. Learned ones must, as some of them all but die.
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
            if not pooled:  # Rounding must not pass for a signal, as it would in a large number that hardly changes.
                scales = scales.maximum(self.shift.abs() * th.where(variance > 0, _RESOLUTION, 1.0))
            self.factor.copy_(self.length / (scales * (variance / scales.square()).sum().sqrt()))


def _without_outliers(features: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Put the median in the place of a column's extreme, if that lies far outside its bulk, as a code for "no reading" does.

    Other far values count. They may be all that matters, as with the speed of an object that is mostly at rest.
    """
    ordered, tail = features.sort(0).values, len(features) // 8
    middle, bulk = ordered[len(features) // 2], ordered[-1 - tail] - ordered[tail]
    is_far = (bulk > 0) & ((features - middle).abs() > _FENCE * bulk)
    return th.where(is_far & ((features == low) | (features == high)), middle, features)


def _scales(mean: Tensor, variance: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The standard deviation would blow up a flag that is rarely set, so a feature with two values gets its range.

    The variance reaches its bound, (high - mean)(mean - low), for such features alone. One that never varied gets the median.
    """
    two_valued = (variance / ((high - mean) * (mean - low))).nan_to_num(1.0).clamp(0, 1)
    scales = th.maximum(variance.sqrt(), two_valued * (high - low))
    return th.where(scales > 0, scales, scales[scales > 0].median())
