"""Collating samples into a micro-batch, and finding out which of them a user's collate function kept.

A batch with fewer rows than samples may have lost some, or packed them. One with more may have made two crops of each.
The lengths cannot tell, so the function is asked: given one sample alone, it gives a batch only if it keeps that one.
"""

import math
from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from treadle import _nest
from treadle._data.batch import MicroBatch

CollateFn = Callable[[Any], Any]


def collate_micro_batch(collate_fn: CollateFn, samples: Any, offset: int, num_indices: int) -> MicroBatch:
    """Collate what the dataset gave for `num_indices` indices, and count the samples that are left."""
    if type(samples) is not list:  # `__getitems__` has batched them already
        return MicroBatch(collate_fn(samples), offset, num_indices)
    if collate_fn is default_collate and samples:
        data = collate_fn(samples)
        kept = list(range(len(samples)))
    else:
        data, kept = _collate_and_trace(collate_fn, samples)
    if len(samples) == num_indices or data is None:
        return MicroBatch(data, offset, len(kept), None if kept == list(range(num_indices)) else kept)
    if collate_fn is not default_collate and _nest.has_rows(samples, num_indices):  # a list of batched fields
        return MicroBatch(data, offset, num_indices)
    # `__getitems__` dropped some, and does not say which.
    return MicroBatch(data, offset, min(len(kept), num_indices), ())


def _collate_and_trace(collate_fn: CollateFn, samples: list[Any]) -> tuple[Any, list[int]]:
    """Return the batch, and the position in `samples` of each sample that it holds."""
    if all(sample is None for sample in samples):  # with nothing left, many a function would fail
        return None, []
    argument = samples.copy()
    batch = collate_fn(argument)
    if batch is None or (_nest.is_empty(batch) and not any(map(_is_empty_sample, samples))):
        return None, []
    if type(batch) is list and (positions := _positions_by_identity(batch, samples)):
        return batch, positions
    if len(argument) == len(samples) and (positions := _positions_by_identity(argument, samples)):
        # The function may have sorted its argument in place.
        return batch, [positions[position] for position in _kept_positions(collate_fn, argument, batch)]
    return batch, _kept_positions(collate_fn, samples, batch)


def _kept_positions(collate_fn: CollateFn, samples: list[Any], batch: Any) -> list[int]:
    """Return the positions of the samples that `batch` holds. If in doubt, collate each of them alone."""
    all_positions = list(range(len(samples)))
    not_none = [position for position in all_positions if samples[position] is not None]
    if len(samples) == 1:
        return all_positions
    if not_none == all_positions and (_looks_whole(batch, len(samples)) or _holds_all_values(batch, samples)):
        return all_positions

    single_batches = {position: _try_collate(collate_fn, [sample]) for position, sample in enumerate(samples)}
    single_batches = {position: single for position, single in single_batches.items() if not _nest.is_empty(single)}
    lengths = _column_lengths(batch)
    if not single_batches:  # it cannot work on a single sample, or not twice on the same
        return all_positions if len(samples) in lengths else not_none

    kept = list(single_batches)
    kept_samples = [samples[position] for position in kept]
    if kept == not_none != all_positions:
        was_refilled = len(samples) in lengths and _column_lengths(_try_collate(collate_fn, kept_samples)) != lengths
        if was_refilled:
            return all_positions
    elif kept != all_positions and not _is_made_of(collate_fn, kept_samples, batch):
        return not_none  # such as texts that are too short to fill a block alone
    if lengths and max(lengths) < len(kept):  # packed, or dropped because of other samples, as duplicates are
        return _positions_by_content(batch, single_batches) or kept
    return kept


def _is_empty_sample(sample: Any) -> bool:
    """Return whether a sample is there but has no elements, such as the boxes of an image that has none."""
    return _nest.is_empty(sample) and any(leaf is not None for leaf in _nest.leaves(sample))


def _positions_by_identity(items: list[Any], samples: list[Any]) -> list[int] | None:
    """Return each item's position in `samples`, or None unless every item is one of those very objects."""
    positions_by_id: dict[int, list[int]] = {}
    for position, sample in enumerate(samples):
        positions_by_id.setdefault(id(sample), []).append(position)
    try:
        return [positions_by_id[id(item)].pop(0) for item in items]
    except LookupError:
        return None


def _looks_whole(batch: Any, num_samples: int) -> bool:
    """Return whether a field has a row for each sample, and no vector, such as that of the labels, has fewer."""
    columns = list(_columns(batch))
    has_short_vector = any(getattr(column, "ndim", None) == 1 and len(column) < num_samples for column in columns)
    # A list of two to four items may as well be so many views of all the samples.
    informative = [column for column in columns if type(column) is not list or num_samples > 4 or len(columns) > 1]
    return not has_short_vector and any(len(column) == num_samples for column in informative)


def _holds_all_values(batch: Any, samples: list[Any]) -> bool:
    """Return whether a tensor has every number of one field of the samples, once or several times, as after packing."""
    for values in _joined_fields(samples):
        for tensor in _tensors(batch):
            copies, remainder = divmod(tensor.numel(), len(values))
            if not copies or remainder:
                continue
            if math.isclose(_sum_of_squares(tensor), copies * _sum_of_squares(values), rel_tol=1e-9):
                return True
    return False


def _joined_fields(samples: list[Any]) -> Iterator[Tensor]:
    """Yield all the numbers of each field that is an array in every sample, if they could tell the samples apart."""
    for field in zip(*(_nest.children_of(sample) or [sample] for sample in samples), strict=False):
        if not all(isinstance(value, (Tensor, list)) for value in field):
            continue
        try:
            arrays = [torch.as_tensor(value) for value in field]
            values = torch.cat([array.flatten() for array in arrays])
            is_informative = all(array.ndim and array.numel() for array in arrays) and values.min() < values.max()
        except (TypeError, ValueError, RuntimeError):  # they are not plain numbers
            continue
        if is_informative:
            yield values


def _sum_of_squares(tensor: Tensor) -> float:
    """Return a checksum of the values. They are squared so that they do not cancel."""
    return tensor.detach().abs().double().square().sum().item()


def _columns(node: Any, *, is_whole_batch: bool = True) -> Iterator[Any]:
    """Yield every field of a batch that has a length."""
    children = None if isinstance(node, Tensor) else _nest.children_of(node)
    if children is None:
        if isinstance(node, Sized) and getattr(node, "ndim", 1) > 0 and not isinstance(node, (str, bytes, tuple)):
            yield node
    elif isinstance(node, _nest.PerSample) or (type(node) in (list, tuple) and not is_whole_batch):
        yield node
    else:
        for child in children:
            yield from _columns(child, is_whole_batch=False)


def _column_lengths(batch: Any) -> list[int]:
    return [len(column) for column in _columns(batch)]


def _is_made_of(collate_fn: CollateFn, samples: list[Any], batch: Any) -> bool:
    """Return whether these samples give the same batch. If the function is random, only the lengths are compared."""
    first_try = _try_collate(collate_fn, samples)
    second_try = _try_collate(collate_fn, samples)
    if _column_lengths(first_try) != _column_lengths(batch):
        return False
    tensors = _tensors(first_try)
    original = _tensors(batch)
    are_tokens = not any(tensor.is_floating_point() for tensor in original)  # only these are packed into full blocks
    is_comparable = are_tokens and _are_equal(tensors, _tensors(second_try))
    return not is_comparable or _are_equal(tensors, original)


def _are_equal(tensors: list[Tensor], others: list[Tensor]) -> bool:
    return len(tensors) == len(others) and all(map(torch.equal, tensors, others))


def _try_collate(collate_fn: CollateFn, samples: list[Any]) -> Any:
    """Return the batch, or None if the function raises."""
    try:
        return collate_fn(samples.copy())
    except Exception:  # `default_collate`, `torch.stack` and `zip` each fail in their own way on what is left
        return None


def _positions_by_content(batch: Any, single_batches: dict[int, Any]) -> list[int] | None:
    """Return the position of each row's sample, if every row is exactly what one of the samples gave alone."""
    tensors = _tensors(batch)
    if len({len(tensor) for tensor in tensors}) != 1:
        return None
    unmatched = {position: _tensors(single) for position, single in single_batches.items()}
    positions = []
    for row in range(len(tensors[0])):
        fields = [tensor[row : row + 1] for tensor in tensors]
        matches = (position for position, single in unmatched.items() if _are_equal(single, fields))
        if (position := next(matches, None)) is None:
            return None
        positions.append(position)
        del unmatched[position]
    return positions


def _tensors(batch: Any) -> list[Tensor]:
    return [leaf for leaf in _nest.leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim and not leaf.is_sparse]
