"""Intervals and votes from samples of the Q-values, and how far those samples can be trusted."""

import math
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from sb3_coherent_lktd.common import choices

#: The split R̂ above which the chain counts as drifting: the halves' means then lie about one standard deviation apart.
MAX_SPLIT_RHAT = 1.25
#: Above this ratio of the TD errors to σ, LKTD's noise model is wrong. In a stock DQN with the default LKTD optimizer the
#: ratio is at most 5, because the Huber loss clips the errors.
MAX_MISFIT = 4

#: The number of draws of an estimate's error
DRAWS = 64
UNBOUNDED = -math.inf, math.inf
#: The maximum number of observations at which the chain's diagnostics are computed
_DIAGNOSED_OBSERVATIONS = 128
#: The maximum number of sampled values that are summarized at once
_MAX_NUMBERS = 2**21


class PosteriorWarning(UserWarning):
    """The ensemble does not support the interval that was asked for."""


@dataclass(frozen=True)
class QPosterior:
    """What ``predict_q`` returns. Arrays are (batch, actions), with no batch axis for a single observation."""

    mean: np.ndarray
    std: np.ndarray
    #: The ends of the central credible interval
    lower: np.ndarray
    upper: np.ndarray
    #: The share of members whose greedy action each is (eq. 22)
    votes: np.ndarray
    #: (members, batch, actions), oldest first
    samples: np.ndarray
    level: float
    #: The effective sample size of the members, at these observations
    effective_size: float
    #: 1 if the older and the newer half of the members agree, and more if not. NaN for independent members.
    split_rhat: float
    #: Each action's shortfall from the best action, averaged over the members. Its minimum is the expected cost of the
    #: uncertainty.
    regret: np.ndarray


class Draws(NamedTuple):
    """Samples of some Q-values, and what else is known of them."""

    #: (samples, batch, actions)
    samples: np.ndarray
    #: Known lower and upper bounds on the values
    bounds: tuple[float, float] = UNBOUNDED
    #: Whether the samples are independent, and not the states of one chain
    independent: bool = True
    #: (3, batch, actions): the estimate, and its standard deviations below and above. If set, they define the interval.
    sides: np.ndarray | None = None


def student_interval(samples: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the Student t prediction interval for a new sample. The quantiles of a few samples would be too narrow."""
    count, mean = len(samples), samples.mean(0)
    half = special.stdtrit(count - 1, (1 + level) / 2) * math.sqrt(1 + 1 / count) * samples.std(0, ddof=1)
    return mean - half, mean + half


def interval(samples: np.ndarray, level: float, independent: bool) -> tuple[np.ndarray, np.ndarray]:
    if independent:
        return student_interval(samples, level)
    lower, upper = np.quantile(samples, [(1 - level) / 2, (1 + level) / 2], axis=0)
    return lower, upper


def summarize(
    draws: Draws, level: float, masks: np.ndarray | None = None, sizes: list[int] | None = None, is_batch: bool = True
) -> QPosterior:
    """Summarize draws, a few observations at a time.

    :param masks: (batch, actions). A forbidden action gets the value minus infinity.
    :param sizes: The options in each dimension of the action, if it has several. Each has its own votes and regrets.
    :param is_batch: If not, the batch is of one observation, and the result lacks that axis.
    """
    samples, bounds, independent, sides = draws
    allowed = np.broadcast_to(True if masks is None else masks, samples.shape[1:])
    fields = np.empty((6, *samples.shape[1:]), dtype=samples.dtype)
    rows = max(_MAX_NUMBERS // (len(samples) * samples.shape[-1]), 1)
    for start in range(0, samples.shape[1], rows):
        part, span = samples[:, start : start + rows].astype(np.float64), slice(start, start + rows)
        masked = np.where(allowed[span], part, -np.inf)
        if sides is None:
            ends = [part.mean(0), *interval(part, level, independent)]
        else:
            (mean, below, above), quantile = sides[:, span], special.ndtri((1 + level) / 2)
            ends = [mean, mean - quantile * below, mean + quantile * above]
        fields[:3, span] = np.where(allowed[span], np.clip(ends, *bounds), -np.inf)
        fields[3, span] = part.std(0, ddof=int(independent)) * allowed[span]
        for options in choices.spans(sizes or [samples.shape[-1]]):
            rivals = masked[..., options]
            fields[4:, span, options] = vote_shares(rivals), (rivals.max(-1, keepdims=True) - rivals).mean(0)
    worth, rhat = float(len(samples)), math.nan
    if not independent:
        series = samples[:, :: math.ceil(samples.shape[1] / _DIAGNOSED_OBSERVATIONS) or 1].reshape(len(samples), -1)
        series = series[:, np.ptp(series, axis=0) > 0].astype(np.float64)
        worth, rhat = effective_size(series), split_rhat(series)
    batch = slice(None) if is_batch else 0
    mean, lower, upper, std, votes, regret = fields[:, batch]
    samples = samples if masks is None else np.where(masks, samples, -np.inf)
    return QPosterior(mean, std, lower, upper, votes, samples[:, batch], level, worth, rhat, regret)


def vote_shares(samples: np.ndarray) -> np.ndarray:
    """Return the share of members whose greedy action each is (eq. 22), from (members, ..., actions) to (..., actions)."""
    return (samples.argmax(-1)[..., None] == np.arange(samples.shape[-1])).mean(0)


def effective_size(series: np.ndarray) -> float:
    """Return the effective sample size of (members, series): the length over the series' mean integrated autocorrelation.

    The sum ends at the first pair of lags that is not positive (Geyer, 1992, *Practical Markov Chain Monte Carlo*).
    """
    length = len(series)
    if not series.size:
        return 1.0
    covariances = np.fft.irfft(np.abs(np.fft.rfft(series - series.mean(0), 2 * length, axis=0)) ** 2, axis=0)[:length]
    pairs = (covariances / covariances[0]).mean(1)[: length // 2 * 2].reshape(-1, 2).sum(1)
    return length / max(2 * float(pairs[np.minimum.accumulate(pairs) > 0].sum()) - 1, 1)


def split_rhat(series: np.ndarray) -> float:
    """Return the median of Gelman and Rubin's R̂ between the halves of (members, series), or NaN for too few members."""
    half = len(series) // 2
    if half < 4 or not series.size:
        return math.nan
    halves = np.stack([series[:half], series[-half:]])
    within = np.maximum(halves.var(1, ddof=1).mean(0), np.finfo(np.float32).tiny)
    return float(np.median(np.sqrt((half - 1) / half + halves.mean(1).var(0, ddof=1) / within)))


def warn_if_unreliable(q: QPosterior, stacklevel: int, misfit: float = 0.0) -> None:
    """Warn if LKTD's noise model is wrong, if the chain is still drifting, or if the effective sample size is too small.

    It is too small if each tail outside the interval is expected to hold less than one independent sample.
    """
    if misfit > MAX_MISFIT:
        warnings.warn(
            f"These samples are no posterior: the TD errors are {misfit:.0f} times `td_error_std` or more, so the intervals "
            "can be far too narrow. CoherentDQN finds the task's scale by itself. Or bring the rewards to a size near 1, as "
            "VecNormalize does, or train LKTDDQN with `td_error_std` at the logged train/td_error_std.",
            PosteriorWarning,
            stacklevel=stacklevel + 1,
        )
    if q.split_rhat > MAX_SPLIT_RHAT:
        warnings.warn(
            f"The chain is still drifting (split R-hat {q.split_rhat:.2f}), so the intervals show the course of training "
            "and not a posterior. Train for longer.",
            PosteriorWarning,
            stacklevel=stacklevel + 1,
        )
    if q.effective_size < (needed := round(2 / (1 - q.level))):
        warnings.warn(
            f"The {len(q.samples)} members are worth {q.effective_size:.0f} independent samples, and `level`={q.level:g} "
            f"needs {needed}. Train with a larger `ensemble_interval` or `ensemble_size`, or lower `level`.",
            PosteriorWarning,
            stacklevel=stacklevel + 1,
        )
