"""A sample of a loader's content, by which a resume tells whether it has been given the run's own data.

It is a dict of summaries: of the arrays that the data set holds in memory, and of each field of some samples and of one
batch. What cannot be read, or does not repeat, is left out, and two samples are compared on what both have.
"""

import hashlib
import math
import operator
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from treadle import _nest, _seeding
from treadle._data import generators
from treadle._data.fingerprints.summary import Summary, agree, as_array, summarise
from treadle._data.workers.fork import last_from_fork

Content = dict[str, Summary]

_GROUP_ENDS = (4, 16, 48)
_GROUP_ENDS_IN_MEMORY = (*_GROUP_ENDS, 256, 1024)
_ENOUGH_ELEMENTS = 2**21
"""Samples are loaded in growing groups, until they have had this many elements. The result goes into checkpoints,
which are the same in every run, so the clock has a say only when loading hangs or is very slow."""
_MOST_SECONDS = 10.0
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
    collate = loader.collate_fn if isinstance(loader, DataLoader) and loader.batch_sampler is not None else None
    with _seeding.preserved(), warnings.catch_warnings(action="ignore"):
        found = _summarise_held(dataset, in_order=_is_indexed(dataset))
        if _is_indexed(dataset):
            load = partial(_load_and_summarise, dataset, collate, seed, found)
            if _under_subsets(dataset) in (list, tuple, TensorDataset) and collate in (None, default_collate):
                with suppress(Exception):  # what is wrong with a data set is for the loop to report
                    *_, found = load()
            else:  # the user's code may fill a cache, open a file or move a counter
                found = last_from_fork(load, default=found, seconds=_MOST_SECONDS)
    return content | found or None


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


def _under_subsets(dataset: Any) -> type:
    return _under_subsets(dataset.dataset) if type(dataset) is Subset else type(dataset)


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


def _load_and_summarise(dataset: Any, collate: Callable | None, seed: int, held: Content) -> Iterator[Content]:
    """The content so far, after each group of samples and after the batch.

    All is loaded twice, and a field counts if it was the same both times. If loading changes an array that the data set
    holds, it has a cache there, and `held` does not count.
    """
    kind = _under_subsets(dataset)
    is_in_memory = kind in (list, tuple, TensorDataset)
    ends = _GROUP_ENDS_IN_MEMORY if type(dataset) in (list, tuple) else _GROUP_ENDS
    indices = _spread(len(dataset), ends[-1])
    source = _Source(dataset, collate, seed, is_in_memory=is_in_memory)
    by_field: dict[str, Content] = {}
    unrepeatable: set[str] = set()

    def add(label: str, load: Callable[[], list[Any]], name: str, *, twice: bool) -> None:
        with suppress(Exception):  # a sample may fail, or need what `worker_init_fn` sets up
            first = _summarise_fields(load(), name)
            second = _summarise_fields(load(), name) if twice else first
            unrepeatable.update(field for field in first if first[field] != second.get(field))
            for field, summary in first.items():
                by_field.setdefault(field, {})[f"{label}/{field}"] = summary

    def so_far(*, may_have_changed: bool) -> Content:
        has_cache = may_have_changed and held and _summarise_held(dataset, in_order=True) != held
        fields = sorted(by_field.keys() - unrepeatable)
        return {name: each for field in fields for name, each in by_field[field].items()} | ({} if has_cache else held)

    for start, end in zip((0, *ends), ends, strict=False):
        if kind is TensorDataset or start >= len(indices) or source.elements > _ENOUGH_ELEMENTS:
            break
        add(f"samples {start} to {end}", partial(source.samples, indices[start:end]), "", twice=not is_in_memory)
        yield so_far(may_have_changed=not is_in_memory)
    if collate and not unrepeatable:  # what seldom differs might pass unnoticed in so few samples
        runs_users_code = not is_in_memory or collate is not default_collate
        add("batch", lambda: [source.batch(indices[: ends[0]])], "collated", twice=runs_users_code)
        yield so_far(may_have_changed=runs_users_code)


class _Source:
    """Loads samples and batches as in the first epoch, with every generator seeded."""

    def __init__(self, dataset: Any, collate: Any, seed: int, *, is_in_memory: bool) -> None:
        self.elements = 0
        """Those in the arrays of all the samples that were loaded."""
        self._dataset = dataset
        self._collate = collate
        self._seed = seed
        self._deadline = math.inf if is_in_memory else time.monotonic() + _MOST_SECONDS / 2
        """Slow loading stops between two samples. A kill might leave a file of a cache half written."""
        self._generators: dict[str, Any] = {}
        if not is_in_memory:
            _set_first_epoch(dataset)
        if not is_in_memory or collate not in (None, default_collate):
            roots = {"dataset": dataset, "collate_fn": collate}
            self._generators = generators.held_in(generators.find_generators(roots))

    def samples(self, indices: Sequence[int]) -> list[Any]:
        samples = [self._seeded(index, partial(operator.getitem, self._dataset, index)) for index in indices]
        arrays = [leaf for leaf in _nest.leaves(samples) if isinstance(leaf, (np.ndarray, torch.Tensor))]
        self.elements += sum(math.prod(array.shape) for array in arrays)
        return samples

    def batch(self, indices: Sequence[int]) -> Any:
        return self._seeded("collate", partial(self._collate, self.samples(indices)))

    def _seeded(self, position: int | str, load: Callable[[], Any]) -> Any:
        if time.monotonic() > self._deadline:
            raise TimeoutError
        key = (self._seed, "content", position)
        _seeding.reseed(key)
        for generator in self._generators.values():  # all alike, since their names change with the code
            generators.seed_generator(generator, key)
        token = _seeding.current_sample.set(key)
        try:
            return load()
        finally:
            _seeding.current_sample.reset(token)


def _summarise_fields(samples: list[Any], name: str) -> Content:
    columns: dict[str, list[Any]] = {}
    for sample in samples:
        for field, value in list(_fields(sample, name))[:_MOST_FIELDS]:
            columns.setdefault(field, []).append(value)
    return {
        field: summarise(values, most_elements=_MOST_IN_SAMPLE, may_be_images=True) for field, values in columns.items()
    }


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
