"""Writing and reading a `.safetensors` file that holds any state: its tensors by path, and the rest as JSON metadata.

A model's file is therefore an ordinary one, keyed like its `state_dict`. The library reads these files; they are
written here so that each byte is hashed on its way out, with no second copy and without holding the GIL.
"""

import hashlib
import json
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from treadle import _codec
from treadle._run.files import atomic_write
from treadle.errors import RunError, SettingError

_DTYPE_NAMES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.bool: "BOOL",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8",
}  # fmt: skip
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

    def write(self, file: IO[bytes] | None) -> str:
        """Write the safetensors file, and return its SHA-256. With None, only hash it."""
        tree_json = json.dumps(self.tree)
        tensors = dict(self.tensors)
        if len(tree_json) > _MAX_TREE_BYTES:
            tensors[_codec.TREE] = TensorBytes("U8", (len(tree_json),), np.frombuffer(tree_json.encode(), np.uint8))
            tree_json = ""
        # The widest types go first, so that every tensor starts on a multiple of its own width.
        tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size))
        pieces: list[bytes | memoryview] = [_encode_header(tree_json, tensors)]
        pieces += [tensor.data.data for tensor in tensors.values()]
        hasher = hashlib.sha256()
        for piece in pieces:
            hasher.update(piece)
            if file is not None:
                file.write(piece)
        return hasher.hexdigest()


def _encode_header(tree_json: str, tensors: Mapping[str, TensorBytes]) -> bytes:
    """Return all that comes before the tensors' bytes: the header's length, and its JSON padded to 8 bytes."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", "treadle": tree_json}}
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
    tree, tensors = _codec.encode(state)
    tensor_bytes = {}
    for name, tensor in tensors.items():
        tensor_bytes[name] = TensorBytes.from_tensor(name, tensor.detach().cpu().contiguous())
    with atomic_write(path) as file:
        Snapshot(tree, tensor_bytes).write(file)


def read(path: Path, entry: str | None = None) -> Any:
    """Return the state in one of Treadle's files, or the tensors in any other safetensors file.

    With `entry`, only that key of the state is read from the disk, and a state without it gives `None`.
    """
    if not path.is_file():  # opening a pipe would wait for its writer
        raise RunError(f"Cannot read {path}: it is {'not a file' if path.exists() else 'missing'}.")
    try:
        with path.open("rb") as handle, safe_open(_path_for_library(path, handle), "pt") as file:
            tensors = _LazyTensors(file)
            tree_json = (file.metadata() or {}).get("treadle")
            if tree_json is None:
                names = file.keys()
                return {name: tensors[name] for name in names}
            tree = json.loads(tree_json or tensors[_codec.TREE].numpy().tobytes())
            if entry is not None:
                tree = dict(tree["dict"]).get(entry)
            return _codec.decode(tree, tensors)
    except Exception as error:  # safetensors, torch and NumPy have errors of many kinds
        raise RunError(f"Cannot read {path} as a safetensors file: {str(error)[:300]}") from None


class _LazyTensors(dict[str, Tensor]):
    """An open file's tensors, each read when it is first asked for."""

    def __init__(self, file: safe_open) -> None:
        self._file = file

    def __missing__(self, name: str) -> Tensor:
        # A copy: the library maps the file, which may be deleted later, and Windows cannot delete a mapped file.
        self[name] = self._file.get_tensor(name).clone()
        return self[name]


def _path_for_library(path: Path, handle: IO[bytes]) -> str:
    """Return a name for the open file that safetensors accepts. It takes only UTF-8, and Linux allows any bytes."""
    is_utf8 = str(path).encode(errors="replace").decode() == str(path)
    return str(path) if is_utf8 else f"/dev/fd/{handle.fileno()}"
