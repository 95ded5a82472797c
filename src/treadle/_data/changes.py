"""What a run does to its data sets and samplers: noticing it, saving it, and restoring it at a resume.

A data set also changes itself while it loads, with caches, counters and open files. That happens in whichever process
loads, so it is not state, and a slot that is seen to change during loading is left alone from then on.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import numpy as np
from torch import Tensor

from treadle import _codec
from treadle._data import generators, snapshot
from treadle._data.reach import SAMPLER, Path, Slot, is_model
from treadle._data.snapshot import QuickCheck, Snapshot, differences, is_within
from treadle.errors import SettingError

_LONG_LIST = 64
_TRACKERS: "WeakSet[ChangeTracker]" = WeakSet()


class ChangeTracker:
    """Compares everything within reach of `roots` with what it was when the tracker was made.

    `has_workers` makes each glance also compare the contents of small arrays and lists, of which workers hold copies.
    """

    def __init__(self, roots: Mapping[str, Any], *, has_workers: bool) -> None:
        self.revision = 0
        """Goes up whenever the data set or the collate function is seen to have been changed."""
        self.sampler_revision = 0
        self._roots = dict(roots)
        self._has_workers = has_workers
        self._changed_by_loading: set[Path] = set()
        self._original = snapshot.take(self._roots, keep_contents=True)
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

        self._original = joined(self._original)
        self._adopt(joined(self._current))

    def look(self) -> None:
        """Read everything. What has changed since the last reading was changed from outside."""
        self._notice(self._take())

    def glance(self) -> None:
        """Notice the changes that are cheap to notice."""
        if self._has_workers and not self._quick.contents_pass():
            self.look()
        elif not self._quick.passes():
            self._notice(self._take(trusted=self._current), is_whole=False)

    def note_loading(self, *, thorough: bool = False) -> None:
        """Samples were loaded since the last glance, or with `thorough`, since the last look."""
        self._has_loaded_since_reading = not thorough
        if thorough or not self._quick.passes():
            latest = self._take(trusted=None if thorough else self._current)
            for path in differences(self._current, latest, self._changed_by_loading):
                if path[0] != SAMPLER:
                    self._leave_to_loading((latest.get(path) or self._current[path]).slot)
            self._adopt(latest)

    @contextmanager
    def loading(self) -> Iterator[None]:
        self.look()
        try:
            yield
        finally:
            self.note_loading(thorough=True)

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
        """The place that an iterator has come to can be neither saved nor put back."""
        return any(isinstance(value, Iterator) for value in self._within_sampler())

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

    def _take(self, *, trusted: Snapshot | None = None, keep_contents: bool = False) -> Snapshot:
        skip = self._changed_by_loading
        return snapshot.take(self._roots, skip, original=self._original, trusted=trusted, keep_contents=keep_contents)

    def _notice(self, latest: Snapshot, *, is_whole: bool = True) -> None:
        changed = []
        for path in differences(self._current, latest, self._changed_by_loading):
            if is_whole and self._has_loaded_since_reading and self._looks_like_a_cache(path, latest):
                self._leave_to_loading(latest[path].slot)
            else:
                changed.append(path)
        self.revision += any(path[0] != SAMPLER for path in changed)
        self.sampler_revision += any(path[0] == SAMPLER for path in changed)
        self._has_loaded_since_reading &= not is_whole
        self._changed_lately.update(changed)
        self._adopt(latest)

    def _looks_like_a_cache(self, path: Path, latest: Snapshot) -> bool:
        """For a change in place that may have come from loading or from outside: is it to a very large value?"""
        old, new = self._current.get(path), latest.get(path)
        if path[0] == SAMPLER or old is None or new is None:
            return False
        is_in_place = new.slot.value is old.slot.value
        return new.is_sampled and is_in_place and (new.version, new.identities) == (old.version, old.identities)

    def _leave_to_loading(self, slot: Slot) -> None:
        """Tell every tracker, since training and validation may share a data set."""
        for tracker in _TRACKERS:
            for path, reading in tracker._current.items():
                known = reading.slot
                if known.holder is slot.holder and known.key == slot.key:
                    tracker._changed_by_loading.add(path)
                elif slot.is_item and known.has_parts and getattr(known.value, "__dict__", None) is slot.holder:
                    tracker._changed_by_loading.add((*path, slot.path[-1]))
        self._changed_by_loading.add(slot.path)

    def _adopt(self, latest: Snapshot) -> None:
        self._current = latest
        skip = self._changed_by_loading
        watched = (reading for path, reading in latest.items() if path[0] != SAMPLER and not is_within(path, skip))
        self._quick = QuickCheck(watched, with_contents=self._has_workers)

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
