"""The risk over time: what `predict` would have said of a subject at each time, from what was known by then."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from treadle.errors import SettingError, did_you_mean
from treadle.recipes import PredictionWriter
from treadle.recipes.explaining import ExplainOptions
from treadle.recipes.outputs import csv_lines, evenly_spaced_indices

from . import pictures
from .dataset import Observations, Series
from .durations import UNIT_NAMES
from .facts import TimeseriesFacts
from .records import Records, Variable

if TYPE_CHECKING:
    from .recipe import Timeseries

_TABLE = "risk.csv"
_PICTURE = "risk.png"
_MAX_TIMES_PER_SUBJECT = 200
_NUM_PICTURED = 12


class Histories(Dataset):
    """An item is a subject as it was known at one of its times. The items go by subject, and then by time.

    The observations are cut before they are encoded, so a static variable too is unknown until it is first observed.

    Args:
        records: All subjects' records.
        facts: The run's facts.
        subjects: Indices into `records.subjects`.
    """

    def __init__(self, records: Records, facts: TimeseriesFacts, subjects: Sequence[int]) -> None:
        self._records = records
        self._facts = facts
        self._variables = {
            key: variable.where(np.argsort(variable.subjects, kind="stable"))
            for key, variable in records.variables.items()
            if key in facts["variables"]
        }
        self.names = [records.subjects[subject] for subject in subjects]
        self._subjects = subjects
        times = [self._times_of(subject) for subject in subjects]
        self.times = np.concatenate(times)
        """Each item's time. It is NaN for a subject that has only values without a time."""
        self.starts = np.cumsum([0, *map(len, times)])
        """Each subject's first item, and then the number of items."""
        self._latest: tuple[int, Observations] | None = None

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, index: int) -> Series:
        position = self._position_of(index)
        if self._latest is None or self._latest[0] != position:
            self._latest = (position, self._encode_history(position))
        return self._latest[1].series(index - self.starts[position], 0.0)

    def sample_name(self, index: int) -> str:
        return self.names[self._position_of(index)]

    def items_of(self, position: int) -> range:
        """Return the items of the subject at this position in `names`."""
        return range(self.starts[position], self.starts[position + 1])

    def _position_of(self, index: int) -> int:
        return int(np.searchsorted(self.starts, index, side="right")) - 1

    def _variables_of(self, subject: int) -> Iterator[tuple[str, Variable]]:
        for key, variable in self._variables.items():
            bounds = np.array([subject, subject + 1], variable.subjects.dtype)  # another type would copy the array
            yield key, variable.where(np.arange(*np.searchsorted(variable.subjects, bounds)))

    def _times_of(self, subject: int) -> np.ndarray:
        """Return when anything was observed. Of too many times, some are taken evenly, with the first and the last."""
        times = np.concatenate([np.empty(0), *(variable.times for _, variable in self._variables_of(subject))])
        times = np.unique(times[~np.isnan(times)])
        if not len(times):
            return np.array([math.nan])
        return times[evenly_spaced_indices(len(times), _MAX_TIMES_PER_SUBJECT)]

    def _encode_history(self, position: int) -> Observations:
        """Return the observations of a made-up subject for each time, which has what was observed up to that time."""
        times = self.times[self.items_of(position)]
        variables = {}
        for key, variable in self._variables_of(self._subjects[position]):
            steps, observations = np.nonzero(~(variable.times > times[:, None]))
            variables[key] = variable.where(observations)._replace(subjects=steps)
        records = replace(self._records, subjects=[self.names[position]] * len(times), variables=variables)
        return Observations(records, self._facts, records.cutoff)


class RiskWriter(PredictionWriter["Timeseries"]):
    """Writes a row for each subject and time, and plots some subjects."""

    def __init__(self, recipe: "Timeseries", out: Path, options: ExplainOptions) -> None:
        super().__init__(recipe, out)
        self.destination = self.destination._replace(name="risk")
        self.files = [_TABLE, _PICTURE]
        self._subjects = options.subjects
        classes = recipe.facts["classes"]
        self._outputs = [f"p_{name}" for name in classes] if classes else recipe.facts["label"]
        self._plotted = list(range(len(self._outputs)))
        if classes and options.class_name is not None:
            self._plotted = [options.class_index(classes) or 0]
        elif classes and len(classes) == 2:
            self._plotted = [1]

    def read(self, inputs: Sequence[str], staged: Path) -> None:
        self.recipe.unlabelled([Path(name) for name in inputs])
        records = self.recipe.predicted_records
        self.inputs = inputs
        self.dataset = Histories(records, self.recipe.facts, self._chosen_subjects(records))
        self.forward = self.recipe.prediction_forward(self.dataset)
        self._cutoff = records.cutoff
        self._time_heading = UNIT_NAMES.get(records.times["unit"] or "", "time")

    def sources(self) -> Iterator[object]:
        yield self._subjects, self._plotted
        yield from super().sources()

    def rows(self, part: range, predictions: Tensor) -> dict[str, bytes]:
        rows: list[Sequence[object]] = [["subject", self._time_heading, *self._outputs]] if part.start == 0 else []
        for index, prediction in zip(part, predictions.tolist(), strict=True):
            values = [float(f"{value:.7g}") for value in prediction]
            rows.append([self.dataset.sample_name(index), float(self.dataset.times[index]), *values])
        return {_TABLE: csv_lines(rows)}

    def samples_to_draw(self) -> list[int]:
        return [index for position in self._pictured() for index in self.dataset.items_of(position)]

    def finish(self, staged: Path, predictions: Tensor) -> None:
        items = [self.dataset.items_of(position) for position in self._pictured()]
        curves = {}
        for subject_items, values in zip(items, predictions.split(list(map(len, items))), strict=True):
            name = self.dataset.sample_name(subject_items[0])
            curves[name] = (self.dataset.times[subject_items], values[:, self._plotted].numpy())
        outputs = [self._outputs[index] for index in self._plotted]
        is_probability = bool(self.recipe.facts["classes"])
        picture = pictures.plot_risk(curves, outputs, self._time_heading, self._cutoff, is_probability=is_probability)
        self.write(staged / _PICTURE, picture)
        if self._cutoff is not None:
            self.recipe.say(
                "The model has learnt from whole records up to the cut-off. It takes an earlier one as if nothing more "
                "had been observed by then, so compare subjects at the same time."
            )

    def summary(self) -> str:
        folder = self.destination.folder
        return (
            f"The predictions over time of {len(self.dataset.names):,} subject(s) are in {folder / _TABLE}, "
            f"with charts of {len(self._pictured())} in {folder / _PICTURE}"
        )

    def _pictured(self) -> list[int]:
        return evenly_spaced_indices(len(self.dataset.names), _NUM_PICTURED)

    def _chosen_subjects(self, records: Records) -> Sequence[int]:
        if not self._subjects:
            return range(len(records.subjects))
        indices = {name: index for index, name in enumerate(records.subjects)}
        for name in self._subjects:
            if name not in indices:
                raise SettingError(f"--subject {name} is in none of the tables.{did_you_mean(name, indices)}")
        return [indices[name] for name in dict.fromkeys(self._subjects)]
