"""Which column plays which part."""

from collections.abc import Sequence
from typing import NamedTuple

from . import wide
from .table import Table

IDS = ("id", "subject")
TIMES = ("time",)
DATES = tuple(f"{name}{end}" for name in ("date", "dat1", "dat2", "dat3") for end in ("", "=drop"))
VALUES = ("dv",)
CHANNELS = ("dvid", "ytype")
EVENTS = ("amt", "evid", "cmt", "rate", "dur", "tinf", "addl", "ii", "ss", "mdv")
LIMITS = ("cens", "limit", "blq", "bql", "lloq", "loq", "uloq")
KNOWN = (*IDS, *TIMES, *DATES, *VALUES, *CHANNELS, *EVENTS, *LIMITS)


class Layout(NamedTuple):
    """A long table, and the positions of its main columns."""

    table: Table
    id: int
    time: int
    values: list[int]
    subjects_are_columns: bool = False


def find_layout(
    table: Table,
    id: str | None,
    time: str | None,
    values: Sequence[str] | None,
    is_wide: bool | None,
    claimed: list[int],
) -> Layout:
    """``claimed`` are the columns that other arguments name, such as covariates."""
    subject = table.choose(id, "id", IDS)
    clock = table.choose(time, "time", TIMES + DATES)
    free = [i for i, name in enumerate(table.names) if name and i not in (subject, clock, *claimed)]
    if is_wide is not False and (subject is None or clock is None):
        layout = _wide(table, subject, clock, free, claimed, values, forced=bool(is_wide))
        if layout is not None:
            return layout
    if subject is None or clock is None:
        role, keyword = ("subject", "id") if subject is None else ("time", "time")
        raise ValueError(
            f"No column of {table.listing} is known to hold the {role}. Name it with {keyword}=, "
            f"or pass wide=True if each {role} has a column of its own."
        )
    if is_wide:
        raise ValueError(
            f"wide=True, but {table.names[subject]!r} and {table.names[clock]!r} make this a long "
            "table. For several channels, leave it out and pass value=[...]."
        )
    table = wide.without_summary_rows(table, subject)
    return Layout(table, subject, clock, _value_columns(table, values, free))


def _wide(
    table: Table,
    subject: int | None,
    clock: int | None,
    free: list[int],
    claimed: list[int],
    values: Sequence[str] | None,
    forced: bool,
) -> Layout | None:
    if subject is None and clock is None and free:
        # A first column without a name is the row index of R or pandas: it may be the time or not.
        if not table.names[0]:
            return None
        clock, *free = free
        if free and all(wide.could_be_times(table.names[column]) for column in free):
            first = table.names[clock]
            raise ValueError(
                f"The columns after {first!r} could be times or subjects. Pass id={first!r} if "
                f"each row is a subject, or time={first!r} if each row is a time."
            )
    stacked = free if values is None else [table.require(name, "value") for name in values]
    series = values is None and wide.is_series([table.names[column] for column in stacked])
    if not (forced or series):
        return None
    if subject is not None:
        long = wide.stack_times(table, subject, stacked, claimed)
    elif clock is not None:
        long = wide.stack_subjects(table, clock, stacked, claimed)
    else:
        return None
    return Layout(long, wide.ID, wide.TIME, [wide.VALUE], subjects_are_columns=subject is None)


def _value_columns(table: Table, values: Sequence[str] | None, free: list[int]) -> list[int]:
    if values is not None:
        return [table.require(name, "value") for name in values]
    if (usual := table.find(*VALUES)) is not None:
        return [usual]
    unknown = [column for column in free if table.names[column].casefold() not in KNOWN]
    if len(unknown) != 1:
        raise ValueError(
            f"No column of {table.listing} is known to hold the measurements. Name one or several "
            "with value=, or pass value=[] for a design without any."
        )
    return unknown
