"""The train, val and test split of every recipe. Copies, near copies and groups stay on one side of it."""

from treadle._recipes.core.splitting.copies import Copies, copy_sets, find_copies
from treadle._recipes.core.splitting.earlier import facts_of_earlier_run
from treadle._recipes.core.splitting.items import SplitItem, SplitTerms, clusters_of
from treadle._recipes.core.splitting.scoring import ScoringCandidate, untrained_indices
from treadle._recipes.core.splitting.split import Split, split_items, split_with_copies, with_parents_groups

__all__ = [
    "Copies",
    "ScoringCandidate",
    "Split",
    "SplitItem",
    "SplitTerms",
    "clusters_of",
    "copy_sets",
    "facts_of_earlier_run",
    "find_copies",
    "split_items",
    "split_with_copies",
    "untrained_indices",
    "with_parents_groups",
]
