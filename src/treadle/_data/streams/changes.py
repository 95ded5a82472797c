"""What a run does to a stream from outside, such as a callback that lengthens its sequences, and when it did so.

A resume may have to read batches again. Each is then read with the stream as it was at the time.
"""

import bisect
import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypedDict

from torch.utils.data import DataLoader

from treadle import _codec
from treadle._data import generators
from treadle._data.changes.saved_changes import DataChanges
from treadle._data.changes.slots import SlotPath
from treadle._data.changes.tracker import DataChangeTracker

ReadPoint = tuple[int, int]
"""An epoch, and the number of batches that were read in it."""

_MAX_LOG_ENTRIES = 4096


class SavedStreamChanges(TypedDict):
    """The changes to a stream, as a checkpoint holds them."""

    now: DataChanges
    log: list[tuple[ReadPoint, DataChanges]]


class StreamChanges:
    """A log of the changes to a stream, by the read that first saw each of them.

    Whatever changes between `before_loading` and `after_loading` is the stream's own doing, and is not logged.
    """

    def __init__(self, loader: object) -> None:
        self._tracker = DataChangeTracker(_tracked_roots(loader), has_workers=False)
        self._log: list[tuple[ReadPoint, DataChanges]] = []
        """All the changes so far, as they were at each read that followed a new one."""
        self._logged_revision = self._tracker.revision
        self._is_replaying = False
        self._entries_applied: int | None = None
        self._unsaveable: list[SlotPath] = []
        """The changes that a replay must leave alone, since it could not make them again."""
        self.script_is_behind = False

    @property
    def is_empty(self) -> bool:
        """Whether the run has never changed the stream."""
        return not self._log and not self._tracker.state_dict()

    def before_loading(self, point: ReadPoint) -> None:
        """Log any change that was made since the last read."""
        if point[1] == 0:
            self._tracker.require_restored()
            self._tracker.scan()
        else:
            self._tracker.quick_scan()
        if self._logged_revision == self._tracker.revision:
            return
        changes = copy.deepcopy(self._tracker.known_changes())
        self._logged_revision = self._tracker.revision
        earlier = [entry for entry in self._log if entry[0] < point]
        is_new = _codec.digest(changes) != _codec.digest(earlier[-1][1] if earlier else {})
        self._log = [*earlier[1 - _MAX_LOG_ENTRIES :], (point, changes)] if is_new else earlier

    def backdate_changes(self) -> None:
        """If nothing tells when the changes so far were made, log them as made before the first read."""
        if not self._log:
            self.before_loading((0, 0))

    def after_loading(self, *, thorough: bool) -> None:
        self._tracker.record_loading(thorough=thorough)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Put around reading that is no part of training."""
        with self._tracker.loading():
            yield

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Let `replay_at` have effect in here. On exit the stream is as the run has left it."""
        self._tracker.require_restored()
        now = copy.deepcopy(self._tracker.state_dict())
        self._unsaveable = [path for path, _ in now.get("descriptions", ())]
        self._is_replaying = bool(now or self._log)
        self._entries_applied = None
        try:
            yield
        finally:
            self._tracker.record_loading(thorough=True)
            if self._is_replaying:
                self._is_replaying = False
                self._tracker.load_state_dict(now, self._unsaveable)

    def replay_at(self, point: ReadPoint) -> None:
        """While replaying, make the stream as it was at an earlier read."""
        if not self._is_replaying:
            return
        num_entries = bisect.bisect_right(self._log, point, key=lambda entry: entry[0])
        if num_entries != self._entries_applied:
            self._entries_applied = num_entries
            self._tracker.record_loading(thorough=True)
            self._tracker.load_state_dict(self._log[num_entries - 1][1] if num_entries else {}, self._unsaveable)

    def state_dict(self) -> SavedStreamChanges:
        return {"now": self._tracker.state_dict(), "log": list(self._log)}

    def load_state_dict(self, state: SavedStreamChanges | None) -> None:
        """Restore the changes, if the checkpoint has a record of them.

        The script's since the last `fit` stay, unless the record is from after those.
        """
        script_is_behind = self.script_is_behind
        self.script_is_behind = False
        if state is None:
            return
        changed_by_script = self._tracker.pop_recent_changes()
        self._tracker.load_state_dict(state["now"], [] if script_is_behind else changed_by_script)
        self._log = list(state["log"])
        self._logged_revision = -1

    @contextmanager
    def undoing(self) -> Iterator[None]:
        """Afterwards undo every change from outside, and put back the stream's own generators and counters."""
        slots = self._tracker.loading_slots()
        counters = [(slot, slot.value) for slot in slots if type(slot.value) is int]
        with generators.preserved([slot.value for slot in slots if generators.can_be_seeded(slot.value)]):
            try:
                yield
            finally:
                self._tracker.revert_to_start([])
                for slot, value in counters:
                    if slot.get() != value:
                        slot.put(value)

    def end_fit(self) -> None:
        """Count what changes from now on as the script's doing."""
        self._tracker.pop_recent_changes()


def _tracked_roots(loader: object) -> dict[str, object]:
    if isinstance(loader, DataLoader):
        return {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
    return {} if type(loader) in (list, tuple) or isinstance(loader, Iterator) else {"stream": loader}
