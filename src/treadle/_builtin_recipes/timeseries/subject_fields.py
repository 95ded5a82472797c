"""What the tables say once of each subject: its labels, split, group, start time and event time."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from treadle.errors import DataError
from treadle.recipes.splits import SPLIT_OF_WORD
from treadle.recipes.tables import is_unknown_identity, label_key

from .cells import Cells
from .units import Measurements


class FieldCells(NamedTuple):
    """Where a field stands in a table: a whole column, or some rows of a long table's values."""

    cells: Cells
    heading: str
    rows: np.ndarray
    subjects: np.ndarray
    """The subject of each of the rows."""

    def distinct(self) -> Iterator[tuple[int, str]]:
        """Yield each subject's distinct texts, after the index in `rows` at which each first stands."""
        codes, texts = self.cells.categories(self.heading, self.rows)
        pairs = self.subjects.astype(np.int64) * len(texts) + codes
        for index in np.sort(np.unique(pairs, return_index=True)[1]).tolist():
            yield index, texts[codes[index]]

    def subject(self, index: int) -> int:
        return int(self.subjects[index])

    def location(self, index: int) -> str:
        return self.cells.table.location(int(self.rows[index]))


class _Entry(NamedTuple):
    identity: Hashable
    """Equal for values that agree."""
    text: str
    location: str
    time: float | None = None


class SubjectFields:
    """Collects the fields. Any of a subject's rows may hold a value, and rows that disagree are refused."""

    def __init__(self) -> None:
        self._entries: dict[str, dict[int, _Entry]] = {}

    def texts(self, subjects: Sequence[int]) -> dict[str, list[str | None]]:
        """Return each field's texts for these subjects, with `None` for a subject that has none."""
        return {
            field: [entries[subject].text if subject in entries else None for subject in subjects]
            for field, entries in self._entries.items()
        }

    def times(self, field: str, subjects: Sequence[int]) -> np.ndarray | None:
        """Return a field's times for these subjects, with NaN for one that has none, or `None` if no subject has."""
        if not (entries := self._entries.get(field)):
            return None
        return np.array([entries[subject].time if subject in entries else None for subject in subjects], float)

    def add_labels(self, field: str, source: FieldCells, measurements: Measurements) -> None:
        """Add labels. Those that are numbers in `measurements` get one spelling."""
        for index, text in source.distinct():
            if measurements.is_text[index]:
                label = text
            elif np.isfinite(measurements.values[index]):
                label = f"{measurements.values[index]:.15g}"
            else:
                continue
            self._set(field, source.subject(index), _Entry(label_key(label), label, source.location(index)))

    def add_groups(self, field: str, source: FieldCells) -> None:
        for index, text in source.distinct():
            if not (source.cells.is_missing(text) or is_unknown_identity(text)):
                self._set(field, source.subject(index), _Entry(label_key(text), text, source.location(index)))

    def add_times(self, field: str, source: FieldCells, times: np.ndarray) -> None:
        """Add times, of which there is one for each of the source's rows."""
        for index, text in source.distinct():
            if np.isfinite(time := float(times[index])):
                self._set(field, source.subject(index), _Entry(round(time, 9), text, source.location(index), time))

    def add_splits(self, source: FieldCells) -> None:
        for index, text in source.distinct():
            if label_key(text) in SPLIT_OF_WORD:
                self.set_split(source.subject(index), SPLIT_OF_WORD[label_key(text)], source.location(index))
            elif not source.cells.is_missing(text):
                raise source.cells.error(int(source.rows[index]), source.heading, "is not train, val or test")

    def set_split(self, subject: int, split: str, location: str) -> None:
        self._set("split", subject, _Entry(split, split, location))

    def _set(self, field: str, subject: int, entry: _Entry) -> None:
        earlier = self._entries.setdefault(field, {}).setdefault(subject, entry)
        if earlier.identity != entry.identity:
            advice = "" if field == "split" else " If it has several stays or sessions, name their column as subject=."
            raise DataError(
                f"{entry.location}: this subject's {field} is {entry.text!r}, but {earlier.text!r} in "
                f"{earlier.location}.{advice}"
            )
