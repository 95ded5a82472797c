"""Calling a dataset's `set_epoch` once for each epoch, as a plain loop would.

Each call may build on the last, as a shuffle in place does, so a resume makes them all again. What they change
therefore needs no saving, until the run changes the data in some other way on which they might depend.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from treadle import _seeding
from treadle._data.changes.saved_changes import DataChanges
from treadle._data.changes.slots import SlotPath
from treadle._data.changes.tracker import DataChangeTracker
from treadle._data.fetch import BatchFetcher, datasets_with_set_epoch


class DatasetEpochs:
    """Knows which epoch each dataset was given. The calls go through a `BatchFetcher`, to be seeded as in a worker."""

    def __init__(self, tracker: DataChangeTracker) -> None:
        self.epoch = 0
        """The epoch that the dataset is at."""
        self._tracker = tracker
        self._last_calls: dict[int, tuple[Any, int]] = {}
        """By its id, each dataset and the last epoch that it was given."""
        self._repeatable_epochs = 0
        """How many epochs began before the run had changed anything."""

    @property
    def uses_set_epoch(self) -> bool:
        """Whether any dataset has been given an epoch."""
        return bool(self._last_calls)

    def start(self, fetcher: BatchFetcher) -> None:
        """Begin with a new loader. A dataset that is new too goes through the epochs so far, as at a resume."""
        self._go_through(range(self.epoch + 1), fetcher)

    def advance(self, epoch: int, fetcher: BatchFetcher) -> None:
        """Go on to `epoch`. If that is the present one, only a dataset that was put in since gets a call."""
        self._go_through(range(min(self.epoch + 1, epoch), epoch + 1), fetcher)

    def undo(self, keep: list[SlotPath]) -> None:
        """Put the data back as it was before the first call, except for the paths in `keep`."""
        if self._last_calls:
            self._tracker.revert_to_start(keep)
        self.epoch = 0
        self._repeatable_epochs = 0
        self._last_calls = {}

    def state_dict(self) -> dict[str, int]:
        is_at_start = self.epoch == 0 and self._repeatable_epochs == 1
        if is_at_start or not self._last_calls:
            return {}
        return {"epoch": self.epoch, "repeatable": self._repeatable_epochs}

    def load_state_dict(
        self, state: Mapping[str, int], changes: DataChanges, keep: list[SlotPath], fetcher: BatchFetcher
    ) -> None:
        """Repeat the calls up to the saved epoch. The caller must restore the checkpoint's `changes` afterwards."""
        saved_epoch = state.get("epoch", 0)
        if saved_epoch < self.epoch:  # an earlier `fit` went past the checkpoint
            self.undo(keep)
            self.advance(0, fetcher)
        self._repeatable_epochs = state.get("repeatable", self._repeatable_epochs)
        for epoch in range(self.epoch + 1, saved_epoch + 1):
            if epoch < self._repeatable_epochs:
                self._set_epoch(epoch, fetcher, is_repeatable=True)
                continue
            if epoch == saved_epoch:  # what the call makes of these values may be such that a checkpoint cannot hold it
                self._tracker.restore_values(changes, keep)
            with suppress(Exception):  # it may need what training had told it, and its result is restored anyway
                self._set_epoch(epoch, fetcher, is_repeatable=False)
        self.epoch = saved_epoch

    def _go_through(self, epochs: range, fetcher: BatchFetcher) -> None:
        """Set each of the epochs in turn. The tracker must have scanned since the last change from outside."""
        if self._datasets_behind(epochs[-1]):
            for epoch in epochs:
                if epoch == self._repeatable_epochs and not self._tracker.loading_is_affected():
                    self._repeatable_epochs += 1
                self._set_epoch(epoch, fetcher, is_repeatable=epoch < self._repeatable_epochs)
        self.epoch = epochs[-1]

    def _set_epoch(self, epoch: int, fetcher: BatchFetcher, *, is_repeatable: bool) -> None:
        if datasets := self._datasets_behind(epoch):
            self._last_calls |= {id(dataset): (dataset, epoch) for dataset in datasets}
            with self._tracker.setting_epoch(is_repeatable=is_repeatable), _seeding.preserving_rng():
                fetcher.set_epoch(datasets, epoch)

    def _datasets_behind(self, epoch: int) -> list[Any]:
        """Return the datasets that have a `set_epoch`, and have not reached `epoch`."""
        return [
            dataset
            for dataset in datasets_with_set_epoch(self._tracker.loading_slots())
            if id(dataset) not in self._last_calls or self._last_calls[id(dataset)][1] < epoch
        ]
