"""Choosing whole clusters of samples to hold out."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence

from treadle._recipes.core.digests import digest


def by_class(clusters: Mapping[str, Sequence[Hashable]], share: float, seed: int) -> list[str]:
    """Return clusters that hold about `share` of each class, and never all of one.

    Args:
        clusters: by each cluster's name, the classes of its members.
        share: the share to hold out.
        seed: decides which clusters.
    """
    totals = Counter(label for labels in clusters.values() for label in labels)
    targets = {label: math.ceil(share * count - 1e-9) for label, count in totals.items()}
    held_counts: Counter[Hashable] = Counter()
    held = []

    def hold_out(cluster: str) -> None:
        counts = Counter(clusters[cluster])
        if all(held_counts[label] + count < totals[label] for label, count in counts.items()):
            held.append(cluster)
            held_counts.update(counts)

    too_large = []
    for cluster in shuffled(clusters, seed):
        label, count = Counter(clusters[cluster]).most_common(1)[0]
        if held_counts[label] >= targets[label]:
            continue
        if held_counts[label] + count > 2 * targets[label]:
            too_large.append((cluster, label))
        else:
            hold_out(cluster)
    # A class that is still far short of its share takes the smallest of those, unless that would be most of the data.
    for cluster, label in sorted(too_large, key=lambda pair: len(clusters[pair[0]])):
        is_most = len(clusters[cluster]) > max(0.5, share) * totals.total()
        if held_counts[label] < targets[label] / 2 and not (is_most and held):
            hold_out(cluster)
    return held


def by_size(sizes: Mapping[str, int], wanted: float, seed: int, *, fewest: int, most: int) -> list[str]:
    """Return from `fewest` to `most` clusters that hold about `wanted` samples. `sizes` has each cluster's number."""
    held: list[str] = []
    passed_over = []
    missing = wanted
    for cluster in shuffled(sizes, seed):
        if len(held) < most and missing > sizes[cluster] / 2:
            held.append(cluster)
            missing -= sizes[cluster]
        else:  # it would overshoot by much
            passed_over.append(cluster)
    passed_over.sort(key=lambda cluster: abs(sizes[cluster] - fewest))
    # A few stray samples make no split. One more cluster joins them, unless it is most of the data.
    is_far_short = wanted - missing < wanted / 4
    if fewest and is_far_short and passed_over and sizes[passed_over[0]] <= sum(sizes.values()) / 2:
        fewest = max(fewest, len(held) + 1)
    shortfall = max(min(fewest, most) - len(held), 0)
    return held + passed_over[:shortfall]


def shuffled(clusters: Iterable[str], seed: int) -> list[str]:
    """Return the names in a random order. Adding a cluster does not change the order of the others."""
    return sorted(clusters, key=lambda name: digest((seed, name)))
