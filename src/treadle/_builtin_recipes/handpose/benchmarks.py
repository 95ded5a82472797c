"""Reading the hand pose benchmarks NYU, ICVL and MSRA, as they are published."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from treadle.errors import DataError
from treadle.recipes.files import name_within
from treadle.recipes.splits import SPLIT_OF_WORD
from treadle.recipes.tables import read_mat, read_text

from . import skeletons
from .frame import Camera, Frame

NYU_CAMERA = Camera(588.03, -587.07, 320, 240)
ICVL_CAMERA = Camera(240.99, 240.96, 160, 120)
MSRA_CAMERA = Camera(241.42, 241.42, 160, 120)

_NYU_SMALLER_HAND_FROM = 2440
"""After this frame, the test set shows a second person."""
_NYU_FRAMES_IN_A_GROUP = 1000
_MSRA_CUBES = {"P0": 200, "P1": 200, "P2": 200, "P3": 180, "P4": 180, "P5": 180, "P6": 170, "P7": 160, "P8": 150}

FramesWithJoints = Iterator[tuple[Sequence[str], Frame]]
"""Frames, each with the names of its joints."""


def read_numbers(
    path: Path, count: int, *, may_begin_with_count: bool = False, has_names: bool = False
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each line's name, which may be empty, and its numbers.

    Args:
        path: A text file.
        count: How many numbers each line has.
        may_begin_with_count: Whether the first line may hold the number of lines.
        has_names: Whether each line has a name before its numbers.
    """
    lines = [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    if may_begin_with_count and lines and len(lines[0][1].split()) == 1:
        lines = lines[1:]
    for number, line in lines:
        words = line.replace(",", " ").split()
        number_count = len(words) - 1 if has_names else len(words)
        try:
            if number_count < count or (number_count > count and not has_names):  # a name may have spaces
                raise ValueError(f"it has {number_count} numbers, not {count}")
            values = np.array([float("nan" if word == "invalid" else word) for word in words[-count:]])
            values[np.abs(values) > 1e9] = np.nan
        except ValueError as error:
            raise DataError(f"{path}, line {number}: {error}.") from None
        yield " ".join(words[:-count]), values


def read_nyu(files: Sequence[Path], root: Path) -> FramesWithJoints:
    """Yield the frames of NYU's first camera. Those that follow each other are alike, so a stretch is a group."""
    for path in files:
        if path.name == "joint_data.mat":
            poses = list(_nyu_matrix(path))
        elif path.name == "joint_1_u.csv":
            poses = _nyu_tables(path)
        else:
            continue
        split = SPLIT_OF_WORD.get(path.resolve().parent.name.casefold())
        recording = f"{split} frames" if split in ("val", "test") else "frames"
        for number, uvd in enumerate(poses, 1):
            image = path.with_name(f"depth_1_{number:07d}.png")
            group = f"{recording} from {number - number % _NYU_FRAMES_IN_A_GROUP}"
            cube = 280 * (5 / 6 if split == "test" and number > _NYU_SMALLER_HAND_FROM else 1)
            joints = uvd[skeletons.NYU_JOINT_INDICES]
            frame = Frame(name_within(image, root), image, joints, NYU_CAMERA, cube, split=split, group=group)
            yield skeletons.NYU, frame


def read_icvl(files: Sequence[Path], root: Path) -> FramesWithJoints:
    """Yield ICVL's frames. The training set's rotated copies are marked, since augmentation makes them anew."""
    for path in files:
        if path.name in ("labels.txt", "test_seq_1.txt", "test_seq_2.txt"):
            split = "train" if path.name == "labels.txt" else "test"
            for name, values in read_numbers(path, 48, has_names=True):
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


def read_msra(files: Sequence[Path], root: Path) -> FramesWithJoints:
    """Yield MSRA's frames, with their subjects as groups."""
    for path in (path for path in files if path.name == "joint.txt"):
        subject = path.resolve().parent.parent.name
        cube = _MSRA_CUBES.get(subject, 200)
        for number, (_, values) in enumerate(read_numbers(path, 63, may_begin_with_count=True)):
            image = path.with_name(f"{number:06d}_depth.bin")
            uvd = MSRA_CAMERA.to_uvd(values.reshape(21, 3) * (1, -1, -1))
            frame = Frame(name_within(image, root), image, uvd, MSRA_CAMERA, cube, is_y_up=True, group=subject)
            yield skeletons.MSRA, frame


def _nyu_matrix(path: Path) -> np.ndarray:
    uvd = read_mat(path, "joint_uvd")
    if uvd.ndim != 4 or uvd.shape[2:] != (36, 3) or not len(uvd):
        raise DataError(f"{path}: joint_uvd has the shape {uvd.shape}, not camera x frame x 36 x 3.")
    return uvd[0]


def _nyu_tables(path: Path) -> list[np.ndarray]:
    """Return each frame's joints, (36, 3), from a table for each of u, v and d."""
    axes = [[row for _, row in read_numbers(path.with_name(f"joint_1_{axis}.csv"), 36)] for axis in "uvd"]
    lengths = list(map(len, axes))
    if len(set(lengths)) > 1:
        raise DataError(f"{path} and its tables of v and d differ in length: {lengths} lines.")
    return [np.column_stack(uvd) for uvd in zip(*axes, strict=True)]
