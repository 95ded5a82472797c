"""Polygons, boxes and run-length masks, and the pixels that each covers.

Coordinates are pixels of the upright image, whose top left corner is (0, 0). The first pixel's centre is (0.5, 0.5).
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from treadle._vision.read_errors import MAX_PIXELS

Size = tuple[int, int]
"""Width and height."""
Bounds = tuple[float, float, float, float]
"""Left, top, right and bottom."""

MAX_COORDINATE = 1e12
MAX_CROSSINGS = 20_000_000
"""Of one polygon's edges with the rows of an image. Each takes about 50 bytes while the polygon is filled."""

_ELLIPSE_CORNERS = 256


class Patch(NamedTuple):
    """The pixels that a geometry covers, as in `image[patch.window][patch.inside] = 1`.

    Args:
        window: Rows and columns of the image.
        inside: Booleans of the window's shape.
    """

    window: tuple[slice, slice]
    inside: np.ndarray


_NO_PIXELS = Patch((slice(0, 0), slice(0, 0)), np.zeros((0, 0), bool))


@dataclass(frozen=True, eq=False)
class Polygon:
    """An outline with its holes. A point is inside if an odd number of the rings go round it.

    Args:
        rings: Each is x and y, of shape (corners, 2). The first is the outline.
    """

    rings: tuple[np.ndarray, ...]

    def bounds(self) -> Bounds:
        left, top = self.rings[0].min(0).tolist()
        right, bottom = self.rings[0].max(0).tolist()
        return left, top, right, bottom

    def area(self) -> float:
        outline, *holes = map(_ring_area, self.rings)
        return outline - sum(holes)

    def patch(self, size: Size) -> Patch:
        """Return the pixels whose centres are inside. As in GDAL, a centre on a right edge is, and on a left one not.

        Args:
            size: The image's width and height.
        """
        width, height = size
        starts = np.concatenate(self.rings)
        ends = np.concatenate([np.roll(ring, -1, 0) for ring in self.rings])
        is_upward = (starts[:, 1] > ends[:, 1])[:, None]
        tops = np.where(is_upward, ends, starts)  # so that two polygons which share an edge round it alike
        bottoms = np.where(is_upward, starts, ends)
        first_rows = np.ceil(tops[:, 1] - 0.5).clip(0, height).astype(np.int64)
        row_counts = np.ceil(bottoms[:, 1] - 0.5).clip(0, height).astype(np.int64) - first_rows
        num_crossings = int(row_counts.sum())
        if not num_crossings:
            return _NO_PIXELS
        if num_crossings > MAX_CROSSINGS:
            raise ValueError(f"a polygon crosses the image's rows over {MAX_CROSSINGS:,} times. Simplify it")

        edges = np.repeat(np.arange(len(tops)), row_counts)
        rows = np.arange(num_crossings) + (first_rows - (row_counts.cumsum() - row_counts))[edges]
        runs, rises = (bottoms - tops).T
        x = (rows + 0.5 - tops[edges, 1]) * runs[edges] / rises[edges] + tops[edges, 0]
        columns = np.floor(x + 0.5).clip(0, width).astype(np.int64)
        top, bottom = int(rows.min()), int(rows.max()) + 1
        left, right = int(columns.min()), int(columns.max())
        crossings = np.zeros((bottom - top, right - left + 1), np.uint8)
        np.bitwise_xor.at(crossings, (rows - top, columns - left), 1)
        inside = np.bitwise_xor.accumulate(crossings, 1)[:, :-1].view(bool)
        return Patch((slice(top, bottom), slice(left, right)), inside)


@dataclass(frozen=True)
class Box:
    """A rectangle.

    Args:
        left: Its edges, before it is turned.
        top: Likewise.
        right: Likewise.
        bottom: Likewise.
        degrees: How far it is turned clockwise about its centre.
    """

    left: float
    top: float
    right: float
    bottom: float
    degrees: float = 0.0

    def outline(self) -> Polygon:
        corners = np.array(
            [(self.left, self.top), (self.right, self.top), (self.right, self.bottom), (self.left, self.bottom)]
        )
        if self.degrees:
            centre = corners.mean(0)
            corners = centre + turned(corners - centre, self.degrees)
        return Polygon((corners,))

    def bounds(self) -> Bounds:
        return self.outline().bounds()

    def area(self) -> float:
        return (self.right - self.left) * (self.bottom - self.top)

    def patch(self, size: Size) -> Patch:
        """Return the pixels whose centres are inside.

        Args:
            size: The image's width and height.
        """
        return self.outline().patch(size)


@dataclass(frozen=True, eq=False)
class RunLengths:
    """A run-length encoded (RLE) mask over a rectangle of the image.

    Args:
        counts: The lengths of the runs, which are outside and inside in turn.
        size: The rectangle's width and height.
        corner: Its left and top.
        by_columns: Whether the runs go down the columns, as COCO's do, and not along the rows.
    """

    counts: np.ndarray
    size: Size
    corner: tuple[int, int] = (0, 0)
    by_columns: bool = False

    def __post_init__(self) -> None:
        width, height = self.size
        if min(width, height) < 1 or width * height > MAX_PIXELS:
            raise ValueError(f"its mask is {width:,} x {height:,}, and must have 1 to {MAX_PIXELS:,} pixels")
        are_in_range = ((self.counts >= 0) & (self.counts <= MAX_PIXELS)).all()
        if not are_in_range or self.counts.sum() != width * height:
            raise ValueError(f"the runs of its mask do not add up to {width:,} x {height:,} pixels")

    def bounds(self) -> Bounds:
        left, top = self.corner
        inside = self._decoded()
        columns = np.flatnonzero(inside.any(0)).tolist()
        rows = np.flatnonzero(inside.any(1)).tolist()
        if not rows:
            return left, top, left, top
        return left + columns[0], top + rows[0], left + columns[-1] + 1, top + rows[-1] + 1

    def area(self) -> float:
        return float(self.counts[1::2].sum())

    def patch(self, size: Size) -> Patch:
        """Return its pixels.

        Args:
            size: The image's width and height.
        """
        x, y = self.corner
        left, right = max(x, 0), min(x + self.size[0], size[0])
        top, bottom = max(y, 0), min(y + self.size[1], size[1])
        if left >= right or top >= bottom:
            return _NO_PIXELS
        inside = self._decoded()[top - y : bottom - y, left - x : right - x]
        return Patch((slice(top, bottom), slice(left, right)), inside)

    def _decoded(self) -> np.ndarray:
        pixels = np.repeat(np.arange(len(self.counts)) % 2 == 1, self.counts)
        return pixels.reshape(self.size[::-1], order="F" if self.by_columns else "C")


Geometry = Polygon | Box | RunLengths


def checked_numbers(values: object) -> np.ndarray:
    """Return a file's coordinates as floats. Raise a `ValueError` for any that cannot be one."""
    try:
        numbers = np.array(values, np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{str(values)[:60]} is not a list of numbers") from None
    if not (np.abs(numbers) <= MAX_COORDINATE).all():
        raise ValueError(f"a coordinate is missing, not finite or over {MAX_COORDINATE:g}")
    return numbers


def checked_points(values: object) -> np.ndarray:
    """Return a list of x and y in turn, or of pairs, as an array of shape (points, 2)."""
    numbers = checked_numbers(values)
    if numbers.size % 2 or numbers.shape[1:] not in ((), (2,)):
        raise ValueError("its points are not pairs of x and y")
    return numbers.reshape(-1, 2)


def polygons_through(points: np.ndarray) -> tuple[Polygon, ...]:
    """Return the polygon with these corners, or none if they are too few."""
    return (Polygon((points,)),) if len(points) > 2 else ()


def box_around(points: np.ndarray, degrees: float = 0.0) -> Box:
    """Return the box that opposite corners span, in any order."""
    left, top = points.min(0).tolist()
    right, bottom = points.max(0).tolist()
    return Box(left, top, right, bottom, degrees)


def ellipse(centre: np.ndarray, radii: np.ndarray, degrees: float = 0.0) -> Polygon:
    """Return an ellipse, turned clockwise about its centre, as a polygon."""
    angles = np.linspace(0, 2 * math.pi, _ELLIPSE_CORNERS, endpoint=False)
    return Polygon((centre + turned(np.column_stack([np.cos(angles), np.sin(angles)]) * radii, degrees),))


def turned(points: np.ndarray, degrees: float) -> np.ndarray:
    """Return points turned about (0, 0), clockwise as an image is shown."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x, y = points.T
    return np.stack([x * cos - y * sin, x * sin + y * cos], -1)


def counts_of(is_inside: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the `counts` of `RunLengths`, from stretches of pixels that need not alternate."""
    changes = np.diff(is_inside.astype(np.int8), prepend=0) != 0
    starts = lengths.cumsum() - lengths
    return np.diff(starts[changes], prepend=0, append=lengths.sum())


def _ring_area(ring: np.ndarray) -> float:
    x, y = (ring - ring[0]).T
    return abs(float((x[:-1] * y[1:] - x[1:] * y[:-1]).sum())) / 2
