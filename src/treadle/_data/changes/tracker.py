"""What a run does to its datasets and samplers: noticing it, saving it, and restoring it at a resume.

A dataset also changes itself while it loads, with caches, counters and open files. That happens in whichever process
loads, so it is not state, and a slot that is seen to change during loading is ignored from then on.
"""

import itertools
import multiprocessing.queues
import queue
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from weakref import WeakSet

from treadle._data import generators
from treadle._data.changes import saved_changes, snapshot
from treadle._data.changes.attribute_usage import AttributeUsage, definitions_in
from treadle._data.changes.saved_changes import DataChanges, Signatures
from treadle._data.changes.slots import SAMPLER_ROOT, Slot, SlotPath, is_model
from treadle._data.changes.snapshot import FullCheck, QuickCheck, Snapshot, differences, is_within

_MAX_QUICK_SLOTS = 2000
_CONSUMABLE_TYPES = (
    Iterator,
    queue.Queue,
    queue.SimpleQueue,
    multiprocessing.queues.Queue,
    multiprocessing.queues.SimpleQueue,
)
_TRACKERS: "WeakSet[DataChangeTracker]" = WeakSet()


class DataChangeTracker:
    """Compares everything that its roots refer to with what it was when the tracker was made.

    The owner calls `scan` or `quick_scan` before it loads samples, and `record_loading` afterwards. So the tracker can
    tell a change from outside, which is state, from a change by loading, which is not.

    Args:
        roots: The dataset, the collate function and the sampler, by name.
        has_workers: Whether `quick_scan` also compares the contents of small arrays and lists, since workers hold
            copies of them.
    """

    def __init__(self, roots: Mapping[str, object], *, has_workers: bool) -> None:
        self.revision = 0
        """Goes up whenever the dataset or the collate function is seen to have been changed."""
        self.loading_revision = 0
        """As `revision`, but only for what loading may read."""
        self.sampler_revision = 0
        """As `revision`, for the sampler."""
        self._roots = dict(roots)
        self._has_workers = has_workers
        self._changed_by_loading: set[SlotPath] = set()
        self._initial = snapshot.take(self._roots, keep_contents=True)
        self._baseline = self._initial
        """What a resume finds without a checkpoint's help: `_initial`, after the repeatable calls of `set_epoch`."""
        self._attribute_usage: AttributeUsage | None = None
        self._set_current(self._baseline)
        self._has_loaded_since_scan = False
        self._recent_changes: set[SlotPath] = set()
        self._unrestored: dict[SlotPath, Signatures] = {}
        """The changes that a checkpoint could not restore, and that have not been seen to be made again."""
        _TRACKERS.add(self)

    def switch_roots(self, roots: Mapping[str, object], *, has_workers: bool) -> None:
        """Go on with the roots of another loader. A root that is a new object starts afresh."""
        replaced = [(name,) for name, root in roots.items() if root is not self._roots[name]]
        self._recent_changes.update(replaced)
        self._has_workers = has_workers
        self._roots.update(roots)
        self._changed_by_loading = {path for path in self._changed_by_loading if path[:1] not in replaced}
        fresh = snapshot.take(self._roots, self._changed_by_loading, keep_contents=True)

        def with_new_roots(old: Snapshot) -> Snapshot:
            kept = {path: record for path, record in old.items() if path[:1] not in replaced}
            return kept | {path: record for path, record in fresh.items() if path[:1] in replaced}

        self._initial = with_new_roots(self._initial)
        self._baseline = with_new_roots(self._baseline)
        self._set_current(with_new_roots(self._current))

    # Noticing changes

    def scan(self) -> None:
        """Read everything. What has changed since the last snapshot was changed from outside."""
        if self._is_surely_unchanged():
            self._has_loaded_since_scan = False
        else:
            self._record_changes(self._take_snapshot())

    def quick_scan(self) -> None:
        """Notice the changes from outside that are cheap to notice. This runs at every step."""
        changed_ids = self._quick_check.changed_contents() if self._has_workers else None
        if changed_ids:
            trusted = {
                path: record for path, record in self._current.items() if id(record.slot.value) not in changed_ids
            }
            self._record_changes(self._take_snapshot(trusted=trusted), is_full_scan=False)
        elif not self._quick_check.passes():
            self._record_changes(self._take_snapshot(trusted=self._current), is_full_scan=False)

    def record_loading(self, *, thorough: bool = False) -> None:
        """Put down to loading what has changed since the last `quick_scan`, or with `thorough`, the last `scan`."""
        self._has_loaded_since_scan = not thorough
        is_unchanged = self._is_surely_unchanged() if thorough else self._quick_check.passes()
        if is_unchanged:
            return
        latest = self._take_snapshot(trusted=None if thorough else self._current)
        changed = [path for path in self._differences(self._current, latest) if path[0] != SAMPLER_ROOT]
        self._mark_changed_by_loading([(latest.get(path) or self._current[path]).slot for path in changed])
        self._set_current(latest)

    def finish_loading(self) -> None:
        """Call after the last batch of a pass. A very large value that changes later was not changed by loading."""
        if any(record.is_sampled and record.version is None for record in self._current.values()):
            self.scan()
        self._has_loaded_since_scan = False

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Put down to loading all that changes in here."""
        self.scan()
        try:
            yield
        finally:
            self.record_loading(thorough=True)

    @contextmanager
    def setting_epoch(self, *, is_repeatable: bool) -> Iterator[None]:
        """Put around `set_epoch`. Workers call it too, so its changes do not put them out of date.

        If it `is_repeatable`, a resume gets the same by calling it again, so what it changes is not saved.
        """
        self.scan()
        try:
            yield
        finally:
            latest = self._take_snapshot()
            changed = set(self._differences(self._current, latest))
            if changed:
                self.revision += 1
            if changed and is_repeatable:
                kept = {path: record for path, record in self._baseline.items() if not is_within(path, changed)}
                self._baseline = kept  # so that a new object is not described as another than the first
                latest = self._take_snapshot(keep_contents=True)
                self._baseline = kept | {path: record for path, record in latest.items() if is_within(path, changed)}
            self._set_current(latest)

    @contextmanager
    def reverting_changes(self, *, enabled: bool = True) -> Iterator[None]:
        """On exit, undo all that has changed in here. It goes around a draw from the sampler that must not count."""
        if not enabled:
            yield
            return
        before = self._take_snapshot(keep_contents=True)
        held = [record.slot.value for record in before.values() if generators.can_be_seeded(record.slot.value)]
        try:
            with generators.preserved(generators.with_global_generators(held)):
                yield
        finally:
            after = self._take_snapshot()
            # A signature does not show that a generator was put in.
            generator_paths = [path for path in after if generators.can_be_seeded(after[path].slot.value)]
            snapshot.revert(differences(before, after) + generator_paths, before, after)

    def pop_recent_changes(self) -> list[SlotPath]:
        """Scan, and return the paths that were changed since this was last called, or a state was loaded."""
        self.scan()
        paths = list(self._recent_changes)
        self._recent_changes.clear()
        return paths

    # Questions about the latest snapshot

    def loading_is_affected(self) -> bool:
        """Return whether anything that loading may read has been changed so far."""
        return self._loading_may_read(self._differences(self._baseline, self._current))

    def loading_slots(self) -> list[Slot]:
        """Return the slots of every root but the sampler."""
        return [record.slot for path, record in self._current.items() if path[0] != SAMPLER_ROOT]

    def sampler_holds_iterator(self) -> bool:
        """Return whether it holds an iterator or a queue, whose position can be neither saved nor put back."""
        return any(isinstance(value, _CONSUMABLE_TYPES) for value in self._sampler_values())

    def sampler_holds_hidden_state(self) -> bool:
        """Return whether it holds an iterator, a queue or a random generator."""
        return self.sampler_holds_iterator() or any(map(generators.can_be_seeded, self._sampler_values()))

    def sampler_holds_model(self) -> bool:
        """Return whether it holds a model or a Trainer."""
        return any(is_model(value) or hasattr(type(value), "fit_steps") for value in self._sampler_values())

    # Saving and restoring

    def state_dict(self) -> DataChanges:
        self.pop_recent_changes()
        return self.known_changes()

    def known_changes(self) -> DataChanges:
        """Return what `state_dict` would, but without a new scan."""
        return saved_changes.changes_between(self._baseline, self._current, self._changed_by_loading, self._unrestored)

    def load_state_dict(self, state: DataChanges, keep: list[SlotPath]) -> None:
        """Make everything as it was when `state` was taken, except for the paths in `keep`."""

        def may_restore(path: SlotPath) -> bool:
            return not is_within(path, keep) and not any(is_within(kept, [path]) for kept in keep)

        values = {path: saved for path, saved in state.get("values", ()) if may_restore(path)}
        self._unrestored = {path: signatures for path, signatures in state.get("descriptions", ()) if may_restore(path)}
        self.scan()
        changed = self._differences(self._baseline, self._current)
        # What is right already is left alone, as others may hold the same object.
        already_right = [
            path
            for path in changed
            if path in values and saved_changes.is_saved_as(path, values[path], self._baseline, self._current)
        ]

        # An earlier `fit` may have gone past this checkpoint.
        left_alone = [*already_right, *self._unrestored]
        to_revert = [path for path in changed if may_restore(path) and not is_within(path, left_alone)]
        snapshot.revert(to_revert, self._baseline, self._current)
        reverted = self._take_snapshot() if to_revert else self._current
        for path in self._differences(self._baseline, reverted):
            if path in to_revert and not is_within(path, values):  # changed in place, and too large to keep a copy of
                self._unrestored[path] = saved_changes.signatures_within(path, self._baseline, self._changed_by_loading)

        for path in state.get("removed", ()):
            if path in reverted and may_restore(path):
                reverted[path].slot.remove()
        for path, saved in values.items():
            if path not in already_right and not saved_changes.restore_value(path, saved, reverted):
                self._unrestored[path] = {path: "there"}
        self.pop_recent_changes()

    def restore_values(self, state: DataChanges, keep: list[SlotPath]) -> None:
        """Of `state`, restore only the values that it holds, and undo nothing."""
        self.scan()
        for path, saved in state.get("values", ()):
            if not is_within(path, keep):
                saved_changes.restore_value(path, saved, self._current)

    def revert_to_start(self, keep: list[SlotPath]) -> None:
        """Undo every change except those in `keep`, also what `set_epoch` did."""
        self._baseline = self._initial
        self.load_state_dict({}, keep)

    def require_restored(self) -> None:
        """Raise if a change that could not be saved has not been made again."""
        if self._unrestored:
            self.scan()
        saved_changes.require_signatures(self._unrestored, self._current, self._changed_by_loading)
        self._unrestored = {}

    # Internals

    def _take_snapshot(self, *, trusted: Snapshot | None = None, keep_contents: bool = False) -> Snapshot:
        skip = self._changed_by_loading
        return snapshot.take(self._roots, skip, baseline=self._baseline, trusted=trusted, keep_contents=keep_contents)

    def _differences(self, before: Snapshot, after: Snapshot) -> list[SlotPath]:
        """Return the paths that differ, without those that loading changes."""
        return differences(before, after, self._changed_by_loading)

    def _set_current(self, latest: Snapshot) -> None:
        """Make `latest` the snapshot that the next scan compares with."""
        self._current = latest
        watched = (
            record
            for path, record in latest.items()
            if path[0] != SAMPLER_ROOT and not is_within(path, self._changed_by_loading)
        )
        self._quick_check = QuickCheck(itertools.islice(watched, _MAX_QUICK_SLOTS), with_contents=self._has_workers)
        self._full_check = FullCheck(latest) if len(latest) > _MAX_QUICK_SLOTS else None

    def _is_surely_unchanged(self) -> bool:
        return self._full_check is not None and self._full_check.passes(self._baseline)

    def _record_changes(self, latest: Snapshot, *, is_full_scan: bool = True) -> None:
        """Count what differs in `latest` as changed from outside, unless it looks like a cache that loading fills."""
        changed = []
        for path in self._differences(self._current, latest):
            if is_full_scan and self._has_loaded_since_scan and self._looks_like_a_cache(path, latest):
                self._mark_changed_by_loading([latest[path].slot])
            else:
                changed.append(path)
        if any(path[0] != SAMPLER_ROOT for path in changed):
            self.revision += 1
        if any(path[0] == SAMPLER_ROOT for path in changed):
            self.sampler_revision += 1
        if is_full_scan:
            self._has_loaded_since_scan = False
        self._recent_changes.update(changed)
        self._set_current(latest)
        if self._loading_may_read(changed):
            self.loading_revision += 1

    def _looks_like_a_cache(self, path: SlotPath, latest: Snapshot) -> bool:
        """Return whether a change, which may have come from loading or from outside, is within a very large value."""
        old = self._current.get(path)
        new = latest.get(path)
        if path[0] == SAMPLER_ROOT or old is None or new is None:
            return False
        return new.is_sampled and new.has_same_objects(old)

    def _mark_changed_by_loading(self, slots: list[Slot]) -> None:
        """Ignore these slots from now on, in every tracker: training and validation may share a dataset."""
        if not slots:
            return
        slots_by_holder: dict[int, dict[object, Slot]] = {}
        for slot in slots:
            slots_by_holder.setdefault(id(slot.holder), {})[slot.key] = slot
            self._changed_by_loading.add(slot.path)
        for tracker in _TRACKERS:
            for path, record in tracker._current.items():
                tracked = record.slot
                if tracked.key in slots_by_holder.get(id(tracked.holder), ()):
                    tracker._changed_by_loading.add(path)
                if tracked.has_parts:  # its attribute may be new, and not in that tracker's snapshot
                    attributes = slots_by_holder.get(id(getattr(tracked.value, "__dict__", None)), {})
                    tracker._changed_by_loading.update((*path, slot.path[-1]) for slot in attributes.values())

    def _loading_may_read(self, paths: list[SlotPath]) -> bool:
        paths = [path for path in paths if path[0] != SAMPLER_ROOT]
        if not paths:
            return False
        definitions = definitions_in(self.loading_slots())
        if self._attribute_usage is None or self._attribute_usage.definitions != definitions:
            self._attribute_usage = AttributeUsage(definitions)
        for path in paths:
            record = self._current.get(path)
            owner = self._current.get(path[:-1])
            if not (record and owner and record.slot.is_attribute):
                return True
            if self._attribute_usage.may_read(owner.slot.value, record.slot.key):
                return True
        return False

    def _sampler_values(self) -> list[object]:
        return [record.slot.value for path, record in self._current.items() if path[0] == SAMPLER_ROOT]
