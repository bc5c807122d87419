"""A time column, of numbers, dates or clock times, as numbers."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from . import cells
from .layout import DATES
from .table import Table

SECONDS = {"s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}

_CLOCK = r"(-?)(\d{1,9}):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))? ?([ap]m)?"
_IS_CLOCK = re.compile(_CLOCK).fullmatch
_ENDS_IN_CLOCK = re.compile(rf"(.{{6,}}?),? +({_CLOCK})").fullmatch
_DATE_FORMATS = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y"),
    *("%d.%m.%y", "%Y-%m-%d", "%Y/%m/%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y"),
    *("%d%b%Y", "%b %d, %Y", "%B %d, %Y"),
)


class Clock(NamedTuple):
    times: np.ndarray
    unit: float
    """What the file's other durations, such as II, are to be divided by."""


def read_times(
    table: Table,
    column: int,
    date: int | None,
    subject: np.ndarray,
    unit: str | float | None,
    date_format: str | None,
) -> Clock:
    """Numbers as they are; dates and clock times from each subject's first row."""
    parsed, other = table.parse(column)
    table.refuse(
        column,
        np.isnan(parsed) & ~other,
        "every row needs a time. Fill it in, or delete the row.",
    )
    if date is None and date_format is None and 2 * other.sum() <= len(table):
        if isinstance(unit, str):
            raise ValueError(
                f"time_unit={unit!r} serves dates and clock times, but {table.names[column]!r} "
                "holds plain numbers. Pass a number to divide them by, such as 3600."
            )
        if cells.fold(table.names[column]) in DATES:
            reason = "this is taken as a time. If it is a spreadsheet's date, format it as one."
            table.notice(column, parsed > 10_000, reason)
        return Clock(table.numbers(column) / (unit or 1.0), unit or 1.0)
    seconds = _seconds(table, column, date, subject, date_format)
    if not isinstance(unit, str | None):
        raise ValueError(
            f"time_unit={unit!r} divides plain numbers, but {table.names[column]!r} holds dates "
            f"or clock times. Pass one of {list(SECONDS)}."
        )
    start = pd.Series(seconds).groupby(subject).transform("min").to_numpy()
    # Rounding removes what subtracting epoch seconds leaves behind.
    return Clock((seconds - start).round(6) / SECONDS[unit or "h"], 1.0)


def _seconds(
    table: Table, column: int, date: int | None, subject: np.ndarray, date_format: str | None
) -> np.ndarray:
    codes, unique = table.distinct(column)
    clock = np.array([_clock_seconds(cells.fold(cell)) for cell in unique])[codes]
    if np.isnan(clock).all():
        if date in (None, column):
            return _dates(table, column, date_format)
        clock = table.numbers(column) * SECONDS["h"]
    table.refuse(column, np.isnan(clock), "this is not a clock time like the others, such as 8:30.")
    date = table.find(*DATES) if date is None else date
    if date is not None and date != column:
        days, other = table.parse(date)
        if date_format is None and not other.any() and np.isfinite(days).all():
            return days * SECONDS["d"] + clock
        return _dates(table, date, date_format) + clock
    if clock.max() < SECONDS["d"]:
        table.refuse(
            column,
            pd.Series(clock).groupby(subject).diff().to_numpy() < 0,
            "this is earlier than the subject's row before, perhaps past midnight. Add a column "
            "of dates and name it with date=, or sort the rows.",
        )
    return clock


def _clock_seconds(word: str) -> float:
    match = _IS_CLOCK(word)
    if match is None:
        return np.nan
    sign, hours, minutes, seconds, half = match.groups()
    hour = int(hours) if half is None else int(hours) % 12 + 12 * (half == "pm")
    total = 3600 * hour + 60 * int(minutes) + float((seconds or "0").replace(",", "."))
    return -total if sign else total


def _dates(table: Table, column: int, date_format: str | None) -> np.ndarray:
    """Seconds since the epoch. One format must fit every row, and no other may disagree."""
    codes, unique = table.distinct(column)
    words = [cells.text(cell) for cell in unique]
    readings = {date_format or "ISO8601": _parse(words, date_format or "ISO8601")}
    if date_format is None and np.isnan(readings["ISO8601"]).any():
        parts = [_ENDS_IN_CLOCK(cells.fold(word)) for word in words]
        days = [part[1] if part else word for part, word in zip(parts, words, strict=True)]
        clock = np.array([_clock_seconds(part[2]) if part else 0.0 for part in parts])
        day_codes, days = pd.factorize(np.array(days, dtype=object))
        readings |= {form: _parse(days, form)[day_codes] + clock for form in _DATE_FORMATS}
    best = min(readings, key=lambda form: np.isnan(readings[form]).sum())
    table.refuse(
        column,
        np.isnan(readings[best])[codes],
        "this is not a number, a clock time or a date like the others. Correct it, or pass a "
        "date_format such as '%d/%m/%Y %H:%M'.",
    )
    for form, reading in readings.items():
        if not np.isnan(reading).any():
            table.refuse(
                column,
                (reading != readings[best])[codes],
                f"the day could come first or second. Pass date_format={best!r} or {form!r}, "
                "followed by ' %H:%M' if the cells have a clock time.",
            )
    return readings[best][codes]


def _parse(words: "list[str] | np.ndarray", form: str) -> np.ndarray:
    stamps = pd.to_datetime(words, format=form, errors="coerce", utc=True)
    seconds = (stamps - pd.Timestamp(0, unit="s", tz="UTC")).total_seconds().to_numpy()
    # pandas reads "now" and "today" under any format, and a bare year as an ISO date.
    bare = [word.isalpha() or (form == "ISO8601" and cells.is_number(word)) for word in words]
    return np.where(bare, np.nan, seconds)
