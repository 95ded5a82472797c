"""Refusing a sampler that changes the dataset from batch to batch. Its batches are drawn long before they load."""

import itertools
from collections.abc import Iterator

from torch.utils.data import DataLoader

from treadle._data.batch import SampleIndex
from treadle._data.changes.attribute_usage import AttributeUsage, definitions_in
from treadle._data.changes.slots import SAMPLER_ROOT, SCALAR_TYPES, Slot, is_row_of_scalars, walk_slots
from treadle.errors import SettingError

_MAX_SLOTS = 256


def checked_batches(batches: Iterator[list[SampleIndex]], loader: DataLoader) -> Iterator[list[SampleIndex]]:
    """Yield the sampler's batches, and raise if it sets an attribute between them that loading reads.

    What a sampler does before the first batch, or after the last, is allowed.
    """
    first_batch = next(batches, None)
    if first_batch is None:
        return
    roots = {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
    slots = list(itertools.islice(walk_slots(roots), _MAX_SLOTS))
    watched = [slot for slot in slots if slot.is_attribute]
    yield first_batch
    attribute = None
    for batch in batches:
        if attribute:
            raise SettingError(
                f"The sampler sets {attribute} from batch to batch. Treadle draws batches ahead of loading them, as "
                "workers do, so they would all get the last value. Have the sampler yield (index, value) pairs, and "
                "take them apart in __getitem__."
            )
        if changed := [slot for slot in watched if _has_changed(slot)]:
            attribute = _attribute_set_for_loading(changed, slots, loader)
            watched = [slot for slot in watched if not any(slot is changed_slot for changed_slot in changed)]
        yield batch


def _attribute_set_for_loading(changed: list[Slot], slots: list[Slot], loader: DataLoader) -> str | None:
    """Return the path of a changed attribute that the sampler sets and loading reads, if there is one.

    A sampler may also load samples, and what that sets does no harm.
    """
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    loading = AttributeUsage(definitions_in(slots))
    sampling = AttributeUsage(definitions_in(walk_slots({SAMPLER_ROOT: sampler})))
    set_by_sampler = sampling.assigned - loading.assigned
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
    is_comparable = type(value) in SCALAR_TYPES or is_row_of_scalars(value)
    return not (is_comparable and type(value) is type(slot.value) and value == slot.value)
