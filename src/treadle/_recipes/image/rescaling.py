"""Feeding a model with images that were decoded on another scale than its own, as the folds of an ensemble are."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_LEVELS = np.arange(256)

Ranges = Sequence[Sequence[float]]
"""For each band, the values that become evenly spaced levels from 0 to 255."""


class Rescaled(nn.Module):
    """Runs a model that was trained on the scale `own` on uint8 images (N, H, W, bands) of the scale `given`."""

    def __init__(self, model: nn.Module, own: Ranges, given: Ranges) -> None:
        super().__init__()
        self.model = model
        tables = []
        for own_knots, given_knots in zip(own, given, strict=True):
            values = np.interp(_LEVELS, np.linspace(0, 255, len(given_knots)), given_knots)
            tables.append(np.interp(values, own_knots, np.linspace(0, 255, len(own_knots))))
        self.own_levels: Tensor
        self.register_buffer("own_levels", torch.from_numpy(np.stack(tables).round().astype(np.uint8)))  # (bands, 256)

    def forward(self, images: Tensor) -> Any:
        bands = torch.arange(images.shape[-1], device=images.device)
        return self.model(self.own_levels[bands, images.long()])
