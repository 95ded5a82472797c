"""The cohort: the subjects that have a label, with their targets for classification or regression."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from treadle.errors import DataError, SettingError
from treadle.recipes.files import natural_order
from treadle.recipes.outputs import brief_list
from treadle.recipes.tables import column_key, label_key

from .facts import TimeseriesFacts
from .records import Records, canonical_names
from .settings import TimeseriesSettings

_MAX_NUMERIC_CLASSES = 10
_YES = ("yes", "true", "positive", "y", "t")

_Labels = dict[int, tuple[str | None, ...]]
"""By a subject's index, its text in each column of labels."""


class Cohort(NamedTuple):
    """Subjects with their targets."""

    indices: np.ndarray
    """Into `Records.subjects`."""
    targets: np.ndarray
    """For each subject an index into `classes`, or a row of numbers in which NaN is a missing label."""
    classes: list[str] | None
    """`None` for regression."""


def labelled_cohort(
    records: Records, settings: TimeseriesSettings, facts: TimeseriesFacts, note_finding: Callable[[str], None]
) -> Cohort:
    """Return the subjects that have a label. The classes are those in `facts`, or else those that the labels show."""
    _check_columns_exist(records, settings, facts)
    known_classes = () if settings.positive else facts.get("classes") or ()
    columns = [_canonical_labels(records.fields[column_key(name)], known_classes, settings) for name in records.label]
    labels: _Labels = {index: row for index, row in enumerate(zip(*columns, strict=True)) if any(row)}
    if unlabelled := [name for index, name in enumerate(records.subjects) if index not in labels]:
        note_finding(f"{len(unlabelled):,} subject(s) have no label, and are left out: {', '.join(unlabelled[:8])}.")
    if settings.positive:
        labels = _binary_labels(records, labels, settings, note_finding)
    if not labels:
        raise DataError("No subject has a label.")
    indices = np.array(list(labels), int)
    _check_observed(records, indices, note_finding)

    if "classes" in facts:
        classes = facts["classes"]
    else:
        counts = Counter(text for row in labels.values() for text in row if text)
        classes = _infer_classes(counts, len(columns), settings)
    if classes is None:
        numbers = [[_parse_target(text, records.subjects[index]) for text in row] for index, row in labels.items()]
        return Cohort(indices, np.array(numbers, np.float32), None)
    targets = []
    for index, (label, *_) in labels.items():
        if label is None or label not in classes:
            raise DataError(f"The subject {records.subjects[index]} has the label {label!r}, not one of {classes}.")
        targets.append(classes.index(label))
    return Cohort(indices, np.array(targets), classes)


def _check_columns_exist(records: Records, settings: TimeseriesSettings, facts: TimeseriesFacts) -> None:
    absent = [("label", name) for name in records.label if column_key(name) not in records.fields]
    if settings.event_time and records.event_times is None:
        absent.append(("event_time", settings.event_time))
    group = settings.group_column()
    if group and column_key(group) not in records.fields and "classes" not in facts:
        absent.append(("group", group))
    if absent:
        setting, name = absent[0]
        raise SettingError(f"No table has a column {name} with anything in it. Name another, as {setting}=NAME.")


def _canonical_labels(labels: list[str | None], known: Sequence[str], settings: TimeseriesSettings) -> list[str | None]:
    """Return each label in one spelling. Numbers have one already, but for those in full-width digits."""
    labels = [label_key(label) if label and not label.isascii() and _is_number(label) else label for label in labels]
    words = Counter(label for label in labels if label and not _is_number(label))
    names = canonical_names(words, known, settings.spelling, "labels")
    return [label and names.get(label, label) for label in labels]


def _binary_labels(
    records: Records, labels: _Labels, settings: TimeseriesSettings, note_finding: Callable[[str], None]
) -> _Labels:
    """Return 1 for the `positive` labels and 0 for the others.

    With event times, 1 means by the horizon. Subjects who were not followed past the cut-off are left out, and so are
    those who were censored before the horizon.
    """
    positive = set(map(label_key, settings.positive or ()))
    has_event = {index: label_key(row[0] or "") in positive for index, row in labels.items()}
    if records.event_times is None:
        return {index: ("1" if has_event[index] else "0",) for index in labels}

    assert records.horizon is not None
    end_times = records.event_times.tolist()
    cutoff = -math.inf if records.cutoff is None else records.cutoff
    followed = [index for index in labels if end_times[index] > cutoff]
    outcomes: _Labels = {}
    for index in followed:
        if has_event[index] and end_times[index] <= records.horizon:
            outcomes[index] = ("1",)
        elif end_times[index] >= records.horizon:
            outcomes[index] = ("0",)
    note_finding(
        f"{settings.event_time} would leak the label, so it only defines it, and is no input. Left out: "
        f"{len(labels) - len(followed):,} subject(s) not followed past the cut-off, and "
        f"{len(followed) - len(outcomes):,} lost before the horizon."
    )
    return outcomes


def _check_observed(records: Records, indices: np.ndarray, note_finding: Callable[[str], None]) -> None:
    """Note the subjects without observations. Raise a `DataError` if they are most."""
    is_observed = np.zeros(len(records.subjects), bool)
    for variable in records.variables.values():
        is_observed[variable.subjects[~np.isnan(variable.times)]] = True
    if empty := [records.subjects[index] for index in indices[~is_observed[indices]]]:
        text = f"{len(empty):,} of {len(indices):,} labelled subjects have no observations: {brief_list(empty)}."
        if len(empty) > len(indices) / 2:
            raise DataError(f"{text} Do the tables spell the subjects alike, and is the cutoff in their unit of time?")
        note_finding(f"{text} They are kept.")


def _infer_classes(counts: Mapping[str, int], num_columns: int, settings: TimeseriesSettings) -> list[str] | None:
    """Return the classes, or `None` for regression. Of two, the second is the positive one: a yes, or the rarer."""
    texts = sorted(counts, key=lambda text: natural_order(text.casefold()))
    numbers = [float(text) for text in texts if _is_number(text)]
    are_codes = len(texts) <= _MAX_NUMERIC_CLASSES and all(number.is_integer() for number in numbers)
    are_mostly_words = len(numbers) < len(texts) / 2
    likely_task = "classify" if num_columns == 1 and (are_codes or are_mostly_words) else "regress"
    if (settings.task or likely_task) == "regress":
        return None
    if num_columns > 1:
        raise SettingError(f"Classes need one label, and label= names {num_columns}. For numbers, give task=regress.")
    if len(texts) < 2:
        raise DataError(f"Every subject has the label {texts[0]!r}. Classes need two values or more.")
    if len(numbers) == len(texts):
        return sorted(texts, key=float)
    if len(texts) == 2:
        return sorted(texts, key=lambda text: (label_key(text) in _YES, label_key(text) != "-", -counts[text]))
    return texts


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def _parse_target(text: str | None, subject: str) -> float:
    if text is None:
        return math.nan
    if not _is_number(text):
        raise DataError(f"The subject {subject} has {text!r} where a number is needed.")
    return float(text)
