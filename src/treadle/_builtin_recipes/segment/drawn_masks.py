"""A mask that is given as shapes, and burning it into pixels."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from treadle.errors import DataError
from treadle.vision.annotations import Box, RunLengths, Shape
from treadle.vision.drawing import Colour

_STEPS_IN_A_PIXEL = 256
"""Coordinates are rounded for the digest, since another PROJ may reproject them with other last digits."""


@dataclass(eq=False)
class ShapeSource:
    """What the files of one data set say about all of their shapes."""

    description: str
    """Such as `fields.shp` or `12 files of LabelMe`."""
    is_exhaustive: bool
    """Whether every object seems to be drawn, so that the rest is background."""
    reason: str
    """Why it seems so, as words that follow "since"."""
    ids: Mapping[str, int] = field(default_factory=dict)
    colours: Mapping[str, Colour] = field(default_factory=dict)
    is_on_map: bool = False
    is_unnamed: bool = False
    """Whether the files name no class, so that the shapes' one label is made up."""
    findings: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class DrawnMask:
    """The shapes on one image. What a shape without a label covers is unlabelled."""

    source: ShapeSource
    shapes: Sequence[Shape]
    """From the back to the front."""
    size: tuple[int, int] | None = None
    """The width and the height of the image that they were drawn on, if that is known."""
    splits: Mapping[Shape, str] = field(default_factory=dict)
    """Those that the data gives to single shapes."""
    shared_ground: Mapping[str, Shape] = field(default_factory=dict)
    """By the name of each other image that overlaps this one on the map, its outline."""
    shared_shapes: Mapping[Shape, Sequence[str]] = field(default_factory=dict)
    """For each shape that reaches several images, their names."""

    @cached_property
    def label_counts(self) -> Counter[str]:
        return Counter(shape.label for shape in self.shapes if shape.label is not None)

    @cached_property
    def digest(self) -> str:
        """A hash of all that the burnt pixels depend on."""
        digest = hashlib.sha256()
        for shape in self.shapes:
            digest.update(ascii((shape.label, len(shape.parts))).encode())
            for part in shape.parts:
                if isinstance(part, RunLengths):
                    arrays: Iterable[np.ndarray] = [np.array([*part.size, *part.corner, part.by_columns]), part.counts]
                else:
                    arrays = (part.outline() if isinstance(part, Box) else part).rings
                for array in arrays:
                    digest.update(np.append(array * _STEPS_IN_A_PIXEL, array.size).round().astype("<i8").tobytes())
        return digest.hexdigest()[:16]

    def without(self, hidden: Collection[Shape]) -> "DrawnMask":
        """Return it with these shapes as unlabelled. They still cover what lies behind them."""
        shapes = [replace(shape, label=None) if shape in hidden else shape for shape in self.shapes]
        return replace(self, shapes=shapes)


def back_to_front(shapes: Iterable[Shape]) -> list[Shape]:
    """Return the shapes in the order of painting. Where the file has no order, the smaller is in front."""

    def depth(shape: Shape) -> tuple[bool, int, float]:
        return shape.label is not None, shape.z_order, -round(shape.area(), 2)

    return sorted(shapes, key=depth)


def burn(canvas: np.ndarray, shapes: Sequence[Shape], values: Iterable[int], path: Path) -> np.ndarray:
    """Give each pixel of `canvas` the value of the last shape that covers its centre. Errors name `path`."""
    height, width = canvas.shape
    for shape, value in zip(shapes, values, strict=True):
        for part in shape.parts:
            try:
                window, inside = part.patch((width, height))
            except ValueError as error:
                raise DataError(f"{path}: {error}.") from None
            canvas[window][inside] = value
    return canvas
