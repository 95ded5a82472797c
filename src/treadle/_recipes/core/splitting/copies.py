"""Sets of samples that are copies of each other."""

from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

NearPairs = Callable[[Sequence[int]], Iterable[tuple[int, int]]]
"""Given the indices of distinct samples, the pairs of near copies among them, as places in that sequence."""

_LONGEST_BURST, _LONGEST_BURST_SHARE = 50, 0.25


def copy_sets(digests: Sequence[Hashable], near_pairs: NearPairs | None, copies: str) -> list[int]:
    """For each sample, the index of the first sample that it is a copy of, or else its own.

    `digests` are equal for exact copies. `copies` is the setting of that name.
    """
    if copies == "ignore":
        return list(range(len(digests)))
    firsts: dict[Hashable, int] = {}
    exact = [firsts.setdefault(digest, index) for index, digest in enumerate(digests)]
    distinct = list(firsts.values())
    if copies == "exact" or near_pairs is None or len(distinct) < 2:
        return exact
    near = np.array(connected(len(distinct), near_pairs(distinct)))
    # Steps of a slow change, as through a video, chain up. The two ends of such a chain are no copies.
    is_chain = np.bincount(near)[near] > max(_LONGEST_BURST, _LONGEST_BURST_SHARE * len(distinct))
    first_of = {index: index if is_chain[place] else distinct[near[place]] for place, index in enumerate(distinct)}
    return [first_of[index] for index in exact]


def connected(count: int, pairs: Iterable[tuple[int, int]]) -> list[int]:
    """For each of `count` things, the lowest index that the `pairs` link it to."""
    ends = np.array(list(pairs), np.int64).reshape(-1, 2).T
    graph = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), shape=(count, count))
    components = connected_components(graph, directed=False)[1]
    return np.unique(components, return_index=True)[1][components].tolist()
