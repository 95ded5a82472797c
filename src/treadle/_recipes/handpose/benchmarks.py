"""NYU, ICVL and MSRA, as they are published."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from treadle._formats.tables import read_text
from treadle._formats.unpacking import read_mat
from treadle._recipes.core.splits import SPLITS
from treadle._recipes.handpose import skeletons
from treadle._recipes.handpose.frame import Camera, Frame
from treadle._vision.files import name_within
from treadle.errors import DataError

NYU_CAMERA = Camera(588.03, -587.07, 320, 240)
ICVL_CAMERA = Camera(240.99, 240.96, 160, 120)
MSRA_CAMERA = Camera(241.42, 241.42, 160, 120)

_NYU_SMALLER_HAND_FROM, _NYU_STRETCH = 2440, 1000
_MSRA_CUBES = (200, 200, 200, 180, 180, 180, 170, 160, 150)

Found = Iterator[tuple[Sequence[str], Frame]]
"""Frames, each with the names of its joints."""


def numbers_in(
    path: Path, count: int, *, counted: bool = False, named: bool = False
) -> Iterator[tuple[str, np.ndarray]]:
    """The `count` numbers on each line, and the name before them if they are `named`.

    A `counted` file may begin with the number of its lines.
    """
    lines = [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    if counted and lines and len(lines[0][1].split()) == 1:
        lines = lines[1:]
    for number, line in lines:
        words = line.replace(",", " ").split()
        try:
            if len(words) < count + named or (len(words) > count and not named):
                raise ValueError(f"it has {len(words) - named} numbers, not {count}")
            values = np.array([float("nan" if word == "invalid" else word) for word in words[-count:]])
            values[np.abs(values) > 1e9] = np.nan
        except ValueError as error:
            raise DataError(f"{path}, line {number}: {error}.") from None
        yield " ".join(words[:-count]), values


def nyu(files: Sequence[Path], root: Path) -> Found:
    """From the first camera. Frames that follow each other are alike, so a stretch of them is a group."""
    for path in files:
        if path.name == "joint_data.mat":
            labels = dict(enumerate(_nyu_matrix(path), 1))
        elif path.name == "joint_1_u.csv":  # the same, as a table for each axis
            axes = [[row for _, row in numbers_in(path.with_name(f"joint_1_{axis}.csv"), 36)] for axis in "uvd"]
            if len(set(map(len, axes))) > 1:
                raise DataError(f"{path} and its tables of v and d differ in length: {list(map(len, axes))} lines.")
            labels = dict(enumerate(map(np.column_stack, zip(*axes, strict=True)), 1))
        else:
            continue
        split = SPLITS.get(path.resolve().parent.name.casefold())
        recording = f"{split} frames" if split in ("val", "test") else "frames"
        for number, uvd in labels.items():
            image = path.with_name(f"depth_1_{number:07d}.png")
            group = f"{recording} from {number // _NYU_STRETCH * _NYU_STRETCH}"
            cube = 280 * (5 / 6 if split == "test" and number > _NYU_SMALLER_HAND_FROM else 1)
            name, joints = name_within(image, root), uvd[skeletons.NYU_PLACES]
            yield skeletons.NYU, Frame(name, image, joints, NYU_CAMERA, cube, split=split, group=group)


def icvl(files: Sequence[Path], root: Path) -> Found:
    """The training set's rotated copies are marked: augmentation makes them anew."""
    for path in files:
        if path.name in ("labels.txt", "test_seq_1.txt", "test_seq_2.txt"):
            split = "train" if path.name == "labels.txt" else "test"
            for name, values in numbers_in(path, 48, named=True):
                parts = name.replace("\\", "/").removeprefix("./").split("/")
                image = path.parent.joinpath("Depth", *parts)
                frame = Frame(
                    name_within(image, root),
                    image,
                    values.reshape(16, 3),
                    ICVL_CAMERA,
                    is_rotated_copy=len(parts) > 2,
                    split=split,
                    group=parts[0],
                )
                yield skeletons.ICVL, frame


def msra(files: Sequence[Path], root: Path) -> Found:
    for path in (path for path in files if path.name == "joint.txt"):
        subject = path.resolve().parent.parent.name
        cube = dict(zip((f"P{number}" for number in range(9)), _MSRA_CUBES, strict=True)).get(subject, 200)
        for number, (_, values) in enumerate(numbers_in(path, 63, counted=True)):
            image = path.with_name(f"{number:06d}_depth.bin")
            uvd = MSRA_CAMERA.to_uvd(values.reshape(21, 3) * (1, -1, -1))
            frame = Frame(name_within(image, root), image, uvd, MSRA_CAMERA, cube, is_y_up=True, group=subject)
            yield skeletons.MSRA, frame


def _nyu_matrix(path: Path) -> np.ndarray:
    uvd = read_mat(path, "joint_uvd")
    if uvd.ndim != 4 or uvd.shape[2:] != (36, 3) or not len(uvd):
        raise DataError(f"{path}: joint_uvd has the shape {uvd.shape}, not camera x frame x 36 x 3.")
    return uvd[0]
