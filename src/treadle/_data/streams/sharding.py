"""Keeping the processes of a distributed run in step, when each of them reads a stream of its own."""

from typing import NamedTuple

from torch import Tensor

from treadle import _nest
from treadle._data.batch import MicroBatch
from treadle._data.streams.reader import END, END_CHECKSUM, EpochReader
from treadle._distributed.world import World
from treadle.errors import DataError

_SPARE_BATCHES = 1000
"""A stream that gives this many more than twice the batches that were expected of it is taken to be endless."""
_RANK_STRIDE = 1 << 32  # keeps the processes' offsets, and so their dropout, apart


class RankComparison(NamedTuple):
    """What holds for one step, over all processes."""

    ends_epoch: bool
    has_idle_process: bool
    """Whether any process's stream had ended before this step."""
    is_same_batch: bool


def compare_ranks(world: World, checksum: int, *, is_idle: bool, has_next_batch: bool) -> RankComparison:
    """Compare the processes' batches of one step, in a single collective call."""
    any_has_next, any_is_idle, highest, negated_lowest = world.maximum(has_next_batch, is_idle, checksum, -checksum)
    return RankComparison(not any_has_next, bool(any_is_idle), highest == -negated_lowest)


def pad_with_dummies(world: World, shard: list[MicroBatch], *, has_idle_process: bool) -> list[MicroBatch]:
    """Give every process as many micro-batches as the one with the most, at offsets that no other process uses.

    An idle process has an empty `shard`. It borrows the data for its dummies from the lowest rank that has some.
    """
    num_micro_batches, negated_lender = world.maximum(len(shard), -world.rank if shard else -world.size)
    lender = -negated_lender
    dummy = shard[0] if shard else None
    if has_idle_process:
        lent_data = _nest.map_tensors(Tensor.cpu, shard[0].data) if world.rank == lender else None
        borrowed_data = world.gather(lent_data)[lender]
        dummy = dummy or MicroBatch(borrowed_data, 0, 0)
    assert dummy is not None
    padded = shard + [dummy._replace(samples=0)] * (num_micro_batches - len(shard))
    return [micro_batch._replace(offset=micro_batch.offset + world.rank * _RANK_STRIDE) for micro_batch in padded]


def refuse_partly_shared(world: World, reader: EpochReader) -> None:
    """Raise unless the processes' first batches are all the same, or all different."""
    checksums = [checksum for checksum in world.gather(reader.batch_checksum) if checksum != END_CHECKSUM]
    if 1 < len(set(checksums)) < len(checksums):
        raise DataError(
            "Some of the processes read the same first batch, and others do not, so samples would count twice. "
            "Give each rank its own part of the stream, or give all of them the whole."
        )


def refuse_endless_stream(world: World, reader: EpochReader, batch_number: int, declared_length: int | None) -> None:
    """Raise if one process's stream goes on long after the others' have ended, and past its own `len`."""
    if batch_number < _SPARE_BATCHES:
        return
    has_ended = reader.batch is END
    is_overdue = not has_ended and reader.reads > (declared_length or 0)
    longest_ended, overdue_rank = world.maximum(reader.reads - 1 if has_ended else 0, world.rank if is_overdue else -1)
    if overdue_rank >= 0 and batch_number >= 2 * longest_ended + _SPARE_BATCHES:
        raise DataError(
            f"The stream of rank {overdue_rank} seems endless: it has given {batch_number + 1:,} batches in this "
            f"epoch, while others ended after {longest_ended:,} or fewer. Make all of them end, or none. If it does "
            "end, give it a __len__."
        )
