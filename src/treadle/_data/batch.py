"""A batch as the loop sees it, and how it is dealt to processes and cut into micro-batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from treadle import _nest
from treadle._data.collating import collate_and_trace


class MicroBatch(NamedTuple):
    data: Any
    offset: int
    """Where in the whole batch it starts."""
    samples: int
    """Zero for a stand-in, which only keeps its process in step with the others."""
    kept: Sequence[int] | None = None
    """Each sample's place from `offset` on, if some were dropped or moved. It is empty if the places are not known."""
    is_guess: bool = False
    """Whether `samples` is good only as the batch's weight in a mean."""

    @property
    def known_samples(self) -> int | None:
        return None if self.is_guess else self.samples

    @property
    def is_empty(self) -> bool:
        """Whether the collate function dropped every sample. A batch that has such a part has no other."""
        return self.data is None and not self.samples

    def places(self) -> Sequence[int]:
        """Each sample's place in the whole batch, or nothing if that is not known."""
        if self.kept is None:
            return range(self.offset, self.offset + self.samples)
        return [self.offset + place for place in self.kept]


def collated(collate: Callable[[Any], Any], loaded: Any, offset: int, asked: int) -> MicroBatch:
    """Collate what the data set gave for `asked` indices, and count the samples that are left."""
    if type(loaded) is not list:  # `__getitems__` has batched them already
        return MicroBatch(collate(loaded), offset, asked)
    if collate is default_collate and loaded:
        data, kept = collate(loaded), list(range(len(loaded)))
    else:
        data, kept = collate_and_trace(collate, loaded)
    if len(loaded) == asked or data is None:
        return MicroBatch(data, offset, len(kept), None if kept == list(range(asked)) else kept)
    if collate is not default_collate and _nest.has_rows(loaded, asked):  # a list of batched fields
        return MicroBatch(data, offset, asked)
    return MicroBatch(data, offset, min(len(kept), asked), ())  # `__getitems__` dropped some, and does not say which


def has_no_samples(data: Any, loader: Any) -> bool:
    """Whether to pass over this item of a stream. None is a batch like any other, unless a collate function gave it."""
    return hasattr(loader, "collate_fn") if data is None else _nest.is_empty(data)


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
class BatchSharding:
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

    def loaded(self, samples: int, load: Callable[[slice], MicroBatch]) -> list[MicroBatch]:
        """This process's share of a batch whose rows `load` collates, which may drop some or all of them."""
        parts = []
        for rows, count in self.cuts(samples):
            part = load(rows)
            parts.append(part if count else part._replace(samples=0, kept=None))
        if not any(part.is_empty for part in parts):
            return parts
        if self.size == 1:
            return [part for part in parts if not part.is_empty] or parts[:1]
        stand_in = self._stand_in(samples, load)
        return [stand_in] if stand_in.is_empty else [stand_in if part.is_empty else part for part in parts]

    def _stand_in(self, samples: int, load: Callable[[slice], MicroBatch]) -> MicroBatch:
        """Any process's micro-batch that is not empty. If there is none, then every process finds that."""
        shares = (BatchSharding(rank, self.size, self.micro_batch).cuts(samples) for rank in range(self.size))
        found = MicroBatch(None, 0, 0)
        for part in (load(rows) for share in shares for rows, count in share if count):
            found = max(found, part, key=lambda candidate: candidate.samples)
            if found.samples > 1:  # BatchNorm refuses a single sample
                break
        return found._replace(samples=0, kept=None)

    def sliced(self, data: Any, collated: int | None = None) -> list[MicroBatch]:
        """The share of a batch that came ready-made, from `collated` samples. They have no indices of their own."""
        may_cut = self.size > 1 or self.micro_batch is not None
        known = _nest.size_of(data, None if may_cut and _nest.is_opaque(data) else collated)
        samples = _nest.guessed_size(data) if known is None else known
        if not samples:
            return [MicroBatch(None, 0, 0)]
        kept = None if samples == 1 else ()
        if self.size == 1 and samples <= (self.micro_batch or samples):
            return [MicroBatch(data, 0, samples, kept, is_guess=known is None)]
        samples = known or _nest.num_samples(data)  # which refuses, as a cut must not rest on a guess
        return [
            MicroBatch(_nest.take(data, rows, samples), rows.start, count, kept) for rows, count in self.cuts(samples)
        ]
