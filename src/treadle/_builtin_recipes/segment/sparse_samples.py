"""Crops and windows at sparse labels, so that training and scoring spend no time on unlabelled ground."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from .dataset import PairReader
from .masks import IGNORED
from .pair import Pair

_SCORED_SIDE = 768
_MARGIN = 128
"""Both in the model's pixels. The margin is seen, and not scored."""


def aimed_at_labels(pairs: Sequence[Pair], files: PairReader, crop_side: int) -> list[Pair]:
    """Return a sample for each class in each labelled cell of half a crop's side, aimed at one of its pixels."""
    aimed = []
    for pair in pairs:
        classes = files.classes(pair)
        height, width = classes.shape
        side = max(1, round(crop_side / files.scale(pair.image) / 2))
        for left, top, cell in _labelled_cells(classes, side):
            for index in np.unique(cell[cell != IGNORED]):
                points = np.argwhere(cell == index)
                row, column = points[np.abs(points - points.mean(0)).sum(1).argmin()].tolist()
                aimed.append(replace(pair, aim=((left + column + 0.5) / width, (top + row + 0.5) / height)))
    return aimed


def windows_to_score(pairs: Sequence[Pair], files: PairReader) -> list[Pair]:
    """Return the small images whole, and windows of the large ones in which each label is scored once."""
    windows = []
    for pair in pairs:
        classes = files.classes(pair)
        height, width = classes.shape
        side, margin = (round(length / files.scale(pair.image)) for length in (_SCORED_SIDE, _MARGIN))
        if max(width, height) <= side + 2 * margin:
            windows += [pair] if classes.min() != IGNORED else []
            continue
        for left, top, cell in _labelled_cells(classes, side):
            right, bottom = left + cell.shape[1], top + cell.shape[0]
            window = _window(pair, classes, (left - margin, top - margin, right + margin, bottom + margin))
            margins = min(margin, left), min(margin, top), min(margin, width - right), min(margin, height - bottom)
            cluster = f"{pair.name} at {left}, {top}" if len(pairs) == 1 else pair.cluster
            windows.append(replace(window, margins=margins, cluster=cluster))
    return windows


def _labelled_cells(classes: np.ndarray, side: int) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield the left, the top and the classes of each cell of a grid that has a label."""
    for top in range(0, classes.shape[0], side):
        for left in range(0, classes.shape[1], side):
            cell = classes[top : top + side, left : left + side]
            if cell.min() != IGNORED:
                yield left, top, cell


def _window(pair: Pair, classes: np.ndarray, bounds: tuple[int, int, int, int]) -> Pair:
    """Return the part of a whole image within these left, top, right and bottom edges."""
    height, width = classes.shape
    left, top, right, bottom = (np.array(bounds) / (width, height, width, height)).clip(0, 1).tolist()
    return replace(pair, columns=(left, right), rows=(top, bottom))
