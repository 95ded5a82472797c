"""What the tables say once of each subject: its label, split, group, start and event time."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from treadle._formats.labels import is_unknown_identity, label_key
from treadle._recipes.core.splits import SPLITS
from treadle._recipes.timeseries.cells import Cells
from treadle._recipes.timeseries.units import Measured
from treadle.errors import DataError


class _Note(NamedTuple):
    value: Any
    key: Hashable
    """Equal for values that agree."""
    text: str
    place: str


class Notes:
    """Any of a subject's rows may hold the value. Rows that disagree are refused."""

    def __init__(self) -> None:
        self._notes: dict[str, dict[int, _Note]] = {}

    def by_key(self, subjects: list[int]) -> dict[str, list[Any]]:
        """The values of these subjects, with `None` for one that has none."""
        return {key: [notes[n].value if n in notes else None for n in subjects] for key, notes in self._notes.items()}

    def add_labels(
        self, key: str, cells: Cells, column: str, rows: np.ndarray, subjects: np.ndarray, measured: Measured
    ) -> None:
        for first, text in _distinct(cells, column, rows, subjects):
            if measured.is_text[first] or np.isfinite(measured.values[first]):
                label = text if measured.is_text[first] else f"{measured.values[first]:.15g}"
                self._set(key, int(subjects[first]), _Note(label, label_key(label), label, _place(cells, rows, first)))

    def add_groups(self, key: str, cells: Cells, column: str, rows: np.ndarray, subjects: np.ndarray) -> None:
        for first, text in _distinct(cells, column, rows, subjects):
            if not (cells.is_missing(text) or is_unknown_identity(text)):
                self._set(key, int(subjects[first]), _Note(text, label_key(text), text, _place(cells, rows, first)))

    def add_times(
        self, key: str, cells: Cells, column: str, rows: np.ndarray, subjects: np.ndarray, times: np.ndarray
    ) -> None:
        for first, text in _distinct(cells, column, rows, subjects):
            if np.isfinite(time := float(times[first])):
                self._set(key, int(subjects[first]), _Note(time, round(time, 9), text, _place(cells, rows, first)))

    def add_splits(self, cells: Cells, column: str, rows: np.ndarray, subjects: np.ndarray) -> None:
        for first, text in _distinct(cells, column, rows, subjects):
            if label_key(text) in SPLITS:
                self.set_split(int(subjects[first]), SPLITS[label_key(text)], _place(cells, rows, first))
            elif not cells.is_missing(text):
                raise cells.refusal(int(rows[first]), column, "is not train, val or test")

    def set_split(self, subject: int, split: str, place: str) -> None:
        self._set("split", subject, _Note(split, split, split, place))

    def _set(self, key: str, subject: int, note: _Note) -> None:
        earlier = self._notes.setdefault(key, {}).setdefault(subject, note)
        if earlier.key != note.key:
            raise DataError(
                f"{note.place}: this subject's {key} is {note.text!r}, but {earlier.text!r} in {earlier.place}."
            )


def _distinct(cells: Cells, column: str, rows: np.ndarray, subjects: np.ndarray) -> list[tuple[int, str]]:
    """Each subject's different texts, with the first place among the rows at which each stands."""
    places, texts = cells.categories(column, rows)
    firsts = np.sort(np.unique(subjects.astype(np.int64) * len(texts) + places, return_index=True)[1])
    return [(first, texts[places[first]]) for first in firsts.tolist()]


def _place(cells: Cells, rows: np.ndarray, first: int) -> str:
    return cells.table.place(int(rows[first]))
