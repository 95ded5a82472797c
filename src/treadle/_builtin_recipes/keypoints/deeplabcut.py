"""Reading DeepLabCut's tables of labels, `CollectedData*.csv`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from treadle.errors import DataError
from treadle.recipes.outputs import brief_list
from treadle.recipes.tables import Coordinates, Row, Table, column_key, load_yaml, read_text, tidy

from .figure import Figure, KeypointLabels, Locate, points_of, select_points

_HEADER = {"scorer", "individuals", "bodyparts", "coords"}
_TITLE_ROWS = 12
"""How far down the first header is looked for."""
_NO_ANIMAL = "single"
"""The individual under which DeepLabCut keeps points that a frame has only once."""

_Columns = dict[tuple[str, str], tuple[int, int]]
"""For each individual and body part, the columns of x and y."""


class _Section(NamedTuple):
    """A header and the rows below it. A file that was joined from several has one for each."""

    columns: _Columns
    rows: Sequence[Row]


def refuse_tables_without_csv(data: Path) -> None:
    """Raise if an HDF5 table has no CSV beside it. Those tables hold pickles, so only the CSV is read."""
    for above in ("", "labeled-data/", "*/labeled-data/"):
        for table in sorted(data.glob(f"{above}*/CollectedData*.h5")):
            if not any(table.parent.glob("CollectedData*.csv")) and table.parent.parent.name == "labeled-data":
                raise DataError(
                    f"{table} has no CSV beside it, and its labels would be lost. Write one with "
                    "pandas.read_hdf(path).to_csv(path.with_suffix('.csv')), or pass skip_bad=true."
                )


def read_deeplabcut(path: Path, locate: Locate, identity: bool | None = None) -> list[KeypointLabels]:
    """Read a table. With `identity`, each individual has its own joints in one figure. Without, each is a figure."""
    rows = Table.read(path).rows
    sections = _sections(path, rows)
    columns = list(dict.fromkeys(key for section in sections for key in section.columns))
    coordinates = Coordinates(path, rows)
    frames = [frame for section in sections for frame in _frames(coordinates, section, columns, locate)]
    config = _read_config(path)
    animals = list(dict.fromkeys(individual for individual, _ in columns if individual not in ("", _NO_ANIMAL)))
    if len(animals) > 1 and not (_has_identities(path, config, animals) if identity is None else identity):
        return [_figure_per_animal(frames, columns, animals, config)]
    joints = [f"{individual}_{part}" if len(animals) > 1 else part for individual, part in columns]
    return [KeypointLabels(joints, _limbs(config, joints), frames, "deeplabcut")]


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
    coordinates: Coordinates, section: _Section, all_columns: Sequence[tuple[str, str]], locate: Locate
) -> Iterator[Figure]:
    """Yield a figure for each row, with a point for each of `all_columns`. Those that the section lacks are NaN."""
    name_width = min(map(min, section.columns.values()))
    for row in section.rows:
        name = "/".join(filter(None, row.cells[:name_width])).replace("\\", "/")
        if not name:
            raise DataError(f"{coordinates.path}, line {row.line}: the row names no image.")
        points = {
            (individual, part): [coordinates.at(row, column, part) for column in xy_columns]
            for (individual, part), xy_columns in section.columns.items()
        }
        numbers = [points.get(key, [np.nan, np.nan]) for key in all_columns]
        video = PurePosixPath(name).parent.name.removesuffix("_cropped")  # DeepLabCut's crops of a video's frames
        group = None if video in ("", "labeled-data") else video
        yield Figure(name, locate(name), points_of(numbers, len(all_columns)), group=group)


def _figure_per_animal(
    frames: Sequence[Figure], columns: Sequence[tuple[str, str]], animals: Sequence[str], config: dict[str, Any]
) -> KeypointLabels:
    """Divide each frame's points among its animals."""
    joints = list(dict.fromkeys(part for individual, part in columns if individual in animals))
    index_of = {key: index for index, key in enumerate(columns)}
    indices = {animal: [index_of.get((animal, joint), -1) for joint in joints] for animal in animals}
    figures = [
        replace(frame, points=select_points(frame.points, indices[animal]), individual=animal)
        for frame in frames
        for animal in animals
    ]
    left_out = [part for individual, part in columns if individual not in animals]
    return KeypointLabels(joints, _limbs(config, joints), figures, "deeplabcut", left_out=left_out)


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


def _has_identities(path: Path, config: dict[str, Any], animals: Sequence[str]) -> bool:
    """Return whether the animals can be told apart. DeepLabCut assumes not, if a project does not say."""
    identity = str(config.get("identity")).casefold()
    if identity in ("true", "yes", "on", "1"):
        return True
    if identity in ("false", "no", "off", "0") or (identity == "none" and config.get("multianimalproject")):
        return False
    raise DataError(
        f"{path} has the individuals {brief_list(animals)}, and no config.yaml says whether they can be told apart. "
        "Pass identity=true if each is the same animal in every frame, or identity=false if they are in no order."
    )


def _limbs(config: dict[str, Any], joints: Sequence[str]) -> list[tuple[int, int]]:
    """Return the project's skeleton. It is only drawn, so any fault in it is passed over."""
    with suppress(KeyError, TypeError, ValueError):
        pairs = config["skeleton"]
        return [(joints.index(one), joints.index(other)) for one, other in pairs if {one, other} <= set(joints)]
    return []
