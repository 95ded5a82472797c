"""A batch as the loop sees it, and how it is dealt to processes and cut into micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from treadle import _nest
from treadle.errors import DataError


class MicroBatch(NamedTuple):
    data: Any
    offset: int
    """Where in the whole batch it starts."""
    samples: int
    """Zero for a stand-in, which only keeps its process in step with the others."""


def collated(data: Any, offset: int, samples: int, *, is_stock: bool) -> MicroBatch:
    """What collating `samples` samples gave. `is_stock` says that no code of the user's could have dropped any."""
    return MicroBatch(data, offset, samples)


class Batch(NamedTuple):
    number: int
    """Its place in the epoch, from 0."""
    ends_epoch: bool
    indices: Sequence[Any]
    """The data set's indices of the whole job's samples, where they have any."""
    parts: list[MicroBatch]
    """This process's share."""


class Replayed(NamedTuple):
    batch: Any
    """As the objective got it, on the CPU."""
    indices: list[Any]
    names: list[str]


@dataclass(frozen=True)
class Split:
    rank: int = 0
    size: int = 1
    micro_batch: int | None = None

    def cuts(self, samples: int) -> list[tuple[slice, int]]:
        """This process's micro-batches, as rows to load and how many of them count. Each process gets as many."""
        share, extra = divmod(samples, self.size)
        start = self.rank * share + min(self.rank, extra)
        stop = start + share + (self.rank < extra)
        longest = share + bool(extra)
        width = self.micro_batch or longest
        edges = [min(start + offset, stop) for offset in range(0, longest + width, width)]
        if width > 2 and stop - start > width and (stop - start) % width == 1:  # spare BatchNorm a single sample
            edges[(stop - start) // width] -= 1
        stand_in = (slice(0, min(2, samples)), 0)  # BatchNorm refuses a single sample
        return [(slice(a, b), b - a) if b > a else stand_in for a, b in pairwise(edges)]

    def sliced(self, data: Any) -> list[MicroBatch]:
        """The share of a batch that came ready-made."""
        samples = _nest.num_samples(data)
        if self.size == 1 and samples <= (self.micro_batch or samples):
            return [MicroBatch(data, 0, samples)]
        if not _nest.has_rows(data, samples):
            raise DataError("Cannot cut this ready-made batch, as its fields differ in their first dimension.")
        return [MicroBatch(_nest.take(data, rows, samples), rows.start, count) for rows, count in self.cuts(samples)]
