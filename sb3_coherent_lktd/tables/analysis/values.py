"""Evaluate given policies from a table's start states, with the same adjustments and checks as for a learned policy's gain."""

import dataclasses
from typing import NamedTuple

import numpy as np

from sb3_coherent_lktd.tables.analysis import checks, estimate
from sb3_coherent_lktd.tables.analysis.behaviour import unseen_share
from sb3_coherent_lktd.tables.analysis.decisions import Decisions, sampled
from sb3_coherent_lktd.tables.analysis.effects import Adjustments
from sb3_coherent_lktd.tables.analysis.equation import Equation, Fit
from sb3_coherent_lktd.tables.analysis.estimate import Estimate, Interval
from sb3_coherent_lktd.tables.analysis.specification import Specification, specify
from sb3_coherent_lktd.tables.log import Log

#: For errors that are not whitened, a cluster is at least this many times as long as their autocorrelation time.
_MEMORIES = 5


class Values(NamedTuple):
    #: Each policy's value and, if there are two, the gain of the first over the second
    intervals: list[Interval]
    unseen: list[float]
    horizon: float
    checks: list[checks.Check]


class _Advantages(NamedTuple):
    """How much better a policy's action is than the logged one, at each decision."""

    values: np.ndarray
    #: The error of their discounted sum from the start states, and the TD errors that cause it
    error: Estimate
    errors: np.ndarray
    unseen: float


def evaluate(log: Log, gamma: float, policies: list[np.ndarray | None], starts: np.ndarray | None, level: float) -> Values:
    """Estimate each policy's value as the behaviour policy's value plus the discounted sum of its advantages in the table.

    :param policies: One or two. Each is given by its (draws, table's rows, dimensions) actions, or by ``None`` for the
        behaviour policy.
    :param starts: Encoded observations, without earlier rows. By default those at which the episodes start.
    """
    found = specify(sampled(log), gamma)
    decisions = found.equation.decisions
    states = None if starts is None else decisions.state_features(found.log.schema.without_history(starts))
    own, own_fit = _from_starts(decisions, decisions.rewards, states)
    parts = [_advantages(found, own, own_fit, actions) for actions in policies]
    outcomes = [*checks.of_log(found), checks.of_policy(max(part.unseen for part in parts))]
    horizon, is_sound = float(own.weights @ decisions.spans), all(check.passed for check in outcomes)
    low, high = _return_range(decisions)
    memory = 1 / max(1 - sum(found.equation.adjustments.autoregression), 0.01)

    intervals = []
    for part in parts:
        total = _from_starts(decisions, decisions.rewards + part.values, states)[0] + part.error
        labels, margin = estimate.clusters(decisions, int(_MEMORIES * memory)), found.unseen_margin(part.unseen) * horizon
        interval = estimate.interval(total, part.errors, labels, level, margin)
        intervals.append(interval.within(low, high, is_sound or not part.values.any()))
    if len(parts) == 2:
        (ours, theirs), labels = parts, estimate.clusters(decisions)
        differences = ours.values - theirs.values
        total = _from_starts(decisions, differences, states)[0]
        total = dataclasses.replace(total, weights=0 * total.weights) + (ours.error - theirs.error)
        margin = found.unseen_margin(ours.unseen + theirs.unseen) * horizon * differences.any()
        interval = estimate.interval(total, (ours if ours.values.any() else theirs).errors, labels, level, margin)
        intervals.append(interval.within(low - high, high - low, is_sound or not differences.any()))
    unseen = [part.unseen for part in parts]
    return Values(intervals, [*unseen, max(unseen)][: len(intervals)], horizon, outcomes)


def _from_starts(decisions: Decisions, rewards: np.ndarray, states: np.ndarray | None) -> tuple[Estimate, Fit]:
    """Estimate the discounted sum of some rewards under the behaviour policy, by a regression that has no action features."""
    plain = dataclasses.replace(decisions, rewards=rewards, taken=decisions.taken[:, :0], words=decisions.words[:, :0])
    fit = Equation(plain, Adjustments(by_episode=False, knots=1)).fit()
    firsts = np.unique(decisions.rows - decisions.positions, return_index=True)[1]
    found = estimate.estimate(fit, (decisions.states[firsts] if states is None else states).mean(0))
    if states is None:  # The table's own start states are a sample, so their sampling error counts too.
        values = decisions.states[firsts] @ fit.coefficients
        found.scores[firsts] += (values - values.mean()) / len(firsts)
    return dataclasses.replace(found, mean=found.mean + fit.equation.level), fit


def _advantages(found: Specification, own: Estimate, own_fit: Fit, actions: np.ndarray | None) -> _Advantages:
    decisions = found.equation.decisions
    if actions is None:
        none = np.zeros(len(decisions))
        return _Advantages(none, own - own, own_fit.errors, 0.0)
    fit = estimate.fit_policy(found.equation, actions[:, found.log.next_rows])
    loads = estimate.advantages(fit, actions[:, decisions.rows])
    unseen = unseen_share(decisions, actions[:, decisions.rows], own.weights)
    unseen += estimate.drift_share(fit, own.weights @ loads / own.weights.sum())
    error = dataclasses.replace(estimate.estimate(fit, own.weights @ loads), mean=0.0)
    return _Advantages(loads @ fit.coefficients, error, fit.weighted_errors, min(unseen, 1))


def _return_range(decisions: Decisions) -> tuple[float, float]:
    """Return the least and the greatest return that the logged rewards can add up to."""
    steps, rates = 1 / (1 - decisions.gamma) if decisions.gamma < 1 else np.inf, decisions.rewards / decisions.spans
    low, high = min(float(rates.min()), 0), max(float(rates.max()), 0)
    return low and low * steps, high and high * steps
