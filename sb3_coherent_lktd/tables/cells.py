"""Read a table's cells as names, categories or flags. An error names the first bad cell, by the table's index."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

_SYNONYMS = dict.fromkeys(("true", "yes", "y", "1"), "true") | dict.fromkeys(("false", "no", "n", "0"), "false")
_FLAGS = dict.fromkeys(("true", "t", "x"), True) | dict.fromkeys(("false", "f", ""), False)
#: Above this, a float cannot hold every whole number.
_EXACT = 2**53


def normalized(text: Any) -> str:
    """Return text without surrounding whitespace, and in Unicode's NFC form, so that equal accented letters compare equal."""
    return unicodedata.normalize("NFC", str(text).strip())


def tidied(table: pd.DataFrame) -> pd.DataFrame:
    """Return a table whose columns have distinct, normalized names."""
    table = table.set_axis(pd.Index([normalized(name) for name in table.columns], dtype=object), axis=1)
    if table.columns.has_duplicates:
        raise ValueError(f"The table has two columns named `{table.columns[table.columns.duplicated()][0]}`.")
    return table


def describe(column: pd.Series, place: int) -> str:
    """Return a sentence that says where a cell is, and what it holds."""
    cell, kind = column.iloc[place], "line" if column.index.name == "line" else "row"
    found = "empty" if pd.isna(cell) or not str(cell).strip() else repr(str(cell).strip()[:60])
    return f"The cell of `{column.name}` in {kind} {column.index[place]} is {found}."


def require(column: pd.Series, good: Any, allowed: str) -> None:
    if not np.all(good):
        raise ValueError(f"{describe(column, int(np.argmin(good)))} It must be {allowed}.")


def spellings(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return each cell's index among the column's distinct texts, and those texts, so that each is processed only once."""
    try:
        places, distinct = pd.factorize(column.to_numpy(object), use_na_sentinel=False)
    except TypeError:
        raise ValueError(f"The column `{column.name}` holds lists or the like. A cell must hold one value.") from None
    # A whole number is spelled 1 and not 1.0, whichever type its column was given.
    spelled = [
        "" if is_missing else str(int(item)) if isinstance(item, float) and item.is_integer() else normalized(item)
        for item, is_missing in zip(distinct, pd.isna(distinct), strict=True)
    ]
    merged, unique = pd.factorize(np.array(spelled, object))
    return merged[places], [*unique]


def is_empty(column: pd.Series) -> np.ndarray:
    places, spelled = spellings(column)
    return np.array([not text for text in spelled], bool)[places]


def names(column: pd.Series) -> np.ndarray:
    """Return each cell's index among the sorted distinct names. Names are compared as text, so 1.1 is not 1.10."""
    require(column, ~is_empty(column), "filled in")
    if pd.api.types.is_float_dtype(column):
        require(column, column.abs() < _EXACT, "stored as text, since a number that long has lost its last digits")
    places, spelled = spellings(column)
    return np.argsort(np.argsort(np.array(spelled, object)))[places]


def folded(word: str) -> str:
    """Return a word's canonical form, which is the same for all its spellings, such as `Yes`, `yes.` and `Y`."""
    word = unicodedata.normalize("NFKC", word).casefold()
    word = re.sub(r"^(-?\d+)\.0$", r"\1", " ".join(word.split()).rstrip(".") or word)
    return _SYNONYMS.get(word, word)


def words(column: pd.Series) -> list[str]:
    """Return a column's distinct words, sorted, each in its commonest spelling. An empty cell is the word ``""``."""
    places, spelled = spellings(column)
    by_count = sorted(zip(-np.bincount(places), spelled, strict=True), reverse=True)
    return sorted({folded(word): word for _, word in by_count}.values())


def places_among(column: pd.Series, known: Sequence[str]) -> np.ndarray:
    """Return the index of each cell's word in ``known``, or -1 if it is not there."""
    exact, alike = ({key(word): place for place, word in enumerate(known)} for key in (str, folded))
    places, spelled = spellings(column)
    return np.array([exact.get(word, alike.get(folded(word), -1)) for word in spelled], int)[places]


def flags(column: pd.Series) -> np.ndarray:
    places, spelled = spellings(column)
    require(column, np.array([folded(word) in _FLAGS for word in spelled])[places], "true or false, yes or no, or 1 or 0")
    return np.array([_FLAGS[folded(word)] for word in spelled])[places]
