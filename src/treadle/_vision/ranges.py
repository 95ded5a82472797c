"""The one scale of a set of images that are not of 8 bits: which values become the levels 0 to 255."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treadle._vision.measuring import Measurement

_SEGMENTS = 12
"""The most straight pieces in a scale with tails. Each has the same number of levels."""


def scale_of(images: Sequence[Measurement]) -> list[list[float]]:
    """Return, for each band, the values that become evenly spaced levels from 0 to 255."""
    return [band.knots() for band in band_statistics(images)]


class BandStatistics(NamedTuple):
    """How one band's values are spread over a set of images. The fields are in rising order."""

    padded_minimum: float
    minimum: float
    bulk_low: float
    bulk_high: float
    """The bulk is all but the lowest and the highest 0.1% of the values."""
    maximum: float
    padded_maximum: float

    def linear_range(self) -> list[float]:
        """Return the range from the least value to the greatest, cut so that the bulk fills at least a third of it."""
        low = self.padded_minimum
        high = self.padded_maximum
        if self.bulk_high > self.bulk_low:
            return [max(low, 2 * self.bulk_low - self.bulk_high), min(high, 2 * self.bulk_high - self.bulk_low)]
        return [low, high if high > low else low + max(1.0, abs(low))]

    def knots(self) -> list[float]:
        """Return the values that become evenly spaced levels from 0 to 255: two, if a straight line clips none.

        Values far from the bulk may be hot pixels, or the very spots that a model is to find. So neither they nor the
        bulk are given up: the bulk keeps a third of the levels, and the tails are compressed into the rest.
        """
        low, high = self.linear_range()
        has_low_tail = self.minimum < low
        has_high_tail = self.maximum > high
        if not (has_low_tail or has_high_tail):
            return [low, high]
        if has_low_tail:
            low = self.bulk_low
        if has_high_tail:
            high = self.bulk_high
        linear_segments = math.ceil((high - low) / (self.bulk_high - self.bulk_low) * (_SEGMENTS / 3))
        tail_segments = (_SEGMENTS - linear_segments) // (has_low_tail + has_high_tail)
        knots = np.linspace(low, high, linear_segments + 1).tolist()
        if has_low_tail:
            knots = _tail(low, self.minimum, self.padded_minimum, tail_segments)[::-1] + knots
        if has_high_tail:
            knots += _tail(high, self.maximum, self.padded_maximum, tail_segments)
        return knots


def _tail(start: float, end: float, padded_end: float, num_segments: int) -> list[float]:
    """Return the knots after `start`, over which the level grows as the square root of the distance."""
    if padded_end != end:  # a saturated spot stays brighter than any other
        return [*_tail(start, end, end, num_segments - 1), padded_end]
    shares = np.linspace(0, 1, num_segments + 1)[1:-1] ** 2
    return [*(start + shares * (end - start)).tolist(), end]


def band_statistics(images: Sequence[Measurement]) -> list[BandStatistics]:
    """Return the statistics of each band over all the images."""
    samples = np.concatenate([image.sample for image in images])  # (pixels, bands)
    extremes = np.concatenate([image.extremes for image in images])
    padded_extremes = np.concatenate([image.padded_extremes for image in images])
    statistics = []
    for band, sample in enumerate(samples.T):
        low, high = _bulk(sample[~np.isnan(sample)])
        padded_minimum, padded_maximum = _bounds(padded_extremes[:, band], default=(0.0, 0.0))
        minimum, maximum = _bounds(extremes[:, band], default=(padded_minimum, padded_maximum))
        statistics.append(BandStatistics(padded_minimum, minimum, low, high, maximum, padded_maximum))
    return statistics


def _bounds(values: np.ndarray, default: tuple[float, float]) -> tuple[float, float]:
    values = values[~np.isnan(values)]
    return (float(values.min()), float(values.max())) if len(values) else default


def _bulk(sample: np.ndarray) -> list[float]:
    """Return the range of most values. A few far values do not count, however often they occur: they may be no-data."""
    if not len(sample):
        return [0.0, 0.0]
    distinct = np.unique(sample)
    num_outer = min(3, len(distinct) // 8)
    low = distinct[num_outer]
    high = distinct[-1 - num_outer]
    is_near = (sample >= 2 * low - high) & (sample <= 2 * high - low)
    return np.percentile(sample[is_near], (0.1, 99.9)).tolist()
