"""From the detector's maps to boxes, and non-maximum suppression (NMS) with no limit on their number."""

import math
from itertools import product

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from .network import FIRST_CLASS, NUM_SIDES, OBJECTNESS, STRIDE
from .tensors import CONFIDENCE

MIN_CONFIDENCE = 0.01

_MAX_LOG_DISTANCE = 8.0
_BLOCK_CELLS = 128
_BLOCK_MARGIN_CELLS = 24


def boxes_at(sides: Tensor, columns: Tensor, rows: Tensor) -> Tensor:
    """Return the boxes (..., 4) that some cells predict, from their first four channels (..., 4).

    A channel is the logarithm of the distance, in cells, from the cell's far edge to the box's side. So a cell can
    predict a box that is smaller than itself.
    """
    distances = sides.clamp(max=_MAX_LOG_DISTANCE).exp()
    left, top, right, bottom = distances.unbind(-1)
    return torch.stack([columns + 1 - left, rows + 1 - top, columns + right, rows + bottom], -1) * STRIDE


def sides_for(boxes: Tensor, columns: Tensor, rows: Tensor) -> Tensor:
    """Return the distances whose logarithms `boxes_at` turns into these boxes. They are positive in a box's cells."""
    left, top, right, bottom = (boxes / STRIDE).unbind(-1)
    return torch.stack([columns + 1 - left, rows + 1 - top, right - columns, bottom - rows], -1)


def boxes_and_scores(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Return every cell's box (N, cells, 4) and confidence in each class (N, cells, classes)."""
    cells = maps.permute(0, 2, 3, 1)
    rows = torch.arange(cells.shape[1], device=maps.device)[:, None]
    columns = torch.arange(cells.shape[2], device=maps.device)
    boxes = boxes_at(cells[..., :NUM_SIDES], columns, rows)
    return boxes.flatten(1, 2), _scores(maps).flatten(2).mT


def mirrored(maps: Tensor) -> Tensor:
    """Return the maps (N, channels, rows, columns) as they would be for the mirror images."""
    left, top, right, rest = maps.flip(3).tensor_split([1, 2, 3], 1)
    return torch.cat([right, top, left, rest], 1)


def detections_in(maps: Tensor, size: tuple[int, int], nms_iou: float) -> Tensor:
    """Return the detections in one image's maps (channels, rows, columns), within its width and height `size`.

    NMS takes quadratic time, so a large map is suppressed block by block, each with a margin of its neighbours' cells.
    """
    width, height = size
    maps = maps[:, : math.ceil(height / STRIDE), : math.ceil(width / STRIDE)].cpu()
    corners = product(range(0, maps.shape[1], _BLOCK_CELLS), range(0, maps.shape[2], _BLOCK_CELLS))
    detections = torch.cat([_detections_in_block(maps, top, left, size, nms_iou) for top, left in corners])
    return detections[detections[:, CONFIDENCE].argsort(descending=True, stable=True)]


def _scores(maps: Tensor) -> Tensor:
    return maps[:, OBJECTNESS, None].sigmoid() * maps[:, FIRST_CLASS:].softmax(1)


def _detections_in_block(maps: Tensor, top: int, left: int, size: tuple[int, int], nms_iou: float) -> Tensor:
    first_row = max(top - _BLOCK_MARGIN_CELLS, 0)
    first_column = max(left - _BLOCK_MARGIN_CELLS, 0)
    reach = _BLOCK_CELLS + _BLOCK_MARGIN_CELLS
    block = maps[:, first_row : top + reach, first_column : left + reach]
    scores = _scores(block[None])[0]
    classes, rows, columns = (scores >= MIN_CONFIDENCE).nonzero(as_tuple=True)
    confidences = scores[classes, rows, columns]
    sides = block[:NUM_SIDES, rows, columns].T
    rows = rows + first_row
    columns = columns + first_column
    boxes = boxes_at(sides, columns, rows).clamp(min=0).minimum(maps.new_tensor([*size, *size]))

    has_area = (boxes[:, 2:] > boxes[:, :2]).all(1).nonzero()[:, 0]
    kept = has_area[batched_nms(boxes[has_area], confidences[has_area], classes[has_area], nms_iou)]
    is_own = (rows // _BLOCK_CELLS * _BLOCK_CELLS == top) & (columns // _BLOCK_CELLS * _BLOCK_CELLS == left)
    return torch.column_stack([boxes, classes, confidences])[kept[is_own[kept]]]
