"""A sample of a loader's content, by which a resume tells whether it has been given the run's own data.

It is a dict of summaries: of the arrays that the data set holds in memory, and of each field of some samples. What
cannot be read, or does not repeat, is left out, and two samples are compared on what both have.
"""

import hashlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from treadle import _nest, _seeding
from treadle._data.summary import Summary, agree, as_array, summarise
from treadle._data.undo import Undo

Content = dict[str, Summary]

_GROUP_ENDS = (4, 16, 48)
_GROUP_ENDS_IN_MEMORY = (*_GROUP_ENDS, 256, 1024)
_ENOUGH_ELEMENTS = 2**20
"""Samples are loaded in growing groups, until they have had this many elements. A clock has no say in it, since the
result goes into checkpoints, which are the same in every run."""
_MOST_IN_ARRAY = 2**20
_MOST_IN_SAMPLE = 2**14
_MOST_TABLE_ROWS = 4096
_MOST_FIELDS = 32
_DEEPEST = 8


def sample_content(loader: Any, seed: int) -> Content | None:
    """For anything that `fit` takes as data. It is plain JSON, or none if nothing can or need be compared.

    A stream is not read, since that might use it up: only the arrays that it holds count.
    """
    loader = _inner_loader(loader)
    dataset = getattr(loader, "dataset", loader)
    content = _summarise_sampler(getattr(loader, "sampler", None))
    if _has_fingerprint(dataset):
        return content or None
    with _seeding.preserved(), _one_thread(), warnings.catch_warnings(action="ignore"):
        is_indexed = _is_indexed(dataset)
        held = _summarise_held(dataset, in_order=is_indexed)
        if is_indexed and not _is_all_tensors(dataset):
            with suppress(Exception):  # what is wrong with a data set is for the loop to report
                content |= _summarise_samples(dataset, seed, held)
        content |= held
    return content or None


def same_content(old: Any, new: Any) -> bool:
    """Whether two results of `sample_content` may be of the same data."""
    if not old or not new:
        return True
    return all(agree(old[name], new[name]) for name in old.keys() & new.keys())


def _inner_loader(loader: Any) -> Any:
    """The `DataLoader` within a wrapper of the user's, such as one that moves batches to a device."""
    if isinstance(loader, (DataLoader, Dataset)):
        return loader
    inner = [value for value in getattr(loader, "__dict__", {}).values() if isinstance(value, DataLoader)]
    return inner[0] if len(inner) == 1 else loader


def _has_fingerprint(dataset: Any) -> bool:
    if isinstance(dataset, Subset):
        return _has_fingerprint(dataset.dataset)
    return isinstance(getattr(dataset, "fingerprint", None), str)


def _is_indexed(dataset: Any) -> bool:
    if isinstance(dataset, (IterableDataset, Iterator)):
        return False
    return hasattr(type(dataset), "__getitem__") and hasattr(type(dataset), "__len__")


def _is_arrow(dataset: Any) -> bool:
    """Whether it is a Hugging Face `Dataset`, without importing that package."""
    return type(dataset).__module__ == "datasets.arrow_dataset"


def _is_all_tensors(dataset: Any) -> bool:
    return _is_all_tensors(dataset.dataset) if type(dataset) is Subset else type(dataset) is TensorDataset


def _summarise_sampler(sampler: Any) -> Content:
    """A fold may be chosen by the sampler's indices alone. Their order is the sampler's business."""
    indices = sampler if isinstance(sampler, (list, np.ndarray, torch.Tensor)) else getattr(sampler, "indices", None)
    with suppress(Exception):
        if indices is not None and type(sampler).__module__.partition(".")[0] in ("torch", "numpy", "builtins"):
            return {"sampler": summarise([np.sort(np.asarray(indices))], most_elements=_MOST_IN_ARRAY)}
    return {}


def _summarise_held(dataset: Any, *, in_order: bool) -> Content:
    """A stream may shuffle its arrays in place, so their order does not count."""
    content = {}
    with suppress(Exception):
        for name, values in _held_arrays(dataset, None, "held", 0):
            if (array := as_array(values, _MOST_IN_ARRAY)) is None:
                continue
            if in_order:
                content[name] = summarise([values], most_elements=_MOST_IN_ARRAY)
            elif array.shape == tuple(values.shape):
                content[name] = summarise([np.sort(array, axis=None)], most_elements=_MOST_IN_ARRAY)
    return content


def _held_arrays(dataset: Any, rows: np.ndarray | None, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Each array with a row per sample, cut down to the `rows` that a `Subset` around it picks."""
    if depth > _DEEPEST:
        return
    if isinstance(dataset, Subset):
        indices = np.asarray(dataset.indices, dtype=np.int64)
        yield from _held_arrays(dataset.dataset, indices if rows is None else indices[rows], name, depth + 1)
        return
    if _is_arrow(dataset):
        yield from _arrow_columns(dataset, rows, name)
        return
    length = len(dataset) if _is_indexed(dataset) else None
    attributes: dict[str, Any]
    if isinstance(dataset, (np.ndarray, torch.Tensor)):
        attributes = {"itself": dataset}
    elif isinstance(dataset, (TensorDataset, ConcatDataset)):
        parts = dataset.tensors if isinstance(dataset, TensorDataset) else dataset.datasets
        attributes = {str(place): part for place, part in enumerate(parts[:_MOST_FIELDS])}
    else:
        attributes = getattr(dataset, "__dict__", {})
    for attribute, value in attributes.items():
        if isinstance(value, Dataset) or _is_arrow(value):
            if rows is None:  # there is no telling how a wrapper numbers the samples within it
                yield from _held_arrays(value, None, f"{name}/{attribute}", depth + 1)
        elif (array := _as_rows(value)) is not None and length in (None, len(array)):
            yield f"{name}/{attribute}", array if rows is None else array[_thinned(rows, array)]


def _as_rows(value: Any) -> Any:
    """Numbers in memory, as a tensor or an array that has rows. A mapped file would be slow to read."""
    if type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy"):
        value = (value.select_dtypes("number") if hasattr(value, "select_dtypes") else value).to_numpy()
    elif isinstance(value, list) and len(value) <= _MOST_IN_ARRAY and set(map(type, value)) <= {int, float}:
        value = np.asarray(value)
    if isinstance(value, np.memmap) or (isinstance(value, torch.Tensor) and value.layout != torch.strided):
        return None
    return value if isinstance(value, (np.ndarray, torch.Tensor)) and value.ndim and len(value) else None


def _thinned(rows: np.ndarray, array: Any) -> np.ndarray:
    elements = len(rows) * int(np.prod(array.shape[1:]))
    return rows[:: elements // _MOST_IN_ARRAY + 1].copy()


def _arrow_columns(dataset: Any, rows: np.ndarray | None, name: str) -> Iterator[tuple[str, Any]]:
    """The columns of single numbers in a Hugging Face data set, such as its labels."""
    kinds = {column: str(getattr(feature, "dtype", "")) for column, feature in dataset.features.items()}
    columns = [column for column, kind in kinds.items() if kind.startswith(("int", "uint", "float", "bool"))]
    if columns := columns[:_MOST_FIELDS]:
        rows = np.arange(len(dataset)) if rows is None else rows
        table = dataset.with_format("arrow")[rows[:: len(rows) // _MOST_TABLE_ROWS + 1].tolist()]
        yield from ((f"{name}/{_disguised(column)}", table[column].to_numpy()) for column in columns)


def _summarise_samples(dataset: Any, seed: int, held: Content) -> Content:
    """Load each group of samples twice, and keep the fields that were the same both times.

    If loading changes an array that the data set holds, it has a cache there, and this empties `held`.
    """
    is_in_memory = type(dataset) in (list, tuple)
    undo = Undo(None if is_in_memory else dataset)
    if not undo.is_complete:
        return {}
    ends = _GROUP_ENDS_IN_MEMORY if is_in_memory else _GROUP_ENDS
    indices = _spread(len(dataset), ends[-1])
    by_field: dict[str, Content] = {}
    unrepeatable: set[str] = set()
    elements = 0
    try:
        _set_first_epoch(dataset)
        for first, end in zip((0, *ends), ends, strict=False):
            group = indices[first:end]
            if not group or elements > _ENOUGH_ELEMENTS:
                break
            with suppress(Exception):  # a sample may fail, or need what `worker_init_fn` sets up
                once, size = _summarise_group(dataset, group, seed, undo)
                twice = once if is_in_memory else _summarise_group(dataset, group, seed, undo)[0]
                elements += size
                unrepeatable |= {field for field in once if once[field] != twice.get(field)}
                for field, summary in once.items():
                    by_field.setdefault(field, {})[f"samples {first} to {end}/{field}"] = summary
        if held and _summarise_held(dataset, in_order=True) != held:
            held.clear()
    finally:
        undo.restore()
    return {
        name: summary for field in sorted(by_field.keys() - unrepeatable) for name, summary in by_field[field].items()
    }


def _summarise_group(dataset: Any, indices: Sequence[int], seed: int, undo: Undo) -> tuple[Content, int]:
    """Each field's summary, and the number of elements in the samples' arrays."""
    columns: dict[str, list[Any]] = {}
    for index in indices:
        key = (seed, "content", index)
        _seeding.reseed(key)
        undo.seed_generators(index)
        token = _seeding.current_sample.set(key)
        try:
            sample = dataset[index]
        finally:
            _seeding.current_sample.reset(token)
        for field, value in list(_fields(sample))[:_MOST_FIELDS]:
            columns.setdefault(field, []).append(value)
    summaries = {
        field: summarise(values, most_elements=_MOST_IN_SAMPLE, may_be_images=True) for field, values in columns.items()
    }
    shapes = [leaf.shape for leaf in _nest.leaves(columns) if isinstance(leaf, (np.ndarray, torch.Tensor))]
    return summaries, sum(map(math.prod, shapes))


def _fields(sample: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """A sample's parts, two levels deep, so that one that does not repeat takes no other with it."""
    if depth < 2 and isinstance(sample, Mapping):
        for key, value in sample.items():
            yield from _fields(value, f"{name}.{_disguised(key)}", depth + 1)
    elif depth < 2 and isinstance(sample, (tuple, list)) and len(sample) <= 8:
        for place, value in enumerate(sample):
            yield from _fields(value, f"{name}.{place}", depth + 1)
    else:
        yield name, sample


def _set_first_epoch(dataset: Any, depth: int = 0) -> None:
    """A data set that has been trained on in this process is still at its last epoch."""
    if hasattr(type(dataset), "set_epoch"):
        dataset.set_epoch(0)
    inner = dataset.datasets if isinstance(dataset, ConcatDataset) else getattr(dataset, "__dict__", {}).values()
    for value in list(inner) if depth < _DEEPEST else ():
        if isinstance(value, Dataset):
            _set_first_epoch(value, depth + 1)


def _spread(length: int, count: int) -> list[int]:
    """Different indices, of which any first few are spread over the whole length."""
    if length <= 4 * count:
        return _seeding.permutation(length, (0, "content"))[:count].tolist()
    return list(dict.fromkeys(_seeding.derive((0, "content", place))[0] % length for place in range(count)))


def _disguised(key: Any) -> str:
    """A key may be somebody's name."""
    return hashlib.sha256(str(key).encode(errors="replace")).hexdigest()[:8]


@contextmanager
def _one_thread() -> Iterator[None]:
    """As in a worker. An image's mean differs with the number of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
