"""An estimate that is linear in the rewards, and its interval.

By the performance difference lemma, a policy's gain over the log is the sum, over the log's own decisions, of
Q(s, the policy's action) − Q(s, the logged action), where Q is the policy's. Whatever does not depend on the action cancels.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from sb3_coherent_lktd.tables.analysis.decisions import Decisions
from sb3_coherent_lktd.tables.analysis.equation import Equation, Fit

#: The clusters that a log is cut into if it has fewer episodes, and their least length
CLUSTERS, _SHORTEST = 30, 5
#: The interval holds if so many more errors of the largest size had occurred, as an exact Poisson interval does.
_MORE_EXTREMES = 2
_TAIL = 0.01


class Interval(NamedTuple):
    mean: float
    std: float
    lower: float
    upper: float

    def moved(self, by: float) -> "Interval":
        return Interval(self.mean + by, self.std, self.lower + by, self.upper + by)

    def within(self, low: float, high: float, is_sound: bool) -> "Interval":
        """Cut it to what is possible. If what it rests on is not sound, all of that remains possible."""
        mean, lower, upper = np.clip([self.mean, self.lower, self.upper], low, high).tolist()
        return Interval(mean, self.std, *((lower, upper) if is_sound else (low, high)))


@dataclass(frozen=True)
class Estimate:
    mean: float
    #: For each decision: the weight of its error in the estimate, and that weight times the error
    weights: np.ndarray
    scores: np.ndarray
    #: The error that no decision's noise causes. Its independent parts are the coefficients that only the prior speaks of.
    unidentified: np.ndarray

    def __add__(self, other: "Estimate") -> "Estimate":
        """A regression with no actions has only the first of the coefficients."""
        shorter, longer = sorted((self.unidentified, other.unidentified), key=len)
        unidentified = longer + np.pad(shorter, (0, len(longer) - len(shorter)))
        return Estimate(self.mean + other.mean, self.weights + other.weights, self.scores + other.scores, unidentified)

    def __sub__(self, other: "Estimate") -> "Estimate":
        return self + Estimate(*(-part for part in vars(other).values()))


def fit_policy(equation: Equation, next_actions: np.ndarray) -> Fit:
    """:param next_actions: (draws, n, dimensions)"""
    return equation.fit(mean_features(equation.decisions, next_actions))


def mean_features(decisions: Decisions, actions: np.ndarray) -> np.ndarray:
    return sum(map(decisions.action_features, actions), np.zeros(1)) / len(actions)


def advantages(fit: Fit, actions: np.ndarray) -> np.ndarray:
    """Return (n, coefficients): the loads of each decision's advantage of the policy's actions over the logged one."""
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
    """Return how many more of the policy's decisions than of the log's lie in the outer tails of an observation.

    A flexible fit cannot follow a state beyond the data. A policy that pushes it there piles up at the edge, and the
    harm that it does further out is missed.

    :param loads: Those of the mean advantage.
    """
    decisions = fit.equation.decisions
    present, occupancy = decisions.state_features.present(decisions.states), fit.surprise_weights(fit.weights(loads))
    low, high = np.quantile(present, [_TAIL, 1 - _TAIL], axis=0)
    return float(np.max([occupancy @ (present < low), occupancy @ (present > high)], initial=0))


def clusters(decisions: Decisions, shortest: int = _SHORTEST) -> np.ndarray:
    return decisions.blocks(max(len(decisions) // CLUSTERS, shortest))


def interval(found: Estimate, errors: np.ndarray, labels: np.ndarray, level: float, margin: float = 0.0) -> Interval:
    """Return a t interval from clustered errors, with Satterthwaite's degrees of freedom.

    :param errors: A sample of the errors, whose size and whose extreme count.
    :param labels: Each decision's cluster.
    :param margin: A further widening on each side.
    """
    leverages = np.bincount(labels, np.square(found.weights))
    count = leverages.sum() ** 2 / np.square(leverages).sum() if leverages.any() else len(leverages)
    freedom = max(count - 1, 1)
    # If a few clusters decide, the fit follows their errors, and the clustered variance can be far too small.
    variance = max(
        np.square(np.bincount(labels, found.scores)).sum() * (freedom + 1) / freedom, leverages.sum() * errors.var()
    )
    bias = np.square(found.unidentified).sum()
    half = np.sqrt(special.stdtrit(freedom, (1 + level) / 2) ** 2 * variance + special.ndtri((1 + level) / 2) ** 2 * bias)
    # Rare large errors are too few for the normal approximation. What counts is their excess over a normal sample's largest.
    excess = max(np.abs(errors).max() - errors.std() * np.sqrt(2 * np.log(2 * len(errors))), 0)
    half += margin + _MORE_EXTREMES * excess * leverages.sum() / max(np.abs(found.weights).sum(), 1e-300)
    return Interval(found.mean, float(np.sqrt(variance + bias)), found.mean - float(half), found.mean + float(half))
