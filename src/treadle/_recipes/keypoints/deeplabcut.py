"""DeepLabCut's `CollectedData*.csv`."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from treadle._recipes.coordinates import Coordinates
from treadle._recipes.keypoints.figure import Figure, Labels, Locate, points_of
from treadle._tables import Row, column_key, read_rows, read_text
from treadle._yaml import load_yaml
from treadle.errors import DataError

_HEADER = {"scorer", "individuals", "bodyparts", "coords"}


def read_deeplabcut(path: Path, locate: Locate) -> list[Labels]:
    rows = read_rows(path)
    header = {column_key(row.cells[0]): row for row in rows[:12] if column_key(row.cells[0]) in _HEADER}
    if not {"bodyparts", "coords"} <= header.keys():
        first = ", ".join(rows[0].cells)[:120] if rows else "nothing"
        raise DataError(f"{path} needs rows that begin with scorer, bodyparts and coords. It begins with: {first}")
    columns, cells = _columns(path, header), Coordinates(path, rows)
    start, figures = min(min(pair) for pair in columns.values()), []
    for row in (row for row in rows if row.line > header["coords"].line and column_key(row.cells[0]) not in header):
        name = "/".join(filter(None, row.cells[:start])).replace("\\", "/")
        if not name or (len(row.cells) <= max(map(max, columns.values())) and row is rows[-1] and _is_cut(row, rows)):
            raise DataError(f"{path}, line {row.line}: the row {'is cut short' if name else 'names no image'}.")
        numbers = [cells.at(row, column, joint) for joint, pair in columns.items() for column in pair]
        video = PurePosixPath(name).parent.name
        group = None if video in ("", "labeled-data") else video
        figures.append(Figure(name, locate(name), points_of(numbers, len(columns)), group=group))
    return [Labels(list(columns), _limbs(path, list(columns)), figures, "deeplabcut")]


def _is_cut(row: Row, rows: Sequence[Row]) -> bool:
    """Some programs leave out the empty cells at the end of a row. If no other row is short, this file was cut."""
    return len({len(other.cells) for other in rows if other is not row and len(other.cells) > 1}) == 1


def _columns(path: Path, header: dict[str, Row]) -> dict[str, tuple[int, int]]:
    """The columns of each joint's x and y. With several individuals, each has joints of its own."""
    coords, individuals = header["coords"], header.get("individuals")
    is_several = individuals is not None and len(set(individuals.cells[1:]) - {"", "single"}) > 1
    found: dict[str, dict[str, int]] = {}
    name = ""
    for column, axis in enumerate(cell.casefold() for cell in coords.cells):
        if axis in ("x", "y"):
            if part := header["bodyparts"].cell(column):  # a spreadsheet may have merged the two cells
                name = f"{individuals.cell(column)}_{part}" if individuals and is_several else part
            if not name or found.setdefault(name, {}).setdefault(axis, column) != column:
                raise DataError(
                    f"{path}, column {column + 1}: {f'{name} has a second' if name else 'no body part for'} {axis}."
                )
    if not found or any(len(axes) < 2 for axes in found.values()):
        raise DataError(f"{path}, line {coords.line}: every body part needs a column x and a column y.")
    return {name: (axes["x"], axes["y"]) for name, axes in found.items()}


def _limbs(path: Path, joints: Sequence[str]) -> list[tuple[int, int]]:
    """From the project's `config.yaml`. They are only drawn, so any fault there is passed over."""
    for config in (folder / "config.yaml" for folder in list(path.absolute().parents)[:3]):
        with suppress(Exception):
            skeleton = load_yaml(read_text(config))["skeleton"]
            return [(joints.index(one), joints.index(other)) for one, other in skeleton if {one, other} <= set(joints)]
    return []
