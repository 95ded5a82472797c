"""Contact sheets: many captioned pictures on one page."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from treadle._run.outputs import write_output
from treadle._vision.bands import visible

Colour = tuple[int, int, int]

_CAPTION, _GAP, _MAX_KEY = 22, 6, 60


def contact_sheet(
    images: Sequence[np.ndarray],
    captions: Sequence[str],
    *,
    side: int = 176,
    columns: int | None = None,
    key: Mapping[str, Colour] | None = None,
) -> Image.Image:
    """Cells are `side` long, and as high or wide as their pictures need. `key` names the colours, at the foot."""
    columns = columns or min(len(images), 8, math.ceil(math.sqrt(len(images) * 1.5)))
    shares = np.max([np.divide(image.shape[1::-1], max(image.shape[:2])) for image in images], axis=0)
    width, height = (round(side * max(share, 0.4)) for share in shares)
    across, down = width + _GAP, height + _CAPTION + _GAP
    font, foot = ImageFont.load_default(14), math.ceil(len(images) / columns) * down + _GAP
    places, x, y = {}, _GAP, foot
    for name in list(key or {})[:_MAX_KEY]:
        length = round(font.getlength(_plain(name))) + 32
        if x > _GAP and x + length > columns * across:
            x, y = _GAP, y + _CAPTION
        places[name], x = (x, y), x + length
    sheet = Image.new("RGB", (columns * across + _GAP, y + (_CAPTION + _GAP if key else 0)), "white")
    for place, (image, caption) in enumerate(zip(images, captions, strict=True)):
        cell = Image.new("RGB", (width, height + _CAPTION), "white")  # a long caption ends at the cell's edge
        picture = Image.fromarray(image if image.ndim == 2 else visible(image))
        cell.paste(ImageOps.pad(_not_too_thin(picture), (width, height), color="#eee"))
        ImageDraw.Draw(cell).text((1, height + 3), _plain(caption), "black", font)
        sheet.paste(cell, (_GAP + place % columns * across, _GAP + place // columns * down))
    pen = ImageDraw.Draw(sheet)
    for name, (x, y) in places.items():
        pen.rectangle((x, y + 2, x + 13, y + 15), (key or {})[name], "#666")
        pen.text((x + 18, y), _plain(name), "black", font)
    return sheet


def save_picture(picture: Image.Image, path: Path) -> None:
    """As an output of its own, which replaces no file of the user's."""
    write_output(path, encoded(picture, path.suffix))


def encoded(picture: Image.Image, suffix: str = ".jpg") -> bytes:
    out = io.BytesIO()
    if suffix.lower() == ".png":
        picture.save(out, "PNG")
    else:
        picture.save(out, "JPEG", quality=90)
    return out.getvalue()


def tail(name: str, length: int) -> str:
    """The end of a file's name, which is where names differ."""
    return name if len(name) <= length else f"...{name[3 - length :]}"


def _not_too_thin(image: Image.Image) -> Image.Image:
    least = max(image.size) // 50
    return image.resize((max(image.width, least), max(image.height, least))) if min(image.size) < least else image


def _plain(text: str) -> str:
    return " ".join(text.encode(errors="replace").decode().split())
