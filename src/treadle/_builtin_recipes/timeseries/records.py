"""All the observations and labels in a user's tables, in one shape whatever their layout."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from treadle.recipes.tables import Spelling, column_key, label_key, unify_spellings

from .facts import ColumnRoles, TimeAxis
from .variable_keys import VariableKeys


class Variable(NamedTuple):
    """A variable's observations. The three arrays have an element for each."""

    name: str
    subjects: np.ndarray
    """Indices into `Records.subjects`."""
    times: np.ndarray
    """NaN for a value that describes a subject."""
    values: np.ndarray
    levels: list[str] | None = None
    """If the variable is categorical, the texts that its values index."""

    def where(self, mask: np.ndarray) -> "Variable":
        """Return the observations that the mask selects."""
        return Variable(self.name, self.subjects[mask], self.times[mask], self.values[mask], self.levels)

    def is_static(self, num_subjects: int) -> bool:
        """Return whether it changes within no subject. One value for all is not static, since its times tell much."""
        lowest = np.full(num_subjects, np.inf, np.float32)
        highest = np.full(num_subjects, -np.inf, np.float32)
        np.minimum.at(lowest, self.subjects, self.values)
        np.maximum.at(highest, self.subjects, self.values)
        return bool(np.isnan(self.times).all() or (not (highest > lowest).any() and np.ptp(self.values) > 0))

    def means(self, num_subjects: int) -> np.ndarray:
        """Return each subject's mean value, or NaN for one without an observation."""
        sums = np.bincount(self.subjects, self.values, num_subjects)
        with np.errstate(invalid="ignore"):
            return sums / np.bincount(self.subjects, minlength=num_subjects)


@dataclass
class Records:
    """The subjects with their variables and labels, and how the tables were understood."""

    subjects: list[str]
    variables: dict[str, Variable]
    """By the `variable_key` of their names."""
    variable_key: VariableKeys
    fields: dict[str, list[str | None]]
    """Each subject's labels, split and group as text, by the `column_key` of their headings."""
    label: Sequence[str]
    """The headings of the labels."""
    group: str | None
    """The heading of the groups."""
    event_times: np.ndarray | None
    """In the unit of the observations' times and from their zero, as are `cutoff` and `horizon`."""
    cutoff: float | None
    horizon: float | None
    times: TimeAxis
    columns: ColumnRoles
    units: dict[str, str]
    """The unit of each variable and label that names one, by its key."""
    unused_columns: list[str]
    """Those beside a label or a long table's values, which are variables only if `inputs` names them."""
    identifiers: list[str]
    """The columns that tell who a subject is, and are no variables."""
    by_file: bool
    """Whether some table has a file for each subject."""
    is_long: bool
    """Whether some table has a row for each value."""

    def groups(self) -> list[str | None]:
        """Return each subject's group, or `None` for one without."""
        return self.fields.get(column_key(self.group or "")) or [None] * len(self.subjects)

    def hide_after(self, cutoff: float) -> None:
        """Drop the observations that were made after this time."""
        for key, variable in self.variables.items():
            self.variables[key] = variable.where(~(variable.times > cutoff))


def canonical_names(counts: Mapping[str, int], known: Sequence[str], spelling: Spelling, what: str) -> dict[str, str]:
    """Map each text to one name for all its spellings.

    Args:
        counts: How often each text occurs.
        known: A run's names, which match in any spelling.
        spelling: The setting, which decides for the other texts.
        what: What an error calls the texts.
    """
    known_by_key = {label_key(name): name for name in known}
    names = {}
    others = Counter[str]()
    for text, count in counts.items():
        if text in known:
            names[text] = text
        elif label_key(text) in known_by_key:
            names[text] = known_by_key[label_key(text)]
        else:
            others[text] = count
    return names | unify_spellings(others.elements(), spelling=spelling, what=what)
