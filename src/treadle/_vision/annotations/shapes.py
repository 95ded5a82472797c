"""What every reader of annotations returns."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from treadle._vision.annotations.geometry import Bounds, Box, Geometry, Size

Colour = tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Shape:
    """One object or region that was drawn on an image.

    Args:
        label: Its class's name, or None if it was given none.
        parts: It covers their union. An object that has only a `box` has none.
        box: The bounding box that the file states beside the parts, as COCO does.
        is_crowd: Whether it is a crowd of objects that were not told apart.
        z_order: Where shapes overlap, the higher is in front.
        is_difficult: Whether it is marked as one that need not be found.
        stated_area: The area that the file states, in pixels.
    """

    label: str | None
    parts: tuple[Geometry, ...]
    box: Box | None = None
    is_crowd: bool = False
    z_order: int = 0
    is_difficult: bool = False
    stated_area: float | None = None

    def area(self) -> float:
        """Return the sum of its parts' areas, in pixels."""
        return sum(part.area() for part in self.parts)

    def bounds(self) -> Bounds:
        """Return the left, top, right and bottom of its parts, or else of its box."""
        if not self.parts and self.box:
            return self.box.bounds()
        lefts, tops, rights, bottoms = zip(*(part.bounds() for part in self.parts), strict=True)
        return min(lefts), min(tops), max(rights), max(bottoms)


@dataclass(frozen=True)
class AnnotatedImage:
    """An image that somebody has labelled. If it has no shapes, they found nothing in it.

    Args:
        name: Its path as the file gives it, which may be from another machine.
        size: The width and height that the file states, if it does.
        shapes: In the file's order.
        subset: Such as `Train`, if the file says.
        id: Its id in a COCO file.
        video: The id or the name of the video that it is a frame of, if the file says.
        frame: Its number in that video, from 0, if it has no file name of its own.
    """

    name: str
    size: Size | None
    shapes: list[Shape] = field(default_factory=list)
    subset: str | None = None
    id: int | str | None = None
    video: str | None = None
    frame: int | None = None


@dataclass(frozen=True)
class Annotations:
    """The content of one file from a labelling tool.

    Args:
        path: The file.
        format: `COCO`, `LabelMe`, `CVAT`, `Label Studio` or `VOC`.
        images: In the file's order.
        ids: The classes' numbers by their names, if the file numbers them.
        colours: The classes' red, green and blue by their names, if the file has them.
        left_out: How many entries of each kind have no area, such as points and lines.
    """

    path: Path
    format: str
    images: list[AnnotatedImage] = field(default_factory=list)
    ids: dict[str, int] = field(default_factory=dict)
    colours: dict[str, Colour] = field(default_factory=dict)
    left_out: Counter[str] = field(default_factory=Counter)
