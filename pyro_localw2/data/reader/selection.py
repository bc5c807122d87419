"""The rows and columns that the user asked for."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from . import cells
from .table import Table, listing


def select(
    table: Table,
    where: Mapping[str, Any],
    ignore: Sequence[str],
    rename: Mapping[str, str],
) -> Table:
    """All three name columns as the file does. An ignored column loses its name."""
    if not len(table):
        raise ValueError(f"The table has the columns {table.listing}, but no rows of data.")
    for name, wanted in where.items():
        table = table.take(_matches(table, table.require(name, "where"), wanted))
    names = {table.require(name, "rename"): new for name, new in rename.items()}
    return table.renamed(names | {table.require(name, "ignore"): "" for name in ignore})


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
