"""Label assignment: which cells learn each true box.

An object is learnt by a grid of at most 9 by 9 cells that is spread over its box. So a large object counts as much as
a small one, and one map serves objects of every size.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .decoding import sides_for
from .network import STRIDE

_GRID_RADIUS = 4
_CENTRALITY_LEVELS = 1000
_CENTRE_SPREAD = 0.15
"""The standard deviation of a cell's centrality, as a share of the box's side."""


class Assignment(NamedTuple):
    """The cells that learn an object. Each field has an entry for each such cell."""

    objects: Tensor
    """The index of its object."""
    rows: Tensor
    columns: Tensor
    centrality: Tensor
    """A Gaussian of its distance from the box's centre, which is 1 at the object's most central cell."""
    totals: Tensor
    """The sum of the centrality over its object's cells."""


def assign(boxes: Tensor, images: Tensor, map_shape: torch.Size) -> Assignment:
    """Return the cells that learn each object. Of objects that want one cell, the one it is most central to gets it.

    Args:
        boxes: The objects' left, top, right and bottom, in the model's pixels.
        images: The index in the batch of each object's image.
        map_shape: The batch's images, rows and columns.
    """
    boxes = boxes[:, None]
    _, num_rows, num_columns = map_shape
    columns, rows = _grid_over(boxes).unbind(-1)
    is_in_map = (rows >= 0) & (rows < num_rows) & (columns >= 0) & (columns < num_columns)
    is_in_box = (sides_for(boxes, columns, rows) > 0).all(-1)
    centrality = _gaussian(boxes, rows, columns) * is_in_map * is_in_box
    centrality = centrality / centrality.amax(1, keepdim=True).clamp(min=1e-9)

    # The smaller object wins a tie, since the larger has other cells.
    priority = _area(boxes[..., :2], boxes[..., 2:]).argsort(dim=0, descending=True, stable=True).argsort(0)
    claims = (centrality * _CENTRALITY_LEVELS).ceil().long() * len(boxes) + priority
    cells = ((images[:, None] * num_rows + rows) * num_columns + columns) * is_in_map
    best_claims = claims.new_zeros(map_shape.numel()).scatter_reduce(0, cells.flatten(), claims.flatten(), "amax")
    centrality = centrality * (claims == best_claims[cells])
    chosen = centrality.nonzero(as_tuple=True)
    return Assignment(chosen[0], rows[chosen], columns[chosen], centrality[chosen], centrality.sum(1)[chosen[0]])


def iou_and_giou(predicted: Tensor, true: Tensor) -> tuple[Tensor, Tensor]:
    """Return the IoU and the generalised IoU (Rezatofighi et al., 2019) of boxes (..., 4), pair by pair."""
    intersection = _area(predicted[..., :2].maximum(true[..., :2]), predicted[..., 2:].minimum(true[..., 2:]))
    union = _area(predicted[..., :2], predicted[..., 2:]) + _area(true[..., :2], true[..., 2:]) - intersection
    hull = _area(predicted[..., :2].minimum(true[..., :2]), predicted[..., 2:].maximum(true[..., 2:]))
    iou = intersection / (union + 1e-9)
    return iou, iou - (hull - union) / (hull + 1e-9)


def _area(top_left: Tensor, bottom_right: Tensor) -> Tensor:
    width, height = (bottom_right - top_left).clamp(min=0).unbind(-1)
    return width * height


def _grid_over(boxes: Tensor) -> Tensor:
    """Return the column and the row (objects, cells, 2) of each cell of the boxes' grids."""
    steps = torch.arange(-_GRID_RADIUS, _GRID_RADIUS + 1, device=boxes.device)
    spacing = ((boxes[..., 2:] - boxes[..., :2]) / (STRIDE * len(steps))).clamp(min=1)
    centres = (boxes[..., :2] + boxes[..., 2:]) / (2 * STRIDE)
    return centres.long() + (spacing * torch.cartesian_prod(steps, steps)).round().long()


def _gaussian(boxes: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    offsets = (torch.stack([columns, rows], -1) + 0.5) * STRIDE - (boxes[..., :2] + boxes[..., 2:]) / 2
    spreads = (boxes[..., 2:] - boxes[..., :2] + STRIDE) * _CENTRE_SPREAD
    return (-(offsets / spreads).square().sum(-1) / 2).exp()
