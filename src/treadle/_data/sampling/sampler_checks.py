"""Refusing a sampler that changes the data set from batch to batch. Its batches are drawn long before they load."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from treadle._data.changes.mentions import Mentions, sources_in
from treadle._data.changes.reach import SAMPLER, SCALARS, Slot, walk
from treadle.errors import SettingError

_MAX_SLOTS = 256


def checked(batches: Iterator[list[Any]], loader: DataLoader) -> Iterator[list[Any]]:
    """The same batches. What a sampler does before the first of them, or as it ends, is its own business."""
    first = next(batches, None)
    if first is None:
        return
    roots = {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
    slots = list(itertools.islice(walk(roots), _MAX_SLOTS))
    watched = [slot for slot in slots if slot.is_attribute]
    yield first
    steered = None
    for batch in batches:
        if steered:
            raise SettingError(
                f"The sampler sets {steered} from batch to batch. Treadle draws batches ahead of loading them, as "
                "workers do, so they would all get the last value. Have the sampler yield (index, value) pairs, and "
                "take them apart in __getitem__."
            )
        if changed := [slot for slot in watched if _has_changed(slot)]:
            steered = _steered(changed, slots, loader)
            watched = [slot for slot in watched if not any(slot is each for each in changed)]
        yield batch


def _steered(changed: list[Slot], slots: list[Slot], loader: DataLoader) -> str | None:
    """One that the sampler sets and loading reads. A sampler may also load samples, and what that sets does no harm."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    loading = Mentions(sources_in(slots))
    set_by_sampler = Mentions(sources_in(walk({SAMPLER: sampler}))).assigned - loading.assigned
    owners = {slot.path: slot.value for slot in slots}
    for slot in changed:
        if slot.key in set_by_sampler and loading.may_read(owners[slot.path[:-1]], slot.key):
            return slot.name
    return None


def _has_changed(slot: Slot) -> bool:
    try:
        value = slot.get()
    except (LookupError, AttributeError):
        return False
    if value is slot.value:
        return False
    is_simple = type(value) in SCALARS or (type(value) in (tuple, list) and SCALARS.issuperset(map(type, value)))
    return not (is_simple and type(value) is type(slot.value) and value == slot.value)
