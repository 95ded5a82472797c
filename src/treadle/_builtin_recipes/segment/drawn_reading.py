"""The class of each pixel of an image whose labels are shapes, through the cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from treadle.errors import DataError
from treadle.recipes.outputs import brief_list
from treadle.vision import ImageCache
from treadle.vision.decoding import no_data_pixels, upright_size

from .drawn_classes import class_of_label, class_outside
from .drawn_masks import DrawnMask, burn
from .facts import SegmentFacts
from .masks import IGNORED, MaskOptions
from .pair import Pair
from .settings import SegmentSettings


@dataclass(frozen=True)
class _Burner:
    """Burns shapes onto the grid of the image that it is called with. Where that has no data, pixels are ignored."""

    mask: DrawnMask = field(compare=False, repr=False)
    path: Path = field(compare=False, repr=False)
    digest: str
    stated_size: tuple[int, int] | None
    classes: tuple[tuple[str, int], ...]
    outside: int
    heeds_no_data: bool

    def __call__(self, image: Path) -> np.ndarray:
        width, height = upright_size(image)
        if self.stated_size and self.stated_size != (width, height):
            is_turned = self.stated_size == (height, width)
            hint = "Was it drawn without the image's EXIF rotation?" if is_turned else "Was the image resized since?"
            raise DataError(
                f"{self.path} is for an image of {self.stated_size[0]} x {self.stated_size[1]}, "
                f"but {image} is {width} x {height}. {hint}"
            )
        class_of: Mapping[str | None, int] = {None: IGNORED, **dict(self.classes)}
        canvas = np.full((height, width), self.outside, np.uint8)
        burn(canvas, self.mask.shapes, [class_of[shape.label] for shape in self.mask.shapes], self.path)
        if self.heeds_no_data and (missing := no_data_pixels(image)) is not None:
            canvas[missing] = IGNORED
        return canvas


def drawn_classes(pair: Pair, cache: ImageCache, facts: SegmentFacts, settings: SegmentSettings) -> np.ndarray:
    """Return the class of each of a sample's pixels, as uint8 of shape (height, width)."""
    mask = pair.drawn
    assert mask
    classes = []
    for label in sorted(mask.label_counts):
        index = class_of_label(label, mask, facts)
        if index is None and settings.unknown != "ignore":
            raise DataError(f"{pair.mask} has the class {label!r}, which is none of {brief_list(facts['classes'])}.")
        classes.append((label, IGNORED if index is None else index))
    outside = class_outside(mask, facts, settings)
    heeds_no_data = MaskOptions.of(settings).heeds_image_no_data
    burner = _Burner(mask, pair.mask, mask.digest, mask.size, tuple(classes), outside, heeds_no_data)
    window = pair.cut(cache.get(pair.image, burner))
    return window if pair.margins is None else _without_margins(window, pair.margins)


def _without_margins(classes: np.ndarray, margins: Sequence[int]) -> np.ndarray:
    left, top, right, bottom = margins
    height, width = classes.shape
    middle = classes[top : height - bottom, left : width - right]
    return np.pad(middle, ((top, bottom), (left, right)), constant_values=IGNORED)
