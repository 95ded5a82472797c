"""Which samples of a pass are not independent of each other, by the data set's `sample_group(index)`."""

import bisect
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from treadle._data.batch import Batch, MicroBatch
from treadle.errors import DataError


class SampleIndices(NamedTuple):
    """The data set's indices of a micro-batch's samples."""

    num_samples: int
    indices: Sequence[Any]
    are_aligned: bool
    """Whether there is an index for each sample, in order. If not, any sample may have any of the indices."""

    @classmethod
    def from_micro_batch(cls, batch: Batch, micro_batch: MicroBatch) -> "SampleIndices":
        num_samples = micro_batch.samples
        positions = micro_batch.sample_positions()
        indices = list(batch.indices)
        if len(indices) == 1 and isinstance(indices[0], list):  # the data set is asked for whole batches
            is_whole_batch = len(indices[0]) == num_samples and not micro_batch.offset
            return cls(num_samples, indices[0], are_aligned=is_whole_batch)
        if positions and max(positions) < len(indices):
            return cls(num_samples, [indices[position] for position in positions], are_aligned=True)
        return cls(num_samples, indices, are_aligned=False)


class SampleGroups:
    """The groups of a pass, as the connected components of a graph that links the samples that belong together.

    Args:
        dataset: The data set, which may define `sample_group`.
        micro_batches: The indices of each micro-batch of the whole pass, in order.
    """

    def __init__(self, dataset: object, micro_batches: Sequence[SampleIndices]) -> None:
        self.micro_batch_sizes = [micro_batch.num_samples for micro_batch in micro_batches]
        self._links: list[tuple[int, int]] = []
        """Pairs of samples, each by its position in the pass."""
        first_sample_of_group: dict[Hashable, int] = {}
        start = 0
        for micro_batch in micro_batches:
            groups = [group_of(dataset, index) for index in micro_batch.indices]
            for position, group in enumerate(groups):
                if group is not None:
                    sample = start + position if micro_batch.are_aligned else start
                    self._links.append((first_sample_of_group.setdefault(group, sample), sample))
            if not micro_batch.are_aligned and any(group is not None for group in groups):
                self._links += _link_all(start, micro_batch.num_samples)
            start += micro_batch.num_samples

    def group_of_each_sample(self, are_pooled: Sequence[bool] = ()) -> np.ndarray:
        """Return each sample's group, from 0. `are_pooled` marks the micro-batches whose samples must stay together."""
        links = list(self._links)
        start = 0
        for size, is_pooled in zip(self.micro_batch_sizes, are_pooled, strict=False):
            if is_pooled:
                links += _link_all(start, size)
            start += size
        num_samples = sum(self.micro_batch_sizes)
        edges = np.array(links, dtype=int).reshape(-1, 2)
        graph = sparse.coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(num_samples, num_samples))
        _, components = connected_components(graph, directed=False)
        return components


def _link_all(start: int, size: int) -> list[tuple[int, int]]:
    """Return links that join `size` consecutive samples."""
    return [(start, sample) for sample in range(start, start + size)]


def group_of(dataset: Any, index: Any) -> Hashable | None:
    """Return a sample's group, looking through `Subset` and `ConcatDataset`. It is None if the sample stands alone."""
    # Asked of the type: a subclass that forwards attributes would be given an index that it has not translated.
    while isinstance(dataset, (Subset, ConcatDataset)) and not hasattr(type(dataset), "sample_group"):
        if isinstance(dataset, Subset):
            index = dataset.indices[index]
            dataset = dataset.dataset
        else:
            index = int(index) % len(dataset)
            dataset_index = bisect.bisect_right(dataset.cumulative_sizes, index)
            if dataset_index > 0:
                index -= dataset.cumulative_sizes[dataset_index - 1]
            dataset = dataset.datasets[dataset_index]
    if not hasattr(dataset, "sample_group"):
        return None
    group = _to_python_value(dataset.sample_group(index))
    try:
        hash(group)
    except TypeError:
        raise DataError(
            f"{type(dataset).__name__}.sample_group({index}) gave {group!r}. Give a text, a number, a tuple or None."
        ) from None
    return None if isinstance(group, float) and np.isnan(group) else group


def _to_python_value(group: Any) -> Any:
    """Convert tensors, arrays and lists to numbers and tuples. A tensor is hashed by identity, so would stand alone."""
    if isinstance(group, (Tensor, np.ndarray, np.generic)):
        group = group.tolist()
    return tuple(map(_to_python_value, group)) if isinstance(group, (list, tuple)) else group
