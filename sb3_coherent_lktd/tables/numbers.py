"""Read numbers as people write them: with a currency or a percent sign, grouped thousands, or a decimal comma."""

import re
import unicodedata
from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_coherent_lktd.tables import cells

#: A number with a decimal point, and one with a decimal comma. India groups the digits above the thousands in twos.
_POINT = re.compile(r"[+-]?(([1-9]\d{0,2}([, ']\d{3})+|[1-9]\d?(,\d\d)+,\d{3}|\d+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_COMMA = re.compile(r"[+-]?(([1-9]\d{0,2}([. ']\d{3})+|\d+)(,\d*)?|,\d+)([eE][+-]?\d+)?")
_UNIT = re.compile(r"\s*([A-Z]{0,2}[$£¥\u20a0-\u20c0]|%)\s*")
_ACCOUNTING = re.compile(r"^\((.+)\)$|^(.+)-$")
#: What programs and people write for a number that they do not have
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "-", ".", "?", "\N{EN DASH}", "\N{EM DASH}"}
_BOOLEANS = {"true": "1", "false": "0"}
#: The number of cells that are inspected to infer what a column holds
_SAMPLE = 2000


class Marks(NamedTuple):
    """The table's decimal mark and its thousands separator, where known. They resolve ambiguous numbers such as `2.904`."""

    decimal: str = ""
    thousands: str = ""


#: By default a point is the decimal mark, and a comma is ambiguous.
USUAL_MARKS = Marks(".")


def _bare(text: str) -> tuple[str, str]:
    """Return a number without its unit, and that unit. Accountants write a negative number as (5) or as 5-."""
    text = unicodedata.normalize("NFKC", text).replace("−", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    unit = _UNIT.search(text)
    return _ACCOUNTING.sub(r"-\1\2", _UNIT.sub("", text, count=1)), unit[1] if unit else ""


def _fits(texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return which texts are numbers with a decimal point, and which with a decimal comma."""
    point, comma = (np.array([bool(pattern.fullmatch(text)) for text in texts], bool) for pattern in (_POINT, _COMMA))
    return point, comma


def _sample_fits(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    spelled = cells.spellings(column)[1][:_SAMPLE]
    return _fits([_bare(text)[0] for text in spelled if text.casefold() not in _MISSING])


def is_typed(column: pd.Series) -> bool:
    """Whether a column came as numbers, and not as text."""
    return pd.api.types.infer_dtype(column) in ("integer", "floating", "mixed-integer-float", "decimal")


def holds_numbers(column: pd.Series) -> bool:
    """Whether most of the distinct cells are numbers. The others are then mistakes, and not categories."""
    if is_typed(column):
        return True
    point, comma = _sample_fits(column)
    return not len(point) or bool((point | comma).mean() > 0.5)


def marks_of(table: pd.DataFrame, default: Marks) -> Marks:
    """Return the marks that the table's numeric columns imply: ``default`` if they imply none, and none if they disagree."""
    shown = set()
    for name in table:
        if pd.api.types.infer_dtype(column := table[name].iloc[:_SAMPLE]) == "string":
            point, comma = _sample_fits(column)
            if point.all() != comma.all():
                shown.add(Marks(".", ",") if point.all() else Marks(",", "."))
    return default if not shown else shown.pop() if len(shown) == 1 else Marks()


def read(column: pd.Series, marks: Marks = USUAL_MARKS) -> np.ndarray:
    """Return a column's numbers, with NaN where a cell is empty. 37% is 37."""
    values = column.to_numpy(float, na_value=np.nan) if is_typed(column) else _from_text(column, marks)
    cells.require(column, ~(np.abs(values) > np.finfo(np.float32).max), "a finite number")
    return values


def _from_text(column: pd.Series, marks: Marks) -> np.ndarray:
    places, spelled = cells.spellings(column)
    spelled = [_BOOLEANS.get(text.casefold(), text) for text in spelled]
    is_missing = np.array([text.casefold() in _MISSING for text in spelled], bool)
    pairs = [("0", "") if missing else _bare(text) for text, missing in zip(spelled, is_missing, strict=True)]
    texts, units = [text for text, _ in pairs], np.array([unit for _, unit in pairs], object)

    def require(good: np.ndarray, allowed: str) -> None:
        cells.require(column, good[places], allowed)

    point, comma = _fits(texts)
    require(point | comma, "a number, with no unit but a currency sign or %")
    has_commas = comma[places].sum() > point[places].sum()
    require(comma if has_commas else point, "a number with the same decimal mark as the others")
    if point.all() and comma.all():
        unclear = {".", ","} - {*marks}
        is_clear = np.array([unclear.isdisjoint(text) for text in texts], bool)
        require(is_clear, "clear about its decimals. Save it with no thousands separator, or with four decimals")
        has_commas = marks.decimal == ","
    plain = str.maketrans(",", ".", ". '") if has_commas else str.maketrans("", "", ", '")
    values = np.array([float(text.translate(plain)) for text in texts])
    if unit := next(filter(None, units), ""):
        # A plain 3.25 beside $4 is an amount too, but a plain 0.37 beside 40% could mean 37%.
        require((units == unit) | (units == "") & ((unit != "%") | (values == 0)), f"written with {unit}, like the others")
    return np.where(is_missing, np.nan, values)[places]


def is_blank(column: pd.Series) -> np.ndarray:
    """Return which cells are empty. `NA` and the like count as empty in a numeric column, but as words in any other."""
    if not holds_numbers(column):
        return cells.is_empty(column)
    places, spelled = cells.spellings(column)
    return np.array([text.casefold() in _MISSING for text in spelled], bool)[places]
