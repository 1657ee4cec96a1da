"""Every way in which a column's texts can be read as dates or times of day."""

import contextlib
import datetime
import itertools
import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

_YEARS, _MONTHS = ("%Y", "%y"), ("%m", "%b", "%B")
_DATES = [
    *(
        order.format(y=year, m=month)
        for order in ("{y} {m} %d", "%d {m} {y}", "{m} %d {y}")
        for year, month in itertools.product(_YEARS, _MONTHS)
    ),
    *("%Y %m", "%m %Y", "%Y %b", "%b %Y", "%B %Y", "%b %y", "%B %y"),
]
#: Dates with no separator, by their number of digits
_PACKED = {8: ["%Y%m%d", "%d%m%Y", "%m%d%Y"], 6: ["%Y%m", "%m%Y", "%y%m%d", "%d%m%y", "%m%d%y"]}
_CLOCKS = ["%H:%M", "%H:%M:%S", "%H:%M:%S %f", "%I:%M %p", "%I:%M:%S %p"]
#: Formats with no year, whose values start again each day or each year
_CYCLES = [*_CLOCKS, "%b", "%B", "%d %b", "%b %d", "%d %B", "%B %d"]
#: A time zone's abbreviation is dropped, because it has no unique offset. ``timeline.py`` allows for the hour that then
#: repeats when daylight saving time ends.
_ZONE = re.compile(r"(?<=:\d\d) [A-Z]{3,4}$|(?<=[AP]M) [A-Z]{3,4}$")
_SEPARATORS = re.compile(r"[-/.,\s年月日]+")
#: A format is rejected if it gives a year outside this range.
_EARLIEST, _LATEST = 1700, 2200


def dates(texts: list[str]) -> list[np.ndarray]:
    """Return the seconds since 1970 that the texts stand for, in each format that fits them all."""
    if all(re.match(r"\d{4}-\d\d-\d\d", text) for text in texts) and (seconds := _parsed(texts, "ISO8601")) is not None:
        return [seconds]
    if all(text.isdigit() for text in texts):
        digits = max(map(len, texts))
        digits += digits == 7  # A spreadsheet drops the leading zero of 01122024.
        texts = [text.zfill(digits) for text in texts]
        return [*_readings(texts, _PACKED.get(digits, []))]
    return [*_readings(_spaced(texts), _DATES + [f"{date} {clock}" for date in _DATES for clock in _CLOCKS])]


def cycles(texts: list[str]) -> list[np.ndarray]:
    """Like :func:`dates`, but for times of day and for dates that have no year."""
    if texts[0].isdigit():
        return []
    return [*_readings([f"2000 {text}" for text in _spaced(texts)], [f"%Y {form}" for form in _CYCLES])]


def _spaced(texts: list[str]) -> list[str]:
    return [_SEPARATORS.sub(" ", _ZONE.sub("", text)).strip() for text in texts]


def _readings(texts: list[str], forms: list[str]) -> Iterator[np.ndarray]:
    has_clock = any(":" in text for text in texts)
    for form in (form for form in forms if (":" in form) == has_clock):
        # Spreadsheets show midnight as the date alone.
        midnight = datetime.time().strftime(form[re.search("%[HI]|$", form).start() :])  # type: ignore[union-attr]
        with contextlib.suppress(ValueError):
            datetime.datetime.strptime(texts[0] if ":" in texts[0] else f"{texts[0]} {midnight}".strip(), form)
            whole = [text if ":" in text else f"{text} {midnight}".strip() for text in texts]
            if (seconds := _parsed(whole, form)) is not None:
                yield seconds


def _parsed(texts: list[str], form: str) -> np.ndarray | None:
    found = pd.to_datetime(pd.Series(texts, dtype=object), format=form, utc=True, errors="coerce")
    if not found.dt.year.between(_EARLIEST, _LATEST).all():
        return None
    return (found - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()
