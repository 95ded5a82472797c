"""Reading an Excel workbook's sheet as the text that its cells would have in a CSV."""

from __future__ import annotations

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from treadle._formats.unpacking import check_unpacked
from treadle.errors import DataError

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell

SUFFIXES = (".xlsx", ".xlsm")
UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods")

_MAX_ROWS = 1_048_576
"""As in Excel."""
_MAX_CELLS = 50_000_000
"""With the empty ones among them, which take no room in the file."""

_Sheet = list["ReadOnlyCell"]
"""The cells that a sheet stores, row by row."""


def sheet_titles(path: Path) -> list[str]:
    """Return the titles of the visible sheets that hold anything."""
    with _visible_sheets(path, data_only=False) as sheets:
        return [title for title, cells in sheets.items() if any(map(_text_of, cells))]


def read_sheet(path: Path, title: str | None = None) -> dict[int, list[str]]:
    """Return by their numbers the rows that hold anything, all of one width.

    Without a `title`, raise unless only one visible sheet has any.
    """
    if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
        raise DataError(f"{path} is in the format {path.suffix}, which is not read. Save it as .xlsx or as CSV.")
    with _visible_sheets(path, data_only=False) as visible:
        sheets = {name: list(cells) for name, cells in visible.items() if title in (None, name)}
    sheets = {name: cells for name, cells in sheets.items() if any(map(_text_of, cells))}
    if len(sheets) > 1:
        raise DataError(
            f"{path} has {len(sheets)} sheets with data: {', '.join(sheets)[:200]}. Save the one to use as a file of "
            "its own, or hide the others."
        )
    if not sheets:
        return {}
    [(title, cells)] = sheets.items()
    if formulas := {cell.coordinate for cell in cells if cell.data_type == "f"}:
        with _visible_sheets(path, data_only=True) as visible:
            cells = list(visible[title])
        _refuse_missing_results(path, [cell for cell in cells if cell.coordinate in formulas])

    texts = {(cell.row, cell.column): text for cell in cells if (text := _text_of(cell))}
    width = max((column for _, column in texts), default=0)
    lines = sorted({line for line, _ in texts})
    _check_size(path, len(lines), len(lines) * width)
    return {line: [texts.get((line, column), "") for column in range(1, width + 1)] for line in lines}


@contextmanager
def _visible_sheets(path: Path, *, data_only: bool) -> Iterator[dict[str, Iterator[ReadOnlyCell]]]:
    """Open each sheet's cells, by its title. With `data_only`, a formula's cell holds its stored result."""
    import openpyxl  # slow to import, and most commands read no workbook
    from openpyxl.cell.read_only import ReadOnlyCell

    try:
        with zipfile.ZipFile(path) as archive:
            check_unpacked(path, sum(member.file_size for member in archive.infolist()))
        with (
            warnings.catch_warnings(action="ignore"),  # of styles and extensions that openpyxl does not keep
            closing(openpyxl.load_workbook(path, read_only=True, data_only=data_only)) as workbook,
        ):
            sheets: dict[str, Iterator[ReadOnlyCell]] = {}
            for sheet in workbook.worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # some programs state too small a range, which would cut the table
                    cells = _cells_of(path, sheet.rows)
                    sheets[sheet.title] = (cell for cell in cells if isinstance(cell, ReadOnlyCell))
            yield sheets
    except DataError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl fail in many ways
        raise DataError(
            f"{path} cannot be read as an Excel workbook: {str(error).rstrip('.')[:200]}. It may be damaged or have a "
            "password. Save it again as .xlsx, or as CSV."
        ) from None


def _cells_of(path: Path, rows: Iterable[Sequence[object]]) -> Iterator[object]:
    """openpyxl makes up each empty row and cell that lies before a stored one."""
    num_cells = 0
    for num_rows, row in enumerate(rows, 1):
        num_cells += len(row)
        _check_size(path, num_rows, num_cells)
        yield from row


def _check_size(path: Path, num_rows: int, num_cells: int) -> None:
    if num_rows > _MAX_ROWS or num_cells > _MAX_CELLS:
        raise DataError(
            f"{path} has a sheet of over {_MAX_ROWS:,} rows or {_MAX_CELLS:,} cells, counting the empty ones. Delete "
            "what lies far from the table, or save it as CSV."
        )


def _refuse_missing_results(path: Path, formula_cells: _Sheet) -> None:
    """A script that writes a formula stores no result. One whose result is an empty text has the type of a text."""
    for cell in formula_cells:
        if cell.value is None and cell.data_type == "n":
            raise DataError(
                f"{path}, cell {cell.coordinate}: the formula has no stored result. Open the file in a spreadsheet "
                "program, and save it."
            )


def _text_of(cell: ReadOnlyCell) -> str:
    """Return a cell's text. Numbers keep the 15 digits that Excel has, and dates are written as in ISO 8601."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, int) and re.fullmatch("0+", cell.number_format):  # an id such as 007
        return str(value).zfill(len(cell.number_format))
    if isinstance(value, datetime.datetime) and "h" not in cell.number_format.lower():
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, datetime.timedelta):
        return f"{value // datetime.timedelta(hours=1)}:{str(value).partition(':')[2]}"
    return str(value).strip()
