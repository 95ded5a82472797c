"""Finding the same picture in two splits."""

import filecmp
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np

from treadle._vision.bands import resized, visible
from treadle._vision.cache import try_each

T = TypeVar("T")

_GRID, _TOLERANCE = 16, 3


def copies(splits: Mapping[str, Iterable[Path]]) -> Iterator[str]:
    """The quick way, which finds only files with the same bytes."""
    seen: dict[tuple[int, bytes], list[tuple[Path, str]]] = defaultdict(list)
    for split, paths in splits.items():
        for path in paths:
            with suppress(OSError), path.open("rb") as file:
                size = path.stat().st_size
                file.seek(size // 2)
                alike = seen[size, file.read(64)]
                for other, own in alike[:8]:
                    if own != split and other != path and filecmp.cmp(path, other, shallow=False):
                        yield f"{path} ({split}) and {other} ({own})"
                        break
                alike.append((path, split))


def lookalikes(splits: Mapping[str, Mapping[Path, T]], pixels_of: Callable[[T], np.ndarray]) -> Iterator[str]:
    """Also those that were resized or saved anew."""
    earlier: list[tuple[str, np.ndarray]] = []
    for split, files in splits.items():
        thumbnails = try_each(lambda sample: _thumbnail(pixels_of(sample)), files.values())
        names = [f"{file} ({split})" for file in files]
        for place, other in _alike(thumbnails, [own for _, own in earlier]).items():
            yield f"{names[place]} and {earlier[other][0]}"
        earlier += zip(names, thumbnails, strict=True)


def _thumbnail(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(visible(resized(image, (_GRID, _GRID))), cv2.COLOR_RGB2GRAY).ravel()


def _alike(thumbnails: Sequence[np.ndarray], among: Sequence[np.ndarray]) -> dict[int, int]:
    """For each of `thumbnails` that has one, the place of one `among` the others that differs in no cell."""
    from scipy.spatial import KDTree

    if not thumbnails or not among:
        return {}
    distances, places = KDTree(np.array(among)).query(thumbnails, p=np.inf, distance_upper_bound=_TOLERANCE + 0.5)
    return {n: int(places[n]) for n, own in enumerate(thumbnails) if distances[n] < np.inf and np.ptp(own) > 8}
