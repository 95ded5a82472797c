"""The segmentation loss: cross-entropy and Dice. The output for the metrics is a confusion matrix."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

import treadle
from treadle import metrics

from . import windows
from .masks import IGNORED
from .settings import SegmentSettings

_PIXELS_PER_CHUNK = 2**20


class _ClassSums(NamedTuple):
    """Sums over the labelled pixels, each of shape (images, classes)."""

    cross_entropy: Tensor
    """Over the pixels that are labelled as the class."""
    labelled: Tensor
    """The number of those pixels."""
    intersection: Tensor
    """The class's probability, over those pixels."""
    predicted: Tensor
    """The class's probability, over the labelled pixels of every class. Only Dice needs it."""


class Objective:
    """Dice is taken per image, over the classes in it, so that no sample's loss depends on its batch.

    Args:
        class_weights: Each class's weight in the cross-entropy.
        settings: Give the weight of Dice, and the windows in which whole images are scored.
    """

    def __init__(self, class_weights: Sequence[float], settings: SegmentSettings) -> None:
        self._class_weights = torch.tensor(class_weights)
        self._settings = settings
        self._confusion_matrix = metrics.ConfusionMatrix(len(class_weights), ignore_index=IGNORED)

    def __call__(self, model: nn.Module, batch: Sequence[Tensor]) -> treadle.Result:
        images, classes = batch
        if self._class_weights.device != images.device:
            self._class_weights = self._class_weights.to(images.device)
        if model.training:
            logits = model(images).float()
            sums = self._class_sums(logits, classes)
            confusion = self._confusion(windows.argmax_classes(logits.detach()), classes)
        else:
            sums, confusion = self._score_whole_image(model, images[0], classes[0])

        total_weight = (sums.labelled * self._class_weights).sum()
        cross_entropy = (sums.cross_entropy * self._class_weights).sum() / total_weight.clamp(min=1e-12)
        per_sample = sums.cross_entropy.detach().sum(1) / sums.labelled.sum(1).clamp(min=1)
        if not self._settings.dice:
            return treadle.Result(cross_entropy, confusion, weight=total_weight, per_sample=per_sample)

        is_present = sums.labelled > 0
        num_present = is_present.sum()
        dice_losses = (1 - (2 * sums.intersection + 1) / (sums.labelled + sums.predicted + 1)) * is_present
        dice = self._settings.dice * dice_losses.sum() / num_present.clamp(min=1)
        losses = {"loss/cross_entropy": cross_entropy, "loss/dice": dice}
        weights = {"loss/cross_entropy": total_weight, "loss/dice": num_present}
        return treadle.Result(losses, confusion, weight=weights, per_sample=per_sample)

    def _score_whole_image(self, model: nn.Module, image: Tensor, classes: Tensor) -> tuple[_ClassSums, Tensor]:
        """Return the loss's sums at the model's scale, and the confusion matrix at the mask's."""
        mask_height, mask_width = classes.shape
        rows = _nearest_indices(image.shape[0], mask_height, image.device)
        columns = _nearest_indices(image.shape[1], mask_width, image.device)
        strip_sums = []
        strip_predictions = []
        for span, logits in windows.strips(model, image, self._settings):
            strip_classes = classes[rows[span]][None, :, columns]
            strip_sums.append(torch.stack(self._class_sums(logits[None], strip_classes)))
            strip_predictions.append(windows.argmax_classes(logits))
        predicted = torch.cat(strip_predictions)
        if predicted.shape != classes.shape:
            resized = windows.resize_classes(predicted.cpu().numpy(), (mask_width, mask_height))
            predicted = torch.from_numpy(resized).to(image.device)
        predicted_chunks = predicted.flatten().split(_PIXELS_PER_CHUNK)
        class_chunks = classes.flatten().split(_PIXELS_PER_CHUNK)
        confusions = list(map(self._confusion, predicted_chunks, class_chunks))
        return _ClassSums(*torch.stack(strip_sums).sum(0)), torch.stack(confusions).sum(0)

    def _class_sums(self, logits: Tensor, classes: Tensor) -> _ClassSums:
        """Sum by matrix products: torch's cross-entropy over maps has no deterministic CUDA kernel."""
        num_classes = logits.shape[1]
        log_probs = logits.log_softmax(1).flatten(2)  # (images, classes, pixels)
        classes = classes.flatten(1)[:, None]  # (images, 1, pixels)
        one_hot = (classes == torch.arange(num_classes, device=logits.device, dtype=classes.dtype)[:, None]).float()
        true_log_probs = log_probs.gather(1, classes.long().clamp(max=num_classes - 1))
        with torch.autocast(logits.device.type, enabled=False):
            per_pixel = torch.cat([-true_log_probs, true_log_probs.exp()], 1)
            cross_entropy, intersection = (one_hot @ per_pixel.mT).unbind(2)
            predicted = intersection  # a stand-in that costs nothing, for when there is no Dice
            if self._settings.dice:
                predicted = (log_probs.exp() @ (classes != IGNORED).float().mT)[..., 0]
        return _ClassSums(cross_entropy, one_hot.sum(2), intersection, predicted)

    def _confusion(self, predicted: Tensor, classes: Tensor) -> Tensor:
        return self._confusion_matrix.sums(predicted.flatten(), classes.flatten())["counts"]


def _nearest_indices(image_length: int, mask_length: int, device: torch.device) -> Tensor:
    """Return, for each pixel along one side of the resized image, the mask's pixel under its centre."""
    return ((torch.arange(image_length, device=device) + 0.5) * (mask_length / image_length)).long()
