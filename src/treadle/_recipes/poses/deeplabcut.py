"""Reading DeepLabCut's tables of labels, `CollectedData*.csv`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from treadle._formats.coordinates import Coordinates
from treadle._formats.labels import tidy
from treadle._formats.tables import Row, column_key, read_text
from treadle._formats.yaml_files import load_yaml
from treadle._recipes.core.wording import brief_list
from treadle._recipes.tables.table import Table
from treadle._vision.poses.labels import Animal, Locate, PoseFrame, Poses, has_points, usable_points
from treadle.errors import DataError

_HEADER = {"scorer", "individuals", "bodyparts", "coords"}
_TITLE_ROWS = 12
"""How far down the first header is looked for."""
_NO_ANIMAL = "single"
"""The individual under which DeepLabCut keeps points that a frame has only once."""
_FRAME_FILE = re.compile(r"img([0-9]{1,18})")

_Columns = dict[tuple[str, str], tuple[int, int]]
"""For each individual and body part, the columns of x and y."""


class _Section(NamedTuple):
    """A header and the rows below it. A file that was joined from several has one for each."""

    columns: _Columns
    rows: Sequence[Row]


def read_deeplabcut(path: Path, locate: Locate, *, join: bool | None) -> Poses:
    """Read a table, with a frame for each row. `join` is that of `read_poses`."""
    rows = Table.read(path).rows
    sections = _sections(path, rows)
    columns = list(dict.fromkeys(key for section in sections for key in section.columns))
    individuals = list(dict.fromkeys(individual for individual, _ in columns if individual != _NO_ANIMAL))
    has_several = len(set(individuals) - {""}) > 1
    is_joined = not has_several if join is None else join

    if is_joined:
        joints = [f"{individual}_{part}" if has_several else part for individual, part in columns]
        columns_of = {"": columns}
        left_out = []
    else:
        joints = list(dict.fromkeys(part for individual, part in columns if individual != _NO_ANIMAL))
        columns_of = {individual: [(individual, joint) for joint in joints] for individual in individuals}
        left_out = [part for individual, part in columns if individual == _NO_ANIMAL]
    coordinates = Coordinates(path, rows)
    frames = [frame for section in sections for frame in _frames(coordinates, section, columns_of, locate)]
    return Poses("deeplabcut", joints, _limbs(_read_config(path), joints), frames, (), left_out, is_joined)


def _sections(path: Path, rows: Sequence[Row]) -> list[_Section]:
    """Cut a table at each header. Anything above the first is a title."""
    if not {"bodyparts", "coords"} <= {column_key(row.cells[0]) for row in rows[:_TITLE_ROWS]}:
        first = ", ".join(rows[0].cells)[:120] if rows else "nothing"
        raise DataError(f"{path} needs rows that begin with scorer, bodyparts and coords. It begins with: {first}")
    sections = []
    header: dict[str, Row] = {}
    for is_header, run in groupby(rows, key=lambda row: column_key(row.cells[0]) in _HEADER):
        if is_header:
            header_rows = {column_key(row.cells[0]): row for row in run}
            header = header_rows if {"bodyparts", "coords"} <= header_rows.keys() else header | header_rows
        elif {"bodyparts", "coords"} <= header.keys():
            section = _Section(_columns(path, header), list(run))
            Table(path, section.rows, header["coords"].cells).refuse_long_rows(has_gaps=True)
            if section.rows[-1] is rows[-1]:
                width = 1 + max(map(max, section.columns.values()))
                Table(path, [*header.values(), *section.rows]).refuse_cut_end(width)
            sections.append(section)
    return sections or [_Section(_columns(path, header), [])]


def _frames(
    coordinates: Coordinates, section: _Section, columns_of: Mapping[str, Sequence[tuple[str, str]]], locate: Locate
) -> Iterator[PoseFrame]:
    """Yield a frame for each row. `columns_of` has each animal's columns, and those that the section lacks are NaN."""
    name_width = min(map(min, section.columns.values()))
    for row in section.rows:
        name = "/".join(filter(None, row.cells[:name_width])).replace("\\", "/")
        if not name:
            raise DataError(f"{coordinates.path}, line {row.line}: the row names no image.")
        points = {
            (individual, part): [coordinates.at(row, column, part) for column in xy_columns]
            for (individual, part), xy_columns in section.columns.items()
        }
        animals = [
            Animal(usable_points(np.array([points.get(key, [np.nan, np.nan]) for key in keys])), individual or None)
            for individual, keys in columns_of.items()
        ]
        folder = PurePosixPath(name).parent.name.removesuffix("_cropped")  # DeepLabCut's crops of a video's frames
        video = None if folder in ("", "labeled-data") else folder
        digits = _FRAME_FILE.fullmatch(PurePosixPath(name).stem)
        number = int(digits[1]) if digits else None
        yield PoseFrame(name, locate(name), video, number, list(filter(has_points, animals)))


def _columns(path: Path, header: dict[str, Row]) -> _Columns:
    coords = header["coords"]
    individuals = header.get("individuals")
    axes_of: dict[tuple[str, str], dict[str, int]] = {}
    individual = ""
    part = ""
    for column, axis in enumerate(cell.casefold() for cell in coords.cells):
        if axis not in ("x", "y"):
            continue
        part = _or_previous(header["bodyparts"].cell(column), part)
        individual = _or_previous(individuals.cell(column) if individuals else "", individual)
        if not part:
            raise DataError(f"{path}, column {column + 1}: no body part for {axis}.")
        axes = axes_of.setdefault((individual, part), {})
        if axis in axes:
            raise DataError(f"{path}, column {column + 1}: {part} has a second {axis}.")
        axes[axis] = column
    incomplete = [repr(part) for (_, part), axes in axes_of.items() if len(axes) < 2]
    if incomplete or not axes_of:
        details = f" These have only one: {brief_list(incomplete)}." if incomplete else ""
        raise DataError(f"{path}, line {coords.line}: every body part needs a column x and a column y.{details}")
    return {key: (axes["x"], axes["y"]) for key, axes in axes_of.items()}


def _or_previous(cell: str, previous: str) -> str:
    """Return the previous column's name if the cell is empty, as merged cells are, or differs only in spaces."""
    return previous if tidy(cell) in ("", tidy(previous)) else cell


def _read_config(path: Path) -> dict[str, Any]:
    """Return the project's `config.yaml`, or nothing if there is none that can be read."""
    for file in (folder / "config.yaml" for folder in list(path.absolute().parents)[:3]):
        with suppress(Exception):  # YAML fails in many ways
            return dict(load_yaml(read_text(file)))
    return {}


def _limbs(config: dict[str, Any], joints: Sequence[str]) -> list[tuple[int, int]]:
    """Return the project's skeleton. It is only drawn, so any fault in it is passed over."""
    with suppress(KeyError, TypeError, ValueError):
        pairs = config["skeleton"]
        return [(joints.index(one), joints.index(other)) for one, other in pairs if {one, other} <= set(joints)]
    return []
