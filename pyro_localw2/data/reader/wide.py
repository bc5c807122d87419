"""Wide tables, with a column for each subject or for each time, stacked into long ones."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from . import cells
from .table import Table, listing

ID, TIME, VALUE = range(3)
"""Where a stacked table has these. The columns that were kept follow."""

_TIME_WORDS = {"", "x", "t", "time", "s", "min", "h", "hr", "hour", "hours", "d", "day", "days"}
_TIME_WORDS |= {"week", "month"}
_NUMBERED = re.compile(r"([^\d]*?)((?:^-)?\d+(?:[.,]\d+)?(?:e[-+]\d+)?)([^\d]*)").fullmatch


def is_series(names: Sequence[str]) -> bool:
    """Whether the names differ only in a number, as do cell1 and cell2, or 0 h and 0.5 h."""
    summaries = cells.summaries(names)
    names = [name for name in names if name not in summaries]
    parts = [_NUMBERED(cells.fold(name)) for name in names]
    return len(names) > 1 and all(parts) and len({(x[1], x[3]) for x in parts if x}) == 1


def could_be_times(name: str) -> bool:
    """Whether a name is like 12, t12 or 12 h, rather than like cell12."""
    part = _NUMBERED(cells.fold(name))
    return part is not None and (part[1] + part[3]).strip(" _-.=()[]") in _TIME_WORDS


def without_summary_rows(table: Table, column: int) -> Table:
    """Leave out the rows that this column of subjects or times calls Mean, SD or the like."""
    codes, labels = table.distinct(column)
    if labels.dtype != object or not (summaries := cells.summaries(labels)):
        return table
    summary = np.array([label in summaries for label in labels])[codes]
    table.notices.append(
        f"Left out as summaries of the others, since column {table.names[column]!r} calls them "
        f"{listing(summaries)}: rows {listing(list(table.rows[summary]))}. Rename any that is not."
    )
    return table.take(~summary)


def _without_summary_columns(table: Table, columns: list[int]) -> list[int]:
    if summaries := cells.summaries(table.names[column] for column in columns):
        table.notices.append(
            f"Left out as summaries of the others: columns {listing(summaries)}. Rename any that "
            "is not."
        )
    return [column for column in columns if table.names[column] not in summaries]


def stack_subjects(table: Table, time: int, stacked: list[int], kept: list[int]) -> Table:
    """From a row for each time and a column for each subject."""
    table, stacked = without_summary_rows(table, time), _without_summary_columns(table, stacked)
    names = [table.names[column] for column in stacked]
    for name in names:
        table.find(name)  # refuses a name that two columns have
    subjects = np.repeat(np.array(names, dtype=object), len(table))
    long = _stack(table, subjects, np.tile(table.columns[time], len(stacked)), stacked, kept)
    return long.renamed({TIME: table.names[time]})


def stack_times(table: Table, id: int, stacked: list[int], kept: list[int]) -> Table:
    """From a row for each subject and a column for each time."""
    table, stacked = without_summary_rows(table, id), _without_summary_columns(table, stacked)
    names = [table.names[column] for column in stacked]
    if is_series(names):
        names = [match[2] for name in names if (match := _NUMBERED(cells.fold(name)))]
    elif odd := [name for name in names if not name[0].isdigit()]:
        raise ValueError(
            f"With a row for each subject, the other columns are named by their times, but one is "
            f"called {odd[0]!r}. List it in covariates=[...] or in ignore=[...]."
        )
    times = np.repeat(np.array(names, dtype=object), len(table))
    long = _stack(table, np.tile(table.columns[id], len(stacked)), times, stacked, kept)
    return replace(
        long.renamed({ID: table.names[id]}), origins=long.origins | {TIME: long.origins[VALUE]}
    )


def _stack(
    table: Table, ids: np.ndarray, times: np.ndarray, stacked: list[int], kept: list[int]
) -> Table:
    names = np.array([table.names[column] for column in stacked], dtype=object)
    if not stacked:
        raise ValueError(f"No column of {table.listing} is left to hold measurements.")
    values = np.concatenate([table.columns[column] for column in stacked])
    return replace(
        table,
        names=["ID", "TIME", "y", *(table.names[column] for column in kept)],
        columns=[ids, times, values, *(np.tile(table.columns[x], len(stacked)) for x in kept)],
        rows=np.tile(table.rows, len(stacked)),
        origins={VALUE: np.repeat(names, len(table))},
    )
