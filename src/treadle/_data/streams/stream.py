"""The feed of a stream: an `IterableDataset`'s loader, or any other iterable of batches.

Each process iterates its own copy. Either they all read the same batches and take a shard of each (the stream is
*shared*), or each reads its own part of the data.
"""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from treadle import _seeding
from treadle._data.batch import Batch, BatchSharding, BranchStart, MicroBatch, SampleIndex
from treadle._data.sampling.order import refuse_drop_last
from treadle._data.streams import sharding
from treadle._data.streams.branch import BranchPlacer
from treadle._data.streams.progress import StreamProgress
from treadle._data.streams.reader import END, EpochReader
from treadle._data.streams.resume import StreamResumer
from treadle._data.streams.saved_state import SavedStates, StreamState
from treadle._data.streams.seek import StreamPosition
from treadle._data.streams.source import StreamSource
from treadle._distributed.world import World
from treadle.errors import DataError, warn


class StreamFeed:
    """A `Feed` that iterates its loader. It reads one batch ahead, to know whether a batch ends its epoch.

    `feeds.Feed` documents the methods that all feeds share.
    """

    repeated_main_process = False
    is_invariant = False
    max_batches: int | None = None
    accept_changes = False
    """Whether a resume goes on although the stream does not give the batches that the checkpoint remembers."""

    def __init__(self, loader: Iterable[object], seed: int, world: World, *, training: bool) -> None:
        refuse_drop_last(not training and getattr(loader, "drop_last", False) is True)
        self.loader = loader
        self.micro_batch: int | None = None
        self._world = world
        self._training = training
        self._source = StreamSource(loader, (seed, "train stream" if training else "evaluate stream"))
        self._changes = self._source.changes

        self._declared_length = _length_of(loader)
        lengths = world.gather(self._declared_length) if training else [None]
        self._progress = StreamProgress(None if None in lengths else max(filter(None, lengths), default=None))
        self._reader: EpochReader | None = None
        """The reader that is at the progress's position. None while it is being read."""
        self._peeked_reader: EpochReader | None = None
        """A reader that has begun a stream that cannot begin again. The next pass goes on with it."""
        self._saved: SavedStates | None = None
        """The checkpoint's states, until the stream has been checked against them."""

    # Reading batches

    def training_batches(self, epoch: int, batch_number: int) -> Generator[Batch, None, None]:
        try:
            if epoch or batch_number:
                reader = self._resume(epoch, batch_number) or self._begin_epoch(epoch)
            else:
                reader = self._begin_run()
            while True:
                yield from self._training_epoch(reader, batch_number)
                batch_number = 0
                self._count_held_items()
                self._reader = None
                reader = self._begin_epoch(reader.epoch + 1)
        finally:
            self._count_held_items()
            position = self._progress.position
            if self._source.num_workers and position and not position.has_ended:
                self._reader = None  # its workers are about to be stopped
            self.close()

    def evaluation_batches(self, micro_batch_size: int | None) -> Generator[Batch, None, None]:
        """Each process reads its whole stream, and numbers its batches in turn with the other processes'."""
        try:
            yield from self._evaluation_pass(micro_batch_size)
        finally:
            if not self._source.has_persistent_workers:
                self._source.end_workers()

    def first_micro_batch(self, micro_batch_size: int | None) -> MicroBatch | None:
        if self._source.is_single_use:
            reader = self._peeked_reader = self._open(0)
        else:
            with self._changes.loading(), self.rewinding():
                reader = self._open(0)
            self._progress.trial_reads.append(reader.reads)
        if reader.batch is END:
            return None
        return BatchSharding(micro_batch_size=micro_batch_size).slice_shard(reader.batch, reader.num_collated)[0]

    def batch_at(self, step: int, micro_batch_size: int | None = None) -> Batch:
        """The stream is read up to that step, and then rewound."""
        with _seeding.preserving_rng(), self.rewinding():
            return next(itertools.islice(self.training_batches(0, 0), step - 1, None))

    def rewinding(self) -> AbstractContextManager[None]:
        """A stream that has a `state_dict` goes back to its state on entry."""
        return self._source.rewinding()

    def close(self) -> None:
        with suppress(Exception):  # nothing may hide the error that ended the run
            self._changes.end_fit()
        # Persistent workers may carry something from epoch to epoch, which a second `fit` then need not replay.
        is_between_epochs = self._reader is not None and self._reader.batch is END
        if not (self._source.has_persistent_workers and is_between_epochs):
            self._source.end_workers()

    # Describing the data

    @property
    def batches_per_epoch(self) -> int | None:
        return self._progress.batches_per_epoch

    def steps_in(self, epochs: float) -> float | None:
        return self._progress.steps_in(epochs)

    def describe(self) -> dict[str, int | str]:
        description: dict[str, int | str] = {"data set": "a stream"}
        # With several processes, only reading tells whether the loader's batch is that of all of them.
        if self._training and self._world.size == 1 and (batch_size := self._source.batch_size) is not None:
            description["batch size"] = batch_size
        return description

    def describe_content(self) -> str | None:
        num_workers = getattr(self.loader, "num_workers", None)
        return None if num_workers is None else f"a stream read by {num_workers} worker(s)"

    def name_sample(self, index: SampleIndex) -> str:
        return ""

    def name_samples(self, indices: Sequence[SampleIndex]) -> str:
        return ""

    # Checkpoints

    def state_dict(self) -> list[StreamState]:
        """It holds each process's position after the last batch that the loop was given."""
        if self._saved:  # the stream has not been read since, but may have been changed
            changes = self._world.gather(self._changes.state_dict())
            return [state | {"changes": changes[rank % len(changes)]} for rank, state in enumerate(self._saved.by_rank)]
        self._count_held_items()
        progress = self._progress
        state: StreamState = {
            "position": progress.position.as_dict() if progress.position else None,
            "first_checksum": progress.first_checksum,
            "beginning_varies": progress.beginning_varies,
            "trial_reads": list(progress.trial_reads) if self._training else [],
            "is_shared": progress.is_shared,
            "expected_steps": progress.expected_steps,
            "steps_by_epoch": list(progress.steps_by_epoch),
            "batch_size": self._source.batch_size,
            "seeds_each_batch": self._source.seeds_each_batch,
            "changes": self._changes.state_dict(),
        }
        return self._world.gather(state)

    def load_state_dict(self, states: list[StreamState]) -> None:
        """The stream is not read yet: a callback may still set it up."""
        self._saved = saved = SavedStates.of_stream(states, self._world)
        self._changes.load_state_dict(states[self._world.rank % len(states)].get("changes") if saved else None)
        if saved is None:
            return
        self._source.seeds_each_batch = states[0]["seeds_each_batch"]
        self._progress.steps_by_epoch = list(states[0]["steps_by_epoch"])
        if saved.have_same_world_size or saved.is_shared:
            self._progress.expected_steps = states[0].get("expected_steps", self._progress.expected_steps)

    def note_script_is_behind(self) -> None:
        self._changes.script_is_behind = True

    def require_same_data(self) -> None:
        """For a run that has nothing left to read: raise if the stream begins otherwise than the checkpoint's did."""
        if self._progress.position is not None or not (self._saved and self._saved.have_first_checksums):
            return
        if not self._training and not self._changes.is_empty:
            return
        with _seeding.preserving_rng(), self._changes.replaying():
            if self._source.is_single_use:
                self._check_first_batch(self._peek_first_checksum())
            else:
                with self.rewinding():
                    self._check_first_batch(self._open(0).batch_checksum)

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        with self._changes.undoing(), self.rewinding():
            yield

    # Branches

    @property
    def branch_placer(self) -> BranchPlacer:
        return BranchPlacer(self.loader, self._source, self._world, self._peek_first_checksum)

    def begins_as_saved(self, states: list[StreamState]) -> bool:
        return self.branch_placer.begins_as_saved(states)

    def start_on_other_data(self, epoch: int) -> BranchStart:
        """Another stream is read from its very beginning."""
        return BranchStart(0, 0, [])

    def start_with_other_batch_size(self, states: list[StreamState], epoch: int, batch_number: int) -> BranchStart:
        return BranchStart(epoch, batch_number, self.branch_placer.states_for_other_batch_size(states))

    # Reading an epoch

    def _open(self, epoch: int) -> EpochReader:
        """Return a reader that has read the first batch of an epoch."""
        peeked_reader = self._peeked_reader
        self._peeked_reader = None
        self._source.use_workers(self._source.useful_workers)
        return peeked_reader or EpochReader(self._source, epoch, records_states=self._training)

    def _peek_first_checksum(self) -> int:
        """Read the first batch. Of a stream that cannot begin again, the reader is kept for the next pass."""
        reader = self._open(0)
        if self._source.is_single_use:
            self._peeked_reader = reader
        return reader.batch_checksum

    def _begin_epoch(self, epoch: int) -> EpochReader:
        self._changes.before_loading((epoch, 0))
        try:
            return self._open(epoch)
        finally:
            self._changes.after_loading(thorough=True)

    def _begin_run(self) -> EpochReader:
        """Begin the first epoch, and forget any earlier progress."""
        reader = self._begin_epoch(0)
        first_checksum = self._progress.first_checksum
        has_lost_batches = self._source.is_iterator and first_checksum not in (None, reader.batch_checksum)
        if has_lost_batches and not self.accept_changes:
            raise DataError("The run starts again, but its generator has lost the first batches. Pass a new one.")
        sharding.refuse_partly_shared(self._world, reader)
        self._progress.start_over(reader.batch_checksum)
        self._saved = None
        self._reader = None
        return reader

    def _training_epoch(self, reader: EpochReader, start: int) -> Iterator[Batch]:
        """Yield an epoch from batch number `start` on, until the longest of the processes' streams has ended.

        A process whose stream has ended is *idle*: it takes part in the updates with dummies.
        """
        epoch = reader.epoch
        if not self._world.maximum(reader.batch is not END)[0]:
            hint = " A generator can be read only once: pass an object that can be iterated again." if epoch else ""
            raise DataError(f"The training stream has no batch {start + 1} in epoch {epoch + 1}.{hint}")
        for batch_number in itertools.count(start):
            data = reader.batch
            num_collated = reader.num_collated
            checksum = reader.batch_checksum
            self._reader = None  # until the stream answers, the state stays that of the last batch
            self._changes.before_loading((epoch, reader.reads))
            try:
                reader.advance()
            finally:
                self._changes.after_loading(thorough=reader.batch is END)

            if self._world.size == 1:
                ends_epoch = reader.batch is END
                has_idle_process = False
            else:
                ends_epoch, has_idle_process, is_same_batch = sharding.compare_ranks(
                    self._world, checksum, is_idle=data is END, has_next_batch=reader.batch is not END
                )
                self._progress.is_shared = self._progress.is_shared and is_same_batch
            if has_idle_process:
                sharding.refuse_endless_stream(self._world, reader, batch_number, self._declared_length)

            micro_batch_size = self.micro_batch
            shard = self._shard(data, num_collated, has_idle_process=has_idle_process)
            if ends_epoch:
                self._progress.steps_by_epoch.append(batch_number + 1)
            self._saved = None
            self._progress.position = StreamPosition.of(reader)
            self._reader = reader
            yield Batch(batch_number, ends_epoch, (), shard)
            while micro_batch_size != self.micro_batch:
                micro_batch_size = self.micro_batch
                shard = self._shard(data, num_collated, has_idle_process=has_idle_process)
                yield Batch(batch_number, ends_epoch, (), shard)
            if ends_epoch:
                return

    def _shard(self, data: object, num_collated: int | None, *, has_idle_process: bool) -> list[MicroBatch]:
        """Return this process's micro-batches: its rows of a shared batch, or all of a batch of its own."""
        world = self._world
        if self._progress.is_shared or world.size == 1:
            return BatchSharding(world.rank, world.size, self.micro_batch, self.is_invariant).slice_shard(
                data, num_collated
            )
        if self.is_invariant:
            raise DataError(
                "invariant=True needs every process to read the same stream, and theirs differ. Do not split it by "
                "rank: Treadle gives each process its micro-batches of every batch."
            )
        shard = [] if data is END else BatchSharding(micro_batch_size=self.micro_batch).slice_shard(data, num_collated)
        return sharding.pad_with_dummies(world, shard, has_idle_process=has_idle_process)

    def _evaluation_pass(self, micro_batch_size: int | None) -> Iterator[Batch]:
        world = self._world
        with self._changes.loading():
            reader = self._open(0)
        first_checksum = reader.batch_checksum
        whole_batch = BatchSharding(micro_batch_size=micro_batch_size)
        num_samples = 0
        while reader.batch is not END:
            micro_batches = whole_batch.slice_shard(reader.batch, reader.num_collated)
            num_samples += reader.num_collated or 0
            number = reader.reads - 1
            # Of a stream that all processes read alike, rank 0's results are the ones that count.
            yield Batch(number * world.size + world.rank, False, (), micro_batches, number + (world.rank << 40))
            if reader.reads == self.max_batches:
                break
            reader.advance()
        self._changes.after_loading(thorough=True)
        self._warn_if_workers_repeated_samples(num_samples)
        self.repeated_main_process = len(set(world.gather(reader.bookmarks[-1].checksum))) == 1 and not world.is_main
        if self._changes.is_empty:
            with self._changes.loading():
                self._check_first_batch(first_checksum)
        self._record_first_batch(first_checksum)
        self._saved = None

    def _record_first_batch(self, checksum: int) -> None:
        """Remember how an evaluation began, and whether all of the run's have begun alike."""
        state = self._saved.of_same_rank() if self._saved else None
        if state and not self.accept_changes:
            self._progress.first_checksum = state["first_checksum"]
            self._progress.beginning_varies = state["beginning_varies"]
        if self._progress.first_checksum is None:
            self._progress.first_checksum = checksum
        self._progress.beginning_varies |= checksum != self._progress.first_checksum

    def _warn_if_workers_repeated_samples(self, num_samples: int) -> None:
        """Workers may read the same rows in orders of their own, which a trial does not show. Or they make them up."""
        num_workers = self._source.num_workers
        length = _length_of(getattr(self.loader, "dataset", None))
        if num_workers > 1 and length and num_samples == num_workers * length:
            warn(
                f"Each of the {num_workers} workers has read all {length:,} samples of the data set. Unless they are "
                "made at random, split them by torch.utils.data.get_worker_info() in its __iter__, or set "
                "num_workers=1."
            )

    # Resuming

    def _resume(self, epoch: int, batch_number: int) -> EpochReader | None:
        if not (self._saved and self._saved.have_positions):
            self._changes.backdate_changes()
        with self._changes.replaying():
            last_reader = self._reader
            self._reader = None
            return self._resumer().resume(epoch, batch_number, last_reader)

    def _resumer(self) -> StreamResumer:
        return StreamResumer(
            self._source, self._world, self._progress, self._saved, self._open, accept_changes=self.accept_changes
        )

    def _check_first_batch(self, checksum: int) -> None:
        self._resumer().check_first_batch(checksum, training=self._training)

    def _count_held_items(self) -> None:
        """Add the number of items in the stream's buffers to the position. That is too slow for every step."""
        position = self._progress.position
        if self._reader and position and position.held_items is None and self._source.stateful is not None:
            position.held_items = self._reader.held_items()


def _length_of(sized: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(sized)
    return None
