"""Subjects as a data set. Observations stay a list until their batch is made, and are never put on a grid."""

import zlib
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from treadle._recipes.image.samples import digest
from treadle._recipes.timeseries.encoding import channel_names, channels
from treadle._recipes.timeseries.records import Records


class Series(NamedTuple):
    """One subject, or with a first dimension more a batch. A step is a time at which anything was observed."""

    ages: Tensor
    """(steps,): the time left until the assessment, in mean gaps. It is 0 in the padding, which comes last."""
    values: Tensor
    """(steps, channels), and NaN where a channel was not observed."""
    static: Tensor
    """(static channels + 1,), likewise. The last is the time of the assessment."""
    target: Tensor


class Observations:
    """Every subject's, encoded. Of repeated rows the mean counts."""

    def __init__(self, records: Records, facts: Mapping[str, Any], cutoff: float | None) -> None:
        variables, count = facts["variables"], len(records.subjects)
        self.subjects, self._clock, self._cutoff = records.subjects, facts["clock"], cutoff
        self._static = np.full((count, len(channel_names(variables, static=True))), np.nan, np.float32)
        for place, own in enumerate(channels(records, variables, static=True)):
            if own:
                self._static[:, place] = own.means(count)
        self._width = len(channel_names(variables, static=False))
        found = {place: own for place, own in enumerate(channels(records, variables, static=False)) if own}
        subjects = np.concatenate([np.empty(0, np.int32), *(own.subjects for own in found.values())])
        order = np.argsort(subjects, kind="stable")
        self._starts = np.append(0, np.bincount(subjects, minlength=count).cumsum())
        self._channels = np.array([*found], np.int32).repeat([len(own.values) for own in found.values()])[order]
        self._times, self._values = (
            np.concatenate([np.empty(0, np.float32), *(getattr(own, part) for own in found.values())])[order]
            for part in ("times", "values")
        )

    def content(self, subjects: np.ndarray) -> int:
        """A checksum of their observations, whatever the order of the rows."""
        parts = (
            np.sort(part[slice(*self._starts[n : n + 2])]) for n in subjects for part in (self._times, self._values)
        )
        return reduce(
            lambda crc, part: zlib.crc32(np.nan_to_num(part).tobytes(), crc),
            [self._static[subjects].round(4), *parts],
            0,
        )

    def of(self, subject: int, target: Any) -> Series:
        span = slice(*self._starts[subject : subject + 2])
        times = self._times[span]
        if np.isnan(times).any():  # what changed in the training data has no time here: it counts from the start
            times = np.nan_to_num(times, nan=np.nan_to_num(np.fmin.reduce(times)))
        times, steps = np.unique(times, return_inverse=True)
        cells, size = steps * self._width + self._channels[span], len(times) * self._width
        with np.errstate(invalid="ignore"):
            values = np.bincount(cells, self._values[span], size) / np.bincount(cells, minlength=size)
        clock = self._clock
        end = self._cutoff if self._cutoff is not None else times[-1] if len(times) else clock["mean"]
        static = np.append(self._static[subject], np.clip((end - clock["mean"]) / (clock["spread"] or 1), -8, 8))
        parts = (end - times) / clock["gap"], values.reshape(len(times), self._width), static
        return Series._make([*(torch.from_numpy(part.astype(np.float32)) for part in parts), torch.as_tensor(target)])


class Subjects(Dataset):
    def __init__(
        self,
        observations: Observations,
        places: np.ndarray,
        targets: np.ndarray,
        clusters: Mapping[str, str] | None = None,
    ) -> None:
        self._clusters = clusters or {}
        self.observations, self.places, self.targets = observations, places, targets
        self.fingerprint = digest(
            [[self.sample_name(index) for index in range(len(self))], targets.tolist(), observations.content(places)]
        )

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> Series:
        return self.observations.of(self.places[index], self.targets[index])

    def sample_name(self, index: int) -> str:
        return self.observations.subjects[self.places[index]]

    def sample_group(self, index: int) -> str:
        """Shared by subjects that are not independent: those of a group, and copies."""
        name = self.sample_name(index)
        return f"cluster {self._clusters[name]}" if name in self._clusters else f"subject {name}"


def collate(series: Sequence[Series]) -> Series:
    """With one step of padding at least, for a batch in which nobody has any."""
    width = series[0].values.shape[1]
    ages = pad_sequence([*(own.ages for own in series), torch.zeros(1)], batch_first=True)
    values = pad_sequence([*(own.values for own in series), torch.zeros(1, width)], True, torch.nan)
    return Series(
        ages[:-1], values[:-1], torch.stack([own.static for own in series]), torch.stack([own.target for own in series])
    )
