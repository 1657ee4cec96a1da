"""The scales of a task's observations and returns, from the batches that are replayed."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np
import torch as th
from torch import Tensor, nn

from sb3_coherent_lktd.common.replay import Batch

#: The most steps that a return is taken to span, where nothing discounts or ends it
MAX_HORIZON = 1000
#: An outlier lies this many times the range of its column's middle three quarters from the median.
_FENCE = 20
#: The least scale of a feature, over its size. float32 has about a hundred values in such a span.
_RESOLUTION = 1e-5


def weight_of_newest(count: int, least: float) -> float:
    """The share of the newest of some batches in a running mean. The first ones are soon forgotten."""
    return min(max(3 / count, least), 1.0)


@dataclass
class RewardMoments:
    """Running means and extremes over single transitions."""

    mean: float = 0.0
    root_mean_square: float = 0.0
    discount: float = 0.0
    end: float = 0.0
    #: The least and the greatest reward, with the 0 that follows an episode's end
    low: float = 0.0
    high: float = 0.0
    #: The share of real ends, where ``end`` counts time limits too
    termination: float = 0.0
    #: The share of rewards that are not 0
    paid: float = 1.0

    def add(self, batch: Batch, weight: float) -> None:
        rewards, discounts = batch.outcomes[0].rewards.astype(float), batch.outcomes[0].discounts
        size = len(rewards)
        self.mean += weight * (float(rewards.sum()) / size - self.mean)
        self.root_mean_square = math.sqrt((1 - weight) * self.root_mean_square**2 + weight * (rewards @ rewards) / size)
        self.discount += weight * (float(discounts.sum()) / size - self.discount)
        self.end += weight * (np.count_nonzero(batch.ends) / size - self.end)
        self.termination += weight * (1 - np.count_nonzero(discounts) / size - self.termination)
        self.paid += weight * (np.count_nonzero(rewards) / size - self.paid)
        self.low, self.high = min(self.low, float(rewards.min())), max(self.high, float(rewards.max()))

    def return_range(self, gamma: float) -> tuple[float, float]:
        """Return the least and the greatest return that such rewards can add up to."""
        steps = 1 / (1 - gamma) if gamma < 1 else math.inf
        return self.low and self.low * steps, self.high and self.high * steps

    def return_size(self, gamma: float, longest: float = math.inf) -> float:
        """Return the root mean square that the discounted return would have if the rewards were independent, or 1 for 0.

        :param longest: The most steps that a return is taken to span.
        """
        variance = max(self.root_mean_square**2 - self.mean**2, 0.0)
        steps, squared_steps = (min(horizon(discount), longest) for discount in (self.discount, gamma * self.discount))
        return math.sqrt((self.mean * steps) ** 2 + variance * squared_steps) or 1.0


def horizon(discount: float) -> float:
    return 1 / max(1 - discount, 1 / MAX_HORIZON)


class Units(nn.Module):
    """Takes features to inputs with mean 0 and a mean squared length of 1, and holds the size of the returns."""

    origin: Tensor
    moments: Tensor
    shift: Tensor
    factor: Tensor
    return_size: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        # The mean, variance, least and greatest value are counted from the first one seen, which spares float32 an offset.
        self.register_buffer("origin", th.zeros(features))
        self.register_buffer("moments", th.zeros(4, features))
        self.register_buffer("shift", th.zeros(features))
        self.register_buffer("factor", th.ones(features))
        self.register_buffer("return_size", th.ones(()))
        #: How many batches it has seen
        self.batches, self.rewards = 0, RewardMoments()

    def get_extra_state(self) -> Tensor:
        return th.tensor([self.batches, *dataclasses.astuple(self.rewards)], dtype=th.float32)

    def set_extra_state(self, state: Tensor) -> None:
        self.batches, self.rewards = int(state[0]), RewardMoments(*state[1:].tolist())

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
            self.factor.copy_(1 / (scales * (variance / scales.square()).sum().sqrt()))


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
