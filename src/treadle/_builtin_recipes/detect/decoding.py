"""What the detector's maps mean: each cell's box, its confidences, and how well it knows each side of its box."""

from typing import NamedTuple

import torch
from torch import Tensor

from .network import FIRST_CLASS, NUM_SIDES, OBJECTNESS, STRIDE

_MAX_LOG_DISTANCE = 8.0


class Proposals(NamedTuple):
    """What the cells predict, row by row. The exported model gives these."""

    boxes: Tensor
    """(..., cells, 4)."""
    scores: Tensor
    """(..., cells, classes)."""
    weights: Tensor
    """(..., cells, 4). A cell knows a side the better, the nearer it is to it and the surer it is of the object."""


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


def proposals_of(maps: Tensor) -> Proposals:
    """Return the proposals in maps of shape (N, channels, rows, columns)."""
    cells = maps.permute(0, 2, 3, 1)
    rows = torch.arange(cells.shape[1], device=maps.device)[:, None]
    columns = torch.arange(cells.shape[2], device=maps.device)
    sides = cells[..., :NUM_SIDES]
    objectness = cells[..., OBJECTNESS, None].sigmoid()
    scores = objectness * cells[..., FIRST_CLASS:].softmax(-1)
    weights = (objectness / (1 + sides.clamp(max=_MAX_LOG_DISTANCE).exp())).square()
    return Proposals(boxes_at(sides, columns, rows).flatten(1, 2), scores.flatten(1, 2), weights.flatten(1, 2))


def mirrored(maps: Tensor) -> Tensor:
    """Return the maps (N, channels, rows, columns) as they would be for the mirror images."""
    left, top, right, rest = maps.flip(3).tensor_split([1, 2, 3], 1)
    return torch.cat([right, top, left, rest], 1)
