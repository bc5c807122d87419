"""A text file, a workbook or a DataFrame, as a `Table`."""

import csv
import datetime
import re
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from . import cells, workbook
from .table import Table, listing

MAX_BYTES = 100_000_000
MAX_CELLS = 50_000_000
HEADER_ROWS = 60
_FLAG_COLUMNS = ("mdv", "cens", "blq", "bql", "ss", "evid")
_MOST_SHARED = 200_000

# A spreadsheet's errors, such as #DIV/0!, begin with the comment sign too.
_IS_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]$|N/A$|#+$)").match

Row = tuple[int, Sequence[Any]]
"""A row's number in the file, and its cells."""


def from_frame(frame: pd.DataFrame) -> Table:
    check_size(frame.size, "The DataFrame")
    rows = frame.index.to_flat_index().to_numpy()
    if levels := [name for name in frame.index.names if name is not None and name not in frame]:
        frame, rows = frame.reset_index(levels), np.arange(len(frame))
    names = [cells.text(name) for name in frame.columns]
    series = [column for _, column in frame.items()]
    categorical = [name for name, x in zip(names, series, strict=True) if x.dtype == "category"]
    return Table(names, [_cells_of(x) for x in series], rows, categorical=frozenset(categorical))


def from_text(path: Path, wanted: Collection[str], encoding: str, delimiter: str | None) -> Table:
    _check_bytes(path.stat().st_size, path)
    try:
        content = path.read_text(encoding=encoding)
    except UnicodeError as error:
        raise ValueError(
            f"{path.name} is not {encoding} text ({error}). Save it as UTF-8 or as .xlsx, or pass "
            "its encoding, such as encoding='cp1252' or encoding='utf-16'."
        ) from None
    if "\0" in content:
        line = content.count("\n", 0, content.index("\0")) + 1
        raise ValueError(
            f"Row {line} of {path.name} holds a NUL character, so this is not plain text. Remove "
            "it, or pass the file's encoding, such as encoding='utf-16-le'."
        )
    # A NONMEM file may hide its header behind a comment sign.
    content = re.sub(r"\A[#@] *", "", content)
    delimiter = delimiter or _guess_delimiter(content, wanted)
    table = _tabulate(_split(content, delimiter), wanted, path.name)
    return replace(table, semicolons=delimiter == ";")


def from_workbook(path: Path, wanted: Collection[str], sheet: str | None) -> Table:
    _check_bytes(path.stat().st_size, path)
    sheets = _load_sheets(path, sheet)
    hits = {
        name: max((_hits(row, wanted) for _, row in rows[:HEADER_ROWS]), default=-1)
        for name, rows in sheets.items()
    }
    best = [name for name in sheets if hits[name] == max(hits.values())]
    if len(best) != 1:
        raise ValueError(f"{path.name} has the sheets {listing(best)}. Choose one with sheet=.")
    width = max((len(row) for _, row in sheets[best[0]]), default=0)
    check_size(width * len(sheets[best[0]]), path.name)
    rows = [(number, [*row, *[""] * (width - len(row))]) for number, row in sheets[best[0]]]
    table = _tabulate(rows, wanted, path.name)
    if unread := [name for name in sheets if name != best[0] and sheets[name]]:
        table.notices.append(
            f"Only sheet {best[0]!r} of {path.name} was read, and not {listing(unread)}. Name the "
            "one to read with sheet=."
        )
    _report_formulas(table, wanted)
    return table


def with_flags(table: Table) -> Table:
    """Write TRUE and FALSE, or yes and no, as 1 and 0 in the columns that hold flags."""
    columns = list(table.columns)
    for column, name in enumerate(table.names):
        if cells.fold(name) in _FLAG_COLUMNS and columns[column].dtype == object:
            codes, unique = table.distinct(column)
            unique[:] = [cells.FLAGS.get(cells.fold(cell), cell) for cell in unique]
            columns[column] = unique[codes]
    return replace(table, columns=columns)


def check_size(count: int, what: str) -> None:
    if count > MAX_CELLS:
        raise ValueError(
            f"{what} has {count:,} cells, and read_table takes at most {MAX_CELLS:,}. Read a part "
            "of it, or build Trajectories from arrays."
        )


def _check_bytes(count: int, path: Path) -> None:
    if count > MAX_BYTES:
        raise ValueError(
            f"{path.name} holds {count / 1e6:,.0f} MB, and read_table takes at most "
            f"{MAX_BYTES / 1e6:.0f} MB. Pass the part that you need as a DataFrame, or build "
            "Trajectories from arrays."
        )


def _cells_of(series: pd.Series) -> np.ndarray:
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "iufb":
        return series.to_numpy()
    column = np.empty(len(series), dtype=object)
    column[:] = [_plain(cell) for cell in series.astype(object).where(series.notna(), None)]
    return column


def _plain(cell: Any) -> str | float:
    """A number or text. Dates and durations take the form that they have in a text file."""
    if isinstance(cell, str | int | float | np.integer | np.floating):
        return cell  # type: ignore[return-value]
    if isinstance(cell, datetime.timedelta):
        minutes, seconds = divmod(abs(cell.total_seconds()), 60)
        sign = "-" if cell.total_seconds() < 0 else ""
        return f"{sign}{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    return "" if cell is None else str(cell)


def _load_sheets(path: Path, sheet: str | None) -> dict[str, list[Row]]:
    try:
        if (unpacked := workbook.unpacked_size(path)) <= MAX_BYTES:
            titles, sheets = workbook.read_sheets(path, sheet)
    except Exception as error:  # a damaged workbook can raise nearly anything
        raise ValueError(
            f"{path.name} is not a readable workbook ({error}). Save it again as .xlsx or CSV."
        ) from error
    _check_bytes(unpacked, path)
    if not sheets:
        raise ValueError(f"sheet names {sheet!r}, but the sheets are {listing(titles)}.")
    return {title: list(_non_empty(rows)) for title, rows in sheets.items()}


def _non_empty(rows: Iterable[Sequence[Any]]) -> Iterator[Row]:
    numbered = enumerate(([_plain(cell) for cell in row] for row in rows), start=1)
    return (row for row in numbered if any(str(cell).strip() for cell in row[1]))


def _report_formulas(table: Table, wanted: Collection[str]) -> None:
    """Refuse them in a column that is known to be read. Elsewhere they may never matter."""
    fix = "open the workbook in a spreadsheet program and save it, which stores the results."
    for column, name in enumerate(table.names):
        if name.startswith(workbook.UNCOMPUTED):
            raise ValueError(f"Column {column + 1} is named by a {name}. To read it, {fix}")
        uncomputed = np.array(
            [str(x).startswith(workbook.UNCOMPUTED) for x in table.columns[column]]
        )
        report = table.refuse if cells.fold(name) in wanted else table.notice
        report(column, uncomputed, fix)


def _split(content: str, delimiter: str) -> Iterator[Row]:
    lines: Iterable[str] = (line[0] for line in re.finditer(r".*\n|.+", content))
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    # Without strict, a quote left open would swallow the rows below it.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    start = 1
    # Most cells repeat an earlier one, and a string of its own takes ten times a cell's text.
    shared: dict[str, str] = {}
    try:
        for row in reader:
            if "".join(row).strip():
                yield start, tuple(map(shared.setdefault, row, row))
            if len(shared) > _MOST_SHARED:
                shared.clear()
            start = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"Row {start} cannot be split into cells ({error}). Check its quotation marks."
        ) from None


def _guess_delimiter(content: str, wanted: Collection[str]) -> str:
    """The delimiter that gives the most known column names, then the most rows that fit."""

    def score(delimiter: str) -> tuple[int, int]:
        sample: list[Row] = []
        with suppress(ValueError):
            sample.extend(islice(_split(content, delimiter), 2 * HEADER_ROWS))
        at = _find_header(sample, wanted)
        if at is None:
            return 0, 0
        header = sample[at][1]
        fitting = sum(len(row) == len(header) for _, row in sample[at:])
        # A title can hold known names too, but the rows below it do not fit it.
        return (_hits(header, wanted) if 2 * fitting > len(sample) - at else 0), fitting

    return max("\t;,| ", key=score)


def _hits(row: Sequence[Any], wanted: Collection[str]) -> int:
    return len({cells.fold(cell).lstrip("#@") for cell in row} & set(wanted))


def _find_header(rows: Sequence[Row], wanted: Collection[str]) -> int | None:
    """Of the rows above the first that is all numbers, the one most like a header."""
    scores = {}
    for at, (_, row) in enumerate(rows[:HEADER_ROWS]):
        filled = [cell for cell in row if cells.fold(cell) not in cells.MISSING]
        if len(filled) < 2:
            continue
        if all(cells.is_number(cell) for cell in filled):
            break
        scores[at] = _hits(row, wanted), len(filled)
    # A line such as "Date, 1 May" holds a known name, but is too short for the table below it.
    widest = max((filled for _, filled in scores.values()), default=0)
    full = [at for at, (_, filled) in scores.items() if 2 * filled > widest]
    return max(full, key=scores.__getitem__, default=None)


def _tabulate(source: Iterable[Row], wanted: Collection[str], name: str) -> Table:
    source = iter(source)
    rows = list(islice(source, HEADER_ROWS))
    at = _find_header(rows, wanted)
    if at is None:
        content = f"begins with {listing(rows[0][1])}" if rows else "is empty"
        raise ValueError(
            f"{name} {content}, and has no header. A row of two or more column names, such as ID, "
            "TIME and DV, must stand above the data."
        )
    names = [re.sub(r"^[#@] *", "", cells.text(cell)) for cell in rows[at][1]]
    while not names[-1] and len(names) > 1:
        names.pop()
    grid, lines, notices = _to_grid(chain(rows[at + 1 :], source), names)
    # Only the first column may go without a name, as the row index of R and pandas does.
    for column in range(1, len(names)):
        if not names[column] and any(cells.text(cell) for cell in grid[:, column]):
            names[column] = f"unnamed {column + 1}"
    return Table(names, list(grid.T), lines, notices=notices)


def _to_grid(body: Iterable[Row], names: list[str]) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The cells and each row's number, without the rows that NONMEM would take for comments."""
    width, flag = len(names), "C" if names[0].upper() == "C" else None
    flat, lines, marked, misfits = list[Any](), array("q"), [], {}
    for line, row in body:
        if _IS_COMMENT(str(row[0])) or row[0] == flag:
            marked.append(line)
        if len(row) < width or (len(row) > width and any(map(cells.text, row[width:]))):
            misfits[line], row = row, [""] * width
        flat += row[:width]
        lines.append(line)
    # Where most rows begin so, it is a label such as #12, not a comment.
    comments = marked if 2 * len(marked) <= len(lines) else []
    if faulty := misfits.keys() - set(comments):
        raise _misfit(min(faulty), misfits[min(faulty)], width)
    grid, numbers = np.fromiter(flat, object, len(flat)).reshape(-1, width), np.array(lines)
    if not comments:
        return grid, numbers, []
    kept = ~np.isin(numbers, comments)
    notice = f"Left out as comments, since they begin with # or C: rows {listing(comments)}."
    return grid[kept], numbers[kept], [notice]


def _misfit(line: int, row: Sequence[Any], width: int) -> ValueError:
    return ValueError(
        f"Row {line} has {len(row)} cells ({listing(row)}), but the header names {width} "
        "columns. Name every column, write '.' for a missing value, put text that holds the "
        "delimiter in quotes, and delete notes."
    )
