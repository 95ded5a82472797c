"""Which samples make up each batch of an epoch."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from treadle import _codec, _seeding
from treadle._data.batch import SampleIndex
from treadle._data.sampling.samplers import (
    EpochDraw,
    IndexChunk,
    declared_length,
    has_stock_samplers,
    sampler_chain,
)
from treadle._data.sampling.shuffle import MAX_SHUFFLE_IN_MEMORY, ComputedBatches
from treadle.errors import DataError, SettingError

_MAX_SAMPLES_TO_COUNT = 10**8


class SampleOrder:
    """The indices of any batch of any epoch of a loader.

    The order of `shuffle=True` or `shuffle=False` is *computed* from the seed. Any other is *drawn* from the sampler,
    once per epoch, with the generators that it uses seeded. A sampler of the user's may carry state from epoch to
    epoch, so to reach a later epoch the earlier ones are drawn too. That loads no sample.
    """

    def __init__(self, loader: DataLoader, seed: int, *, training: bool) -> None:
        self.loader = loader
        self.current_chunk: IndexChunk | None = None
        self.next_epoch = 0
        """The first epoch that the sampler has not begun."""
        self._samplers = sampler_chain(loader)
        self._seed = seed
        self._training = training
        self._draw: EpochDraw | None = None
        self._future_epochs: dict[int, IndexChunk] = {}
        self._validate()
        if type(loader.batch_sampler) is BatchSampler:
            self.batch_size: int | None = self._samplers[0].batch_size
            sampler = self._samplers[1]
        else:
            self.batch_size = None
            sampler = self._samplers[0]
        self._is_shuffle = (
            type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source)
        )
        self.is_computed = self._is_shuffle or type(sampler) is SequentialSampler
        self.has_stock_samplers = has_stock_samplers(loader)

    @property
    def dataset_size(self) -> int:
        """The number of samples that a computed order would cover now."""
        return len(self._samplers[-1])

    def chunk_at(self, epoch: int, batch_number: int) -> IndexChunk:
        """Draw as far as a batch, and return the chunk that holds it. If the epoch is shorter, return its last."""
        if self.current_chunk and self.current_chunk.holds(epoch, batch_number):
            return self.current_chunk
        if self.is_computed:
            self.current_chunk = self.future_epoch(epoch, self.dataset_size)
            self._future_epochs = {later: chunk for later, chunk in self._future_epochs.items() if later > epoch}
            return self.current_chunk
        if self._draw is None or self._draw.epoch != epoch or self._draw.next_batch_number > batch_number:
            if not self.has_stock_samplers:
                for earlier_epoch in range(self.next_epoch, epoch):
                    self.skip_epoch(earlier_epoch)
            self._draw = EpochDraw(self.loader, epoch, self._seed_key(epoch))
            self.next_epoch = epoch + 1
        chunk = self._draw.next_chunk()
        while chunk.stop <= batch_number and not chunk.ends_epoch:
            chunk = self._draw.next_chunk()
        if chunk.ends_epoch:
            self._draw = None
        self._refuse_empty(chunk)
        self.current_chunk = chunk
        return chunk

    def chunks(self, epoch: int) -> Iterator[IndexChunk]:
        """Yield the chunks of an epoch, which may be endless."""
        chunk = self.chunk_at(epoch, 0)
        yield chunk
        while not chunk.ends_epoch:
            chunk = self.chunk_at(epoch, chunk.stop)
            yield chunk

    def finite_chunks(self, epoch: int) -> Iterator[IndexChunk]:
        """Yield the chunks of an epoch, and raise if it seems endless."""
        num_samples = getattr(self.loader.dataset, "__len__", int)()
        sample_budget = min(max(1_000_000, 10 * num_samples), _MAX_SAMPLES_TO_COUNT)
        for chunk in self.chunks(epoch):
            yield chunk
            if not chunk.ends_epoch and declared_length(self.loader) is None:
                sample_budget -= sum(map(len, chunk.batches))
                if sample_budget < 0:
                    raise self.endless_error()

    def skip_epoch(self, epoch: int) -> None:
        """Draw a whole epoch only for its effect on the sampler's state."""
        for _ in self.chunks(epoch):
            pass

    def endless_error(self) -> SettingError:
        remedy = "use fit(steps=...) and count the schedule in steps, or " if self._training else ""
        return SettingError(f"The sampler seems endless, so an epoch has no length: {remedy}have it end.")

    def future_epoch(self, epoch: int, dataset_size: int | None) -> IndexChunk:
        """Return `compute_epoch`, cached. It can be known early, since it depends only on the dataset's size."""
        chunk = self._future_epochs.get(epoch)
        if chunk is None or dataset_size_of(chunk) != dataset_size:
            chunk = self._future_epochs[epoch] = self.compute_epoch(epoch, dataset_size or 0)
        return chunk

    def compute_epoch(self, epoch: int, dataset_size: int) -> IndexChunk:
        """Return a whole epoch of a computed order. An evaluation is never shuffled."""
        key = self._seed_key(epoch) if self._is_shuffle and self._training else None
        batches = ComputedBatches(dataset_size, key, self.batch_size or 1, self._drops_last)
        chunk = IndexChunk(epoch, 0, batches, ends_epoch=True)
        self._refuse_empty(chunk)
        return chunk

    def start_over(self) -> None:
        """Forget what was drawn. Call this when the sampler has been put back as it was at first."""
        if self.is_computed and self.current_chunk:
            self._future_epochs = {self.current_chunk.epoch: self.current_chunk}
        self.current_chunk = None
        self._draw = None
        self.next_epoch = 0

    def position_after(self, num_batches: int) -> tuple[int, int]:
        """Return the epoch and the number of the batch that comes after so many."""
        if self.has_stock_samplers:
            return divmod(num_batches, declared_length(self.loader) or 1)
        epoch = 0
        while num_batches >= (stop := self.chunk_at(epoch, num_batches).stop):
            num_batches -= stop
            epoch += 1
        return epoch, num_batches

    def describe(self, *, whole_epoch: bool = False) -> str:
        """Return the text by which a resume recognises this order. It is stored in checkpoints.

        Of a very long epoch only the first chunk is drawn, unless `whole_epoch` is set.
        """
        first_chunk = self.chunk_at(0, 0)
        if self.is_computed:
            description = "shuffled" if self._is_shuffle else "in order"
            if self._is_shuffle and self.dataset_size > MAX_SHUFFLE_IN_MEMORY:
                description += " batch by batch"
            if seeds := self._generator_seeds():
                description += f" by a generator seeded {seeds[0]}"
            if self._drops_last:
                description += ", drop_last"
            return description
        if first_chunk.ends_epoch or whole_epoch:
            batches = (batch for chunk in self.finite_chunks(0) for batch in chunk.batches)
            return f"first epoch {digest_of_indices(batches)}"
        length = declared_length(self.loader)
        description = f"first batches {digest_of_indices(first_chunk.batches)}"
        return f"{description} of {length}" if length else description

    @property
    def _drops_last(self) -> bool:
        return getattr(self._samplers[0], "drop_last", False)

    def _seed_key(self, epoch: int) -> _seeding.Key:
        return (self._seed, "order", epoch, *self._generator_seeds())

    def _generator_seeds(self) -> tuple[int, ...]:
        """Return the seeds of the samplers' `generator` arguments."""
        generators = [getattr(sampler, "generator", None) for sampler in self._samplers]
        return tuple(generator.initial_seed() for generator in generators if isinstance(generator, torch.Generator))

    def _refuse_empty(self, chunk: IndexChunk) -> None:
        if not chunk.stop:
            hint = " With drop_last=True it needs one whole batch." if self.loader.drop_last else ""
            raise DataError(f"The DataLoader gives no batches.{hint}")

    def _validate(self) -> None:
        """Raise for a sampler that would lose samples, or count some twice in an evaluation."""
        if any(isinstance(sampler, DistributedSampler) for sampler in self._samplers):
            raise SettingError(
                "Treadle shards each batch over the processes itself, so a DistributedSampler would drop samples. "
                "Change\n"
                "    DataLoader(data, batch_size_per_process, sampler=DistributedSampler(data))\n"
                "to  DataLoader(data, batch_size_of_the_whole_job, shuffle=True)"
            )
        if self._training:
            return
        refuse_drop_last(self._drops_last)
        if any(getattr(sampler, "replacement", False) is True for sampler in self._samplers):
            raise SettingError(
                "A sampler that draws with replacement would count some samples twice in an evaluation or a "
                "prediction, and others never. Use a DataLoader without it."
            )


def dataset_size_of(chunk: IndexChunk) -> int | None:
    """Return the size that the dataset had when a chunk was computed, or None for a chunk that was drawn."""
    return chunk.batches.dataset_size if isinstance(chunk.batches, ComputedBatches) else None


def digest_of_indices(batches: Iterable[Sequence[SampleIndex]]) -> str:
    """Return a digest that is the same whether the indices are Python's, NumPy's or torch's numbers."""
    plain_batches = [[index.tolist() if hasattr(index, "tolist") else index for index in batch] for batch in batches]
    return _codec.digest(repr(plain_batches))


def refuse_drop_last(drop_last: bool) -> None:
    """Raise if the loader of an evaluation or a prediction has `drop_last`."""
    if drop_last:
        raise SettingError("drop_last=True would leave samples out of an evaluation or a prediction. Remove it.")
