"""`FrameFolder`: a folder of numbered images that is read like a video, as MOTChallenge and microscopes store one."""

import re
from collections import Counter
from collections.abc import Generator, Sequence
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import numpy as np

from treadle._formats.tables import read_text
from treadle._vision.decoding import first_three_bands, read_image, upright_size
from treadle._vision.files import images_under, is_image, list_folder
from treadle._vision.video.reading import Frame, Video
from treadle.errors import DataError, SettingError

MOT_FOLDER = "img1"

_NUMBER = re.compile(r"([0-9]{4}-?[0-9]{2}-?[0-9]{2}[-_T ][0-9]{2}[-_:.]?[0-9]{2}[-_:.0-9]*[0-9]|[0-9]+)")
"""A date with its time counts as one number."""
_MOT_RATE = re.compile(r"^frameRate\s*=\s*([1-9][0-9]{0,5}(?:\.[0-9]+)?)\s*$", re.MULTILINE)


class FrameFolder(Video):
    """Frame N is the Nth image in natural order. Images of over 8 bits give frames that are only to look at.

    Args:
        path: The folder. A `DataError` is raised unless its images are one sequence of one size.
        fps: The frames a second. By default they are those in MOTChallenge's `seqinfo.ini`.
    """

    def __init__(self, path: Path, fps: float | None) -> None:
        self.path = path
        self.files = [file for file in list_folder(path) if file.is_file() and is_image(file)]
        self.damage = _gaps(self.files, _frame_numbers(self.files))
        self.fps = fps or _stated_fps(path)
        self.pixel_aspect = Fraction(1)
        self.size = upright_size(self.files[0])
        for file in self.files:
            if (size := upright_size(file)) != self.size:
                sizes = f"{size[0]} x {size[1]}, and {self.files[0].name} is {self.size[0]} x {self.size[1]}"
                raise DataError(f"{file} is {sizes}. The frames of a sequence must have one size.")
        first = read_image(self.files[0]).values
        self._dtype = first.dtype
        self._ranges = None
        finite = np.nan_to_num(first, posinf=0, neginf=0)
        if first.dtype != np.uint8 and finite.min() < finite.max():
            self._ranges = [(float(finite.min()), float(finite.max()))] * first.shape[2]

    def frames(self, start: int = 0, every: int = 1) -> Generator[Frame, None, None]:
        for index in range(start + -start % every, len(self.files), every):
            raster = read_image(self.files[index])
            if raster.values.dtype != self._dtype:
                types = f"{raster.values.dtype}, and {self.files[0].name} of {self._dtype}"
                raise DataError(f"{self.files[index]} holds values of the type {types}. Save all in the same way.")
            yield Frame(index, index / self.fps, first_three_bands(raster.as_bytes(self._ranges)))


def frame_folders_at(path: Path) -> list[Path]:
    """Return the folders that hold several images, among a folder and those within it."""
    counts = Counter(file.parent for file in images_under(path)) if path.is_dir() else {}
    return [folder for folder, count in counts.items() if count > 1]


def _frame_numbers(files: Sequence[Path]) -> list[str]:
    """Return the number in which the names differ. With more differences, channels or sequences would be mixed."""
    names = [_NUMBER.split(file.stem) for file in files]  # text and numbers in turn
    varying: set[int] = set()
    for (previous, before), (file, parts) in pairwise(zip(files, names, strict=True)):
        changed = {index for index, (old, new) in enumerate(zip(before, parts, strict=False)) if old != new}
        varying |= changed
        if not changed or len(varying) > 1 or parts[::2] != before[::2]:
            raise DataError(
                f"The images in {file.parent} are not one sequence, whose names differ only in the frame's number: "
                f"{file.name} follows {previous.name}. Give each sequence or channel a folder of its own."
            )
    return [parts[min(varying)] for parts in names]


def _gaps(files: Sequence[Path], numbers: Sequence[str]) -> list[str]:
    """Return a sentence if numbers that mostly count up by one skip some."""
    if not all(map(str.isdecimal, numbers)):
        return []
    steps = [int(number) - int(previous) for previous, number in pairwise(numbers)]
    before_gaps = [file for file, step in zip(files, steps, strict=False) if step != 1]
    if not before_gaps or len(before_gaps) > len(steps) / 2:
        return []
    return [f"Frames are missing after {before_gaps[0].name}, which shifts the later frames' numbers and times."]


def _stated_fps(folder: Path) -> float:
    info = folder.absolute().parent / "seqinfo.ini"
    if info.is_file() and (rate := _MOT_RATE.search(read_text(info))):
        return float(rate[1])
    raise SettingError(f"{folder} is a folder of frames, which have no times. Give their rate, such as --fps 25.")
