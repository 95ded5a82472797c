"""Turning what a user gives as a picture into a Pillow image: a tensor, an array, a batch of them, or a figure.

A shape or a type that could mean two things is refused. Values never are: they change as a run trains, and a picture
must not end it.
"""

import io
import math
from typing import Any

import numpy as np
from PIL import Image

from treadle.errors import SettingError

_CHANNEL_COUNTS = (1, 3, 4)
_OVERSHOOT = 0.2
"""How far floats may leave their range and only be clipped, as after bicubic resizing or a decoder."""
_NON_FINITE_COLOUR = (255, 0, 255)
_MIN_GRID_COLUMNS = 8
_GRID_GAP = 2
_MAX_JPEG_SIDE = 65_500


def to_rgb_image(name: str, picture: object) -> Image.Image:
    """Return the picture in RGB, with white behind what is transparent. `name` is for errors."""
    if isinstance(picture, Image.Image):
        image = picture
    elif hasattr(picture, "savefig"):
        buffer = io.BytesIO()
        picture.savefig(buffer, format="png")
        image = Image.open(buffer)
    else:
        image = Image.fromarray(_grid(_to_uint8(_as_batch(name, picture))))
    if max(image.size) > _MAX_JPEG_SIDE:
        raise SettingError(f"The picture {name!r} has a side of {max(image.size):,} pixels, over {_MAX_JPEG_SIDE:,}.")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _as_batch(name: str, picture: Any) -> np.ndarray:
    """Return bools, uint8 or floats of shape (pictures, height, width, channels)."""
    if isinstance(picture, (list, tuple)) and picture:
        batches = [_as_batch(name, item) for item in picture]
        if len({(batch.dtype == np.uint8, batch.shape[1:]) for batch in batches}) > 1:
            raise SettingError(f"The pictures in the list {name!r} differ in size, channels or type. Give them alike.")
        return np.concatenate(batches)
    if hasattr(picture, "detach"):
        tensor = picture.detach().cpu()
        picture = tensor.float() if tensor.is_floating_point() else tensor  # NumPy has no bfloat16
    pixels = np.asarray(picture.convert("RGBA") if isinstance(picture, Image.Image) else picture)

    subject = f"The picture {name!r} is {pixels.dtype} of shape {pixels.shape}"
    if pixels.dtype.kind not in "biuf":
        raise SettingError(
            f"The picture {name!r} is a {type(picture).__name__}. Give a tensor, an array, a Pillow image or a "
            "matplotlib figure."
        )
    if pixels.dtype.kind in "iu" and pixels.dtype != np.uint8:
        raise SettingError(
            f"{subject}, which may be pixels or class labels. Convert pixels to uint8, and labels to floats or colours."
        )
    if pixels.ndim not in (2, 3, 4) or not pixels.size:
        raise SettingError(f"{subject}. Give (height, width), (channels, height, width), or a batch of the latter.")
    if pixels.ndim == 2:
        return pixels[None, :, :, None]
    batch = pixels[None] if pixels.ndim == 3 else pixels
    is_pillows_layout = pixels.dtype == np.uint8 and pixels.shape[2:] == (3,)
    may_be_channels_first = batch.shape[1] in _CHANNEL_COUNTS and not is_pillows_layout
    may_be_channels_last = batch.shape[3] in _CHANNEL_COUNTS
    if may_be_channels_first and may_be_channels_last:
        raise SettingError(f"{subject}, so its channels may come first or last. Give it as a Pillow image, or larger.")
    if not may_be_channels_first and not may_be_channels_last:
        raise SettingError(
            f"{subject}, but needs 1, 3 or 4 channels, first or last. For a batch of grey pictures, give x[:, None]."
        )
    return batch.transpose(0, 2, 3, 1) if may_be_channels_first else batch


def _to_uint8(batch: np.ndarray) -> np.ndarray:
    """Return the batch as RGB or RGBA in uint8. Its pictures share one scale, so that they can be compared."""
    if batch.shape[3] == 1:
        batch = batch.repeat(3, axis=3)
    if batch.dtype == np.uint8:
        return batch
    values = batch.astype(np.float64)
    values[..., :3] = _to_unit_range(values[..., :3])
    values[..., 3:] = _to_unit_range(values[..., 3:])
    pixels = (np.nan_to_num(values, nan=1).clip(0, 1) * 255).round().astype(np.uint8)
    pixels[~np.isfinite(batch).all(axis=3), :3] = _NON_FINITE_COLOUR
    return pixels


def _to_unit_range(values: np.ndarray) -> np.ndarray:
    """Keep values of about 0..1, shift those of about -1..1, and stretch any others from their lowest to highest."""
    finite = values[np.isfinite(values)]
    if not finite.size:
        return values
    low = finite.min()
    high = finite.max()
    if -_OVERSHOOT * high <= low and high <= 1 + _OVERSHOOT:
        return values
    if max(-low, high) <= 1 + _OVERSHOOT:
        return (values + 1) / 2
    return (values - low) / (high - low) if high > low else values


def _grid(batch: np.ndarray) -> np.ndarray:
    """Return the pictures in rows, with white between them."""
    count, height, width, channels = batch.shape
    columns = min(count, max(_MIN_GRID_COLUMNS, math.ceil(math.sqrt(count))))
    rows = math.ceil(count / columns)
    cell_height = height + _GRID_GAP
    cell_width = width + _GRID_GAP
    grid = np.full((rows * cell_height - _GRID_GAP, columns * cell_width - _GRID_GAP, channels), 255, np.uint8)
    for index, pixels in enumerate(batch):
        top = index // columns * cell_height
        left = index % columns * cell_width
        grid[top : top + height, left : left + width] = pixels
    return grid
