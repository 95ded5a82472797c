"""Checksums and copies of a stream's batches. Both are made at every step, so both must be cheap."""

import copy
import zlib
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from treadle import _nest

_MAX_ELEMENTS = 1 << 16
_MAX_DEPTH = 8


def checksum(node: object, running: int = 0, depth: int = 0) -> int:
    """Return a CRC-32 of a batch's values, going on from `running`. Of a large array it covers an even sample."""
    if isinstance(node, Tensor):
        return zlib.crc32(_tensor_bytes(node), running)
    if isinstance(node, np.ndarray):
        if node.dtype.hasobject:
            return checksum(node.tolist(), running, depth + 1)
        return zlib.crc32(node.reshape(-1)[:: _stride(node.size)].tobytes(), running)
    if isinstance(node, bytes):
        return zlib.crc32(node, running)
    if isinstance(node, (str, int, float, np.generic)):
        return zlib.crc32(f"{node},".encode(errors="backslashreplace"), running)
    if hasattr(node, "__array_interface__"):  # a Pillow image
        return checksum(np.asarray(node), running, depth + 1)
    if isinstance(node, (list, tuple)):
        children = node
    elif isinstance(node, Mapping):
        children = [node[key] for key in sorted(node, key=str)]  # the order of keys may come from a set's
    elif hasattr(node, "__dict__"):
        children = [vars(node)]
    else:
        children = [getattr(node, name, None) for name in getattr(node, "__slots__", ())]
    if depth < _MAX_DEPTH:
        for child in children:
            running = checksum(child, running, depth + 1)
    return running


def _tensor_bytes(tensor: Tensor) -> bytes:
    if tensor.is_nested:
        return b"".join(map(_tensor_bytes, tensor.unbind()))
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    if tensor.numel() > _MAX_ELEMENTS:
        tensor = tensor.reshape(-1)[:: _stride(tensor.numel())]
    try:
        return tensor.numpy(force=True).tobytes()
    except TypeError:  # NumPy has no bfloat16
        return tensor.float().numpy(force=True).tobytes()


def _stride(num_elements: int) -> int:
    """Return the step at which to sample an array. It is odd, so that it does not meet the same column of every row."""
    return (num_elements // _MAX_ELEMENTS) | 1


def detached_copy(batch: object) -> object:
    """Return the batch in memory of its own, so that the stream may write its next batch over the original."""
    return _nest.map_leaves(_copy_leaf, batch)


def _copy_leaf(leaf: object) -> object:
    if isinstance(leaf, Tensor):
        is_pinned = torch.cuda.is_initialized() and leaf.layout == torch.strided and leaf.is_pinned()
        return torch.empty_like(leaf, pin_memory=True).copy_(leaf) if is_pinned else leaf.clone()
    if isinstance(leaf, np.ndarray):
        return leaf.copy(order="K")
    return copy.deepcopy(leaf) if hasattr(leaf, "to") else leaf
