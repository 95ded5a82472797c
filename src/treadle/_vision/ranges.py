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
_PIXELS_OF_AN_IMAGE = 65_536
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
    """(2, bands)"""


def measure_set(paths: Sequence[Path], read: Callable[[Path], Raster]) -> list[Measured]:
    """A file that `read` refuses is passed over: it is reported when every file is opened."""
    chosen = evenly(paths, _MOST_IMAGES)

    def measure(path: Path) -> Measured:
        raster = read(path)
        values = _measurements(raster)
        extremes = np.stack([np.fmin.reduce(values), np.fmax.reduce(values)])
        values = _without_padding(values, raster.values.dtype)
        sample = np.random.default_rng(0).permutation(values)[: _PIXELS_OF_A_SET // len(chosen)].copy()
        return Measured(_summary(values), sample, extremes)

    return [each for each in try_each(measure, chosen) if isinstance(each, Measured)]


def scale_of(images: Sequence[Measured]) -> list[list[float]]:
    """Each band's values that become 0 and 255."""
    samples = np.concatenate([image.sample for image in images])
    extremes = np.concatenate([image.extremes for image in images])
    return [_range(*band) for band in zip(samples.T, extremes.T, strict=True)]


def accepted_by(images: Sequence[Measured], ranges: Sequence[Sequence[float]]) -> dict[str, Any] | None:
    """The facts for `Accepted.stored`."""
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
    step = slice(None, None, math.ceil(math.sqrt(math.prod(raster.values.shape[:2]) / _PIXELS_OF_AN_IMAGE)))
    part = raster.part(step, step)
    values = part.values.astype(np.float64)
    values[part.missing_values() | np.isin(values, _USUAL_NO_DATA) | (np.abs(values) > 1e30)] = np.nan
    values[part.missing_pixels()] = np.nan
    return values.reshape(-1, values.shape[2])


def _without_padding(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Borders and dead pixels hold 0 or the type's largest value, however far that is from the measurements."""
    largest = 0 if dtype.kind == "f" else np.iinfo(dtype).max
    return np.where((values == 0) | (values == largest), np.nan, values)


def _summary(values: np.ndarray) -> Summary | None:
    """Nothing for an image that is all but blank."""
    bands = [band[~np.isnan(band)] for band in values.T]
    is_blank = [len(band) < 0.05 * len(values) for band in bands]
    if all(is_blank):
        return None
    medians = [np.nan if blank else np.median(band) for band, blank in zip(bands, is_blank, strict=True)]
    return Summary(np.array(medians), *np.percentile(np.concatenate(bands), (1, 99)).tolist())


def _range(sample: np.ndarray, extremes: np.ndarray) -> list[float]:
    """From the least value to the greatest, as far as that leaves the bulk of the values a third of the levels."""
    sample, extremes = sample[~np.isnan(sample)], extremes[~np.isnan(extremes)]
    least, most = (float(extremes.min()), float(extremes.max())) if len(extremes) else (0.0, 0.0)
    low, high = np.percentile(sample, (0.1, 99.9)).tolist() if len(sample) else (0.0, 0.0)
    if high > low:
        return [max(least, 2 * low - high), min(most, 2 * high - low)]
    return [least, most if most > least else least + max(1.0, abs(least))]
