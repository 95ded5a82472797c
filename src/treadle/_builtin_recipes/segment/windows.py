"""Sliding-window inference: running the model over an image of any size, in memory that grows only with its width."""

import math
from collections.abc import Iterator

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from treadle.vision.networks import MapNetwork

from .settings import SegmentSettings

_STRIP_ROWS = 128


def strips(model: nn.Module, image: Tensor, settings: SegmentSettings) -> Iterator[tuple[slice, Tensor]]:
    """Yield rows of a (height, width, bands) image with their logits (classes, rows, width), from the top down.

    Windows overlap by an eighth or more and fade into each other, so no seam shows.
    """
    height, width = image.shape[:2]
    row_spans, row_weights = _windows_along(height, settings.window, image.device)
    column_spans, column_weights = _windows_along(width, settings.window, image.device)
    next_starts = [*(rows.start for rows in row_spans[1:]), height]
    overlap = None  # the logits that the last row of windows shares with this one
    for rows, row_weight, next_start in zip(row_spans, row_weights, next_starts, strict=True):
        blended = None  # (classes, rows, width)
        for columns, column_weight in zip(column_spans, column_weights, strict=True):
            logits = _window_logits(model, image[rows, columns], flip_test=settings.flip_test)
            if blended is None:
                blended = logits.new_zeros(*logits.shape[:2], width)
            blended[..., columns] += logits * row_weight[:, None] * column_weight
        assert blended is not None
        if overlap is not None:
            blended[:, : overlap.shape[1]] += overlap
        num_finished = next_start - rows.start
        for top in range(0, num_finished, _STRIP_ROWS):
            bottom = min(top + _STRIP_ROWS, num_finished)
            yield slice(rows.start + top, rows.start + bottom), blended[:, top:bottom]
        overlap = blended[:, num_finished:].clone()


def classes_of(model: nn.Module, image: Tensor, settings: SegmentSettings) -> Tensor:
    """Return the predicted classes of a (height, width, bands) image, as uint8 of shape (height, width)."""
    return torch.cat([argmax_classes(logits) for _, logits in strips(model, image, settings)])


def batch_logits(model: nn.Module, images: Tensor, *, flip_test: bool) -> Tensor:
    """Return the logits of a batch of images that need neither windows nor padding."""
    if flip_test:
        return (model(images) + model(images.flip(2)).flip(3)) / 2
    return model(images)


def argmax_classes(logits: Tensor) -> Tensor:
    """Return each pixel's class as uint8, from logits of shape (..., classes, height, width)."""
    return logits.max(-3).indices.to(torch.uint8)  # on a CPU `argmax` is several times slower


def resize_classes(classes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return a map of classes resized with smooth edges: each pixel goes to the class that covers most of it."""
    if classes.shape[::-1] == size:
        return classes
    resized = np.zeros(size[::-1], np.uint8)
    best_coverage = np.zeros(size[::-1], np.uint8)
    for class_index in np.unique(classes):
        coverage = cv2.resize((classes == class_index).view(np.uint8) * np.uint8(255), size)
        resized[coverage > best_coverage] = class_index
        np.maximum(best_coverage, coverage, out=best_coverage)
    return resized


def _windows_along(length: int, max_side: int, device: torch.device) -> tuple[list[slice], list[Tensor]]:
    """Return windows along one side, as small as their number allows, with weights that add up to 1 at every pixel."""
    overlap = max_side // 8
    count = max(1, math.ceil((length - overlap) / (max_side - overlap)))
    side = min(
        length,
        math.ceil((length + (count - 1) * overlap) / count / MapNetwork.SIZE_MULTIPLE) * MapNetwork.SIZE_MULTIPLE,
    )
    starts = np.linspace(0, length - side, count).round().astype(int).tolist()
    spans = [slice(start, start + side) for start in starts]
    ramp = torch.arange(1.0, side + 1, device=device)
    weight = torch.minimum(ramp, ramp.flip(0)) ** 2
    total_weight = ramp.new_zeros(length)
    for span in spans:
        total_weight[span] += weight
    return spans, [weight / total_weight[span] for span in spans]


def _window_logits(model: nn.Module, window: Tensor, *, flip_test: bool) -> Tensor:
    if flip_test:
        logits = _window_logits(model, window, flip_test=False)
        mirrored_logits = _window_logits(model, window.flip(1), flip_test=False)
        return (logits + mirrored_logits.flip(2)) / 2
    height, width = window.shape[:2]
    rows = _padded_indices(height, window.device)
    columns = _padded_indices(width, window.device)
    return model(window[rows][:, columns][None])[0, :, :height, :width].float()


def _padded_indices(length: int, device: torch.device) -> Tensor:
    """Return indices along a side, mirrored out to a length that the model takes. A repeated edge would be streaks."""
    padded_length = length + -length % MapNetwork.SIZE_MULTIPLE
    indices = torch.arange(padded_length, device=device) % (2 * length)
    return torch.minimum(indices, 2 * length - 1 - indices)
