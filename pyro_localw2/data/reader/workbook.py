"""The rows of a workbook's sheets."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

UNCOMPUTED = "formula with no stored value: "
"""Begins the text that stands in for such a cell."""


def unpacked_size(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def read_sheets(path: Path, sheet: str | None) -> tuple[list[str], dict[str, list[list[Any]]]]:
    """All titles, and the rows of cells of the named sheet, or else of every one."""
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        books = (name for name in archive.namelist() if name.endswith("workbook.xml"))
        # A program that computes no formula asks for that on opening, and may store 0 meanwhile.
        uncomputed = any(b'fullCalcOnLoad="1"' in archive.read(name) for name in books)
    with (
        warnings.catch_warnings(action="ignore"),  # about styles, which are not read
        closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as values,
        closing(openpyxl.load_workbook(path, read_only=True)) as formulas,
    ):
        blanks = (None, 0) if uncomputed else (None,)
        titles = [x.title for x in values if sheet in (None, x.title)]
        return values.sheetnames, {x: _rows(values[x], formulas[x], blanks) for x in titles}


def _rows(values: Any, formulas: Any, blanks: tuple[Any, ...]) -> list[list[Any]]:
    from openpyxl.cell.read_only import EMPTY_CELL

    rows, doubtful = [], set()
    for row in _cells(values):
        rows.append([cell.value for cell in row])
        # A formula whose result is empty text has the type of text.
        doubtful |= {
            (cell.row, cell.column)
            for cell in row
            if cell.value in blanks and cell.data_type == "n" and cell is not EMPTY_CELL
        }
    for row in _cells(formulas) if doubtful else ():
        for cell in row:
            if cell.data_type == "f" and (cell.row, cell.column) in doubtful:
                formula = getattr(cell.value, "text", cell.value)
                rows[cell.row - 1][cell.column - 1] = f"{UNCOMPUTED}{formula}"
    return rows


def _cells(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some writers state a wrong size, which would cut the table short
    return sheet.iter_rows()
