"""A time column, of numbers, dates or clock times, as numbers."""

import re
from collections.abc import Collection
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
# The form that a DataFrame's or a workbook's durations take among the cells.
_IS_ELAPSED = re.compile(r"-?\d+:\d\d:\d\d\.\d{6}").fullmatch
_IS_DURATION = re.compile(
    r"-?(p[\d.dthms]+|\d[\d.]* ?(d|days?|h|hr|hours?|min|minutes?|s|sec|seconds?)\b.*)"
).fullmatch
# NONMEM's names that state the order of day, month and year.
_ORDERS = {"dat1": "%d/%m/%Y", "dat2": "%Y/%m/%d", "dat3": "%Y/%d/%m"}
_DATE_FORMATS = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y"),
    *("%d.%m.%y", "%Y-%m-%d", "%Y/%m/%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y"),
    *("%d%b%Y", "%b %d, %Y", "%B %d, %Y"),
)


class Clock(NamedTuple):
    times: np.ndarray
    unit: float
    """What the file's other durations, such as II, are to be divided by."""


def find_date(
    table: Table,
    column: int,
    subject: np.ndarray,
    unit: str | float | None,
    used: Collection[int | None],
) -> int | None:
    """The column of dates or days that the times are within, if they are times of day."""
    date, day = table.find(*DATES), table.find("day")
    chosen = day if date is None else date
    if chosen is None or chosen == column:
        return None
    hours, other = table.parse(column)
    clocked = 2 * other.sum() > len(table)
    if clocked:
        codes, unique = table.distinct(column)
        seconds = np.array([_clock_seconds(cells.fold(cell)) for cell in unique])
        hours = seconds[codes] / SECONDS["h"]
    if np.isnan(hours).all():
        return None
    if date is not None and (clocked or cells.fold(table.names[date]) != "date"):
        return date
    changes = pd.Series(table.distinct(chosen)[0]).groupby(subject).diff().fillna(0).to_numpy() != 0
    of_day = bool(((hours >= 0) & (hours <= 24)).all()) and isinstance(unit, str | None)
    if not changes.any() or (date is None and (not of_day or (day in used and not clocked))):
        return None
    by_subject = pd.Series(hours).groupby(subject)
    back = (by_subject.diff() < 0).to_numpy()
    if of_day and (clocked or (back.any() and changes[back].all())):
        return chosen
    elapsed = not of_day or bool((by_subject.min() == 0).all())
    name, time = table.names[chosen], table.names[column]
    if date is not None and not elapsed:
        reason = f"{time!r} is read as hours within these dates. If it is elapsed time"
        table.notice(chosen, changes, f"{reason}, pass ignore=[{name!r}]; if not, date={name!r}.")
        return chosen
    if chosen not in used and (date is not None or not elapsed):
        reason = (
            f"{time!r} is read as elapsed time, without this column. If it is the hour of the day"
        )
        table.notice(chosen, changes, f"{reason}, pass date={name!r}; if not, ignore=[{name!r}].")
    return None


def read_times(
    table: Table,
    column: int,
    date: int | None,
    subject: np.ndarray,
    unit: str | float | None,
    date_format: str | None,
) -> Clock:
    """Numbers and durations as they are; dates and clock times from each subject's first row."""
    parsed, other = table.parse(column)
    blank = np.isnan(parsed) & ~other
    table.refuse(column, blank, "every row needs a time. Fill it in, or delete the row.")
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
    seconds, elapsed = _seconds(table, column, date, subject, date_format)
    if not isinstance(unit, str | None):
        raise ValueError(
            f"time_unit={unit!r} divides plain numbers, but {table.names[column]!r} holds dates "
            f"or clock times. Pass one of {list(SECONDS)}."
        )
    start = 0 if elapsed else pd.Series(seconds).groupby(subject).transform("min").to_numpy()
    # Rounding removes what subtracting epoch seconds leaves behind.
    return Clock((seconds - start).round(6) / SECONDS[unit or "h"], 1.0)


def _seconds(
    table: Table, column: int, date: int | None, subject: np.ndarray, date_format: str | None
) -> tuple[np.ndarray, bool]:
    """Seconds, and whether they count from an origin of the study's own."""
    codes, unique = table.distinct(column)
    words = [cells.fold(cell) for cell in unique]
    if date is None and any(map(_IS_DURATION, words)):
        forms = [
            x.upper() if "p" in x[:2] else x if _IS_DURATION(x) or x == "0" else "" for x in words
        ]
        seconds = pd.to_timedelta(forms, errors="coerce").total_seconds().to_numpy()[codes]
        table.refuse(
            column, np.isnan(seconds), "this is not a duration like the others, such as 2 h."
        )
        return seconds, True
    clock = np.array([_clock_seconds(word) for word in words])[codes]
    if np.isnan(clock).all():
        if date in (None, column):
            return _dates(table, column, date_format), False
        clock = table.numbers(column) * SECONDS["h"]
    table.refuse(column, np.isnan(clock), "this is not a clock time like the others, such as 8:30.")
    if date is not None and date != column:
        days, other = table.parse(date)
        if date_format is None and not other.any() and np.isfinite(days).all():
            return days * SECONDS["d"] + clock, False
        return _dates(table, date, date_format) + clock, False
    beyond = clock.max() >= SECONDS["d"]
    # NONMEM's clock runs on past 24:00, and counts from the first row.
    if all(map(_IS_ELAPSED, words)) or clock.min() < 0 or (beyond and table.find("amt") is None):
        return clock, True
    if not beyond:
        table.refuse(
            column,
            pd.Series(clock).groupby(subject).diff().to_numpy() < 0,
            "this is earlier than the subject's row before, perhaps past midnight. Add a column "
            "of dates and name it with date=, or sort the rows.",
        )
    return clock, False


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
    if date_format is None and (order := _ORDERS.get(cells.fold(table.names[column])[:4])):
        slashed = [re.sub(r"[-. ]", "/", word) for word in words]
        for form in (order, order.replace("Y", "y")):
            if not np.isnan(reading := _parse(slashed, form)).any():
                return reading[codes]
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
