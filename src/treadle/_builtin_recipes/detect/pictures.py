"""The pictures of `detect`: boxes drawn on their images."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import distribution
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from treadle.vision import drawing
from treadle.vision.drawing import Colour

from .facts import DetectFacts

_FONT_FILE = "matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf"


class _Mark(NamedTuple):
    bounds: Sequence[float]
    colour: Colour
    text: str = ""


def class_colours(facts: DetectFacts) -> dict[str, Colour]:
    """Return each class's colour, by its name."""
    return dict(zip(facts["classes"], drawing.distinct_colours(len(facts["classes"])), strict=True))


def draw_boxes(image: np.ndarray, detections: Tensor | np.ndarray, facts: DetectFacts) -> np.ndarray:
    """Return an RGB copy of a uint8 image, with all of these detections, their classes and their confidences."""
    colours = list(class_colours(facts).items())
    marks = []
    for *bounds, index, confidence in detections.tolist():
        name, colour = colours[int(index)]
        marks.append(_Mark(bounds, colour, f"{name} {confidence:.2f}"))
    return _draw(image, marks, max(image.shape[:2]))


def _draw(image: np.ndarray, marks: Sequence[_Mark], side: int) -> np.ndarray:
    picture = Image.fromarray(drawing.as_picture(image, side))
    scale = side / max(image.shape[:2])
    pen = ImageDraw.Draw(picture)
    width = max(1, round(side / 400))
    font = _font(max(10, round(side / 60)))
    for mark in reversed(marks):
        left, top, right, bottom = (round(value * scale) for value in mark.bounds)
        pen.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), outline=mark.colour, width=width)
        corner = (left, max(0, top - font.size - 2))
        pen.rectangle(pen.textbbox(corner, mark.text, font), mark.colour)
        pen.text(corner, mark.text, "black", font)
    return np.array(picture)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(str(distribution("matplotlib").locate_file(_FONT_FILE)), size)
