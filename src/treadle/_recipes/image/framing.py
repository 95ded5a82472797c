"""Telling photos from surveys, which are resized in different ways.

A larger photo shows the same scene in more detail. A larger survey, such as a mosaic, shows more objects of the same
size. The training images decide which a run expects, and a new file that looks like the other kind is refused.
"""

import math
import re
import statistics
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, Protocol

from PIL import ExifTags, Image

from treadle._recipes.image.samples import Sample
from treadle._vision.band_facts import BandFacts
from treadle._vision.decoding import upright_size
from treadle._vision.maps.places import may_have_place
from treadle._vision.parallel import map_catching_data_errors
from treadle._vision.video.frame_paths import is_frame
from treadle._vision.warp import Size
from treadle.errors import DataError

_SURVEY_SUFFIXES = (".tif", ".tiff", ".gtif", ".gtiff", ".geotiff", ".jp2")
_TILE_NAME = re.compile(
    r"((?<![a-z])(tile|patch)[-_ ]?[0-9]|(?<![0-9])0[-_]+[a-z]?0(?![0-9]))(?!.*\.rf\.)", re.IGNORECASE
)
"""A tile's number, or the row and the column of a grid's first tile. Roboflow's files may be photos made square."""
_DRONE_MAKERS = ("dji", "hasselblad", "autel", "parrot", "sensefly", "skydio", "yuneec")
"""Their photos are often cut into tiles for training."""
_VIDEO_ASPECT = 16 / 9
_CAMERA_ASPECTS = (4 / 3, 3 / 2, _VIDEO_ASPECT)
_MAX_PHOTO_ASPECT = 2.4
_MAX_PHOTO_SIDE = 8192
"""A longer image is stitched, unless it has both a camera's name and a camera's aspect ratio."""
_MIN_SHARE_OF_FULL_TILES = 0.25
_MIN_SHARE_OF_ASPECT = 0.1
_NUM_PROBED_FILES = 10
_SLIGHT_FACTOR = 1.5
"""The training's zoom covers about this change in the objects' size."""
_LARGE_FACTOR = 2.5


class FramingFacts(BandFacts, total=False):
    """How a run resizes images. A recipe chooses `input_size` and `scale`, and `TrainingFiles.facts` gives the rest."""

    input_size: float
    """The longer side, in pixels, to which a whole image is resized. It is 0 if images keep the scale `scale`."""
    scale: float
    """The model's pixels per pixel of a typical training image."""
    typical_side: int
    """The median of the training images' longer sides, in their files' pixels."""
    usual_sides: list[int] | None
    """The least and the greatest longer side at which no image is refused. With `None`, none is at any size."""
    photo_aspects: list[float]
    """The longer sides over the shorter ones by which a new image looks like a whole photo."""


class _Resizing(Protocol):
    """The settings by which a user overrides the facts."""

    @property
    def scale(self) -> float | None: ...
    @property
    def long_side(self) -> int | None: ...


class TrainingFiles:
    """What the training images' headers and names show of their kind.

    Args:
        samples: The training samples.
        sizes: The width and the height of each one's file.
        are_frames: Whether they are known to be frames of videos.

    Attributes:
        are_surveys: Whether they are surveys, or parts of one.
        are_squares: Whether they are squares of one size, apart from smaller ones as on a mosaic's edge.
        have_camera_name: Whether their EXIF names a camera that is no drone's.
        have_camera_aspect: Whether many have the aspect ratio 4:3, 3:2 or 16:9.
        typical_side: The median of their longer sides.
    """

    def __init__(self, samples: Sequence[Sample], sizes: Mapping[Path, Size], *, are_frames: bool = False) -> None:
        probed = list(sizes)[:_NUM_PROBED_FILES]
        self._sides = [max(size) for size in sizes.values()]
        counts = Counter(round(max(size) / min(size), 2) for size in sizes.values())
        self._aspects = {aspect for aspect, count in counts.items() if count >= _MIN_SHARE_OF_ASPECT * len(sizes)}
        width, height = map(max, zip(*sizes.values(), strict=True))
        have_one_size = list(sizes.values()).count((width, height)) >= _MIN_SHARE_OF_FULL_TILES * len(sizes)
        self.typical_side = statistics.median(self._sides)
        self.are_squares = have_one_size and width == height
        self.have_camera_name = any(map(_has_camera_name, probed))
        self.have_camera_aspect = any(_is_among(aspect, _CAMERA_ASPECTS) for aspect in self._aspects)
        self._may_be_tiles = have_one_size and not are_frames and not self.have_camera_name
        self.are_surveys = any(path.suffix.lower() in _SURVEY_SUFFIXES for path in sizes)
        if not (self.are_surveys or are_frames):
            are_named_tiles = self.are_squares and any(_TILE_NAME.search(sample.name) for sample in samples)
            self.are_surveys = len(sizes) == 1 or are_named_tiles or any(map(may_have_place, probed))

    def facts(self, kind: Literal["photos", "photos or surveys", "surveys", "tiles"]) -> FramingFacts:
        """Return the facts for `check_framing`.

        Args:
            kind: What the recipe takes the images for. A run of any but `photos` keeps its scale, and refuses a photo.
                With `tiles`, only a camera's name shows a photo. With `surveys`, so does the training images' aspect
                ratio. With `photos or surveys`, so do those of cameras.
        """
        oblong = self._aspects - {1}
        # Objects are lost sooner when they shrink than when they grow.
        shrinking, growth = _SLIGHT_FACTOR, _LARGE_FACTOR
        if kind == "photos" and self._may_be_tiles:
            aspects = {*oblong, _VIDEO_ASPECT}
            shrinking, growth = _LARGE_FACTOR, _SLIGHT_FACTOR
        elif kind == "photos":
            aspects = {*self._aspects, *_CAMERA_ASPECTS}
            shrinking = math.inf
        elif kind == "photos or surveys":
            aspects = {*oblong, *_CAMERA_ASPECTS}
            growth = _SLIGHT_FACTOR
        else:
            aspects = oblong if kind == "surveys" else set()
        return {
            "typical_side": round(self.typical_side),
            "usual_sides": [round(min(self._sides) / shrinking), round(max(self._sides) * growth)],
            "photo_aspects": sorted(aspects),
        }


def scale_for(size: Size, facts: FramingFacts, settings: _Resizing) -> float:
    """Return the factor by which an image is resized.

    Args:
        size: Its width and height.
        facts: The run's.
        settings: Their `scale` or `long_side`, if one is given, overrides the facts.
    """
    if settings.scale:
        return settings.scale
    long_side = settings.long_side or facts["input_size"]
    return long_side / max(size) if long_side else facts["scale"]


def check_framing(samples: Sequence[Sample], facts: FramingFacts, settings: _Resizing) -> None:
    """Raise a `DataError` if an image has an unusual size, and may be of another kind than the training images.

    It reads only headers. Files that cannot be read pass, since others report them.

    Args:
        samples: Those to score or to predict.
        facts: The run's.
        settings: With a `scale` or a `long_side`, every image passes.
    """
    if settings.scale or settings.long_side or not facts["usual_sides"]:
        return
    least, most = facts["usual_sides"]
    expects_photos = bool(facts["input_size"])
    paths = [sample.image for sample in samples if not (expects_photos and is_frame(sample.image))]
    for path, size in zip(paths, map_catching_data_errors(upright_size, paths), strict=True):
        if isinstance(size, DataError) or least <= max(size) <= most:
            continue
        if _is_photo(path, size, facts["photo_aspects"]) != expects_photos:
            side = facts["typical_side"]
            raise DataError(
                f"{path} is {max(size):,} pixels long, and the training images were {side:,}. If its objects are as "
                f"many pixels across as theirs, as in a mosaic and its tiles, give scale={facts['scale']:.3g}. If it "
                f"shows such a scene at another resolution, give long_side={round(side * facts['scale'])}. "
                "In Python, give either to treadle.load."
            )


def _is_photo(path: Path, size: Size, photo_aspects: Sequence[float]) -> bool:
    """Return whether a file shows signs of being a whole photo."""
    aspect = max(size) / min(size)
    if path.suffix.lower() in _SURVEY_SUFFIXES or may_have_place(path):
        return False
    if max(size) > _MAX_PHOTO_SIDE:
        return _is_among(aspect, _CAMERA_ASPECTS) and _has_camera_name(path)
    return _is_among(aspect, photo_aspects) or (aspect <= _MAX_PHOTO_ASPECT and _has_camera_name(path))


def _is_among(aspect: float, aspects: Iterable[float]) -> bool:
    return any(math.isclose(aspect, other, rel_tol=0.01) for other in aspects)


def _has_camera_name(path: Path) -> bool:
    """Return whether the EXIF names a camera that is no drone's. `getexif` would decode a whole PNG."""
    exif = Image.Exif()
    # Each of Pillow's plug-ins refuses in its own way.
    with suppress(Exception), warnings.catch_warnings(action="ignore"), Image.open(path) as picture:
        exif.load(picture.info.get("exif", b""))
        maker = exif.get(ExifTags.Base.Make, "").strip("\0 ").casefold()
        return bool(maker) and not maker.startswith(_DRONE_MAKERS)
    return False
