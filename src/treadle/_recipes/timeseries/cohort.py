"""The subjects that can be scored, with their targets and splits, and what is known of them by the cut-off."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle._formats.labels import label_key
from treadle._formats.tables import column_key
from treadle._recipes.core.job import few
from treadle._recipes.image.samples import Say
from treadle._recipes.timeseries.records import Records, unified
from treadle._recipes.timeseries.settings import TimeseriesSettings
from treadle._vision.files import natural_order
from treadle.errors import DataError, SettingError

_MOST_CLASSES = 10
_TRUE = ("yes", "true", "positive", "y", "t")


class Cohort(NamedTuple):
    places: np.ndarray
    """Among the records' subjects."""
    targets: np.ndarray
    """A class for each, or a row of numbers."""
    classes: list[str] | None


def labelled(records: Records, settings: TimeseriesSettings, facts: Mapping[str, Any], say: Say) -> Cohort:
    """`say` gets the findings."""
    absent = [("label", name) for name in records.label if column_key(name) not in records.notes]
    if settings.event_time and records.event_times is None:
        absent.append(("event_time", settings.event_time))
    if settings.group and column_key(settings.group) not in records.notes and "classes" not in facts:
        absent.append(("group", settings.group))
    for setting, name in absent:
        raise SettingError(f"No table has a column {name} with anything in it. Name another, as {setting}=NAME.")
    known = () if settings.positive else facts.get("classes") or ()
    columns = [_unified_labels(records.notes[column_key(name)], known, settings) for name in records.label]
    rows: list[Any] = [row if any(row) else None for row in zip(*columns, strict=True)]
    if unlabelled := [name for name, row in zip(records.subjects, rows, strict=True) if not row]:
        say(f"{len(unlabelled):,} subject(s) have no label, and are left out: {', '.join(unlabelled[:8])}.")
    if settings.positive:
        rows = _as_events(records, rows, settings, say)
    places = np.array([place for place, row in enumerate(rows) if row], int)
    if not len(places):
        raise DataError("No subject has a label.")
    _count_empty(records, places, say)
    texts = Counter(text for place in places for text in rows[place] if text)
    classes = facts["classes"] if "classes" in facts else _classes(texts, len(columns), settings)
    if classes is None:
        numbers = [[_number(text, records, place) for text in rows[place]] for place in places]
        return Cohort(places, np.array(numbers, np.float32), None)
    for place in (place for place in places if rows[place][0] not in classes):
        raise DataError(
            f"The subject {records.subjects[place]} has the label {rows[place][0]!r}, not one of {classes}."
        )
    return Cohort(places, np.array([classes.index(rows[place][0]) for place in places]), classes)


def _unified_labels(labels: list[str | None], known: Sequence[str], settings: TimeseriesSettings) -> list[str | None]:
    """Numbers have one spelling already, but for those in full-width digits."""
    labels = [label_key(label) if label and not label.isascii() and _is_number(label) else label for label in labels]
    words = Counter(label for label in labels if label and not _is_number(label))
    names = unified(words, known, settings.spelling, "labels")
    return [label and names.get(label, label) for label in labels]


def _as_events(records: Records, rows: list[Any], settings: TimeseriesSettings, say: Say) -> list[Any]:
    positive = set(map(label_key, settings.positive or ()))
    happened = [row and label_key(row[0]) in positive for row in rows]
    if records.event_times is None:
        return [row and (str(int(event)),) for row, event in zip(rows, happened, strict=True)]
    assert records.horizon is not None
    ends = records.event_times.tolist()
    start = -math.inf if records.cutoff is None else records.cutoff
    is_followed = [bool(row) and end > start for row, end in zip(rows, ends, strict=True)]
    kept = [
        _by_horizon(end, event, records.horizon) if followed else None
        for followed, end, event in zip(is_followed, ends, happened, strict=True)
    ]
    say(
        f"{settings.event_time} would leak the label, so it only defines it, and is no input. Left out: "
        f"{sum(map(bool, rows)) - sum(is_followed):,} subject(s) not followed past the cut-off, and "
        f"{sum(is_followed) - sum(map(bool, kept)):,} lost before the horizon."
    )
    return kept


def _by_horizon(end: float, happened: bool, horizon: float) -> tuple[str] | None:
    """Nothing for a subject who was lost before it."""
    if happened:
        return ("1",) if end <= horizon else ("0",)
    return ("0",) if end >= horizon else None


def _count_empty(records: Records, places: np.ndarray, say: Say) -> None:
    is_observed = np.zeros(len(records.subjects), bool)
    for own in records.variables.values():
        is_observed[own.subjects[~np.isnan(own.times)]] = True
    if empty := [records.subjects[place] for place in places[~is_observed[places]]]:
        text = f"{len(empty):,} of {len(places):,} labelled subjects have no observations: {few(empty)}."
        if len(empty) > len(places) / 2:
            raise DataError(f"{text} Do the tables spell the subjects alike, and is the cutoff in their unit of time?")
        say(f"{text} They are kept.")


def _classes(counts: Mapping[str, int], columns: int, settings: TimeseriesSettings) -> list[str] | None:
    """Of two, the second is the one to find: a yes, or else the rarer."""
    texts = sorted(counts, key=lambda text: natural_order(text.casefold()))
    numbers = [float(text) for text in texts if _is_number(text)]
    is_codes = len(texts) <= _MOST_CLASSES and all(number.is_integer() for number in numbers)
    task = settings.task or ("classify" if columns == 1 and (is_codes or len(numbers) < len(texts) / 2) else "regress")
    if task == "regress":
        return None
    if columns > 1:
        raise SettingError(f"Classes need one label, and label= names {columns}. For numbers, give task=regress.")
    if len(texts) < 2:
        raise DataError(f"Every subject has the label {texts[0]!r}. Classes need two values or more.")
    if len(numbers) == len(texts):
        return sorted(texts, key=float)
    return (
        sorted(texts, key=lambda text: (label_key(text) in _TRUE, label_key(text) != "-", -counts[text]))
        if len(texts) == 2
        else texts
    )


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def _number(text: str | None, records: Records, place: int) -> float:
    if text is not None and not _is_number(text):
        raise DataError(f"The subject {records.subjects[place]} has {text!r} where a number is needed.")
    return math.nan if text is None else float(text)
