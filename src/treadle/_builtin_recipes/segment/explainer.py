"""How unsure `segment` is of an image, and its hardest samples."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from treadle.recipes import Forward
from treadle.recipes.explaining import Example, Predict
from treadle.vision import ImageExplainer, drawing

from . import predicted_masks, windows
from .dataset import Crops, Wholes
from .masks import IGNORED
from .pictures import overlay
from .unlabelled import Unlabelled

if TYPE_CHECKING:
    from .recipe import Segment  # noqa: F401


_PICTURE_SIDE = 224
_MAX_PREDICTED_SIDE = 1536
"""Of a larger tile only the middle is predicted for an example, so that this stays cheap."""
_NUM_NAMED_CLASSES = 3


class SegmentExplainer(ImageExplainer["Segment"]):
    """A predicted mask says where each class is, so there are no heat maps."""

    UNCERTAINTY = "the mean over the pixels of the second likeliest class's probability over the likeliest's"

    def example(self, dataset: Crops | Wholes, index: int, predict: Predict) -> Example:
        image, labels = dataset[index]
        shares = np.minimum(1, _MAX_PREDICTED_SIDE / np.array(image.shape[:2]))
        image = _middle(image, shares)
        (predicted,) = predict([image], lambda model, images: self._classes_of(model, images[0])[None])
        predicted = predicted.numpy()
        truth = _resized_nearest(_middle(labels, shares).numpy(), predicted.shape)

        picture = drawing.as_picture(image.numpy(), _PICTURE_SIDE)
        colours = list(self.legend_colours().values())
        pictures = {
            "image" if shares.min() == 1 else "its middle": picture,
            "labelled": overlay(picture, truth, colours),
            "predicted": overlay(picture, predicted, colours),
        }
        is_labelled = truth != IGNORED
        counts = np.bincount(truth[is_labelled], minlength=len(colours))
        return Example(self._main_classes(counts), self._errors(truth[is_labelled], predicted[is_labelled]), pictures)

    def uncertainty_forward(self, dataset: Unlabelled) -> Forward:
        return partial(self._summarise_image, dataset)

    def uncertainty(self, prediction: Tensor) -> tuple[float, str]:
        return float(prediction[0]), self._main_classes(prediction[1:].numpy())

    def _classes_of(self, model: nn.Module, image: Tensor) -> Tensor:
        return windows.classes_of(model, image, self.recipe.settings)

    def _summarise_image(self, dataset: Unlabelled, model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
        """Return for a batch's one image its uncertainty, and then each class's pixels. No-data pixels do not count."""
        images, indices = batch
        settings = self.recipe.settings
        path = dataset.samples[int(indices)].image
        blank = np.zeros(dataset.files.size(path)[::-1], np.uint8)
        has_data = _resized_nearest(predicted_masks.with_no_data(blank, path, settings), images.shape[1:3]) != IGNORED
        total = 0.0
        counts = np.zeros(len(self.recipe.facts["classes"]))
        for rows, logits in windows.strips(model, images[0], settings):
            first, second = logits.topk(2, 0).values
            uncertainties = (second - first).exp().cpu().numpy()
            total += uncertainties[has_data[rows]].sum(dtype=np.float64)
            counts += np.bincount(windows.argmax_classes(logits).cpu().numpy()[has_data[rows]], minlength=len(counts))
        return torch.tensor([[total / max(counts.sum(), 1), *counts]])

    def _main_classes(self, counts: np.ndarray) -> str:
        """Return the classes with the most pixels, and their shares. Those are not to be read as probabilities."""
        classes = self.recipe.facts["classes"]
        largest = [index for index in np.argsort(-counts, kind="stable")[:_NUM_NAMED_CLASSES] if counts[index]]
        shares = ", ".join(f"{counts[index] / counts.sum():.0%} {classes[index]}" for index in largest)
        return f"area: {shares}" if shares else "nothing"

    def _errors(self, truth: np.ndarray, predicted: np.ndarray) -> str:
        """Return the share of these pixels that is wrong, and the commonest confusion."""
        classes = self.recipe.facts["classes"]
        is_wrong = truth != predicted
        if not is_wrong.any():
            return "no pixel is wrong"
        confusions = truth[is_wrong].astype(np.int64) * len(classes) + predicted[is_wrong]
        true_class, predicted_class = divmod(int(np.bincount(confusions).argmax()), len(classes))
        return f"{is_wrong.mean():.1%} wrong, most often {classes[true_class]} taken for {classes[predicted_class]}"


def _middle(pixels: Tensor, shares: np.ndarray) -> Tensor:
    """Return the middle, with these shares of the height and the width."""
    top, left = (pixels.shape[:2] * (1 - shares) / 2).astype(int)
    return pixels[top : len(pixels) - top, left : pixels.shape[1] - left].contiguous()


def _resized_nearest(classes: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    height, width = shape
    return cv2.resize(classes, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
