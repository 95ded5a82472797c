"""Concatenating the outputs of several batches into those of the whole set.

A dimension or a list holds the samples if its length follows the number of samples from batch to batch. Where all
batches are of one size, a length may equal that by chance. Then a batch of another size decides.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch

from treadle._nest.samples import ARRAYS, LIST_REMEDY, are_alike, holds_samples, is_batched, is_plain_list, num_samples
from treadle._nest.tree import PerSample, children_of, leaves, rebuild
from treadle.errors import DataError

OutputProber = Callable[[], tuple[Any, int] | None]
"""Returns the output for a batch of another size, and that size; or None if there can be no such batch."""

Array = torch.Tensor | np.ndarray

KeyPath = tuple[object, ...]
"""The keys, field names and indices that lead to a node of a nest."""


def concatenate(
    nests: Sequence[object],
    sizes: Sequence[int] | None = None,
    order: list[int] | None = None,
    *,
    probe: OutputProber | None = None,
    name: str = "output",
) -> Any:
    """Join the nests of several batches into one.

    Lists with an item per sample, and tensors of unlike shapes, become a `PerSample`.

    Args:
        nests: each batch's output.
        sizes: each batch's number of samples. Without them, tensors are joined along dimension 0.
        order: the indices that put the joined samples in data set order.
        probe: is called at most once, and only if the batches leave a doubt about where the samples lie.
        name: what an error calls the nest.
    """
    return _Joiner(nests, sizes, order, probe, name).join(nests, ())


class _Joiner:
    """Joins nests node by node. Each method takes the node at `path` from every batch."""

    def __init__(
        self,
        nests: Sequence[object],
        sizes: Sequence[int] | None,
        order: list[int] | None,
        probe: OutputProber | None,
        name: str,
    ) -> None:
        self._nests = nests
        self._sizes = sizes
        self._order = order
        self._probe = probe
        self._name = name
        self._has_one_size = sizes is None or len(set(sizes)) == 1
        self._has_nothing_to_join = len(nests) == 1 and order is None

    def join(self, nodes: Sequence[Any], path: KeyPath) -> object:
        if all(isinstance(node, ARRAYS) for node in nodes):
            return self._join_arrays(nodes, path)
        if all(isinstance(node, PerSample) or is_plain_list(node) for node in nodes):
            return self._join_lists(nodes, path)
        if all(node is None for node in nodes):
            return None
        if all(children_of(node) is None and not isinstance(node, ARRAYS) for node in nodes):
            is_per_sample = self._sizes is not None and set(self._sizes) == {1}
            return self._in_order(nodes) if is_per_sample else list(nodes)
        return self._join_fields(nodes, path)

    def _join_fields(self, nodes: Sequence[object], path: KeyPath) -> object:
        """Join containers that have the same keys, key by key."""
        fields_by_batch: list[dict[object, object]] = []
        for node in nodes:
            fields = _fields_by_key(node)
            if fields is None or (fields_by_batch and fields.keys() != fields_by_batch[0].keys()):
                raise self._unlike_fields_error(nodes, node, path)
            fields_by_batch.append(fields)
        # Batches that came through a checkpoint have lost their class.
        template = next((node for node in nodes if type(node) not in (tuple, list, dict)), nodes[0])
        children = []
        for key in _fields_by_key(template) or ():
            children.append(self.join([fields[key] for fields in fields_by_batch], (*path, key)))
        return rebuild(template, children)

    def _join_lists(self, lists: Sequence[Sequence[object]], path: KeyPath) -> object:
        """Join lists that hold an item per sample, or packed items, or fields."""
        lengths = [len(items) for items in lists]
        sizes = self._sizes or self._counted_sizes
        if any(isinstance(items, PerSample) for items in lists):
            self._require_item_per_sample(lengths, path)
            return self._in_order(_flatten(lists))
        if sizes is not None and lengths == list(sizes) and self._hold_samples(lists, sizes, path):
            return self._in_order(_flatten(lists))
        if len(set(lengths)) > 1 or self._are_packed(lists, path):
            self._refuse_to_reorder(path)
            return _flatten(lists)
        if sizes is None and len(lists) > 1 and type(lists[0]) is list and lists[0]:
            raise self._error(path, f"is a list, in a batch whose size is not known. {LIST_REMEDY}")
        return self._join_fields(lists, path)

    def _require_item_per_sample(self, lengths: Sequence[int], path: KeyPath) -> None:
        if self._sizes is None:
            return
        for length, size in zip(lengths, self._sizes, strict=True):
            if length != size:
                raise self._error(path, f"is a PerSample of {length} items, but its batch has {size} samples.")

    def _are_packed(self, lists: Sequence[Sequence[object]], path: KeyPath) -> bool:
        """Return whether the lists' common length would change with the batch, as with two crops of each image."""
        first = lists[0]
        if first and all(map(_is_list_of_values, lists)):
            return True
        if not first or type(first) is not list or not self._has_one_size or not are_alike(first):
            return False
        size = self._sizes[0] if self._sizes else 0
        has_fields = size > 0 and all(is_batched(item, size) for item in first)
        if self._has_nothing_to_join or (has_fields and (size == 1 or len(first) % size)):
            return False
        probed, _ = self._probed(path)
        if isinstance(probed, list):
            return len(probed) != len(first)
        return not has_fields and isinstance(first[0], Mapping)

    def _hold_samples(self, lists: Sequence[Sequence[object]], sizes: Sequence[int], path: KeyPath) -> bool:
        """Return whether lists that are each as long as their batch have an item per sample, and not fields."""
        if len(set(sizes)) > 1 or all(isinstance(item, str) for items in lists for item in items):
            return True
        per_sample_answers = {holds_samples(items, sizes[0]) for items in lists}
        if self._has_nothing_to_join:
            return per_sample_answers == {True}
        probed, size = self._probed(path)
        if isinstance(probed, (list, tuple)):
            return len(probed) == size
        if all(map(_is_list_of_values, lists)):
            return True
        if per_sample_answers == {None}:
            raise self._error(
                path, f"is a list of {sizes[0]} items with {sizes[0]} rows each, in batches of that size. {LIST_REMEDY}"
            )
        return False not in per_sample_answers

    def _join_arrays(self, arrays: Sequence[Any], path: KeyPath) -> object:
        is_numpy = isinstance(arrays[0], np.ndarray)
        if not any(array.ndim for array in arrays):  # a value for each batch
            values = np.stack(arrays) if is_numpy else torch.stack(list(arrays))
            return values[self._order] if self._order and len(self._order) == len(values) else values
        axis = self._sample_axis(arrays, path)
        if axis is None:  # packed rows, such as tokens or nodes
            self._refuse_to_reorder(path)
        has_samples = axis is not None
        axis = axis or 0
        leading = (slice(None),) * axis  # indexes the dimensions before the samples'
        ndim = max(array.ndim for array in arrays)
        # A batch of one sample may have lost that dimension to `squeeze()`.
        arrays = [array[(*leading, None)] if array.ndim == ndim - 1 else array for array in arrays]
        sample_shapes = {(*array.shape[:axis], *array.shape[axis + 1 :]) for array in arrays}
        if len(sample_shapes) > 1:
            rows = [array[(*leading, row)] for array in arrays for row in range(array.shape[axis])]
            return self._in_order(rows) if has_samples else rows
        joined: Any = np.concatenate(arrays, axis) if is_numpy else torch.cat(arrays, axis)
        return joined if self._order is None else joined[(*leading, self._order)]

    def _sample_axis(self, arrays: Sequence[Array], path: KeyPath) -> int | None:
        """Return the dimension that holds the samples, or None if the rows are packed."""
        if self._sizes is None or self._has_nothing_to_join:
            return 0
        axes = _axes_that_follow(arrays, self._sizes)
        if self._has_one_size and axes and (axes != [0] or self._order is not None):
            probed, size = self._probed(path)
            if isinstance(probed, ARRAYS):
                return self._axis_by_probe(arrays, axes, probed, size)
            if axes[0] != 0 and self._shares_rows(arrays):
                return None
            if axes[0] != 0:
                raise self._error(
                    path,
                    f"has the shape {tuple(arrays[0].shape)} in a batch of {self._sizes[0]} samples, so dimension "
                    f"{axes[0]} may or may not hold them. Put the samples first, or return "
                    "treadle.PerSample(items) with an item for each sample.",
                )
        return axes[0] if axes else None

    @staticmethod
    def _axis_by_probe(arrays: Sequence[Array], axes: list[int], probed: Array, size: int) -> int | None:
        """Return the first of `axes` that also follows the size of the probe's batch."""
        if probed.ndim != arrays[0].ndim:  # squeezed, as one of the two batches has a single sample
            return 0 if 0 in axes else None
        return next((axis for axis in axes if probed.shape[axis] == size), None)

    def _shares_rows(self, arrays: Sequence[Array]) -> bool:
        """Return whether another field is a vector with the same rows, as the labels of flattened tokens are."""
        for array, nest in zip(arrays, self._nests, strict=True):
            others = [leaf for leaf in leaves(nest) if isinstance(leaf, ARRAYS) and leaf is not array]
            if not any(other.shape == array.shape[:1] for other in others):
                return False
        return True

    @cached_property
    def _counted_sizes(self) -> list[int] | None:
        """The batches' sizes as their contents show them, if they do."""
        with suppress(DataError):
            return [num_samples(nest) for nest in self._nests]
        return None

    @cached_property
    def _probe_result(self) -> tuple[object, int]:
        result = self._probe() if self._probe else None
        return result or (None, 0)

    def _probed(self, path: KeyPath) -> tuple[object, int]:
        """Return what lies at `path` for a batch of another size, if anything; and that size."""
        node, size = self._probe_result
        for key in path:
            node = (_fields_by_key(node) or {}).get(key)
        return node, size

    def _in_order(self, items: Sequence[object]) -> PerSample:
        return PerSample(items if self._order is None else [items[index] for index in self._order])

    def _refuse_to_reorder(self, path: KeyPath) -> None:
        if self._order is not None:
            raise self._error(
                path,
                "has no row for each sample, so it cannot be put in data set order. Return treadle.PerSample(items) "
                "with an item for each sample, or use a loader that goes in order.",
            )

    def _unlike_fields_error(self, nodes: Sequence[object], odd_node: object, path: KeyPath) -> DataError:
        if odd_node is nodes[0]:  # the first is a leaf, so name a batch that has something else
            odd_node = next(node for node in nodes if type(node) is not type(nodes[0]))
        return self._error(
            path,
            f"is {_describe(nodes[0])} in one batch and {_describe(odd_node)} in another. Give every batch the "
            "same fields, or return treadle.PerSample(items), whose items may differ.",
        )

    def _error(self, path: KeyPath, problem: str) -> DataError:
        where = self._name + "".join(f"[{key!r}]" for key in path)
        return DataError(f"Cannot join the batches: {where} {problem}")


def _axes_that_follow(arrays: Sequence[Array], sizes: Sequence[int]) -> list[int]:
    """Return the dimensions whose length is the batch size in every batch. A single sample's may be squeezed away."""
    ndim = max(array.ndim for array in arrays)
    pairs = [(array, size) for array, size in zip(arrays, sizes, strict=True) if size > 1 or array.ndim == ndim]
    return [axis for axis in range(ndim) if all(array.shape[axis : axis + 1] == (size,) for array, size in pairs)]


def _flatten(lists: Sequence[Sequence[object]]) -> list[object]:
    return [item for items in lists for item in items]


def _fields_by_key(node: object) -> dict[object, object] | None:
    """Return a container's children by key, field name or index. A leaf has None."""
    children = children_of(node)
    if children is None:
        return None
    if isinstance(node, Mapping):
        return dict(node)
    if dataclasses.is_dataclass(node):
        return {field.name: child for field, child in zip(dataclasses.fields(node), children, strict=True)}
    return dict(enumerate(children))


def _is_list_of_values(items: object) -> bool:
    """Return whether it holds only texts or numbers, or is what a tensor's `tolist` gives."""
    return type(items) is list and (all(isinstance(item, str) for item in items) or _are_numbers(items))


def _are_numbers(node: object) -> bool:
    return all(map(_are_numbers, node)) if type(node) is list else isinstance(node, (int, float))


def _describe(node: object) -> str:
    fields = _fields_by_key(node)
    description = "None" if node is None else f"a {type(node).__name__}"
    return description if fields is None else f"{description} with the fields {list(fields)}"
