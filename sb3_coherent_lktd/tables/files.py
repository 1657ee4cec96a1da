"""Read a file into a DataFrame. Text is not converted here, because the meaning of a cell depends on its column's role."""

import csv
import gzip
import io
import itertools
import os
import warnings
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import charset_normalizer
import numpy as np
import pandas as pd
from python_calamine import CalamineError

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.tables import cells, numbers

Table: TypeAlias = str | os.PathLike[str] | pd.DataFrame

WORKBOOKS, PARQUET = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), (".parquet", ".pq")
_DELIMITERS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
#: The number of lines that are searched for the header, since a title may precede it
_HEAD = 50


class Sheet(NamedTuple):
    #: It has no empty rows. For a text file or a workbook, its index holds the numbers of the lines or rows.
    frame: pd.DataFrame
    marks: numbers.Marks


def read_table(table: Table, names: Sequence[str], labels: Sequence[str] = ()) -> Sheet:
    """Read a DataFrame, a text file, a workbook or a Parquet file.

    :param names: Some columns that it should have. They show which line is the header, and what separates the cells.
        A column that differs from one of them only in its capitals gets that name.
    :param labels: The episode and time columns, which are ignored when the table's decimal mark is inferred.
    """
    frame, marks = _read(table, names)
    wanted, is_clear = {name.casefold(): name for name in names}, ~frame.columns.map(str.casefold).duplicated(keep=False)
    frame = frame.rename(columns={name: wanted.get(name.casefold(), name) for name in frame.columns[is_clear]})
    return Sheet(frame, numbers.marks_of(frame.drop(columns=[*labels], errors="ignore"), marks))


def _read(table: Table, names: Sequence[str]) -> Sheet:
    if isinstance(table, pd.DataFrame):
        levels = [name for name in table.index.names if name in names and name not in table]
        return Sheet(cells.tidied(table.reset_index(levels)), numbers.USUAL_MARKS)
    if not isinstance(table, str | os.PathLike):
        checks.refuse("table", type(table), "a DataFrame, or the path of a CSV, an Excel or a Parquet file")
    path = Path(table)
    try:
        if path.suffix.lower() in WORKBOOKS:
            return _read_workbook(path, names)
        if path.suffix.lower() in PARQUET or path.is_dir():
            return _read(pd.read_parquet(path, dtype_backend="numpy_nullable"), names)
        return _read_text(path, names)
    except (CalamineError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged, or is not what its name says. {error}") from None
    except (csv.Error, pd.errors.ParserError, pd.errors.ParserWarning, pd.errors.EmptyDataError) as error:
        raise ValueError(f"{path} is no table with one cell for each column in each line. {error}") from None


def _fit(fields: Iterable[Any], names: Sequence[str]) -> tuple[int, int]:
    """Return how much a line looks like the header: how many of the names it has, and how many cells."""
    filled = [text for field in fields if (text := cells.normalized(field).casefold())]
    return len({name.casefold() for name in names}.intersection(filled)), len(filled)


def _read_workbook(path: Path, names: Sequence[str]) -> Sheet:
    sheets = [*pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="calamine").values()]
    places = [(sheet, row) for sheet in sheets for row in range(min(len(sheet), _HEAD))]
    if not places:
        raise ValueError(f"{path} is no table, as it has no cells.")
    sheet, start = max(places, key=lambda place: _fit(place[0].iloc[place[1]], names))
    frame = _under_header(sheet.iloc[start:].set_axis(range(start + 1, len(sheet) + 1)))
    return Sheet(frame.mask(frame == ""), numbers.USUAL_MARKS)


def _read_text(path: Path, names: Sequence[str]) -> Sheet:
    content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    if not (matches := charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=np.inf)):
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8.")
    decoded = min(matches, key=lambda match: "utf_8" not in match.could_be_from_charset)  # Its own ranking can garble a €.
    file = io.StringIO(str(decoded).removeprefix("\ufeff"), newline=None)
    lines = [*itertools.islice(file, _HEAD)] or [""]

    def fit(place: tuple[int, str]) -> tuple[int, int]:
        return _fit(next(csv.reader(lines[place[0] :], delimiter=place[1], skipinitialspace=True), []), names)

    start, delimiter = max(itertools.product(range(len(lines)), _DELIMITERS), key=fit)
    # The title is blanked and not cut, so that the lines in pandas's own messages keep their numbers.
    text = "\n" * start + "".join(lines[start:]) + file.read()
    width = max(len(row) for row in csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)) if text else 0
    layout = {"sep": delimiter, "skiprows": start, "skip_blank_lines": False, "skipinitialspace": True, "index_col": False}
    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)  # pandas would drop the cells of a long line.
        rows = pd.read_csv(io.StringIO(text), header=None, names=range(width) or None, dtype=object, na_filter=False, **layout)
    heights = np.ones(len(rows), int)
    if text.count("\n") > start + len(rows) - 1 + text.endswith("\n"):  # Some cells hold several lines.
        heights += sum(rows[name].str.count("\n").to_numpy(int) for name in rows)
    rows = rows.set_axis(start + 1 + heights.cumsum() - heights)
    # A line with more cells than the header has an unquoted delimiter inside a cell, which shifts the cells after it.
    named = len(next(csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)))
    if len(long := rows.index[(rows.iloc[:, named:] != "").any(axis=1)]):
        raise csv.Error(f"Line {long[0]} has more cells than the header.")
    return Sheet(_under_header(rows.rename_axis("line")), numbers.USUAL_MARKS if delimiter == "," else numbers.Marks())


def _under_header(rows: pd.DataFrame) -> pd.DataFrame:
    """Name the columns by the first row. Drop empty rows, and columns with no name, such as an index that was saved along."""
    header = np.array([cells.normalized(name) for name in rows.iloc[0]], object)
    frame = cells.tidied(rows.iloc[1:, header != ""].set_axis(header[header != ""], axis=1))
    empty = np.arange(len(frame))
    for name in frame:
        empty = empty[cells.is_empty(frame[name].iloc[empty])]
    return frame.drop(frame.index[empty])
