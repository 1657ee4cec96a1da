"""An estimate that is linear in the rewards, and its interval.

By the performance difference lemma, a policy's gain over the behaviour policy is the sum, over the logged decisions, of
Q(s, the policy's action) − Q(s, the logged action), where Q is the policy's. Whatever does not depend on the action cancels.

Each quantity that is estimated is a linear combination ``loads``·θ of the coefficients of Q.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from sb3_coherent_lktd.tables.analysis.decisions import Decisions
from sb3_coherent_lktd.tables.analysis.equation import Equation, Fit

#: A table with fewer episodes than ``CLUSTERS`` is cut into about that many clusters, of at least ``_SHORTEST`` decisions.
CLUSTERS, _SHORTEST = 30, 5
#: The interval stays valid if this many more errors of the largest size had occurred, as an exact Poisson interval does.
_MORE_EXTREMES = 2
#: The share of the logged values, at each end of an observation's range, that :func:`drift_share` counts as its tail
_TAIL = 0.01


class Interval(NamedTuple):
    mean: float
    std: float
    lower: float
    upper: float

    def moved(self, by: float) -> "Interval":
        return Interval(self.mean + by, self.std, self.lower + by, self.upper + by)

    def within(self, low: float, high: float, is_sound: bool) -> "Interval":
        """Clip the interval to the possible range. If the checks failed (not ``is_sound``), widen it to that whole range."""
        mean, lower, upper = np.clip([self.mean, self.lower, self.upper], low, high).tolist()
        return Interval(mean, self.std, *((lower, upper) if is_sound else (low, high)))


@dataclass(frozen=True)
class Estimate:
    mean: float
    #: For each decision: the weight of its error in the estimate, and that weight times the error
    weights: np.ndarray
    scores: np.ndarray
    #: The error that is not due to noise, with one independent term for each coefficient, from what only the prior determines
    unidentified: np.ndarray

    def __add__(self, other: "Estimate") -> "Estimate":
        """Add two estimates. A regression without actions has only the state coefficients, so it is padded with zeros."""
        shorter, longer = sorted((self.unidentified, other.unidentified), key=len)
        unidentified = longer + np.pad(shorter, (0, len(longer) - len(shorter)))
        return Estimate(self.mean + other.mean, self.weights + other.weights, self.scores + other.scores, unidentified)

    def __sub__(self, other: "Estimate") -> "Estimate":
        return self + Estimate(*(-part for part in vars(other).values()))


def fit_policy(equation: Equation, next_actions: np.ndarray) -> Fit:
    """Fit the Q-values of a policy, given its (draws, n, dimensions) actions at the next states."""
    return equation.fit(mean_features(equation.decisions, next_actions))


def mean_features(decisions: Decisions, actions: np.ndarray) -> np.ndarray:
    return sum(map(decisions.action_features, actions), np.zeros(1)) / len(actions)


def advantages(fit: Fit, actions: np.ndarray) -> np.ndarray:
    """Return (n, coefficients): for each decision, the loads of the advantage of the policy's action over the logged one."""
    decisions = fit.equation.decisions
    changes = decisions.products(mean_features(decisions, actions) - decisions.taken, decisions.states)
    return np.hstack([np.zeros_like(decisions.states), changes])


def estimate(fit: Fit, loads: np.ndarray, is_held: np.ndarray | None = None) -> Estimate:
    """Estimate ``loads``·θ.

    :param is_held: The decisions of a fold. The result is then that fold's share of the estimate, in the doubly robust
        form: the fit's own share, corrected by the weighted errors of the fold. The other folds' errors cancel.
    """
    equation, weights = fit.equation, fit.weights(loads)
    of_surprises, correction = fit.surprise_weights(weights), 0.0
    if is_held is not None:
        loads, weights = loads * is_held.mean(), equation.effects.remove(weights * is_held[equation.effects.kept])
        weights += fit.weights(loads - fit.loads(weights))
        held = equation.plain_effects.remove(of_surprises * is_held)
        correction = float(held @ fit.surprises)
        of_surprises = held + fit.surprise_weights(weights) - equation.projected(held)
    spread, scores = np.zeros(len(of_surprises)), of_surprises * fit.surprises
    spread[equation.effects.kept] = weights
    scores[equation.effects.kept] += weights * fit.residuals
    mean = float(weights @ equation.whitened_rewards) + correction
    return Estimate(mean, spread, scores, (loads - fit.loads(weights)) * fit.prior)


def drift_share(fit: Fit, loads: np.ndarray) -> float:
    """Return the most by which the policy's share of decisions in one tail of an observation exceeds the table's share.

    A flexible fit cannot extrapolate beyond the data. If a policy drives the state out of distribution, its estimated
    occupancy piles up at the edge of the data, and the harm that it does further out is missed.

    :param loads: The loads of the mean advantage.
    """
    decisions = fit.equation.decisions
    present, occupancy = decisions.state_features.present(decisions.states), fit.surprise_weights(fit.weights(loads))
    low, high = np.quantile(present, [_TAIL, 1 - _TAIL], axis=0)
    return float(np.max([occupancy @ (present < low), occupancy @ (present > high)], initial=0))


def clusters(decisions: Decisions, shortest: int = _SHORTEST) -> np.ndarray:
    return decisions.blocks(max(len(decisions) // CLUSTERS, shortest))


def interval(found: Estimate, errors: np.ndarray, labels: np.ndarray, level: float, margin: float = 0.0) -> Interval:
    """Return a t interval from clustered errors, with Satterthwaite's degrees of freedom.

    :param errors: A sample of the errors. Their variance and their largest value are used.
    :param labels: Each decision's cluster.
    :param margin: A further widening on each side.
    """
    leverages = np.bincount(labels, np.square(found.weights))
    count = leverages.sum() ** 2 / np.square(leverages).sum() if leverages.any() else len(leverages)
    freedom = max(count - 1, 1)
    # If a few clusters dominate, the fit absorbs their errors and the clustered variance can be far too small. So the
    # classical variance is a lower limit.
    variance = max(
        np.square(np.bincount(labels, found.scores)).sum() * (freedom + 1) / freedom, leverages.sum() * errors.var()
    )
    bias = np.square(found.unidentified).sum()
    half = np.sqrt(special.stdtrit(freedom, (1 + level) / 2) ** 2 * variance + special.ndtri((1 + level) / 2) ** 2 * bias)
    # The normal approximation fails for rare large errors, so widen by the largest error's excess over a normal sample's
    # maximum.
    excess = max(np.abs(errors).max() - errors.std() * np.sqrt(2 * np.log(2 * len(errors))), 0)
    half += margin + _MORE_EXTREMES * excess * leverages.sum() / max(np.abs(found.weights).sum(), 1e-300)
    return Interval(found.mean, float(np.sqrt(variance + bias)), found.mean - float(half), found.mean + float(half))
