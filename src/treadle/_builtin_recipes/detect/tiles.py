"""Running the detector over an image of any size, in overlapping tiles whose maps are joined into one.

Boxes are read from the joined maps, so an object on a seam is found once.
"""

import math
from itertools import pairwise, product
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from treadle.vision.networks import MapNetwork
from treadle.vision.warp import FILL_GREY

from .decoding import mirrored
from .network import STRIDE

_UNIT = MapNetwork.SIZE_MULTIPLE
_MIN_OVERLAP = 64


class _Span(NamedTuple):
    """Where a tile lies along one side of the image."""

    pixels: slice
    own_cells: slice
    """The cells of the whole map that are nearer to the middle of this tile than of another."""
    own_cells_in_tile: slice


def maps_of_batch(model: nn.Module, images: Tensor, *, flip_test: bool) -> Tensor:
    """Return the maps of images that need neither tiles nor padding."""
    maps = model(images)
    if flip_test:
        return (maps + mirrored(model(images.flip(2)))) / 2
    return maps


def maps_of_image(model: nn.Module, image: Tensor, window: int, object_side: float, *, flip_test: bool) -> Tensor:
    """Return the maps (channels, rows, columns) of an image (height, width, bands).

    Tiles overlap by `object_side`, so the cell at such an object's centre sees all of it. They are no larger than
    `window`, unless that is less than twice the overlap.
    """
    height, width = image.shape[:2]
    overlap = max(math.ceil(object_side / _UNIT) * _UNIT, _MIN_OVERLAP)
    window = max(window, 2 * overlap)
    row_spans = _spans(height, window, overlap)
    column_spans = _spans(width, window, overlap)
    joined = None
    for rows, columns in product(row_spans, column_spans):
        tile = image[rows.pixels, columns.pixels]
        tile = pad(tile, (0, 0, 0, -tile.shape[1] % _UNIT, 0, -tile.shape[0] % _UNIT), value=FILL_GREY)
        maps = maps_of_batch(model, tile[None], flip_test=flip_test)[0]
        if joined is None:
            joined = torch.empty(len(maps), row_spans[-1].own_cells.stop, column_spans[-1].own_cells.stop).to(maps)
        joined[:, rows.own_cells, columns.own_cells] = maps[:, rows.own_cells_in_tile, columns.own_cells_in_tile]
    assert joined is not None
    return joined


def _spans(length: int, window: int, overlap: int) -> list[_Span]:
    """Return the fewest tiles that cover a side, as small as their number allows."""
    length += -length % _UNIT
    count = max(1, math.ceil((length - overlap) / (window - overlap)))
    side = math.ceil((length + (count - 1) * overlap) / count / _UNIT) * _UNIT
    starts = [(length - side) // _UNIT * index // max(count - 1, 1) * _UNIT for index in range(count)]
    seams = [0, *((first + side + second) // 2 for first, second in pairwise(starts)), length]
    return [
        _Span(
            slice(start, start + side),
            slice(begin // STRIDE, end // STRIDE),
            slice((begin - start) // STRIDE, (end - start) // STRIDE),
        )
        for start, (begin, end) in zip(starts, pairwise(seams), strict=True)
    ]
