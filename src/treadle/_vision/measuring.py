"""Measuring the values of images that are not of 8 bits: a sample, the extremes and a summary of each."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from treadle._vision.parallel import map_catching_data_errors
from treadle._vision.raster import STRIP_ROWS, Raster

_MAX_IMAGES = 1000
_PIXELS_OF_A_SET = 1_000_000
_USUAL_NO_DATA = (-9999, -32767, -32768)
"""These never count towards a scale, even where they lie too near the measurements to be taken for fill values."""
_MIN_MEASURED_SHARE = 0.05


class Summary(NamedTuple):
    """Where one image's values lie."""

    medians: np.ndarray
    """Of each band; NaN for one that is blank."""
    low: float
    """The 1st percentile of all bands."""
    high: float
    """The 99th percentile of all bands."""

    @property
    def peak(self) -> float:
        return max(abs(self.low), abs(self.high))


class Measurement(NamedTuple):
    """What is known of one image's values."""

    summary: Summary | None
    sample: np.ndarray
    """(pixels, bands), with NaN for padding and no-data."""
    extremes: np.ndarray
    """(2, bands): the least and the greatest value that is not padding, or NaN."""
    padded_extremes: np.ndarray
    """The same, with padding counted."""


def measure_images(paths: Sequence[Path], read: Callable[[Path], Raster]) -> list[Measurement]:
    """Measure up to 1,000 of the images.

    A file that `read` refuses is passed over: it is reported when every file is opened.
    """
    chosen = evenly_spaced(paths, _MAX_IMAGES)

    def measure(path: Path) -> Measurement:
        raster = read(path)
        values = _measured_values(raster)
        sample = np.random.default_rng(0).permutation(values)[: _PIXELS_OF_A_SET // len(chosen)].copy()
        return Measurement(_summary_of(values), sample, *_extremes(raster))

    return [result for result in map_catching_data_errors(measure, chosen) if isinstance(result, Measurement)]


def summarize(raster: Raster) -> Summary | None:
    """Return where an image's values lie. None for one that is all but blank."""
    return _summary_of(_measured_values(raster))


def evenly_spaced(paths: Sequence[Path], max_count: int) -> Sequence[Path]:
    return paths[:: max(1, math.ceil(len(paths) / max_count))]


def _measured_values(raster: Raster) -> np.ndarray:
    """Return some of an image's pixels, as (pixels, bands), with NaN for padding and no-data."""
    sample = raster.subsampled()
    values = sample.values.astype(np.float64)
    values[_is_missing(sample) | _is_padding(sample.values)] = np.nan
    return values.reshape(-1, raster.num_bands)


def _extremes(raster: Raster) -> tuple[np.ndarray, np.ndarray]:
    """Return the extremes without padding and with it. Every pixel counts, since a sample would miss small spots."""
    extremes = np.full((2, raster.num_bands), np.nan)
    padded_extremes = extremes.copy()
    for top in range(0, len(raster.values), STRIP_ROWS):
        strip = raster.sliced(slice(top, top + STRIP_ROWS))
        has_data = ~_is_missing(strip)
        for band in range(raster.num_bands):
            values = strip.values[..., band][has_data[..., band]]
            _widen(padded_extremes[:, band], values)
            _widen(extremes[:, band], values[~_is_padding(values)])
    return extremes, padded_extremes


def _widen(bounds: np.ndarray, values: np.ndarray) -> None:
    if len(values):
        bounds[0] = np.fmin(bounds[0], values.min())
        bounds[1] = np.fmax(bounds[1], values.max())


def _is_missing(raster: Raster) -> np.ndarray:
    missing = raster.missing_values() | raster.missing_pixels()[..., None]
    if raster.values.dtype.kind != "u":
        values = raster.values.astype(np.result_type(raster.values, np.float32), copy=False)
        missing |= np.isin(values, _USUAL_NO_DATA) | (np.abs(values) > 1e30)
    return missing


def _is_padding(values: np.ndarray) -> np.ndarray:
    """Borders and dead pixels hold 0 or the type's largest value, however far that is from the measurements."""
    if values.dtype.kind == "f":
        return values == 0
    return (values == 0) | (values == np.iinfo(values.dtype).max)


def _summary_of(values: np.ndarray) -> Summary | None:
    bands = [band[~np.isnan(band)] for band in values.T]
    min_count = _MIN_MEASURED_SHARE * len(values)
    if all(len(band) < min_count for band in bands):
        return None
    medians = [np.nan if len(band) < min_count else np.median(band) for band in bands]
    low, high = np.percentile(np.concatenate(bands), (1, 99)).tolist()
    return Summary(np.array(medians), low, high)
