"""Label assignment: which cells learn each true box.

Of the cells around a box's centre, those that already predict it best learn it, and their target confidence is about
the IoU that they reach. This is task-aligned assignment (Feng et al., 2021) on a single map.
"""

import os
from typing import NamedTuple

import torch
from torch import Tensor

from .decoding import boxes_at, sides_for
from .network import NUM_SIDES, OBJECTNESS, STRIDE

_RADIUS_CELLS = 3
_CELLS_PER_OBJECT = int(os.environ.get("XK", 10))
_IOU_POWER = float(os.environ.get("XB", 4))
_CONFIDENCE_POWER = 0.5
_CENTRE_SPREAD = float(os.environ.get("XS", 0.3))
"""The width of the preference for a box's centre, as a share of the box's side."""


class Assignment(NamedTuple):
    """The cells that learn an object. Each field has an entry for each such cell."""

    objects: Tensor
    """The index of its object."""
    rows: Tensor
    columns: Tensor
    confidences: Tensor
    """Its target in the object's class."""
    shares: Tensor
    """Its weight in the box loss. Those of an object add up to 1."""


@torch.no_grad()
def assign(maps: Tensor, objects: Tensor, images: Tensor) -> Assignment:
    """Return the cells that learn each object. Time and memory follow the number of objects, not the maps' size.

    Args:
        maps: The detector's output for a batch.
        objects: True boxes in the model's pixels, (objects, 5 or more).
        images: The index in the batch of each object's image.
    """
    boxes = objects[:, None, :4]
    rows, columns, is_candidate = _cells_around(boxes, maps.shape[2:])
    confidences = maps[images[:, None], OBJECTNESS, rows, columns].sigmoid()
    ious, _ = iou_and_giou(boxes_at(maps[images[:, None], :NUM_SIDES, rows, columns], columns, rows), boxes)
    closeness = _closeness_to_centre(boxes, rows, columns)

    # Of objects that want one cell, it goes to the one whose box it fits best.
    cells = (images[:, None] * maps.shape[2] + rows) * maps.shape[3] + columns
    claims = (ious + 0.01) * closeness * is_candidate
    best_claims = claims.new_zeros(maps[:, 0].numel()).scatter_reduce(0, cells.flatten(), claims.flatten(), "amax")
    is_candidate &= claims >= best_claims[cells]

    fitness = (confidences + 1e-6) ** _CONFIDENCE_POWER * (ious + 0.01) ** _IOU_POWER * closeness * is_candidate
    fitness = fitness * (fitness >= fitness.topk(_CELLS_PER_OBJECT, dim=1).values[:, -1:])
    best_iou = (ious * (fitness > 0)).amax(1, keepdim=True)
    targets = fitness / fitness.amax(1, keepdim=True) * best_iou ** float(os.environ.get("XI", 1))
    closeness = closeness * is_candidate
    shares = (fitness / fitness.sum(1, keepdim=True) + closeness / closeness.sum(1, keepdim=True)) / 2
    if os.environ.get("XT"):
        targets = (closeness / closeness.amax(1, keepdim=True)) ** float(os.environ["XT"]) * ious
    chosen = is_candidate.nonzero(as_tuple=True)
    return Assignment(chosen[0], rows[chosen], columns[chosen], targets[chosen], shares[chosen])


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


def _cells_around(boxes: Tensor, map_shape: torch.Size) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows and columns (objects, cells) around each box's centre, and which of those cells touch the box."""
    steps = torch.arange(-_RADIUS_CELLS, _RADIUS_CELLS + 1, device=boxes.device)
    centres = ((boxes[..., :2] + boxes[..., 2:]) / (2 * STRIDE)).long()
    columns, rows = (centres + torch.cartesian_prod(steps, steps)).unbind(-1)
    rows_in_map = rows.clamp(0, map_shape[0] - 1)
    columns_in_map = columns.clamp(0, map_shape[1] - 1)
    touches = (sides_for(boxes, columns, rows) > 0).all(-1)
    return rows_in_map, columns_in_map, touches & (rows == rows_in_map) & (columns == columns_in_map)


def _closeness_to_centre(boxes: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    offsets = (torch.stack([columns, rows], -1) + 0.5) * STRIDE - (boxes[..., :2] + boxes[..., 2:]) / 2
    spreads = (boxes[..., 2:] - boxes[..., :2] + STRIDE) * _CENTRE_SPREAD
    return (-(offsets / spreads).square().sum(-1) / 2).exp()
