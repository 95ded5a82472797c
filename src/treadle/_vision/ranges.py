"""The values of a set of images that are not of 8 bits: its one scale, and which images are unlike the rest."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle._vision.cache import try_each
from treadle._vision.decoding import Raster

_MOST_IMAGES = 1000
_PIXELS_OF_A_SET = 1_000_000
_ROWS = 256
_SEGMENTS = 12
"""The straight pieces of a scale with tails. Each has the same number of levels."""
_USUAL_NO_DATA = (-9999, -32767, -32768)
"""Files often hold these without declaring them."""
_FULL_SCALES = (1, 255, 4095)
_MARGIN = 0.25
"""How far an image's median may lie outside the scale, as a share of its width."""
_PEAK_FACTOR = 5
"""How many times dimmer or brighter than every training image a new one may be. 12 bits against 16 make 16."""


class Summary(NamedTuple):
    """Of one image's measurements."""

    medians: np.ndarray
    """Of each band; NaN for one that is blank."""
    low: float
    high: float

    @property
    def peak(self) -> float:
        return max(abs(self.low), abs(self.high))


@dataclass(frozen=True)
class Accepted:
    """What an image's values must be like for a model that was trained on a set."""

    medians: tuple[tuple[float, float], ...]
    """For each band, the least and the greatest."""
    peaks: tuple[float, float]
    """Those of the dimmest and the brightest image."""

    @classmethod
    def stored(cls, facts: Mapping[str, Any]) -> "Accepted":
        return cls(tuple(map(tuple, facts["medians"])), tuple(facts["peaks"]))

    def objection(self, raster: Raster) -> str | None:
        """How an image is unlike the set, if it is."""
        summary = _summary(_without_padding(_measurements(raster), raster.values.dtype))
        if summary is None:
            return None
        for band, (median, (least, most)) in enumerate(zip(summary.medians, self.medians, strict=True), 1):
            margin = _MARGIN * (most - least)
            if median < least - margin or median > most + margin:
                where = f" in band {band}" if len(self.medians) > 1 else ""
                return f"its values{where} lie around {median:.6g}, and theirs from {least:.6g} to {most:.6g}"
        least, most = self.peaks
        if not least / _PEAK_FACTOR <= summary.peak <= most * _PEAK_FACTOR:
            return f"its values reach {summary.peak:.6g}, and theirs between {least:.6g} and {most:.6g}"
        return None


class Measured(NamedTuple):
    summary: Summary | None
    sample: np.ndarray
    """(pixels, bands), with NaN for what is no measurement."""
    extremes: np.ndarray
    """(4, bands): the least value, the least and the greatest that are not padding, and the greatest."""


def measure_set(paths: Sequence[Path], read: Callable[[Path], Raster]) -> list[Measured]:
    """A file that `read` refuses is passed over: it is reported when every file is opened."""
    chosen = evenly(paths, _MOST_IMAGES)

    def measure(path: Path) -> Measured:
        raster = read(path)
        extremes = _extremes(raster)
        values = _without_padding(_measurements(raster), raster.values.dtype)
        sample = np.random.default_rng(0).permutation(values)[: _PIXELS_OF_A_SET // len(chosen)].copy()
        return Measured(_summary(values), sample, extremes)

    return [each for each in try_each(measure, chosen) if isinstance(each, Measured)]


def scale_of(images: Sequence[Measured]) -> list[list[float]]:
    """Each band's values that become evenly spaced levels from 0 to 255."""
    return [band.knots() for band in _band_statistics(images)]


def accepted_by(images: Sequence[Measured]) -> dict[str, Any] | None:
    """The facts for `Accepted.stored`."""
    ranges = [band.linear_range() for band in _band_statistics(images)]
    summaries = [image.summary for image in images if image.summary]
    if not summaries:
        return None
    usual = np.concatenate([np.transpose(ranges), [summary.medians for summary in summaries]])
    medians = np.column_stack([np.fmin.reduce(usual), np.fmax.reduce(usual)])
    peaks = [summary.peak for summary in summaries]
    return {"medians": medians.tolist(), "peaks": [min(peaks), max(peaks)]}


def in_the_same_units(images: Sequence[Measured]) -> list[Measured]:
    """Without those that were evidently saved on another scale than most, which would flatten the rest."""
    spans = np.array([(image.summary.low, image.summary.high) for image in images if image.summary])
    if len(spans) < 2:
        return list(images)
    is_odd = iter(_far_from_most(spans) | _on_another_full_scale(spans))
    return [image for image in images if not (image.summary and next(is_odd))]


def evenly(paths: Sequence[Path], most: int) -> Sequence[Path]:
    return paths[:: max(1, math.ceil(len(paths) / most))]


def _far_from_most(spans: np.ndarray) -> np.ndarray:
    """Such as a few images in kelvins among those in degrees Celsius."""
    low = np.percentile(spans[:, 0], 10, method="lower")
    high = np.percentile(spans[:, 1], 90, method="higher")
    reach = 8 * (high - low) or math.inf
    return (spans[:, 0] > high + reach) | (spans[:, 1] < low - reach)


def _on_another_full_scale(spans: np.ndarray) -> np.ndarray:
    """The fewer, where some images make use of 0 to 1, 255 or 4095, and all others are like them but far larger."""
    peaks, widths = np.abs(spans).max(1), spans[:, 1] - spans[:, 0]
    for full in _FULL_SCALES:
        is_small = peaks <= full
        if is_small.all() or not is_small.any():
            continue
        width = np.median(widths[is_small])
        is_apart = peaks[~is_small].min() > _PEAK_FACTOR * peaks[is_small].max()
        if is_apart and width >= full / 8 and np.median(widths[~is_small]) >= 8 * width:
            return is_small if is_small.mean() <= 0.5 else ~is_small
    return np.zeros(len(spans), bool)


def _measurements(raster: Raster) -> np.ndarray:
    """Some of its pixels, as (pixels, bands), with NaN where there is no data."""
    part = raster.subsampled()
    values = part.values.astype(np.float64)
    values[_is_missing(part)] = np.nan
    return values.reshape(-1, values.shape[2])


def _is_missing(raster: Raster) -> np.ndarray:
    missing = raster.missing_values() | raster.missing_pixels()[..., None]
    if raster.values.dtype.kind != "u":
        values = raster.values.astype(np.result_type(raster.values, np.float32), copy=False)
        missing |= np.isin(values, _USUAL_NO_DATA) | (np.abs(values) > 1e30)
    return missing


def _extremes(raster: Raster) -> np.ndarray:
    """Return `Measured.extremes`. Every pixel counts, since a subsample would miss small spots."""
    height, _, num_bands = raster.values.shape
    extremes = np.full((4, num_bands), np.nan)
    for top in range(0, height, _ROWS):
        strip = raster.part(slice(top, top + _ROWS))
        missing = _is_missing(strip)
        for band in range(num_bands):
            values = strip.values[..., band][~missing[..., band]]
            unpadded = values[~_is_padding(values, values.dtype)]
            for low_row, high_row, chosen in ((0, 3, values), (1, 2, unpadded)):
                if len(chosen):
                    extremes[low_row, band] = np.fmin(extremes[low_row, band], chosen.min())
                    extremes[high_row, band] = np.fmax(extremes[high_row, band], chosen.max())
    return extremes


def _is_padding(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Borders and dead pixels hold 0 or the type's largest value, however far that is from the measurements."""
    largest = 0 if dtype.kind == "f" else np.iinfo(dtype).max
    return (values == 0) | (values == largest)


def _without_padding(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.where(_is_padding(values, dtype), np.nan, values)


def _summary(values: np.ndarray) -> Summary | None:
    """Nothing for an image that is all but blank."""
    bands = [band[~np.isnan(band)] for band in values.T]
    is_blank = [len(band) < 0.05 * len(values) for band in bands]
    if all(is_blank):
        return None
    medians = [np.nan if blank else np.median(band) for band, blank in zip(bands, is_blank, strict=True)]
    return Summary(np.array(medians), *np.percentile(np.concatenate(bands), (1, 99)).tolist())


class _BandStatistics(NamedTuple):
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


def _band_statistics(images: Sequence[Measured]) -> list[_BandStatistics]:
    samples = np.concatenate([image.sample for image in images])
    extremes = np.stack([image.extremes for image in images])  # (images, 4, bands)
    padded_minima, minima = np.nan_to_num(np.fmin.reduce(extremes[:, :2])).tolist()
    maxima, padded_maxima = np.nan_to_num(np.fmax.reduce(extremes[:, 2:])).tolist()
    statistics = []
    for band, sample in enumerate(samples.T):
        low, high = _bulk(sample[~np.isnan(sample)])
        minimum = max(minima[band], padded_minima[band])  # a band may hold nothing but padding
        statistics.append(_BandStatistics(padded_minima[band], minimum, low, high, maxima[band], padded_maxima[band]))
    return statistics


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
