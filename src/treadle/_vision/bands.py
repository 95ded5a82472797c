"""Images of any depth and any number of bands, as the uint8 that a model is given."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from treadle._vision.cache import try_each
from treadle._vision.decoding import Raster, is_stored_grey, read_image, shrunk, with_shorter_side
from treadle._vision.decoding import visible as visible
from treadle._vision.former import PillowPhoto, former_bands
from treadle._vision.ranges import Accepted, accepted_by, evenly, in_the_same_units, measure_set, scale_of
from treadle.errors import DataError

_SAMPLED = 15
_EVERY_IMAGE = "Save every image in the same way."


@dataclass(frozen=True)
class Bands:
    """Decodes to uint8 of shape (height, width, `count`), resized by `scale`. One grey band counts as three.

    An image whose type, bands or values are not like those of the training images is refused.
    """

    count: int = 3
    ranges: tuple[tuple[float, ...], ...] | None = None
    """Each band's values that become 0 and 255, unless the type is uint8."""
    scale: float = 1.0
    value_type: str | None = None
    """Such as uint16, or float for any size of float. Runs of release 0.1.0 have none."""
    is_grey: bool = False
    """Whether every training image has one band."""
    accepted: Accepted | None = None

    @classmethod
    def stored(cls, facts: Mapping[str, Any], scale: float = 1.0) -> "Bands":
        return cls(
            count=facts["bands"],
            ranges=facts["ranges"] and tuple(map(tuple, facts["ranges"])),
            scale=scale,
            value_type=facts.get("value_type"),
            is_grey=facts.get("is_grey", False),
            accepted=Accepted.stored(facts["accepted"]) if facts.get("accepted") else None,
        )

    def __call__(self, path: Path) -> np.ndarray:
        pixels = self.pixels(path) if self.value_type else former_bands(path, self.count, self.ranges)
        return resized(pixels, scaled(pixels.shape[1::-1], self.scale))

    def pixels(self, path: Path, at_least: tuple[int, int] | None = None) -> np.ndarray:
        raster = self.read(path, at_least)
        if self.accepted and (objection := self.accepted.objection(raster)):
            raise DataError(
                f"{path} is outside the range of the training images: {objection}. Save every image in the same "
                "units, or pass check_range=false if they are."
            )
        return raster.as_bytes(self.ranges)

    def read(self, path: Path, at_least: tuple[int, int] | None = None) -> Raster:
        """Its values, if they are of the training images' type and bands."""
        raster = read_image(path, at_least)
        if _type_of(raster) != self.value_type:
            raise DataError(
                f"{path} holds values of the type {_described(_type_of(raster))}, and the training images of "
                f"{_described(self.value_type)}. {_EVERY_IMAGE}"
            )
        if self.count != 3 and raster.values.shape[2] == self.count - 1:  # a band may look like alpha in one image
            raster = raster.with_alpha_as_band()
        found = raster.values.shape[2]
        if _count(raster) != self.count or (found == 1 and self.value_type != "uint8" and not self.is_grey):
            expected = 1 if self.is_grey else self.count
            raise DataError(f"{path} has {found} band(s), and the training images have {expected}. {_EVERY_IMAGE}")
        if self.is_grey and found == 3:
            if _has_colour(raster.values):
                raise DataError(f"{path} has 3 bands of colour, and the training images 1 of grey. {_EVERY_IMAGE}")
            return replace(raster, values=raster.values[..., 1:2])
        return raster


@dataclass(frozen=True)
class Reduced:
    """Decodes as `bands` does, but shrunk until the shorter side is at most `side`."""

    bands: Bands
    side: int

    def __call__(self, path: Path) -> np.ndarray:
        pixels = self.bands.pixels(path, (self.side, self.side))
        return shrunk(pixels, with_shorter_side(pixels.shape[1::-1], self.side))


@dataclass(frozen=True)
class Squeezed:
    """Decodes as `reader` does, but with the width and the height each shrunk to at most that of `size`."""

    reader: Bands | PillowPhoto
    size: tuple[int, int]

    def __call__(self, path: Path) -> np.ndarray:
        pixels = self.reader.pixels(path, self.size) if isinstance(self.reader, Bands) else self.reader(path)
        return shrunk(pixels, (min(pixels.shape[1], self.size[0]), min(pixels.shape[0], self.size[1])))


def learn_bands(paths: Sequence[Path]) -> dict[str, Any]:
    """The facts for `Bands.stored`, which are those of most of the images. A thermal set would otherwise be flat."""
    sampled = evenly(paths, _SAMPLED)
    outcomes = try_each(_layout, sampled)
    layouts = Counter(each for each in outcomes if not isinstance(each, DataError))
    value_type, found = layouts.most_common(1)[0][0] if layouts else ("uint8", 3)
    is_grey = found == 1 and (value_type != "uint8" or _are_all_grey(paths))
    facts: dict[str, Any] = {"bands": 3 if found == 1 else found, "value_type": value_type, "is_grey": is_grey}
    facts |= {"ranges": None, "accepted": None}
    if value_type != "uint8":
        read = Bands.stored(facts).read
        images = in_the_same_units(measure_set(paths, read) or measure_set(sampled, read))
        ranges = scale_of(images)
        facts |= {"ranges": ranges, "accepted": accepted_by(images)}
    return facts


def learn_ranges(paths: Sequence[Path], facts: Mapping[str, Any]) -> list[list[float]]:
    """The scale alone, anew: `learn_bands` is called before it is known which images are held out."""
    images = measure_set(paths, Bands.stored(facts).read)
    return scale_of(images) if images else facts["ranges"]


def scaled(size: Sequence[int], scale: float) -> tuple[int, int]:
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def resized(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if size == image.shape[1::-1]:
        return image
    method = cv2.INTER_AREA if size[0] < image.shape[1] else cv2.INTER_LINEAR
    parts = [cv2.resize(image[..., n : n + 4], size, interpolation=method) for n in range(0, image.shape[2], 4)]
    return parts[0] if len(parts) == 1 else np.dstack(parts)


def _layout(path: Path) -> tuple[str, int]:
    raster = read_image(path, (64, 64))
    return _type_of(raster), raster.values.shape[2]


def _type_of(raster: Raster) -> str:
    return "float" if raster.values.dtype.kind == "f" else raster.values.dtype.name


def _described(value_type: str | None) -> str:
    bits = "".join(filter(str.isdigit, value_type or ""))
    return f"{value_type} ({bits} bits)" if bits else str(value_type)


def _count(raster: Raster) -> int:
    return 3 if raster.values.shape[2] == 1 else raster.values.shape[2]


def _are_all_grey(paths: Sequence[Path]) -> bool:
    for path in paths:
        with suppress(DataError):  # reported when every file is opened
            if not is_stored_grey(path):
                return False
    return True


def _has_colour(values: np.ndarray) -> bool:
    """Grey that was saved as RGB has none. Of 8 bits, a slight tint or a coloured caption does not count either."""
    spread = np.ptp(values[:: len(values) // 256 + 1], axis=2)
    return bool(np.mean(spread > 16) > 0.05 if values.dtype == np.uint8 else (spread > 0).any())
