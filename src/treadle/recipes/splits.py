"""Helpers for a recipe with `CustomSplits`: holding out whole groups and copies, and recognising a run's data."""

from treadle._recipes.core.digests import digest
from treadle._recipes.core.splits import (
    SPLIT_NAMES,
    SPLIT_OF_WORD,
    has_most_probes,
    probe_samples_among,
    shares_to_hold_out,
    split_named_in,
    split_to_score,
)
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
from treadle._recipes.core.splitting.copies import lowest_linked_indices
from treadle._recipes.image.manifest import Manifest
from treadle._run.metadata import read_metadata

__all__ = [
    "SPLIT_NAMES",
    "SPLIT_OF_WORD",
    "Manifest",
    "ScoringCandidate",
    "SplitItem",
    "SplitTerms",
    "clusters_of",
    "copy_sets",
    "digest",
    "facts_of_earlier_run",
    "has_most_probes",
    "lowest_linked_indices",
    "probe_samples_among",
    "read_metadata",
    "shares_to_hold_out",
    "split_items",
    "split_named_in",
    "split_to_score",
    "untrained_indices",
]
