"""What a run does to a stream from outside, such as a callback that lengthens its sequences, and when it did so.

A resume may have to read batches again. Each is then read with the stream as it was at the time.
"""

import bisect
import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader

from treadle import _codec
from treadle._data.changes.reach import Path
from treadle._data.changes.tracker import DataChangeTracker

Place = tuple[int, int]
"""An epoch, and the number of batches that were read in it."""

_MOST_LOGGED = 4096


class StreamChanges:
    """Whatever changes between `before_loading` and `after_loading` is the stream's own doing, and is not state."""

    def __init__(self, loader: Any) -> None:
        self._tracker = DataChangeTracker(_roots_of(loader), has_workers=False)
        self._log: list[tuple[Place, dict[str, Any]]] = []
        """All the changes so far, as they were at each read that followed a new one."""
        self._logged_revision = self._tracker.revision
        self._is_replaying = False
        self._applied: int | None = None
        self._unsaveable: list[Path] = []
        self.script_is_behind = False

    @property
    def are_none(self) -> bool:
        return not self._log and not self._tracker.state_dict()

    def before_loading(self, place: Place) -> None:
        if place[1] == 0:
            self._tracker.require_restored()
            self._tracker.look()
        else:
            self._tracker.glance()
        if self._logged_revision == self._tracker.revision:
            return
        changes = copy.deepcopy(self._tracker.noticed_changes())
        self._logged_revision = self._tracker.revision
        earlier = [entry for entry in self._log if entry[0] < place]
        is_new = _codec.digest(changes) != _codec.digest(earlier[-1][1] if earlier else {})
        self._log = [*earlier[1 - _MOST_LOGGED :], (place, changes)] if is_new else earlier

    def after_loading(self, *, thorough: bool) -> None:
        self._tracker.note_loading(thorough=thorough)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around reading that is no part of training."""
        with self._tracker.loading():
            yield

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """In here `go_back_to` has effect. Afterwards the stream is as the run has left it."""
        self._tracker.require_restored()
        now = copy.deepcopy(self._tracker.state_dict())
        self._unsaveable = [path for path, _ in now.get("descriptions", ())]
        self._is_replaying = bool(now or self._log)
        self._applied = None
        try:
            yield
        finally:
            self._tracker.note_loading(thorough=True)
            if self._is_replaying:
                self._is_replaying = False
                self._tracker.load_state_dict(now, self._unsaveable)

    def go_back_to(self, place: Place) -> None:
        if not self._is_replaying:
            return
        count = bisect.bisect_right(self._log, place, key=lambda entry: entry[0])
        if count != self._applied:
            self._applied = count
            self._tracker.note_loading(thorough=True)
            self._tracker.load_state_dict(self._log[count - 1][1] if count else {}, self._unsaveable)

    def state_dict(self) -> dict[str, Any]:
        return {"now": self._tracker.state_dict(), "log": list(self._log)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """What the script has changed since the last `fit` stays, unless the checkpoint is from after that."""
        by_script = self._tracker.take_recent_changes()
        self._tracker.load_state_dict(state.get("now", {}), [] if self.script_is_behind else by_script)
        self.script_is_behind = False
        self._log = list(state.get("log", ()))
        self._logged_revision = -1

    def leave(self) -> None:
        """What changes from now on is the script's doing."""
        self._tracker.take_recent_changes()


def _roots_of(loader: Any) -> dict[str, Any]:
    if isinstance(loader, DataLoader):
        return {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
    return {} if type(loader) in (list, tuple) or isinstance(loader, Iterator) else {"stream": loader}
