"""Between points in a crop and heatmaps at a quarter of its size. Both ways are exact, also through a mirror."""

from collections.abc import Sequence

import torch
from torch import Tensor

STRIDE = 4
_CENTRE = (STRIDE - 1) / 2
"""Where the first cell's centre is, in pixels."""


def encode(points: Tensor, shape: Sequence[int], sigma: float) -> Tensor:
    """From (N, J, 2) to Gaussians of peak 1, (N, J, height, width), centred between cells where the point is."""
    x, y = ((points - _CENTRE) / STRIDE)[..., None].unbind(2)
    across, down = (
        torch.exp(-((torch.arange(size, device=points.device) - own) ** 2) / (2 * sigma**2))
        for size, own in ((shape[1], x), (shape[0], y))
    )
    return down[..., :, None] * across[..., None, :]


def decode(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Each map's point, (N, J, 2), and its peak, (N, J).

    Around the highest cell, the logarithm of a Gaussian's rows or columns, summed, is a parabola. Its top is the point.
    """
    height, width = maps.shape[2:]
    peaks, places = maps.flatten(2).max(2)
    highest = torch.stack([places % width, places // width], 2)
    x, y = (places % width).clamp(1, width - 2), (places // width).clamp(1, height - 2)
    steps = torch.arange(-1, 2, device=maps.device)
    around = (y[..., None, None] + steps[:, None]) * width + x[..., None, None] + steps
    patch = maps.flatten(2).gather(2, around.flatten(2)).view_as(around).clamp(min=1e-20)
    before, middle, after = torch.stack([patch.sum(2), patch.sum(3)], 2).log().unbind(3)
    bend = before - 2 * middle + after
    top = torch.stack([x, y], 2) + (before - after) / (2 * bend.clamp(max=-1e-6))
    cells = torch.where(bend < -1e-6, top.clamp(highest - 0.75, highest + 0.75), highest)
    return cells * STRIDE + _CENTRE, peaks
