"""Choosing among COCO's categories. A run learns one skeleton, and does not tell categories apart."""

from collections.abc import Sequence
from pathlib import Path

from treadle.errors import DataError, SettingError
from treadle.recipes.outputs import brief_list
from treadle.recipes.tables import label_key

from .figure import KeypointLabels


def is_chosen(labels: KeypointLabels, category: str) -> bool:
    """Return whether the setting `category` takes these labels. Without figures, they would only add joints."""
    if category == "all" or not labels.category:
        return True
    if category == "auto":
        return bool(labels.figures)
    return any(label_key(name) in map(label_key, labels.category) for name in [category, *category.split(",")])


def refuse_unknown(data: Path, parts: Sequence[KeypointLabels], category: str) -> None:
    """Raise if the setting `category` names none of the data's categories."""
    named = [labels for labels in parts if labels.category]
    if category not in ("auto", "all") and not any(is_chosen(labels, category) for labels in named):
        names = list(dict.fromkeys(labels.category[0] for labels in named))
        raise SettingError(f"category={category} is none of those in {data}: {brief_list(names) or 'it has none'}.")


def refuse_several_skeletons(data: Path, parts: Sequence[KeypointLabels]) -> None:
    """Raise if categories differ in their joints. Sets of one category, such as two of people, may differ."""
    skeletons: dict[str, set[str]] = {}
    names: dict[str, str] = {}
    for labels in parts:
        if labels.category and any(figure.labelled.any() for figure in labels.figures):
            name = names.setdefault(label_key(labels.category[0]), labels.category[0])
            skeletons.setdefault(name, set()).update(labels.joints)
    if len({frozenset(joints) for joints in skeletons.values()}) > 1:
        counts = [f"{name} has {len(joints)}" for name, joints in skeletons.items()]
        raise DataError(
            f"The categories of {data} have different joints: {brief_list(counts)}. Train a run for each, as "
            f"with category={next(iter(skeletons))}, or pass category=all to take joints of one name for one joint."
        )
