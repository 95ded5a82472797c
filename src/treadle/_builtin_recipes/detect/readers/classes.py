"""The classes of a data set: their one spelling, their order and their numbers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import count

from treadle.errors import DataError, SettingError
from treadle.recipes.files import natural_order
from treadle.recipes.outputs import brief_list
from treadle.recipes.tables import label_key, unify_spellings

from ..facts import DetectFacts
from .folder import DataFolder, LabelledImage, Labels

_UNNAMED_CLASS = "object"


def settle_classes(
    images: Sequence[LabelledImage], main: Labels, folder: DataFolder, known: DetectFacts | None
) -> dict[str, int]:
    """Give each box its class's name, and leave out those of other classes. Return the classes with their numbers."""
    counts = Counter(box.label for image in images for box in image.boxes)
    labels = [*counts, *(name for name in main.ids if name not in counts)]
    ids = {**{label: int(label) for label in labels if _is_number(label)}, **main.ids}
    names = _given_names(labels, ids, main.format, folder, known)
    spelt = unify_spellings(
        (names[label] for label in [*counts.elements(), *labels] if label in names),
        known["classes"] if known else (),
        spelling=folder.settings.spelling,
        what="classes",
        source=folder.data,
        say=folder.add_finding,
    )
    names = {label: spelt[name] for label, name in names.items()}
    if known:
        classes = dict(zip(known["classes"], known["class_ids"], strict=True))
    else:
        classes = _picked(_numbered(names, ids), folder.settings.classes)
    names = {label: name for label, name in names.items() if name in classes}
    if counts and not counts.keys() & names.keys():
        raise DataError(
            f"None of the classes of {folder.data}, {brief_list(counts)}, is one of those to detect: "
            f"{brief_list(classes)}."
        )
    if others := [f"{number:,} {label or 'without a class'}" for label, number in counts.items() if label not in names]:
        folder.add_finding(f"The boxes of other classes are left out, and count as background: {brief_list(others)}.")
    for image in images:
        image.boxes = [box._replace(label=names[box.label]) for box in image.boxes if box.label in names]
    return classes


def _is_number(label: str) -> bool:
    return label.isascii() and label.isdecimal() and len(label) < 10


def _given_names(
    labels: Sequence[str], ids: Mapping[str, int], labels_format: str, folder: DataFolder, known: DetectFacts | None
) -> dict[str, str]:
    """Return each label's name. Bare numbers take theirs from the run or from the setting `classes`."""
    names = {label: label for label in labels if label}
    if not names:
        return dict.fromkeys(labels, known["classes"][0] if known and len(known["classes"]) == 1 else _UNNAMED_CLASS)
    are_numbers = all(label == str(ids.get(label)) for label in names)
    if known:
        run_names = dict(zip(known["class_ids"], known["classes"], strict=True))
        run_has_numbers = all(name == str(number) for number, name in run_names.items())
        if (are_numbers and not any(map(_is_number, known["classes"]))) or (run_has_numbers and not are_numbers):
            if (labels_format == "YOLO") != (known["format"] == "YOLO"):
                if len(names) == len(run_names) == 1:
                    return dict.fromkeys(names, known["classes"][0])
                raise DataError(
                    f"The run's {known['format']} labels and those of {folder.data}, in {labels_format}, may number "
                    f"the classes differently: {brief_list(known['classes'])} against {brief_list(names)}. Give these "
                    "labels the run's names. For YOLO, put them in a classes.txt, one to a line."
                )
            return {label: run_names.get(ids.get(label, -1), label) for label in names}
    given = folder.settings.classes
    if given and are_numbers and not set(given) <= names.keys():
        if unnamed := [label for label in names if ids[label] >= len(given)]:
            if known:
                return names
            raise SettingError(f"classes names the numbers 0 to {len(given) - 1}, and the labels have {unnamed[0]}.")
        return {label: given[ids[label]] for label in names}
    return names


def _numbered(names: Mapping[str, str], ids: Mapping[str, int]) -> dict[str, int]:
    """Return the classes in the order of their numbers. One that has none of its own gets the next that is free."""
    numbers: dict[str, int] = {}
    for label in sorted(names.keys() & ids.keys(), key=lambda label: (ids[label], label)):
        if ids[label] not in numbers.values():
            numbers.setdefault(names[label], ids[label])
    rest = sorted(set(names.values()) - numbers.keys(), key=natural_order)
    return numbers | dict(zip(rest, count(max(numbers.values(), default=-1) + 1)))


def _picked(classes: dict[str, int], wanted: Sequence[str] | None) -> dict[str, int]:
    if not wanted:
        return classes
    keys = set(map(label_key, wanted))
    picked = {name: number for name, number in classes.items() if label_key(name) in keys}
    is_naming = all(list(wanted[number : number + 1]) == [name] for name, number in classes.items())
    if not is_naming and (absent := [name for name in wanted if label_key(name) not in map(label_key, picked)]):
        raise SettingError(f"classes has {absent[0]!r}, which is none of the data's: {brief_list(classes)}.")
    return picked
