"""All the observations and labels in a user's tables, in one shape whatever their layout."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from treadle._formats.labels import Spelling, label_key, unify_spellings
from treadle._formats.tables import column_key
from treadle._recipes.timeseries.variable_keys import VariableKeys


class Variable(NamedTuple):
    """Its observations. The time of one that describes a subject is NaN."""

    name: str
    subjects: np.ndarray
    times: np.ndarray
    values: np.ndarray
    levels: list[str] | None = None
    """If it is categorical, what its values are places in."""

    def where(self, kept: np.ndarray) -> "Variable":
        return Variable(self.name, self.subjects[kept], self.times[kept], self.values[kept], self.levels)

    def is_static(self, count: int) -> bool:
        """Whether it changes within none of `count` subjects. One that is the same for all tells by its times."""
        low, high = np.full(count, np.inf, np.float32), np.full(count, -np.inf, np.float32)
        np.minimum.at(low, self.subjects, self.values)
        np.maximum.at(high, self.subjects, self.values)
        return bool(np.isnan(self.times).all() or (not (high > low).any() and np.ptp(self.values) > 0))

    def means(self, count: int) -> np.ndarray:
        """For each of `count` subjects; NaN for one without an observation."""
        with np.errstate(invalid="ignore"):
            return np.bincount(self.subjects, self.values, count) / np.bincount(self.subjects, minlength=count)


@dataclass
class Records:
    subjects: list[str]
    variables: dict[str, Variable]
    """By the key of their name, as are `notes`."""
    notes: dict[str, list[str | None]]
    """For each subject, the text of its label, split and group."""
    label: Sequence[str]
    group: str | None
    event_times: np.ndarray | None
    """In the unit of the observations' times and from their zero, as are `cutoff` and `horizon`."""
    cutoff: float | None
    horizon: float | None
    times: dict[str, Any]
    """Their unit and kinds."""
    units: dict[str, str]
    """Of the variables and labels that name one."""
    passed_over: list[str]
    identifiers: list[str]
    """The columns that tell who a subject is, and are no variables."""
    by_file: bool
    is_long: bool
    variable_key: VariableKeys
    columns: dict[str, Any]
    """The columns that were taken for the subjects and the times."""

    def groups(self) -> list[str | None]:
        return self.notes.get(column_key(self.group or "")) or [None] * len(self.subjects)

    def hide_after(self, cutoff: float) -> None:
        for key, variable in self.variables.items():
            self.variables[key] = variable.where(~(variable.times > cutoff))


def unified(counts: Mapping[str, int], known: Sequence[str], spelling: Spelling, what: str) -> dict[str, str]:
    """One name for each of the texts, which `counts` counts. A run's `known` names match in any spelling."""
    by_key = {label_key(name): name for name in known}
    names = {text: text if text in known else by_key[label_key(text)] for text in counts if label_key(text) in by_key}
    others = Counter({text: count for text, count in counts.items() if text not in names})
    return names | unify_spellings(others.elements(), spelling=spelling, what=what)
