"""The feed of an ordinary `DataLoader` over a map-style dataset, which can start at any batch of any epoch."""

import copy
import itertools
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import TypedDict

import torch
from torch.utils.data import BatchSampler, DataLoader

from treadle import _codec, _nest
from treadle._data import rank_checks, sample_names
from treadle._data.batch import Batch, BatchSharding, BranchStart, MicroBatch, SampleIndex
from treadle._data.changes.saved_changes import DataChanges
from treadle._data.changes.slots import SAMPLER_ROOT
from treadle._data.changes.tracker import DataChangeTracker
from treadle._data.dataset_reader import DatasetReader
from treadle._data.fetch import BatchRequest
from treadle._data.fingerprints.description import describe_content, describe_dataset, digest_of_batch
from treadle._data.sampling.order import SampleOrder, dataset_size_of, digest_of_indices
from treadle._data.sampling.samplers import IndexChunk, sampler_chain
from treadle._data.sampling.training_order import OrderState, TrainingOrder
from treadle._distributed.world import World
from treadle.errors import DataError

_SAMPLES_LOADED_TWICE = 4
_REQUESTS_MADE_TOGETHER = 32
"""Between two steps the code that makes one drops out of the CPU's caches, and it then takes several times as long."""


class MapStyleState(TypedDict, total=False):
    """What a checkpoint holds of a map-style loader. A section that is empty is left out."""

    changes: DataChanges
    order: OrderState
    set_epoch: dict[str, int]
    seeds: dict[str, str]
    unrecorded: bool
    """Whether the checkpoint says nothing of the data, so that the script's changes and seeds stand."""


class MapStyleFeed:
    """A `Feed` that never iterates its loader: it takes indices from the sampler, and has a `DatasetReader` load them.

    `feeds.Feed` documents the methods that all feeds share. `previous` is the feed that had the same role in the
    Trainer's last `fit`. It knows what the run has done to the data.
    """

    repeated_main_process = False
    is_invariant = False
    max_batches: int | None = None

    def __init__(
        self,
        loader: DataLoader,
        seed: int,
        world: World,
        device: torch.device,
        *,
        training: bool,
        previous: "MapStyleFeed | None" = None,
    ) -> None:
        self.loader = loader
        self.micro_batch: int | None = None
        self._world = world
        self._seed = seed
        self._state_before_draw: list[MapStyleState] | None = None
        """The `state_dict` until a new chunk's first batch arrives. A signal may ask for a checkpoint in that wait."""

        has_workers = loader.num_workers > 0
        if previous:
            self._tracker: DataChangeTracker = previous._tracker
            self._tracker.switch_roots(_tracked_roots(loader), has_workers=has_workers)
        else:
            self._tracker = DataChangeTracker(_tracked_roots(loader), has_workers=has_workers)
        self._script_is_behind: bool = previous._script_is_behind if previous else False

        # The data is described as it was before the run changed anything.
        if previous and previous.loader.dataset is loader.dataset:
            self._dataset_description: str = previous._dataset_description
            self._content_digest: str | None = previous._content_digest
        else:
            self._dataset_description = describe_dataset(loader.dataset)
            self._content_digest = describe_content(loader.dataset)

        key = (seed, "train" if training else "evaluate")
        self._reader: DatasetReader = DatasetReader(
            loader,
            key,
            world,
            device,
            self._tracker,
            training=training,
            previous=previous._reader if previous else None,
        )

        self._evaluation_order: tuple[int, list[IndexChunk]] | None = None
        """The tracker's revision, and the chunks that were drawn at it."""
        self._training_order = TrainingOrder(loader, seed, self._tracker) if training else None
        self.batches_per_epoch: int | None
        if self._training_order:
            self.batches_per_epoch = self._training_order.batches_per_epoch
        else:
            self.batches_per_epoch = self._evaluation_chunks()[-1].stop
        if world.size > 1:
            self._check_same_data_on_all_ranks()

    # Reading batches

    def training_batches(self, epoch: int, batch_number: int) -> Generator[Batch, None, None]:
        """Yield batches without end. The indices come in chunks: a whole epoch's, or a part of a very long epoch's."""
        order = self._order
        chunk: IndexChunk | None = None
        chunk_numbers = range(0)
        batches: Iterator[Batch] | None = None
        sharding = BatchSharding()
        with closing(self):
            self._reader.require_restored()
            while True:
                if chunk is None or epoch != chunk.epoch or batch_number not in chunk_numbers:
                    previous_chunk = chunk
                    chunk = self._begin_chunk(epoch, batch_number)
                    chunk_numbers = range(chunk.start, chunk.stop)
                    if not self._was_prefetched(chunk, previous_chunk):
                        batches = None
                elif self._reader.needs_tracking():
                    self._tracker.quick_scan()  # a callback may have changed the dataset since the last batch
                if self._reader.refresh_if_data_changed() or batches is None:
                    self._reader.set_epoch(epoch)  # for a dataset that has just been put in
                    sharding = BatchSharding(self._world.rank, self._world.size, self.micro_batch, self.is_invariant)
                    batches = self._reader.fetch(self._training_requests(chunk, batch_number, sharding))
                batch = self._reader.next_batch(batches)
                self._state_before_draw = None
                order.position = (epoch + 1, 0) if batch.ends_epoch else (epoch, batch_number + 1)
                yield batch
                if self.micro_batch == sharding.micro_batch_size:
                    epoch, batch_number = order.position
                else:  # the micro-batch size was halved, so load the same batch again
                    batches = None

    def evaluation_batches(self, micro_batch_size: int | None) -> Generator[Batch, None, None]:
        """The processes take whole batches in turn, since a matrix product's bits change with its number of rows."""
        self._tracker.require_restored()
        self._tracker.scan()
        self._reader.refresh_if_data_changed()
        sharding = BatchSharding(micro_batch_size=micro_batch_size)
        chunks = self._evaluation_chunks()
        num_batches = min(chunks[-1].stop, self.max_batches or chunks[-1].stop)
        batch_numbers = range(self._world.rank, num_batches, self._world.size)
        requests = itertools.chain.from_iterable(_requests(chunk, chunk.start, sharding) for chunk in chunks)
        try:
            batches = self._reader.fetch(
                itertools.islice(requests, batch_numbers.start, num_batches, batch_numbers.step)
            )
            for _ in batch_numbers:
                if self._reader.needs_tracking():  # or what the objective changes would be put down to loading
                    self._tracker.quick_scan()
                yield self._reader.next_batch(batches)
            self._tracker.finish_loading()
        finally:
            if not self.loader.persistent_workers:
                self._reader.stop_workers()

    def first_micro_batch(self, micro_batch_size: int | None) -> MicroBatch | None:
        request = self._first_request(BatchSharding(micro_batch_size=micro_batch_size))
        return self._reader.fetch_separately([request])[0].micro_batches[0]

    def batch_at(self, step: int, micro_batch_size: int | None = None) -> Batch:
        """The batch is not sharded, and is loaded in this process."""
        chunk, batch_number = self._order.locate_step(step)
        request = next(_requests(chunk, batch_number, BatchSharding(micro_batch_size=micro_batch_size)))
        return self._reader.fetch_separately([request], in_process=True)[0]

    @contextmanager
    def rewinding(self) -> Iterator[None]:
        """What `set_epoch` did is undone, so this must go around the whole use of the feed."""
        try:
            yield
        finally:
            self._reader.epochs.undo([])

    def close(self) -> None:
        self._state_before_draw = None
        self._reader.stop_workers()
        with suppress(Exception):  # nothing may hide the error that ended the run
            self._tracker.pop_recent_changes()  # what changes from now on is the script's doing

    # Describing the data

    def steps_in(self, epochs: float) -> float:
        return self._order.steps_in(epochs)

    def describe(self) -> dict[str, int | str | None]:
        order = self._training_order
        if order is None:
            return {"data set": self._dataset_description}
        return {"batch size": order.batch_size, "data set": self._dataset_description, "order": order.description}

    def describe_content(self) -> str | None:
        return self._content_digest

    def describe_order(self, whole_epoch: bool) -> str:
        """Return the training order as in `describe`. With `whole_epoch`, it covers even a very long epoch whole."""
        return self._order.describe_whole_epoch() if whole_epoch else self._order.description

    def name_sample(self, index: SampleIndex) -> str:
        return sample_names.name_sample(self._reader.fetcher, index)

    def name_samples(self, indices: Sequence[SampleIndex]) -> str:
        return sample_names.name_samples(self._reader.fetcher, indices)

    def refuse_if_unrepeatable(self) -> None:
        """Load the first samples twice, and raise if they differ: they depend on something that cannot be seeded."""
        if self._reader.fetcher.only_indexes_tensors:
            return
        request = self._first_request(BatchSharding())
        request = request._replace(indices=request.indices[:_SAMPLES_LOADED_TWICE])
        digests = set()
        with suppress(Exception):  # a sample that fails is for the loop to report
            batches = self._reader.fetch_separately([request, request])
            digests = {digest_of_batch(batch.micro_batches) for batch in batches}
        if len(digests) > 1:
            dataset_name = type(self._reader.fetcher.base_dataset).__name__
            raise DataError(
                f"{dataset_name} gave two results for the same samples and seed, so the run could not be repeated or "
                "resumed exactly. It may make an unseeded generator, read the clock, or alter its data in place as it "
                "loads. Draw from treadle.rng() and alter only copies, or pass deterministic=False to the Trainer to "
                "train without exact resumes."
            )

    # Checkpoints

    def state_dict(self) -> list[MapStyleState]:
        """It holds what the run has changed in the data: once, or for each rank if the ranks differ."""
        if self._state_before_draw is not None:
            return self._state_before_draw
        state: MapStyleState = {}
        if changes := self._tracker.state_dict():
            state["changes"] = changes
        if self._training_order and (order := self._training_order.state_dict(changes)):
            state["order"] = order
        if epochs := self._reader.epochs.state_dict():
            state["set_epoch"] = epochs
        if self._reader.seed_digests:
            state["seeds"] = self._reader.seed_digests
        if self._world.size > 1 and len(set(self._world.gather(_codec.digest(state)))) > 1:
            return self._world.gather(_nest.map_tensors(torch.Tensor.cpu, state))
        return [state] if state else []

    def load_state_dict(self, states: list[MapStyleState]) -> None:
        rank = self._world.rank if len(states) == self._world.size else 0
        state: MapStyleState = states[rank] if states else {}
        is_recorded = not state.get("unrecorded")
        keep = self._tracker.pop_recent_changes()  # the script's
        if self._script_is_behind:
            keep = [] if is_recorded else [(name,) for name in _tracked_roots(self.loader)]
        self._script_is_behind = False
        if states and is_recorded and ("dataset",) not in keep and ("collate_fn",) not in keep:
            # The script's seeds may differ this time, if they come from a clock.
            self._reader.seed_digests = dict(state.get("seeds", {}))
        changes = state.get("changes", {})
        if self._training_order:
            self._reader.epochs.load_state_dict(state.get("set_epoch", {}), changes, keep, self._reader.new_fetcher())
            self._training_order.load_state_dict(state.get("order", {}), keep)
        self._tracker.load_state_dict(changes, keep)
        self._reader.renew_fetcher()

    def note_script_is_behind(self) -> None:
        self._script_is_behind = True

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        with self.rewinding():
            try:
                yield
            finally:
                self._tracker.revert_to_start([])

    # Branches

    def begins_as_saved(self, states: list[MapStyleState]) -> bool:
        """The description and the sampled content of a map-style dataset tell already whether it is the same."""
        return True

    def start_on_other_data(self, epoch: int) -> BranchStart:
        """The epoch begins again, so that the new data gets a whole one."""
        return BranchStart(epoch, 0, [])

    def start_with_other_batch_size(self, states: list[MapStyleState], epoch: int, batch_number: int) -> BranchStart:
        """An epoch's order of samples does not depend on the batch size. Its saved batches do, and are dropped."""
        states = [state.copy() for state in states]
        for state in states:
            state.pop("order", None)
        if self.batches_per_epoch is not None:  # `drop_last` may have taken that batch away
            batch_number = min(batch_number, self.batches_per_epoch - 1)
        return BranchStart(epoch, batch_number, states)

    # Choosing the indices

    @property
    def _order(self) -> TrainingOrder:
        """The training order, for the methods that only a training feed has."""
        assert self._training_order is not None
        return self._training_order

    def _begin_chunk(self, epoch: int, batch_number: int) -> IndexChunk:
        """Bring the dataset to `epoch`, and return the chunk that holds a batch."""
        draws_from_sampler = not self._order.is_computed
        if draws_from_sampler and self._world.size == 1:
            self._state_before_draw = copy.deepcopy(self.state_dict())
        if batch_number == 0 and not self.loader.persistent_workers:  # as in a plain loop, new workers see every change
            self._reader.stop_workers()
        self._tracker.scan()
        self._reader.set_epoch(epoch)
        chunk = self._order.chunk_at(epoch, batch_number)
        if draws_from_sampler:
            self._tracker.scan()
            if self._world.size > 1:
                rank_checks.check_same_batches(self._world, chunk, batch_number)
        return chunk

    def _training_requests(self, chunk: IndexChunk, start: int, sharding: BatchSharding) -> Iterator[BatchRequest]:
        """Yield requests to the end of the chunk, or without end if the workers may prefetch the next epoch."""
        yield from _requests(chunk, start, sharding)
        if self._prefetches_across_epochs():
            for epoch in itertools.count(chunk.epoch + 1):
                yield from _requests(self._order.future_epoch(epoch, dataset_size_of(chunk)), 0, sharding)

    def _prefetches_across_epochs(self) -> bool:
        return self.loader.persistent_workers and self._order.is_computed and not self._reader.epochs.uses_set_epoch

    def _was_prefetched(self, chunk: IndexChunk, previous_chunk: IndexChunk | None) -> bool:
        """Return whether the requests that followed `previous_chunk` are the right ones for `chunk`."""
        if previous_chunk is None or not self._prefetches_across_epochs():
            return False
        return dataset_size_of(previous_chunk) == dataset_size_of(chunk)

    def _evaluation_chunks(self) -> list[IndexChunk]:
        """Return the order of an evaluation. It is the same for every pass, unless the data or the sampler changes."""
        revision = self._tracker.revision + self._tracker.sampler_revision
        if self._evaluation_order is None or self._evaluation_order[0] != revision:
            order = SampleOrder(self.loader, self._seed, training=False)
            with self._tracker.reverting_changes(enabled=not order.has_stock_samplers):
                self._evaluation_order = revision, list(order.finite_chunks(0))
        return self._evaluation_order[1]

    def _first_request(self, sharding: BatchSharding) -> BatchRequest:
        chunk = self._training_order.first_chunk if self._training_order else self._evaluation_chunks()[0]
        return next(_requests(chunk, 0, sharding))

    def _check_same_data_on_all_ranks(self) -> None:
        first_indices = self._first_request(BatchSharding()).indices
        description = {
            "seed": self._seed,
            "data set": self._dataset_description,
            "order": f"{self.batches_per_epoch} batches, from {digest_of_indices([first_indices])}",
            "content of the data set": self._content_digest,
        }
        rank_checks.check_same_data(self._world, description)


def _tracked_roots(loader: DataLoader) -> dict[str, object]:
    """Return the objects of a loader that a run may change, by the names that begin their paths in a checkpoint."""
    samplers = sampler_chain(loader)
    sampler = samplers[1] if type(samplers[0]) is BatchSampler else samplers[0]
    return {"dataset": loader.dataset, "collate_fn": loader.collate_fn, SAMPLER_ROOT: sampler}


def _requests(chunk: IndexChunk, start: int, sharding: BatchSharding) -> Iterator[BatchRequest]:
    """Yield a request for each batch of a chunk, from batch number `start` on."""
    last_of_epoch = chunk.stop - 1 if chunk.ends_epoch else None
    for first in range(start, chunk.stop, _REQUESTS_MADE_TOGETHER):
        yield from [
            BatchRequest(chunk.epoch, number, number == last_of_epoch, chunk.batches[number - chunk.start], sharding)
            for number in range(first, min(first + _REQUESTS_MADE_TOGETHER, chunk.stop))
        ]
