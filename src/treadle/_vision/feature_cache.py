"""The cache of a frozen backbone's features: in memory as far as they fit, and then on disk."""

import hashlib
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from treadle._version import __version__
from treadle._vision.disk_cache import DiskCache


class FeatureCache:
    """Keeps what a function makes of each image, by the image's content. A hit and a miss give equal bits.

    Each image is computed alone, since the bits of a matrix product may depend on the other rows of its batch.

    Args:
        memory_mb: The most memory to fill.
        disk_mb: The most that `folder` may hold. With 0, the disk is not used.
        folder: Where features go that do not fit in memory. By default it is in the user's cache folder.
    """

    def __init__(self, memory_mb: int, disk_mb: int = 0, folder: Path | None = None) -> None:
        self._free_bytes = memory_mb * 2**20
        self._memory: dict[str, list[Tensor]] = {}
        self._disk = DiskCache(folder, disk_mb) if disk_mb else None
        self._machine = ascii((__version__, torch.__version__, version("timm"), torch.cpu.get_capabilities()))

    def get(self, images: Tensor, compute: Callable[[Tensor], list[Tensor]], function_key: str) -> list[Tensor]:
        """Return the results of `compute` for each image, joined along their first dimension.

        Args:
            images: A batch (N, bands, H, W) on the CPU.
            compute: Takes a batch of one image.
            function_key: Stands for all that `compute` depends on besides the image.
        """
        context = ascii((function_key, images.shape[1:], images.dtype, torch.get_num_threads(), self._machine))
        context_digest = hashlib.sha256(context.encode())
        results = []
        for pixels in images.detach().permute(0, 2, 3, 1).contiguous().split(1):
            digest = context_digest.copy()
            digest.update(pixels.numpy().data)
            key = digest.hexdigest()
            features = self._memory.get(key) or self._read(key)
            if not features:
                features = compute(pixels.permute(0, 3, 1, 2))
                features = [part.clone(memory_format=torch.contiguous_format) for part in features]
                self._store(key, features)
            results.append(features)
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _read(self, key: str) -> list[Tensor]:
        content = self._disk.read(key) if self._disk else None
        if content is None:
            return []
        tensors = safetensors.torch.load(content.tobytes())
        return [tensors[str(index)] for index in range(len(tensors))]

    def _store(self, key: str, features: list[Tensor]) -> None:
        num_bytes = sum(part.nbytes for part in features)
        if num_bytes <= self._free_bytes:
            self._free_bytes -= num_bytes
            self._memory[key] = features
        elif self._disk:
            content = safetensors.torch.save({str(index): part for index, part in enumerate(features)})
            self._disk.write(key, np.frombuffer(content, np.uint8))
