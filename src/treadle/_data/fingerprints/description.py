"""What makes a data set the same one at a resume, and what to call its samples."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from treadle import _codec, _nest

_MAX_DEPTH = 8


def describe_dataset(dataset: Any) -> str:
    """Its length, the indices of any `Subset` within it, and any `fingerprint` that it offers."""
    marks = [f"{len(dataset)} samples"] if hasattr(dataset, "__len__") else []
    for part in _within(dataset):
        if isinstance(part, Subset):
            marks.append(f"Subset indices {_codec.digest(np.asarray(part.indices))}")
        elif isinstance(getattr(part, "fingerprint", None), str):
            marks.append(f"fingerprint {_codec.digest(part.fingerprint)}")
    return ", ".join(marks)


def describe_content(dataset: Any) -> str | None:
    """A digest of rows spread over the data, where it is at hand as tensors."""
    tensors = [tensor for part in _within(dataset) if type(part) is TensorDataset for tensor in part.tensors]
    rows = [tensor[:: max(1, tensor.numel() >> 18)] for tensor in tensors if tensor.layout == torch.strided]
    return _codec.digest(rows) if rows else None


def digest_of_batch(batch: Any) -> str:
    leaves = _nest.leaves(batch)
    return _codec.digest([leaf for leaf in leaves if isinstance(leaf, (torch.Tensor, np.ndarray, int, float, str))])


def _within(dataset: Any, depth: int = 0) -> Iterator[Any]:
    """A data set and those that it wraps, under whatever attribute names."""
    yield dataset
    held = dataset.datasets if isinstance(dataset, ConcatDataset) else getattr(dataset, "__dict__", {}).values()
    for value in held if depth < _MAX_DEPTH else ():
        if isinstance(value, torch.utils.data.Dataset):
            yield from _within(value, depth + 1)
