"""Write a table so that a spreadsheet takes none of its text for a formula."""

import re
from pathlib import Path
from typing import Any

import openpyxl
import pandas as pd
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

from sb3_coherent_lktd.common import saving

SUFFIXES = ".csv", ".xlsx"
_FORMULA = re.compile(r"\s*[=+\-@]")
#: A signed number is no formula.
_SIGNED = re.compile(r"\s*[+-][$€£]?\d[\d.,' ]*([eE][+-]?\d+)?\s*[%€]?")
#: Matches the numbers that a spreadsheet shows as they were written. It would change `010`, `1.10` or an id of 19 digits.
_PLAIN = re.compile(r"-?(0|[1-9]\d{0,8})(\.\d{0,5}[1-9])?")


def write_table(table: pd.DataFrame, path: Path) -> None:
    rows = [[*table.columns], *table.astype(object).where(table.notna(), None).to_numpy().tolist()]
    with saving.replacing(path, path.suffix[1:]) as file:
        if path.suffix.lower() == ".csv":
            text = pd.DataFrame([[*map(_guarded, row)] for row in rows], dtype=object).to_csv(header=False, index=False)
            file.write(text.encode("utf-8-sig"))  # Excel needs the byte order mark to know that the file is UTF-8.
            return
        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet("advice")
        for row in rows:
            sheet.append([_cell(sheet, value) for value in row])
        book.save(file)


def _guarded(value: Any) -> Any:
    """Put an apostrophe before text that looks like a formula, so that a spreadsheet reads it as text."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) and not _SIGNED.fullmatch(value) else value


def _cell(sheet: Any, value: Any) -> Any:
    is_native = isinstance(value, bool | float | None) or (hasattr(value, "isoformat") and not getattr(value, "tzinfo", None))
    if is_native:
        return value
    if _PLAIN.fullmatch(text := str(value)):
        return float(text)
    cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub(" ", text))
    cell.data_type = "s"
    return cell
