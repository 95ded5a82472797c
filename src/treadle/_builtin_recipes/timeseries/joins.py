"""Joining a table that names no subject through another key, as the patients are joined to their stays."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treadle.errors import DataError, SettingError
from treadle.recipes.outputs import brief_list
from treadle.recipes.tables import is_missing, is_unknown_identity, label_key, table_stem

from .file_groups import FileGroup
from .keys import finest_first, is_part_of, looks_like_key, names_stay
from .settings import TimeseriesSettings
from .table import find_in


class _Link(NamedTuple):
    """Which subjects each value of a key stands for, by the tables that have both."""

    key: str
    subject: str
    """The subjects' heading."""
    source: FileGroup
    subjects_by_value: dict[str, list[str]]


def join_through_keys(
    groups: Sequence[FileGroup], settings: TimeseriesSettings, note_finding: Callable[[str], None]
) -> None:
    """Add a column of subjects to each table that shares a key with a table that has one, also over several steps.

    A row is repeated for each of its subjects. One that has none is dropped.
    """
    joiner = _Joiner(groups, settings, note_finding)
    for group in groups:
        if group.subject and group.time and names_stay(group.subject):
            joiner.drop_rows_outside_stays(group, group.subject)
    # Tables without times come first, since they may offer the observations a finer key.
    while any(joiner.join(group) for group in sorted(groups, key=lambda group: bool(group.time)) if not group.subject):
        pass


def prefer_own_fields(groups: Sequence[FileGroup], fields: Sequence[str]) -> None:
    """Rename a joined table's label or time zero if the subjects have their own: a transfer's `intime` is no stay's."""
    own = [group for group in groups if group.subject and not group.joined_through]
    for field in fields:
        for group in groups:
            if group.joined_through and (heading := group.find(field)) and any(other.find(field) for other in own):
                group.rename_column(heading, f"{table_stem(group.path)} {heading}")
                group.has_outcomes = True


def refuse_unjoined(groups: Sequence[FileGroup]) -> None:
    """Raise a `DataError` for a table of stays or patients that nothing relates to the subjects."""
    with_subject = [(group, group.subject) for group in groups if group.subject]
    for first, subject in with_subject[:1]:
        for group in groups:
            keys = finest_first(group.header)
            if not group.subject and keys and not any(other.find(*keys) for other, _ in with_subject):
                raise DataError(
                    f"{group.path} goes by {keys[0]} and {first.path} by {subject}, and no table has both. Add the "
                    f"table that gives each {subject} its {keys[0]}. If they are one id, give them one heading."
                )


class _Joiner:
    def __init__(
        self, groups: Sequence[FileGroup], settings: TimeseriesSettings, note_finding: Callable[[str], None]
    ) -> None:
        self._groups = groups
        self._settings = settings
        self._note_finding = note_finding

    def join(self, group: FileGroup) -> bool:
        """Give the table its subjects. Return false if it has no key to join by."""
        link = self._choose_link(group)
        if link is None:
            return False
        table = group.table
        texts = pc.unique(table.column(link.key))
        codes = pc.index_in(table.column(link.key), texts).to_numpy()
        subjects = [link.subjects_by_value.get(self._id(text), []) for text in texts.to_pylist()]
        counts = np.array(list(map(len, subjects)), np.int64)
        if len(table) and not counts.any():
            raise DataError(
                f"No {link.key} of {table}, such as {texts[0].as_py()!r}, is in {link.source.path}, which has such as "
                f"{next(iter(link.subjects_by_value))!r}. Do the tables spell them alike?"
            )
        if group.time:
            self._check_observations(group, link, counts[codes])
        else:
            self._note_subjects_without_row(group, link, subjects)

        row_counts = counts[codes]
        first_positions = (counts.cumsum() - counts)[codes]
        positions = np.arange(row_counts.sum()) + (first_positions - row_counts.cumsum() + row_counts).repeat(
            row_counts
        )
        table.repeat_rows(row_counts)
        all_subjects = pa.array([subject for owners in subjects for subject in owners], pa.string())
        group.add_column(link.subject, all_subjects.take(positions))
        group.subject = link.subject
        group.joined_through = link.key
        return True

    def drop_rows_outside_stays(self, group: FileGroup, subject: str) -> None:
        """Drop the observations that name a patient and no stay, such as an outpatient's lab results."""
        table = group.table
        coarser_keys = [name for name in finest_first(group.header) if name != subject]
        if not coarser_keys:
            return
        is_outside = _is_empty(table.column(subject)) & ~_is_empty(table.column(coarser_keys[-1]))
        if is_outside.any():
            location = table.location(int(is_outside.argmax()))
            self._note_finding(f"{is_outside.sum():,} row(s) have no {subject}, and are left out: {location}.")
            table.repeat_rows((~is_outside).astype(np.int64))

    def _choose_link(self, group: FileGroup) -> _Link | None:
        """Return the link by a key that `join` names, or else by the finest key, or else by the only one."""
        named = [name for name in group.header if find_in(self._settings.join, [name])]
        for key in named or finest_first(group.header):
            if link := self._link(key, is_required=bool(named)):
                return link
        links = [link for name in group.header if looks_like_key(name) and (link := self._link(name))]
        if len(links) > 1:
            raise SettingError(
                f"{group.path} could be joined by {links[0].key} or by {links[1].key}. Name one, as "
                f"join={links[0].key!r}."
            )
        return next(iter(links), None)

    def _link(self, key: str, *, is_required: bool = False) -> _Link | None:
        """Return what the tables say of the key, or `None` if it relates many subjects to many of its values."""
        sources = [
            (group, group.subject, name) for group in self._groups if group.subject and (name := group.find(key))
        ]
        # Observations that were repeated for several stays say nothing of which stay has which key.
        sources = [source for source in sources if not (source[0].time and source[0].joined_through)]
        subjects_by_value: dict[str, dict[str, str]] = defaultdict(dict)
        values_by_subject: dict[str, dict[str, FileGroup]] = defaultdict(dict)
        for group, subject_heading, heading in sorted(sources, key=lambda source: bool(source[0].time)):
            columns = {"subject": group.table.column(subject_heading), "value": group.table.column(heading)}
            pairs = pa.table(columns).group_by(list(columns), use_threads=False).aggregate([])
            for subject, value in zip(pairs["subject"].to_pylist(), pairs["value"].to_pylist(), strict=True):
                if not (is_missing(subject) or is_unknown_identity(value)):
                    subjects_by_value[self._id(value)].setdefault(self._id(subject), subject)
                    values_by_subject[self._id(subject)].setdefault(self._id(value), group)
        if not subjects_by_value:
            return None

        source, subject_heading, _ = min(sources, key=lambda source: bool(source[0].time))
        divided = next((subject for subject, values in values_by_subject.items() if len(values) > 1), None)
        is_shared = any(len(subjects) > 1 for subjects in subjects_by_value.values())
        if divided is not None and (is_part_of(subject_heading, key) or (is_shared and is_required)):
            (first, first_group), (second, second_group), *_ = values_by_subject[divided].items()
            raise DataError(
                f"The {subject_heading} {divided} has the {key} {first} in {first_group.path}, but {second} in "
                f"{second_group.path}. It must have one."
            )
        if divided is not None and is_shared:
            return None
        by_value = {value: list(subjects.values()) for value, subjects in subjects_by_value.items()}
        return _Link(key, subject_heading, source, by_value)

    def _check_observations(self, group: FileGroup, link: _Link, num_subjects: np.ndarray) -> None:
        """Raise if a stay would get the observations of a later one. `num_subjects` has a count for each row."""
        settings = self._settings
        if (num_subjects > 1).any() and (not settings.start_column() or settings.cutoff is None):
            raise SettingError(
                f"The rows of {group.table} name their {link.key}, and not their {link.subject}, so each "
                f"{link.subject} would get those of later ones. Say when each begins and how long it is observed, as "
                f"in start=COLUMN cutoff=24h. Or predict for each {link.key}, with subject={link.key!r}."
            )
        if (is_unmatched := num_subjects == 0).any():
            self._note_finding(
                f"{is_unmatched.sum():,} row(s) have no {link.key} that is in {link.source.path.name}, and are left "
                f"out: {group.table.location(int(is_unmatched.argmax()))}."
            )

    def _note_subjects_without_row(self, group: FileGroup, link: _Link, matched: Sequence[Sequence[str]]) -> None:
        columns = [other.table.column(other.subject) for other in self._groups if other.subject]
        known = {self._id(text): text for column in columns for text in pc.unique(column).to_pylist()}
        with_row = {self._id(subject) for subjects in matched for subject in subjects}
        if lacking := sorted(text for subject, text in known.items() if subject not in with_row):
            self._note_finding(
                f"{len(lacking):,} subject(s) have no row in {group.path.name} under their {link.key}: "
                f"{brief_list(lacking)}."
            )

    def _id(self, text: str) -> str:
        """Return what all spellings of an id share. pandas writes whole numbers as floats once a column has a gap."""
        return text.removesuffix(".0") if self._settings.spelling == "exact" else label_key(text)


def _is_empty(column: pa.ChunkedArray) -> np.ndarray:
    empty_texts = pa.array(list(filter(is_missing, pc.unique(column).to_pylist())), pa.string())
    return pc.is_in(column, empty_texts).to_numpy()
