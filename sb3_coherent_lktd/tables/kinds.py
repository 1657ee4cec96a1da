"""Infer from a column's cells and its role whether it holds categories, discrete numbers or continuous ones."""

import itertools
import re

import numpy as np
import pandas as pd

from sb3_coherent_lktd.tables import cells, numbers
from sb3_coherent_lktd.tables.schema import Column

#: A numeric action is discrete if it has at most this many distinct values: if they are whole numbers, and if they are not.
MAX_WHOLE_CHOICES, MAX_CHOICES = 50, 12
#: The maximum number of categories in a column, and the maximum that is one-hot encoded, whose memory grows with the rows
#: times the categories
MAX_CATEGORIES, MAX_FLAGS = 1000, 50
#: With fewer rows than this, a column's cells may all differ by chance.
_FEW_ROWS = 20


def is_amount(column: pd.Series, is_action: bool) -> bool:
    """Whether a column is read as numbers. An action such as `010` is a name, and has to come back as it was written."""
    if not numbers.holds_numbers(column):
        return False
    if not is_action:
        return not isinstance(column.dtype, pd.CategoricalDtype)
    return numbers.is_typed(column) or not any(re.fullmatch(r"0\d+", text) for text in cells.spellings(column)[1])


def is_identifier(column: pd.Series) -> bool:
    """Whether a column only tells the rows apart, as a row counter or an order number does."""
    if len(column) < 3 or len(texts := cells.spellings(column.astype(str))[1]) < len(column):
        return False
    if not all(text.isdigit() for text in texts):
        return len(column) >= _FEW_ROWS and not numbers.holds_numbers(column.astype(str))
    steps = {int(second) - int(first) for first, second in itertools.pairwise(texts)}
    return len(column) >= 10 * _FEW_ROWS or steps == {1} or (len(column) >= _FEW_ROWS and min(steps) > 0)


def observation(column: pd.Series) -> Column:
    """Return the description of an observation column, which must already have a float dtype if it is numeric."""
    if not pd.api.types.is_float_dtype(column):
        found = _words(column)
        return Column(str(column.name), found, is_hashed=len(found) > MAX_FLAGS)
    fill = float(column.median()) if column.notna().any() else 0.0
    return Column(str(column.name), fill=fill, marks_missing=bool(column.isna().any()))


def _words(column: pd.Series) -> list[str]:
    found = cells.words(column)
    if len(found) > min(MAX_CATEGORIES, max(len(column) // 4, _FEW_ROWS)) or pd.api.types.is_datetime64_any_dtype(column):
        raise ValueError(
            f"The column `{column.name}` has {len(found):,} different texts, such as {found[-1][:60]!r}, which is too many "
            "for categories. Remove any unit from its numbers, name it as `time` or `episode`, or leave it out of "
            "`observations`."
        )
    return found


def actions(table: pd.DataFrame, categorical: set[str]) -> list[Column]:
    """Return the description of each action column, as discrete or continuous.

    :param categorical: The columns with a categorical dtype, which are discrete even if they hold many distinct numbers.
    """
    values = {name: np.unique(table[name].dropna()) for name in table if pd.api.types.is_float_dtype(table[name])}
    is_whole = {name: (found == found.round()).all() for name, found in values.items()}
    limits = {
        name: MAX_CATEGORIES if name in categorical else MAX_WHOLE_CHOICES if is_whole[name] else MAX_CHOICES
        for name in values
    }
    if any(len(found) > limits[name] for name, found in values.items()):
        # If one column is continuous, the others stay discrete only if they have few values. Those may be codes, such as 101,
        # 205 and 309, between which no value is valid.
        limits = {name: MAX_CATEGORIES if name in categorical else MAX_CHOICES for name in values}
    is_range = {name: len(found) > limits[name] for name, found in values.items()}
    listed = {name: [*map(int if is_whole[name] else float, found)] for name, found in values.items()}
    return [
        Column(name, None, values[name][[0, -1]].tolist())
        if is_range.get(name)
        else Column(name, listed.get(name) or [*filter(None, _words(table[name]))])
        for name in table
    ]
