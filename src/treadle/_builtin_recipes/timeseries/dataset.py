"""The data set of subjects, and its collate function. Observations stay a list, and are never resampled to a grid."""

import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from treadle.recipes.splits import digest

from .encoding import MAX_STANDARD_SCORE, channel_names, encode_channels
from .facts import TimeseriesFacts
from .records import Records


class Series(NamedTuple):
    """One subject, or with one more leading dimension a batch.

    A step is a time at which anything was observed. The subject is assessed at the cut-off, or else at its last step.
    """

    ages: Tensor
    """(steps,): the time until the assessment, in mean gaps between steps. It is 0 in the padding, which comes last."""
    values: Tensor
    """(steps, channels), and NaN where a channel was not observed."""
    static: Tensor
    """(static channels + 1,), likewise. The last is the standardised time of the assessment."""
    target: Tensor


class Observations:
    """All subjects' encoded observations, in flat arrays that are sorted by subject."""

    def __init__(self, records: Records, facts: TimeseriesFacts, cutoff: float | None) -> None:
        encodings = facts["variables"]
        num_subjects = len(records.subjects)
        self.subjects = records.subjects
        self._time_scales = facts["clock"]
        self._cutoff = cutoff

        self._static = np.full((num_subjects, len(channel_names(encodings, static=True))), np.nan, np.float32)
        for index, channel in enumerate(encode_channels(records, encodings, static=True)):
            if channel:
                self._static[:, index] = channel.means(num_subjects)

        self._num_channels = len(channel_names(encodings, static=False))
        encoded = enumerate(encode_channels(records, encodings, static=False))
        channels = {index: channel for index, channel in encoded if channel}
        subjects = _concatenate([channel.subjects for channel in channels.values()], np.int32)
        order = np.argsort(subjects, kind="stable")
        lengths = [len(channel.values) for channel in channels.values()]
        self._offsets = np.append(0, np.bincount(subjects, minlength=num_subjects).cumsum())
        self._channels = np.array(list(channels), np.int32).repeat(lengths)[order]
        self._times = _concatenate([channel.times for channel in channels.values()], np.float32)[order]
        self._values = _concatenate([channel.values for channel in channels.values()], np.float32)[order]

    def checksum(self, subjects: np.ndarray) -> int:
        """Return a checksum of these subjects' observations, whatever the order of the tables' rows."""
        crc = zlib.crc32(np.nan_to_num(self._static[subjects].round(4)).tobytes())
        for subject in subjects:
            for array in (self._times, self._values):
                crc = zlib.crc32(np.nan_to_num(np.sort(array[self._span(subject)])).tobytes(), crc)
        return crc

    def series(self, subject: int, target: ArrayLike) -> Series:
        """Return one subject's sample. Observations of a channel at the same time are averaged."""
        span = self._span(subject)
        times = self._times[span]
        if np.isnan(times).any():  # what changed in the training data has no time here: it counts from the start
            times = np.nan_to_num(times, nan=np.nan_to_num(np.fmin.reduce(times)))
        times, steps = np.unique(times, return_inverse=True)
        flat_indices = steps * self._num_channels + self._channels[span]
        size = len(times) * self._num_channels
        with np.errstate(invalid="ignore"):
            values = np.bincount(flat_indices, self._values[span], size) / np.bincount(flat_indices, minlength=size)

        scales = self._time_scales
        if self._cutoff is not None:
            assessed_at = self._cutoff
        elif len(times):
            assessed_at = times[-1]
        else:
            assessed_at = scales["mean"]
        standard_time = (assessed_at - scales["mean"]) / (scales["spread"] or 1)
        static = np.append(self._static[subject], np.clip(standard_time, -MAX_STANDARD_SCORE, MAX_STANDARD_SCORE))
        return Series(
            ages=_float_tensor((assessed_at - times) / scales["gap"]),
            values=_float_tensor(values.reshape(len(times), self._num_channels)),
            static=_float_tensor(static),
            target=torch.as_tensor(target),
        )

    def _span(self, subject: int) -> slice:
        return slice(self._offsets[subject], self._offsets[subject + 1])


class SubjectDataset(Dataset):
    """The subjects of one split.

    Args:
        observations: Those of all subjects, which the splits share.
        indices: This split's subjects, as indices into `observations.subjects`.
        targets: One for each of them.
        clusters: By a subject's name, its cluster, if it is not independent of all others.
    """

    def __init__(
        self,
        observations: Observations,
        indices: np.ndarray,
        targets: np.ndarray,
        clusters: Mapping[str, str] | None = None,
    ) -> None:
        self.observations = observations
        self.indices = indices
        self.targets = targets
        self._clusters = clusters or {}
        names = [self.sample_name(index) for index in range(len(self))]
        self.fingerprint = digest([names, targets.tolist(), observations.checksum(indices)])

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Series:
        return self.observations.series(self.indices[index], self.targets[index])

    def sample_name(self, index: int) -> str:
        return self.observations.subjects[self.indices[index]]

    def sample_group(self, index: int) -> str:
        """Return a name that is shared by subjects that are not independent: those of a group, and copies."""
        name = self.sample_name(index)
        return f"cluster {self._clusters[name]}" if name in self._clusters else f"subject {name}"


def collate(samples: Sequence[Series]) -> Series:
    """Pad the samples to one length and stack them."""
    # One more sample, which is dropped again, gives a step of padding to a batch in which nobody has any step.
    num_channels = samples[0].values.shape[1]
    ages = [*(sample.ages for sample in samples), torch.zeros(1)]
    values = [*(sample.values for sample in samples), torch.zeros(1, num_channels)]
    return Series(
        ages=pad_sequence(ages, batch_first=True)[:-1],
        values=pad_sequence(values, batch_first=True, padding_value=torch.nan)[:-1],
        static=torch.stack([sample.static for sample in samples]),
        target=torch.stack([sample.target for sample in samples]),
    )


def _concatenate(arrays: Sequence[np.ndarray], dtype_if_empty: type[np.generic]) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype_if_empty), *arrays])


def _float_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.float32))
