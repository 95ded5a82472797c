"""Images of any depth and any number of bands, as the uint8 that a model is given."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from treadle._vision.decoding import as_bytes, read_bands
from treadle.errors import DataError

_SAMPLED, _ROWS = 12, 256


@dataclass(frozen=True)
class Bands:
    """Decodes to uint8 of shape (height, width, `count`), resized by `scale`. One grey band counts as three."""

    count: int = 3
    ranges: tuple[tuple[float, float], ...] | None = None
    """For images of over 8 bits, each band's values that become 0 and 255."""
    scale: float = 1.0

    @classmethod
    def stored(cls, facts: Mapping[str, Any], scale: float = 1.0) -> "Bands":
        return cls(facts["bands"], facts["ranges"] and tuple((low, high) for low, high in facts["ranges"]), scale)

    def __call__(self, path: Path) -> np.ndarray:
        values = read_bands(path)
        if _count(values) != self.count:
            raise DataError(f"{path} has {values.shape[2]} band(s), and the training images have {self.count}.")
        if values.dtype != np.uint8:
            values = self._stretched(values) if self.ranges else as_bytes(values)
        return resized(values if values.shape[2] > 1 else values.repeat(3, 2), scaled(values.shape[1::-1], self.scale))

    def _stretched(self, values: np.ndarray) -> np.ndarray:
        low, high = np.array(self.ranges, np.float32).T
        out = np.empty((*values.shape[:2], self.count), np.uint8)
        for top in range(0, len(values), _ROWS):  # in strips: a tile in floats is four times its size
            shares = (np.nan_to_num(values[top : top + _ROWS]).clip(low, high) - low) / (high - low)
            out[top : top + _ROWS] = (shares * 255).round()
        return out


def learn_bands(paths: Sequence[Path]) -> dict[str, Any]:
    """The facts for `Bands.stored`, from a few images. Twelve bits in a 16-bit file would otherwise be nearly black."""
    samples = []
    for path in paths[:: -(-len(paths) // _SAMPLED)] if paths else ():
        with suppress(DataError):  # reported when every file is opened
            values = read_bands(path)
            step = max(1, round((values.shape[0] * values.shape[1] / 50_000) ** 0.5))
            samples.append(values[::step, ::step].copy())
    count = Counter(map(_count, samples)).most_common(1)[0][0] if samples else 3
    deep = [values for values in samples if values.dtype != np.uint8 and _count(values) == count]
    if not deep:
        return {"bands": count, "ranges": None}
    pixels = np.concatenate([np.broadcast_to(v, (*v.shape[:2], count)).reshape(-1, count) for v in deep])
    return {"bands": count, "ranges": [_range(band.astype(np.float64)) for band in pixels.T]}


def scaled(size: Sequence[int], scale: float) -> tuple[int, int]:
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def resized(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if size == image.shape[1::-1]:
        return image
    method = cv2.INTER_AREA if size[0] < image.shape[1] else cv2.INTER_LINEAR
    parts = [cv2.resize(image[..., n : n + 4], size, interpolation=method) for n in range(0, image.shape[2], 4)]
    return parts[0] if len(parts) == 1 else np.dstack(parts)


def visible(image: np.ndarray) -> np.ndarray:
    """The first three bands, to look at."""
    return np.ascontiguousarray(image[..., [0, 1, 2 if image.shape[2] > 2 else 0]])


def _count(values: np.ndarray) -> int:
    return 3 if values.shape[2] == 1 else values.shape[2]


def _range(values: np.ndarray) -> list[float]:
    values = values[
        np.isfinite(values) & (np.abs(values) < 1e30) & ~np.isin(values, (-9999, -32767, -32768))
    ]  # no data
    low, high = np.percentile(values, (0.1, 99.9)).astype(np.float32).tolist() if len(values) else (0.0, 0.0)
    return [low, high if high > low else low + max(1.0, abs(low))]
