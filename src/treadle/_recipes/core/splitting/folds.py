"""Dealing whole clusters of samples to the folds of a cross-validation."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from treadle._recipes.core.splitting.holdout import shuffled


def assign_folds(
    clusters: Mapping[str, Sequence[Hashable]], num_folds: int, seed: int, *, fewest: int = 1
) -> dict[str, int]:
    """Return each cluster's fold, from 1. The folds get about equal shares of every class.

    The largest clusters go first, each to the fold where it adds least to the variance of its classes' shares.

    Args:
        clusters: by each cluster's name, the classes of its members.
        num_folds: how many folds there are.
        seed: decides the order of clusters that are alike.
        fewest: the clusters that each fold needs.
    """
    totals = Counter(label for labels in clusters.values() for label in labels)
    row_of_class = {label: row for row, label in enumerate(totals)}
    class_counts = np.zeros((len(totals), num_folds), np.int64)
    sizes = np.zeros(num_folds, np.int64)
    num_clusters = np.zeros(num_folds, np.int64)

    def largest_first_by_class(name: str) -> tuple[int, int]:
        return -len(clusters[name]), row_of_class[clusters[name][0]]

    folds = {}
    for name in sorted(shuffled(clusters, seed), key=largest_first_by_class):
        counts = Counter(clusters[name])
        costs = np.zeros(num_folds)
        for label, count in counts.items():
            costs += class_counts[row_of_class[label]] * (count / totals[label] ** 2)
        fold = int(np.lexsort((sizes, costs, num_clusters >= fewest))[0])  # the last key counts first
        for label, count in counts.items():
            class_counts[row_of_class[label], fold] += count
        sizes[fold] += len(clusters[name])
        num_clusters[fold] += 1
        folds[name] = fold + 1
    return folds
