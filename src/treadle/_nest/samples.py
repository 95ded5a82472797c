"""Counting the samples of one batch, and slicing it, as sharding and micro-batches need.

A tensor has its samples in dimension 0. A plain list or tuple holds either fields, each of them batched, or an item
per sample. Where a batch can be read in both ways, it is refused.

A ready-made batch is one that Treadle did not collate itself, so its size has to be read from its contents.
"""

from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, TypeGuard

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from treadle._nest.tree import PerSample, children_of, leaves, rebuild
from treadle.errors import DataError

ARRAYS = (Tensor, np.ndarray)
Rows = slice | list[int] | np.ndarray
LIST_REMEDY = (
    "If it has an item per sample, wrap it as treadle.PerSample(items). If its items are batched, put them in a dict."
)


def is_plain_list(node: object) -> TypeGuard[Sequence[Any]]:
    """Return whether it is exactly a list or a tuple, which may hold either fields or samples.

    A named tuple always holds fields, and a `PerSample` always holds samples.
    """
    return type(node) in (list, tuple)


def is_empty(batch: object) -> bool:
    """Return whether this is what a collate function gives for no samples: None, or fields with nothing in them."""
    if isinstance(batch, ARRAYS):
        return batch.shape[:1] == (0,)
    children = children_of(batch)
    if children is None:
        return batch is None
    if isinstance(batch, PerSample):
        return not children
    return all(map(is_empty, children))


def num_samples(batch: object) -> int:
    """Return the size of a ready-made batch. One with no tensor or list in it counts as one sample."""
    if batch is not None and is_empty(batch):
        return 0
    sizes = {len(items) for items in _per_sample_lists(batch)} or _possible_sizes(batch)
    if len(sizes) == 1:
        return sizes.pop()
    if sizes:
        problem = f"it could have {' or '.join(map(str, sorted(sizes)))}"
    else:
        shapes = [tuple(leaf.shape) for leaf in leaves(batch) if isinstance(leaf, ARRAYS)]
        problem = f"its fields differ in their first dimension (the shapes are {str(shapes[:6])[1:-1]})"
    raise DataError(
        f"Cannot cut this ready-made batch, as {problem}. Wrap a list that has an item per sample as "
        "treadle.PerSample(items), or add the field treadle.PerSample(range(number_of_samples))."
    )


def known_batch_size(batch: object, collated: int | None) -> int | None:
    """Return the size of a ready-made batch, if it can be known. `collated` is how many samples went into it."""
    try:
        counted = num_samples(batch)
    except DataError:
        return collated
    if not collated or not counted or next(_per_sample_lists(batch), None) is not None:
        return counted
    return collated if has_rows(batch, collated) or _has_time_first(batch, collated) else counted


def guess_batch_size(batch: object) -> int:
    """Guess the size of a batch where it cannot be known: the length of its first tensor, or else of its first list."""
    lengths = [_length(leaf) for leaf in leaves(batch)]
    lengths += [len(field) for field in children_of(batch) or () if is_plain_list(field)]
    return next(filter(None, lengths), 1)


def is_opaque(batch: object) -> bool:
    """Return whether it is an object of a class of its own, such as a batch of graphs."""
    return not isinstance(batch, ARRAYS) and children_of(batch) is None


def _has_time_first(batch: object, size: int) -> bool:
    """Return whether every tensor has the shape (time, size, ...)."""
    shapes = [leaf.shape for leaf in leaves(batch) if isinstance(leaf, ARRAYS) and leaf.ndim]
    return bool(shapes) and all(shape[1:2] == (size,) for shape in shapes)


def has_rows(node: object, size: int) -> bool:
    """Return whether every field has `size` samples. Single values, such as a number, go with any size."""
    if isinstance(node, ARRAYS):
        return not node.ndim or len(node) == size
    if isinstance(node, PerSample):
        return len(node) == size
    if isinstance(node, PackedSequence):
        return int(node.batch_sizes[0]) == size
    if is_plain_list(node) and len(node) == size and are_alike(node):
        return True
    return all(has_rows(child, size) for child in children_of(node) or ())


def take_samples(batch: object, rows: Rows, size: int) -> Any:
    """Return the samples `rows` of a batch that has `size` of them."""
    if _is_list_of_records(batch) and len(batch) == size:
        return _take_items(batch, rows)
    if _is_zipped(batch) and len(batch[0]) == size:
        return rebuild(batch, [_take_items(field, rows) for field in batch])
    if is_plain_list(batch) and all(has_rows(field, size) for field in batch) and not _are_scalars(batch):
        return rebuild(batch, [_take_from_field(field, rows, size) for field in batch])
    return _take_from_field(batch, rows, size)


def holds_samples(items: Sequence[Any], size: int) -> bool | None:
    """Return whether a plain list has an item per sample, and not fields. None if its shapes allow both."""
    if len(items) != size or not are_alike(items):
        return False
    if not all(is_batched(item, size) for item in items):
        return True
    has_unlike_keys = isinstance(items[0], Mapping) and any(item.keys() != items[0].keys() for item in items)
    return False if has_unlike_keys else None


def are_alike(items: Sequence[object]) -> bool:
    """Return whether these could be one field of several samples.

    A sample may lack the field, and have None or an empty tensor.
    """
    return len({_type_key(item) for item in items if not is_empty(item)}) <= 1


def _type_key(item: object) -> object:
    """Return a value that is equal for items of one field. Integers and floats count as one type."""
    if isinstance(item, Tensor):
        return item.ndim, item.dtype
    if isinstance(item, np.ndarray):
        return item.ndim, None
    return float if isinstance(item, int) else type(item)


def _take_from_field(node: Any, rows: Rows, size: int) -> object:
    if isinstance(node, ARRAYS) and not node.ndim:
        return node
    if isinstance(node, (*ARRAYS, PerSample)):
        if len(node) != size:
            raise DataError(
                f"Cannot cut this ready-made batch of {size} samples, as its fields differ in their first dimension: "
                f"one has {len(node)}. Put the samples first, or leave the batching to a DataLoader with a collate_fn."
            )
        return _take_items(node, rows) if isinstance(node, PerSample) else node[rows]
    is_per_sample = is_plain_list(node) and holds_samples(node, size)
    if is_per_sample is None:
        raise DataError(
            f"Cannot cut this ready-made batch of {size} samples: it has a list of {size} items with {size} rows "
            f"each. {LIST_REMEDY}"
        )
    if is_per_sample:
        return _take_items(node, rows)
    children = children_of(node)
    if children is not None:
        return rebuild(node, [_take_from_field(child, rows, size) for child in children])
    if hasattr(node, "to") or (isinstance(node, Sized) and not isinstance(node, (str, bytes))):
        raise DataError(
            f"Cannot cut the {type(node).__name__} in this ready-made batch. Leave the batching to a DataLoader with "
            "a collate_fn, which is called for each part."
        )
    return node


def _take_items(items: Sequence[object], rows: Rows) -> object:
    chosen = list(items[rows]) if isinstance(rows, slice) else [items[row] for row in rows]
    return rebuild(items, chosen)


def _per_sample_lists(node: object) -> Iterator[PerSample]:
    """Yield the outermost `PerSample` lists."""
    if isinstance(node, PerSample):
        yield node
    elif not isinstance(node, Tensor):
        for child in children_of(node) or ():
            yield from _per_sample_lists(child)


def _possible_sizes(batch: object) -> set[int]:
    """Return every number of samples that the batch could be read as having."""
    if _is_list_of_records(batch) or (type(batch) is list and _are_scalars(batch)):
        return {len(batch)}
    if _is_zipped(batch):
        return {len(batch[0])}
    fields = [field for child in children_of(batch) or [batch] for field in _fields(child)]
    sizes = {length for field in fields if (length := _length(field)) is not None}
    if sizes:
        return {size for size in sizes if all(has_rows(field, size) for field in fields)}
    lists = [field for field in fields if is_plain_list(field) and field]
    if not lists:
        return {1}
    # With no tensor beside them, the lists may hold samples, or batched tensors, or lists of samples.
    sizes = {len(field) for field in lists}
    sizes |= {length for leaf in leaves(lists) if (length := _length(leaf)) is not None}
    if len(lists) == 1:
        sizes |= {len(item) for item in lists[0] if is_plain_list(item)}
    return {size for size in sizes if all(is_batched(field, size) for field in lists)}


def _fields(node: object) -> list[Any]:
    """Return the leaves and the plain lists, without looking into those."""
    children = None if isinstance(node, Tensor) or is_plain_list(node) else children_of(node)
    return [node] if children is None else [field for child in children for field in _fields(child)]


def _length(leaf: object) -> int | None:
    """Return the number of samples in a tensor, an array or a packed sequence. Anything else has None."""
    if isinstance(leaf, PackedSequence):
        return int(leaf.batch_sizes[0])
    return len(leaf) if isinstance(leaf, ARRAYS) and leaf.ndim else None


def is_batched(node: object, size: int) -> bool:
    """Return whether every field has `size` samples.

    This is stricter than `has_rows`: a single value, which one sample's record would hold, is not batched.
    """
    children = children_of(node)
    if children is None:
        return _length(node) == size
    if isinstance(node, PerSample) or (is_plain_list(node) and len(node) == size and are_alike(node)):
        return len(node) == size
    return bool(children) and all(is_batched(child, size) for child in children)


def _are_scalars(items: Sequence[object]) -> bool:
    return all(isinstance(item, (str, bytes, int, float)) for item in items)


def _is_zipped(batch: object) -> TypeGuard[Sequence[Sequence[object]]]:
    """Return whether it is what `zip(*samples)` gives: lists of one length, of which one can only be per sample."""
    if not is_plain_list(batch) or len(batch) < 2 or not all(is_plain_list(field) and field for field in batch):
        return False
    size = len(batch[0])
    if not all(len(field) == size and are_alike(field) for field in batch):
        return False
    # A dict for each image is the form of detection targets. Texts tell nothing, as `default_collate` lists them too.
    non_text_fields = [field for field in batch if not isinstance(field[0], str)]
    return any(isinstance(field[0], Mapping) or _has_unbatched_items(field) for field in non_text_fields)


def _has_unbatched_items(items: Sequence[object]) -> bool:
    """Return whether these could not be fields of one batch, whatever its size."""
    sizes = {_length(leaf) for leaf in leaves(items[0])}
    return not any(size and all(is_batched(item, size) for item in items) for size in sizes)


def _is_list_of_records(batch: object) -> TypeGuard[list[Any]]:
    """Return whether the whole batch is a list of samples that were never collated, each a dict or a tuple."""
    if type(batch) is not list or not batch or not are_alike(batch) or children_of(batch[0]) is None:
        return False
    if is_plain_list(batch[0]) and all(map(are_alike, batch)):  # these may be fields with an item per sample
        return False
    if isinstance(batch[0], Mapping) and any(item.keys() != batch[0].keys() for item in batch):
        return False
    return _has_unbatched_items(batch)
