"""Specify a table's regression stepwise, by adding effects, features and lags for as long as they predict its errors."""

import dataclasses
from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from sb3_coherent_lktd.tables.analysis import history, significance
from sb3_coherent_lktd.tables.analysis.decisions import Decisions, mean_length
from sb3_coherent_lktd.tables.analysis.effects import Adjustments
from sb3_coherent_lktd.tables.analysis.equation import Equation, Fit
from sb3_coherent_lktd.tables.analysis.features import MAX_PRODUCTS, products
from sb3_coherent_lktd.tables.analysis.significance import LEVEL
from sb3_coherent_lktd.tables.log import Log

#: The limits of the autoregression's order, of a season's length, and of the knots of the spline in time
MAX_ORDER, MAX_SEASON, MAX_KNOTS = 5, 200, 1000
#: With at least this many rows per time on average, each period gets its own fixed effect.
_ROWS_PER_PERIOD = 8
#: The maximum number of rounds in which the regression is fitted and extended
_ROUNDS = 15


@dataclass(frozen=True)
class Specification:
    #: The dataset, whose schema includes the lags that were found to matter
    log: Log
    equation: Equation
    #: The rewards' residuals, with the fixed effects removed but not whitened
    errors: np.ndarray
    #: The result of the test for lags that the state still lacks
    earlier: history.Finding

    @property
    def step(self) -> float:
        """The mean discounted duration of a step, in the timeline's unit."""
        return float(self.equation.decisions.spans.mean()) * mean_length(self.log)

    def unseen_margin(self, unseen: float) -> float:
        """Return how much to widen an interval if a share ``unseen`` of the decisions is out of distribution.

        Each such decision may change the result by twice the rewards' standard deviation, in either direction.
        """
        return 2 * unseen * float(self.log.rewards.std())


def specify(log: Log, gamma: float) -> Specification:
    decisions = Decisions.of(log, gamma, flexibility=0)
    periods = len(np.unique(decisions.ticks))
    knots = periods if periods * _ROWS_PER_PERIOD <= len(log) else int(min(periods, len(log)) ** (1 / 3))
    # If episodes terminate, their lengths depend on the outcomes. Episode effects are then biased, so they are added only if a
    # test finds them.
    by_episode = decisions.episode_length > 1 and not log.terminations.any()
    equation = Equation(decisions, Adjustments(by_episode, int(np.clip(knots, 1, MAX_KNOTS))))
    for turn in range(_ROUNDS):
        fit = equation.fit()
        residuals = equation.unexplained(equation.rewards) if equation.shares_much_noise else fit.raw_residuals
        errors = equation.plain_effects.remove(residuals)
        if not _is_close(found := _autoregression(equation, errors), equation.adjustments.autoregression):
            equation = Equation(decisions, dataclasses.replace(equation.adjustments, autoregression=found))
            fit = equation.fit()
        adjustments, flexibility = _more_effects(fit, errors), decisions.state_features.flexibility
        if turn < _ROUNDS - 1 and adjustments != equation.adjustments:
            equation = Equation(decisions, dataclasses.replace(adjustments, autoregression=()))
            continue
        if turn < _ROUNDS - 1 and _is_curved(fit):
            flexibility += 1
        else:
            earlier = history.find(log, fit)
            if turn == _ROUNDS - 1 or not earlier.cell or (deeper := history.reaching(log, earlier.cell, decisions)) is None:
                break
            log = deeper
        decisions = Decisions.of(log, gamma, flexibility)
        equation = Equation(decisions, dataclasses.replace(adjustments, autoregression=()))
    return Specification(log, equation, errors, earlier)


def _is_curved(fit: Fit) -> bool:
    """Whether more flexible features predict the errors.

    They are not used from the start, because they extrapolate badly if a policy moves the state to the edge of the data.
    """
    decisions, p_values = fit.equation.decisions, []
    state = decisions.state_features
    for curves in state.curves[state.flexibility + 1 :]:
        found = curves(state.present(decisions.states))
        room = max(MAX_PRODUCTS // decisions.taken.shape[1] - decisions.context_size, 0)
        for features in found, products(decisions.taken, found[:, :room]):
            instruments = fit.test_instruments(fit.equation.effects.whitening @ features)
            p_values += [significance.of_all_slopes(instruments, errors) for errors in (fit.residuals, fit.errors)]
    return significance.least(p_values) < LEVEL


def _is_close(first: tuple[float, ...], second: tuple[float, ...]) -> bool:
    return len(first) == len(second) and np.allclose(first, second, atol=0.02)


def _autoregression(equation: Equation, errors: np.ndarray) -> tuple[float, ...]:
    """Return the coefficients of the errors' autoregression, of the order that BIC picks, or none if it is insignificant."""
    decisions = equation.decisions
    most = min(MAX_ORDER, (decisions.episode_length + 5) // 10)
    earlier = np.array([decisions.earlier(errors, lag + 1) for lag in range(most)]).reshape(most, len(errors)).T
    is_used = earlier.all(1)
    if not most or is_used.sum() < 10 * most or not equation.is_notable(errors):
        return ()
    earlier, errors = earlier[is_used], errors[is_used]
    # Taking out effects makes independent errors look negatively correlated, by about the effects' share of the rows.
    products = errors * earlier.mean(1) + errors.var() * equation.adjustments.by_episode / decisions.episode_length
    if special.ndtr(-products.sum() / linalg.norm(products)) >= LEVEL / 2:
        return ()
    fits = [linalg.lstsq(earlier[:, : order + 1], errors)[0] for order in range(most)]
    misfits = np.array([np.square(errors - earlier[:, : len(found)] @ found).mean() for found in fits])
    scores = len(errors) * np.log(misfits + 1e-12 * errors.var()) + np.log(len(errors)) * np.arange(most)
    return tuple(fits[scores.argmin()].tolist())


def _more_effects(fit: Fit, errors: np.ndarray) -> Adjustments:
    """Return the adjustments, extended by episode effects, a season or a finer trend if one of those predicts the errors."""
    decisions, found = fit.equation.decisions, fit.equation.adjustments
    if not found.by_episode and significance.of_groups(decisions.episodes, errors + fit.surprises) < LEVEL:
        return dataclasses.replace(found, by_episode=True)
    ticks = decisions.ticks[fit.equation.effects.kept]
    distinct, ranks = np.unique(ticks, return_inverse=True)
    if found.knots >= len(distinct):
        return found
    options = [
        (ticks % length, dataclasses.replace(found, seasons=(*found.seasons, length)))
        for length in range(2, min(MAX_SEASON, len(distinct) // 3) + 1)
    ]
    for knots in 2 * found.knots, 4 * found.knots:
        if knots <= min(MAX_KNOTS, len(ticks) // _ROWS_PER_PERIOD):
            options.append((ranks * knots // len(distinct), dataclasses.replace(found, knots=knots)))
    p_values = [significance.of_groups(labels, fit.testable[0]) for labels, _ in options]
    return options[int(np.argmin(p_values))][1] if significance.least(p_values) < LEVEL else found
