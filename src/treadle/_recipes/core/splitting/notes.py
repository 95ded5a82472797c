"""The findings about a finished split."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from treadle._recipes.core.splitting.draft import Draft
from treadle._recipes.core.wording import brief_list

FEW_GROUPS = 5


def note_earlier_training(draft: Draft) -> None:
    for split in ("val", "test"):
        if count := sum(draft.items[index].earlier_split == "train" for index in draft.members(split)):
            draft.findings.append(
                f"The run in init_from was trained on {count:,} of the {split} {draft.terms.samples}, so the "
                f"{split} score is optimistic."
            )


def note_conflicting_labels(draft: Draft) -> None:
    examples: dict[int, dict[Hashable, str]] = defaultdict(dict)  # for each set of copies, a name for each class
    for item, first in zip(draft.items, draft.copies, strict=True):
        examples[first].setdefault(item.stratum, item.name)
    if conflicts := [" and ".join(list(names.values())[:2]) for names in examples.values() if len(names) > 1]:
        draft.findings.append(
            f"{len(conflicts):,} set(s) of copies or near copies have different labels: {brief_list(conflicts, 3)}."
        )


def note_parted_look_alikes(draft: Draft, look_alikes: Sequence[Sequence[int]]) -> None:
    """Name the held-out samples that look like training ones, unless their groups tell them apart."""
    trained_groups = draft.groups("train")
    doubtful = set()
    for members in look_alikes:
        if not any(draft.splits[index] == "train" for index in members):
            continue
        for index in members:
            group = draft.items[index].group
            if draft.splits[index] in ("val", "test") and (group is None or group in trained_groups):
                doubtful.add(index)
    if doubtful:
        draft.findings.append(
            f"{len(doubtful):,} val or test {draft.terms.samples} look much like many training ones, as from a "
            f"fixed camera or a video: {draft.first_names(sorted(doubtful))}. Near "
            "copies cannot all be told among such. If they show the same subjects, give each subject a group."
        )


def note_few_groups(draft: Draft) -> None:
    trained = draft.groups("train")
    for split in ("val",) if draft.settings.folds else ("val", "test"):  # the folds are scored together
        groups = draft.groups(split)
        is_whole = not groups & trained and all(draft.items[index].group for index in draft.members(split))
        if len(trained) > 1 and is_whole and 0 < len(groups) < FEW_GROUPS:
            draft.findings.append(
                f"The {split} split has only {len(groups)} of the {draft.terms.groups}: {brief_list(sorted(groups))}. "
                "Others may score differently."
            )
