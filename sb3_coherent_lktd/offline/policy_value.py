"""The result of ``evaluate_offline``, and how two estimates of it become one."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from sb3_coherent_lktd.offline.simulation import Rollouts
from sb3_coherent_lktd.tables.analysis.checks import Check

#: The simulation's standard deviation over that of its members, which share the data and so some of their errors
MEMBER_MARGIN = 1.5
#: The share of what the simulation gets wrong of the log's own return that does not cancel in a gain
CONTROL_SHARE = 0.15
#: The standard deviation of a simulated return outside the data, as a share of the log's return
UNSEEN_SHARE = 0.5
#: How much the disagreement of the two estimates counts. Each can be confidently wrong, but seldom in the same way.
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
    #: The discounted number of steps. The value over this is the reward for each step.
    horizon: float
    #: The share of the return that comes of actions or states that the log has not seen
    unseen: float
    #: With a baseline: its value, and the policy's less that. The gain's interval is paired.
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
    solved: list[Normal], played: list[Rollouts], clone: Rollouts, logged: Normal, starts: int
) -> tuple[list[Normal], list[float]]:
    """Weigh the solve and the simulation by their precisions, and widen the result by their disagreement.

    :param solved: The policy's value, and with a baseline that one's and the gain.
    :param played: The rollouts of the policy, and of any baseline.
    :param clone: The rollouts of the model of the log's behaviour. They are a control, as ``logged`` is its real value.
    :param starts: How many distinct starts were played.
    :return: The same estimates, and for each the share of the simulated steps outside the data, beyond the control's.
    """
    miss, returns = clone.returns.mean() - logged.mean, [each.returns for each in played]
    misses, unseen = [miss] * len(played), [max(each.unseen - clone.unseen, 0.0) for each in played]
    if len(played) == 2:
        returns.append(returns[0] - returns[1])
        misses.append(CONTROL_SHARE * miss * returns[2].any())
        unseen.append(max(unseen) * returns[2].any())
    pairs = []
    for first, totals, control, outside in zip(solved, returns, misses, unseen, strict=True):
        spreads = MEMBER_MARGIN * totals.mean(1).std(ddof=1), totals.mean(0).std() / math.sqrt(starts)
        # The solve looks one step ahead, and so misses a slow drift out of the data, which the simulation sees.
        risk = outside * abs(logged.mean)
        second = Normal(totals.mean(), math.hypot(*spreads, control, UNSEEN_SHARE * risk))
        pairs.append((Normal(first.mean, math.hypot(first.std, risk)), second))
    # All have the weight that is best for the last, so that the gain is still the difference of the two values.
    weight = pairs[-1][0].std ** 2 / (pairs[-1][0].std ** 2 + pairs[-1][1].std ** 2 or 1.0)
    return [_weighted(*pair, weight) for pair in pairs], unseen


def _weighted(first: Normal, second: Normal, weight: float) -> Normal:
    gap = DISAGREEMENT * (first.mean - second.mean) * math.sqrt(weight * (1 - weight))
    std = math.hypot((1 - weight) * first.std, weight * second.std, gap)
    return Normal(float(first.mean + weight * (second.mean - first.mean)), std)
