"""Choosing whole clusters of samples to hold out."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence

from treadle._recipes.image.samples import digest


def by_class(clusters: Mapping[str, Sequence[Hashable]], share: float, seed: int) -> list[str]:
    """Clusters that hold `share` of each class, and never all of one. `clusters` has their members' classes."""
    left = Counter(label for labels in clusters.values() for label in labels)
    wanted = Counter({label: math.ceil(share * count - 1e-9) for label, count in left.items()})
    held = []
    for cluster in _shuffled(clusters, seed):
        counts = Counter(clusters[cluster])
        is_wanted = wanted[counts.most_common(1)[0][0]] > 0
        if is_wanted and all(left[label] > count for label, count in counts.items()):
            held.append(cluster)
            left.subtract(counts)
            wanted.subtract(counts)
    return held


def by_size(sizes: Mapping[str, int], wanted: float, seed: int, *, fewest: int, most: int) -> list[str]:
    """From `fewest` to `most` clusters that hold about `wanted` samples."""
    order = _shuffled(sizes, seed)
    held: list[str] = []
    passed_over = []
    for cluster in order:
        if len(held) < most and wanted > sizes[cluster] / 2:
            held.append(cluster)
            wanted -= sizes[cluster]
        else:  # it would overshoot by much
            passed_over.append(cluster)
    passed_over.sort(key=lambda cluster: abs(sizes[cluster] - fewest))
    return held + passed_over[: max(min(fewest, most) - len(held), 0)]


def _shuffled(clusters: Iterable[str], seed: int) -> list[str]:
    return sorted(clusters, key=lambda name: digest((seed, name)))
