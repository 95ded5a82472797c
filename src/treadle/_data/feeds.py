"""The `Feed` protocol, through which the engine reads data, and the choice of a feed for a loader."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from treadle._data.batch import Batch, BranchStart, MicroBatch, ReplayedBatch, SampleIndex
from treadle._data.map_style import MapStyleFeed
from treadle._data.sampling.samplers import with_copied_samplers
from treadle._data.streams.stream import StreamFeed
from treadle._distributed.world import World
from treadle.errors import SettingError


class Feed(Protocol):
    """Reads one loader, for training or for evaluation. `MapStyleFeed` and `StreamFeed` implement it."""

    loader: Any
    """The loader as the user passed it."""
    micro_batch: int | None
    """The largest number of samples in a training micro-batch, or None to leave each shard whole."""
    is_invariant: bool
    """Whether a training batch is cut into micro-batches first, and the processes take whole ones."""
    max_batches: int | None
    """How many batches an evaluation reads at most."""
    repeated_main_process: bool
    """Whether the last `evaluation_batches` only repeated the main process's, so that its results must not count."""

    @property
    def batches_per_epoch(self) -> int | None:
        """The length of an epoch, if it is known. Epochs may differ: `steps_in` accounts for that."""

    def steps_in(self, epochs: float) -> float | None:
        """Return the number of steps in the first `epochs` epochs, if it is known. Future epochs are forecast."""

    def training_batches(self, epoch: int, batch_number: int) -> Generator[Batch, None, None]:
        """Yield this process's shard of every training batch from a position on, without end.

        If `micro_batch` is changed after a batch was yielded, that batch is yielded again, cut to the new size.
        """

    def evaluation_batches(self, micro_batch_size: int | None) -> Generator[Batch, None, None]:
        """Yield this process's batches of one evaluation or prediction. No two processes use the same batch number."""

    def first_micro_batch(self, micro_batch_size: int | None) -> MicroBatch | None:
        """Return the first micro-batch, if there is one, without using it up. The objective is tried on it."""

    def batch_at(self, step: int, micro_batch_size: int | None = None) -> Batch:
        """Return the batch of a training step, counted from 1."""

    def rewinding(self) -> AbstractContextManager[None]:
        """Return a context for trial reading: on exit, the data is put back as far as that is possible."""

    def name_sample(self, index: SampleIndex) -> str:
        """Return a sample's name for a message. A stream's samples have none."""

    def name_samples(self, indices: Sequence[SampleIndex]) -> str:
        """Return the names of several samples as one text."""

    def describe(self) -> dict[str, Any]:
        """Return the properties of the data that must be the same at a resume, by name."""

    def describe_content(self) -> str | None:
        """Return a short text that changes with the data's content, if there is a cheap one."""

    def state_dict(self) -> list[Any]:
        """Return what a checkpoint must hold of the data, by rank. Every rank must call this."""

    def load_state_dict(self, states: list[Any]) -> None:
        """Restore a `state_dict`. Changes that the script has made to the data since the last `fit` are kept."""

    def note_script_is_behind(self) -> None:
        """Have the next `load_state_dict` overwrite the script's changes too.

        The run is past this `fit`, so its checkpoint already holds what the script does before the next one.
        """

    def leaving_no_trace(self) -> AbstractContextManager[None]:
        """Return a context as `rewinding` does, which also undoes what callbacks and a stream's own draws change."""

    def begins_as_saved(self, states: list[Any]) -> bool:
        """Return False if the first batch is known not to be that of a `state_dict`. Every rank must call this."""

    def start_on_other_data(self, epoch: int) -> BranchStart:
        """Return where a branch begins, whose parent was in `epoch` of other data."""

    def start_with_other_batch_size(self, states: list[Any], epoch: int, batch_number: int) -> BranchStart:
        """Return where a branch begins, whose parent has read the same data up to this feed's batch `batch_number`."""

    def close(self) -> None:
        """Stop the worker processes. The feed can be read again afterwards."""


def feed_for(
    loader: Any, seed: int, world: World, device: torch.device, *, training: bool, previous: Feed | None = None
) -> Feed:
    """Return a `MapStyleFeed` for an ordinary `DataLoader`, and a `StreamFeed` for any other iterable of batches.

    `previous` is the feed that had the same role in the Trainer's last `fit`.
    """
    if previous is not None and previous.loader is loader:
        return previous  # it knows how far its sampler has come
    if isinstance(loader, DataLoader):
        if not loader.in_order:
            raise SettingError("in_order=False would make the batches depend on the workers' timing. Remove it.")
        # A subclass with an `__iter__` of its own does more than its arguments describe.
        if not isinstance(loader.dataset, IterableDataset) and type(loader).__iter__ is DataLoader.__iter__:
            previous = previous if isinstance(previous, MapStyleFeed) else None
            return MapStyleFeed(loader, seed, world, device, training=training, previous=previous)
    elif not isinstance(loader, Iterable) or isinstance(loader, (torch.Tensor, np.ndarray, Mapping, str)):
        raise SettingError(f"Expected a DataLoader, or an iterable of batches, not a {type(loader).__name__}.")
    return StreamFeed(loader, seed, world, training=training)


def replay_batch(loader: Any, seed: int, step: int, feed: Feed | None = None) -> ReplayedBatch:
    """Load the batch of a training step again, for `Trainer.replay`.

    `feed` is that of the last `fit`, which knows the sampler as it was before training.
    """
    if isinstance(feed, MapStyleFeed) and feed.loader is loader:
        batch = feed.batch_at(step)
    else:
        feed = feed_for(with_copied_samplers(loader), seed, World(), torch.device("cpu"), training=True)
        with feed.rewinding() if isinstance(feed, MapStyleFeed) else nullcontext():  # a stream's `batch_at` rewinds
            batch = feed.batch_at(step)
    names = [feed.name_sample(index) for index in batch.indices]
    return ReplayedBatch(batch.micro_batches[0].data, list(batch.indices), names)
