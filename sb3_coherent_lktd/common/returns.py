"""The horizon, and the mean, size and range of the discounted returns that a set of transitions implies."""

import math
from dataclasses import astuple, dataclass

import numpy as np
import torch as th
from torch import Tensor, nn

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.normalization import weight_of_newest

#: The cap on the horizon, which would be infinite with no discount and no termination
MAX_HORIZON = 1000
#: The smallest size of the returns, relative to their mean. float32 can still tell a thousand values apart in such a span.
_RESOLUTION = 1e-4


def horizon(discount: float) -> float:
    return 1 / max(1 - discount, 1 / MAX_HORIZON)


def return_range(rewards: np.ndarray, discounts: np.ndarray) -> tuple[float, float]:
    """Return the least and the greatest return of any sequence of these transitions.

    Each is reached by repeating one transition for ever. They may be infinite if nothing is discounted.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        returns = np.where(rewards == 0, 0.0, rewards / (1 - discounts))
    return float(returns.min()), float(returns.max())


def possible_returns(rewards: np.ndarray, discounts: np.ndarray) -> tuple[float, float]:
    """Return ``return_range``, widened to include 0, the return after a termination that may not have been seen yet."""
    low, high = return_range(rewards, discounts)
    low, high = min(low, 0.0), max(high, 0.0)
    return (low, high) if low < high else (-math.inf, math.inf)  # If all rewards are 0, their sign is unknown.


def return_size(rewards: np.ndarray, discounts: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Return the root mean square that the discounted return would have if the rewards were independent."""
    mean, square, discount = (float(np.average(part, weights=weights)) for part in (rewards, rewards**2, discounts))
    return math.sqrt((mean * horizon(discount)) ** 2 + max(square - mean**2, 0) * horizon(discount**2))


def discounted_sums(terms: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """Return s[t] = terms[t] + discounts[t] * s[t + 1] along the last axis. A discount of 0 ends a sum."""
    sums, factors, span = np.array(terms, float), np.array(discounts, float), 1
    while span < len(factors) and factors.any():  # Each pass doubles the steps that the sums span.
        sums[..., :-span] += factors[:-span] * sums[..., span:]
        factors[:-span], factors[-span:] = factors[:-span] * factors[span:], 0
        span *= 2
    return sums


@dataclass
class Moments:
    """Running means and extremes over the transitions that were replayed."""

    batches: float = 0
    reward: float = 0.0
    discount: float = 0.0
    #: The share of the transitions at which an episode ends, for any reason
    end: float = 0.0
    #: The variance that each step adds to a return
    variance: float = 0.0
    low: float = math.inf
    high: float = -math.inf
    #: The mean return, and the typical distance of the returns from it. A network's output stands for (value - mean) / (size *
    #: ``output_scale``).
    mean: float = 0.0
    size: float = 1.0


class ReturnStatistics(nn.Module):
    """Tracks the mean and the size of the returns, so that the networks see neither a shift nor a scaling of the rewards."""

    def __init__(self) -> None:
        super().__init__()
        self.moments = Moments()

    def get_extra_state(self) -> Tensor:
        return th.tensor(astuple(self.moments), dtype=th.float32)

    def set_extra_state(self, state: Tensor) -> None:
        self.moments = Moments(*state.tolist())

    def follow(self, rewards: np.ndarray, discounts: np.ndarray, ends: np.ndarray, centre: bool, correlated: bool) -> None:
        """Update the running moments with a batch.

        :param centre: Whether to measure the values from their mean, and not from 0.
        :param correlated: Whether to take successive rewards as fully correlated, and not as independent.
        """
        checks.check_finite("reward", rewards)
        moments, count = self.moments, len(rewards)
        moments.batches += 1
        weight = weight_of_newest(moments.batches, 1e-4)
        moments.reward += weight * (float(rewards.sum(dtype=float)) / count - moments.reward)
        moments.discount += weight * (float(discounts.sum(dtype=float)) / count - moments.discount)
        moments.end += weight * (np.count_nonzero(ends) / count - moments.end)
        steps = horizon(moments.discount)
        mean = moments.reward * steps * centre
        # These are the TD errors of a critic that predicts the mean everywhere. If rewards are correlated, an error counts
        # for the whole horizon, unless it is at a termination.
        errors = rewards - (1 - discounts) * mean
        moments.variance += weight * (
            float(errors**2 @ np.where(correlated & (discounts > 0), steps, 1.0)) / count - moments.variance
        )
        size = max(math.sqrt(moments.variance * steps), _RESOLUTION * abs(mean))
        low, high = return_range(rewards, discounts)
        moments.low, moments.high = min(moments.low, low), max(moments.high, high)
        # Round both to float32, as a saved file does, so that a loaded model gives exactly the same values.
        moments.mean, moments.size = float(np.float32(mean)), float(np.float32(size)) or 1.0
