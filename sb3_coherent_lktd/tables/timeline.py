"""The order of a table's rows, and the time between them.

A time column may have several interpretations ("readings"), such as day first or month first. Rows that are in order under
some reading stay as they are. Otherwise they are sorted, but only if all readings give the same order.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_coherent_lktd.tables import calendars, cells, numbers

_HOUR, _DAY = 3600, 86_400
_UNITS = {"day": _DAY, "hour": _HOUR, "minute": 60, "second": 1}
#: Steps count as equally long if all are within this share of their median, so that calendar months do.
_EVEN = 0.15


class Timeline(NamedTuple):
    """Each array has an entry for each row of the ordered table."""

    #: The rows' places in the table as it was given
    order: np.ndarray
    episodes: np.ndarray
    #: The time as a whole number of typical steps, on a scale that all episodes share
    ticks: np.ndarray
    #: The time until the episode's next row, or NaN. It is ``None`` if the steps are equally long, or of unknown length.
    lengths: np.ndarray | None = None
    #: What the lengths are measured in, such as "day"
    unit: str = "decision"


class _Reading(NamedTuple):
    """One interpretation of a time column.

    Labels such as `Week 1` have no distances between them. They cannot be used to sort, because a new year may start among
    them.
    """

    values: np.ndarray
    kind: str  # "date", "number" or "label"
    can_sort: bool = True
    #: Whether the values may wrap around to the start, because they include no year
    can_wrap: bool = True


def read(table: pd.DataFrame, episode: Sequence[str], time: str | None, marks: numbers.Marks) -> Timeline:
    keys = [cells.names(table[name]) for name in episode]
    episodes = np.unique(np.column_stack(keys), axis=0, return_inverse=True)[1].ravel() if keys else np.zeros(len(table), int)
    order = np.argsort(episodes, kind="stable")
    episodes = episodes[order]
    if time is None or not len(table):
        return Timeline(order, episodes, np.arange(len(table)) - np.searchsorted(episodes, episodes))
    column, goes_on = table[time].iloc[order], np.diff(episodes) == 0
    readings = _readings(column, marks)
    in_order = [reading for reading in readings if (_steps(reading, goes_on) > 0).all()]
    if in_order:
        # 01/02, 01/03 and 01/04 are in order both as days and as months. The reading with the most even steps is taken.
        reading = min(in_order, key=lambda reading: _unevenness(reading, goes_on))
    elif cyclic := [reading for reading in readings if _goes_round(reading, goes_on)]:
        if (reading := cyclic[0]).kind == "number":
            allowed = "later than the row before. If the count starts again there, name no `time`, or name an `episode`"
            cells.require(
                column, np.append(True, (np.diff(reading.values) > 0) | ~goes_on), f"{allowed}. If not, sort the rows"
            )
    else:
        reading, moved = _sorted(column, readings, episodes)
        order = order[moved]
    return Timeline(order, episodes, _ticks(reading, goes_on), *_lengths(reading, goes_on, time))


def _readings(column: pd.Series, marks: numbers.Marks) -> list[_Reading]:
    cells.require(column, ~cells.is_empty(column), "filled in")
    if pd.api.types.is_datetime64_any_dtype(column) or pd.api.types.is_timedelta64_dtype(column):
        origin = column.min().normalize() if pd.api.types.is_datetime64_any_dtype(column) else column.min()
        return [_Reading((column - origin).dt.total_seconds().to_numpy(float), "date", can_wrap=False)]
    places, texts = cells.spellings(column)
    if found := calendars.dates(texts):
        return [_Reading(values[places], "date", can_wrap=False) for values in found]
    if found := calendars.cycles(texts):
        return [_Reading(values[places], "label", can_sort=False) for values in found]
    labels = [label._replace(values=label.values[places]) for label in _labels(texts)]
    if not numbers.holds_numbers(column):
        return labels
    if all(re.fullmatch(r"-?\d+", text) for text in texts):  # Subtract as integers, since a float would round nanoseconds.
        least = min(whole := [*map(int, texts)])
        return [_Reading(np.array([number - least for number in whole], float)[places], "number")]
    values = numbers.read(column, marks)
    cells.require(column, ~np.isnan(values), "filled in")
    # In a column that also has 1.9, the value 1.10 may be a later label and not a smaller number.
    may_be_labels = all(any(re.search(ending, text) for text in texts) for ending in (r"[.,]\d$", r"[.,]\d+0$"))
    return [_Reading(values, "number", can_sort=not may_be_labels), labels[0]]


def _labels(texts: list[str]) -> list[_Reading]:
    """Rank texts by the numbers in them, from the left and from the right. Ties go by their first appearance."""
    fields = [[*map(int, re.findall(r"\d+", text))] for text in texts]
    orders = [sorted(range(len(texts)), key=lambda place: fields[place][::way]) for way in (1, -1)]
    has_years = all(max(found, default=0) >= 1000 for found in fields)
    return [_Reading(np.argsort(order).astype(float), "label", can_sort=False, can_wrap=not has_years) for order in orders]


def _steps(reading: _Reading, goes_on: np.ndarray) -> np.ndarray:
    """Return the time from each row to the next of its episode, allowing for clocks that are put back by an hour at night."""
    steps = np.diff(reading.values)[goes_on]
    if reading.kind == "date" and len(steps) and 0 < np.median(steps) <= _HOUR:
        is_night = reading.values[1:][goes_on] % _DAY < 4 * _HOUR
        return steps + _HOUR * ((steps <= 0) & is_night)
    return steps


def _unevenness(reading: _Reading, goes_on: np.ndarray) -> float:
    steps = _steps(reading, goes_on)
    return np.inf if reading.kind == "label" or not len(steps) else steps.std() / steps.mean()


def _goes_round(reading: _Reading, goes_on: np.ndarray) -> bool:
    """Whether each step is a short move forward in a cycle, as from 23:00 to 00:00, or from week 52 to week 1."""
    distinct, ranks = np.unique(reading.values, return_inverse=True)
    forward = np.diff(ranks)[goes_on] % len(distinct)
    return reading.can_wrap and bool(((forward > 0) & (forward < len(distinct) / 2)).all())


def _sorted(column: pd.Series, readings: list[_Reading], episodes: np.ndarray) -> tuple[_Reading, np.ndarray]:
    """Return the reading that sorts the rows, and their order."""
    goes_on, usable = np.diff(episodes) == 0, [reading for reading in readings if reading.can_sort]
    orders = [np.lexsort([reading.values, episodes]) for reading in usable]
    if not orders or any((order != orders[0]).any() for order in orders):
        is_later = max(((np.diff(reading.values) > 0) | ~goes_on for reading in readings), key=np.sum)
        allowed = "later than the row before, since the column does not make the order clear, or which is the day"
        cells.require(column, np.append(True, is_later), f"{allowed}. Sort the rows, or write times as 2024-01-31 23:59")
    usable = [reading._replace(values=reading.values[orders[0]]) for reading in usable]
    is_new = np.append(True, (np.diff(usable[0].values) != 0) | ~goes_on)
    cells.require(column.iloc[orders[0]], is_new, "the only one with that time in its `episode`")
    return min(usable, key=lambda reading: _unevenness(reading, goes_on)), orders[0]


def _ticks(reading: _Reading, goes_on: np.ndarray) -> np.ndarray:
    distinct, ranks = np.unique(reading.values, return_inverse=True)
    if reading.kind == "label" or not goes_on.any():
        return ranks
    usual, gaps = np.quantile(_steps(reading, goes_on), 0.25, method="lower"), np.diff(distinct)
    if (gaps > usual / 2).all():  # The episodes share their times. Round each gap, so that unequal months do not drift.
        return np.append(0, np.rint(gaps / usual).cumsum()).astype(int)[ranks]
    return np.rint((reading.values - distinct[0]) / usual).astype(int)


def _lengths(reading: _Reading, goes_on: np.ndarray, name: str) -> tuple[np.ndarray | None, str]:
    steps = _steps(reading, goes_on)
    if reading.kind == "label" or not len(steps) or np.abs(steps / np.median(steps) - 1).max() <= _EVEN:
        return None, "decision"
    unit, size = f"unit of {name}", 1
    if reading.kind == "date":
        unit, size = next((pair for pair in _UNITS.items() if pair[1] <= steps.mean()), ("second", 1))
    lengths = np.full(len(reading.values), np.nan)
    lengths[np.flatnonzero(goes_on)] = steps / size
    return lengths, unit
