"""Summaries of the arrays that a dataset holds in memory, such as its labels. No sample is loaded for them."""

import hashlib
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from treadle._data.fingerprints.summary import Summary, as_array, summarise

MAX_ARRAY_ELEMENTS = 2**20
MAX_FIELDS = 32
MAX_DEPTH = 8
_MAX_TABLE_ROWS = 4096

_Array = np.ndarray | torch.Tensor


def summarise_held_arrays(dataset: object, *, in_order: bool) -> dict[str, Summary]:
    """Return a summary of each array by its name. A stream may shuffle them in place, so it is not `in_order`."""
    summaries = {}
    with suppress(Exception):
        for name, values in _held_arrays(dataset, None, "held", 0):
            thinned = as_array(values, MAX_ARRAY_ELEMENTS)
            if thinned is None:
                continue
            if in_order:
                summaries[name] = summarise([values], max_elements=MAX_ARRAY_ELEMENTS)
            elif thinned.shape == tuple(values.shape):
                summaries[name] = summarise([np.sort(thinned, axis=None)], max_elements=MAX_ARRAY_ELEMENTS)
    return summaries


def checksums_of_held_arrays(dataset: object) -> dict[str, tuple[tuple[int, ...], int]]:
    """Return the shape and a checksum of all that the summaries read. They tell a change in this process, and fast."""
    checksums = {}
    with suppress(Exception):
        for name, values in _held_arrays(dataset, None, "held", 0):
            if (thinned := as_array(values, MAX_ARRAY_ELEMENTS)) is not None:
                checksums[name] = (thinned.shape, zlib.crc32(np.ascontiguousarray(thinned).data))
    return checksums


def is_map_style(dataset: object) -> bool:
    """Return whether a dataset has a length and can be indexed."""
    if isinstance(dataset, (IterableDataset, Iterator)):
        return False
    return hasattr(type(dataset), "__getitem__") and hasattr(type(dataset), "__len__")


def hashed_key(key: object) -> str:
    """Return a name to store for a column or a field. The key itself may be somebody's name."""
    return hashlib.sha256(str(key).encode(errors="replace")).hexdigest()[:8]


def _held_arrays(dataset: Any, rows: np.ndarray | None, name: str, depth: int) -> Iterator[tuple[str, _Array]]:
    """Yield each array with a row per sample, cut down to the `rows` that a `Subset` around it picks."""
    if depth > MAX_DEPTH:
        return
    if isinstance(dataset, Subset):
        indices = np.asarray(dataset.indices, dtype=np.int64)
        yield from _held_arrays(dataset.dataset, indices if rows is None else indices[rows], name, depth + 1)
        return
    if _is_hugging_face_dataset(dataset):
        yield from _hugging_face_columns(dataset, rows, name)
        return
    length = len(dataset) if is_map_style(dataset) else None
    for attribute, value in _attributes_of(dataset).items():
        if isinstance(value, Dataset) or _is_hugging_face_dataset(value):
            if rows is None:  # there is no telling how a wrapper numbers the samples within it
                yield from _held_arrays(value, None, f"{name}/{attribute}", depth + 1)
        elif (array := _as_rows(value)) is not None and length in (None, len(array)):
            yield f"{name}/{attribute}", array if rows is None else array[_thin_rows(rows, array)]


def _attributes_of(dataset: object) -> dict[str, object]:
    if isinstance(dataset, (np.ndarray, torch.Tensor)):
        return {"itself": dataset}
    if isinstance(dataset, (TensorDataset, ConcatDataset)):
        members = dataset.tensors if isinstance(dataset, TensorDataset) else dataset.datasets
        return {str(index): member for index, member in enumerate(members[:MAX_FIELDS])}
    return getattr(dataset, "__dict__", {})


def _as_rows(value: Any) -> _Array | None:
    """Return numbers in memory as an array that has rows, or None. A mapped file would be slow to read."""
    if type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy"):
        value = (value.select_dtypes("number") if hasattr(value, "select_dtypes") else value).to_numpy()
    elif isinstance(value, list) and len(value) <= MAX_ARRAY_ELEMENTS and set(map(type, value)) <= {int, float}:
        value = np.asarray(value)
    if isinstance(value, np.memmap) or (isinstance(value, torch.Tensor) and value.layout != torch.strided):
        return None
    return value if isinstance(value, (np.ndarray, torch.Tensor)) and value.ndim and len(value) else None


def _thin_rows(rows: np.ndarray, array: _Array) -> np.ndarray:
    """Return an even sample of `rows` that picks no more than about `MAX_ARRAY_ELEMENTS` from the array."""
    num_elements = len(rows) * int(np.prod(array.shape[1:]))
    return rows[:: num_elements // MAX_ARRAY_ELEMENTS + 1].copy()


def _is_hugging_face_dataset(dataset: object) -> bool:
    return type(dataset).__module__ == "datasets.arrow_dataset"  # without importing that package


def _hugging_face_columns(dataset: Any, rows: np.ndarray | None, name: str) -> Iterator[tuple[str, _Array]]:
    """Yield the columns of single numbers in a Hugging Face dataset, such as its labels."""
    dtypes = {column: str(getattr(feature, "dtype", "")) for column, feature in dataset.features.items()}
    columns = [column for column, dtype in dtypes.items() if dtype.startswith(("int", "uint", "float", "bool"))]
    if not columns:
        return
    if rows is None:
        rows = np.arange(len(dataset))
    table = dataset.with_format("arrow")[rows[:: len(rows) // _MAX_TABLE_ROWS + 1].tolist()]
    for column in columns[:MAX_FIELDS]:
        yield f"{name}/{hashed_key(column)}", table[column].to_numpy()
