"""Running the model over an image of any size, in memory that grows only with its width."""

import math
from collections.abc import Iterator

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from treadle._recipes.segment.settings import SegmentSettings
from treadle._vision.pyramid import MULTIPLE

_ROWS = 128


def strips(model: nn.Module, image: Tensor, settings: SegmentSettings) -> Iterator[tuple[slice, Tensor]]:
    """Rows of a (height, width, bands) image with their logits (classes, rows, width), from the top down.

    Windows overlap by an eighth or more and fade into each other, so no seam shows.
    """
    (rows, down), (columns, across) = (_windows(length, settings.window, image.device) for length in image.shape[:2])
    carried = None
    for row, fade, below in zip(rows, down, [*rows[1:], slice(len(image), None)], strict=True):
        band = None
        for column, sideways in zip(columns, across, strict=True):
            logits = _logits(model, image[row, column], settings.flip_test)
            band = logits.new_zeros(*logits.shape[:2], image.shape[1]) if band is None else band
            band[..., column] += logits * fade[:, None] * sideways
        assert band is not None
        if carried is not None:
            band[:, : carried.shape[1]] += carried
        done = below.start - row.start
        for top in range(0, done, _ROWS):
            end = min(top + _ROWS, done)
            yield slice(row.start + top, row.start + end), band[:, top:end]
        carried = band[:, done:].clone()


def classes_of(model: nn.Module, image: Tensor, settings: SegmentSettings) -> Tensor:
    return torch.cat([likeliest(logits) for _, logits in strips(model, image, settings)])


def batch_logits(model: nn.Module, images: Tensor, *, flip_test: bool) -> Tensor:
    """Of images that need neither windows nor padding."""
    return (model(images) + model(images.flip(2)).flip(3)) / 2 if flip_test else model(images)


def likeliest(logits: Tensor) -> Tensor:
    return logits.max(-3).indices.to(torch.uint8)  # on a CPU `argmax` is several times slower


def at_size(classes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """A map of classes resized with smooth edges: each pixel goes to the class that covers most of it."""
    if classes.shape[::-1] == size:
        return classes
    best, most = np.zeros(size[::-1], np.uint8), np.zeros(size[::-1], np.uint8)
    for number in np.unique(classes):
        cover = cv2.resize((classes == number).view(np.uint8) * np.uint8(255), size)
        best[cover > most] = number
        np.maximum(most, cover, out=most)
    return best


def _windows(length: int, window: int, device: torch.device) -> tuple[list[slice], list[Tensor]]:
    """Windows along one side, as small as their number allows, with weights that add up to 1 at every pixel."""
    overlap = window // 8
    count = max(1, math.ceil((length - overlap) / (window - overlap)))
    side = min(length, math.ceil((length + (count - 1) * overlap) / count / MULTIPLE) * MULTIPLE)
    spans = [slice(start, start + side) for start in np.linspace(0, length - side, count).round().astype(int).tolist()]
    steps = torch.arange(1.0, side + 1, device=device)
    fade, total = torch.minimum(steps, steps.flip(0)) ** 2, steps.new_zeros(length)
    for span in spans:
        total[span] += fade
    return spans, [fade / total[span] for span in spans]


def _logits(model: nn.Module, image: Tensor, flip_test: bool) -> Tensor:
    if flip_test:
        return (_logits(model, image, False) + _logits(model, image.flip(1), False).flip(2)) / 2
    height, width = image.shape[:2]
    rows, columns = _padded(height, image.device), _padded(width, image.device)
    return model(image[rows][:, columns][None])[0, :, :height, :width].float()


def _padded(length: int, device: torch.device) -> Tensor:
    """Places along a side, mirrored up to a length that the model takes. A repeated edge would look like streaks."""
    places = torch.arange(length + -length % MULTIPLE, device=device) % (2 * length)
    return torch.minimum(places, 2 * length - 1 - places)
