"""Find out whether earlier rows matter, by score tests of whether their cells predict the errors."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sb3_coherent_lktd.tables.analysis import significance
from sb3_coherent_lktd.tables.analysis.decisions import Decisions
from sb3_coherent_lktd.tables.analysis.equation import Fit
from sb3_coherent_lktd.tables.log import Log
from sb3_coherent_lktd.tables.schema import Column

#: The greatest lag in the state, and the most features that lags may add. Actions are tested up to twice that lag.
MAX_LAG, MAX_LAGGED = 32, 160
#: The number of lags of an observation that are tested, beyond those already in the state
_OBSERVED_LAGS = 2
#: The maximum number of a discrete action's options that are tested
_OPTIONS = 8
#: An action with known delayed effects probably has more of them, so its sums over lags are tested at this looser level.
_MILD_LEVEL = 0.05


class Cell(NamedTuple):
    lag: int
    column: str
    #: Whether it stands for the sum over all lags up to this one that the state lacks
    is_sum: bool = False


class Finding(NamedTuple):
    """The joint p-value of all lagged cells that the state lacks, and the significant one with the smallest lag."""

    p_value: float
    cell: Cell | None


def find(log: Log, fit: Fit) -> Finding:
    effects, lags, tests = fit.equation.effects, log.schema.lags, list[tuple[Cell, float]]()
    for cells, plain in _candidates(log, fit.equation.decisions):
        instruments = fit.test_instruments(features := effects.whitening @ plain)
        # What the state and the effects determine already, such as yesterday's weekday, cannot be tested.
        places = np.flatnonzero(np.abs((instruments * features).sum(0)) > 1e-3 * np.square(features).sum(0))
        for errors in filter(fit.equation.is_notable, fit.testable):
            tests += zip(
                [cells[place] for place in places], significance.of_slopes(instruments[:, places], errors), strict=True
            )
    clear = [
        cell
        for cell, p_value in tests
        if p_value * len(tests) < significance.LEVEL
        or (cell.is_sum and cell.lag <= 4 * lags.get(cell.column, 0) and p_value < _MILD_LEVEL)
    ]
    return Finding(significance.least([p_value for _, p_value in tests]), min(clear, default=None))


def reaching(log: Log, cell: Cell, decisions: Decisions) -> Log | None:
    """Return the dataset with lags of the cell's column added to its state, or ``None`` if that takes too many.

    A fading effect continues beyond the lag at which it was detected, so up to three times as many lags are added.
    """
    for depth in min(3 * cell.lag - 2, MAX_LAG, _reach(decisions)), cell.lag:
        schema = log.schema.with_lags(log.schema.lags | {cell.column: depth})
        if cell.lag <= MAX_LAG and sum(column.width for column in schema.observations if column.lag) <= MAX_LAGGED:
            return log.with_schema(schema)
    return None


def _reach(decisions: Decisions) -> int:
    return min(2 * MAX_LAG, decisions.episode_length * 2 // 3)


def _candidates(log: Log, decisions: Decisions) -> Iterator[tuple[list[Cell], np.ndarray]]:
    """Yield the earlier cells that the state lacks, a column at a time, with their (n, cells) features."""
    lags, reach = log.schema.lags, _reach(decisions)
    for column, values in zip(log.schema.actions, decisions.actions.T, strict=True):
        features, first = _action_features(column, values), lags.get(column.name, 0) + 1
        total, parts = np.zeros(features.shape), {}
        for lag in range(first, reach + 1):
            total = total + (earlier := decisions.earlier(features, lag))
            if lag <= MAX_LAG // 2:
                parts[Cell(lag, column.name)] = earlier
            # An effect that is spread thinly shows in no single lag, so the lags up to 2, 4, 8 and so on are also summed.
            if lag > first and (lag.bit_count() == 1 or lag == reach):
                parts[Cell(lag, column.name, is_sum=True)] = total
        if parts and features.size:
            yield [cell for cell in parts for _ in features.T], np.hstack([*parts.values()])
    present, start = decisions.state_features.present(decisions.states), 0
    for (name, lag), places in decisions.state_features.places.items():
        if not lag:
            features, start = present[:, start : start + len(places)], start + len(places)
            if tested := range(lags.get(name, 0) + 1, min(lags.get(name, 0) + _OBSERVED_LAGS, reach) + 1):
                earlier = np.hstack([decisions.earlier(features, lag) for lag in tested])
                yield [Cell(lag, name) for lag in tested for _ in places], earlier


def _action_features(column: Column, values: np.ndarray) -> np.ndarray:
    """Return centred indicators of the commonest options, or one standardized column for a number with many values."""
    if column.values and (column.has_words or len(column.values) <= _OPTIONS):
        features = values[:, None] == np.argsort(-np.bincount(values.astype(int)))[: min(len(column.values) - 1, _OPTIONS)]
    else:
        features = values[:, None] / (values.std() or 1)
    return features - features.mean(0)
