"""All the observations and labels in a user's tables, in one shape whatever their layout."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from treadle._tables import column_key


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
    """For each subject, the text of its label, split, group and event time."""
    label: Sequence[str]
    passed_over: list[str]
    by_file: bool

    def hide_after(self, cutoff: float) -> None:
        for key, own in self.variables.items():
            self.variables[key] = own.where(~(own.times > cutoff))


def key_of(name: str) -> str:
    """The same for `Heart Rate` and `heart_rate`, but not for `Na` and `Na+`, or for `CD4` and `CD4%`."""
    return re.sub(r"[\s_.-]+(?=.)", "", name).casefold() if column_key(name) else name


def plain(text: str) -> str:
    """`2`, `2.0` and `2,0` are one name, and so are `Yes` and `yes`."""
    whole = re.fullmatch(r"\+?(-?\d+)[.,]0*", text)
    return whole[1] if whole else text.casefold()
