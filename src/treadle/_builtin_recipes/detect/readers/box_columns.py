"""Finding the columns of a table that hold boxes, and what their numbers mean."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from treadle.errors import DataError
from treadle.recipes.tables import Coordinates, Row, Table, column_key

from ..label_settings import BoxLabelSettings, BoxLayout

_WIDTH_AND_HEIGHT = ("w h", "width height")
_FIRST_CORNERS = ("xmin ymin", "minx miny", "left top", "x1 y1", "x0 y0", "xtl ytl")
_CENTRES = ("xcenter ycenter", "xcentre ycentre", "centerx centery", "centrex centrey", "cx cy", "xc yc")
_CORNERS = (
    *("xmin ymin xmax ymax", "minx miny maxx maxy", "left top right bottom", "x0 y0 x1 y1", "x1 y1 x2 y2"),
    "xtl ytl xbr ybr",
)
_LAYOUTS: dict[str, BoxLayout | None] = {
    **dict.fromkeys(_CORNERS, "xyxy"),
    **{f"{corner} {size}": "xywh" for corner in _FIRST_CORNERS for size in _WIDTH_AND_HEIGHT},
    **{f"{centre} {size}": "cxcywh" for centre in _CENTRES for size in _WIDTH_AND_HEIGHT},
    **{f"x y {size}": None for size in _WIDTH_AND_HEIGHT},
    "x y x2 y2": "xyxy",
}
"""By their headings, what four columns mean. `x` and `y` may be a corner or the centre."""
_ONE_CELL = ("bbox", "box", "boundingbox")
_MAKESENSE = {"labelname", "bboxx", "bboxy", "bboxwidth", "bboxheight", "imagename"}
"""The headings of makesense.ai, whose `x` and `y` are a corner."""
_PREFIX = re.compile(r"^(bbox|boundingbox|box|bb)(?=.)")
_LAYOUT_CHOICES = (
    "Give box_layout=xyxy for two corners, xywh for the top left corner and the size, cxcywh for the centre and the "
    "size, or yxyx."
)
_LARGEST_SHARE = 1.5
_MIN_BOXES_FOR_PERCENT = 10


@dataclass(frozen=True)
class BoxColumns:
    """Where a table has its boxes.

    Args:
        indices: Four columns, or one whose cells hold four numbers.
        layout: What the headings say that those are, or None if they leave it open.
    """

    indices: Sequence[int]
    layout: BoxLayout | None = None

    def corners(self, table: Table, settings: BoxLabelSettings) -> np.ndarray:
        """Return each row's left, top, right and bottom, in the table's unit. A row without a box has NaN."""
        numbers = self._numbers(table)
        layout = settings.box_layout or self.layout
        if layout is None:
            headings = ", ".join(table.header[index] for index in self.indices)
            raise DataError(f"{table.path}: it is unclear what the numbers in {headings} are. {_LAYOUT_CHOICES}")
        first, second = numbers[:, :2], numbers[:, 2:]
        if layout == "xywh":
            return np.hstack([first, first + second])
        if layout == "cxcywh":
            return np.hstack([first - second / 2, first + second / 2])
        num_reversed = (second < first).any(1).sum()
        if not settings.box_layout and num_reversed > max(1, len(numbers) / 10):
            raise DataError(
                f"{table.path}: in {num_reversed:,} rows the second corner comes before the first, so it may be a "
                f"size. {_LAYOUT_CHOICES}"
            )
        corners = np.hstack([np.minimum(first, second), np.maximum(first, second)])
        return corners[:, [1, 0, 3, 2]] if layout == "yxyx" else corners

    def _numbers(self, table: Table) -> np.ndarray:
        rows, columns = table.rows, self.indices
        if len(columns) == 1:
            rows = [Row(row.line, re.findall(r"[^][()\s,;]+", row.cell(columns[0]))) for row in rows]
            columns = range(4)
        coordinates = Coordinates(table.path, rows)
        numbers = []
        for row in rows:
            box = [coordinates.at(row, column) for column in columns]
            if 0 < sum(map(math.isnan, box)) < 4 or (len(self.indices) == 1 and len(row.cells) > 4):
                raise DataError(f"{table.path}, line {row.line}: a box has four numbers. Give all of them, or none.")
            numbers.append(box if any(box) else [math.nan] * 4)  # DeepForest writes zeros for an empty image
        return np.reshape(numbers, (-1, 4))


def find_box_columns(header: Sequence[str]) -> BoxColumns | None:
    """Return the columns of boxes, or None if the row is no header of a table of boxes."""
    keys = [column_key(cell) for cell in header]
    indices = {key: index for index, key in reversed(list(enumerate(keys)))}
    indices |= {_PREFIX.sub("", key): index for key, index in indices.items() if _PREFIX.match(key)}
    for headings, layout in _LAYOUTS.items():
        if all(heading in indices for heading in headings.split()) and "x3" not in indices:
            columns = [indices[heading] for heading in headings.split()]
            return BoxColumns(columns, "xywh" if set(keys) >= _MAKESENSE else layout)
    return next((BoxColumns([keys.index(key)]) for key in _ONE_CELL if key in keys), None)


def in_pixels(corners: np.ndarray, sizes: np.ndarray, table: Table, settings: BoxLabelSettings) -> np.ndarray:
    """Return the corners in pixels. `sizes` has the width and the height of each row's image, or NaN."""
    units = settings.box_units
    sides = np.tile(sizes, 2)
    has_box = ~np.isnan(corners + sides).any(1)
    if units is None and has_box.any():
        numbers = corners[has_box]
        has_fractions = (numbers != numbers.round()).any()
        if numbers.max() <= _LARGEST_SHARE:
            units = "shares"
        elif has_fractions and len(numbers) >= _MIN_BOXES_FOR_PERCENT and numbers.max() <= 101 < np.nanmin(sizes) / 2:
            raise DataError(
                f"{table.path}: no number of a box is over 100, though the images are far larger. Give "
                "box_units=percent or box_units=pixels."
            )
    if units == "shares":
        return corners * sides
    return corners * sides / 100 if units == "percent" else corners
