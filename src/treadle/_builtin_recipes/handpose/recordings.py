"""Reading a user's own depth frames: a table of joints or a file of joints beside each, and the camera."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from treadle.errors import DataError, SettingError
from treadle.recipes.files import locate, name_within
from treadle.recipes.splits import split_named_in
from treadle.recipes.tables import (
    HEADINGS,
    Coordinates,
    Row,
    Table,
    column_key,
    is_missing,
    is_unknown_identity,
    label_key,
    read_text,
    table_format,
    tables_among,
    tidy,
)

from . import skeletons
from .benchmarks import FramesWithJoints
from .frame import Camera, Frame
from .settings import HandposeSettings
from .units import millimetres_per_unit

_BASIC_GROUP_WORDS = "subject group person participant patient signer user video sequence recording session"
_HEADINGS = {
    "image": ("file", "path", "image", "depth", "frame", "filename", "filepath"),
    "split": HEADINGS["split"],
    "group": (
        *HEADINGS["individual"],
        *HEADINGS["group"],
    ),  # a table often has one subject, and several of their videos
}
_BASIC_HEADINGS = _HEADINGS | {
    "group": tuple(word + suffix for word in _BASIC_GROUP_WORDS.split() for suffix in ("", "id", "name")),
}
_JOINT_HEADING = re.compile(r"(.+?)[\W_]+([uvdxyz]|visible)|(.*\d)([uvdxyz])|([uvdxyz])[\W_]*(\d+)")
"""Such as `wrist_x`, `joint3x` or `x3`."""
_UNIT = re.compile(r"[\W_]+(mm|cm|m|px)\W*$")
_VISIBILITY = re.compile(r"(?<=[\W_])vis(ibility)?$")
_VISIBILITY_FLAGS = dict.fromkeys(("1", "2", "true", "t", "yes", "y", "visible"), True)
_VISIBILITY_FLAGS |= dict.fromkeys(("0", "-1", "false", "f", "no", "n", "hidden", "occluded"), False)
_NUMBER = r"-?\d+\.?\d*(?:[eE][+-]?\d+)?"
_NAMED_INTRINSIC = re.compile(rf"\b((?:f|c|pp)[xy])\"?\s*[:=]\s*\"?(-?\d+,\d+|{_NUMBER})")
_JSON_MATRIX = re.compile(r'"(?:intrinsic_?matrix|intrinsics?|camera_?matrix|K)"\s*:\s*(\[[^"{}]*)', re.IGNORECASE)
_JOINT_FILE_ENDING = "_joint.obj"
_CAMERA_FILES = ("intrinsics.txt", "intrinsics.json", "camera.txt", "camera.json")

_Axes = dict[str, int]
"""A joint's columns, by u, v, d, x, y, z or visible."""


def camera_of(image: Path, setting: Sequence[float] | None, default: Sequence[float] | None = None) -> Camera:
    """Return a frame's camera: the `setting`, or else that in a file near the frame, or else the `default`."""
    file = _camera_file(image)
    numbers = setting or (_read_camera(file) if file else default)
    if not numbers or not numbers[0] or not numbers[1]:
        raise SettingError(
            f"The camera of {image} is unknown. Give camera=fx,fy,cx,cy, or put those in intrinsics.txt."
        )
    return Camera(*numbers)


def _camera_file(image: Path) -> Path | None:
    """Return the file of intrinsics for this frame alone, or else one in its folder or the two above."""
    if file := locate(f"{image.stem.removesuffix('_depth')}_intrinsics.txt", [image.parent]):
        return file
    for folder in image.absolute().parents[:3]:
        for name in _CAMERA_FILES:
            if file := locate(name, [folder]):
                return file
    return None


def read_joint_files(files: Sequence[Path], root: Path, settings: HandposeSettings) -> FramesWithJoints:
    """Yield frames such as `7_depth.png` with `7_Joint.obj`, which has a line `v x y z` for each joint."""
    points = {path: _read_vertices(path) for path in files if path.name.casefold().endswith(_JOINT_FILE_ENDING)}
    distances = np.concatenate([[], *(xyz[:, 2] for xyz in points.values())])
    scale = millimetres_per_unit(distances, settings.joint_unit)
    for path, xyz in points.items():
        image = path.with_name(f"{path.name[: -len(_JOINT_FILE_ENDING)]}_depth.png")
        names = skeletons.THUMB_FIRST if len(xyz) == 21 else [f"joint_{number}" for number in range(len(xyz))]
        camera = camera_of(image, settings.camera)
        name = name_within(image, root)
        split = next(filter(None, map(split_named_in, reversed(image.parents[: name.count("/")]))), None)
        group = name.rpartition("/")[0] or None
        yield names, Frame(name, image, camera.to_uvd(xyz * scale), camera, split=split, group=group)


def _read_vertices(path: Path) -> np.ndarray:
    lines = (Row(line, text.split()) for line, text in enumerate(read_text(path).split("\n"), 1))
    vertices = [row for row in lines if row.cell(0) == "v"]
    coordinates = Coordinates(path, vertices)
    return np.array([[coordinates.at(vertex, column) for column in (1, 2, 3)] for vertex in vertices]).reshape(-1, 3)


def read_tables(files: Sequence[Path], root: Path, settings: HandposeSettings) -> FramesWithJoints:
    """Yield the frames of each table that has a column of files and columns of joints."""
    basic_tables = settings.tables == "basic"
    for path in tables_among(files, basic=basic_tables):
        whole = Table.read(path, basic=basic_tables, unasked=True)
        if (index := _header_index(whole, settings)) is None:
            continue
        header = whole.rows[index]
        joints = _joint_columns(path, header, settings)
        table = whole.below(index, _BASIC_HEADINGS if basic_tables else _HEADINGS, has_gaps=True)
        if not basic_tables:
            width = 1 + max(max(axes.values()) for axes in joints.values())
            Table(path, [header, *table.rows]).refuse_cut_end(width)
        split_columns = table.split_columns()
        columns = dict(table.columns)
        if settings.group.lower() != "auto":
            columns.pop("group", None)
            columns |= table.find_columns({"group": [column_key(settings.group)]})
        named_split = split_named_in(path)
        frames = _frames(Coordinates(path, whole.rows[index:]), root, table.rows, columns, joints, settings)
        for row, (names, frame) in zip(table.rows, frames, strict=True):
            yield names, replace(frame, split=split_columns.split_of(row, named_split))


def joint_table_header(path: Path, settings: HandposeSettings) -> Sequence[str]:
    """Return the header of a table of joints. That of any other file is empty."""
    if not table_format(path):
        return []
    whole = Table.read(path, unasked=True)
    index = _header_index(whole, settings)
    return [] if index is None else whole.rows[index].cells


def _header_index(whole: Table, settings: HandposeSettings) -> int | None:
    for index, row in enumerate(whole.top_rows):
        if "image" in row.find_columns(_HEADINGS) and _joint_columns(whole.path, row, settings):
            return index
    return None


def _frames(
    coordinates: Coordinates,
    root: Path,
    rows: Sequence[Row],
    columns: dict[str, int],
    joints: dict[str, _Axes],
    settings: HandposeSettings,
) -> FramesWithJoints:
    """Yield a frame for each row of a table. A joint called centre is the centre of the crop."""
    path = coordinates.path
    centre = joints.pop("centre", None) or joints.pop("center", None)
    all_axes = [*joints.values(), *filter(None, [centre])]
    is_xyz = np.array(["u" not in axes for axes in all_axes])
    value_columns = [axes[axis] for axes in all_axes for axis in ("uvd" if "u" in axes else "xyz")]
    values = np.array([coordinates.at(row, column) for row in rows for column in value_columns])
    values = values.reshape(len(rows), len(all_axes), 3)
    if settings.markers == "unlabelled":
        values[Coordinates.is_marker(values) & (values[..., 1] == values[..., 2])] = np.nan
    if settings.check_joints:
        _refuse_shares(path, values[:, ~is_xyz, :2])
    scale = millimetres_per_unit(values[..., 2], settings.joint_unit)
    for row, points in zip(rows, values, strict=True):
        if not (name := row.cell(columns["image"])):
            raise DataError(f"{path}, line {row.line}: the row names no file.")
        image = locate(name, [path.parent, path.parent / "depth", path.parent / "images"]) or path.parent / name
        camera = camera_of(image, settings.camera)
        name = name_within(image, root)
        uvd = np.where(is_xyz[:, None], camera.to_uvd(points * scale), points * (1, 1, scale))
        uvd[~(np.isfinite(uvd).all(1) & (uvd[:, 2] > 0))] = np.nan
        frame = Frame(
            name,
            image,
            uvd[: len(joints)],
            camera,
            visible=tuple(_is_visible(path, row, axes.get("visible"), settings) for axes in joints.values()),
            centre=tuple(uvd[-1].tolist()) if centre else None,
            group=_group(row, columns, name),
        )
        yield list(joints), frame


def _refuse_shares(path: Path, pixels: np.ndarray) -> None:
    """Raise if u and v are normalised. No set of hands lies within the first pixel."""
    pixels = pixels[np.isfinite(pixels)]
    if pixels.size and np.abs(pixels).max() <= 1.5 and (pixels % 1).any():
        raise DataError(f"{path}: u and v are shares of the image, not pixels. Multiply them by its width and height.")


def _group(row: Row, columns: dict[str, int], name: str) -> str | None:
    """Return a row's group: its cell, or else the folder in the frame's name."""
    if "group" not in columns:
        return name.rpartition("/")[0] or None
    return None if is_unknown_identity(row.cell(columns["group"])) else row.cell(columns["group"])


def _is_visible(path: Path, row: Row, column: int | None, settings: HandposeSettings) -> bool:
    text = row.cell(column)
    if settings.markers == "points":
        return text.casefold() not in ("0", "0.0", "0,0", "false", "no")
    if not is_missing(text) and label_key(text) not in _VISIBILITY_FLAGS:
        raise DataError(f"{path}, line {row.line}: {text[:40]!r} does not say whether a joint is visible. Use 1 or 0.")
    return _VISIBILITY_FLAGS.get(label_key(text), True)


def _joint_columns(path: Path, header: Row, settings: HandposeSettings) -> dict[str, _Axes]:
    """Return each joint's columns. Raise if one lacks an axis, or has one twice."""
    joints: dict[str, _Axes] = {}
    for column, cell in enumerate(header.cells):
        heading = cell.casefold()
        if settings.markers == "unlabelled":
            heading = _VISIBILITY.sub("visible", heading)
        if settings.spelling != "exact":
            heading = _UNIT.sub("", tidy(heading))
        if match := _JOINT_HEADING.fullmatch(heading):
            name = match[1] or match[3] or f"joint_{match[6]}"
            axis = match[2] or match[4] or match[5]
            if joints.setdefault(name, {}).setdefault(axis, column) != column:
                raise DataError(f"{path}, line {header.line}: {name} has a second {axis}, in column {column + 1}.")
    for name, axes in joints.items():
        if not ({*"uvd"} <= axes.keys() or ({*"xyz"} <= axes.keys() and "u" not in axes)):
            raise DataError(f"{path}, line {header.line}: {name} needs the columns u, v and d, or x, y and z.")
    return joints


def _read_camera(path: Path) -> Sequence[float]:
    """Return fx, fy, cx and cy from a file that has them by name, in that order, or as a 3 x 3 matrix."""
    text = read_text(path)
    named: dict[str, float] = {}
    for key, written in _NAMED_INTRINSIC.findall(text.lower()):
        value = float(written.replace(",", "."))
        if named.setdefault(key.replace("pp", "c"), value) != value:
            raise DataError(f"{path} gives {key} twice. Keep the depth camera's alone, or give camera=fx,fy,cx,cy.")
    if named:
        numbers = [named[key] for key in Camera._fields if key in named]
    else:
        if path.suffix == ".json":
            text = " ".join(_JSON_MATRIX.findall(text))
        numbers = [float(word) for word in re.findall(_NUMBER, text)]
    if len(numbers) == 9:
        is_by_columns = any(numbers[6:8])  # as Open3D and MATLAB write the matrix
        numbers = [numbers[index] for index in ((0, 4, 6, 7) if is_by_columns else (0, 4, 2, 5))]
    if len(numbers) != 4 or not (numbers[0] and numbers[1] and np.isfinite(numbers).all()):
        raise DataError(f"{path} must hold the four numbers fx, fy, cx and cy.")
    return numbers
