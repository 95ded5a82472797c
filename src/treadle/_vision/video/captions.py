"""Writing a frame's number and time into the corner of its picture."""

import numpy as np
from PIL import Image, ImageDraw

from treadle._vision.sheet import font_of_size, one_line
from treadle._vision.video.reading import Frame

_MIN_FONT_SIZE = 13
_MAX_CHARACTERS = 200


def with_caption(picture: np.ndarray, frame: Frame, words: str = "") -> np.ndarray:
    """Return a copy of an RGB picture with white text on black in its top left corner."""
    text = f"Frame {frame.index}, {frame.seconds:.2f} s"
    if words:
        text += f": {words}"
    font = font_of_size(max(_MIN_FONT_SIZE, max(picture.shape[:2]) // 50))
    image = Image.fromarray(picture)
    pen = ImageDraw.Draw(image)
    line = one_line(text[:_MAX_CHARACTERS])
    margin = font.size / 4
    pen.rectangle((0, 0, font.getlength(line) + 2 * margin, font.size + 2 * margin), "black")
    pen.text((margin, margin / 2), line, "white", font)
    return np.asarray(image)
