"""Writing and reading a `.safetensors` file that holds any state: its tensors by path, and the rest as JSON metadata.

A model's file is therefore an ordinary one, keyed like its `state_dict`. The library reads these files; they are
written here so that each byte is hashed on its way out, with no second copy and without holding the GIL.

A file may leave its frozen tensors to others, which its metadata names by their hashes. See `frozen_folder.py`.
It may also leave its sharded tensors to one shard file for each rank. Its metadata then lists those as `ShardGroup`s.
"""

import hashlib
import json
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any, TypedDict

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from treadle import _codec
from treadle._checkpoint.frozen_folder import find_frozen_file
from treadle._checkpoint.shard_files import ShardFile
from treadle._checkpoint.stored_tensor import StoredTensor, opened
from treadle._run.files import atomic_write
from treadle.errors import SettingError

_DTYPE_NAMES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.bool: "BOOL",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8",
}  # fmt: skip
_DTYPES_BY_NAME = {name: dtype for dtype, name in _DTYPE_NAMES.items()}
# For each floating-point type: the unsigned integer of its width, and the mask of its exponent's bits.
_EXPONENT_MASKS = {
    "F64": ("<u8", 0x7FF << 52),
    "F32": ("<u4", 0xFF << 23),
    "F16": ("<u2", 0x7C00),
    "BF16": ("<u2", 0x7F80),
}
_CHUNK_ELEMENTS = 1 << 20
_MAX_HEADER_BYTES = 100_000_000  # the library reads no larger one
_MAX_TREE_BYTES = 20_000_000  # a larger tree, as of a long history by class, is stored as a tensor


class ShardGroup(TypedDict):
    """Sharded tensors that lie in the same shard files."""

    tensors: dict[str, tuple[str, Sequence[int]]]
    """The type and the whole shape of each, by its name."""
    files: list[str]
    """The SHA-256 of each rank's file."""
    frozen: bool
    """Whether those are in `frozen/`. Otherwise they lie beside the file that lists them."""


@dataclass(frozen=True)
class TensorBytes:
    """A tensor's bytes. The writer's thread touches no torch function, and so none of torch's thread settings."""

    dtype: str
    shape: tuple[int, ...]
    data: np.ndarray

    @classmethod
    def from_tensor(cls, name: str, tensor: Tensor) -> "TensorBytes":
        """Return a view of a contiguous tensor on the CPU. `name` is for the error."""
        if tensor.dtype not in _DTYPE_NAMES:
            raise SettingError(f"Cannot save {name}: safetensors files cannot hold {tensor.dtype}.")
        flat = tensor.as_strided([tensor.numel()], [1])  # one element counts as contiguous whatever its stride
        return cls(_DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), flat.view(torch.uint8).numpy())

    @property
    def element_size(self) -> int:
        """In bytes, and 0 for an empty tensor."""
        return self.data.size // max(math.prod(self.shape), 1)

    def is_finite(self) -> bool:
        if self.dtype not in _EXPONENT_MASKS:
            return True
        integer_dtype, mask = _EXPONENT_MASKS[self.dtype]
        bits = self.data.view(integer_dtype)
        for start in range(0, len(bits), _CHUNK_ELEMENTS):
            exponents = bits[start : start + _CHUNK_ELEMENTS] & mask
            if exponents.max() == mask:  # NaN and infinity have all of these bits set
                return False
        return True


@dataclass(frozen=True)
class Snapshot:
    """Encoded state that training can no longer change."""

    tree: object
    """All of the state but its tensors, as JSON values. See `_codec`."""
    tensors: dict[str, TensorBytes]
    frozen: Mapping[str, list[str]] = field(default_factory=dict)
    """The names of the state's other tensors, by the hash of the frozen file that holds them."""
    shards: Sequence[ShardGroup] = ()

    @classmethod
    def of(cls, state: object) -> "Snapshot":
        """Encode a state that nothing changes while it is written. Tensors on the CPU are not copied."""
        tree, tensors = _codec.encode(state)
        return cls(
            tree, {name: TensorBytes.from_tensor(name, tensor.cpu().contiguous()) for name, tensor in tensors.items()}
        )

    def non_finite(self) -> list[str]:
        """Return the names of the tensors that have a NaN or an infinity."""
        return [name for name, tensor in self.tensors.items() if not tensor.is_finite()]

    def write(self, file: IO[bytes] | None) -> str:
        """Write the safetensors file, and return its SHA-256. With None, only hash it."""
        hasher = hashlib.sha256()
        for piece in self._pieces():
            hasher.update(piece)
            if file is not None:
                file.write(piece)
        return hasher.hexdigest()

    def write_unhashed(self, file: IO[bytes]) -> None:
        file.writelines(self._pieces())

    def _pieces(self) -> list[bytes | memoryview]:
        tree_json = json.dumps(self.tree)
        tensors = dict(self.tensors)
        if len(tree_json) > _MAX_TREE_BYTES:
            tensors[_codec.TREE] = TensorBytes("U8", (len(tree_json),), np.frombuffer(tree_json.encode(), np.uint8))
            tree_json = ""
        # The widest types go first, so that every tensor starts on a multiple of its own width.
        tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size))
        metadata = {"format": "pt", "treadle": tree_json}
        if self.frozen:
            metadata["frozen"] = json.dumps(self.frozen)
        if self.shards:
            metadata["shards"] = json.dumps(self.shards)
        return [_encode_header(metadata, tensors), *(tensor.data.data for tensor in tensors.values())]


def _encode_header(metadata: Mapping[str, str], tensors: Mapping[str, TensorBytes]) -> bytes:
    """Return all that comes before the tensors' bytes: the header's length, and its JSON padded to 8 bytes."""
    header: dict[str, object] = {"__metadata__": metadata}
    start = 0
    for name, tensor in tensors.items():
        end = start + tensor.data.size
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    if len(encoded) > _MAX_HEADER_BYTES:
        raise SettingError(f"Cannot save {len(tensors):,} tensors in one file. Stack the small ones into a few.")
    return struct.pack("<Q", len(encoded)) + encoded


def write(path: Path, state: object) -> None:
    """Write a state atomically and in the caller's thread. This is for files that are no part of a checkpoint."""
    snapshot = Snapshot.of(state)
    with atomic_write(path) as file:
        snapshot.write(file)


def read(path: Path, entry: str | None = None) -> Any:
    """Return the state in one of Treadle's files, or the tensors in any other safetensors file.

    With `entry`, only that key of the state is read from the disk, and a state without it gives `None`. Frozen and
    sharded tensors come from their own files, and are returned whole. No hash is checked.
    """
    with opened(path) as file:
        tensors = _LazyTensors(file, path)
        tree = _tree_of(file, tensors)
        if entry is not None and _is_treadles(file):
            tree = dict(tree["dict"]).get(entry)
        return _codec.decode(tree, tensors)


def read_deferred(path: Path, convert: Callable[[str, StoredTensor], object] = lambda key, stored: stored) -> Any:
    """Return a dict as `read` does, with `convert(key, stored)` for each tensor under a key, unless it is a scalar."""
    with opened(path) as file:
        tensors = _LazyTensors(file, path)

        def stand_in(key: str, name: str) -> object:
            stored = tensors.locate(name)
            return convert(key, stored) if stored else tensors[name]

        (entries,) = _tree_of(file, tensors).values()
        return {key: _codec.decode(tree, tensors, partial(stand_in, key)) for key, tree in entries}


def frozen_hashes(path: Path) -> list[str]:
    """Return the hashes of the frozen files that hold the rest of this file's state."""
    with opened(path) as file:
        of_shards = [sha256 for group in _shard_groups(file) if group["frozen"] for sha256 in group["files"]]
        return [*_frozen_names_by_hash(file), *of_shards]


def shard_files(path: Path) -> list[ShardFile]:
    """Return the shard files that lie beside this file."""
    with opened(path) as file:
        return [shard for group in _shard_groups(file) if not group["frozen"] for shard in _files_of(group, path)]


def _is_treadles(file: safe_open) -> bool:
    """Another program's metadata may use the same words."""
    return "treadle" in (file.metadata() or {})


def _tree_of(file: safe_open, tensors: Mapping[str, Tensor]) -> Any:
    if not _is_treadles(file):
        names = file.keys()
        return {"dict": [[name, {"tensor": name}] for name in names]}
    return json.loads(file.metadata()["treadle"] or tensors[_codec.TREE].numpy().tobytes())


def _frozen_names_by_hash(file: safe_open) -> dict[str, list[str]]:
    return dict(json.loads(file.metadata().get("frozen", "{}")).items()) if _is_treadles(file) else {}


def _shard_groups(file: safe_open) -> list[ShardGroup]:
    return json.loads(file.metadata().get("shards", "[]")) if _is_treadles(file) else []


def _files_of(group: ShardGroup, path: Path) -> list[ShardFile]:
    if not group["files"]:
        raise ValueError("it lists sharded tensors without files")
    return [ShardFile(path, number, sha256, group["frozen"]) for number, sha256 in enumerate(group["files"])]


class _LazyTensors(dict[str, Tensor]):
    """An open file's tensors, with its frozen and sharded ones. Each is read when it is needed."""

    def __init__(self, file: safe_open, path: Path) -> None:
        self._file = file
        self._path = path
        self._frozen_files: dict[str, tuple[Path, list[str]]] = {}
        """For each frozen tensor, its file and the names of all that is needed from that."""
        for sha256, names in _frozen_names_by_hash(file).items():
            self._frozen_files |= dict.fromkeys(names, (find_frozen_file(sha256, path), names))
        self._sharded: dict[str, StoredTensor] = {}
        for group in _shard_groups(file):
            files = _files_of(group, path)
            for name, (dtype, shape) in group["tensors"].items():
                self._sharded[name] = StoredTensor(name, torch.Size(shape), _DTYPES_BY_NAME[dtype], files)

    def locate(self, name: str) -> StoredTensor | None:
        """Return where a tensor lies, without reading it; or None for one that cannot be read by rows."""
        if name in self._sharded:
            return self._sharded[name]
        if name not in self._frozen_files:
            return _locate(self._file, self._path, name)
        path, _ = self._frozen_files[name]
        with opened(path) as file:
            return _locate(file, path, name)

    def __missing__(self, name: str) -> Tensor:
        if name in self._sharded:
            self[name] = self._sharded[name].read()
        elif name in self._frozen_files:
            path, names = self._frozen_files[name]
            with opened(path) as file:
                self.update({other: _copy_tensor(file, other) for other in dict.fromkeys(names)})
        else:
            self[name] = _copy_tensor(self._file, name)
        return self[name]


def _locate(file: safe_open, path: Path, name: str) -> StoredTensor | None:
    header = file.get_slice(name)
    if not header.get_shape() or header.get_dtype() not in _DTYPES_BY_NAME:
        return None
    return StoredTensor(name, torch.Size(header.get_shape()), _DTYPES_BY_NAME[header.get_dtype()], [path])


def _copy_tensor(file: safe_open, name: str) -> Tensor:
    """The library maps the file, which may be deleted later, and Windows cannot delete a mapped file."""
    return file.get_tensor(name).clone()
