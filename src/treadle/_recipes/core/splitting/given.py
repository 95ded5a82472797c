"""Checking the split that the data has, and leaving out what would flatter its scores."""

from treadle._recipes.core.splits import SPLIT_NAMES
from treadle._recipes.core.splitting.draft import Draft
from treadle._recipes.core.wording import brief_list
from treadle.errors import DataError


def check_shared_groups(draft: Draft) -> None:
    """Refuse a training group that the data also has in val or test."""
    if not draft.has_groups:
        return
    for one, other in (("train", "test"), ("train", "val"), ("val", "test")):
        if not (shared := draft.groups(one) & draft.groups(other)):
            continue
        names = brief_list(sorted(shared))
        text = f"{len(shared):,} of the {draft.terms.groups} in {other} are also in {one}: {names}."
        if one == "train" and not draft.settings.shared_groups:
            raise DataError(
                f"{text} The score would not hold for new {draft.terms.groups}. Put each in one split, or give "
                f"shared_groups=true if that is the score you want. {draft.terms.group_remedy}".strip()
            )
        draft.findings.append(f"{text} The {other} score may not hold for new {draft.terms.groups}.")


def leave_out_parents_training(draft: Draft) -> None:
    """Leave out what the data calls val or test, if the parent was trained on it or on its group."""
    for split in ("val", "test"):
        if trained := [index for index in draft.members(split) if draft.items[index].earlier_split == "train"]:
            draft.findings.append(
                f"{len(trained):,} {split} {draft.terms.samples} are left out, since the parent run was trained on "
                f"them or on their {draft.terms.groups}: {draft.first_names(trained)}."
            )
            draft.leave_out(trained)


def leave_out_copies(draft: Draft) -> None:
    """Keep a sample that is in several splits only in the last of train, val and test."""
    remedy = " If they only look alike, give copies=exact." if draft.settings.copies == "near" else ""
    kept_of_set: dict[int, int] = {}
    for split in SPLIT_NAMES:
        kept_of_set |= {draft.copies[index]: index for index in reversed(draft.members(split))}
    for split in ("train", "val"):
        members = draft.members(split)
        twins = {index: kept_of_set[draft.copies[index]] for index in members}
        twins = {index: twin for index, twin in twins.items() if draft.splits[twin] != split}
        if not twins:
            continue
        pairs = brief_list((f"{draft.items[index].name} of {draft.items[twins[index]].name}" for index in twins), 3)
        if split == "train" and len(twins) == len(members):
            raise DataError(
                f"All the training {draft.terms.samples} are copies of val or test {draft.terms.samples}: {pairs}. "
                "Give those splits data of their own, or give copies=ignore to score on the training data."
                f"{remedy}"
            )
        later = "val or test" if split == "train" else "test"
        draft.findings.append(
            f"{len(twins):,} {split} {draft.terms.samples} are copies or near copies of {later} "
            f"{draft.terms.samples}, and are left out: {pairs}.{remedy}"
        )
        draft.leave_out(twins)


def leave_out_test(draft: Draft) -> None:
    """The data's own test split is in no fold. It is for the folds' models together."""
    draft.leave_out(draft.members("test"))
