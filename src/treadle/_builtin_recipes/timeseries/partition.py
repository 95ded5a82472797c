"""Each subject's split: when a run starts, when it resumes, and when it scores some data."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from treadle.errors import DataError
from treadle.recipes.splits import (
    ScoringCandidate,
    SplitItem,
    SplitTerms,
    clusters_of,
    split_items,
    split_to_score,
    untrained_indices,
    uses_all_folds,
)

from .cohort import Cohort
from .facts import TimeseriesFacts
from .manifest import RecognisedSubjects, copies_among, earlier_run_facts, recognise, with_earlier_runs
from .records import Records
from .settings import TimeseriesSettings
from .signatures import learn_scales, signatures_of


class Partition(NamedTuple):
    splits: Sequence[str | None]
    """For each subject of the cohort. `None` marks one that is left out."""
    clusters: Mapping[str, str]
    """By name, for the held-out subjects that are not independent of all others."""


def new_partition(
    records: Records,
    cohort: Cohort,
    copies: Sequence[int],
    settings: TimeseriesSettings,
    note_finding: Callable[[str], None],
) -> Partition:
    items = _items(records, cohort)
    if earlier := earlier_run_facts(settings):
        if settings.from_checkpoint:
            splits = _splits_in_parent(records, cohort, earlier, settings)
        else:
            known = recognise(records, earlier, settings.copies)
            splits = [known.by_name[place] or known.by_copy[place] for place in cohort.indices]
        items = [item._replace(earlier_split=split) for item, split in zip(items, splits, strict=True)]
    remedy = f"The groups are those of {records.group}; exclude={records.group!r} passes over it."
    terms = SplitTerms("subjects", group_remedy="" if settings.group_column() or not records.group else remedy)
    split = split_items(items, copies, settings, terms)
    for finding in split.findings:
        note_finding(finding)
    return Partition(split.splits, clusters_of(items, copies, split.splits, is_fold=bool(settings.folds)))


def _splits_in_parent(
    records: Records, cohort: Cohort, parent: TimeseriesFacts, settings: TimeseriesSettings
) -> list[str | None]:
    """Return the split that each subject had in a branch's parent. One of a trained group counts as trained on."""
    copies = "exact" if settings.copies == "ignore" else settings.copies
    known = with_earlier_runs(recognise(records, parent, copies), records, parent, copies)
    splits: list[str | None] = []
    for place in cohort.indices:
        by_group = None if settings.shared_groups else known.by_group[place]
        if known.by_exact_copy[place] == "train":
            splits.append("train")
        else:
            splits.append(known.by_name[place] or known.by_copy[place] or by_group)
    return splits


def stored_partition(
    records: Records, cohort: Cohort, facts: TimeseriesFacts, settings: TimeseriesSettings
) -> Partition:
    """Other subjects than the run began with change a data set's fingerprint, which the Trainer refuses."""
    stored = facts["held_out"] | dict.fromkeys(facts["left_out"])
    splits = [stored.get(item.name, _split_if_not_held_out(item, settings)) for item in _items(records, cohort)]
    return Partition(splits, facts["clusters"] or {})


def _split_if_not_held_out(item: SplitItem, settings: TimeseriesSettings) -> str | None:
    """In a fold, the data's own val split is trained on, and its own test split is left out."""
    if settings.folds:
        return None if item.split == "test" else "train"
    return item.split or "train"


def partition_to_score(
    records: Records,
    cohort: Cohort,
    known: RecognisedSubjects,
    asked: str | None,
    *,
    facts: TimeseriesFacts,
    settings: TimeseriesSettings,
    data: str,
    note_finding: Callable[[str], None],
) -> tuple[str, Partition]:
    """The split to score, and a partition in which only the subjects to score have one."""
    items = _items(records, cohort)
    splits = [item.split for item in items]
    has_stored_splits = known.is_own_data and not uses_all_folds(settings)
    if has_stored_splits:  # subjects may have come and gone, but those that were held out still are
        splits = [
            known.by_name[place] or _split_if_not_held_out(item, settings)
            for place, item in zip(cohort.indices, items, strict=True)
        ]
    elif any(splits):
        splits = [split or "train" for split in splits]
    split = split_to_score(asked, set(splits), data)
    chosen = [index for index, name in enumerate(splits) if name == split]
    if has_stored_splits and split == "train":
        if asked is None:
            raise DataError(f"{data} has none of the subjects that the run held out. Give --split train to score it.")
    else:
        chosen = _without_trained(
            chosen, records, cohort, known, data, note_finding, all_folds=uses_all_folds(settings)
        )
    scored: list[str | None] = [None] * len(items)
    for index in chosen:
        scored[index] = "test"
    are_all_held_out = has_stored_splits and all(known.by_name[cohort.indices[index]] for index in chosen)
    if facts["clusters"] is not None and are_all_held_out:
        return split or "all", Partition(scored, facts["clusters"])
    copies = copies_among(signatures_of(records, learn_scales(records))[cohort.indices], settings.copies)
    return split or "all", Partition(scored, clusters_of(items, copies, scored))


def _without_trained(
    chosen: Sequence[int],
    records: Records,
    cohort: Cohort,
    known: RecognisedSubjects,
    data: str,
    note_finding: Callable[[str], None],
    *,
    all_folds: bool,
) -> list[int]:
    groups = records.groups()
    candidates = []
    for place in (cohort.indices[index] for index in chosen):
        is_held_out = known.by_name[place] is not None  # it was told from the near copies when the run began
        copy_of = known.by_exact_copy[place] if is_held_out else known.by_copy[place]
        if all_folds and known.by_name[place]:
            copy_of = known.by_name[place]
        trained_group = groups[place] if known.by_group[place] == "train" else None
        candidates.append(ScoringCandidate(records.subjects[place], copy_of, trained_group, is_held_out))
    kept = untrained_indices(candidates, SplitTerms("subjects"), data, note_finding, all_folds=all_folds)
    return [chosen[index] for index in kept]


def _items(records: Records, cohort: Cohort) -> list[SplitItem]:
    given = records.fields.get("split") or [None] * len(records.subjects)
    groups = records.groups()
    if len(set(groups)) == len(groups):  # only another name for the subjects
        groups = [None] * len(groups)
    strata = cohort.targets.tolist() if cohort.classes else np.zeros(len(cohort.indices), int).tolist()
    return [
        SplitItem(records.subjects[place], given[place], groups[place], stratum)
        for place, stratum in zip(cohort.indices, strata, strict=True)
    ]
