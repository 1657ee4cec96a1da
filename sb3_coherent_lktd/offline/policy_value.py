"""The result of ``evaluate_offline``, and the rule that combines the LSTD estimate with the simulated one."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from sb3_coherent_lktd.offline.simulation import Rollouts
from sb3_coherent_lktd.tables.analysis.checks import Check

#: The spread of the simulation's members is inflated by this factor, because they share the data and so some of their errors.
MEMBER_MARGIN = 1.5
#: The share of the simulation's error on the behaviour policy's value that is assumed not to cancel in a gain
CONTROL_SHARE = 0.15
#: The standard deviation of a simulated return that is out of distribution, as a share of the behaviour policy's value
UNSEEN_SHARE = 0.5
#: The weight of the two estimates' disagreement in the standard deviation. Each can be confidently wrong, but seldom in the
#: same way.
DISAGREEMENT = 1.5
#: The standard normal quantiles at which the samples lie
QUANTILES = special.ndtri((np.arange(100) + 0.5) / 100)


@dataclass(frozen=True)
class PolicyValue:
    """What ``evaluate_offline`` returns: a discounted return, or a difference of two."""

    mean: float
    std: float
    lower: float
    upper: float
    #: Evenly spaced quantiles of the estimate's distribution
    samples: np.ndarray
    level: float
    #: The discounted number of steps. The value divided by this is the mean reward per step.
    horizon: float
    #: The share of the return that comes from actions or states that are out of distribution
    unseen: float
    #: If a baseline was given: its value, and the policy's value minus it. The gain's interval comes from paired errors.
    baseline: "PolicyValue | None" = None
    gain: "PolicyValue | None" = None
    #: For a table, the outcomes of its checks. If one has failed, the intervals hold every return that is possible.
    checks: tuple[Check, ...] = ()


class Normal(NamedTuple):
    mean: float
    std: float

    def as_value(self, bounds: tuple[float, float], level: float, horizon: float, unseen: float) -> PolicyValue:
        mean, half = float(np.clip(self.mean, *bounds)), special.ndtri((1 + level) / 2) * self.std
        lower, upper = np.clip([mean - half, mean + half], *bounds).tolist()
        return PolicyValue(mean, self.std, lower, upper, np.clip(mean + self.std * QUANTILES, *bounds), level, horizon, unseen)


def combine(
    solved: list[Normal], played: list[Rollouts], clone: Rollouts, logged: float, starts: int
) -> tuple[list[Normal], list[float]]:
    """Weight the LSTD and the simulated estimates by their precisions, and widen the result by their disagreement.

    :param solved: The LSTD estimates of the policy's value and, with a baseline, of the baseline's value and of the gain.
    :param played: The rollouts of the policy, and of any baseline.
    :param clone: The rollouts of the cloned behaviour policy. They are a control for the simulation's error, since ``logged``
        is that policy's value in the real data.
    :param starts: How many distinct starts were played.
    :return: The combined estimates, in the order of ``solved``, and for each the share of simulated steps that are out of
        distribution, beyond the control's share.
    """
    miss, returns = clone.returns.mean() - logged, [each.returns for each in played]
    misses, unseen = [miss] * len(played), [max(each.unseen - clone.unseen, 0.0) for each in played]
    if len(played) == 2:
        returns.append(returns[0] - returns[1])
        misses.append(CONTROL_SHARE * miss * returns[2].any())
        unseen.append(max(unseen) * returns[2].any())
    pairs = []
    for first, totals, control, outside in zip(solved, returns, misses, unseen, strict=True):
        spreads = MEMBER_MARGIN * totals.mean(1).std(ddof=1), totals.mean(0).std() / math.sqrt(starts)
        # LSTD looks only one step ahead, so it misses a slow drift out of distribution, which the simulation detects.
        risk = outside * abs(logged)
        second = Normal(totals.mean(), math.hypot(*spreads, control, UNSEEN_SHARE * risk))
        pairs.append((Normal(first.mean, math.hypot(first.std, risk)), second))
    # All estimates use the weight that is optimal for the last one, so that the gain stays the difference of the two values.
    weight = pairs[-1][0].std ** 2 / (pairs[-1][0].std ** 2 + pairs[-1][1].std ** 2 or 1.0)
    return [_weighted(*pair, weight) for pair in pairs], unseen


def _weighted(first: Normal, second: Normal, weight: float) -> Normal:
    gap = DISAGREEMENT * (first.mean - second.mean) * math.sqrt(weight * (1 - weight))
    std = math.hypot((1 - weight) * first.std, weight * second.std, gap)
    return Normal(float(first.mean + weight * (second.mean - first.mean)), std)
