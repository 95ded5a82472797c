"""What a run does to its data sets and samplers: noticing it, saving it, and restoring it at a resume.

A data set also changes itself while it loads, with caches, counters and open files. That happens in whichever process
loads, so it is not state, and a slot that is seen to change during loading is left alone from then on.
"""

import copy
import itertools
import multiprocessing.queues
import queue
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import numpy as np
from torch import Tensor

from treadle import _codec
from treadle._data import generators
from treadle._data.changes import snapshot
from treadle._data.changes.mentions import Mentions, sources_in
from treadle._data.changes.reach import SAMPLER, Path, Slot, is_model
from treadle._data.changes.snapshot import QuickCheck, Snapshot, WholeCheck, differences, is_within
from treadle.errors import SettingError

_LONG_LIST = 64
_MAX_QUICK_SLOTS = 2000
_USED_UP = (Iterator, queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue)
_TRACKERS: "WeakSet[DataChangeTracker]" = WeakSet()


class DataChangeTracker:
    """Compares everything within reach of `roots` with what it was when the tracker was made.

    `has_workers` makes each glance also compare the contents of small arrays and lists, of which workers hold copies.
    """

    def __init__(self, roots: Mapping[str, Any], *, has_workers: bool) -> None:
        self.revision = 0
        """Goes up whenever the data set or the collate function is seen to have been changed."""
        self.loading_revision = 0
        """As `revision`, but only for what loading may read."""
        self.sampler_revision = 0
        self._roots = dict(roots)
        self._has_workers = has_workers
        self._changed_by_loading: set[Path] = set()
        self._original = snapshot.take(self._roots, keep_contents=True)
        """What a resume finds without a checkpoint's help."""
        self._first = self._original
        self._mentions: Mentions | None = None
        self._adopt(self._original)
        self._has_loaded_since_reading = False
        self._changed_lately: set[Path] = set()
        """What `take_recent_changes` will give."""
        self._awaited: dict[Path, dict[Path, str]] = {}
        """The descriptions of changes that a checkpoint could not restore."""
        _TRACKERS.add(self)

    def follow(self, roots: Mapping[str, Any], *, has_workers: bool) -> None:
        """Go on with the roots of another DataLoader. One that is a new object starts afresh."""
        replaced = [(name,) for name, root in roots.items() if root is not self._roots[name]]
        self._changed_lately.update(replaced)
        self._has_workers = has_workers
        self._roots.update(roots)
        self._changed_by_loading = {path for path in self._changed_by_loading if path[:1] not in replaced}
        fresh = snapshot.take(self._roots, self._changed_by_loading, keep_contents=True)

        def joined(old: Snapshot) -> Snapshot:
            kept = {path: reading for path, reading in old.items() if path[:1] not in replaced}
            return kept | {path: reading for path, reading in fresh.items() if path[:1] in replaced}

        self._first = joined(self._first)
        self._original = joined(self._original)
        self._adopt(joined(self._current))

    def look(self) -> None:
        """Read everything. What has changed since the last reading was changed from outside."""
        if self._is_surely_unchanged():
            self._has_loaded_since_reading = False
        else:
            self._notice(self._take())

    def glance(self) -> None:
        """Notice the changes that are cheap to notice."""
        changed = self._quick.changed_contents() if self._has_workers else None
        if changed:
            trusted = {path: each for path, each in self._current.items() if id(each.slot.value) not in changed}
            self._notice(self._take(trusted=trusted), is_whole=False)
        elif not self._quick.passes():
            self._notice(self._take(trusted=self._current), is_whole=False)

    def note_loading(self, *, thorough: bool = False) -> None:
        """Samples were loaded since the last glance, or with `thorough`, since the last look."""
        self._has_loaded_since_reading = not thorough
        if self._is_surely_unchanged() if thorough else self._quick.passes():
            return
        latest = self._take(trusted=None if thorough else self._current)
        changed = [path for path in differences(self._current, latest, self._changed_by_loading) if path[0] != SAMPLER]
        self._leave_to_loading([(latest.get(path) or self._current[path]).slot for path in changed])
        self._adopt(latest)

    @contextmanager
    def loading(self) -> Iterator[None]:
        self.look()
        try:
            yield
        finally:
            self.note_loading(thorough=True)

    @contextmanager
    def setting_epoch(self, *, is_repeatable: bool) -> Iterator[None]:
        """Around `set_epoch`. Workers call it too, so it does not put them out of date.

        If it `is_repeatable`, a resume gets the same by calling it again, so what it changes is not saved.
        """
        self.look()
        try:
            yield
        finally:
            latest = self._take()
            changed = set(differences(self._current, latest, self._changed_by_loading))
            self.revision += bool(changed)
            if changed and is_repeatable:
                kept = {path: each for path, each in self._original.items() if not is_within(path, changed)}
                self._original = kept  # so that a new object is not described as another than the first
                latest = self._take(keep_contents=True)
                self._original = kept | {path: each for path, each in latest.items() if is_within(path, changed)}
            self._adopt(latest)

    def go_back_to_start(self, keep: list[Path]) -> None:
        """Undo every change but those in `keep`, also what `set_epoch` did."""
        self._original = self._first
        self.load_state_dict({}, keep)

    def loading_is_affected(self) -> bool:
        """Whether anything that loading may read has been changed so far."""
        return self._affect_loading(differences(self._original, self._current, self._changed_by_loading))

    def loading_slots(self) -> list[Slot]:
        return [reading.slot for path, reading in self._current.items() if path[0] != SAMPLER]

    def finish_loading(self) -> None:
        """After the last batch of a pass. A very large value that changes from now on was not changed by loading."""
        if any(reading.is_sampled and reading.version is None for reading in self._current.values()):
            self.look()
        self._has_loaded_since_reading = False

    @contextmanager
    def undoing(self, *, enabled: bool = True) -> Iterator[None]:
        """Around a draw from the sampler that must not count."""
        if not enabled:
            yield
            return
        before = self._take(keep_contents=True)
        held = [reading.slot.value for reading in before.values() if generators.can_be_seeded(reading.slot.value)]
        try:
            with generators.preserved(generators.with_global_ones(held)):
                yield
        finally:
            after = self._take()
            made = [path for path in after if generators.can_be_seeded(after[path].slot.value)]
            snapshot.revert(differences(before, after) + made, before, after)

    def sampler_holds_iterator(self) -> bool:
        """The place that an iterator or a queue has come to can be neither saved nor put back."""
        return any(isinstance(value, _USED_UP) for value in self._within_sampler())

    def sampler_holds_hidden_state(self) -> bool:
        return self.sampler_holds_iterator() or any(map(generators.can_be_seeded, self._within_sampler()))

    def sampler_holds_model(self) -> bool:
        return any(is_model(value) or hasattr(type(value), "fit_steps") for value in self._within_sampler())

    def state_dict(self) -> dict[str, Any]:
        """By path: the `values` that can be saved, the `descriptions` of those that cannot, and what was `removed`."""
        self.take_recent_changes()
        return self.noticed_changes()

    def noticed_changes(self) -> dict[str, Any]:
        """What `state_dict` gives, but as of the last look or glance."""
        values = {}
        descriptions = dict(self._awaited)
        removed = []
        for path in differences(self._original, self._current, self._changed_by_loading):
            if path in self._awaited:
                continue
            if path not in self._current:
                removed.append(path)
            elif saved := self._saved(path):
                values[path] = saved
            else:
                descriptions[path] = self._description(path, self._current)
        # Sorted, since the order in which attributes were added differs after a resume.
        state = {"values": sorted(values.items()), "descriptions": sorted(descriptions.items())}
        return {key: value for key, value in (state | {"removed": sorted(removed)}).items() if value}

    def take_recent_changes(self) -> list[Path]:
        """The paths that were changed since this was last asked, or a state was loaded."""
        self.look()
        recent = list(self._changed_lately)
        self._changed_lately.clear()
        return recent

    def load_state_dict(self, state: Mapping[str, Any], keep: list[Path]) -> None:
        """Make everything as it was when `state` was taken, but for the paths in `keep`."""

        def is_free(path: Path) -> bool:
            return not is_within(path, keep) and not any(is_within(kept, [path]) for kept in keep)

        values = {path: saved for path, saved in state.get("values", ()) if is_free(path)}
        self._awaited = {path: marks for path, marks in state.get("descriptions", ()) if is_free(path)}
        self.look()
        changed = differences(self._original, self._current, self._changed_by_loading)
        # What is right already is left alone, as others may hold the same object.
        right = [path for path in changed if path in values and self._is_saved_as(path, values[path])]
        # An earlier `fit` may have gone past this checkpoint.
        later = [path for path in changed if is_free(path) and not is_within(path, [*right, *self._awaited])]
        snapshot.revert(later, self._original, self._current)
        reverted = self._take() if later else self._current
        for path in differences(self._original, reverted, self._changed_by_loading):
            if path in later and not is_within(path, values):  # it was changed in place, and too large to keep a copy
                self._awaited[path] = self._description(path, self._original)
        for path in state.get("removed", ()):
            if path in reverted and is_free(path):
                reverted[path].slot.remove()
        for path, saved in values.items():
            if path not in right and not _restore(path, saved, reverted):
                self._awaited[path] = {path: "there"}
        self.take_recent_changes()

    def put_values(self, state: Mapping[str, Any], keep: list[Path]) -> None:
        """Of `state`, restore only the values that it holds, and undo nothing."""
        self.look()
        for path, saved in state.get("values", ()):
            if not is_within(path, keep):
                _restore(path, saved, self._current)

    def require_restored(self) -> None:
        """Refuse to go on if a change that could not be saved has not been made again."""
        if self._awaited:
            self.look()
        for path, marks in self._awaited.items():
            for inner, signature in marks.items():
                found = self._current[inner].signature if inner in self._current else "missing"
                if found != signature and not is_within(inner, self._changed_by_loading):
                    raise SettingError(
                        f"The run had changed {''.join(path)} to something that a checkpoint cannot hold, so it would "
                        f"go on with other data: {''.join(inner)} was {signature}, and is {found}. Make that change "
                        "again in a callback's on_start, where trainer.step and trainer.epoch are the checkpoint's. "
                        "Changes to numbers, text, arrays, and lists or dicts of them are restored without that."
                    )
        self._awaited = {}

    def _within_sampler(self) -> list[Any]:
        return [reading.slot.value for path, reading in self._current.items() if path[0] == SAMPLER]

    def _is_surely_unchanged(self) -> bool:
        return self._whole is not None and self._whole.passes(self._original)

    def _affect_loading(self, paths: list[Path]) -> bool:
        paths = [path for path in paths if path[0] != SAMPLER]
        if not paths:
            return False
        sources = sources_in(self.loading_slots())
        if self._mentions is None or self._mentions.sources != sources:
            self._mentions = Mentions(sources)
        for path in paths:
            reading, owner = self._current.get(path), self._current.get(path[:-1])
            if not (reading and owner and reading.slot.is_attribute):
                return True
            if self._mentions.may_read(owner.slot.value, reading.slot.key):
                return True
        return False

    def _take(self, *, trusted: Snapshot | None = None, keep_contents: bool = False) -> Snapshot:
        skip = self._changed_by_loading
        return snapshot.take(self._roots, skip, original=self._original, trusted=trusted, keep_contents=keep_contents)

    def _notice(self, latest: Snapshot, *, is_whole: bool = True) -> None:
        changed = []
        for path in differences(self._current, latest, self._changed_by_loading):
            if is_whole and self._has_loaded_since_reading and self._looks_like_a_cache(path, latest):
                self._leave_to_loading([latest[path].slot])
            else:
                changed.append(path)
        self.revision += any(path[0] != SAMPLER for path in changed)
        self.sampler_revision += any(path[0] == SAMPLER for path in changed)
        self._has_loaded_since_reading &= not is_whole
        self._changed_lately.update(changed)
        self._adopt(latest)
        self.loading_revision += self._affect_loading(changed)

    def _looks_like_a_cache(self, path: Path, latest: Snapshot) -> bool:
        """For a change in place that may have come from loading or from outside: is it to a very large value?"""
        old, new = self._current.get(path), latest.get(path)
        if path[0] == SAMPLER or old is None or new is None:
            return False
        is_in_place = new.slot.value is old.slot.value
        return new.is_sampled and is_in_place and (new.version, new.identities) == (old.version, old.identities)

    def _leave_to_loading(self, slots: list[Slot]) -> None:
        """Tell every tracker, since training and validation may share a data set."""
        by_holder: dict[int, dict[Any, Slot]] = {}
        for slot in slots:
            by_holder.setdefault(id(slot.holder), {})[slot.key] = slot
            self._changed_by_loading.add(slot.path)
        for tracker in _TRACKERS if slots else ():
            for path, reading in tracker._current.items():
                known = reading.slot
                if known.key in by_holder.get(id(known.holder), ()):
                    tracker._changed_by_loading.add(path)
                if known.has_parts:
                    attributes = by_holder.get(id(getattr(known.value, "__dict__", None)), {})
                    tracker._changed_by_loading.update((*path, slot.path[-1]) for slot in attributes.values())

    def _adopt(self, latest: Snapshot) -> None:
        self._current = latest
        skip = self._changed_by_loading
        watched = (reading for path, reading in latest.items() if path[0] != SAMPLER and not is_within(path, skip))
        self._quick = QuickCheck(itertools.islice(watched, _MAX_QUICK_SLOTS), with_contents=self._has_workers)
        self._whole = WholeCheck(latest) if len(latest) > _MAX_QUICK_SLOTS else None

    def _is_saved_as(self, path: Path, saved: Mapping[str, Any]) -> bool:
        return path in self._current and _codec.digest(self._saved(path)) == _codec.digest(saved)

    def _saved(self, path: Path) -> dict[str, Any] | None:
        value = self._current[path].slot.value
        is_in_place = path in self._original and self._original[path].slot.value is value
        is_long = type(value) is list and len(value) > _LONG_LIST
        packed = np.array(value) if is_long and set(map(type, value)) in ({int}, {float}) else value
        try:
            _codec.encode(packed)
        except SettingError:
            return None
        return {"value": packed, "is list": packed is not value, "in place": is_in_place}

    def _description(self, path: Path, source: Snapshot) -> dict[Path, str]:
        inner = [each for each in source if is_within(each, [path]) and not is_within(each, self._changed_by_loading)]
        return {each: source[each].signature for each in sorted(inner)}


def _restore(path: Path, saved: Mapping[str, Any], live: Snapshot) -> bool:
    """Put a saved value in its place, and say whether that place is still there."""
    value = saved["value"].tolist() if saved["is list"] else copy.deepcopy(saved["value"])
    if path in live:
        slot = live[path].slot
        if isinstance(value, Tensor) and isinstance(slot.value, Tensor):
            value = value.to(slot.value.device)
        if not (saved["in place"] and snapshot.refill(slot.value, value)):
            slot.put(value)
        return True
    parent = live.get(path[:-1])
    if parent and parent.slot.has_parts and path[-1].startswith(".") and path[-1][1:].isidentifier():
        object.__setattr__(parent.slot.value, path[-1][1:], value)
        return True
    return False
