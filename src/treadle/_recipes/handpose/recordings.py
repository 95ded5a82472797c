"""A user's own frames: with a table of joints, or with a file of joints beside each."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from treadle._formats.coordinates import Coordinates, is_marker
from treadle._formats.headings import GROUP_HEADINGS, INDIVIDUAL_HEADINGS
from treadle._formats.labels import is_missing, is_unknown_identity, label_key, tidy
from treadle._formats.tables import Row, find_columns, read_rows, read_text, refuse_cut_table
from treadle._recipes.core.splits import split_named_in
from treadle._recipes.handpose import skeletons
from treadle._recipes.handpose.benchmarks import Found
from treadle._recipes.handpose.frame import Camera, Frame
from treadle._recipes.handpose.settings import HandposeSettings
from treadle._recipes.handpose.units import millimetres_per_unit
from treadle._recipes.image import label_tables
from treadle._vision.files import locate, name_within
from treadle.errors import DataError, SettingError

_FORMER_GROUP_WORDS = "subject group person participant patient signer user video sequence recording session"
_HEADINGS = {
    "image": ("file", "path", "image", "depth", "frame", "filename", "filepath"),
    "split": label_tables.SPLIT_HEADINGS,
    "group": (*INDIVIDUAL_HEADINGS, *GROUP_HEADINGS),  # a table often has one subject, and several of their videos
}
_FORMER_HEADINGS = _HEADINGS | {
    "group": tuple(word + suffix for word in _FORMER_GROUP_WORDS.split() for suffix in ("", "id", "name")),
}
_AXIS = re.compile(r"(.+?)[\W_]+([uvdxyz]|visible)|(.*\d)([uvdxyz])|([uvdxyz])[\W_]*(\d+)")
_UNIT = re.compile(r"[\W_]+(mm|cm|m|px)\W*$")
_VISIBILITY = re.compile(r"(?<=[\W_])vis(ibility)?$")
_FLAGS = dict.fromkeys(("1", "2", "true", "t", "yes", "y", "visible"), True)
_FLAGS |= dict.fromkeys(("0", "-1", "false", "f", "no", "n", "hidden", "occluded"), False)
_NUMBER = r"-?\d+\.?\d*(?:[eE][+-]?\d+)?"
_NAMED = re.compile(rf"\b((?:f|c|pp)[xy])\"?\s*[:=]\s*\"?(-?\d+,\d+|{_NUMBER})")
_JSON_MATRIX = re.compile(r'"(?:intrinsic_?matrix|intrinsics?|camera_?matrix|K)"\s*:\s*(\[[^"{}]*)', re.IGNORECASE)
_CAMERA_FILES = ("intrinsics.txt", "intrinsics.json", "camera.txt", "camera.json")


def camera_of(image: Path, given: Sequence[float] | None, usual: Sequence[float] | None = None) -> Camera:
    """As the user gives it; or else from a file for this frame, or one in its folder or the two above."""
    folder = image.absolute().parent
    shared = (locate(name, [above]) for above in [folder, *folder.parents[:2]] for name in _CAMERA_FILES)
    own = locate(f"{image.stem.removesuffix('_depth')}_intrinsics.txt", [image.parent])
    file = own or next(filter(None, shared), None)
    numbers = given or (_read_camera(file) if file else usual)
    if not numbers or not numbers[0] or not numbers[1]:
        raise SettingError(
            f"The camera of {image} is unknown. Give camera=fx,fy,cx,cy, or put those in intrinsics.txt."
        )
    return Camera(*numbers)


def beside_each(files: Sequence[Path], root: Path, settings: HandposeSettings) -> Found:
    """`7_depth.png` with `7_Joint.obj`, which has a line `v x y z` for each joint."""
    points = {path: _vertices(path) for path in files if path.name.casefold().endswith("_joint.obj")}
    distances = np.concatenate([[], *(xyz[:, 2] for xyz in points.values())])
    scale = millimetres_per_unit(distances, settings.joint_unit)
    for path, xyz in points.items():
        image = path.with_name(f"{path.name[:-10]}_depth.png")
        names = skeletons.THUMB_FIRST if len(xyz) == 21 else [f"joint_{number}" for number in range(len(xyz))]
        camera, name = camera_of(image, settings.camera), name_within(image, root)
        split = next(filter(None, map(split_named_in, name.split("/")[:-1])), None)
        group = name.rpartition("/")[0] or None
        yield names, Frame(name, image, camera.to_uvd(xyz * scale), camera, split=split, group=group)


def _vertices(path: Path) -> np.ndarray:
    lines = (Row(line, text.split()) for line, text in enumerate(read_text(path).split("\n"), 1))
    vertices = [row for row in lines if row.cell(0) == "v"]
    cells = Coordinates(path, vertices)
    return np.array([[cells.at(vertex, column) for column in (1, 2, 3)] for vertex in vertices]).reshape(-1, 3)


def tables(files: Sequence[Path], root: Path, settings: HandposeSettings) -> Found:
    """Yield the frames of each table that has a column of files and columns of joints."""
    is_former_run = settings.spelling == "exact" and not settings.published_centres  # as runs of 0.1.0 are stored
    for path in files:
        if path.suffix.lower() not in label_tables.SUFFIXES:
            continue
        rows = read_rows(path)
        for index, header in enumerate(rows[: label_tables.TITLE_ROWS]):
            columns = find_columns(header.cells, _FORMER_HEADINGS if is_former_run else _HEADINGS)
            if "image" in columns and (joints := _joint_columns(path, header, settings)):
                body = label_tables.below(path, rows, index, has_gaps=True)
                if not is_former_run:
                    refuse_cut_table(path, [header, *body], 1 + max(max(axes.values()) for axes in joints.values()))
                    if (split_column := label_tables.split_column(header.cells, body)) is not None:
                        columns["split"] = split_column
                yield from _frames(Coordinates(path, rows[index:]), root, body, columns, joints, settings)
                break


def _frames(
    cells: Coordinates,
    root: Path,
    rows: Sequence[Row],
    columns: dict[str, int],
    joints: dict[str, dict[str, int]],
    settings: HandposeSettings,
) -> Found:
    path = cells.path
    centre = joints.pop("centre", None) or joints.pop("center", None)
    all_axes = [*joints.values(), *filter(None, [centre])]
    in_space = np.array(["u" not in axes for axes in all_axes])
    places = [[axes[axis] for axis in ("uvd" if "u" in axes else "xyz")] for axes in all_axes]
    values = np.array([[[cells.at(row, column) for column in point] for point in places] for row in rows])
    values = values.reshape(len(rows), len(places), 3)
    if settings.markers == "unlabelled":
        values[is_marker(values) & (values[..., 1] == values[..., 2])] = np.nan
    if settings.check_joints:
        _refuse_shares(path, values[:, ~in_space, :2])
    scale = millimetres_per_unit(values[..., 2], settings.joint_unit)
    for row, points in zip(rows, values, strict=True):
        if not (name := row.cell(columns["image"])):
            raise DataError(f"{path}, line {row.line}: the row names no file.")
        image = locate(name, [path.parent, path.parent / "depth", path.parent / "images"]) or path.parent / name
        camera, name = camera_of(image, settings.camera), name_within(image, root)
        uvd = np.where(in_space[:, None], camera.to_uvd(points * scale), points * (1, 1, scale))
        uvd[~(np.isfinite(uvd).all(1) & (uvd[:, 2] > 0))] = np.nan
        frame = Frame(
            name,
            image,
            uvd[: len(joints)],
            camera,
            visible=tuple(_is_visible(path, row, axes.get("visible"), settings) for axes in joints.values()),
            centre=tuple(uvd[-1].tolist()) if centre else None,
            split=label_tables.split_of(path, row, columns.get("split")) or split_named_in(path.stem),
            group=_group(row, columns, name),
        )
        yield list(joints), frame


def _refuse_shares(path: Path, pixels: np.ndarray) -> None:
    """No set of hands lies within the first pixel."""
    pixels = pixels[np.isfinite(pixels)]
    if pixels.size and np.abs(pixels).max() <= 1.5 and (pixels % 1).any():
        raise DataError(f"{path}: u and v are shares of the image, not pixels. Multiply them by its width and height.")


def _group(row: Row, columns: dict[str, int], name: str) -> str | None:
    if "group" not in columns:
        return name.rpartition("/")[0] or None
    return None if is_unknown_identity(row.cell(columns["group"])) else row.cell(columns["group"])


def _is_visible(path: Path, row: Row, column: int | None, settings: HandposeSettings) -> bool:
    text = row.cell(column)
    if settings.markers == "points":
        return text.casefold() not in ("0", "0.0", "0,0", "false", "no")
    if not is_missing(text) and label_key(text) not in _FLAGS:
        raise DataError(f"{path}, line {row.line}: {text[:40]!r} does not say whether a joint is visible. Use 1 or 0.")
    return _FLAGS.get(label_key(text), True)


def _joint_columns(path: Path, header: Row, settings: HandposeSettings) -> dict[str, dict[str, int]]:
    joints: dict[str, dict[str, int]] = {}
    for column, cell in enumerate(header.cells):
        heading = cell.casefold()
        if settings.markers == "unlabelled":
            heading = _VISIBILITY.sub("visible", heading)
        if settings.spelling != "exact":
            heading = _UNIT.sub("", tidy(heading))
        if match := _AXIS.fullmatch(heading):
            name, axis = match[1] or match[3] or f"joint_{match[6]}", match[2] or match[4] or match[5]
            if joints.setdefault(name, {}).setdefault(axis, column) != column:
                raise DataError(f"{path}, line {header.line}: {name} has a second {axis}, in column {column + 1}.")
    for name, axes in joints.items():
        if not ({*"uvd"} <= axes.keys() or ({*"xyz"} <= axes.keys() and "u" not in axes)):
            raise DataError(f"{path}, line {header.line}: {name} needs the columns u, v and d, or x, y and z.")
    return joints


def _read_camera(path: Path) -> Sequence[float]:
    text, named = read_text(path), dict[str, float]()
    for key, written in _NAMED.findall(text.lower()):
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
