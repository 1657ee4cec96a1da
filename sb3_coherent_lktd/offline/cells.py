"""Read a table's cells as people type them, and name the first bad one. A table's index holds its rows' names."""

import re
from typing import Any

import numpy as np
import pandas as pd

_FLAGS = dict.fromkeys(("true", "yes", "y", "t", "x", "1"), True) | dict.fromkeys(("false", "no", "n", "f", "0", ""), False)
#: Numbers with a decimal point and with a decimal comma, whose thousands may be grouped
_POINT = re.compile(r"[+-]?(([1-9]\d{0,2}([, ']\d{3})+|\d+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_COMMA = re.compile(r"[+-]?(([1-9]\d{0,2}([. ']\d{3})+|\d+)(,\d*)?|,\d+)([eE][+-]?\d+)?")
_DAY_AND_MONTH = r"^(\d{1,2})[-/.](\d{1,2})[-/.]\d{2}"


def tidied(table: pd.DataFrame) -> pd.DataFrame:
    """Return a table whose columns have distinct names, with no spaces around them."""
    table = table.set_axis(
        pd.Index([str(name) for name in table.columns], dtype="str").str.strip().str.normalize("NFC"), axis=1
    )
    if table.columns.has_duplicates:
        raise ValueError(f"The table has two columns named `{table.columns[table.columns.duplicated()][0]}`.")
    return table


def require(column: pd.Series, good: Any, allowed: str) -> None:
    if not np.all(good):
        place = int(np.argmin(good))
        cell, where = column.iloc[place], f"{'line' if column.index.name == 'line' else 'row'} {column.index[place]}"
        found = "empty" if pd.isna(cell) or not str(cell).strip() else repr(str(cell)[:60])
        raise ValueError(f"The cell of `{column.name}` in {where} is {found}. It must be {allowed}.")


def _spelled(column: pd.Series) -> pd.Series:
    """Return each cell's text. Each distinct one is worked on once, and 1.0 is spelled 1, whatever its column's type."""
    codes, distinct = pd.factorize(column)
    spelled = pd.Series([*map(str, distinct), ""], dtype=object).str.strip().str.normalize("NFC")
    spelled = spelled.str.replace(r"^(-?\d+)\.0$", r"\1", regex=True).replace({"TRUE": "True", "FALSE": "False"})
    return pd.Series(spelled.to_numpy()[codes], column.index, object, column.name)


def is_empty(column: pd.Series) -> pd.Series:
    return column.isna() if pd.api.types.is_numeric_dtype(column) else _spelled(column) == ""


def texts(column: pd.Series) -> pd.Series:
    spelled = _spelled(column)
    require(column, spelled != "", "filled in")
    return spelled


def holds_numbers(column: pd.Series) -> bool:
    """Whether most of the distinct cells are numbers. The others are then mistakes, and no categories."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return False
    if pd.api.types.is_numeric_dtype(column):
        return not pd.api.types.is_bool_dtype(column)
    distinct = _signed(_spelled(column).drop_duplicates())
    return bool((distinct.str.fullmatch(_POINT) | distinct.str.fullmatch(_COMMA)).mean() > 0.5)


def _signed(spelled: pd.Series) -> pd.Series:
    return spelled.str.normalize("NFKC").str.replace("−", "-").str.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


def numbers(column: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(column):
        values = pd.Series(column.to_numpy(float, na_value=np.nan), column.index, name=column.name)
    else:
        spelled = _signed(_spelled(column))
        point, comma = spelled.str.fullmatch(_POINT), spelled.str.fullmatch(_COMMA)
        require(column, point | comma, "a number, with no unit")
        if point.all() and comma.all():
            require(column, ~spelled.str.contains("[.,]"), "clear about its decimals. Save it with no thousands separator")
        has_commas = comma.sum() > point.sum()
        require(column, comma if has_commas else point, "a number with the same decimal mark as the others")
        values = spelled.str.replace("[. ']" if has_commas else "[, ']", "", regex=True).str.replace(",", ".").astype(float)
    require(column, values.abs() <= np.finfo(np.float32).max, "a finite number")
    return values


def flags(column: pd.Series) -> pd.Series:
    values = _spelled(column).str.casefold().map(_FLAGS)
    require(column, values.notna(), "true or false, yes or no, or 1 or 0")
    return values.astype(bool)


def times(column: pd.Series) -> pd.Series:
    """Return something that sorts as the times do."""
    if pd.api.types.is_datetime64_any_dtype(column) or pd.api.types.is_timedelta64_dtype(column):
        require(column, column.notna(), "filled in")
        return column
    if holds_numbers(column):
        return column if pd.api.types.is_integer_dtype(column) and column.notna().all() else numbers(column)
    spelled = texts(column)
    if (values := pd.to_datetime(spelled, format="ISO8601", utc=True, errors="coerce")).notna().all():
        return values
    fields = spelled.str.extract(_DAY_AND_MONTH).astype(float)
    is_day = (fields > 12).any().tolist()
    if all(is_day):
        require(column, ~(fields[0] > 12), "a date with its day and its month in the same order as the others")
    orders = [is_day[0]] if any(is_day) or fields[0].isna().all() else [True, False]
    found = [pd.to_datetime(spelled, format="mixed", dayfirst=order, utc=True, errors="coerce") for order in orders]
    require(column, found[0].notna(), "a number, a date or a time")
    require(column, found[0].rank() == found[-1].rank(), "clear about which is the day. Write dates as 2024-01-31")
    return found[0]
