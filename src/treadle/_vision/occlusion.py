"""Heat maps by occlusion: how a model's score changes when a window of its image is hidden, and when it is alone.

This needs neither gradients nor any knowledge of the model. Hiding alone would miss a cause that an image shows twice,
and showing alone would miss one that needs two places. A window's effect is the mean of the two.
"""

import math
from collections.abc import Callable
from itertools import product

import cv2
import numpy as np
import torch
from torch import Tensor

HEAT_COLOURS = {"most for": (255, 225, 0), "for": (255, 40, 0), "against": (0, 110, 255)}

_MOST_FOR, _FOR, _AGAINST = np.array(list(HEAT_COLOURS.values()), np.float32)
_MAX_OPACITY = 0.7
_UNSEEN_BRIGHTNESS = 0.35

Region = tuple[float, float, float, float]
"""The left, top, right and bottom of a part of a picture, as shares of its width and height."""


def grid_shape(height: int, width: int, side: int) -> tuple[int, int]:
    """Return the rows and columns of about `side` squared cells that are about square, and have a pixel or more."""
    stretch = math.sqrt(width / height)
    return min(max(round(side / stretch), 1), height), min(max(round(side * stretch), 1), width)


def blank_image(image: Tensor) -> Tensor:
    """Return what takes the place of hidden pixels: the median colour of a (height, width, bands) image."""
    median = np.median(image.flatten(0, 1).cpu().numpy(), axis=0)  # torch's has no deterministic CUDA kernel
    return torch.from_numpy(median).round().to(image).expand_as(image).contiguous()


def cell_effects(image: Tensor, score: Callable[[Tensor], Tensor], shape: tuple[int, int], batch_size: int) -> Tensor:
    """Return what each cell adds to each score, (rows, columns, ...), on the CPU.

    A window is 2 by 2 cells. A hidden one may hang over the edge, so that every cell is hidden four times.

    Args:
        image: of shape (height, width, bands).
        score: from a batch of such images to their scores, (images, ...).
        shape: the rows and the columns of cells.
        batch_size: the most images that `score` is given at once.
    """
    num_rows, num_columns = shape
    windows = torch.zeros((num_rows + 1) * (num_columns + 1), *shape, dtype=torch.bool)
    for window, (row, column) in zip(windows, product(range(num_rows + 1), range(num_columns + 1)), strict=True):
        window[max(row - 1, 0) : row + 1, max(column - 1, 0) : column + 1] = True
    sizes = windows.sum((1, 2))
    whole_windows = windows[sizes == sizes.max()]  # a smaller one would score less alone, whatever it shows
    everything = torch.ones(1, *shape, dtype=torch.bool)
    shown_cells = torch.cat([everything, whole_windows, ~windows]).to(image.device)

    height, width = image.shape[:2]
    row_of_pixel = (2 * torch.arange(height, device=image.device) + 1) * num_rows // (2 * height)
    column_of_pixel = (2 * torch.arange(width, device=image.device) + 1) * num_columns // (2 * width)
    blank = blank_image(image)
    scores = []
    for cells in shown_cells.split(batch_size):
        is_shown = cells[:, row_of_pixel][:, :, column_of_pixel, None]
        scores.append(score(torch.where(is_shown, image, blank)))
    whole, alone, hidden = torch.cat(scores).cpu().double().split([1, len(whole_windows), len(windows)])

    # A window alone is compared with the typical one. A transformer's score for a wholly blank image is far from both.
    gains = _per_cell(alone - alone.median(0).values, whole_windows)
    losses = _per_cell(whole - hidden, windows)
    return (gains + losses) / 2


def _per_cell(effects: Tensor, windows: Tensor) -> Tensor:
    """Return for each cell the effects of the windows that cover it, over their area, which is less at an edge."""
    windows = windows.double()
    areas = torch.einsum("wrc,w->rc", windows, windows.sum((1, 2)))
    return torch.einsum("wrc,w...->rc...", windows / areas, effects)


def draw_heat_map(picture: np.ndarray, effects: np.ndarray, region: Region, faint_total: float) -> np.ndarray:
    """Return a picture in grey under its heat map: red to yellow for a positive effect, and blue for a negative one.

    Args:
        picture: uint8 RGB.
        effects: of the cells, (rows, columns).
        region: what the cells cover. The rest of the picture, which the model does not see, is dimmed.
        faint_total: the colours are scaled to the strongest cell, but not beyond a cell's share of this.
    """
    height, width = picture.shape[:2]
    left, top, right, bottom = np.round(np.multiply(region, (width, height, width, height))).astype(int)
    seen = np.s_[top : max(bottom, top + 1), left : max(right, left + 1)]
    grey = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)[..., None].astype(np.float32)
    effects = np.nan_to_num(effects, posinf=0, neginf=0).astype(np.float32)
    full_scale = max(np.abs(effects).max(), faint_total / effects.size)
    heat = cv2.resize(effects / full_scale, grey[seen].shape[1::-1], interpolation=cv2.INTER_CUBIC)
    heat = heat.clip(-1, 1)[..., None]

    warm = _FOR + (_MOST_FOR - _FOR) * (2 * heat - 1).clip(0, 1)
    opacity = _MAX_OPACITY * (1.5 * np.abs(heat)).clip(0, 1)
    drawn = (grey * _UNSEEN_BRIGHTNESS).repeat(3, 2)
    drawn[seen] = grey[seen] * (1 - opacity) + np.where(heat > 0, warm, _AGAINST) * opacity
    return drawn.round().astype(np.uint8)
