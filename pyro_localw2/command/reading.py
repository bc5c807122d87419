"""A table with nothing said of it: which columns are covariates, and what is left out."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..data import Trajectories, read_table
from ..data.reader import cells, covariates, layout, names, selection, sources
from ..data.reader.table import Table
from ..data.tables import load_table
from ..library.searching import WEIGHT

_OCCASIONS = ("occ", "occasion", "period")
_OF_DOSES = re.compile(r"(dose|adm|input|out)([\W_].*)?|c|day", re.I).fullmatch
_MOST_LEVELS, _CHANGES = 8, "it changes within a subject"


@dataclass(frozen=True)
class Reading:
    """``options`` are `read_table`'s. A weight that changes counts by its ``first`` value."""

    path: Path
    options: dict[str, Any]
    first: list[str]
    left_out: list[str]

    def read(self) -> Trajectories:
        data = read_table(self.path, **self.options)
        first = {name: data.varying[name].values[:, 0] for name in self.first}
        return data.replace(covariates=data.covariates | first) if first else data

    @property
    def source(self) -> str:
        """The end of a script that has a ``model``."""
        options = "".join(f", {key}={value!r}" for key, value in self.options.items())
        lines = [f"data = lw.read_table({str(self.path.resolve())!r}{options})"]
        for name in self.first:
            lines.append(f"first = {{{name!r}: data.varying[{name!r}].values[:, 0]}}")
            lines.append("data = data.replace(covariates=data.covariates | first)")
        return "\n".join(["def read():", *(f"    {x}" for x in lines), "    return data"])


def reading_of(
    path: Path, options: dict[str, Any], wanted: list[str] | None, weight: str | None
) -> Reading:
    """Without ``wanted`` covariates, every column that has one value for each subject is one."""
    get = options.get
    named = [x for x in (get("id"), get("time"), *get("value", ()), get("occasion")) if x]
    known = {cells.fold(x) for x in (*named, *get("rename", ()), *layout.KNOWN)}
    whole = load_table(path, known, get("encoding", "utf-8-sig"), get("delimiter"), get("sheet"))
    whole = whole.with_notation(get("decimal"), get("missing", []))
    table = selection.select(whole, get("where", {}), get("ignore", []), get("rename", {}), named)
    table = names.with_roles(sources.with_flags(table), [])
    if "occasion" not in options and (column := table.find(*_OCCASIONS)) is not None:
        options = options | {"occasion": table.names[column]}
    taken = [table.require(x, "occasion") for x in [options.get("occasion")] if x]
    columns = layout.find_layout(table, get("id"), get("time"), get("value"), None, taken)
    table = columns.table
    taken += [columns.id, columns.time, *columns.values, *table.roles.values()]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data = read_table(path, **options)
    doubts = " ".join(str(x.message) for x in caught)
    left_out = _rows(whole, columns, data, options)
    (subject, ids), used, changing = table.labels(columns.id), [], []
    asked = [table.require(x, "--covariate") for x in wanted or ()]
    asked += [table.require(weight, "--weight")] if weight else []
    for column, name in enumerate(table.names):
        has_role = column in taken or any(x in layout.KNOWN for x in cells.fold(name).split("="))
        has_role |= not name or bool(re.search("=(drop|skip)$", name, re.I) or _OF_DOSES(name))
        if column not in asked and (has_role or wanted is not None or f"column {name!r}" in doubts):
            continue
        reason = _unfit(table, column, subject, np.array(ids))
        is_weight = WEIGHT(name) or (weight and column == asked[-1])
        if is_weight and reason and reason.startswith(_CHANGES):
            changing.append(name)
            left_out.append(f"Column {name!r} changes, and each subject's first value is used.")
        elif reason is None:
            used.append(name)
        elif column in asked:
            raise ValueError(f"Column {name!r} cannot be a covariate: {reason}.")
        else:
            left_out.append(f"Column {name!r} is not tried as a covariate: {reason}.")
    if used and not (weight or any(map(WEIGHT, table.names))):
        left_out.append("Allometry, since no column is named like a weight. --weight names one.")
    read_as = {key: x for key, x in (("covariates", used), ("varying", changing)) if x}
    return Reading(path, options | read_as, changing, left_out)


def _unfit(table: Table, column: int, subject: np.ndarray, ids: np.ndarray) -> str | None:
    try:
        values, levels = covariates.read_covariate(table, column, subject, ids, None)
    except ValueError as error:
        said, _, rest = str(error).partition(" Correct one, or if it changes")
        return (f"{_CHANGES}. {said}" if rest else said).rstrip(".")
    if len(values.unique()) == 1:
        return "it is the same for all subjects"
    return f"it has {len(levels)} levels" if levels and len(levels) > _MOST_LEVELS else None


def _rows(whole: Table, columns: layout.Layout, data: Trajectories, options: Any) -> list[str]:
    table, notes = columns.table, []
    if where := options.get("where"):
        rule = " and ".join(f"{key} is {' or '.join(map(str, x))}" for key, x in where.items())
        notes.append(
            f"{len(whole) - len(table)} of {len(whole)} rows: only those where {rule} count."
        )
    notes += [f"Column {name!r}, as was asked." for name in options.get("ignore", ())]
    evid, amount, mdv = (table.numbers(table.find(x), 0.0) for x in ("evid", "amt", "mdv"))
    samples, empty = (evid == 0) & (amount == 0), table.is_missing(columns.values[0])
    for rows, reason in (samples & empty, "no value"), (samples & ~empty & (mdv == 1), "MDV 1"):
        if rows.any() and len(columns.values) == 1 and data.doses is not None:
            places = ", ".join(map(str, table.rows[rows][:10])) + ", ..." * int(rows.sum() > 10)
            notes.append(f"{rows.sum()} sample(s) with {reason}: row(s) {places}")
    return notes
