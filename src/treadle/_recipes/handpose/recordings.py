"""A user's own frames: with a table of joints, or with a file of joints beside each."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from treadle._recipes import label_tables
from treadle._recipes.coordinates import Coordinates
from treadle._recipes.handpose import skeletons
from treadle._recipes.handpose.benchmarks import Found
from treadle._recipes.handpose.frame import Camera, Frame
from treadle._recipes.splits import split_named_in
from treadle._tables import Row, find_columns, read_rows, read_text
from treadle._vision.files import locate, name_within
from treadle.errors import DataError, SettingError

_HEADINGS = {
    "image": ("file", "path", "image", "depth", "frame", "filename", "filepath"),
    "split": label_tables.SPLIT_HEADINGS,
    "group": ("subject", "group", "person", "video", "sequence"),
}
_AXIS = re.compile(r"(.+?)[\W_]+([uvdxyz]|visible)|(.*\d)([uvdxyz])|([uvdxyz])[\W_]*(\d+)")
_NUMBER = r"-?\d+\.?\d*(?:[eE][+-]?\d+)?"
_NAMED = re.compile(rf"\b((?:f|c|pp)[xy])\"?\s*[:=]\s*\"?(-?\d+,\d+|{_NUMBER})")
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


def beside_each(files: Sequence[Path], root: Path, camera: Sequence[float] | None) -> Found:
    """`7_depth.png` with `7_Joint.obj`, which has a line `v x y z` for each joint."""
    for path in (path for path in files if path.name.casefold().endswith("_joint.obj")):
        lines = enumerate(read_text(path).split("\n"), 1)
        vertices = [Row(line, text.split()) for line, text in lines if text.startswith("v ")]
        image, cells = path.with_name(f"{path.name[:-10]}_depth.png"), Coordinates(path, vertices)
        rows = [[cells.at(vertex, column) for column in (1, 2, 3)] for vertex in vertices]
        names = skeletons.THUMB_FIRST if len(rows) == 21 else [f"joint_{number}" for number in range(len(rows))]
        own, name = camera_of(image, camera), name_within(image, root)
        split = next(filter(None, map(split_named_in, name.split("/")[:-1])), None)
        uvd = own.to_uvd(np.array(rows).reshape(-1, 3))
        yield names, Frame(name, image, uvd, own, split=split, group=name.rpartition("/")[0] or None)


def tables(files: Sequence[Path], root: Path, camera: Sequence[float] | None) -> Found:
    for path in (path for path in files if path.suffix.lower() in label_tables.SUFFIXES):
        rows = read_rows(path)
        for place, header in enumerate(rows[: label_tables.TITLE_ROWS]):
            columns, joints = find_columns(header.cells, _HEADINGS), _joint_columns(path, header)
            if "image" in columns and joints:
                centre = joints.pop("centre", None) or joints.pop("center", None)
                cells = Coordinates(path, rows[place:])
                for row in label_tables.below(rows, place):
                    yield list(joints), _frame(cells, root, row, columns, list(joints.values()), centre, camera)
                break


def _frame(
    cells: Coordinates,
    root: Path,
    row: Row,
    columns: dict[str, int],
    joints: Sequence[dict[str, int]],
    centre: dict[str, int] | None,
    given: Sequence[float] | None,
) -> Frame:
    path, name, group = cells.path, row.cell(columns["image"]), row.cell(columns.get("group"))
    if not name:
        raise DataError(f"{path}, line {row.line}: the row names no file.")
    image = locate(name, [path.parent, path.parent / "depth", path.parent / "images"]) or path.parent / name
    camera, name = camera_of(image, given), name_within(image, root)

    def point(axes: dict[str, int]) -> np.ndarray:
        values = np.array([cells.at(row, axes[axis]) for axis in ("uvd" if "u" in axes else "xyz")])
        values = values if "u" in axes else camera.to_uvd(values)
        return values if np.isfinite(values).all() and values[2] > 0 else np.full(3, np.nan)

    visible = tuple(
        row.cell(axes.get("visible")).casefold() not in ("0", "0.0", "0,0", "false", "no") for axes in joints
    )
    return Frame(
        name,
        image,
        np.array(list(map(point, joints))),
        camera,
        visible=visible,
        centre=tuple(point(centre).tolist()) if centre else None,
        split=label_tables.split_of(path, row, columns) or split_named_in(path.stem),
        group=group or name.rpartition("/")[0] or None,
    )


def _joint_columns(path: Path, header: Row) -> dict[str, dict[str, int]]:
    joints: dict[str, dict[str, int]] = {}
    for column, cell in enumerate(header.cells):
        if match := _AXIS.fullmatch(cell.casefold()):
            name, axis = match[1] or match[3] or f"joint_{match[6]}", match[2] or match[4] or match[5]
            joints.setdefault(name, {})[axis] = column
    for name, axes in joints.items() if "image" in find_columns(header.cells, _HEADINGS) else ():
        if not ({*"uvd"} <= axes.keys() or ({*"xyz"} <= axes.keys() and "u" not in axes)):
            raise DataError(f"{path}, line {header.line}: {name} needs the columns u, v and d, or x, y and z.")
    return joints


def _read_camera(path: Path) -> Sequence[float]:
    text, named = read_text(path), dict[str, float]()
    for key, written in _NAMED.findall(text.lower()):
        value = float(written.replace(",", "."))
        if named.setdefault(key.replace("pp", "c"), value) != value:
            raise DataError(f"{path} gives {key} twice. Keep the depth camera's alone, or give camera=fx,fy,cx,cy.")
    if named or path.suffix == ".json":
        numbers = [named[key] for key in Camera._fields if key in named]
    elif len(numbers := [float(word) for word in re.findall(_NUMBER, text)]) == 9:  # a matrix, by rows or by columns
        numbers = [numbers[place] for place in ((0, 4, 6, 7) if any(numbers[6:8]) else (0, 4, 2, 5))]
    if len(numbers) != 4 or not (numbers[0] and numbers[1] and np.isfinite(numbers).all()):
        raise DataError(f"{path} must hold the four numbers fx, fy, cx and cy.")
    return numbers
