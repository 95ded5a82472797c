"""The detection loss, and the detections that the metrics get."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

import treadle

from . import tiles
from .assignment import assign, iou_and_giou
from .dataset import Item
from .decoding import boxes_at, sides_for
from .facts import DetectFacts
from .network import FIRST_CLASS, NUM_SIDES, OBJECTNESS, STRIDE
from .settings import DetectSettings
from .suppression import detections_in
from .tensors import CLASS, KIND, OBJECT

_CLASS_WEIGHT = 0.5
_GIOU_WEIGHT = 2.0
_L1_WEIGHT = 0.25
_CELLS_PER_OBJECT = 8
"""In the objectness, the centre of an object of any size weighs as much as this many cells of background."""


class Objective:
    """The quality focal loss for the objectness. At an object's cells, also GIoU, L1 and its class's cross-entropy.

    The objectness loss is a mean over the objects and the images together, so a batch without objects still trains.

    Args:
        facts: Give the overlap of the tiles.
        settings: Give the tiles' size, the flip test and the IoU of NMS.
    """

    def __init__(self, facts: DetectFacts, settings: DetectSettings) -> None:
        self._facts = facts
        self._settings = settings

    def __call__(self, model: nn.Module, batch: Item) -> treadle.Result:
        if model.training:
            maps = model(batch.image)
            objectness_losses, box_losses, counts = loss_sums(maps, list(batch.boxes))
        else:
            maps = [self._maps(model, image) for image in batch.image]
            sums = [loss_sums(image_maps[None], [boxes]) for image_maps, boxes in zip(maps, batch.boxes, strict=True)]
            objectness_losses, box_losses, counts = map(torch.cat, zip(*sums, strict=True))

        weights = {"loss/objectness": (counts + 1).sum(), "loss/box": counts.sum()}
        losses = {
            "loss/objectness": objectness_losses.sum() / weights["loss/objectness"],
            "loss/box": box_losses.sum() / weights["loss/box"].clamp(min=1),
        }
        per_sample = (objectness_losses + box_losses).detach() / (counts + 1)
        if model.training and not self._settings.train_metrics:
            return treadle.Result(losses, weight=weights, per_sample=per_sample)
        return treadle.Result(losses, self._detections(maps, batch), batch.truth, weights, per_sample=per_sample)

    def predict(self, model: nn.Module, batch: Item) -> treadle.PerSample:
        """Return each image's detections."""
        return self._detections([self._maps(model, image) for image in batch.image], batch)

    def _maps(self, model: nn.Module, image: Tensor) -> Tensor:
        settings = self._settings
        overlap = self._facts["largest_object"]
        return tiles.maps_of_image(model, image, settings.window, overlap, flip_test=settings.flip_test)

    def _detections(self, maps: Sequence[Tensor], batch: Item) -> treadle.PerSample:
        found = treadle.PerSample()
        for image_maps, image, bounds in zip(maps, batch.image, batch.bounds.cpu(), strict=True):
            size = (image.shape[1], image.shape[0])
            detections = detections_in(image_maps.detach(), size, self._settings.nms_iou, self._facts["largest_object"])
            corners = detections[:, :4].unflatten(1, (2, 2)) / torch.tensor(size)
            detections[:, :4] = torch.lerp(bounds[:2], bounds[2:], corners).flatten(1)
            found.append(detections)
        return found


def loss_sums(maps: Tensor, boxes: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Return each image's objectness loss and that of its boxes and classes, as sums, and its number of objects.

    Args:
        maps: The detector's output for a batch.
        boxes: Each image's true boxes, in the model's pixels.
    """
    objects_by_image = [rows[rows[:, KIND] == OBJECT] for rows in boxes]
    counts = torch.tensor([len(rows) for rows in objects_by_image], device=maps.device)
    image_of_object = torch.repeat_interleave(counts)
    objects = torch.cat(objects_by_image)
    cells = assign(objects[:, :4], image_of_object, maps[:, OBJECTNESS].shape)
    images = image_of_object[cells.objects]
    true = objects[cells.objects]
    outputs = maps[images, :, cells.rows, cells.columns]

    sides = outputs[:, :NUM_SIDES]
    iou, giou = iou_and_giou(boxes_at(sides, cells.columns, cells.rows), true[:, :4])
    l1 = (sides - sides_for(true[:, :4], cells.columns, cells.rows).log()).abs().mean(1)
    class_errors = cross_entropy(outputs[:, FIRST_CLASS:], true[:, CLASS].long(), reduction="none")
    errors = _GIOU_WEIGHT * (1 - giou) + _L1_WEIGHT * l1 + _CLASS_WEIGHT * class_errors
    box_losses = maps.new_zeros(len(maps)).index_add(0, images, errors * cells.centrality / cells.totals)

    logits = maps[:, OBJECTNESS]
    on_background = _quality_focal_loss(logits, torch.zeros_like(logits)) * _is_background(boxes, logits)
    on_objects = _quality_focal_loss(outputs[:, OBJECTNESS], cells.centrality * iou.detach())
    on_objects = on_objects * _CELLS_PER_OBJECT / cells.totals.clamp(min=1)
    return on_background.sum((1, 2)).index_add(0, images, on_objects), box_losses, counts


def _quality_focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the binary cross-entropy with soft targets, in which easy cells count less (Li et al., 2020)."""
    errors = binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return errors * (logits.sigmoid() - targets).square()


def _is_background(boxes: Sequence[Tensor], logits: Tensor) -> Tensor:
    """Return which cells touch no box. Crowds, difficult objects and slivers are no background either."""
    rows, columns = (torch.arange(count, device=logits.device) for count in logits.shape[1:])
    masks = []
    for image_boxes in boxes:
        left, top, right, bottom = (image_boxes[:, :4, None] / STRIDE).unbind(1)
        in_rows = (rows + 1 > top) & (rows < bottom)
        in_columns = (columns + 1 > left) & (columns < right)
        masks.append(in_rows.T.float() @ in_columns.float() == 0)
    return torch.stack(masks)
