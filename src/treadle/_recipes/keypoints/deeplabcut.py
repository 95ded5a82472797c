"""DeepLabCut's `CollectedData*.csv`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from treadle._formats.coordinates import Coordinates
from treadle._formats.labels import tidy
from treadle._formats.tables import Row, column_key, read_rows, read_text
from treadle._formats.yaml_files import load_yaml
from treadle._recipes.core.wording import few
from treadle._recipes.keypoints.figure import Figure, Labels, Locate, points_of
from treadle.errors import DataError

_HEADER = {"scorer", "individuals", "bodyparts", "coords"}
_NO_ANIMAL = "single"
"""The individual under which DeepLabCut keeps points that a frame has only once."""

_Columns = dict[tuple[str, str], tuple[int, int]]
"""For each individual and body part, the columns of x and y."""


def refuse_tables_without_csv(data: Path) -> None:
    """DeepLabCut's HDF5 tables hold pickles, so only the CSV beside each is read."""
    for above in ("", "labeled-data/", "*/labeled-data/"):
        for table in sorted(data.glob(f"{above}*/CollectedData*.h5")):
            if not any(table.parent.glob("CollectedData*.csv")) and table.parent.parent.name == "labeled-data":
                raise DataError(
                    f"{table} has no CSV beside it, and its labels would be lost. Write one with "
                    "pandas.read_hdf(path).to_csv(path.with_suffix('.csv')), or pass skip_bad=true."
                )


def read_deeplabcut(path: Path, locate: Locate, identity: bool | None = None) -> list[Labels]:
    """With `identity`, each individual has joints of its own in one figure. Without it, each is a figure."""
    rows = read_rows(path)
    header = {column_key(row.cells[0]): row for row in rows[:12] if column_key(row.cells[0]) in _HEADER}
    if not {"bodyparts", "coords"} <= header.keys():
        first = ", ".join(rows[0].cells)[:120] if rows else "nothing"
        raise DataError(f"{path} needs rows that begin with scorer, bodyparts and coords. It begins with: {first}")
    columns = _columns(path, header)
    frames = list(_frames(path, rows, header, columns, locate))
    config = _config(path)
    animals = list(dict.fromkeys(individual for individual, _ in columns if individual not in ("", _NO_ANIMAL)))
    if len(animals) > 1 and not (_has_identities(path, config, animals) if identity is None else identity):
        return [_figure_per_animal(frames, list(columns), animals, config)]
    joints = [f"{individual}_{part}" if len(animals) > 1 else part for individual, part in columns]
    return [Labels(joints, _limbs(config, joints), frames, "deeplabcut")]


def _frames(
    path: Path, rows: Sequence[Row], header: dict[str, Row], columns: _Columns, locate: Locate
) -> Iterator[Figure]:
    """Each with the points of all its columns."""
    cells = Coordinates(path, rows)
    start = min(min(pair) for pair in columns.values())
    last = max(max(pair) for pair in columns.values())
    for row in (row for row in rows if row.line > header["coords"].line and column_key(row.cells[0]) not in header):
        name = "/".join(filter(None, row.cells[:start])).replace("\\", "/")
        if not name or (len(row.cells) <= last and row is rows[-1] and _is_cut(row, rows)):
            raise DataError(f"{path}, line {row.line}: the row {'is cut short' if name else 'names no image'}.")
        numbers = [cells.at(row, column, part) for (_, part), pair in columns.items() for column in pair]
        video = PurePosixPath(name).parent.name.removesuffix("_cropped")  # DeepLabCut's crops of a video's frames
        group = None if video in ("", "labeled-data") else video
        yield Figure(name, locate(name), points_of(numbers, len(columns)), group=group)


def _figure_per_animal(
    frames: Sequence[Figure], columns: Sequence[tuple[str, str]], animals: Sequence[str], config: dict[str, Any]
) -> Labels:
    joints = list(dict.fromkeys(part for individual, part in columns if individual in animals))
    places = {key: place for place, key in enumerate(columns)}
    rows = {animal: [places.get((animal, joint), -1) for joint in joints] for animal in animals}
    figures = [
        replace(frame, points=np.vstack([frame.points, [np.nan] * 2])[rows[animal]], individual=animal)
        for frame in frames
        for animal in animals
    ]
    left_out = [part for individual, part in columns if individual not in animals]
    return Labels(joints, _limbs(config, joints), figures, "deeplabcut", left_out=left_out)


def _is_cut(row: Row, rows: Sequence[Row]) -> bool:
    """Some programs leave out the empty cells at the end of a row. If no other row is short, this file was cut."""
    return len({len(other.cells) for other in rows if other is not row and len(other.cells) > 1}) == 1


def _columns(path: Path, header: dict[str, Row]) -> _Columns:
    coords, individuals = header["coords"], header.get("individuals")
    found: dict[tuple[str, str], dict[str, int]] = {}
    individual = part = ""
    for column, axis in enumerate(cell.casefold() for cell in coords.cells):
        if axis in ("x", "y"):  # a spreadsheet may have merged the cells above
            part = _as_before(header["bodyparts"].cell(column), part)
            individual = _as_before(individuals.cell(column) if individuals else "", individual)
            if not part or found.setdefault((individual, part), {}).setdefault(axis, column) != column:
                raise DataError(
                    f"{path}, column {column + 1}: {f'{part} has a second' if part else 'no body part for'} {axis}."
                )
    halves = [repr(part) for (_, part), axes in found.items() if len(axes) < 2]
    if halves or not found:
        lacking = f" These have only one: {few(halves)}." if halves else ""
        raise DataError(f"{path}, line {coords.line}: every body part needs a column x and a column y.{lacking}")
    return {key: (axes["x"], axes["y"]) for key, axes in found.items()}


def _as_before(cell: str, previous: str) -> str:
    """The previous column's name, if the cell is empty or differs from it only in its spaces."""
    return previous if tidy(cell) in ("", tidy(previous)) else cell


def _config(path: Path) -> dict[str, Any]:
    """The project's `config.yaml`. Nothing if there is none that can be read."""
    for file in (folder / "config.yaml" for folder in list(path.absolute().parents)[:3]):
        with suppress(Exception):  # YAML fails in many ways
            return dict(load_yaml(read_text(file)))
    return {}


def _has_identities(path: Path, config: dict[str, Any], animals: Sequence[str]) -> bool:
    """DeepLabCut takes a project that does not say for one without them."""
    said = str(config.get("identity")).casefold()
    if said in ("true", "yes", "on", "1"):
        return True
    if said in ("false", "no", "off", "0") or (said == "none" and config.get("multianimalproject")):
        return False
    raise DataError(
        f"{path} has the individuals {few(animals)}, and no config.yaml says whether they can be told apart. Pass "
        "identity=true if each is the same animal in every frame, or identity=false if they are in no order."
    )


def _limbs(config: dict[str, Any], joints: Sequence[str]) -> list[tuple[int, int]]:
    """They are only drawn, so any fault there is passed over."""
    with suppress(KeyError, TypeError, ValueError):
        pairs = config["skeleton"]
        return [(joints.index(one), joints.index(other)) for one, other in pairs if {one, other} <= set(joints)]
    return []
