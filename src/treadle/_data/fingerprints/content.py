"""A fingerprint of a loader's content, by which a resume tells whether it has been given the run's own data.

It is a dict of summaries: of the arrays that the dataset holds in memory, and of each field of some samples and of one
batch. What cannot be read, or does not repeat, is left out, and two fingerprints are compared on what both have.
"""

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
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from treadle import _nest, _seeding
from treadle._data import generators
from treadle._data.collating import CollateFn
from treadle._data.fingerprints.description import wrapped_datasets
from treadle._data.fingerprints.held_arrays import (
    MAX_ARRAY_ELEMENTS,
    MAX_DEPTH,
    MAX_FIELDS,
    checksums_of_held_arrays,
    hashed_key,
    is_map_style,
    summarise_held_arrays,
)
from treadle._data.fingerprints.summary import Summary, summaries_agree, summarise
from treadle._data.workers.fork import last_value_from_fork

ContentFingerprint = dict[str, Summary]

_GROUP_ENDS = (4, 16, 48)
_GROUP_ENDS_IN_MEMORY = (*_GROUP_ENDS, 256, 1024)
_ENOUGH_ELEMENTS = 2**21
"""Samples are loaded in growing groups, until they have had this many elements. The result goes into checkpoints,
which are the same in every run, so the clock has a say only when loading hangs or is very slow."""
_MAX_SECONDS = 10.0
_MAX_SAMPLE_ELEMENTS = 2**14
_IN_MEMORY_TYPES = (list, tuple, TensorDataset)


def content_fingerprint(loader: object, seed: int) -> ContentFingerprint | None:
    """Return the fingerprint of any loader as plain JSON, or None if nothing can or need be compared.

    A stream is not read, since that might use it up: only the arrays that it holds count.
    """
    loader = _inner_loader(loader)
    dataset = getattr(loader, "dataset", loader)
    sampler_content = _summarise_sampler(getattr(loader, "sampler", None))
    if _has_fingerprint(dataset):
        return sampler_content or None
    collate_fn = loader.collate_fn if isinstance(loader, DataLoader) and loader.batch_sampler is not None else None
    with _seeding.preserving_rng(), warnings.catch_warnings(action="ignore"):
        content = summarise_held_arrays(dataset, in_order=is_map_style(dataset))
        if is_map_style(dataset):
            load = partial(_load_and_summarise, dataset, collate_fn, seed, content)
            if _type_under_subsets(dataset) in _IN_MEMORY_TYPES and collate_fn in (None, default_collate):
                with suppress(Exception):  # what is wrong with a dataset is for the loop to report
                    *_, content = load()
            else:  # the user's code may fill a cache, open a file or move a counter
                content = last_value_from_fork(load, default=content, seconds=_MAX_SECONDS)
    return (sampler_content | content) or None


def same_content(old: ContentFingerprint | None, new: ContentFingerprint | None) -> bool:
    """Return whether two results of `content_fingerprint` may be of the same data."""
    if not old or not new:
        return True
    return all(summaries_agree(old[name], new[name]) for name in old.keys() & new.keys())


def _inner_loader(loader: object) -> object:
    """Return the `DataLoader` within a wrapper of the user's, such as one that moves batches to a device."""
    if isinstance(loader, (DataLoader, Dataset)):
        return loader
    inner = [value for value in getattr(loader, "__dict__", {}).values() if isinstance(value, DataLoader)]
    return inner[0] if len(inner) == 1 else loader


def _has_fingerprint(dataset: object) -> bool:
    """Return whether the dataset has a `fingerprint` of its own, which takes the place of ours."""
    if isinstance(dataset, Subset):
        return _has_fingerprint(dataset.dataset)
    return isinstance(getattr(dataset, "fingerprint", None), str)


def _type_under_subsets(dataset: object) -> type:
    return _type_under_subsets(dataset.dataset) if type(dataset) is Subset else type(dataset)


def _summarise_sampler(sampler: object) -> ContentFingerprint:
    """Summarise a sampler's indices in any order, since a fold may be chosen by them alone."""
    indices = sampler if isinstance(sampler, (list, np.ndarray, torch.Tensor)) else getattr(sampler, "indices", None)
    with suppress(Exception):
        if indices is not None and type(sampler).__module__.partition(".")[0] in ("torch", "numpy", "builtins"):
            return {"sampler": summarise([np.sort(np.asarray(indices))], max_elements=MAX_ARRAY_ELEMENTS)}
    return {}


def _load_and_summarise(
    dataset: Any, collate_fn: CollateFn | None, seed: int, held_arrays: ContentFingerprint
) -> Iterator[ContentFingerprint]:
    """Yield the content so far, after each group of samples and after the batch.

    All is loaded twice, and a field counts if it was the same both times. If loading changes an array that the dataset
    holds, it has a cache there, and `held_arrays` does not count.
    """
    base_type = _type_under_subsets(dataset)
    is_in_memory = base_type in _IN_MEMORY_TYPES
    group_ends = _GROUP_ENDS_IN_MEMORY if type(dataset) in (list, tuple) else _GROUP_ENDS
    indices = _spread_indices(len(dataset), group_ends[-1])
    may_run_users_code = not is_in_memory or collate_fn not in (None, default_collate)
    checksums = checksums_of_held_arrays(dataset) if may_run_users_code else {}
    reader = _SampleReader(dataset, collate_fn, seed, is_in_memory=is_in_memory)
    content_by_field: dict[str, ContentFingerprint] = {}
    unrepeatable_fields: set[str] = set()

    def add_summaries(label: str, load: Callable[[], list[object]], prefix: str, *, twice: bool) -> None:
        with suppress(Exception):  # a sample may fail, or need what `worker_init_fn` sets up
            first = _summarise_fields(load(), prefix)
            second = _summarise_fields(load(), prefix) if twice else first
            unrepeatable_fields.update(field for field in first if first[field] != second.get(field))
            for field, summary in first.items():
                content_by_field.setdefault(field, {})[f"{label}/{field}"] = summary

    def content_so_far(*, may_have_changed: bool) -> ContentFingerprint:
        has_cache = may_have_changed and held_arrays and checksums_of_held_arrays(dataset) != checksums
        content: ContentFingerprint = {}
        for field in sorted(content_by_field.keys() - unrepeatable_fields):
            content |= content_by_field[field]
        return content if has_cache else content | held_arrays

    for start, end in zip((0, *group_ends), group_ends, strict=False):
        if base_type is TensorDataset or start >= len(indices) or reader.num_elements > _ENOUGH_ELEMENTS:
            break
        load_group = partial(reader.samples, indices[start:end])
        add_summaries(f"samples {start} to {end}", load_group, "", twice=not is_in_memory)
        yield content_so_far(may_have_changed=not is_in_memory)
    if collate_fn and not unrepeatable_fields:  # what seldom differs might pass unnoticed in so few samples
        runs_users_code = not is_in_memory or collate_fn is not default_collate
        add_summaries("batch", lambda: [reader.batch(indices[: group_ends[0]])], "collated", twice=runs_users_code)
        yield content_so_far(may_have_changed=runs_users_code)


class _SampleReader:
    """Loads samples and batches as in the first epoch, with every generator seeded."""

    def __init__(self, dataset: Any, collate_fn: Any, seed: int, *, is_in_memory: bool) -> None:
        self.num_elements = 0
        """Those in the arrays of all the samples that were loaded."""
        self._dataset = dataset
        self._collate_fn = collate_fn
        self._seed = seed
        self._deadline = math.inf if is_in_memory else time.monotonic() + _MAX_SECONDS / 2
        """Slow loading stops between two samples. A kill might leave a file of a cache half written."""
        self._generators: dict[str, generators.RandomGenerator] = {}
        if not is_in_memory:
            _set_first_epoch(dataset)
        if not is_in_memory or collate_fn not in (None, default_collate):
            roots = {"dataset": dataset, "collate_fn": collate_fn}
            self._generators = generators.generators_by_path(generators.find_generator_slots(roots))

    def samples(self, indices: Sequence[int]) -> list[object]:
        samples = [self._load_seeded(index, partial(operator.getitem, self._dataset, index)) for index in indices]
        arrays = [leaf for leaf in _nest.leaves(samples) if isinstance(leaf, (np.ndarray, torch.Tensor))]
        self.num_elements += sum(math.prod(array.shape) for array in arrays)
        return samples

    def batch(self, indices: Sequence[int]) -> object:
        return self._load_seeded("collate", partial(self._collate_fn, self.samples(indices)))

    def _load_seeded(self, label: int | str, load: Callable[[], object]) -> object:
        if time.monotonic() > self._deadline:
            raise TimeoutError
        key = (self._seed, "content", label)
        _seeding.reseed(key)
        for generator in self._generators.values():  # all alike, since their names change with the code
            generators.seed_generator(generator, key)
        token = _seeding.current_sample.set(key)
        try:
            return load()
        finally:
            _seeding.current_sample.reset(token)


def _summarise_fields(samples: list[object], prefix: str) -> ContentFingerprint:
    """Return one summary for each field, over all the samples."""
    columns: dict[str, list[object]] = {}
    for sample in samples:
        for field, value in list(_fields(sample, prefix))[:MAX_FIELDS]:
            columns.setdefault(field, []).append(value)
    return {
        field: summarise(values, max_elements=_MAX_SAMPLE_ELEMENTS, may_be_images=True)
        for field, values in columns.items()
    }


def _fields(sample: object, name: str = "", depth: int = 0) -> Iterator[tuple[str, object]]:
    """Yield a sample's fields by name, two levels deep, so that one that does not repeat takes no other with it."""
    if depth < 2 and isinstance(sample, Mapping):
        for key, value in sample.items():
            yield from _fields(value, f"{name}.{hashed_key(key)}", depth + 1)
    elif depth < 2 and isinstance(sample, (tuple, list)) and len(sample) <= 8:
        for index, value in enumerate(sample):
            yield from _fields(value, f"{name}.{index}", depth + 1)
    else:
        yield name, sample


def _set_first_epoch(dataset: Any, depth: int = 0) -> None:
    """Call every `set_epoch(0)`. A dataset that has been trained on in this process is still at its last epoch."""
    if hasattr(type(dataset), "set_epoch"):
        dataset.set_epoch(0)
    if depth < MAX_DEPTH:
        for inner in wrapped_datasets(dataset):
            _set_first_epoch(inner, depth + 1)


def _spread_indices(length: int, count: int) -> list[int]:
    """Return up to `count` different indices, of which any first few are spread over the whole length."""
    if length <= 4 * count:
        return _seeding.permutation(length, (0, "content"))[:count].tolist()
    return list(dict.fromkeys(_seeding.derive_seeds((0, "content", draw))[0] % length for draw in range(count)))
