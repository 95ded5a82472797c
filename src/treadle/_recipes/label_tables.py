"""What the tables that list images have in common."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from treadle._recipes.splits import SPLITS
from treadle._tables import Row, find_columns
from treadle._vision.files import composed, locate
from treadle.errors import DataError

SUFFIXES = (".csv", ".tsv")
SPLIT_HEADINGS = ("split", "set", "subset", "partition")
TITLE_ROWS = 20
"""How far down a header is looked for."""

_NOTHING = {"NA", "N/A", "n/a", "NaN", "nan", "NULL", "#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?"}


class Body(NamedTuple):
    rows: Sequence[Row]
    columns: dict[str, int]


def body_of(rows: Sequence[Row], headings: Mapping[str, Sequence[str]], *needed: str) -> Body | None:
    """What lies below the first row that has the `needed` columns."""
    for place, row in enumerate(rows[:TITLE_ROWS]):
        if set(needed) <= (columns := find_columns(row.cells, headings)).keys():
            return Body(below(rows, place), columns)
    return None


def below(rows: Sequence[Row], header: int) -> list[Row]:
    """Files that were joined repeat their header."""
    return [row for row in rows[header + 1 :] if row.cells != rows[header].cells]


def lacks_columns(table: Path, rows: Sequence[Row], *needed: str) -> DataError:
    first = ", ".join(rows[0].cells)[:200] if rows else "nothing"
    return DataError(f"{table} needs columns called {' and '.join(needed)}, and begins with: {first}")


def name_in(row: Row, column: int | None) -> str:
    """A label or the like. It is empty also where R, pandas or a spreadsheet has written that there is none."""
    return "" if row.cell(column) in _NOTHING else composed(row.cell(column))


def split_of(table: Path, row: Row, columns: Mapping[str, int]) -> str | None:
    cell = row.cell(columns.get("split"))
    if "split" in columns and cell.casefold() not in SPLITS:
        raise DataError(f"{table}, line {row.line}: the split is {cell[:40]!r}, not train, val or test.")
    return SPLITS.get(cell.casefold())


def find_image(table: Path, name: str) -> Path | None:
    return locate(name, [table.parent, table.parent / "images", table.with_suffix("")])


def image_of(table: Path, row: Row, name: str) -> Path:
    if path := find_image(table, name):
        return path
    raise DataError(
        f"{table}, line {row.line}: there is no file {name[:200]!r}. Paths are taken from {table.parent.resolve()}."
    )
