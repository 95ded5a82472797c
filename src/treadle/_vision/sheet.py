"""Contact sheets, which show many captioned pictures on one page, and saving pictures."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from treadle._run.outputs import write_output
from treadle._vision.decoding import first_three_bands
from treadle._vision.picture_files import encode_picture

Colour = tuple[int, int, int]
"""Red, green and blue, from 0 to 255."""
_Font = ImageFont.FreeTypeFont

_FONT_FILE = "matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf"
"""Importing matplotlib to find it would be slow."""
_FONT_SIZE = 13
_LINE_HEIGHT = 22
_CAPTION_LINE_HEIGHT = 16
_MAX_CAPTION_LINES = 3
_GAP = 6
_MAX_COLUMNS = 8
_MAX_KEY_ENTRIES = 60


def contact_sheet(
    images: Sequence[np.ndarray],
    captions: Sequence[str],
    *,
    side: int = 176,
    columns: int | None = None,
    key: Mapping[str, Colour] | None = None,
) -> Image.Image:
    """Return a grid of captioned pictures.

    Args:
        images: uint8 of shape (height, width) or (height, width, bands), at any size.
        captions: One for each image. A long one is wrapped, and cut off after three lines.
        side: The cells' longer side. They are as high or wide as their pictures need.
        columns: How many cells go in a row. By default up to 8.
        key: Names with their colours, to list at the foot.
    """
    columns = columns or min(len(images), _MAX_COLUMNS, math.ceil(math.sqrt(len(images) * 1.5)))
    picture_size = _picture_size(images, side)
    column_width = picture_size[0] + _GAP
    font = font_of_size(_FONT_SIZE)
    wrapped = [_wrapped(caption, font, picture_size[0] - 1) for caption in captions]
    row_height = picture_size[1] + _caption_height(max(wrapped, key=len)) + _GAP
    key = key or {}

    height = math.ceil(len(images) / columns) * row_height + _GAP
    key_positions = _lay_out_key(list(key), font, top=height, width=columns * column_width)
    if key_positions:
        height = max(y for _, y in key_positions.values()) + _LINE_HEIGHT + _GAP
    sheet = Image.new("RGB", (columns * column_width + _GAP, height), "white")

    for index, (image, lines) in enumerate(zip(images, wrapped, strict=True)):
        row, column = divmod(index, columns)
        sheet.paste(_cell(image, lines, picture_size, font), (_GAP + column * column_width, _GAP + row * row_height))
    draw = ImageDraw.Draw(sheet)
    for name, (x, y) in key_positions.items():
        draw.rectangle((x, y + 2, x + 13, y + 15), key[name], "#666")
        draw.text((x + 18, y), one_line(name), "black", font)
    return sheet


def save_picture(picture: Image.Image, path: Path) -> None:
    """Write a picture as an output of Treadle's, which replaces no file of the user's.

    Args:
        picture: What to write.
        path: The file. It is a PNG if it is named so, and else a JPEG.
    """
    write_output(path, encode_picture(picture, path.suffix))


def shortened_name(name: str, length: int) -> str:
    """Return the end of a file's name, which is where names differ, to be a caption.

    Args:
        name: It is returned whole if it fits.
        length: The most characters, with the leading dots.
    """
    return name if len(name) <= length else f"...{name[3 - length :]}"


def _picture_size(images: Sequence[np.ndarray], side: int) -> tuple[int, int]:
    """Return the width and height that hold every image at a longer side of `side`."""
    shapes = [np.divide(image.shape[1::-1], max(image.shape[:2])) for image in images]
    width, height = (round(side * max(share, 0.4)) for share in np.max(shapes, axis=0))
    return width, height


def _lay_out_key(names: Sequence[str], font: _Font, *, top: int, width: int) -> dict[str, tuple[int, int]]:
    """Return the upper left corner of each name's entry, in lines that wrap."""
    positions = {}
    x, y = _GAP, top
    for name in names[:_MAX_KEY_ENTRIES]:
        length = round(font.getlength(one_line(name))) + 32
        if x > _GAP and x + length > width:
            x, y = _GAP, y + _LINE_HEIGHT
        positions[name] = (x, y)
        x += length
    return positions


def _wrapped(caption: str, font: _Font, width: float) -> list[str]:
    """Return a caption's lines, broken at spaces where there are any."""
    lines: list[str] = []
    rest = one_line(caption)
    while font.getlength(rest) > width and len(lines) < _MAX_CAPTION_LINES - 1:
        num_fitting = bisect_right(range(1, len(rest)), width, key=lambda end: font.getlength(rest[:end]))
        space = rest.rfind(" ", 0, num_fitting + 1)
        end = space if space > 0 else max(num_fitting, 1)
        lines.append(rest[:end])
        rest = rest[end:].lstrip()
    return [*lines, rest]


def _caption_height(lines: Sequence[str]) -> int:
    return _LINE_HEIGHT + (len(lines) - 1) * _CAPTION_LINE_HEIGHT


def _cell(image: np.ndarray, lines: Sequence[str], picture_size: tuple[int, int], font: _Font) -> Image.Image:
    width, height = picture_size
    cell = Image.new("RGB", (width, height + _caption_height(lines)), "white")
    picture = Image.fromarray(image if image.ndim == 2 else first_three_bands(image))
    cell.paste(ImageOps.pad(_not_too_thin(picture), picture_size, color="#eee"))
    for index, line in enumerate(lines):
        ImageDraw.Draw(cell).text((1, height + 3 + index * _CAPTION_LINE_HEIGHT), line, "black", font)
    return cell


def _not_too_thin(image: Image.Image) -> Image.Image:
    min_side = max(image.size) // 50
    if min(image.size) >= min_side:
        return image
    return image.resize((max(image.width, min_side), max(image.height, min_side)))


@cache
def font_of_size(size: int) -> ImageFont.FreeTypeFont:
    """Return the font of the captions, for Pillow to draw with. It has more scripts than Pillow's own.

    Args:
        size: Its height in pixels.
    """
    return ImageFont.truetype(str(distribution("matplotlib").locate_file(_FONT_FILE)), size)


def one_line(text: str) -> str:
    """Return text that a font can draw: valid Unicode, with single spaces."""
    return " ".join(text.encode(errors="replace").decode().split())
