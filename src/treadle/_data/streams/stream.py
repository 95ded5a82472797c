"""Batches from any iterable. Each process reads one: its own part of the data, or the same as all the others."""

import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from torch import Tensor

from treadle import _nest, _seeding
from treadle._data.batch import Batch, BatchSharding, MicroBatch
from treadle._data.map_style import MapStyleFeed
from treadle._data.sampling.order import refuse_drop_last
from treadle._data.streams.resume import Position, seek, seek_by_state_alone, seek_unchecked
from treadle._data.streams.source import END, Pass, Source
from treadle._distributed.world import World
from treadle.errors import DataError, SettingError, warn

_FORMAT = "treadle stream"
"""The key that tells our state from a stream's bare `state_dict`, which is all that release 0.1.0 stored."""
_SPARE_BATCHES = 1000
"""A stream that gives this many more than twice the batches that were expected of it is taken to be endless."""
_RANK_STRIDE = 1 << 32  # keeps the processes' offsets, and so their dropout, apart


class StreamFeed:
    """To know that a batch ends its epoch, it reads one ahead."""

    was_a_copy = False
    """Whether, in the last pass, every process read the very same batches, and this one's must not count."""
    accept_changes = False
    """Whether a resume goes on although the stream does not give the batches that the checkpoint remembers."""

    def __init__(self, loader: Any, seed: int, world: World, *, training: bool) -> None:
        refuse_drop_last(not training and getattr(loader, "drop_last", False) is True)
        self.loader = loader
        self.micro_batch: int | None = None
        self._world = world
        self._training = training
        self._source = Source(loader, (seed, "train stream" if training else "evaluate stream"))
        self._changes = self._source.changes
        self._length = _length(loader)
        lengths = world.gather(self._length) if training else [None]
        self._expected_steps = None if None in lengths else max(filter(None, lengths), default=None)
        self._steps_by_epoch: list[int] = []
        self._first_checksum: int | None = None
        self._beginning_varies = False
        self._trial_reads: list[int] = []
        """How far each trial before the first step has read. It may have moved a generator of the stream's own."""
        self._is_shared = True
        """Whether every process has read the same batches so far."""
        self._position: Position | None = None
        self._reading: Pass | None = None
        """The pass that is at `_position`. None while it is being read."""
        self._peeked: Pass | None = None
        self._loaded: list[Any] = []
        """The checkpoint's states, until the stream has been checked against them."""

    @property
    def batches_per_epoch(self) -> int | None:
        """What `len` says, until an epoch has shown better."""
        return self._steps_by_epoch[-1] if self._steps_by_epoch and self._expected_steps else self._expected_steps

    def steps_in(self, epochs: float) -> float | None:
        """The steps in the first so many epochs. Those that are still to come are taken to be like the last."""
        if self.batches_per_epoch is None:
            return None
        known = min(math.floor(epochs), len(self._steps_by_epoch))
        following = self._steps_by_epoch[known] if known < len(self._steps_by_epoch) else self.batches_per_epoch
        return sum(self._steps_by_epoch[:known]) + (epochs - known) * following

    def describe(self) -> dict[str, Any]:
        """With several processes, only reading tells whether a batch is the whole job's."""
        size = getattr(self.loader, "batch_size", None) if self._training and self._world.size == 1 else None
        return {"data set": "a stream", **({"batch size": size} if isinstance(size, int) else {})}

    def describe_content(self) -> str | None:
        workers = getattr(self.loader, "num_workers", None)
        return None if workers is None else f"a stream read by {workers} worker(s)"

    def state_dict(self) -> list[Any]:
        """Each process's place after the last batch that the loop was given."""
        if self._loaded and not _has_checksums(self._loaded[0]):
            return self._loaded
        if self._loaded:  # it has not been read since, but may have been changed
            changes = self._world.gather(self._changes.state_dict())
            return [state | {"changes": changes[rank % len(changes)]} for rank, state in enumerate(self._loaded)]
        self._count_held_items()
        state = {
            _FORMAT: 1,
            "position": self._position and self._position.as_dict(),
            "first_checksum": self._first_checksum,
            "beginning_varies": self._beginning_varies,
            "trial_reads": list(self._trial_reads) if self._training else [],
            "is_shared": self._is_shared,
            "expected_steps": self._expected_steps,
            "steps_by_epoch": list(self._steps_by_epoch),
            "batch_size": self._batch_size(),
            "seeds_each_batch": self._source.seeds_each_batch,
            "changes": self._changes.state_dict(),
        }
        return self._world.gather(state)

    def load_state_dict(self, states: list[Any]) -> None:
        """The stream is not read yet: a callback may still set it up."""
        self._loaded = states
        if states:
            self._source.seeds_each_batch = not _has_checksums(states[0]) or states[0]["seeds_each_batch"]
        if states and _has_checksums(states[0]):
            self._changes.load_state_dict(states[self._world.rank % len(states)]["changes"])
            self._steps_by_epoch = list(states[0]["steps_by_epoch"])
            if len(states) == self._world.size or states[0]["is_shared"]:
                self._expected_steps = states[0]["expected_steps"]

    def note_script_is_behind(self) -> None:
        """The run is past this `fit`, so its checkpoint already holds what the script does before the next one."""
        self._changes.script_is_behind = True

    def require_same_data(self) -> None:
        """Refuse a stream that begins otherwise than the checkpoint's did. For a run that has nothing left to read."""
        if self._position is not None or not (self._loaded and _has_checksums(self._loaded[0])):
            return
        if not self._training and not self._changes.are_none:
            return
        with _seeding.preserved(), self._changes.replaying():
            if self._source.is_iterator and self._source.stateful is None:
                self._peeked = self._open(0)
                self._compare_beginning(self._peeked.batch_checksum)
            else:
                with rewinding(self):
                    self._compare_beginning(self._open(0).batch_checksum)

    def epochs(self, epoch: int, number: int) -> Generator[Batch, None, None]:
        """This process's share of every batch from a position on. One is given again if `micro_batch` changes."""
        try:
            if epoch or number:
                with self._changes.replaying():
                    reading = self._resume(epoch, number)
                reading = reading or self._begin_epoch(epoch)
            else:
                reading = self._begin()
            while True:
                yield from self._one_epoch(reading, number)
                number = 0
                self._count_held_items()
                self._reading = None
                reading = self._begin_epoch(reading.epoch + 1)
        finally:
            self._count_held_items()
            if self._source.workers and self._position and not self._position.has_ended:
                self._reading = None
            self.close()

    def one_pass(self, micro_batch: int | None) -> Generator[Batch, None, None]:
        """Numbered in turn with the other processes' batches."""
        try:
            yield from self._one_pass(micro_batch)
        finally:
            if not self._source.has_persistent_workers:
                self._source.end_workers()

    def _one_pass(self, micro_batch: int | None) -> Iterator[Batch]:
        world = self._world
        with self._changes.loading():
            reading = self._open(0)
        first_checksum = reading.batch_checksum
        samples = 0
        while reading.batch is not END:
            parts = BatchSharding(0, 1, micro_batch).sliced(reading.batch, reading.collated)
            samples += reading.collated or 0
            yield Batch((reading.reads - 1) * world.size + world.rank, False, (), parts)
            reading.advance()
        self._changes.after_loading(thorough=True)
        self._warn_of_repeats_by_workers(samples)
        self.was_a_copy = len(set(world.gather(reading.marks[-1].checksum))) == 1 and not world.is_main
        if self._changes.are_none:
            with self._changes.loading():
                self._compare_beginning(first_checksum)
        if len(self._loaded) == world.size and (saved := self._saved_state()) and not self.accept_changes:
            self._first_checksum = saved["first_checksum"]
            self._beginning_varies = saved["beginning_varies"]
        if self._first_checksum is None:
            self._first_checksum = first_checksum
        self._beginning_varies |= first_checksum != self._first_checksum
        self._loaded = []

    def first(self, micro_batch: int | None) -> MicroBatch | None:
        if self._source.is_iterator and self._source.stateful is None:
            reading = self._peeked = self._open(0)
        else:
            with self._changes.loading(), rewinding(self):
                reading = self._open(0)
            self._trial_reads.append(reading.reads)
        return (
            None
            if reading.batch is END
            else BatchSharding(0, 1, micro_batch).sliced(reading.batch, reading.collated)[0]
        )

    def batch_at(self, step: int, micro_batch: int | None = None) -> Batch:
        """By reading up to it."""
        with _seeding.preserved(), rewinding(self):
            return next(itertools.islice(self.epochs(0, 0), step - 1, None))

    def name_sample(self, index: Any) -> str:
        return ""

    def name_samples(self, indices: Sequence[Any]) -> str:
        return ""

    def close(self) -> None:
        with suppress(Exception):  # nothing may hide the error that ended the run
            self._changes.leave()
        # Persistent workers may carry something from epoch to epoch, which a second `fit` then need not replay.
        is_between_epochs = self._reading is not None and self._reading.batch is END
        if not (self._source.has_persistent_workers and is_between_epochs):
            self._source.end_workers()

    def _begin_epoch(self, epoch: int) -> Pass:
        self._changes.before_loading((epoch, 0))
        try:
            return self._open(epoch)
        finally:
            self._changes.after_loading(thorough=True)

    def _open(self, epoch: int) -> Pass:
        peeked = self._peeked
        self._peeked = None
        self._source.use_workers(self._source.usual_workers)
        return peeked or Pass(self._source, epoch, keeps_states=self._training)

    def _begin(self) -> Pass:
        reading = self._begin_epoch(0)
        is_used = self._source.is_iterator and self._first_checksum not in (None, reading.batch_checksum)
        if is_used and not self.accept_changes:
            raise DataError("The run starts again, but its generator has lost the first batches. Pass a new one.")
        checksums = [value for value in self._world.gather(reading.batch_checksum) if value != -1]
        if 1 < len(set(checksums)) < len(checksums):
            raise DataError(
                "Some of the processes read the same first batch, and others do not, so samples would count twice. "
                "Give each rank its own part of the stream, or give all of them the whole."
            )
        self._first_checksum = reading.batch_checksum
        self._loaded = []
        self._steps_by_epoch = []
        self._is_shared = True
        self._position = self._reading = None
        return reading

    def _resume(self, epoch: int, number: int) -> Pass | None:
        """The pass whose `batch` is the next for the loop. None if the epoch is to be read from its start."""
        if not (self._loaded and _has_checksums(self._loaded[0])):
            return self._resume_without_checksums(epoch, number)
        saved = self._saved_state()
        position = Position.from_dict(saved["position"]) if saved else None
        if saved and self._position is None and not self._trial_reads:
            self._repeat_trials(saved["trial_reads"])
        reading = self._seek(position) if position else None
        is_found = self._world.gather(reading is not None)
        if not all(is_found) and len(self._loaded) != self._world.size:
            self._refuse_other_processes(number)
            reading = None
        elif not all(is_found) and not self.accept_changes:
            where = f" on rank {is_found.index(False)}" if self._world.size > 1 else ""
            raise SettingError(
                f"The training stream{where} does not give the batches that this run has read in epoch "
                f"{epoch + (number > 0)}, so a resume would repeat some samples and miss others. Its data has "
                "changed, or it draws from a random generator without a seed. Pass the stream that the run was "
                "started with, or go on with this one: fit(..., accept_changes=True)."
            )
        elif reading is None and position:
            given = position.marks[1]
            if number or given.state is not None:
                reading = seek_unchecked(self._source, position.epoch, given.reads, given.state)
            if number and not position.has_ended and reading and reading.batch is END:  # it has become shorter
                reading = None
        self._first_checksum = saved["first_checksum"] if saved and all(is_found) else None
        self._is_shared = self._loaded[0]["is_shared"] or not all(is_found)
        return reading if number else None

    def _repeat_trials(self, trial_reads: list[int]) -> None:
        self._trial_reads = list(trial_reads)
        for reads in trial_reads if self._source.stateful is None else ():
            with rewinding(self):
                self._open(0).advance_to(reads)

    def _seek(self, position: Position) -> Pass | None:
        reading = self._reading
        self._reading = None
        is_there = reading and (reading.epoch, reading.marks[-1][:2]) == (position.epoch, position.marks[-1][:2])
        if is_there and self._source.stateful is None:  # a second `fit` goes on where the first one left off
            return reading
        if self._source.is_iterator and self._source.stateful is None and not position.epoch:
            reading = self._open(0)
            return reading if position.is_reached_by(reading) or self.accept_changes else None
        return seek(self._source, position, max(self._steps_by_epoch, default=0))

    def _resume_without_checksums(self, epoch: int, number: int) -> Pass:
        self._steps_by_epoch = [self._expected_steps or 0] * epoch
        if self._loaded and len(self._loaded) != self._world.size:
            self._refuse_other_processes(number)
            return self._open(epoch)
        return seek_by_state_alone(
            self._source, epoch, number, self._loaded[self._world.rank] if self._loaded else None
        )

    def _saved_state(self) -> dict[str, Any] | None:
        """What the checkpoint remembers of the batches that this process should read."""
        if not (self._loaded and _has_checksums(self._loaded[0])):
            return None
        if len(self._loaded) == self._world.size:
            return self._loaded[self._world.rank]
        return self._loaded[0] if self._loaded[0]["is_shared"] else None

    def _refuse_other_processes(self, number: int) -> None:
        """Between two epochs no sample is at stake, and only the size of the job's batch must stay."""
        sizes_now = self._world.gather(self._batch_size())
        sizes_before = [state["batch_size"] if _has_checksums(state) else None for state in self._loaded]
        is_same_size = sum(filter(None, sizes_now)) == sum(filter(None, sizes_before))
        is_harmless = not number and all(sizes_now + sizes_before) and is_same_size
        if not is_harmless and not self.accept_changes:
            raise SettingError(
                f"This run's stream was read by {len(self._loaded)} process(es), and gives other batches on "
                f"{self._world.size}. Resume it on {len(self._loaded)}, or read the current epoch from its start "
                "with the new batches: fit(..., accept_changes=True)."
            )

    def _compare_beginning(self, first_checksum: int) -> None:
        """A stream that begins anew each time, as one that shuffles itself does, cannot be judged by this."""
        if not self._loaded:
            return
        saved = self._saved_state() if len(self._loaded) == self._world.size else None
        expected = saved["first_checksum"] if saved and not saved["beginning_varies"] else None
        is_other = expected not in (None, first_checksum) and not self.accept_changes
        if is_other and not self._source.is_iterator:
            is_other = self._open(0).batch_checksum == first_checksum
        if self._world.maximum(is_other)[0]:
            raise SettingError(
                f"The {'training' if self._training else 'validation'} stream begins with another batch than when "
                "this run was started. Pass the same data, name another folder for a new run, or go on with the "
                "change: fit(..., accept_changes=True)."
            )

    def _one_epoch(self, reading: Pass, start: int) -> Iterator[Batch]:
        """It ends with the longest of the processes' streams. The others take part in its updates at weight zero."""
        epoch = reading.epoch
        if not self._world.maximum(reading.batch is not END)[0]:
            once = " A generator can be read only once: pass an object that can be iterated again." * (epoch > 0)
            raise DataError(f"The training stream has no batch {start + 1} in epoch {epoch + 1}.{once}")
        for number in itertools.count(start):
            data = reading.batch
            collated = reading.collated
            checksum = reading.batch_checksum
            self._reading = None  # until the stream answers, the state stays that of the last batch
            self._changes.before_loading((epoch, reading.reads))
            try:
                reading.advance()
            finally:
                self._changes.after_loading(thorough=reading.batch is END)
            if self._world.size == 1:
                goes_on, has_idle_process = reading.batch is not END, False
            else:
                flags = (reading.batch is not END, data is END, checksum, -checksum)
                any_goes_on, any_is_idle, highest, negated_lowest = self._world.maximum(*flags)
                goes_on, has_idle_process = bool(any_goes_on), bool(any_is_idle)
                self._is_shared = self._is_shared and highest == -negated_lowest
            if has_idle_process:
                self._refuse_endless_stream(reading, number)
            width = self.micro_batch
            parts = self._cut(data, collated, has_idle_process=has_idle_process)
            if not goes_on:
                self._steps_by_epoch.append(number + 1)
            self._loaded = []
            self._position = Position.of(reading)
            self._reading = reading
            yield Batch(number, not goes_on, (), parts)
            while width != self.micro_batch:
                width = self.micro_batch
                yield Batch(number, not goes_on, (), self._cut(data, collated, has_idle_process=has_idle_process))
            if not goes_on:
                return

    def _cut(self, data: Any, collated: int | None, *, has_idle_process: bool) -> list[MicroBatch]:
        """This process's micro-batches. Every process gets as many, some of which may be stand-ins."""
        world = self._world
        if self._is_shared or world.size == 1:
            return BatchSharding(world.rank, world.size, self.micro_batch).sliced(data, collated)
        parts = [] if data is END else BatchSharding(0, 1, self.micro_batch).sliced(data, collated)
        rounds, negated_lender = world.maximum(len(parts), -world.rank if parts else -world.size)
        stand_in = parts[0] if parts else None
        if has_idle_process:
            lent = _nest.map_tensors(Tensor.cpu, parts[0].data) if world.rank == -negated_lender else None
            borrowed = world.gather(lent)[-negated_lender]
            stand_in = stand_in or MicroBatch(borrowed, 0, 0)
        assert stand_in is not None
        parts += [stand_in._replace(samples=0)] * (rounds - len(parts))
        return [part._replace(offset=part.offset + world.rank * _RANK_STRIDE) for part in parts]

    def _refuse_endless_stream(self, reading: Pass, number: int) -> None:
        if number < _SPARE_BATCHES:
            return
        has_ended = reading.batch is END
        is_overdue = not has_ended and reading.reads > (self._length or 0)
        longest_ended, overdue_rank = self._world.maximum(
            reading.reads - 1 if has_ended else 0, self._world.rank if is_overdue else -1
        )
        if overdue_rank >= 0 and number >= 2 * longest_ended + _SPARE_BATCHES:
            raise DataError(
                f"The stream of rank {overdue_rank} seems endless: it has given {number + 1:,} batches in this epoch, "
                f"while others ended after {longest_ended:,} or fewer. Make all of them end, or none. If it does "
                "end, give it a __len__."
            )

    def _warn_of_repeats_by_workers(self, samples: int) -> None:
        """Workers may read the same rows in orders of their own, which a trial does not show. Or they make them up."""
        workers = self._source.workers
        length = _length(getattr(self.loader, "dataset", None))
        if workers > 1 and length and samples == workers * length:
            warn(
                f"Each of the {workers} workers has read all {length:,} samples of the data set. Unless they are made "
                "at random, split them by torch.utils.data.get_worker_info() in its __iter__, or set num_workers=1."
            )

    def _count_held_items(self) -> None:
        if self._reading and self._position and self._position.held_items is None and self._source.stateful is not None:
            self._position.held_items = self._reading.held_items()

    def _batch_size(self) -> int | None:
        size = getattr(self.loader, "batch_size", None)
        return size if isinstance(size, int) else None


@contextmanager
def rewinding(feed: object) -> Iterator[None]:
    """Around a reading that must not count: a stream that has a state goes back to it."""
    if not isinstance(feed, StreamFeed):
        with feed.rewinding() if isinstance(feed, MapStyleFeed) else nullcontext():
            yield
        return
    source = feed._source
    source.use_workers(source.usual_workers)
    undo = source.undo_point()
    try:
        yield
    finally:
        source.end_workers()
        undo()
        source.changes.after_loading(thorough=True)


def _has_checksums(state: Any) -> bool:
    return isinstance(state, dict) and _FORMAT in state


def _length(sized: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(sized)
    return None
