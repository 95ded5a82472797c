"""A decoded image with its alpha and its no-data, and its conversion to the uint8 that a model is given."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

Ranges = Sequence[Sequence[float]]
"""For each band, the values that become evenly spaced levels from 0 to 255. Two values make a linear scale."""

WHITE = 255
"""What a model is given where a pixel is transparent or has no data."""

STRIP_ROWS = 256
"""Large images are converted in strips of this height, since a tile in floats is several times its size."""

_SUBSAMPLE_SIDE = 256
_NINES = (999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 999999)
_CUSTOMARY_FILL_VALUES = (*_NINES, *(-value for value in _NINES), -99, -99.9, -99.99, -999, -32767, -32768)
_HUGE = 1e15
_MAX_FILL_VALUES = 4


@dataclass(frozen=True)
class Raster:
    """An upright image. Palettes and other colour spaces have become RGB, and under 8 bits span 0 to 255."""

    values: np.ndarray
    """(height, width, bands)"""
    alpha: np.ndarray | None = None
    """(height, width), of the same type."""
    no_data: float | None = None
    """The value that the file declares to stand for no data."""
    masked: np.ndarray | None = None
    """True where the file's own mask hides a pixel."""
    fill_values: tuple[float, ...] = ()
    """Values such as -999 that stand for no data, though the file does not declare them."""
    is_alpha_unused: bool = False
    """Whether `alpha` is only padding, so that every pixel counts as opaque."""

    @property
    def num_bands(self) -> int:
        return self.values.shape[2]

    def with_alpha_as_band(self) -> "Raster":
        """Return the image with its alpha, if it has one, as a last band."""
        if self.alpha is None:
            return self
        return replace(self, values=np.dstack([self.values, self.alpha]), alpha=None)

    def with_band_as_alpha(self) -> "Raster":
        """Return the image with its last band as alpha.

        An alpha with one value says nothing: programs pad RGB with 0, and 16 bits with 255. But an image of one
        colour that is transparent everywhere is a blank one.
        """
        values = self.values[..., :-1]
        alpha = self.values[..., -1]
        is_unused = alpha.min() == alpha.max()
        if is_unused and alpha[0, 0] == 0:
            is_unused = (values != values[0, 0]).any()
        return replace(self, values=values, alpha=alpha, is_alpha_unused=bool(is_unused))

    def with_fill_values(self) -> "Raster":
        """Return the image with its `fill_values`: the customary ones that lie apart from all its other values."""
        if self.values.dtype.kind not in "if":
            return self
        extremes = np.array([np.fmin.reduce(self.values, None), np.fmax.reduce(self.values, None)], np.float64)
        if not _looks_like_fill(extremes).any():
            return self
        sample = self.subsampled()
        distinct = np.union1d(sample.values[~sample.missing_values()], extremes[np.isfinite(extremes)])
        is_candidate = _looks_like_fill(distinct)
        candidates = distinct[is_candidate]
        others = distinct[~is_candidate]
        if len(candidates) > _MAX_FILL_VALUES:  # measurements in units that make them huge
            return self
        if len(others):
            margin = (others[-1] - others[0]) / 4
            candidates = candidates[(candidates < others[0] - margin) | (candidates > others[-1] + margin)]
        return replace(self, fill_values=tuple(candidates.tolist()))

    def sliced(self, *index: slice) -> "Raster":
        """Return a view of some rows, or of some rows and columns."""
        alpha = None if self.alpha is None else self.alpha[index]
        masked = None if self.masked is None else self.masked[index]
        return replace(self, values=self.values[index], alpha=alpha, masked=masked)

    def subsampled(self) -> "Raster":
        """Return a regular grid of at most about 256 x 256 of its pixels."""
        height, width = self.values.shape[:2]
        step = slice(None, None, math.ceil(math.sqrt(height * width) / _SUBSAMPLE_SIDE))
        return self.sliced(step, step)

    def missing_values(self) -> np.ndarray:
        """Return, for each band of each pixel, whether it is the declared value, a fill value or not finite."""
        values = self.values
        if values.dtype.kind == "f":
            missing = ~np.isfinite(values)
            if self.no_data is not None:  # the header's text is often rounded, as in -3.40282e+38
                tolerance = 2e-6 if abs(self.no_data) > 1e30 else 2e-7
                missing |= np.isclose(values, np.float64(self.no_data), rtol=tolerance, atol=0)
        elif self.no_data is not None:
            missing = values == self.no_data
        else:
            missing = np.zeros(values.shape, bool)
        for fill_value in self.fill_values:
            missing |= values == fill_value
        return missing

    def missing_pixels(self) -> np.ndarray:
        """Return, for each pixel, whether it is transparent, masked or missing in every band."""
        missing = np.all(self.missing_values(), 2)
        if self.alpha is not None and not self.is_alpha_unused:
            missing |= self.alpha == 0
        if self.masked is not None:
            missing |= self.masked
        return missing

    def as_bytes(self, ranges: Ranges | None = None) -> np.ndarray:
        """Return uint8 of shape (height, width, bands), with grey as three bands.

        Args:
            ranges: The scale of values that are not uint8. By default it spans their type, or 0 to 1 for floats.
        """
        is_complete = self.alpha is None and self.no_data is None and self.masked is None
        if self.values.dtype == np.uint8 and is_complete:
            pixels = self.values
        else:
            pixels = np.empty(self.values.shape, np.uint8)
            for top in range(0, len(pixels), STRIP_ROWS):
                rows = slice(top, top + STRIP_ROWS)
                pixels[rows] = self.sliced(rows)._levels(ranges).round()
        return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if self.num_bands == 1 else pixels

    def _levels(self, ranges: Ranges | None) -> np.ndarray:
        """Return floats from 0 to 255."""
        levels = self.values.astype(np.result_type(self.values, np.float32))
        if self.values.dtype != np.uint8:
            levels = _on_scale(levels, ranges or [(0, full_scale(self.values.dtype))])
            levels[self.missing_values()] = 0
        if self.alpha is not None and not self.is_alpha_unused:
            # As a viewer shows it: the colour under a transparent pixel is arbitrary.
            opacity = self.alpha[..., None] / np.float32(full_scale(self.alpha.dtype))
            levels = WHITE + (levels - WHITE) * opacity
        levels[self.missing_pixels()] = WHITE
        return levels


def full_scale(dtype: np.dtype) -> int:
    """Return the value of white, and of an opaque alpha, in a type."""
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max


def opaque_share(alpha: np.ndarray) -> float:
    """Return the share of the visible pixels that are fully opaque.

    It tells true alpha from infrared, which is often saved as alpha.
    """
    num_visible = np.count_nonzero(alpha)
    if not num_visible:
        return 1.0
    return float(np.count_nonzero(alpha == full_scale(alpha.dtype)) / num_visible)


def in_native_byte_order(values: np.ndarray) -> np.ndarray:
    """Return the values in this machine's byte order. They are copied only if theirs differs."""
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _on_scale(values: np.ndarray, ranges: Ranges) -> np.ndarray:
    if all(len(knots) == 2 for knots in ranges):
        low, high = np.array(ranges, values.dtype).T
        return (values.clip(low, high) - low) / (high - low) * 255
    bands = [np.interp(values[..., band], knots, np.linspace(0, 255, len(knots))) for band, knots in enumerate(ranges)]
    return np.dstack(bands)


def _looks_like_fill(values: np.ndarray) -> np.ndarray:
    is_customary = np.isclose(values[:, None], _CUSTOMARY_FILL_VALUES, rtol=2e-7, atol=0).any(1)
    return is_customary | (np.abs(values) >= _HUGE)
