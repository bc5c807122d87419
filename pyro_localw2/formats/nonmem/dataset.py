"""The rows of ``$DATA`` that its IGNORE and ACCEPT rules leave, under the names of ``$INPUT``."""

import csv
import operator
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pharmpy.model.external.nonmem.dataset.convert import convert_fortran_number

from ...data.reader import sources
from ..limits import check_size
from .stream import Record, Stream

_MEGABYTES = 100
EVENT_ITEMS = ("AMT", "RATE", "SS", "II", "ADDL", "CMT", "EVID")
_DATES = {"DATE": "mdy", "DAT1": "dmy", "DAT2": "ymd", "DAT3": "ydm"}
_UNSUPPORTED = ("CALL", "CONT", "RAW_", "MRG_", "RPT_", "REPL_", "XVID1")
RESERVED = ("ID", "L1", "L2", "DV", "MDV", "TIME", "PCMT", *EVENT_ITEMS, *_DATES, *_UNSUPPORTED)
_OF_THE_FILE = re.compile(r"(NO)?(WIDE|REW\w*)|LRECL|CHECK\w*|BLANKOK|NOOPEN|(NO)?FDATACSV")
_SEPARATOR = re.compile(r" *[,\t] *| +")
_WITH_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?").fullmatch
_OPERATORS = {
    **{"OP_EQ": operator.eq, "OP_NE": operator.ne, "OP_LT": operator.lt, "OP_GT": operator.gt},
    **{"OP_LT_EQ": operator.le, "OP_GT_EQ": operator.ge},
    **{"OP_STR_EQ": operator.eq, "OP_STR_NE": operator.ne},
}


@dataclass(frozen=True)
class Dataset:
    path: Path
    rows: pd.DataFrame
    """Numbers, indexed by their line in the file."""
    blank: pd.DataFrame
    """Where an item is null."""
    synonyms: dict[str, str]
    """Each name that code may use, and its column."""
    ignored: int
    cells: pd.DataFrame
    """The text of every row but the comments."""

    def plain_copy(self) -> str | None:
        """The rows as NM-TRAN would split them. None if it splits the file itself so."""
        text = self.path.read_text(encoding="utf-8-sig", errors="replace")
        lines, rows = text.split("\n"), self.cells.to_numpy().tolist()
        split = (_SEPARATOR.split(lines[number - 1].strip(" ")) for number in self.cells.index)
        alike = (a[: len(b)] == b[: len(a)] for a, b in zip(split, rows, strict=True))
        if '"' not in text and all(alike):
            return None
        return "".join(",".join(re.sub(r"[\s,]", "_", x) or "." for x in y) + "\n" for y in rows)

    def refuse(self, bad: Any, problem: str) -> None:
        if (bad := np.asarray(bad)).any():
            raise ValueError(f"{self.path.name}, line {self.rows.index[bad.argmax()]}: {problem}")

    def notice_blanks(self, name: str, used: Any, fix: str) -> None:
        if (blank := self.blank[name] & used).any():
            warnings.warn(
                f"{self.path.name}, line {blank.idxmax()}: {blank.sum()} row(s) have no {name}, "
                f"which NONMEM reads as {self.rows[name][blank].iloc[0]:g}. {fix}",
                stacklevel=2,
            )


def read_dataset(stream: Stream) -> Dataset:
    record = stream.single("DATA")
    options = record.parsed()
    names, dropped, synonyms = _columns(stream)
    given: dict[str, list[str]] = {"REC": [], "LAST20": [], "MISDAT": []}
    for node in (x for x in options.root.children if x.rule in ("option", "format", "ASTERISK")):
        key, _, value = "".join(str(node).upper().split()).partition("=")
        if (key := re.sub(r"^N?REC(ORD)?S?$", "REC", key)) in given:
            given[key].append(value)
        elif not _OF_THE_FILE.fullmatch(key):
            raise record.refusal(f"{str(node).strip()} is not supported.")
    path = stream.path.parent / options.filename.replace("\\", "/")
    if not os.path.isfile(path):
        raise record.refusal(f"there is no file {str(path)[:300]}.")
    with record.parsing():
        cells, comments = _cells(path, names, options.ignore_character or "#")
        reader = _Cells(path, record, _number(str(options.null_value), 0.0))
    kept = reader.filtered(reader.first(cells, given["REC"], synonyms), options, synonyms)
    if "MDV" in names and "MDV" not in dropped:  # such rows are for tables alone
        kept = kept[~reader.parsed(kept["MDV"]).isin([100, 101])]
    if kept.empty:
        raise record.refusal(f"no row of {path.name} is left. Check IGNORE and ACCEPT.")
    used = [x for x in names if x not in {*dropped, *_DATES}]
    rows = {x: reader.numbers(kept[x], _hours if x in ("TIME", "II") else _number) for x in used}
    missing = [_number(x, np.nan) for x in given["MISDAT"]]
    rows = {name: x.mask(x.isin(missing), 0) for name, x in rows.items()}
    rows = {"ID": pd.Series(1.0, kept.index)} | rows
    if "TIME" in rows:
        rows["TIME"] = reader.times(kept, rows, _number(["", *given["LAST20"]][-1], 50))
    for name, factor in re.findall(r"\b(TIME|II)\s*/\s*(\d*\.?\d+)(?=[^(]*\))", record.code):
        if name not in rows or not float(factor):
            raise record.refusal(f"{name}/{factor} cannot be translated.")
        rows[name] = rows[name] / float(factor)
    for line in kept.index[~kept["ID"].str.contains(r"\d")] if "ID" in used else ():
        raise ValueError(f"{path.name}, line {line}: every row needs an ID. Fill it in.")
    blank = kept[used].isin([".", ""])
    synonyms = {name: column for name, column in synonyms.items() if column in rows}
    ignored = comments + len(cells) - len(kept)
    return Dataset(path, pd.DataFrame(rows), blank, synonyms, ignored, cells)


def _columns(stream: Stream) -> tuple[list[str], set[str], dict[str, str]]:
    """Each column by its reserved name if it has one; those that are dropped; and all names."""
    names, dropped, synonyms = list[str](), set[str](), dict[str, str]()
    for record in stream.records["INPUT"] or [stream.single("INPUT")]:
        for option in record.parsed().all_options:
            labels = [x for x in option if x and x not in ("DROP", "SKIP")]
            name = next((x for x in labels if x in RESERVED), labels[0] if labels else "")
            name, drop = "ID" if name == "L1" else name, bool({"DROP", "SKIP"} & {*option})
            if name in _UNSUPPORTED and not drop:
                raise record.refusal(f"the data item {name} is not supported.")
            if name in names and name in dropped:  # a later column takes the name over
                names[names.index(name)] = other = f"column {names.index(name) + 1}"
                dropped ^= {name, other}
            if name in names and not drop:
                raise record.refusal(f"{name} names two columns. Drop or rename one.")
            if not name or name in names:
                name, labels = f"column {len(names) + 1}", []
            names.append(name)
            dropped |= {name} if drop else set()
            synonyms |= dict.fromkeys(labels, name)
    needed = ("ID", "DV") if stream.records["SIGMA"] else ("DV",)  # a single subject needs no ID
    for name in (x for x in needed if x not in names or x in dropped):
        raise stream.records["INPUT"][0].refusal(f"there is no {name}.")
    return names, dropped, synonyms


def _cells(path: Path, names: list[str], mark: str) -> tuple[pd.DataFrame, int]:
    """The rows as text, and the number of comment lines."""
    check_size(path, _MEGABYTES)
    comment = re.compile(r"[ \t]*[A-Za-z#@]" if mark == "@" else re.escape(mark))
    lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    written = {number: line for number, line in enumerate(lines, 1) if line.strip(",; \t\x1a")}
    sources.check_size(len(written) * len(names), path.name)
    skipped = {k: x for k, x in written.items() if comment.match(x) or comment.match(x.lstrip('"'))}
    rows = _items(path, {k: x for k, x in written.items() if k not in skipped}, len(names))
    plain = (k for k, row in rows.items() if ",".join(row) == written[k].strip())
    lengths = {number: len(rows[number]) for number in plain if rows[number][-1].isdigit()}
    if (usual := min(lengths.values(), default=0)) >= len(names):
        for number in (k for k, length in lengths.items() if length > usual):
            raise ValueError(
                f"{path.name}, line {number}: this row has {lengths[number]} items, and others "
                f"have {usual}. If its numbers have decimal commas, write them with points."
            )
    for number, line in list(skipped.items())[:1]:
        header = re.split(r"[,;\s]+", line.upper().replace('"', "").strip("#@ "))
        pairs = [(a, b) for a, b in zip(header, names, strict=False) if a != b]
        for theirs, ours in [x for x in pairs if set(x) <= {*header} & {*names}][:1]:
            warnings.warn(
                f"{path.name}, line {number}: the header has {theirs} where $INPUT has {ours}. As "
                "in NONMEM, $INPUT decides. If the header is right, put $INPUT in its order.",
                stacklevel=2,
            )
    rows = {number: row[: len(names)] for number, row in rows.items()}
    if short := [number for number, row in rows.items() if len(row) < len(names)]:
        warnings.warn(
            f"{path.name}, line {short[0]}: {len(short)} row(s) have fewer items than the "
            f"{len(names)} of $INPUT. As in NONMEM, the others are null.",
            stacklevel=2,
        )
    padded = [row + ["."] * (len(names) - len(row)) for row in rows.values()]
    return pd.DataFrame(padded, list(rows), names, object), len(written) - len(rows)


def _items(path: Path, lines: dict[int, str], count: int) -> dict[int, list[str]]:
    """As NM-TRAN splits them; or as a spreadsheet saved them, with quotes or decimal commas."""
    delimiter = next((x for x in ";\t, " if all(x in line for line in lines.values())), ",")
    try:
        stripped = (line.strip(" ") for line in lines.values())
        cells = csv.reader(stripped, delimiter=delimiter, skipinitialspace=True, strict=True)
        rows = {number: [x.strip() for x in row] for number, row in zip(lines, cells, strict=True)}
    except (csv.Error, ValueError):
        raise ValueError(f"{path.name} cannot be split into items. Check its quotes.") from None
    quoted = any('"' in line for line in lines.values())
    if not quoted and delimiter != ";":
        if delimiter == ",":
            rows = {number: line.split() for number, line in lines.items()}
        commas = [x for row in rows.values() for x in row if "," in x]
        whole = all(len(row) >= count for row in rows.values())
        if not (whole and commas and all(map(_WITH_COMMA, commas))):
            return {number: _SEPARATOR.split(line.strip(" ")) for number, line in lines.items()}
    if any(re.fullmatch(r"[+-]?\d*\.\d+", x) for row in rows.values() for x in row):
        return rows  # then a comma is no decimal mark, and its item is no number
    return {
        k: [x.replace(",", ".") if _WITH_COMMA(x) else x for x in row] for k, row in rows.items()
    }


def _hours(cell: str, null: float) -> float:
    if clock := re.fullmatch(r"(-?)(\d{0,9}):(\d\d?)(?::(\d\d?))?", cell):
        hours = sum(int(x or 0) / 60**i for i, x in enumerate(clock.groups()[1:]))
        return -hours if clock[1] else hours
    return _number(cell, null)


def _day(cell: str, order: str, last20: float) -> float:
    """One number is the day, and two leave out the year. Anything else may separate them."""
    if re.fullmatch(r"-?\d{1,9}(\.0*)?", cell):
        return float(cell)
    parts = re.split(r"\D", cell)
    try:
        order = order if parts[2:] else order.replace("y", "")
        fields = dict(zip(order, map(int, parts), strict=True))
        year = fields.get("y", 2001)  # no leap year, so 29 February needs its year
        year += 0 if year > 99 else 1900 if year > last20 else 2000
        return date(year, fields["m"], fields["d"]).toordinal()
    except (ValueError, OverflowError):
        return np.nan


def _number(cell: str, null: float) -> float:
    if cell in (".", ""):
        return null
    if not re.fullmatch(r"[+-]|[+-]?(\d+\.?\d*|\.\d+)([eEdD][+-]?\d+|[+-]\d+)?", cell):
        return np.nan
    return convert_fortran_number(cell.replace("D", "E").replace("d", "E"))


@dataclass(frozen=True)
class _Cells:
    path: Path
    record: Record
    null: float

    def parsed(self, cells: pd.Series, parse: Callable[[str, float], float] = _number) -> pd.Series:
        return cells.map({x: parse(x, self.null) for x in cells.unique()}).astype(float)

    def numbers(
        self, cells: pd.Series, parse: Callable[[str, float], float] = _number
    ) -> pd.Series:
        values = self.parsed(cells, parse)
        for line, cell in cells[~np.isfinite(values)].items():
            problem = (
                f"is no number. Leave a header out with IGNORE=@, and a column of text with "
                f"{cells.name}=DROP"
            )
            if _WITH_COMMA(cell):
                problem = "has a decimal comma, and other numbers have points. Use one or the other"
            if cells.name in _DATES:
                problem = f"is no date in the order {'-'.join(_DATES[cells.name])}. Correct it"
            raise ValueError(
                f"{self.path.name}, line {line}: {cell[:40]!r} in {cells.name} {problem}."
            )
        return values

    def times(self, cells: pd.DataFrame, rows: dict[str, pd.Series], last20: float) -> pd.Series:
        """Clock times and dates become hours since each subject's first row."""
        hours, dates = rows["TIME"], [name for name in _DATES if name in cells]
        if dates:
            order = _DATES[dates[0]]
            hours = hours + 24 * self.numbers(cells[dates[0]], lambda x, _: _day(x, order, last20))
        elif not cells["TIME"].str.contains(":").any():
            return hours
        subject = (rows["ID"].diff() != 0).cumsum()
        return (hours - hours.groupby(subject).transform("first")).round(8)

    def first(
        self, cells: pd.DataFrame, limits: list[str], synonyms: dict[str, str]
    ) -> pd.DataFrame:
        """RECORDS gives a number of rows, or an item that they share with the first."""
        for limit in limits:
            name = synonyms.get(re.sub(r"^(IR|INDREC|INDIVIDUALRECORD)$", "ID", limit))
            if name is None and not re.fullmatch(r"\d{1,9}", limit):
                raise self.record.refusal(f"RECORDS={limit} is no number, and no item of $INPUT.")
            if name:
                cells = cells[(cells[name] != cells[name].shift()).cumsum() == 1]
            else:
                cells = cells[: int(limit)]
        return cells

    def filtered(self, cells: pd.DataFrame, options: Any, synonyms: dict[str, str]) -> pd.DataFrame:
        """A row is ignored, or accepted, by the first condition that it meets."""
        if options.ignore and options.accept:
            raise self.record.refusal("lists for both IGNORE and ACCEPT are not allowed.")
        left = cells
        for condition in options.ignore or options.accept:
            left = left[~self._meets(left, condition, synonyms)]
        return cells.drop(left.index) if options.accept else left

    def _meets(self, cells: pd.DataFrame, condition: Any, synonyms: dict[str, str]) -> pd.Series:
        tokens = {token.rule: token.value for token in condition.tokens}
        kind = next((rule for rule in tokens if rule in _OPERATORS), "OP_STR_EQ")
        value, text = tokens.get("EXPR") or tokens["QEXPR"][1:-1], str(condition).strip()
        if (name := synonyms.get(tokens["COLUMN"].upper())) is None:
            raise self.record.refusal(f"{text} names no column of $INPUT.")
        number, compare = _number(value, np.nan), _OPERATORS[kind]
        if re.search(r"\.(AND|OR)\.", value, re.I) or (np.isnan(number) and "STR" not in kind):
            raise self.record.refusal(f"{text} does not compare one column with one number.")
        if "STR" not in kind:
            return compare(self.numbers(cells[name]), number)
        alike = (self.parsed(cells[name]) == number) & ~cells[name].isin([value, ".", ""])
        if alike.any():
            problem = (
                f"{text} compares text, as in NONMEM, so {cells[name][alike].iloc[0]!r} on line "
                f"{alike.idxmax()} differs from it. Use .EQN. or .NEN. to compare numbers."
            )
            warnings.warn(str(self.record.refusal(problem)), stacklevel=2)
        return compare(cells[name], value)
