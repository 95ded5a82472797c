"""One `.safetensors` file that holds any state: its tensors by path, and the rest as JSON in its metadata.

A model's file is therefore an ordinary one, keyed like its `state_dict`. The library reads these files; they are
written here so that each byte is hashed on its way out, with no second copy and without holding the GIL.
"""

import hashlib
import json
import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from treadle import _codec
from treadle._run.files import replacing
from treadle.errors import RunError, SettingError

_DTYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.bool: "BOOL",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8",
}  # fmt: skip
_EXPONENTS = {"F64": ("<u8", 0x7FF << 52), "F32": ("<u4", 0xFF << 23), "F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80)}
_CHUNK = 1 << 20
# The library reads no header over 100 MB. A tree near that, as of a long history by class, is stored as a tensor.
_LARGEST_HEADER, _LARGEST_TREE = 100_000_000, 20_000_000


@dataclass(frozen=True)
class Block:
    """A tensor's bytes. The writer's thread touches no torch function, and so none of torch's thread settings."""

    dtype: str
    shape: tuple[int, ...]
    data: np.ndarray

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> "Block":
        """A view of a contiguous tensor on the CPU."""
        if tensor.dtype not in _DTYPES:
            raise SettingError(f"Cannot save {name}: safetensors files cannot hold {tensor.dtype}.")
        flat = tensor.as_strided([tensor.numel()], [1])  # one element counts as contiguous whatever its stride
        return cls(_DTYPES[tensor.dtype], tuple(tensor.shape), flat.view(torch.uint8).numpy())

    def is_finite(self) -> bool:
        if self.dtype not in _EXPONENTS:
            return True
        kind, exponent = _EXPONENTS[self.dtype]
        bits = self.data.view(kind)
        return all((bits[i : i + _CHUNK] & exponent).max() != exponent for i in range(0, len(bits), _CHUNK))


@dataclass(frozen=True)
class Snapshot:
    """Encoded state that training can no longer change."""

    tree: Any
    blocks: dict[str, Block]

    def write(self, file: IO[bytes] | None) -> str:
        """Write the file, if there is one, and give its SHA-256."""
        tree, named = json.dumps(self.tree), self.blocks
        if len(tree) > _LARGEST_TREE:
            tree, named = "", named | {_codec.TREE: Block("U8", (len(tree),), np.frombuffer(tree.encode(), np.uint8))}
        # The widest types go first, so that every tensor starts on a multiple of its own width.
        blocks = sorted(named.items(), key=lambda item: -item[1].data.size // max(math.prod(item[1].shape), 1))
        header: dict[str, Any] = {"__metadata__": {"format": "pt", "treadle": tree}}
        offset = 0
        for name, block in blocks:
            header[name] = {
                "dtype": block.dtype,
                "shape": block.shape,
                "data_offsets": [offset, offset + block.data.size],
            }
            offset += block.data.size
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        if len(text) > _LARGEST_HEADER:
            raise SettingError(f"Cannot save {len(blocks):,} tensors in one file. Stack the small ones into a few.")
        hasher = hashlib.sha256()
        pieces: list[Any] = [struct.pack("<Q", len(text)) + text, *(block.data.data for _, block in blocks)]
        for piece in pieces:
            hasher.update(piece)
            if file is not None:
                file.write(piece)
        return hasher.hexdigest()


def write(path: Path, state: Any) -> None:
    """At once and in one piece, for what is no part of a checkpoint."""
    tree, tensors = _codec.encode(state)
    blocks = {name: Block.of(name, own.detach().cpu().contiguous()) for name, own in tensors.items()}
    with replacing(path) as file:
        Snapshot(tree, blocks).write(file)


def read(path: Path, entry: str | None = None) -> Any:
    """The state in one of our files, or the tensors in anyone else's.

    With `entry`, only that key of the state is read from the disk, and a state without it gives `None`.
    """
    if not path.is_file():  # opening a pipe would wait for its writer
        raise RunError(f"Cannot read {path}: it is {'not a file' if path.exists() else 'missing'}.")
    try:
        with path.open("rb") as held, safe_open(_name_for_library(path, held), "pt") as file:
            tensors = _Tensors(file)
            text = (file.metadata() or {}).get("treadle")
            if text is None:
                names = file.keys()
                return {name: tensors[name] for name in names}
            tree = json.loads(text or tensors[_codec.TREE].numpy().tobytes())
            return _codec.decode(tree if entry is None else dict(tree["dict"]).get(entry), tensors)
    except Exception as error:  # safetensors, torch and NumPy have errors of many kinds
        raise RunError(f"Cannot read {path} as a safetensors file: {str(error)[:300]}") from None


class _Tensors(dict[str, Tensor]):
    """An open file's tensors, each read when it is first asked for."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def __missing__(self, name: str) -> Tensor:
        # A copy: the library maps the file, which may be pruned later, and which Windows could then not delete.
        self[name] = self._file.get_tensor(name).clone()
        return self[name]


def _name_for_library(path: Path, held: IO[bytes]) -> str:
    """It takes only UTF-8, and on Linux a folder's name may be any bytes."""
    is_text = str(path).encode(errors="replace").decode() == str(path)
    return str(path) if is_text else f"/dev/fd/{held.fileno()}"
