"""The layout of an image's detections and of its true boxes. A batch of either is a `treadle.PerSample` of tensors.

Detections are float32 of shape (N, 6), with the most confident first: left, top, right, bottom, class, confidence.
True boxes are of shape (N, 7): left, top, right, bottom, class, kind, area. In a batch they are float32.
Both are in the pixels of the upright image. A class is its index in the facts' `classes`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .scene import LabelledBox

CLASS = 4
CONFIDENCE = 5
KIND = 5
AREA = 6

OBJECT = 0
CROWD = 1
DIFFICULT = 2
_KINDS = {"object": OBJECT, "crowd": CROWD, "difficult": DIFFICULT}


def true_boxes(boxes: Sequence[LabelledBox], classes: Sequence[str]) -> Tensor:
    """Return an image's boxes as a tensor. Each label must be one of `classes`."""
    indices = {name: index for index, name in enumerate(classes)}
    rows = []
    for box in boxes:
        left, top, right, bottom = box.bounds
        area = (right - left) * (bottom - top) if box.area is None else box.area
        rows.append((*box.bounds, indices[box.label], _KINDS[box.kind], area))
    return torch.tensor(rows, dtype=torch.float64).reshape(-1, 7)
