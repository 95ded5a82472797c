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

Compute = Callable[[Tensor], list[Tensor]]

_GROUP_SIZE = 8
_MIN_GROUPED_PIXELS = 64 * 64
_MAX_GROUPED_PIXELS = 224 * 224


class FeatureCache:
    """Keeps what a function makes of each image, by the image's content. A hit and a miss give equal bits.

    The bits of a matrix product may depend on its batch. An image's features are those that it gets alone.

    Args:
        memory_mb: The most memory to fill.
        disk_mb: The most that `folder` may hold. With 0, the disk is not used.
        folder: Where features go that do not fit in memory. By default it is in the user's cache folder.
    """

    def __init__(self, memory_mb: int, disk_mb: int = 0, folder: Path | None = None) -> None:
        self._free_bytes = memory_mb * 2**20
        self._memory: dict[str, list[Tensor]] = {}
        self._of_earlier_runs: dict[str, None] = {}
        """The keys that have not been used since `begin_run`."""
        self._groups_are_exact: dict[str, bool] = {}
        self._disk = DiskCache(folder, disk_mb) if disk_mb else None
        self._machine = ascii((__version__, torch.__version__, version("timm"), torch.cpu.get_capabilities()))

    def begin_run(self) -> None:
        """From now on, what is in memory makes room for new features, unless it is used again first."""
        self._of_earlier_runs = dict.fromkeys(self._memory)

    def get(self, images: Tensor, compute: Compute, function_key: str) -> list[Tensor]:
        """Return the results of `compute` for each image, joined along their first dimension.

        Args:
            images: A batch (N, bands, H, W) on the CPU.
            compute: Takes a batch of images, and treats each by itself.
            function_key: Stands for all that `compute` depends on besides the image.
        """
        context = ascii((function_key, images.shape[1:], images.dtype, torch.get_num_threads(), self._machine))
        context_digest = hashlib.sha256(context.encode())
        pixels = images.detach().permute(0, 2, 3, 1).contiguous()
        keys = []
        for image in pixels:
            digest = context_digest.copy()
            digest.update(image.numpy().data)
            keys.append(digest.hexdigest())

        found = {key: self._memory.get(key) or self._read(key) for key in keys}
        for key in found:
            self._of_earlier_runs.pop(key, None)
        missing = [keys.index(key) for key, features in found.items() if not features]
        while missing:
            count = self._group_size(pixels, compute, context) if len(missing) >= _GROUP_SIZE else 1
            group, missing = missing[:count], missing[count:]
            for index, features in zip(group, _for_each_image(compute, pixels[group]), strict=True):
                found[keys[index]] = features
                self._store(keys[index], features)
        return [torch.cat(parts) for parts in zip(*(found[key] for key in keys), strict=True)]

    def _group_size(self, pixels: Tensor, compute: Compute, context: str) -> int:
        """Return how many small images can be computed together, which is faster, with the bits that each has alone.

        A kernel's order of summing depends on shapes and not on values, so one trial tells. Threads would also cut a
        batch at other places, which changes too few values for a trial to notice.
        """
        height, width = pixels.shape[1:3]
        if torch.get_num_threads() > 1 or not _MIN_GROUPED_PIXELS <= height * width <= _MAX_GROUPED_PIXELS:
            return 1
        if context not in self._groups_are_exact:
            noise = torch.randn(pixels[:1].shape, generator=torch.Generator().manual_seed(0))
            [alone] = _for_each_image(compute, noise)
            together = _for_each_image(compute, noise.repeat(_GROUP_SIZE, 1, 1, 1))
            self._groups_are_exact[context] = all(all(map(torch.equal, alone, features)) for features in together)
        return _GROUP_SIZE if self._groups_are_exact[context] else 1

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
        while num_bytes > self._free_bytes and self._of_earlier_runs:
            unused_key, _ = self._of_earlier_runs.popitem()
            self._free_bytes += sum(part.nbytes for part in self._memory.pop(unused_key))
        if num_bytes <= self._free_bytes:
            self._free_bytes -= num_bytes
            self._memory[key] = features
        elif self._disk:
            content = safetensors.torch.save({str(index): part for index, part in enumerate(features)})
            self._disk.write(key, np.frombuffer(content, np.uint8))


def _for_each_image(compute: Compute, pixels: Tensor) -> list[list[Tensor]]:
    """Return each image's features, in memory of their own. `pixels` is (N, H, W, bands)."""
    chunks = [part.chunk(len(pixels)) for part in compute(pixels.permute(0, 3, 1, 2))]
    return [
        [part.clone(memory_format=torch.contiguous_format) for part in parts] for parts in zip(*chunks, strict=True)
    ]
