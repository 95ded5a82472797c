"""Which samples make up each batch of an epoch."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from treadle import _codec, _seeding
from treadle._data.sampling.samplers import EpochDraw, Stretch, chain_of, declared_length, is_stock, untouched
from treadle._data.sampling.shuffle import LARGEST_LISTED, PlainBatches
from treadle.errors import DataError, SettingError

__all__ = ["Order", "digest_of_indices", "refuse_drop_last", "size_of", "untouched"]

_MOST_SAMPLES_TO_COUNT = 10**8


class Order:
    """A plain shuffle is computed. Any other sampler is drawn once per epoch, with the generators that it uses seeded.

    A sampler of the user's may carry state from epoch to epoch, so to reach a later epoch the earlier ones are drawn
    too. That loads no sample.
    """

    def __init__(self, loader: DataLoader, seed: int, *, training: bool) -> None:
        self.loader = loader
        self.current: Stretch | None = None
        self.next_epoch = 0
        """The first epoch that the sampler has not begun."""
        self._chain = chain_of(loader)
        self._seed = seed
        self._training = training
        self._draw: EpochDraw | None = None
        self._upcoming: dict[int, Stretch] = {}
        self._check()
        has_stock_batches = type(loader.batch_sampler) is BatchSampler
        inner = self._chain[1] if has_stock_batches else self._chain[0]
        self.batch_size = self._chain[0].batch_size if has_stock_batches else None
        self._shuffles = type(inner) is RandomSampler and not inner.replacement and len(inner) == len(inner.data_source)
        self.is_plain = self._shuffles or type(inner) is SequentialSampler
        self.is_stock = is_stock(loader)

    @property
    def size(self) -> int:
        """The samples that a plain order would cover now."""
        return len(self._chain[-1])

    def stretch_at(self, epoch: int, number: int) -> Stretch:
        """Draw as far as a batch, and give the stretch that holds it. A shorter epoch gives its last stretch."""
        if self.current and self.current.holds(epoch, number):
            return self.current
        if self.is_plain:
            self.current = self.upcoming(epoch, self.size)
            self._upcoming = {later: stretch for later, stretch in self._upcoming.items() if later > epoch}
            return self.current
        if self._draw is None or self._draw.epoch != epoch or self._draw.position > number:
            for earlier in () if self.is_stock else range(self.next_epoch, epoch):
                for _ in self.stretches(earlier):
                    pass
            self._draw = EpochDraw(self.loader, epoch, self._key(epoch))
            self.next_epoch = epoch + 1
        stretch = self._draw.next_stretch()
        while stretch.stop <= number and not stretch.ends_epoch:
            stretch = self._draw.next_stretch()
        if stretch.ends_epoch:
            self._draw = None
        self.current = self._not_empty(stretch)
        return stretch

    def stretches(self, epoch: int) -> Iterator[Stretch]:
        stretch = self.stretch_at(epoch, 0)
        yield stretch
        while not stretch.ends_epoch:
            stretch = self.stretch_at(epoch, stretch.stop)
            yield stretch

    def finite_stretches(self, epoch: int) -> Iterator[Stretch]:
        """As `stretches`, for those who need the epoch to end."""
        samples = getattr(self.loader.dataset, "__len__", int)()
        room = min(max(1_000_000, 10 * samples), _MOST_SAMPLES_TO_COUNT)
        for stretch in self.stretches(epoch):
            yield stretch
            if not stretch.ends_epoch and declared_length(self.loader) is None:
                room -= sum(map(len, stretch.batches))
                if room < 0:
                    raise self.endless()

    def endless(self) -> SettingError:
        remedy = "use fit(steps=...) and count the schedule in steps, or " if self._training else ""
        return SettingError(f"The sampler seems endless, so an epoch has no length: {remedy}have it end.")

    def upcoming(self, epoch: int, size: int | None) -> Stretch:
        """An epoch of a plain order, which can be known early since it depends on nothing but the data's length."""
        known = self._upcoming.get(epoch)
        if known is None or size_of(known) != size:
            known = self._upcoming[epoch] = self.plain_epoch(epoch, size or 0)
        return known

    def plain_epoch(self, epoch: int, size: int) -> Stretch:
        key = self._key(epoch) if self._shuffles and self._training else None
        batches = PlainBatches(size, key, self.batch_size or 1, getattr(self._chain[0], "drop_last", False))
        return self._not_empty(Stretch(epoch, 0, batches, True))

    def start_over(self) -> None:
        """For when the sampler has been put back as it was at first."""
        if self.is_plain and self.current:
            self._upcoming = {self.current.epoch: self.current}
        self.current = None
        self._draw = None
        self.next_epoch = 0

    def place_of(self, count: int) -> tuple[int, int]:
        """The epoch and the number of the batch that comes after so many."""
        if self.is_stock:
            return divmod(count, declared_length(self.loader) or 1)
        epoch = 0
        while count >= (stop := self.stretch_at(epoch, count).stop):
            count -= stop
            epoch += 1
        return epoch, count

    def describe(self, *, whole_epoch: bool = False) -> str:
        """Of a very long epoch only the first stretch is drawn, unless the whole is asked for."""
        first = self.stretch_at(0, 0)
        if self.is_plain:
            name = "shuffled" if self._shuffles else "in order"
            if self._shuffles and self.size > LARGEST_LISTED:
                name += " batch by batch"
            if generator := self._generator_seed():
                name += f" by a generator seeded {generator[0]}"
            return name + (", drop_last" if getattr(self._chain[0], "drop_last", False) else "")
        if first.ends_epoch or whole_epoch:
            batches = (batch for stretch in self.finite_stretches(0) for batch in stretch.batches)
            return f"first epoch {digest_of_indices(batches)}"
        length = declared_length(self.loader)
        return f"first batches {digest_of_indices(first.batches)}" + (f" of {length}" if length else "")

    def _key(self, epoch: int) -> _seeding.Key:
        return (self._seed, "order", epoch, *self._generator_seed())

    def _generator_seed(self) -> tuple[int, ...]:
        generators = [getattr(sampler, "generator", None) for sampler in self._chain]
        return tuple(each.initial_seed() for each in generators if isinstance(each, torch.Generator))

    def _not_empty(self, stretch: Stretch) -> Stretch:
        if not stretch.stop:
            hint = " With drop_last=True it needs one whole batch." if self.loader.drop_last else ""
            raise DataError(f"The DataLoader gives no batches.{hint}")
        return stretch

    def _check(self) -> None:
        if any(isinstance(sampler, DistributedSampler) for sampler in self._chain):
            raise SettingError(
                "Treadle deals each batch to the processes itself, so a DistributedSampler would drop samples. Change\n"
                "    DataLoader(data, batch_size_per_process, sampler=DistributedSampler(data))\n"
                "to  DataLoader(data, batch_size_of_the_whole_job, shuffle=True)"
            )
        if self._training:
            return
        refuse_drop_last(getattr(self._chain[0], "drop_last", False))
        if any(getattr(sampler, "replacement", False) is True for sampler in self._chain):
            raise SettingError(
                "A sampler that draws with replacement would count some samples twice in an evaluation or a "
                "prediction, and others never. Use a DataLoader without it."
            )


def size_of(stretch: Stretch) -> int | None:
    """The length that the data had when an epoch of a plain order was made."""
    return stretch.batches.size if isinstance(stretch.batches, PlainBatches) else None


def digest_of_indices(batches: Iterable[Sequence[Any]]) -> str:
    return _codec.digest(repr([[i.tolist() if hasattr(i, "tolist") else i for i in batch] for batch in batches]))


def refuse_drop_last(drops: bool) -> None:
    if drops:
        raise SettingError("drop_last=True would leave samples out of an evaluation or a prediction. Remove it.")
