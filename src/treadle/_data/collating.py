"""Which samples a user's collate function kept.

A batch with fewer rows than samples may have lost some, or packed them. One with more may have made two crops of each.
The lengths cannot tell, so the function is asked: given one sample alone, it gives a batch only if it keeps that one.
"""

import math
from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch
from torch import Tensor

from treadle import _nest


def collate_and_trace(collate: Callable[[Any], Any], loaded: list[Any]) -> tuple[Any, list[int]]:
    """The batch, and the place in `loaded` of each of its samples."""
    if all(sample is None for sample in loaded):  # with nothing left, many a function would fail
        return None, []
    given = loaded.copy()
    batch = collate(given)
    if batch is None or (_nest.is_empty(batch) and not any(map(_is_empty_sample, loaded))):
        return None, []
    if type(batch) is list and (places := _places_by_identity(batch, loaded)):
        return batch, places
    if len(given) == len(loaded) and (places := _places_by_identity(given, loaded)):  # it may have sorted them in place
        return batch, [places[place] for place in _kept(collate, given, batch)]
    return batch, _kept(collate, loaded, batch)


def _kept(collate: Callable[[Any], Any], loaded: list[Any], batch: Any) -> list[int]:
    everything = list(range(len(loaded)))
    present = [place for place in everything if loaded[place] is not None]
    if len(loaded) == 1:
        return everything
    if present == everything and (_looks_whole(batch, len(loaded)) or _holds_all_values(batch, loaded)):
        return everything
    singles = {place: _tried(collate, [sample]) for place, sample in enumerate(loaded)}
    singles = {place: single for place, single in singles.items() if not _nest.is_empty(single)}
    lengths = _lengths(batch)
    if not singles:  # it cannot work on a single sample, or not twice on the same
        return everything if len(loaded) in lengths else present
    kept = list(singles)
    survivors = [loaded[place] for place in kept]
    if kept == present != everything:
        is_filled_up = len(loaded) in lengths and _lengths(_tried(collate, survivors)) != lengths
        if is_filled_up:
            return everything
    elif kept != everything and not _is_made_of(collate, survivors, batch):  # such as texts too short to fill a block
        return present
    if lengths and max(lengths) < len(kept):  # packed, or dropped because of other samples, as duplicates are
        return _matched_by_content(batch, singles) or kept
    return kept


def _is_empty_sample(sample: Any) -> bool:
    """Such as an image's boxes, where it has none."""
    return _nest.is_empty(sample) and any(leaf is not None for leaf in _nest.leaves(sample))


def _places_by_identity(items: list[Any], loaded: list[Any]) -> list[int] | None:
    """None unless each item is one of the loaded samples itself."""
    places: dict[int, list[int]] = {}
    for place, sample in enumerate(loaded):
        places.setdefault(id(sample), []).append(place)
    try:
        return [places[id(item)].pop(0) for item in items]
    except LookupError:
        return None


def _looks_whole(batch: Any, samples: int) -> bool:
    """Whether a field has a row for each sample, and no vector, such as that of the labels, has fewer."""
    columns = list(_columns(batch))
    has_short_vector = any(getattr(column, "ndim", None) == 1 and len(column) < samples for column in columns)
    # A list of two to four items may as well be so many views of all the samples.
    telling = [column for column in columns if type(column) is not list or samples > 4 or len(columns) > 1]
    return not has_short_vector and any(len(column) == samples for column in telling)


def _holds_all_values(batch: Any, loaded: list[Any]) -> bool:
    """Whether a tensor has every number of one of the samples' fields, once or several times, as packing gives."""
    for values in _joined_fields(loaded):
        for tensor in _tensors(batch):
            copies, rest = divmod(tensor.numel(), len(values))
            if copies and not rest and math.isclose(_total(tensor), copies * _total(values), rel_tol=1e-9):
                return True
    return False


def _joined_fields(loaded: list[Any]) -> Iterator[Tensor]:
    """All the numbers of each field that is an array in every sample, if they could tell the samples apart."""
    for field in zip(*(_nest.children_of(sample) or [sample] for sample in loaded), strict=False):
        if not all(isinstance(value, (Tensor, list)) for value in field):
            continue
        try:
            arrays = [torch.as_tensor(value) for value in field]
            values = torch.cat([array.flatten() for array in arrays])
            is_telling = all(array.ndim and array.numel() for array in arrays) and values.min() < values.max()
        except (TypeError, ValueError, RuntimeError):  # they are not plain numbers
            continue
        if is_telling:
            yield values


def _total(tensor: Tensor) -> float:
    """Of the squares, which do not cancel."""
    return tensor.detach().abs().double().square().sum().item()


def _columns(node: Any, *, is_whole_batch: bool = True) -> Iterator[Any]:
    """Every field that has a length."""
    children = None if isinstance(node, Tensor) else _nest.children_of(node)
    if children is None:
        if isinstance(node, Sized) and getattr(node, "ndim", 1) > 0 and not isinstance(node, (str, bytes, tuple)):
            yield node
    elif isinstance(node, _nest.PerSample) or (type(node) in (list, tuple) and not is_whole_batch):
        yield node
    else:
        for child in children:
            yield from _columns(child, is_whole_batch=False)


def _lengths(batch: Any) -> list[int]:
    return [len(column) for column in _columns(batch)]


def _is_made_of(collate: Callable[[Any], Any], samples: list[Any], batch: Any) -> bool:
    """Whether these samples give the same batch. Of a function that draws at random, only the lengths are compared."""
    once, twice = _tried(collate, samples), _tried(collate, samples)
    if _lengths(once) != _lengths(batch):
        return False
    first, second, original = _tensors(once), _tensors(twice), _tensors(batch)
    are_tokens = not any(tensor.is_floating_point() for tensor in original)  # only these are packed into full blocks
    return not (are_tokens and _are_equal(first, second)) or _are_equal(first, original)


def _are_equal(tensors: list[Tensor], others: list[Tensor]) -> bool:
    return len(tensors) == len(others) and all(map(torch.equal, tensors, others))


def _tried(collate: Callable[[Any], Any], samples: list[Any]) -> Any:
    try:
        return collate(samples.copy())
    except Exception:  # `default_collate`, `torch.stack` and `zip` each fail in their own way on what is left
        return None


def _matched_by_content(batch: Any, singles: dict[int, Any]) -> list[int] | None:
    """The place of each row, if every row is exactly what one of the samples gave alone."""
    tensors = _tensors(batch)
    if len({len(tensor) for tensor in tensors}) != 1:
        return None
    unmatched = {place: _tensors(single) for place, single in singles.items()}
    places = []
    for row in range(len(tensors[0])):
        fields = [tensor[row : row + 1] for tensor in tensors]
        matches = (place for place, single in unmatched.items() if _are_equal(single, fields))
        if (place := next(matches, None)) is None:
            return None
        places.append(place)
        del unmatched[place]
    return places


def _tensors(batch: Any) -> list[Tensor]:
    return [leaf for leaf in _nest.leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim and not leaf.is_sparse]
