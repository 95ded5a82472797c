"""Writing a line of text into the corner of a video's picture."""

from functools import cache
from importlib.metadata import distribution

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from treadle._vision.sheet import _FONT_FILE, _one_line

_MIN_FONT_SIZE = 13
_MAX_CHARACTERS = 200


def with_caption(picture: np.ndarray, text: str) -> np.ndarray:
    """Return a copy of an RGB picture with white text on black in its top left corner."""
    font = _font(max(_MIN_FONT_SIZE, max(picture.shape[:2]) // 50))
    image = Image.fromarray(picture)
    pen = ImageDraw.Draw(image)
    line = _one_line(text[:_MAX_CHARACTERS])
    margin = font.size / 4
    pen.rectangle((0, 0, font.getlength(line) + 2 * margin, font.size + 2 * margin), "black")
    pen.text((margin, margin / 2), line, "white", font)
    return np.asarray(image)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(str(distribution("matplotlib").locate_file(_FONT_FILE)), size)
