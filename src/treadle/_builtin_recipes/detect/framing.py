"""Telling photos from surveys, which are resized in different ways.

A larger photo shows the same scene in more detail. A larger survey, such as a mosaic, shows more objects of the same
size. The training images decide which a run expects, and a new file that looks like the other kind is refused.
"""

import math
import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from treadle.errors import DataError
from treadle.vision.decoding import map_catching_data_errors, upright_size
from treadle.vision.maps import may_have_place
from treadle.vision.warp import Size

from .facts import DetectFacts
from .scene import Scene
from .settings import DetectSettings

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
_MIN_IMAGES_FOR_SLOPE = 8
_NUM_PROBED_FILES = 10
_SLIGHT_FACTOR = 1.5
"""The training's zoom covers about this change in the objects' size."""
_LARGE_FACTOR = 2.5


def are_surveys(scenes: Sequence[Scene], sizes: Mapping[Path, Size]) -> bool:
    """Return whether the training images' files, names or labels show that they are surveys, or parts of one."""
    if any(path.suffix.lower() in _SURVEY_SUFFIXES for path in sizes):
        return True
    if any(scene.has_poses for scene in scenes):
        return False
    if len(sizes) == 1 or any(map(may_have_place, list(sizes)[:_NUM_PROBED_FILES])):
        return True
    width, height = _tile_size(sizes) or (0, 1)
    if width == height and any(_TILE_NAME.search(scene.name) for scene in scenes):
        return True
    return _objects_keep_their_size(scenes, sizes)


def learn_framing(scenes: Sequence[Scene], sizes: Mapping[Path, Size], *, keeps_scale: bool) -> DetectFacts:
    """Return the facts for `check_framing`."""
    are_frames = any(scene.has_poses for scene in scenes)
    has_camera = any(map(_has_camera_name, list(sizes)[:_NUM_PROBED_FILES]))
    may_be_tiles = keeps_scale or (_tile_size(sizes) is not None and not are_frames and not has_camera)
    counts = Counter(round(max(size) / min(size), 2) for size in sizes.values())
    aspects = {aspect for aspect, count in counts.items() if count >= _MIN_SHARE_OF_ASPECT * len(sizes)}
    sides = [max(size) for size in sizes.values()]
    # Objects are lost sooner when they shrink than when they grow.
    if keeps_scale:
        aspects.discard(1)
        usual_sides = [min(sides) / _SLIGHT_FACTOR, max(sides) * _LARGE_FACTOR]
    elif may_be_tiles:
        aspects = (aspects - {1}) | {_VIDEO_ASPECT}
        usual_sides = [min(sides) / _LARGE_FACTOR, max(sides) * _SLIGHT_FACTOR]
    else:
        aspects.update(_CAMERA_ASPECTS)
        usual_sides = [0, max(sides) * _LARGE_FACTOR]
    return {"usual_sides": list(map(round, usual_sides)), "photo_aspects": sorted(aspects)}


def check_framing(scenes: Sequence[Scene], facts: DetectFacts, settings: DetectSettings) -> None:
    """Raise a `DataError` if an image has an unusual size, and may be of another kind than the training images.

    It reads only headers. A video's frames pass, and so do files that cannot be read, which others report.
    """
    if settings.scale or settings.long_side:
        return
    paths = [scene.image for scene in scenes if not scene.frame_kind and scene.image.is_file()]
    least, most = facts["usual_sides"]
    expects_photos = bool(facts["input_size"])
    for path, size in zip(paths, map_catching_data_errors(upright_size, paths), strict=True):
        if isinstance(size, DataError) or least <= max(size) <= most:
            continue
        if _is_photo(path, size, facts["photo_aspects"]) != expects_photos:
            side = facts["typical_side"]
            raise DataError(
                f"{path} is {max(size):,} pixels long, and the training images were {side:,}. If its objects are as "
                f"many pixels across as theirs, as in a mosaic and its tiles, give scale={facts['scale']:.3g}. If it "
                f"shows such a scene at another resolution, give long_side={round(side * facts['scale'])}."
            )


def _is_photo(path: Path, size: Size, photo_aspects: Sequence[float]) -> bool:
    """Return whether a file shows signs of being a whole photo."""
    aspect = max(size) / min(size)
    if may_have_place(path):
        return False
    if max(size) > _MAX_PHOTO_SIDE:
        return _is_among(aspect, _CAMERA_ASPECTS) and _has_camera_name(path)
    if aspect <= _MAX_PHOTO_ASPECT and _has_camera_name(path):
        return True
    return path.suffix.lower() not in _SURVEY_SUFFIXES and _is_among(aspect, photo_aspects)


def _is_among(aspect: float, aspects: Sequence[float]) -> bool:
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


def _tile_size(sizes: Mapping[Path, Size]) -> Size | None:
    """Return the size that many images have and none exceeds, if there is one. Tiles on a mosaic's edge are smaller."""
    width, height = np.max(list(sizes.values()), axis=0).tolist()
    num_full = sum(size == (width, height) for size in sizes.values())
    return (width, height) if num_full >= _MIN_SHARE_OF_FULL_TILES * len(sizes) else None


def _objects_keep_their_size(scenes: Sequence[Scene], sizes: Mapping[Path, Size]) -> bool:
    """Return whether the objects clearly do not grow with their images. In logs, photos have the slope 1, surveys 0."""
    points = []
    for scene in scenes:
        if bounds := [box.bounds for box in scene.boxes if box.kind == "object"]:
            object_side = np.median(np.diff(np.reshape(bounds, (-1, 2, 2)), axis=1).max(2))
            points.append((max(sizes[scene.image]), object_side))
    image_sides, object_sides = np.log(points).T
    if len(points) < _MIN_IMAGES_FOR_SLOPE or np.ptp(image_sides) < math.log(_SLIGHT_FACTOR):
        return False
    (slope, _), covariance = np.polyfit(image_sides, object_sides, 1, cov=True)
    return bool(abs(slope) + 3 * math.sqrt(covariance[0, 0]) < 0.5)
