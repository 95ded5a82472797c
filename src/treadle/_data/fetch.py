"""Loading one batch from a map-style dataset, seeded so that it is the same in any process and at any time."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate, get_worker_info

from treadle import _nest, _seeding
from treadle._data import generators
from treadle._data.batch import Batch, BatchSharding, MicroBatch, SampleIndex
from treadle._data.changes.slots import Slot, is_dataset, walk_slots
from treadle._data.collating import CollateFn, collate_micro_batch
from treadle.errors import TreadleError

_CANARY_KEY = (0, "canary")
with torch.inference_mode(False):  # or an import within that mode would make it read-only
    _TORCH_DRAW = torch.zeros((), dtype=torch.float64, device="cpu")
    """Drawing into this takes a third of the time of `torch.rand`."""


class BatchRequest(NamedTuple):
    """All that a worker needs to know to load a batch. It cannot ask: the loop is some batches behind it."""

    epoch: int
    batch_number: int
    ends_epoch: bool
    indices: Sequence[SampleIndex]
    sharding: BatchSharding


class BatchFetcher:
    """Turns a `BatchRequest` into a `Batch`. It does so in `__getitem__`, so that torch's workers take it as a dataset.

    Args:
        dataset: The loader's dataset.
        collate_fn: The loader's collate function.
        key: The start of every seed key.
        items_are_batches: Whether each item of the dataset is a whole batch, as with `batch_size=None`.
        epoch: The last epoch that the dataset was given by `set_epoch`, or None if it must not be given any.
        seed_digests: Those of the dataset's own generators, as the run first found them.
    """

    def __init__(
        self,
        dataset: Any,
        collate_fn: CollateFn,
        key: _seeding.Key,
        *,
        items_are_batches: bool,
        epoch: int | None,
        seed_digests: Mapping[str, str],
    ) -> None:
        self.dataset = dataset
        self._collate_fn = collate_fn
        self._key = key
        self._items_are_batches = items_are_batches
        self._epoch = epoch
        self._seed_digests = seed_digests

        self.base_dataset = dataset
        """The dataset under any `Subset`s, whose `__getitems__` would hide the single samples that we seed."""
        self._subsets: list[Subset] = []
        while type(self.base_dataset) is Subset:
            self._subsets.append(self.base_dataset)
            self.base_dataset = self.base_dataset.dataset
        # Asked of the type: a wrapper that forwards attributes must not be bypassed.
        base_type = type(self.base_dataset)
        self._has_getitems = getattr(base_type, "__getitems__", None) not in (None, Subset.__getitems__)
        self.only_indexes_tensors = base_type is TensorDataset and collate_fn is default_collate
        """Whether loading runs none of the user's code."""

        self._dataset_is_random = False
        self._batches_loaded = 0
        # These are found in the process that loads, after `worker_init_fn`.
        self._generator_slots: list[Slot] | None = None
        self._generators: dict[str, generators.RandomGenerator] = {}
        self._seed_labels: dict[str, _seeding.Key] = {}

    def __getitem__(self, request: BatchRequest) -> Batch | TreadleError:
        """Load a batch. A `TreadleError` is returned, since a worker would bury a raised one in a traceback."""
        try:
            return Batch(request.batch_number, request.ends_epoch, request.indices, self._load_seeded_shard(request))
        except TreadleError as error:
            return error
        finally:
            _seeding.current_sample.set(None)

    def base_indices(self, indices: Sequence[SampleIndex]) -> Sequence[SampleIndex]:
        """Translate indices into `dataset` to indices into `base_dataset`."""
        for subset in self._subsets:
            indices = list(map(subset.indices.__getitem__, indices))
        return indices

    def set_epoch(self, datasets: Sequence[Any], epoch: int) -> None:
        """Call `set_epoch` on each of the datasets, with the generators seeded for that epoch."""
        self._find_generators()
        with generators.preserved(self._refresh_generators()):
            self._seed((*self._key, epoch, "set_epoch"))
            try:
                for dataset in datasets:
                    dataset.set_epoch(epoch)
            finally:
                _seeding.current_sample.set(None)
        self._generator_slots = None  # it may have made new ones
        self._batches_loaded = 0

    def _load_seeded_shard(self, request: BatchRequest, *, is_first_try: bool = True) -> list[MicroBatch]:
        """Load a shard with the dataset at the right epoch, and leave the dataset's generators as they were."""
        if self.only_indexes_tensors:
            return self._load_shard(request)
        if self._epoch is not None and self._epoch != request.epoch:
            self._catch_up_epochs(self._epoch, request.epoch)
        if self._generator_slots is None:
            self._find_generators()
        if self._generator_slots:
            with generators.preserved(self._refresh_generators()):
                shard = self._load_shard(request)
        else:
            shard = self._load_shard(request)
        if is_first_try:
            # A generator may be made when it is first needed. Searching is slow, so it follows batches 1, 2, 4, 8...
            self._batches_loaded += 1
            if self._batches_loaded.bit_count() == 1 and self._find_generators():
                return self._load_seeded_shard(request, is_first_try=False)
        return shard

    def _load_shard(self, request: BatchRequest) -> list[MicroBatch]:
        key = (*self._key, request.epoch, request.batch_number)
        if self._items_are_batches:
            self._seed((*key, 0))
            return request.sharding.slice_shard(self._collate_fn(self.dataset[request.indices[0]]))
        indices = self.base_indices(request.indices)
        return request.sharding.load_shard(
            len(indices), lambda rows: self._load_micro_batch(indices[rows], key, rows.start)
        )

    def _load_micro_batch(self, indices: Sequence[SampleIndex], key: _seeding.Key, offset: int) -> MicroBatch:
        if self.only_indexes_tensors:
            return MicroBatch(_index_tensors(self.base_dataset.tensors, indices), offset, len(indices))
        if self._has_getitems:
            self._seed((*key, offset))
            samples = self.base_dataset.__getitems__(list(indices))
            return collate_micro_batch(self._collate_fn, samples, offset, len(indices))
        samples = self._load_samples(indices, key, offset)
        if self._collate_fn is not default_collate:
            self._seed((*key, offset, "collate"))
        elif _can_stack_directly(samples):
            return MicroBatch([torch.stack(field) for field in zip(*samples, strict=True)], offset, len(indices))
        return collate_micro_batch(self._collate_fn, samples, offset, len(indices))

    def _load_samples(self, indices: Sequence[SampleIndex], key: _seeding.Key, offset: int) -> list[Any]:
        """Load samples one by one. Seeding costs more than a small sample, so it starts once the dataset draws."""
        expected_draws = None if self._dataset_is_random else _plant_canary()
        samples = []
        # Seeded by position in the batch: a sample that is drawn twice is augmented in two ways.
        for position, index in enumerate(indices, offset):
            if self._dataset_is_random:
                self._seed((*key, position))
            else:
                _seeding.current_sample.set((*key, position))
            samples.append(self.base_dataset[index])
        if expected_draws is None or _next_draws() == expected_draws:
            return samples
        self._dataset_is_random = True
        return self._load_samples(indices, key, offset)

    def _catch_up_epochs(self, last_epoch: int, epoch: int) -> None:
        """Make the `set_epoch` calls that a persistent worker's copy of the dataset has missed."""
        for missed_epoch in range(min(last_epoch + 1, epoch), epoch + 1):
            self.set_epoch(datasets_with_set_epoch(walk_slots({"dataset": self.dataset})), missed_epoch)
        self._epoch = epoch

    def _find_generators(self) -> bool:
        """Search for generators. Return whether there is a new one, be it in a new slot or in that of another."""
        known_ids = {id(generator) for generator in self._generators.values()}
        roots = {"dataset": self.dataset, "collate_fn": self._collate_fn}
        self._generator_slots = generators.find_generator_slots(roots)
        self._dataset_is_random |= bool(self._generator_slots)
        has_new_generator = any(id(slot.value) not in known_ids for slot in self._generator_slots)
        self._generators = generators.generators_by_path(self._generator_slots)
        if has_new_generator:
            self._seed_labels = generators.seed_labels(self._generators, self._seed_digests)
        return has_new_generator

    def _refresh_generators(self) -> list[generators.RandomGenerator]:
        """Read the known slots again, without a search, and return the generators in them."""
        self._generators = generators.generators_by_path(self._generator_slots or ())
        return list(self._generators.values())

    def _seed(self, key: _seeding.Key) -> None:
        """Seed the global generators, and those of the dataset and the collate function."""
        seed_sample(key)
        for path, generator in self._generators.items():
            generators.seed_generator(generator, (*key, *self._seed_labels.get(path, (path,))))


def fetch_in_process(
    fetcher: BatchFetcher, requests: Iterable[BatchRequest], *, pin_memory: bool
) -> Iterator[Batch | TreadleError]:
    """Yield what workers would for these requests. Like them it uses one thread: an image's mean depends on that."""
    for request in requests:
        num_threads = torch.get_num_threads()
        limits_threads = num_threads > 1 and not fetcher.only_indexes_tensors
        if limits_threads:
            torch.set_num_threads(1)
        try:
            batch = fetcher[request]
        finally:
            if limits_threads:
                torch.set_num_threads(num_threads)
        yield _nest.map_tensors(_pin, batch) if pin_memory else batch


def raising_errors(results: Iterable[Batch | TreadleError]) -> Iterator[Batch]:
    """Yield a fetcher's batches, and raise any error that it has returned in place of one."""
    for result in results:
        if isinstance(result, TreadleError):
            raise result
        yield result


def datasets_with_set_epoch(slots: Iterable[Slot]) -> list[Any]:
    """Return the datasets that have a `set_epoch`. The outermost is last, so that it overrides the inner ones."""
    values = (slot.value for slot in slots if slot.is_held and slot.has_parts and slot.path[0] == "dataset")
    datasets_by_id = {id(value): value for value in values if is_dataset(value) and _has_set_epoch(value)}
    return list(datasets_by_id.values())[::-1]


def seed_sample(key: _seeding.Key) -> None:
    """Seed the global generators and `treadle.rng()` for one sample."""
    _seeding.reseed(key)
    _seeding.current_sample.set(key)


def _has_set_epoch(dataset: Any) -> bool:
    try:
        return callable(dataset.set_epoch)
    except Exception:  # a `__getattr__` may raise anything
        return False


def _pin(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory() if tensor.is_cpu else tensor


def _index_tensors(tensors: Sequence[torch.Tensor], indices: Sequence[int]) -> list[torch.Tensor]:
    rows = torch.from_numpy(np.array(indices, dtype=np.int64))
    if min(indices) >= 0:  # `index_select` takes half the time, but no negative index
        return [tensor.index_select(0, rows).contiguous() for tensor in tensors]
    return [tensor[rows].contiguous() for tensor in tensors]


def _can_stack_directly(samples: list[Any]) -> bool:
    """Return whether `default_collate` would only stack each field. In a worker it also picks shared memory."""
    first = samples[0]
    if type(first) is not tuple:
        return False
    for field in first:
        if type(field) is not torch.Tensor or field.layout != torch.strided:
            return False
    return get_worker_info() is None and len(set(map(len, samples))) == 1


def _plant_canary() -> tuple[float, ...]:
    """Put the global generators in a known state, and return what they will draw next.

    If they draw something else later, they were used in between. Comparing their states would be slower.
    """
    expected_draws = _canary_draws()
    _seeding.reseed(_CANARY_KEY)
    return expected_draws


@cache
def _canary_draws() -> tuple[float, ...]:
    _seeding.reseed(_CANARY_KEY)
    return _next_draws()


def _next_draws() -> tuple[float, ...]:
    return _TORCH_DRAW.uniform_().item(), np.random.random(), random.random()
