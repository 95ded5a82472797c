"""Decoding a set of images, of any depth and any number of bands, to the uint8 that a model is given."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from treadle._vision.band_facts import BandFacts
from treadle._vision.decoding import is_stored_grey, read_image
from treadle._vision.measuring import evenly_spaced, measure_images
from treadle._vision.own_type_readers import PillowPhotoDecoder, read_any_type
from treadle._vision.parallel import map_catching_data_errors
from treadle._vision.range_check import RangeCheck, in_the_same_units, learn_range_check
from treadle._vision.ranges import scale_of
from treadle._vision.raster import Raster
from treadle._vision.resizing import resized, scaled_size, shrunk, with_shorter_side
from treadle.errors import DataError

_IMAGES_THAT_TELL_THE_TYPE = 15
_REMEDY = "Save every image in the same way."


@dataclass(init=False, unsafe_hash=True)  # `ImageCache` knows a decoder by its fields
class ImageDecoder:
    """Decodes a file to uint8 of shape (height, width, bands), on the scale of the training images.

    An image whose type, bands or values are not like theirs is refused with a `DataError`.

    Args:
        facts: They hold what `learn_bands` returned.
        scale: The factor by which images are resized.
    """

    _reader: "BandReader"
    _scale: float

    def __init__(self, facts: BandFacts, scale: float = 1.0) -> None:
        self._reader = BandReader.from_facts(facts)
        self._scale = scale

    @classmethod
    def for_photos(cls, facts: BandFacts, limit: int | tuple[int, int]) -> Callable[[Path], np.ndarray]:
        """Return a decoder for `ImageCache` that shrinks large images, and decodes large JPEGs faster.

        Args:
            facts: If they lack what `learn_bands` returns, as with `reader=pillow`, each file is read by its own type.
            limit: The longest that the shorter side may be. Or the greatest width and height, to which each side is
                shrunk on its own.
        """
        reader = BandReader.from_facts(facts) if "value_type" in facts else None
        if not isinstance(limit, int):
            return MaxSizeDecoder(reader or PillowPhotoDecoder(max(limit)), limit)
        if reader:
            return ShorterSideDecoder(reader, limit)
        return PillowPhotoDecoder(limit, filtered=facts["shrinking"] == "filtered")

    def __call__(self, path: Path) -> np.ndarray:
        """Return an image as uint8, resized by `scale`.

        Args:
            path: The file.
        """
        reader = self._reader
        pixels = reader.read_pixels(path) if reader.value_type else read_any_type(path, reader.num_bands, reader.ranges)
        return resized(pixels, scaled_size(pixels.shape[1::-1], self._scale))


@dataclass(frozen=True)
class BandReader:
    """Reads a file at its own size, and refuses one that is not like the training images.

    Args:
        num_bands: How many bands the model takes. One grey band counts as three.
        ranges: For each band, the values that become evenly spaced levels from 0 to 255. None for uint8.
        value_type: Such as `uint16`, or `float` for any size of float. None if the run has not recorded it.
        is_grey: Whether every training image has one band.
        range_check: What an image's values must be like. With None, any are taken.
    """

    num_bands: int
    ranges: tuple[tuple[float, ...], ...] | None
    value_type: str | None
    is_grey: bool
    range_check: RangeCheck | None

    @classmethod
    def from_facts(cls, facts: BandFacts) -> "BandReader":
        """Return the reader that a run's facts describe."""
        accepted = facts.get("accepted")
        return cls(
            num_bands=facts["bands"],
            ranges=tuple(map(tuple, facts["ranges"])) if facts["ranges"] else None,
            value_type=facts.get("value_type"),
            is_grey=facts.get("is_grey", False),
            range_check=RangeCheck.from_stored(accepted) if accepted else None,
        )

    def read_pixels(self, path: Path, at_least: tuple[int, int] | None = None) -> np.ndarray:
        """Return an image as uint8.

        Args:
            path: The file.
            at_least: The least width and height that will do, which lets a JPEG decode faster. None for the full size.
        """
        raster = self.read_raster(path, at_least)
        if self.range_check and (mismatch := self.range_check.describe_mismatch(raster)):
            raise DataError(
                f"{path} is outside the range of the training images: {mismatch}. Save every image in the same "
                "units, or pass check_range=false if they are."
            )
        return raster.as_bytes(self.ranges)

    def read_raster(self, path: Path, at_least: tuple[int, int] | None = None) -> Raster:
        """Return an image's exact values. Raise `DataError` unless they have the training images' type and bands.

        Args:
            path: The file.
            at_least: The least width and height that will do, which lets a JPEG decode faster. None for the full size.
        """
        raster = read_image(path, at_least)
        if _value_type(raster) != self.value_type:
            raise DataError(
                f"{path} holds values of the type {_describe_type(_value_type(raster))}, and the training images of "
                f"{_describe_type(self.value_type)}. {_REMEDY}"
            )
        if self.num_bands != 3 and raster.num_bands == self.num_bands - 1:  # a band may look like alpha in one image
            raster = raster.with_alpha_as_band()
        if not self._takes(raster.num_bands):
            expected = 1 if self.is_grey else self.num_bands
            raise DataError(
                f"{path} has {raster.num_bands} band(s), and the training images have {expected}. {_REMEDY}"
            )
        if self.is_grey and raster.num_bands == 3:
            if _has_colour(raster.values):
                raise DataError(f"{path} has 3 bands of colour, and the training images 1 of grey. {_REMEDY}")
            return replace(raster, values=raster.values[..., 1:2])
        return raster

    def _takes(self, num_bands: int) -> bool:
        if num_bands == 1:  # a grey photo may be among colour ones
            return self.num_bands == 3 and (self.is_grey or self.value_type == "uint8")
        return num_bands == self.num_bands


@dataclass(frozen=True)
class ShorterSideDecoder:
    """Decodes a file, and shrinks it in proportion.

    Args:
        bands: Reads the file.
        side: The shorter side is shrunk to at most this.
    """

    bands: BandReader
    side: int

    def __call__(self, path: Path) -> np.ndarray:
        pixels = self.bands.read_pixels(path, (self.side, self.side))
        return shrunk(pixels, with_shorter_side(pixels.shape[1::-1], self.side))


@dataclass(frozen=True)
class MaxSizeDecoder:
    """Decodes a file, and shrinks its width and its height each on its own.

    Args:
        reader: Reads the file.
        size: The greatest width and height.
    """

    reader: BandReader | PillowPhotoDecoder
    size: tuple[int, int]

    def __call__(self, path: Path) -> np.ndarray:
        reader = self.reader
        pixels = reader.read_pixels(path, self.size) if isinstance(reader, BandReader) else reader(path)
        height, width = pixels.shape[:2]
        return shrunk(pixels, (min(width, self.size[0]), min(height, self.size[1])))


def learn_bands(paths: Sequence[Path]) -> BandFacts:
    """Return the facts for `ImageDecoder`: the type and bands of most of the images, and their one scale.

    The scale is learnt because a set, such as a thermal one, may use only a sliver of its type's range.

    Args:
        paths: The training images. Those that cannot be read are passed over.
    """
    sampled = evenly_spaced(paths, _IMAGES_THAT_TELL_THE_TYPE)
    layouts = Counter(
        result for result in map_catching_data_errors(_type_and_bands, sampled) if not isinstance(result, DataError)
    )
    value_type, num_bands = layouts.most_common(1)[0][0] if layouts else ("uint8", 3)
    facts: BandFacts = {
        "bands": 3 if num_bands == 1 else num_bands,
        "value_type": value_type,
        "is_grey": num_bands == 1 and (value_type != "uint8" or _are_all_grey(paths)),
        "ranges": None,
        "accepted": None,
    }
    if value_type != "uint8":
        read = BandReader.from_facts(facts).read_raster
        images = measure_images(paths, read) or measure_images(sampled, read)
        images = in_the_same_units(images)  # one in other units would flatten the rest
        facts["ranges"] = scale_of(images)
        facts["accepted"] = learn_range_check(images)
    return facts


def learn_ranges(paths: Sequence[Path], facts: BandFacts) -> list[list[float]] | None:
    """Return the scale alone, learnt anew: `learn_bands` is called before it is known which images are held out.

    Args:
        paths: The images of the training split.
        facts: They hold what `learn_bands` returned.
    """
    images = measure_images(paths, BandReader.from_facts(facts).read_raster)
    return scale_of(images) if images else facts["ranges"]


def _type_and_bands(path: Path) -> tuple[str, int]:
    raster = read_image(path, (64, 64))
    return _value_type(raster), raster.num_bands


def _value_type(raster: Raster) -> str:
    return "float" if raster.values.dtype.kind == "f" else raster.values.dtype.name


def _describe_type(value_type: str | None) -> str:
    bits = "".join(filter(str.isdigit, value_type or ""))
    return f"{value_type} ({bits} bits)" if bits else str(value_type)


def _are_all_grey(paths: Sequence[Path]) -> bool:
    for path in paths:
        with suppress(DataError):  # reported when every file is opened
            if not is_stored_grey(path):
                return False
    return True


def _has_colour(values: np.ndarray) -> bool:
    """Grey that was saved as RGB has none. Of 8 bits, a slight tint or a coloured caption does not count either."""
    some_rows = values[:: len(values) // 256 + 1]
    spread = np.ptp(some_rows, axis=2)
    if values.dtype == np.uint8:
        return bool(np.mean(spread > 16) > 0.05)
    return bool((spread > 0).any())
