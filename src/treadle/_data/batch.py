"""Batches and micro-batches, and the sharding of a batch over processes and for gradient accumulation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

from treadle import _nest

SampleIndex: TypeAlias = Any
"""What a sampler yields for one sample. It is usually an integer, but a dataset may take any key."""


class MicroBatch(NamedTuple):
    """The samples of one forward pass."""

    data: Any
    offset: int
    """The position of its first sample in the whole batch."""
    samples: int
    """The number of samples. It is zero for a dummy, which only keeps its process in step with the others."""
    kept: Sequence[int] | None = None
    """Each sample's position from `offset` on. None if none was dropped or moved, and empty if they are not known."""
    is_guess: bool = False
    """Whether `samples` was guessed from the batch's shape. It then serves only as the batch's weight in a mean."""
    place: int = 0
    """With `invariant=True`, its number among the micro-batches of the whole batch."""

    @property
    def known_samples(self) -> int | None:
        """The number of samples, unless it is a guess."""
        return None if self.is_guess else self.samples

    @property
    def is_empty(self) -> bool:
        """Whether its shard has no sample, as when the collate function dropped all. It is then the only one."""
        return self.data is None and not self.samples

    def sample_positions(self) -> Sequence[int]:
        """Return each sample's position in the whole batch, or nothing if the positions are not known."""
        if self.kept is None:
            return range(self.offset, self.offset + self.samples)
        return [self.offset + position for position in self.kept]

    def as_dummy(self) -> "MicroBatch":
        """Return the same data, counting for no samples."""
        return self._replace(samples=0, kept=None)


class Batch(NamedTuple):
    """One step's batch, as one process sees it."""

    number: int
    """Its position in the epoch, from 0."""
    ends_epoch: bool
    indices: Sequence[SampleIndex]
    """The dataset indices of the samples of all processes. A stream has none."""
    micro_batches: list[MicroBatch]
    """This process's shard, as micro-batches."""
    number_in_stream: int | None = None
    """In an evaluation of a stream, a number for its seed that does not depend on how many processes there are."""

    @property
    def seed_number(self) -> int:
        return self.number if self.number_in_stream is None else self.number_in_stream


class BranchStart(NamedTuple):
    """Where a branch begins in training data that is not batched as its parent's was."""

    epoch: int
    batch_number: int
    states: list[Any]
    """What the feed is to load in place of the parent's `state_dict`."""


class ReplayedBatch(NamedTuple):
    """What `Trainer.replay` returns."""

    batch: Any
    """The batch as the objective got it, on the CPU."""
    indices: list[SampleIndex]
    names: list[str]


RowLoader = Callable[[slice], MicroBatch]
"""Loads and collates some rows of a batch. It may drop some or all of them."""


@dataclass(frozen=True)
class BatchSharding:
    """Which rows of a batch one process takes, and how it cuts them into micro-batches. The default is all, uncut."""

    rank: int = 0
    world_size: int = 1
    micro_batch_size: int | None = None
    is_invariant: bool = False
    """Whether the batch is cut as one process would cut it, and each process takes a range of whole micro-batches."""

    def micro_batch_rows(self, batch_size: int) -> list[tuple[slice, int]]:
        """Return, for each micro-batch of this shard, the rows to load and how many of them count.

        Every process gets the same number of micro-batches. A short shard is padded with dummies, whose count is 0.
        """
        own_rows = self._own_range(batch_size)
        start = own_rows.start
        stop = own_rows.stop
        longest_shard = math.ceil(batch_size / self.world_size)
        width = self.micro_batch_size or longest_shard
        edges = [min(start + offset, stop) for offset in range(0, longest_shard + width, width)]
        if width > 2 and stop - start > width and (stop - start) % width == 1:  # spare BatchNorm a single sample
            edges[(stop - start) // width] -= 1
        dummy = (slice(0, min(2, batch_size)), 0)  # BatchNorm refuses a single sample
        return [(slice(begin, end), end - begin) if end > begin else dummy for begin, end in pairwise(edges)]

    def load_shard(self, batch_size: int, load_rows: RowLoader) -> list[MicroBatch]:
        """Load only this process's rows of a batch, one micro-batch at a time."""
        if self.world_size == 1 and self.micro_batch_size is None and batch_size:
            return [load_rows(slice(0, batch_size))]
        if self.is_invariant:
            all_rows = self._for_one_process().micro_batch_rows(batch_size)
            return self._own_micro_batches(len(all_rows), lambda place: load_rows(all_rows[place][0]))
        shard = []
        for rows, count in self.micro_batch_rows(batch_size):
            micro_batch = load_rows(rows)
            shard.append(micro_batch if count else micro_batch.as_dummy())
        if not any(micro_batch.is_empty for micro_batch in shard):
            return shard
        if self.world_size == 1:
            return [micro_batch for micro_batch in shard if not micro_batch.is_empty] or shard[:1]
        dummy = self._load_dummy(batch_size, load_rows)
        if dummy.is_empty:
            return [dummy]
        return [dummy if micro_batch.is_empty else micro_batch for micro_batch in shard]

    def slice_shard(self, data: Any, num_collated: int | None = None) -> list[MicroBatch]:
        """Slice this process's rows out of a batch that is already collated. Its samples have no indices of their own.

        `num_collated` is the number of samples that went into it, if that is known.
        """
        if self.is_invariant:
            micro_batches = self._for_one_process().slice_shard(data, num_collated)
            return self._own_micro_batches(len(micro_batches), micro_batches.__getitem__)
        may_cut = self.world_size > 1 or self.micro_batch_size is not None
        known_size = _nest.known_batch_size(data, None if may_cut and _nest.is_opaque(data) else num_collated)
        batch_size = _nest.guess_batch_size(data) if known_size is None else known_size
        if not batch_size:
            return [MicroBatch(None, 0, 0)]
        kept = None if batch_size == 1 else ()
        if self.world_size == 1 and batch_size <= (self.micro_batch_size or batch_size):
            return [MicroBatch(data, 0, batch_size, kept, is_guess=known_size is None)]
        batch_size = known_size or _nest.num_samples(data)  # which raises, as a cut must not rest on a guess
        return [
            MicroBatch(_nest.take_samples(data, rows, batch_size), rows.start, count, kept)
            for rows, count in self.micro_batch_rows(batch_size)
        ]

    def _own_range(self, count: int) -> range:
        """Return this process's share of so many things. The first ranks take one more than the last ones."""
        share, remainder = divmod(count, self.world_size)
        start = self.rank * share + min(self.rank, remainder)
        return range(start, start + share + (self.rank < remainder))

    def _for_one_process(self) -> "BatchSharding":
        return BatchSharding(micro_batch_size=self.micro_batch_size)

    def _own_micro_batches(self, count: int, load: Callable[[int], MicroBatch]) -> list[MicroBatch]:
        """Load this process's range of a batch's `count` micro-batches. A process that has none gets an empty one."""
        shard = [load(place)._replace(place=place) for place in self._own_range(count)]
        return [micro_batch for micro_batch in shard if micro_batch.samples] or [MicroBatch(None, 0, 0)]

    def _load_dummy(self, batch_size: int, load_rows: RowLoader) -> MicroBatch:
        """Return a dummy made of any process's micro-batch. If all are empty, then every process finds that."""
        largest = MicroBatch(None, 0, 0)
        for rank in range(self.world_size):
            sharding = BatchSharding(rank, self.world_size, self.micro_batch_size)
            for rows, count in sharding.micro_batch_rows(batch_size):
                if not count:
                    continue
                micro_batch = load_rows(rows)
                if micro_batch.samples > largest.samples:
                    largest = micro_batch
                if largest.samples > 1:  # BatchNorm refuses a single sample
                    return largest.as_dummy()
        return largest.as_dummy()
