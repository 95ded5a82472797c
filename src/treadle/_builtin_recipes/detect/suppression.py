"""From the cells' proposals to an image's detections, with no limit on their number.

There are three steps: non-maximum suppression (NMS), box voting, and lowering the confidence of boxes that overlap.
`examples/onnx_detect.py` takes the same steps for an exported model.
"""

import math
from itertools import product

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_iou

from .decoding import Proposals, proposals_of
from .network import STRIDE
from .tensors import CONFIDENCE

MIN_CONFIDENCE = 0.01

_BLOCK_CELLS = 96
_MIN_MARGIN_CELLS = 8
_BOXES_AT_ONCE = 256
_VOTING_ROUNDS = 2
_VOTING_IOU_POWER = 3
_OVERLAP_TOLERANCE = 0.4
_SAME_OBJECT_IOU = 0.7
"""Boxes of two classes that overlap more than this are taken for two guesses at one object."""


def detections_in(maps: Tensor, size: tuple[int, int], nms_iou: float, object_side: float) -> Tensor:
    """Return the detections in one image's maps (channels, rows, columns), within its width and height `size`.

    The steps take quadratic time. So a large map is cut into blocks, each with a margin that holds an `object_side`.
    """
    width, height = size
    maps = maps[:, : math.ceil(height / STRIDE), : math.ceil(width / STRIDE)].cpu()
    margin = max(math.ceil(object_side / STRIDE), _MIN_MARGIN_CELLS)
    found = []
    for top, left in product(range(0, maps.shape[1], _BLOCK_CELLS), range(0, maps.shape[2], _BLOCK_CELLS)):
        first_row = max(top - margin, 0)
        first_column = max(left - margin, 0)
        block = maps[:, first_row : top + _BLOCK_CELLS + margin, first_column : left + _BLOCK_CELLS + margin]
        boxes, scores, weights = (part[0] for part in proposals_of(block[None]))
        boxes = boxes + STRIDE * torch.tensor([first_column, first_row] * 2)
        boxes = boxes.clamp(min=0).minimum(torch.tensor([*size, *size]))
        detections, cells = _suppressed(Proposals(boxes, scores, weights), nms_iou)
        row_in_block = first_row + cells // block.shape[2] - top
        column_in_block = first_column + cells % block.shape[2] - left
        places = torch.stack([row_in_block, column_in_block], 1)
        found.append(detections[((places >= 0) & (places < _BLOCK_CELLS)).all(1)])
    detections = torch.cat(found)
    detections = detections[detections[:, CONFIDENCE] >= MIN_CONFIDENCE]
    return detections[detections[:, CONFIDENCE].argsort(descending=True, stable=True)]


def _suppressed(proposals: Proposals, nms_iou: float) -> tuple[Tensor, Tensor]:
    """Return the detections, and the cell that each comes from."""
    has_area = (proposals.boxes[:, 2:] > proposals.boxes[:, :2]).all(1)
    voters = (has_area & (proposals.scores.amax(1) >= MIN_CONFIDENCE)).nonzero()[:, 0]
    boxes, scores, weights = (part[voters] for part in proposals)
    cells, classes = (scores >= MIN_CONFIDENCE).nonzero(as_tuple=True)
    kept = batched_nms(boxes[cells], scores[cells, classes], classes, nms_iou)  # the most confident comes first
    cells = cells[kept]
    classes = classes[kept]
    voted = torch.cat([_voted(some, boxes, weights) for some in boxes[cells].split(_BOXES_AT_ONCE)])
    confidences = scores[cells, classes] * torch.exp(-_overlaps(voted, classes).square() / _OVERLAP_TOLERANCE)
    return torch.column_stack([voted, classes, confidences]), voters[cells]


def _voted(kept: Tensor, boxes: Tensor, weights: Tensor) -> Tensor:
    """Move each side of the kept boxes to its weighted mean over the boxes that overlap them."""
    for _ in range(_VOTING_ROUNDS):
        agreement = box_iou(kept, boxes) ** _VOTING_IOU_POWER
        with torch.autocast("cpu", enabled=False):
            moved = agreement @ (boxes * weights) / (agreement @ weights)
        kept = torch.where((moved[:, 2:] > moved[:, :2]).all(1, keepdim=True), moved, kept)
    return kept


def _overlaps(boxes: Tensor, classes: Tensor) -> Tensor:
    """Return each box's highest IoU with an earlier one that may be of the same object."""
    overlaps = boxes.new_zeros(len(boxes))
    for start in range(0, len(boxes), _BOXES_AT_ONCE):
        some = slice(start, start + _BOXES_AT_ONCE)
        ious = box_iou(boxes[some], boxes)
        may_be_same = (classes[some, None] == classes) | (ious > _SAME_OBJECT_IOU)
        overlaps[some] = (ious * may_be_same).tril(start - 1).amax(1)
    return overlaps
