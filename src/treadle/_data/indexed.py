"""The batches that a stock `DataLoader` describes, from any position."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any

import torch
from torch.utils.data import DataLoader

from treadle import _codec, _nest, _seeding
from treadle._data.batch import Batch, MicroBatch, Split
from treadle._data.fetch import Fetcher, Request
from treadle._data.identity import describe_content, describe_dataset, digest_of_batch
from treadle._data.order import Order, untouched
from treadle._data.workers import Workers
from treadle._world import World
from treadle.errors import SettingError, TreadleError, warn

_MAX_NAMES = 64


class Indexed:
    was_a_copy = False

    def __init__(self, loader: DataLoader, seed: int, world: World, device: torch.device, *, training: bool) -> None:
        self.loader, self._world, self._device = loader, world, device
        self.micro_batch: int | None = None
        self._as_given = untouched(loader) if training else loader
        self._order = Order(loader, seed, training=training)
        self._key = (seed, "train" if training else "evaluate")
        self._pin = device.type == "cuda" or (loader.pin_memory and torch.cuda.is_available())
        self._workers: Workers | None = None
        self._sampling = self._order.describe() if training else None
        self.batches_per_epoch: int | None = len(self._order.epoch(0))
        if world.size > 1:
            self._check_alike(seed)

    def describe(self) -> dict[str, Any]:
        """What must not change at a resume."""
        data = {"data set": describe_dataset(self.loader.dataset)}
        return (
            data if self._sampling is None else {"batch size": self._order.batch_size, **data, "order": self._sampling}
        )

    def describe_content(self) -> str | None:
        return describe_content(self.loader.dataset)

    def state_dict(self) -> list[Any]:
        """The position is all the state there is."""
        return []

    def load_state_dict(self, states: list[Any]) -> None:
        pass

    def epochs(self, epoch: int, number: int) -> Generator[Batch, None, None]:
        """This process's share of every batch from a position on. One is given again if `micro_batch` changes."""
        with closing(self):
            while True:
                split = Split(self._world.rank, self._world.size, self.micro_batch)
                for batch in self._fetch(self._requests_from(epoch, number, split)):
                    if batch.number == 0:
                        self._order.forget_before(epoch)
                    yield batch
                    if self.micro_batch != split.micro_batch:
                        break
                    epoch, number = (epoch + 1, 0) if batch.ends_epoch else (epoch, number + 1)

    def one_pass(self, micro_batch: int | None) -> Generator[Batch, None, None]:
        """Whole batches, dealt to the processes in turn: a matrix product's bits change with its number of rows."""
        dealt = slice(self._world.rank, None, self._world.size)
        try:
            yield from self._fetch(self._requests(0, Split(micro_batch=micro_batch), dealt))
        finally:
            if not self.loader.persistent_workers:
                self.close()

    def first(self, micro_batch: int | None) -> MicroBatch | None:
        """The first micro-batch, to try the objective on."""
        request = next(self._requests(0, Split(micro_batch=micro_batch)))
        if not self.loader.worker_init_fn:
            return next(self._arrivals(self._in_process(self._fetcher(), [request]))).parts[0]
        try:
            return next(self._fetch([request])).parts[0]
        finally:
            self.close()

    def warn_if_unrepeatable(self) -> None:
        """Load the first samples twice. They differ if the data set draws from a generator that we cannot seed."""
        fetcher = self._fetcher()
        if fetcher.is_tensors or (self.loader.worker_init_fn and self.loader.num_workers):
            return
        request = next(self._requests(0, Split()))
        request = request._replace(indices=request.indices[:4])
        with _seeding.preserved(), suppress(Exception):  # a sample that fails is for the loop to report
            once, twice = (digest_of_batch(batch.parts) for batch in self._in_process(fetcher, [request, request]))
            if once != twice:
                warn(
                    f"{type(fetcher.base).__name__} gave two results for the same sample and seed, so a resume will "
                    "not be exact and workers may repeat each other. If it holds a random generator of its own, "
                    "draw from treadle.rng() in __getitem__ instead."
                )

    def batch_at(self, step: int, micro_batch: int | None = None) -> Batch:
        """The whole job's batch of a step, from 1, loaded in this process."""
        order = Order(untouched(self._as_given), self._key[0], training=True)
        epoch, number = order.place_of(step - 1)
        batches = order.epoch(epoch)
        request = Request(epoch, number, number == len(batches) - 1, batches[number], Split(micro_batch=micro_batch))
        with _seeding.preserved():
            return next(self._arrivals(self._in_process(self._fetcher(), [request])))

    def name_sample(self, index: Any) -> str:
        """Failing all else, by its index in the data set under any `Subset`."""
        fetcher = self._fetcher()
        with suppress(Exception):  # a name must not cost a run
            base, (index,) = fetcher.base, fetcher.resolve([index])
            if hasattr(base, "sample_name"):
                return str(base.sample_name(index))
            is_folder = any(kind.__name__ == "DatasetFolder" for kind in type(base).__mro__)  # torchvision's
            if is_folder and len(base.samples) == len(base):
                return str(base.samples[index][0])
        return str(index)

    def name_samples(self, indices: Sequence[Any]) -> str:
        more = f" and {len(indices) - _MAX_NAMES} more" if len(indices) > _MAX_NAMES else ""
        return ", ".join(map(self.name_sample, indices[:_MAX_NAMES])) + more

    def close(self) -> None:
        if self._workers:
            self._workers.close()
            self._workers = None

    def _check_alike(self, seed: int) -> None:
        """Each process takes its rows of the same batch. From batches that differ, samples would be lost."""
        order = f"{self.batches_per_epoch} batches, from {_codec.digest(repr(self._order.epoch(0)[0]))}"
        own = {"seed": seed, "data set": describe_dataset(self.loader.dataset), "order": order}
        first, *others = self._world.gather(own | {"values": self.describe_content()})
        for rank, other in enumerate(others, 1):
            for name in (name for name in own if other[name] != first[name]):
                raise SettingError(
                    f"The {name} is {first[name]} on rank 0, and {other[name]} on rank {rank}. Treadle deals each "
                    "batch to the processes itself, so give all of them the same seed and the whole data set."
                )
        if any(other != first for other in others):
            warn("The processes hold different values in their TensorDataset, and each uses only its share of them.")

    def _requests_from(self, epoch: int, number: int, split: Split) -> Iterator[Request]:
        """Without end, so that workers load on across the end of an epoch."""
        yield from self._requests(epoch, split, slice(number, None))
        for later in itertools.count(epoch + 1):
            yield from self._requests(later, split)

    def _requests(self, epoch: int, split: Split, which: slice = slice(None)) -> Iterator[Request]:
        batches = self._order.epoch(epoch)
        for number in range(len(batches))[which]:
            yield Request(epoch, number, number == len(batches) - 1, batches[number], split)

    def _fetcher(self) -> Fetcher:
        loader = self.loader
        return Fetcher(loader.dataset, loader.collate_fn, self._key, ready_made=loader.batch_sampler is None)

    def _fetch(self, requests: Iterable[Request]) -> Iterator[Batch]:
        if not self.loader.num_workers:
            return self._arrivals(self._in_process(self._fetcher(), requests))
        self._workers = self._workers or Workers(self.loader, self._fetcher(), pin=self._pin)
        return self._arrivals(self._workers.run(requests))

    def _in_process(self, fetcher: Fetcher, requests: Iterable[Request]) -> Iterator[Any]:
        for request in requests:
            threads = torch.get_num_threads()
            alone = threads > 1 and not fetcher.is_tensors
            if alone:  # as in a worker: an image's mean depends on the number of threads
                torch.set_num_threads(1)
            try:
                batch = fetcher[request]
            finally:
                if alone:
                    torch.set_num_threads(threads)
            yield _nest.map_tensors(lambda t: t.pin_memory() if t.is_cpu else t, batch) if self._pin else batch

    def _arrivals(self, batches: Iterable[Any]) -> Iterator[Batch]:
        for batch in batches:
            if isinstance(batch, TreadleError):
                raise batch
            yield batch
