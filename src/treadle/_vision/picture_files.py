"""Encoding the pictures that Treadle writes."""

import io

from PIL import Image


def encode_picture(picture: Image.Image, suffix: str = ".jpg") -> bytes:
    """Return the bytes of a picture's file.

    Args:
        picture: What to encode.
        suffix: `.png` gives a PNG, and any other a JPEG.
    """
    buffer = io.BytesIO()
    if suffix.lower() == ".png":
        picture.save(buffer, "PNG")
    else:
        picture.save(buffer, "JPEG", quality=90)
    return buffer.getvalue()
