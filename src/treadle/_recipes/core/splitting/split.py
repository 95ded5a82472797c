"""Putting each sample in a split: the steps, in their order."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from treadle._recipes.core.settings import Settings
from treadle._recipes.core.splits import shares_to_hold_out
from treadle._recipes.core.splitting import given, holding_out, notes
from treadle._recipes.core.splitting.copies import Copies
from treadle._recipes.core.splitting.draft import Draft
from treadle._recipes.core.splitting.items import SplitItem, SplitTerms
from treadle._recipes.core.splitting.videos import VideoSplitter
from treadle._vision.frame_sequences import Videos


@dataclass
class Split:
    """The result of `split_items`."""

    splits: list[str | None]
    """For each item. `None` marks one that is left out."""
    findings: list[str] = field(default_factory=list)


def split_items(items: Sequence[SplitItem], copies: Sequence[int], settings: Settings, terms: SplitTerms) -> Split:
    """Put each item in a split, keeping groups and copies together.

    The result has `splits`, where `None` marks an item that is left out, and the `findings` to pass to `add_finding`.
    With the setting `folds`, `test` is the fold that is held out. The data's own val split joins train, and its own
    test split is left out.

    Args:
        items: One for each sample.
        copies: The result of `copy_sets`.
        settings: The recipe's settings, with the shares to hold out.
        terms: What messages call the samples and groups.
    """
    return split_with_copies(items, Copies(list(copies)), settings, terms)


def split_with_copies(
    items: Sequence[SplitItem], copies: Copies, settings: Settings, terms: SplitTerms, videos: Videos | None = None
) -> Split:
    """Do as `split_items` does, given all that `find_copies` has found, and the frames among the items."""
    draft = Draft(items, copies.firsts, settings, terms)
    frames = videos.frames if videos else {}
    footage = VideoSplitter(draft, videos) if videos and frames else None
    given.check_shared_groups(draft)
    if footage:
        footage.leave_out_scored_clips()
    if draft.is_branch:
        given.leave_out_parents_training(draft)
    given.leave_out_copies(draft)
    shares = shares_to_hold_out(set(draft.splits), settings)
    if copies.possible_bursts and shares:
        holding_out.tie_possible_bursts(draft, _without(frames, copies.possible_bursts))
    if settings.folds:
        shares.pop("test", None)
        given.leave_out_test(draft)
        if not draft.is_branch:  # which keeps its parent's fold
            if footage:
                footage.tie(1 / settings.folds, fewest_stretches=settings.folds)
            holding_out.hold_out_fold(draft, settings.folds, settings.fold or 1)
    if draft.members("train"):
        if footage:
            footage.hold_out(shares)
            footage.leave_out_borders()
        else:
            holding_out.hold_out(draft, holding_out.keep_earlier_splits(draft, shares))
        notes.note_earlier_training(draft)
    notes.note_conflicting_labels(draft)
    notes.note_parted_look_alikes(draft, _without(frames, copies.look_alikes))
    notes.note_few_groups(draft)
    return Split(draft.splits, draft.findings)


def _without(frames: Collection[int], sets: Sequence[Sequence[int]]) -> list[list[int]]:
    return [[index for index in members if index not in frames] for members in sets]


def with_parents_groups(items: Sequence[SplitItem], trained: Collection[str], settings: Settings) -> list[SplitItem]:
    """In a branch, count a new sample as trained on if its group is among the parent's `trained` groups."""
    if not settings.from_checkpoint or settings.shared_groups:
        return list(items)
    return [
        item._replace(earlier_split="train") if item.earlier_split is None and item.group in trained else item
        for item in items
    ]
