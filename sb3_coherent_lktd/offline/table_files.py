"""From a CSV or a Parquet file to a DataFrame."""

import csv
import itertools
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.offline import cells

Table: TypeAlias = str | os.PathLike[str] | pd.DataFrame

_DELIMITERS = ",;\t|"
#: The lines that are searched for the header, which a title may precede
_HEAD = 50


def read_table(table: Table, names: Sequence[str]) -> pd.DataFrame:
    """Return a table with no empty rows. The index of a CSV's holds the numbers of its lines.

    :param names: Some columns that it should have. They show which line is the header, and what separates the cells.
        A column that differs from one of them only in its capitals gets that name.
    """
    frame, wanted = _read(table, names), {name.casefold(): name for name in names}
    folded = frame.columns.str.casefold()
    is_clear = ~folded.duplicated(keep=False)
    return frame.rename(columns={name: wanted.get(name.casefold(), name) for name in frame.columns[is_clear]})


def _read(table: Table, names: Sequence[str]) -> pd.DataFrame:
    if isinstance(table, pd.DataFrame):
        return cells.tidied(table.reset_index([name for name in table.index.names if name in names and name not in table]))
    if not isinstance(table, str | os.PathLike):
        checks.refuse("table", type(table), "a DataFrame, or the path of a CSV or a Parquet file")
    if (suffix := (path := Path(table)).suffix.lower()) in (".xls", ".xlsx", ".ods"):
        checks.refuse("table", str(path), "a CSV or a Parquet file. Save the sheet as CSV UTF-8")
    if suffix in (".parquet", ".pq"):
        return _read(pd.read_parquet(path), names)
    try:
        return _read_csv(path, names)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as CSV UTF-8. {error}") from None
    except (csv.Error, pd.errors.ParserError, pd.errors.ParserWarning, pd.errors.EmptyDataError) as error:
        raise ValueError(f"{path} is no table with one cell for each column in each line. {error}") from None


def _read_csv(path: Path, names: Sequence[str]) -> pd.DataFrame:
    with path.open(encoding="utf-8-sig") as file:
        lines = [*itertools.islice(file, _HEAD)] or [""]
    wanted = {name.casefold() for name in names}

    def fields(place: tuple[int, str]) -> list[str]:
        return [field.strip() for field in next(csv.reader([lines[place[0]]], delimiter=place[1], skipinitialspace=True), [])]

    def fit(place: tuple[int, str]) -> tuple[int, int]:
        return len(wanted & {*map(str.casefold, fields(place))}), sum(map(bool, fields(place)))

    start, delimiter = place = max(itertools.product(range(len(lines)), _DELIMITERS), key=fit)
    cells.tidied(pd.DataFrame(columns=[*filter(None, fields(place))]))  # pandas would rename a second column of one name.
    # Only an empty cell is missing, since "None" and "NA" can be actions. Beside semicolons, 1.234 can be 1234.
    options = {"keep_default_na": False, "na_values": [""], "dtype": str if delimiter == ";" else None, "low_memory": False}
    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)  # It would drop the cells of a long line.
        layout = {"sep": delimiter, "skiprows": start, "skip_blank_lines": False, "skipinitialspace": True, "index_col": False}
        table = cells.tidied(pd.read_csv(path, encoding="utf-8-sig", **layout, **options))
    table.index = pd.RangeIndex(start + 2, start + 2 + len(table), name="line")
    # A column with no name is an index that was saved along, or what a last delimiter leaves.
    table = table.loc[:, ~table.columns.str.fullmatch(r"Unnamed: \d+(\.\d+)?")]
    return table[~pd.DataFrame({name: cells.is_empty(table[name]) for name in table}, table.index).all(axis=1)]
