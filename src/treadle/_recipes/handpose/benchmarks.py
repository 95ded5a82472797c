"""NYU, ICVL and MSRA, as they are published."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from treadle._recipes.handpose import skeletons
from treadle._recipes.handpose.frame import Camera, Frame
from treadle._recipes.splits import SPLITS
from treadle._tables import read_text
from treadle._vision.files import name_within
from treadle.errors import DataError

NYU_CAMERA = Camera(588.03, -587.07, 320, 240)
ICVL_CAMERA = Camera(240.99, 240.96, 160, 120)
MSRA_CAMERA = Camera(241.42, 241.42, 160, 120)

_NYU_SMALLER_HAND_FROM, _NYU_STRETCH = 2440, 1000
_MSRA_CUBES = (200, 200, 200, 180, 180, 180, 170, 160, 150)

Found = Iterator[tuple[Sequence[str], Frame]]
"""Frames, each with the names of its joints."""


def numbers_in(path: Path, count: int, *, skip: int = 0, named: bool = False) -> Iterator[tuple[str, np.ndarray]]:
    """The `count` numbers on each line but the first `skip`, and the name before them if they are `named`."""
    lines = [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    for number, line in lines[skip:]:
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
        for number, uvd in labels.items():
            image, group = (
                path.with_name(f"depth_1_{number:07d}.png"),
                f"frames from {number // _NYU_STRETCH * _NYU_STRETCH}",
            )
            cube = 280 * (5 / 6 if split == "test" and number > _NYU_SMALLER_HAND_FROM else 1)
            own = uvd[skeletons.NYU_PLACES]
            yield skeletons.NYU, Frame(name_within(image, root), image, own, NYU_CAMERA, cube, split=split, group=group)


def icvl(files: Sequence[Path], root: Path) -> Found:
    """Without the training set's rotated copies, which augmentation makes anew."""
    for path in files:
        if path.name in ("labels.txt", "test_seq_1.txt", "test_seq_2.txt"):
            for name, values in numbers_in(path, 48, named=True):
                parts, is_test = name.replace("\\", "/").split("/"), path.name != "labels.txt"
                image, uvd = path.parent.joinpath("Depth", *parts), values.reshape(16, 3)
                if len(parts) < 3:
                    split = "test" if is_test else "train"
                    yield (
                        skeletons.ICVL,
                        Frame(name_within(image, root), image, uvd, ICVL_CAMERA, split=split, group=parts[0]),
                    )


def msra(files: Sequence[Path], root: Path) -> Found:
    for path in (path for path in files if path.name == "joint.txt"):
        subject = path.resolve().parent.parent.name
        cube = dict(zip((f"P{number}" for number in range(9)), _MSRA_CUBES, strict=True)).get(subject, 200)
        for number, (_, values) in enumerate(numbers_in(path, 63, skip=1)):
            image, uvd = (
                path.with_name(f"{number:06d}_depth.bin"),
                MSRA_CAMERA.to_uvd(values.reshape(21, 3) * (1, -1, -1)),
            )
            yield skeletons.MSRA, Frame(name_within(image, root), image, uvd, MSRA_CAMERA, cube, group=subject)


def _nyu_matrix(path: Path) -> np.ndarray:
    from scipy.io import loadmat

    try:
        uvd = loadmat(path, variable_names=["joint_uvd"])["joint_uvd"].astype(float)
        return uvd[0].reshape(uvd.shape[1], 36, 3)
    except Exception as error:  # SciPy's reader fails in many ways
        raise DataError(f"{path} has no joint_uvd of camera x frame x 36 x 3: {error}.") from None
