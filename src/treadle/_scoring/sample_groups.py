"""Which samples of a pass are not independent of each other, by the data set's `sample_group`."""

import bisect
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from treadle._data.batch import Batch, MicroBatch
from treadle.errors import DataError


class Origin(NamedTuple):
    """Where the samples of a micro-batch come from."""

    samples: int
    indices: Sequence[Any]
    are_matched: bool
    """Whether there is an index for each sample, in order. If not, any sample may be any of them."""

    @classmethod
    def of(cls, batch: Batch, part: MicroBatch) -> "Origin":
        places = part.places()
        indices = list(batch.indices)
        if len(indices) == 1 and isinstance(indices[0], list):  # the data set is asked for whole batches
            return cls(part.samples, indices[0], are_matched=len(indices[0]) == part.samples and not part.offset)
        if places and max(places) < len(indices):
            return cls(part.samples, [indices[place] for place in places], are_matched=True)
        return cls(part.samples, indices, are_matched=False)


class SampleGroups:
    def __init__(self, dataset: Any, origins: Sequence[Origin]) -> None:
        """`origins` are those of the whole pass, in order."""
        self.sizes = [origin.samples for origin in origins]
        self._links: list[tuple[int, int]] = []
        first_of_group: dict[Hashable, int] = {}
        start = 0
        for origin in origins:
            groups = [group_of(dataset, index) for index in origin.indices]
            for place, group in enumerate(groups):
                if group is not None:
                    sample = start + place if origin.are_matched else start
                    self._links.append((first_of_group.setdefault(group, sample), sample))
            if not origin.are_matched and any(group is not None for group in groups):
                self._links += _links_within(start, origin.samples)
            start += origin.samples

    def numbers(self, are_whole: Sequence[bool] = ()) -> np.ndarray:
        """Each sample's group, from 0. The samples of a micro-batch that is marked as whole stay together."""
        links = list(self._links)
        start = 0
        for size, is_whole in zip(self.sizes, are_whole, strict=False):
            if is_whole:
                links += _links_within(start, size)
            start += size
        count = sum(self.sizes)
        pairs = np.array(links, dtype=int).reshape(-1, 2)
        graph = sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
        return connected_components(graph, directed=False)[1]


def _links_within(start: int, size: int) -> Iterator[tuple[int, int]]:
    return ((start, sample) for sample in range(start, start + size))


def group_of(dataset: Any, index: Any) -> Hashable | None:
    """None for a sample that stands alone."""
    # Asked of the type: a subclass that forwards attributes would be given an index that it has not translated.
    while isinstance(dataset, (Subset, ConcatDataset)) and not hasattr(type(dataset), "sample_group"):
        if isinstance(dataset, Subset):
            index = dataset.indices[index]
            dataset = dataset.dataset
        else:
            index = int(index) % len(dataset)
            number = bisect.bisect_right(dataset.cumulative_sizes, index)
            index -= dataset.cumulative_sizes[number - 1] if number else 0
            dataset = dataset.datasets[number]
    if not hasattr(dataset, "sample_group"):
        return None
    group = _by_value(dataset.sample_group(index))
    try:
        hash(group)
    except TypeError:
        raise DataError(
            f"{type(dataset).__name__}.sample_group({index}) gave {group!r}. Give a text, a number, a tuple or None."
        ) from None
    return None if isinstance(group, float) and np.isnan(group) else group


def _by_value(group: Any) -> Any:
    """Tensors are hashed by identity, so that each would be a group of its own."""
    if isinstance(group, (Tensor, np.ndarray, np.generic)):
        group = group.tolist()
    return tuple(map(_by_value, group)) if isinstance(group, (list, tuple)) else group
