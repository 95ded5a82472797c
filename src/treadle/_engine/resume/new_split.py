"""Refusing a branch whose data was split anew, so that validation would score what the parent was trained on."""

from pathlib import Path

from treadle._data.fingerprints.subsets import are_different_subsets
from treadle._engine.plan import FitPlan
from treadle._engine.resume.signature import StoredSignature, data_set_key
from treadle.errors import SettingError


def refuse_new_split(plan: FitPlan, parent_signature: StoredSignature, parent: Path) -> None:
    """Raise if the training set and a validation set are both other `Subset`s than the parent's."""
    resplit = []
    for name, feed in plan.feeds.items():
        parent_description = parent_signature["fixed"].get(data_set_key(name), "")
        if are_different_subsets(parent_description, str(feed.describe()["data set"])):
            resplit.append(name)
    if "train" in resplit and len(resplit) > 1 and not plan.accept_changes:
        raise SettingError(
            f"The sets {' and '.join(map(repr, resplit))} are other Subsets than in {parent}, so validation may score "
            "samples that the parent was trained on. Keep the parent's split, and add new data to the training set "
            "alone. If the parent has seen none of the validation samples, pass accept_changes=True."
        )
