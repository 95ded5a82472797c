"""Finding images in other units than their set, such as kelvins among degrees Celsius: the `check_range` setting."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from treadle._vision.measuring import Measurement, summarize
from treadle._vision.ranges import band_statistics
from treadle._vision.raster import Raster

_FULL_SCALES = (1, 255, 4095)
_MARGIN = 0.25
"""How far an image's median may lie outside the scale, as a share of its width."""
_PEAK_FACTOR = 5
"""How many times dimmer or brighter than every training image a new one may be. 12 bits against 16 make 16."""


class StoredRangeCheck(TypedDict):
    """A `RangeCheck` as a run stores it."""

    medians: list[list[float]]
    peaks: list[float]


@dataclass(frozen=True)
class RangeCheck:
    """What an image's values must be like for a model that was trained on a set."""

    medians: tuple[tuple[float, float], ...]
    """For each band, the least and the greatest."""
    peaks: tuple[float, float]
    """Those of the dimmest and the brightest image."""

    @classmethod
    def from_stored(cls, stored: StoredRangeCheck) -> "RangeCheck":
        dimmest, brightest = stored["peaks"]
        return cls(tuple((low, high) for low, high in stored["medians"]), (dimmest, brightest))

    def describe_mismatch(self, raster: Raster) -> str | None:
        """Return how an image is unlike the set, or None if it is not."""
        summary = summarize(raster)
        if summary is None:
            return None
        for band, (median, (low, high)) in enumerate(zip(summary.medians, self.medians, strict=True), 1):
            margin = _MARGIN * (high - low)
            if median < low - margin or median > high + margin:
                where = f" in band {band}" if len(self.medians) > 1 else ""
                return f"its values{where} lie around {median:.6g}, and theirs from {low:.6g} to {high:.6g}"
        dimmest, brightest = self.peaks
        if not dimmest / _PEAK_FACTOR <= summary.peak <= brightest * _PEAK_FACTOR:
            return f"its values reach {summary.peak:.6g}, and theirs between {dimmest:.6g} and {brightest:.6g}"
        return None


def learn_range_check(images: Sequence[Measurement]) -> StoredRangeCheck | None:
    """Return the check that accepts images like these. None if all are blank."""
    summaries = [image.summary for image in images if image.summary]
    if not summaries:
        return None
    ranges = [band.linear_range() for band in band_statistics(images)]
    usual_values = np.concatenate([np.transpose(ranges), [summary.medians for summary in summaries]])  # (rows, bands)
    medians = np.column_stack([np.fmin.reduce(usual_values), np.fmax.reduce(usual_values)])
    peaks = [summary.peak for summary in summaries]
    return {"medians": medians.tolist(), "peaks": [min(peaks), max(peaks)]}


def in_the_same_units(images: Sequence[Measurement]) -> list[Measurement]:
    """Return the images without those that were evidently saved on another scale than most."""
    spans = np.array([(image.summary.low, image.summary.high) for image in images if image.summary])
    if len(spans) < 2:
        return list(images)
    is_odd = np.array([image.summary is not None for image in images])
    is_odd[is_odd] = _far_from_most(spans) | _on_another_full_scale(spans)
    return [images[index] for index in np.flatnonzero(~is_odd).tolist()]


def _far_from_most(spans: np.ndarray) -> np.ndarray:
    """Return which spans lie far from most, as those of a few images in kelvins among degrees Celsius do."""
    low = np.percentile(spans[:, 0], 10, method="lower")
    high = np.percentile(spans[:, 1], 90, method="higher")
    reach = 8 * (high - low) or math.inf
    return (spans[:, 0] > high + reach) | (spans[:, 1] < low - reach)


def _on_another_full_scale(spans: np.ndarray) -> np.ndarray:
    """Return the minority, where some images use 0 to 1, 255 or 4095, and all others are like them but far larger."""
    peaks = np.abs(spans).max(1)
    widths = spans[:, 1] - spans[:, 0]
    for full_scale in _FULL_SCALES:
        is_small = peaks <= full_scale
        if is_small.all() or not is_small.any():
            continue
        small_width = np.median(widths[is_small])
        are_apart = peaks[~is_small].min() > _PEAK_FACTOR * peaks[is_small].max()
        if are_apart and small_width >= full_scale / 8 and np.median(widths[~is_small]) >= 8 * small_width:
            return is_small if is_small.mean() <= 0.5 else ~is_small
    return np.zeros(len(spans), bool)
