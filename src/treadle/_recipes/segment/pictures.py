"""Masks on their images."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from treadle._recipes.core.previews import spread
from treadle._recipes.segment import codes, predicted, windows
from treadle._recipes.segment.dataset import Wholes
from treadle._recipes.segment.masks import Legend
from treadle._recipes.segment.settings import SegmentSettings
from treadle._vision import drawing
from treadle._vision.sheet import Colour, contact_sheet, tail

_SHOWN, _SIDE, _CROPS_ACROSS = 3, 384, 3


def class_colours(facts: Mapping[str, Any]) -> dict[str, Colour]:
    """The masks' own, if they have any."""
    legend, classes = Legend.stored(facts), facts["classes"]
    palette = dict(legend.palette or ())
    own = [palette.get(code, code) for code in map(legend.code_of, range(len(classes)))]
    if any(code & codes.COLOUR for code in own) and len(set(own)) == len(own):
        colours = list(map(codes.colour_of, own))
    else:
        has_ground = facts["shares"][0] > 0.5  # a background is only dimmed
        colours = [(0, 0, 0)] * has_ground + drawing.distinct_colours(len(own) - has_ground)
    return dict(zip(classes, colours, strict=True))


class Comparison:
    """A few images beside their labels and the prediction. Of a large one the middle, so that it stays cheap."""

    def __init__(self, wholes: Wholes, colours: Mapping[str, Colour], settings: SegmentSettings) -> None:
        self._pairs = [wholes.samples[index] for index in spread(len(wholes), _SHOWN)]
        self._colours, self._settings = colours, settings
        self.images, self._masks = [], []
        self._gaps = []
        for pair in self._pairs:
            image, classes = wholes.files.both(pair)
            blank = np.zeros(wholes.files.size(pair.image)[::-1], np.uint8)
            gaps = pair.cut(predicted.with_no_data(blank, pair.image, settings))
            shares = np.minimum(1, _CROPS_ACROSS * settings.image_size / np.array(image.shape[:2]))
            self.images.append(_middle(image, shares))
            self._masks.append(_middle(classes, shares))
            self._gaps.append(windows.at_size(_middle(gaps, shares), self.images[-1].shape[1::-1]))

    def forward(self, model: nn.Module, images: Tensor) -> Tensor:
        return windows.classes_of(model, images[0], self._settings)[None]

    def draw(self, guesses: Sequence[Tensor]) -> dict[str, Image.Image]:
        cells, captions, colours = [], [], [*self._colours.values()]
        marked = [np.maximum(guess.numpy(), gaps) for guess, gaps in zip(guesses, self._gaps, strict=True)]
        for pair, image, classes, guess in zip(self._pairs, self.images, self._masks, marked, strict=True):
            picture = drawing.fitted(image, _SIDE)
            cells += [picture, *(drawing.overlay(picture, own, colours) for own in (classes, guess))]
            captions += [tail(pair.name, 48), "labelled", "predicted"]
        return {"masks": contact_sheet(cells, captions, side=_SIDE, columns=3, key=self._colours)}


def _middle(pixels: np.ndarray, shares: np.ndarray) -> np.ndarray:
    top, left = (pixels.shape[:2] * (1 - shares) / 2).astype(int)
    return pixels[top : len(pixels) - top, left : pixels.shape[1] - left].copy()
