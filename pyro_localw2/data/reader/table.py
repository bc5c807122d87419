"""Named columns of raw cells, which know their place in the file and so can name a fault."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from . import cells

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}").fullmatch
_WHOLE_FLOAT = re.compile(r"-?[0-9]{1,15}\.0*|-?[0-9](\.[0-9]*)?[eE]\+(0?[0-9]|1[0-4])").fullmatch


@dataclass(frozen=True, eq=False)
class Table:
    """Columns are addressed by position, as `find` returns it."""

    names: list[str]
    columns: list[np.ndarray]
    """Each is numeric, or of objects with "" for an empty cell."""
    rows: np.ndarray
    """What the user calls each row: its line in a file, or its label in a DataFrame."""
    decimal: str | None = None
    marks: frozenset[str] = frozenset()
    """The decimal marks that the whole table shows."""
    semicolons: bool = False
    missing: frozenset[str] = cells.MISSING
    categorical: frozenset[str] = frozenset()
    origins: dict[int, np.ndarray] = field(default_factory=dict)
    """For a column stacked from several, the name of the one that each cell came from."""
    notices: list[str] = field(default_factory=list)
    roles: dict[str, int] = field(default_factory=dict)
    """Further names that columns answer to."""

    def __len__(self) -> int:
        return len(self.rows)

    def find(self, *names: str) -> int | None:
        """The first of these columns that exists, in any letter case."""
        for name in names:
            matches = self._positions.get(cells.fold(name), [])
            if len(matches) > 1:
                matches = [i for i in matches if self.names[i] == cells.text(name)] or matches
            if len(matches) > 1:
                raise ValueError(
                    f"Columns {matches[0] + 1} and {matches[1] + 1} are both called {name!r}. "
                    "Rename or remove one."
                )
            if matches:
                return matches[0]
        return None

    def require(self, name: str, argument: str) -> int:
        column = self.find(name)
        if column is None:
            raise ValueError(f"{argument} names {name!r}, but the columns are {self.listing}.")
        return column

    def choose(self, given: str | None, argument: str, usual: Sequence[str]) -> int | None:
        return self.find(*usual) if given is None else self.require(given, argument)

    @property
    def listing(self) -> str:
        return listing(self.names)

    def take(self, rows: np.ndarray) -> "Table":
        return replace(
            self,
            columns=[column[rows] for column in self.columns],
            rows=self.rows[rows],
            origins={i: names[rows] for i, names in self.origins.items()},
        )

    def renamed(self, names: Mapping[int, str]) -> "Table":
        return replace(self, names=[names.get(i, name) for i, name in enumerate(self.names)])

    def describe(self, column: int, row: int) -> str:
        name = self.origins[column][row] if column in self.origins else self.names[column]
        cell = cells.text(self.columns[column][row])
        content = f"holds {cell[:60]!r}" if cell else "is empty"
        return f"Row {self.rows[row]}, column {name!r} {content}"

    def refuse(self, column: int | None, bad: np.ndarray, reason: str) -> None:
        """Raise for the first bad row, if any. An absent column has none."""
        if column is not None and bad.any():
            raise ValueError(self._report(column, bad, reason))

    def notice(self, column: int, odd: np.ndarray, reason: str) -> None:
        if odd.any():
            self.notices.append(self._report(column, odd, reason))

    def distinct(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's index into the column's distinct cells, so that each is parsed once."""
        return pd.factorize(self.columns[column], use_na_sentinel=False)

    def is_missing(self, column: int) -> np.ndarray:
        codes, unique = self.distinct(column)
        return np.array([cells.fold(cell) in self.missing for cell in unique], dtype=bool)[codes]

    def parse(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Floats, NaN where there is no number, and which cells hold something else."""
        raw = self.columns[column]
        if raw.dtype != object and self.missing == cells.MISSING:
            return raw.astype(float), np.zeros(len(raw), dtype=bool)
        codes, unique = self.distinct(column)
        parsed = self._parse_distinct(unique, self.decimal_of(column))
        other = np.isnan(parsed)
        other[other] = [cells.fold(cell) not in self.missing for cell in unique[other]]
        placeholders = [cells.number(word, ".") for word in self.missing]
        parsed[np.isin(parsed, [x for x in placeholders if x is not None])] = np.nan
        return parsed[codes], other[codes]

    def numbers(self, column: int | None, default: float = np.nan) -> np.ndarray:
        """A column that must be numeric, with ``default`` for gaps or for an absent column."""
        if column is None:
            return np.full(len(self), default)
        parsed, other = self.parse(column)
        self.refuse(
            column,
            other | np.isinf(parsed),
            "this is not a finite number. Correct it, or delete a row of units or notes. A "
            "missing value is an empty cell, '.', 'NA' or whatever missing=[...] lists.",
        )
        return np.where(np.isnan(parsed), default, parsed)

    def labels(self, column: int) -> tuple[np.ndarray, list[Any]]:
        """Each row's code, -1 where missing, and the sorted labels: all ints or all text."""
        codes, unique = self.distinct(column)
        words = [cells.text(cell) for cell in unique]
        present = [word for word in dict.fromkeys(words) if cells.fold(word) not in self.missing]
        whole = [_whole(word) for word in present]
        label: dict[str, Any] = dict(zip(present, present if None in whole else whole, strict=True))
        levels = sorted(set(label.values()), key=cells.natural if None in whole else None)
        code = {level: i for i, level in enumerate(levels)}
        codes = np.array([code.get(label.get(word), -1) for word in words], dtype=np.int64)[codes]
        if None in whole:
            self._notice_lookalikes(column, codes, levels)
        return codes, levels

    def with_notation(self, decimal: str | None, missing: Sequence[Any]) -> "Table":
        """Settle how numbers are written, while every row is still there to show it."""
        texts: list[Any] = [self.names, *(raw for raw in self.columns if raw.dtype == object)]
        lines = "\n".join(map(cells.joined, texts))
        if "," not in lines:
            decimal = decimal or "."
        marks = frozenset(() if decimal else cells.decimal_marks(lines))
        placeholders = cells.MISSING | {cells.fold(word) for word in missing}
        return replace(self, decimal=decimal, marks=marks, missing=placeholders)

    def decimal_of(self, column: int) -> str:
        """The column's decimal mark, from its own cells or else from the rest of the table."""
        raw = self.columns[column]
        if self.decimal is not None or raw.dtype != object:
            return self.decimal or "."
        lines = cells.joined(raw)
        shown = cells.decimal_marks(lines)
        marks = shown or self.marks
        if marks == {"."} or shown == {","}:
            return next(iter(marks))
        commas = marks == {","} or (self.semicolons and not marks and "," in lines)
        # Beside decimal commas, 1.500 may be a grouped 1500 or a number pasted from elsewhere.
        unclear = "." if commas else "," if shown or not marks else ".,"
        for mark in unclear:
            if mark in lines:
                self.refuse(
                    column,
                    np.array(
                        [isinstance(x, str) and mark in x and cells.is_number(x) for x in raw]
                    ),
                    f"the {mark!r} could mark decimals or thousands. Write all numbers alike, and "
                    "pass decimal=',' or decimal='.'.",
                )
        return "," if commas else "."

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions = {role: [column] for role, column in self.roles.items()}
        for column, name in enumerate(map(cells.fold, self.names)):
            # NONMEM's CONC=DV gives a column two names, and WT=DROP none.
            both = {part.strip() for part in name.split("=")}
            for alias in {name} if both & {"drop", "skip"} else {name, *both}:
                positions.setdefault(alias, []).append(column)
        return positions

    def _parse_distinct(self, unique: np.ndarray, decimal: str) -> np.ndarray:
        parsed = np.full(len(unique), np.nan)
        todo = np.ones(len(unique), dtype=bool)
        if decimal == "." and all(isinstance(cell, str) for cell in unique):
            # to_numeric finds the plain numbers quickly, but only astype rounds them correctly.
            todo = pd.isna(pd.to_numeric(unique, errors="coerce"))
            try:
                parsed[~todo] = unique[~todo].astype(float)
            except ValueError:
                todo[:] = True
        parsed[todo] = [cells.number(cell, decimal) for cell in unique[todo]]
        return parsed

    def _notice_lookalikes(self, column: int, codes: np.ndarray, levels: list[str]) -> None:
        seen: dict[str, str] = {}
        for code, level in enumerate(levels):
            twin = seen.setdefault(cells.fold(level).rstrip("."), level)
            if twin != level:
                reason = f"this is kept apart from {twin!r}. If they are one, spell them alike."
                return self.notice(column, codes == code, reason)

    def _report(self, column: int, flagged: np.ndarray, reason: str) -> str:
        count = len(set(self.rows[flagged]))
        others = f" (the first of {count} such rows)" if count > 1 else ""
        return f"{self.describe(column, int(flagged.argmax()))}{others}: {reason}"


def listing(items: Sequence[Any]) -> str:
    shown = ", ".join(repr(str(item)[:40]) for item in items[:20])
    return shown + (f" and {len(items) - 20} more" if len(items) > 20 else "")


def _whole(word: str) -> int | None:
    """The integer that a label spells, unless that would lose something, as in 007 or 1.10."""
    if _INTEGER(word):
        return int(word)
    return int(float(word)) if _WHOLE_FLOAT(word) and float(word).is_integer() else None
