"""Cheap descriptions of a dataset that load no sample, and a digest of a batch. A resume compares them."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from treadle import _codec, _nest
from treadle._data.fingerprints.subsets import describe_subset

_MAX_DEPTH = 8


def describe_dataset(dataset: object) -> str:
    """Return the dataset's length, the indices of any `Subset` within it, and any `fingerprint` that it offers."""
    details = [f"{len(dataset)} samples"] if hasattr(dataset, "__len__") else []
    for inner in _datasets_within(dataset):
        if isinstance(inner, Subset):
            details.append(describe_subset(inner))
        elif isinstance(fingerprint := getattr(inner, "fingerprint", None), str):
            details.append(f"fingerprint {_codec.digest(fingerprint)}")
    return ", ".join(details)


def describe_content(dataset: object) -> str | None:
    """Return a digest of rows spread over the data, if it is at hand in a `TensorDataset`."""
    tensors = [
        tensor for inner in _datasets_within(dataset) if type(inner) is TensorDataset for tensor in inner.tensors
    ]
    rows = [tensor[:: max(1, tensor.numel() >> 18)] for tensor in tensors if tensor.layout == torch.strided]
    return _codec.digest(rows) if rows else None


def digest_of_batch(batch: object) -> str:
    """Return a digest of the arrays, numbers and texts in a batch."""
    leaves = _nest.leaves(batch)
    return _codec.digest([leaf for leaf in leaves if isinstance(leaf, (torch.Tensor, np.ndarray, int, float, str))])


def wrapped_datasets(dataset: object) -> list[Dataset]:
    """Return the datasets that this one holds directly, under whatever attribute names."""
    values = dataset.datasets if isinstance(dataset, ConcatDataset) else getattr(dataset, "__dict__", {}).values()
    return [value for value in values if isinstance(value, Dataset)]


def _datasets_within(dataset: object, depth: int = 0) -> Iterator[object]:
    """Yield a dataset and all those that it wraps."""
    yield dataset
    if depth < _MAX_DEPTH:
        for inner in wrapped_datasets(dataset):
            yield from _datasets_within(inner, depth + 1)
