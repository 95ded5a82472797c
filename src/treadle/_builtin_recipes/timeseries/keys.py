"""The keys of a database's tables, such as a stay's, an admission's and a patient's id, and which is the subject."""

import re
from collections.abc import Sequence
from enum import IntEnum

import pyarrow.compute as pc

from treadle.recipes.tables import column_key, table_stem

from .durations import heading_words
from .file_groups import FileGroup
from .subject_columns import SUBJECT_HEADINGS, count_pairs, is_constant_per_subject
from .table import names_individual

_SUFFIX = "(id|key|no|nr|num|number)"
_STAY = re.compile(rf"(icu|unit|patientunit)?stay{_SUFFIX}|stay")
_ADMISSION = re.compile(
    rf"(hadm|admission|encounter|episode|visit(occurrence)?|hospitali[sz]ation|(hospital|patienthealthsystem)stay)"
    rf"{_SUFFIX}|encounter"
)
_ID_WORDS = {"id", "uid", "key", "no", "nr", "number"}
_MIN_DISTINCT_SHARE = 0.9  # an export may repeat a few rows


class KeyLevel(IntEnum):
    """What a key names. Each level is part of the next."""

    STAY = 0
    ADMISSION = 1
    INDIVIDUAL = 2


def key_level(heading: str) -> KeyLevel | None:
    """Return what a column with this heading names, or `None` if the heading does not tell."""
    key = column_key(heading)
    if _STAY.fullmatch(key):
        return KeyLevel.STAY
    if _ADMISSION.fullmatch(key):
        return KeyLevel.ADMISSION
    return KeyLevel.INDIVIDUAL if names_individual(heading) else None


def names_stay(heading: str) -> bool:
    """Return whether a column names a part of an individual's history: `stay_id`, `hadm_id`, `Encounter No`."""
    return key_level(heading) in (KeyLevel.STAY, KeyLevel.ADMISSION)


def is_part_of(heading: str, other: str) -> bool:
    """Return whether the headings say that the first key is the finer, as a stay is part of an admission."""
    level = key_level(heading)
    other_level = key_level(other)
    return level is not None and other_level is not None and level < other_level


def looks_like_key(heading: str) -> bool:
    """Return whether the heading is that of a stay or an individual, or ends as `ward_id` and `PatNr` do."""
    words = heading_words(heading)
    return key_level(heading) is not None or (len(words) > 1 and words[-1] in _ID_WORDS)


def finest_first(headings: Sequence[str]) -> list[str]:
    """Return those of the headings that have a level: stays, then admissions, then individuals."""
    levels = {name: level for name in headings if (level := key_level(name)) is not None}
    return sorted(levels, key=levels.__getitem__)


def name_primary_keys(groups: Sequence[FileGroup]) -> None:
    """Give the column `id` of a table such as `patients.csv` the heading by which others refer to it: `patient_id`."""
    for group in groups:
        entity = column_key(table_stem(group.path)).removesuffix("s")
        headings = [f"{entity}id", entity] if key_level(entity) is not None else [f"{entity}id"]
        references = [name for other in groups if (name := other.find(*headings))]
        heading = group.find("id")
        if heading and references and not group.find(*references) and has_row_for_each(group, heading):
            group.rename_column(heading, references[0])


def find_subject_key(groups: Sequence[FileGroup], labels: Sequence[str], start: str | None) -> str | None:
    """Return the subject's heading if the tables have several keys, or `None` if the usual headings decide.

    A stay is the subject if it has a label or a time zero of its own, or if the observations name nothing else.

    Args:
        groups: All tables.
        labels: The headings that the label may have.
        start: The column of each subject's time zero.
    """
    if len(groups) < 2:
        return None
    label = next((name for name in labels for group in groups if group.find(name) and _ids_in(group)), None)
    stays = []
    for group in groups:
        for name in filter(names_stay, finest_first(group.header)[:1]):
            fields = list(filter(None, (group.find(field) for field in (label, start) if field)))
            if _describes_each(group, name, fields, groups) or _is_only_key(group, name, groups):
                stays.append(name)
    if stays:
        return finest_first(stays)[0]
    return _key_of_labels(groups, label) if label else None


def stored_subject_key(groups: Sequence[FileGroup], stored: str | None) -> str | None:
    """Return the heading that the run's training data had, unless no table of this data has it."""
    return stored if stored and any(group.find(stored) for group in groups) else None


def subject_under(key: str, group: FileGroup, groups: Sequence[FileGroup]) -> str | None:
    """Return a table's column `key`. One that has no key of any kind may call it `id` or the like."""
    if heading := group.find(key):
        return heading
    others = [other for other in groups if other is not group and other.find(key)]
    shares_key = any(other.find(name) for name in _ids_in(group) if column_key(name) != "id" for other in others)
    has_level = any(key_level(name) is not None for name in group.header if column_key(name) != "subject")
    return None if shares_key or has_level else group.find(*SUBJECT_HEADINGS)


def has_row_for_each(group: FileGroup, heading: str) -> bool:
    """Return whether the column tells the table's rows apart. Stays that each patient counts from 1 do not."""
    return len(pc.unique(group.table.column(heading))) >= _MIN_DISTINCT_SHARE * len(group.table) > 0


def _ids_in(group: FileGroup) -> list[str]:
    return [name for name in group.header if key_level(name) is not None or column_key(name) in SUBJECT_HEADINGS]


def _describes_each(group: FileGroup, stay: str, fields: Sequence[str], groups: Sequence[FileGroup]) -> bool:
    """Return whether the table gives the `fields` of each stay, and not those of its patient."""
    if not fields:
        return False
    table = group.table
    owners = [name for name in _ids_in(group) if not names_stay(name)]
    if group.time or not owners:
        is_key = has_row_for_each(group, stay)
    else:
        num_pairs = count_pairs(table.column(owners[0]), table.column(stay))
        is_key = len(pc.unique(table.column(stay))) >= _MIN_DISTINCT_SHARE * num_pairs
    if not is_key:
        return False
    file_names = {table_stem(other.path) for other in groups if other.time}
    is_shared = any(other.find(stay) for other in groups if other is not group)
    is_shared |= not file_names.isdisjoint(table.column(stay).to_pylist())
    return is_shared or not any(all(is_constant_per_subject(table, owner, name) for name in fields) for owner in owners)


def _is_only_key(group: FileGroup, stay: str, groups: Sequence[FileGroup]) -> bool:
    """Return whether these are observations that name their stay, and no individual."""
    ids = _ids_in(group)
    if not group.time or any(not names_stay(name) and column_key(name) != "id" for name in ids):
        return False
    if not group.find("id") and column_key(stay) in SUBJECT_HEADINGS:
        return True
    return any(has_row_for_each(other, heading) for other in groups if not other.time and (heading := other.find(stay)))


def _key_of_labels(groups: Sequence[FileGroup], label: str) -> str | None:
    """Return the id that the labels share with all observations, if another table needs them to be joined."""
    keyed = [group for group in groups if _ids_in(group)]
    series = [group for group in keyed if group.time]
    labelled = next(group for group in keyed if group.find(label))
    if not series or any(all(group.find(name) for group in keyed) for name in _ids_in(labelled)):
        return None
    for name in _ids_in(labelled):
        if all(group.find(name) for group in series) and has_row_for_each(labelled, name):
            linking = [group for group in keyed if group.find(name)]
            lacking = [group for group in keyed if not group.find(name)]
            if any(link.find(*_ids_in(group)) for group in lacking for link in linking):
                return name
    return None
