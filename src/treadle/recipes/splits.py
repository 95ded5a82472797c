"""The names of splits, and for a recipe with `CustomSplits`, holding out whole groups and copies."""

from treadle._recipes.core.digests import digest
from treadle._recipes.core.split_names import split_named_in
from treadle._recipes.core.splits import SPLIT_NAMES, SPLIT_OF_WORD, split_to_score, uses_all_folds
from treadle._recipes.core.splitting import (
    ScoringCandidate,
    SplitItem,
    SplitTerms,
    clusters_of,
    copy_sets,
    facts_of_earlier_run,
    split_items,
    untrained_indices,
)

__all__ = [
    "SPLIT_NAMES",
    "SPLIT_OF_WORD",
    "ScoringCandidate",
    "SplitItem",
    "SplitTerms",
    "clusters_of",
    "copy_sets",
    "digest",
    "facts_of_earlier_run",
    "split_items",
    "split_named_in",
    "split_to_score",
    "untrained_indices",
    "uses_all_folds",
]
