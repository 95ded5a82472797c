"""The training order as a run goes through it, and what a checkpoint must hold to resume in the middle of an epoch.

An epoch of stock samplers that the run has not changed follows from the seed, so nothing is saved. Any other may depend
on what training had come to when it was drawn, so the rest of it is saved. An epoch that is too long for that is drawn
again, with the sampler as it was at the time, and checked against a digest.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypedDict

import numpy as np
import torch
from torch.utils.data import DataLoader

from treadle._data.batch import SampleIndex
from treadle._data.changes.saved_changes import DataChanges
from treadle._data.changes.slots import SlotPath
from treadle._data.changes.tracker import DataChangeTracker
from treadle._data.sampling.epoch_lengths import EpochLengths, lengths_by_trial
from treadle._data.sampling.order import SampleOrder, dataset_size_of, digest_of_indices
from treadle._data.sampling.samplers import IndexChunk, declared_length, with_copied_samplers
from treadle.errors import SettingError

_INDEX_TYPES = {"int": int, "int64": np.int64, "tensor": torch.Tensor}


class _PackedIndices(TypedDict):
    """Batches of integer indices, as a checkpoint holds them."""

    type: str
    """A key of `_INDEX_TYPES`."""
    indices: np.ndarray
    sizes: np.ndarray


OrderState = TypedDict(
    "OrderState",
    {
        "position": tuple[int, int],  # the epoch and the number of the next batch
        "lengths": dict[int, int],  # of the epochs, by the first that had each
        "size": int,  # of the dataset, when a computed epoch began
        "rest of epoch": _PackedIndices,
        "changes at draws": list[tuple[int, DataChanges]],  # to draw an epoch again that is too long to save
        "digest": str,  # of the chunk that must then come out
        "has hidden state": bool,  # only drawing all the earlier epochs brings the sampler back
    },
    total=False,
)
"""What a checkpoint holds of the order: only what does not follow from the seed."""


class TrainingOrder:
    """A `SampleOrder` with a position that can be saved and restored, and with the lengths of its epochs."""

    def __init__(self, loader: DataLoader, seed: int, tracker: DataChangeTracker) -> None:
        self.position = (0, 0)
        """The epoch and the number of the next batch."""
        self._seed = seed
        self._tracker = tracker
        self._initial_loader = with_copied_samplers(loader)
        """The loader with its samplers as they were before training."""
        self._order = order = SampleOrder(loader, seed, training=True)
        self.batch_size = order.batch_size
        self.is_computed = order.is_computed
        self._changes_at_draws: list[tuple[int, DataChanges]] = []
        """For this epoch's first chunk and its last two: the first batch number, and the run's changes at the draw."""
        self._was_restored = False
        """Whether the rest of this epoch came from a checkpoint."""
        self._resume_error: SettingError | None = None

        # An iterator cannot be put back, so its first draw stands. Any other is drawn again after `on_start`.
        self._can_rewind = order.has_stock_samplers or not tracker.sampler_holds_iterator()
        with tracker.reverting_changes(enabled=self._can_rewind and not order.has_stock_samplers):
            self.description = order.describe()
            self.first_chunk = order.chunk_at(0, 0)
            self.batches_per_epoch = self._epoch_length(self.first_chunk)
        if self._can_rewind:
            order.start_over()
        forecast = None if order.has_stock_samplers else self._forecast_lengths
        self._lengths = EpochLengths(self.batches_per_epoch, forecast)

    def steps_in(self, epochs: float) -> float:
        """Return the number of steps in the first `epochs` epochs. Raise if the sampler is endless."""
        future_length = declared_length(self._order.loader) if self._order.has_stock_samplers else None
        steps = self._lengths.steps_in(epochs, future_length)
        if epochs and not steps:
            raise self._order.endless_error()
        return steps

    def describe_whole_epoch(self) -> str:
        """Return `description` as if the first epoch were short enough to be drawn at once."""
        with self._tracker.reverting_changes():
            return self._trial_order().describe(whole_epoch=True)

    def chunk_at(self, epoch: int, batch_number: int) -> IndexChunk:
        """Return the chunk that holds the run's next batch. It is drawn now, unless it has been."""
        if self._resume_error:
            raise self._resume_error
        current = self._order.current_chunk
        if not self.is_computed and not (current and current.holds(epoch, batch_number)):
            self._was_restored = False
            earlier_draws = self._changes_at_draws if batch_number else []
            this_draw = (batch_number, copy.deepcopy(self._tracker.state_dict()))
            self._changes_at_draws = [*earlier_draws[:1], *earlier_draws[1:][-1:], this_draw]
        chunk = self._order.chunk_at(epoch, batch_number)
        if not chunk.holds(epoch, batch_number):
            raise SettingError(
                f"The run is at batch {batch_number + 1} of epoch {epoch + 1}, but the sampler now ends that epoch "
                f"after {chunk.stop}. Set it back, or name another folder for a new run."
            )
        if length := self._epoch_length(chunk):
            self._lengths.record(epoch, length)
        return chunk

    def future_epoch(self, epoch: int, dataset_size: int | None) -> IndexChunk:
        """Return a later epoch of a computed order, for workers to prefetch."""
        return self._order.future_epoch(epoch, dataset_size)

    def locate_step(self, step: int) -> tuple[IndexChunk, int]:
        """Return the chunk that holds the batch of any step, counted from 1, and that batch's number."""
        current = self._order.current_chunk
        if current and (self._lengths.by_first_epoch or not current.epoch):
            batch_number = step - 1 - int(self._lengths.steps_in(current.epoch, None))
            if current.holds(current.epoch, batch_number):
                return current, batch_number
        with self._tracker.reverting_changes():
            order = self._trial_order()
            epoch, batch_number = order.position_after(step - 1)
            return order.chunk_at(epoch, batch_number), batch_number

    def state_dict(self, changes: DataChanges) -> OrderState:
        """Return what does not follow from the seed. `changes` are those that the run has made by now."""
        batch_number = self.position[1]
        chunk = self._order.current_chunk
        state: OrderState = {}
        if self._lengths.by_first_epoch not in ({}, {0: self.batches_per_epoch}):
            state["lengths"] = self._lengths.by_first_epoch
        if batch_number and chunk and self.is_computed:
            dataset_size = dataset_size_of(chunk)
            if dataset_size is not None and (dataset_size != self._order.dataset_size or state):
                state["size"] = dataset_size
        elif batch_number and chunk and (changes or self._may_differ_from_seeded()):
            rest_of_epoch = _pack_indices(chunk.batches[batch_number - chunk.start :]) if chunk.ends_epoch else None
            if rest_of_epoch:
                state["rest of epoch"] = rest_of_epoch
            else:
                state["changes at draws"] = self._changes_at_draws
                state["digest"] = digest_of_indices(chunk.batches)
        if not self._order.has_stock_samplers and self.position != (0, 0):
            state["has hidden state"] = "descriptions" in changes or self._tracker.sampler_holds_hidden_state()
        if state:
            state["position"] = self.position
        return state

    def load_state_dict(self, state: OrderState, keep: list[SlotPath]) -> None:
        """Bring the sampler to the saved position. The run's changes as of then are for the caller to restore."""
        self._resume_error = None
        order = self._order
        chunk = order.current_chunk
        has_drawn_further = chunk is not None and (chunk.epoch, chunk.start) == self.position and not self._was_restored
        if state.get("position") == self.position and not has_drawn_further:
            return  # an earlier `fit` ended there

        self.position = state.get("position", (0, 0))
        epoch, batch_number = self.position
        self._changes_at_draws = []
        self._was_restored = False
        default_lengths = {} if self.batches_per_epoch is None else {0: self.batches_per_epoch}
        epochs_begun = epoch + 1 if batch_number else epoch
        self._lengths.restore(dict(state.get("lengths", default_lengths)), max(1, epochs_begun))
        if self._can_rewind:
            order.start_over()
        if not state:
            return

        if "size" in state:
            order.current_chunk = order.compute_epoch(epoch, state["size"])
        next_epoch = epoch + 1 if "rest of epoch" in state else epoch
        if state.get("has hidden state"):  # only drawing the epochs again brings that back
            self._tracker.load_state_dict({}, keep)
            for earlier_epoch in range(order.next_epoch, next_epoch):
                with suppress(Exception):  # it may need what training had told it, and that is restored afterwards
                    order.skip_epoch(earlier_epoch)
        order.next_epoch = max(order.next_epoch, next_epoch)
        if "rest of epoch" in state:
            batches = _unpack_indices(state["rest of epoch"])
            order.current_chunk = IndexChunk(epoch, batch_number, batches, ends_epoch=True)
            self._was_restored = True
        elif "digest" in state:
            self._draw_again(state, keep)

    def _draw_again(self, state: OrderState, keep: list[SlotPath]) -> None:
        """Draw a long epoch up to the position, with the saved changes. If it differs, the next `chunk_at` raises."""
        epoch, batch_number = self.position
        self._changes_at_draws = list(state["changes at draws"])
        for start, changes in self._changes_at_draws:
            if start:
                self._order.chunk_at(epoch, start - 1)
            self._tracker.load_state_dict(changes, keep)
            self._order.chunk_at(epoch, start)
        if digest_of_indices(self._order.chunk_at(epoch, batch_number - 1).batches) != state["digest"]:
            self._resume_error = SettingError(
                f"The sampler does not give the batches of epoch {epoch + 1} that it gave before, so it depends on "
                "something that is not saved. Treadle saves the rest of an epoch of up to 32,768 integer indices, or "
                "500,000 if the sampler has a __len__: keep its epochs within that, in a new run."
            )

    def _epoch_length(self, chunk: IndexChunk) -> int | None:
        return chunk.stop if chunk.ends_epoch else declared_length(self._order.loader)

    def _may_differ_from_seeded(self) -> bool:
        """Return whether this epoch may be another than the seed alone would give."""
        was_changed = any(changes for _, changes in self._changes_at_draws)
        return not self._order.has_stock_samplers or self._was_restored or was_changed

    def _trial_order(self) -> SampleOrder:
        """Return the order from its start, on copies of the samplers."""
        return SampleOrder(with_copied_samplers(self._initial_loader), self._seed, training=True)

    def _forecast_lengths(self, num_epochs: int) -> list[int]:
        if not self._can_rewind and self._initial_loader is self._order.loader:  # the sampler could not even be copied
            return []
        may_draw = self._can_rewind and not self._tracker.sampler_holds_model()
        with self._tracker.reverting_changes():
            return lengths_by_trial(self._trial_order(), num_epochs, may_draw=may_draw)


def _pack_indices(batches: Sequence[Sequence[SampleIndex]]) -> _PackedIndices | None:
    """Return the batches as two arrays, or None unless all their indices are integers of one type."""
    indices = list(itertools.chain.from_iterable(batches))
    index_types = set(map(type, indices))
    type_name = next((name for name, cls in _INDEX_TYPES.items() if index_types == {cls}), None)
    if type_name is None:
        return None
    if type_name == "tensor" and any(index.ndim or index.dtype != torch.int64 for index in indices):
        return None
    return {
        "type": type_name,
        "indices": np.fromiter(indices, np.int64, len(indices)),
        "sizes": np.array([len(batch) for batch in batches]),
    }


def _unpack_indices(packed: _PackedIndices) -> list[list[SampleIndex]]:
    converters: dict[str, Callable[[np.ndarray], Iterable[SampleIndex]]] = {
        "int": np.ndarray.tolist,
        "int64": np.asarray,
        "tensor": torch.tensor,
    }
    indices = iter(converters[packed["type"]](packed["indices"]))
    return [list(itertools.islice(indices, size)) for size in packed["sizes"].tolist()]
