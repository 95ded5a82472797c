"""A tensor that stays on the disk until its rows are asked for, so that a rank reads only those of its shard."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from safetensors import safe_open
from torch import Tensor

from treadle import _nest
from treadle._checkpoint.shard_files import ShardFile, find_shard
from treadle._checkpoint.shards import is_sharded, local_rows, local_shard, rows_of_shard
from treadle.errors import RunError


class StoredTensor:
    """It has at least one dimension.

    Args:
        files: the one file that holds it, or its shard files in the order of their rows.
    """

    def __init__(self, name: str, shape: torch.Size, dtype: torch.dtype, files: Sequence[Path | ShardFile]) -> None:
        self.name = name
        self.shape = shape
        self.dtype = dtype
        self.files = files

    @property
    def was_sharded(self) -> bool:
        return isinstance(self.files[0], ShardFile)

    def read(self) -> Tensor:
        """Return the whole tensor, on the CPU."""
        return self._read_into(torch.empty(self.shape, dtype=self.dtype, device="cpu"), range(self.shape[0]))

    def read_like(self, live: object) -> Tensor:
        """Return this rank's shard if `live` is a sharded tensor of this shape, and else the whole tensor."""
        if not (isinstance(live, Tensor) and is_sharded(live) and live.shape == self.shape):
            return self.read()
        return self.read_shard_into(torch.empty_like(live, dtype=self.dtype, requires_grad=False))

    def read_shard_into(self, sharded: Tensor) -> Tensor:
        """Fill a sharded tensor of this shape with this rank's rows, and return it."""
        self._read_into(local_shard(sharded), local_rows(sharded))
        return sharded

    def _read_into(self, target: Tensor, rows: range) -> Tensor:
        for number, source in enumerate(self.files):
            held = rows_of_shard(self.shape[0], number, len(self.files))
            start = max(rows.start, held.start)
            stop = min(rows.stop, held.stop)
            if start >= stop or not target.numel():
                continue
            # Opened for each tensor, since the pages of a mapped file count as this process's until it is closed.
            with opened(source if isinstance(source, Path) else find_shard(source)) as file:
                stored = file.get_slice(self.name)
                if stored.get_shape() != [len(held), *self.shape[1:]]:
                    raise ValueError(f"its {self.name} is no part of a tensor of shape {tuple(self.shape)}")
                target[start - rows.start : stop - rows.start] = stored[start - held.start : stop - held.start]
        return target


def read_stored(state: Any, like: object = None) -> Any:
    """Return `state` with each `StoredTensor` in it read: as a shard if it has the shape of the sharded `like`."""
    if not any(isinstance(leaf, StoredTensor) for leaf in _nest.leaves(state)):
        return state
    return _nest.map_leaves(lambda leaf: leaf.read_like(like) if isinstance(leaf, StoredTensor) else leaf, state)


@contextmanager
def opened(path: Path) -> Iterator[safe_open]:
    """Open a safetensors file, and turn whatever goes wrong while it is read into a `RunError`."""
    if not path.is_file():  # opening a pipe would wait for its writer
        raise RunError(f"Cannot read {path}: it is {'not a file' if path.exists() else 'missing'}.")
    try:
        with path.open("rb") as handle, safe_open(_path_for_library(path, handle), "pt") as file:
            yield file
    except RunError:
        raise
    except Exception as error:  # safetensors, torch and NumPy have errors of many kinds
        raise RunError(f"Cannot read {path} as a safetensors file: {str(error)[:300]}") from None


def _path_for_library(path: Path, handle: IO[bytes]) -> str:
    """Return a name for the open file that safetensors accepts. It takes only UTF-8, and Linux allows any bytes."""
    is_utf8 = str(path).encode(errors="replace").decode() == str(path)
    return str(path) if is_utf8 else f"/dev/fd/{handle.fileno()}"
