"""The rows and columns that the user asked for."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from . import cells
from .table import Table, listing


def select(
    table: Table,
    where: Mapping[str, Any],
    ignore: Sequence[str],
    rename: Mapping[str, str],
    named: Collection[str],
) -> Table:
    """All three name columns as the file does. An ignored column loses its name.

    ``named`` are the columns that the caller has a use for.
    """
    if not len(table):
        raise ValueError(f"The table has the columns {table.listing}, but no rows of data.")
    table = _without_flagged(
        table, {table.find(name) for name in (*named, *where, *ignore, *rename)}
    )
    for name, wanted in where.items():
        table = table.take(_matches(table, table.require(name, "where"), wanted))
    names = {table.require(name, "rename"): new for name, new in rename.items()}
    return table.renamed(names | {table.require(name, "ignore"): "" for name in ignore})


def _without_flagged(table: Table, used: Collection[int | None]) -> Table:
    """Leave out the rows that NONMEM's IGNORE=C would, with or without a reason after the C."""
    column = next((i for i, name in enumerate(table.names) if name.upper() == "C"), 0)
    if table.columns[column].dtype != object:
        return table
    codes, unique = table.distinct(column)
    words = [cells.fold(cell) for cell in unique]
    if table.names[column].upper() != "C":
        if any(marked := [bool(re.fullmatch(r"[c#] ?\d+", word)) for word in words]):
            table.notice(
                column,
                np.array(marked)[codes] & (2 * sum(map(str.isdigit, words)) > len(words)),
                "this row is read like any other. If the mark means to leave it out, delete it.",
            )
        return table
    flagged = np.array([word.startswith(("c", "#")) for word in words])[codes]
    blank = np.array([word in table.missing or cells.is_number(word) for word in words])[codes]
    if column in used or not blank.any():
        return table
    table.notice(column, ~flagged & ~blank, "this row is kept. Only a C leaves a row out.")
    if not flagged.any():
        return table
    rows = listing(list(dict.fromkeys(table.rows[flagged])))
    table.notices.append(f"Left out, since column C flags them: rows {rows}.")
    return table.take(~flagged)


def _matches(table: Table, column: int, wanted: Any) -> np.ndarray:
    options = list(wanted) if isinstance(wanted, set | range) or np.ndim(wanted) else [wanted]
    codes, unique = table.distinct(column)
    words = {cells.fold(option) for option in options}
    keep = np.array([cells.fold(cell) in words for cell in unique])[codes]
    if numbers := [option for option in options if not isinstance(option, str)]:
        keep |= np.isin(
            table.parse(column)[0], np.array([cells.number(x, ".") for x in numbers], dtype=float)
        )
    if not keep.any():
        raise ValueError(
            f"where selects no row: column {table.names[column]!r} never holds {wanted!r}, only "
            f"{listing([cells.text(cell) for cell in unique[:100]])}."
        )
    return keep
