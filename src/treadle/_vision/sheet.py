"""Contact sheets: many captioned pictures on one page."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

_CELL, _CAPTION, _GAP = 176, 22, 6


def contact_sheet(images: Sequence[np.ndarray], captions: Sequence[str]) -> Image.Image:
    columns = min(len(images), 8, math.ceil(math.sqrt(len(images) * 1.5)))
    across, down = _CELL + _GAP, _CELL + _CAPTION + _GAP
    sheet = Image.new("RGB", (columns * across + _GAP, math.ceil(len(images) / columns) * down + _GAP), "white")
    font = ImageFont.load_default(14)
    for place, (image, caption) in enumerate(zip(images, captions, strict=True)):
        cell = Image.new("RGB", (_CELL, _CELL + _CAPTION), "white")  # a long caption ends at the cell's edge
        cell.paste(ImageOps.pad(Image.fromarray(image), (_CELL, _CELL), color="#eee"))
        text = " ".join(caption.encode(errors="replace").decode().split())
        ImageDraw.Draw(cell).text((1, _CELL + 3), text, "black", font)
        sheet.paste(cell, (_GAP + place % columns * across, _GAP + place // columns * down))
    return sheet
