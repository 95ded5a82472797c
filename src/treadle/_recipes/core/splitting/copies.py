"""Sets of samples that are copies, or near copies, of each other."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from treadle._vision.neighbours import NearCopies, Pair, is_chain

FindNearCopies = Callable[[Sequence[int]], NearCopies]
"""Given the indices of distinct samples, the near copies among them, as positions in that sequence."""


class Copies(NamedTuple):
    """Indices of samples."""

    firsts: list[int]
    """For each sample, the first sample that it is a copy of, or else itself."""
    look_alikes: Sequence[Sequence[int]] = ()
    """Large sets of similar samples that are not taken for copies, though some may be."""
    chain_links: Sequence[Pair] = ()
    """The near copies within chains, which `firsts` does not join."""
    possible_bursts: Sequence[Sequence[int]] = ()
    """Sets of shots that match as those of a burst do, but perhaps by chance."""
    near_pairs: Sequence[Pair] = ()
    scenes: Sequence[Sequence[int]] = ()
    """All the large sets of similar samples."""


def find_copies(digests: Sequence[Hashable], find_near: FindNearCopies, mode: str) -> Copies:
    """Sort samples into sets of copies.

    Args:
        digests: for each sample, a value that is equal for exact copies.
        find_near: finds the near copies.
        mode: the setting `copies`.
    """
    if mode == "ignore":
        return Copies(list(range(len(digests))))
    first_with_digest: dict[Hashable, int] = {}
    exact = [first_with_digest.setdefault(digest, index) for index, digest in enumerate(digests)]
    distinct = list(first_with_digest.values())
    if mode == "exact" or len(distinct) < 2:
        return Copies(exact)

    near = find_near(distinct)
    components = defaultdict(list)
    for index, component in zip(distinct, lowest_linked_indices(len(distinct), near.pairs), strict=True):
        components[component].append(index)
    look_alikes, possible_bursts, scenes = (
        [[distinct[position] for position in positions] for positions in sets]
        for sets in (near.look_alikes, near.possible_bursts, near.scenes)
    )
    first_of: dict[int, int] = {}
    for members in components.values():
        # Steps of a slow change, as through a video, chain up. The two ends of such a chain are no copies.
        if is_chain(len(members), len(distinct)):
            look_alikes.append(members)
        else:
            first_of |= dict.fromkeys(members, members[0])
    pairs = [(distinct[one], distinct[other]) for one, other in near.pairs]
    chain_links = [pair for pair in pairs if pair[0] not in first_of]
    firsts = [first_of.get(index, index) for index in exact]
    return Copies(firsts, look_alikes, chain_links, possible_bursts, pairs, scenes)


def copy_sets(digests: Sequence[Hashable], near_pairs: Callable[[Sequence[int]], list[Pair]], mode: str) -> list[int]:
    """Return for each sample the index of the first sample that it is a copy of, or else its own.

    Args:
        digests: For each sample, a value that is equal for exact copies.
        near_pairs: Takes the indices of distinct samples, and returns the near copies as pairs of positions there.
        mode: The setting `copies`.
    """
    return find_copies(digests, lambda indices: NearCopies(near_pairs(indices)), mode).firsts


def lowest_linked_indices(count: int, pairs: Iterable[tuple[int, int]]) -> list[int]:
    """Return for each of `count` things the lowest index that the `pairs` link it to."""
    ends = np.array(list(pairs), np.int64).reshape(-1, 2).T
    graph = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), shape=(count, count))
    components = connected_components(graph, directed=False)[1]
    return np.unique(components, return_index=True)[1][components].tolist()
