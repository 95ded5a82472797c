"""Calling a data set's `set_epoch` once for each epoch, as a plain loop would.

Each call may build on the last, as a shuffle in place does, so a resume makes them all again. What they change
therefore needs no saving, until the run changes the data in some other way on which they might depend.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from treadle import _seeding
from treadle._data.changes.reach import Path
from treadle._data.changes.tracker import DataChangeTracker
from treadle._data.fetch import Fetcher, epoch_takers


class DatasetEpochs:
    """The calls go through a `Fetcher`, which seeds them as it does in a worker."""

    def __init__(self, changes: DataChangeTracker) -> None:
        self.epoch = 0
        """The one that the data set is at."""
        self._changes = changes
        self._told: dict[int, tuple[Any, int]] = {}
        """By its id, each data set and the last epoch that it was given."""
        self._repeatable = 0
        """How many epochs began before the run had changed anything."""

    @property
    def are_taken(self) -> bool:
        return bool(self._told)

    def start(self, fetcher: Fetcher) -> None:
        """For each new DataLoader. A data set that is new too goes through the epochs so far, as at a resume."""
        self._go_through(range(self.epoch + 1), fetcher)

    def advance(self, epoch: int, fetcher: Fetcher) -> None:
        """With the present epoch, this tells only a data set that was put in since."""
        self._go_through(range(min(self.epoch + 1, epoch), epoch + 1), fetcher)

    def undo(self, keep: list[Path]) -> None:
        if self._told:
            self._changes.go_back_to_start(keep)
        self.epoch = self._repeatable = 0
        self._told = {}

    def state_dict(self) -> dict[str, int]:
        is_as_at_start = (self.epoch, self._repeatable) == (0, 1)
        return {"epoch": self.epoch, "repeatable": self._repeatable} if self._told and not is_as_at_start else {}

    def load_state_dict(
        self, state: Mapping[str, int], changes: Mapping[str, Any], keep: list[Path], fetcher: Fetcher
    ) -> None:
        """`changes` are those of the checkpoint, which the caller must restore afterwards."""
        last = state.get("epoch", 0)
        if last < self.epoch:  # an earlier `fit` went past the checkpoint
            self.undo(keep)
            self.advance(0, fetcher)
        self._repeatable = state.get("repeatable", self._repeatable)
        for epoch in range(self.epoch + 1, last + 1):
            if epoch < self._repeatable:
                self._call(epoch, fetcher, is_repeatable=True)
                continue
            if epoch == last:  # what it makes of them may be such that a checkpoint cannot hold it
                self._changes.put_values(changes, keep)
            with suppress(Exception):  # it may need what training had told it, and its result is restored anyway
                self._call(epoch, fetcher, is_repeatable=False)
        self.epoch = last

    def _go_through(self, epochs: range, fetcher: Fetcher) -> None:
        """The tracker must have looked since the last change from outside."""
        for epoch in epochs if self._waiting_for(epochs[-1]) else ():
            if epoch == self._repeatable and not self._changes.loading_is_affected():
                self._repeatable += 1
            self._call(epoch, fetcher, is_repeatable=epoch < self._repeatable)
        self.epoch = epochs[-1]

    def _call(self, epoch: int, fetcher: Fetcher, *, is_repeatable: bool) -> None:
        if datasets := self._waiting_for(epoch):
            self._told |= {id(dataset): (dataset, epoch) for dataset in datasets}
            with self._changes.setting_epoch(is_repeatable=is_repeatable), _seeding.preserved():
                fetcher.set_epoch(datasets, epoch)

    def _waiting_for(self, epoch: int) -> list[Any]:
        takers = epoch_takers(self._changes.loading_slots())
        return [dataset for dataset in takers if id(dataset) not in self._told or self._told[id(dataset)][1] < epoch]
