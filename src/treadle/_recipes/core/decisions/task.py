"""`ClassTask`, which says what a recipe classifies, and which of its classes are rare or positive."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from treadle._formats.labels import label_key
from treadle._recipes.core.wording import brief_list
from treadle.errors import SettingError, did_you_mean

_RARE_RATIO = 0.5
_POSITIVE_NAME = re.compile(r"1|y|t|yes|true|pos|positive")
_NEGATIVE_NAME = re.compile(
    r"0|-1?|n|f|false|neg|negative|normal|healthy|benign|control|good|ok|pass|background|(no|not|non|none)\b.*"
)


class ClassTask(NamedTuple):
    """What a recipe classifies.

    Args:
        classes: the names of the classes, in the order of the model's outputs.
        shares: each class's share of the training samples. By default they are taken to be equally common.
        positive: the index of the class to be found. Of two, it is by default told by their names, or is the rare one.
        multilabel: whether a sample may have any number of the classes, so that its target is a row of 0 and 1.
    """

    classes: Sequence[str]
    shares: Sequence[float] | None = None
    positive: int | None = None
    multilabel: bool = False

    def has_rare_classes(self) -> bool:
        """Return whether a class is under half as common as the commonest."""
        return any(are_rare(class_shares(self)))


def class_shares(task: ClassTask) -> list[float]:
    """Return the task's shares, or equal ones if it has none."""
    if task.shares is not None:
        return list(task.shares)
    return [0.5 if task.multilabel else 1 / len(task.classes)] * len(task.classes)


def are_rare(shares: Sequence[float]) -> list[bool]:
    """Return for each of some exclusive classes whether it is under half as common as the commonest."""
    limit = _RARE_RATIO * max(shares)
    return [share < limit for share in shares]


def with_positive(task: ClassTask, name: str | None) -> ClassTask:
    """Return the task with the positive class that the user has named, or else with the usual one of two."""
    if name is not None:
        return task._replace(positive=_index_of(name, task))
    if task.positive is None and len(task.classes) == 2 and not task.multilabel:
        return task._replace(positive=_usual_positive(task))
    return task


def _index_of(name: str, task: ClassTask) -> int:
    if task.multilabel:
        raise SettingError("A sample may have several labels, and each is found by itself. Leave positive out.")
    if name in task.classes:
        return list(task.classes).index(name)
    keys = [label_key(class_name) for class_name in task.classes]
    if keys.count(label_key(name)) != 1:
        suggestion = did_you_mean(name, task.classes)
        raise SettingError(f"positive={name} is none of the classes: {brief_list(task.classes)}.{suggestion}")
    return keys.index(label_key(name))


def _usual_positive(task: ClassTask) -> int:
    """Return the class called yes, or else the one not called normal, or else the rare one, or else the second."""
    is_rare = are_rare(class_shares(task))

    def rank(index: int) -> tuple[bool, bool, bool, int]:
        key = label_key(task.classes[index])
        return bool(_POSITIVE_NAME.fullmatch(key)), not _NEGATIVE_NAME.fullmatch(key), is_rare[index], index

    return max((0, 1), key=rank)
