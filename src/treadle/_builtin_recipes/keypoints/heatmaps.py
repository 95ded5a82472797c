"""Encoding a crop's points as Gaussian heatmaps of a quarter of its size, and decoding them to a fraction of a pixel.

Both ways are exact, also through a flip.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

STRIDE = 4
"""The side of a heatmap's cell, in the crop's pixels."""
_FIRST_CELL_CENTRE = (STRIDE - 1) / 2


def encode(points: Tensor, shape: Sequence[int], sigma: float) -> Tensor:
    """Return Gaussians of peak 1, (N, J, height, width), centred on the points (N, J, 2), even between cells.

    Args:
        points: x and y in the crop's pixels.
        shape: The heatmaps' height and width.
        sigma: The Gaussians' standard deviation, in cells.
    """
    height, width = shape
    x, y = ((points - _FIRST_CELL_CENTRE) / STRIDE)[..., None].unbind(2)
    return _gaussian(height, y, sigma)[..., :, None] * _gaussian(width, x, sigma)[..., None, :]


def decode(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Return each heatmap's point in the crop's pixels, (N, J, 2), and its peak, (N, J).

    Around the highest cell, the logarithm of a Gaussian's summed rows or columns is a parabola, whose top is the point.
    """
    height, width = maps.shape[2:]
    peaks, flat_indices = maps.flatten(2).max(2)
    highest = torch.stack([flat_indices % width, flat_indices // width], 2)

    # The 3x3 patch around the highest cell, moved inwards at an edge.
    x = (flat_indices % width).clamp(1, width - 2)
    y = (flat_indices // width).clamp(1, height - 2)
    offsets = torch.arange(-1, 2, device=maps.device)
    patch_indices = (y[..., None, None] + offsets[:, None]) * width + x[..., None, None] + offsets
    patch = maps.flatten(2).gather(2, patch_indices.flatten(2)).view_as(patch_indices).clamp(min=1e-20)

    before, middle, after = torch.stack([patch.sum(2), patch.sum(3)], 2).log().unbind(3)
    curvature = before - 2 * middle + after
    top = torch.stack([x, y], 2) + (before - after) / (2 * curvature.clamp(max=-1e-6))
    cells = torch.where(curvature < -1e-6, top.clamp(highest - 0.75, highest + 0.75), highest)
    return cells * STRIDE + _FIRST_CELL_CENTRE, peaks


def _gaussian(length: int, centres: Tensor, sigma: float) -> Tensor:
    """Return Gaussians along one axis, (N, J, length), around centres (N, J, 1)."""
    return torch.exp(-((torch.arange(length, device=centres.device) - centres) ** 2) / (2 * sigma**2))
