"""Decoded images, kept in memory as far as they fit. A hit and a miss give the same pixels."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import get_worker_info

from treadle._vision.files import read_image
from treadle.errors import DataError


class ImageCache:
    def __init__(self, side: int, megabytes: int) -> None:
        self._side, self._room = side, megabytes * 2**20
        self._images: dict[Path, np.ndarray] = {}

    def __getitem__(self, path: Path) -> np.ndarray:
        image = self._images.get(path)
        if image is None:
            image = read_image(path, self._side)
            self._keep(path, image)
        return image

    def check(self, paths: Iterable[Path]) -> dict[Path, str]:
        """Decode every file, and give the problem of each that cannot be."""

        def problem(path: Path) -> str | None:
            try:
                self[path]
            except DataError as error:
                return str(error)
            return None

        paths = list(dict.fromkeys(paths))
        pool = ThreadPoolExecutor(torch.get_num_threads())
        try:
            return {path: found for path, found in zip(paths, pool.map(problem, paths), strict=True) if found}
        finally:
            pool.shutdown(cancel_futures=True)

    def _keep(self, path: Path, image: np.ndarray) -> None:
        worker = get_worker_info()
        cost = image.nbytes * (worker.num_workers if worker else 1)  # each worker fills a copy of its own
        if cost <= self._room:
            self._room -= cost
            self._images[path] = image
