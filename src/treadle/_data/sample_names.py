"""Naming the samples of a map-style dataset in messages and reports."""

from collections.abc import Sequence
from contextlib import suppress

from treadle._data.batch import SampleIndex
from treadle._data.fetch import BatchFetcher

_MAX_NAMES = 64


def name_sample(fetcher: BatchFetcher, index: SampleIndex) -> str:
    """Return the dataset's `sample_name`, or a torchvision folder's file, or else the index under any `Subset`."""
    dataset = fetcher.base_dataset
    with suppress(Exception):  # a name must not cost a run
        (index,) = fetcher.base_indices([index])
        if hasattr(dataset, "sample_name"):
            return str(dataset.sample_name(index))
        is_torchvision_folder = any(cls.__name__ == "DatasetFolder" for cls in type(dataset).__mro__)
        if is_torchvision_folder and len(dataset.samples) == len(dataset):
            return str(dataset.samples[index][0])
    return str(index)


def name_samples(fetcher: BatchFetcher, indices: Sequence[SampleIndex]) -> str:
    """Return the names of the first samples, and the number of the rest."""
    names = ", ".join(name_sample(fetcher, index) for index in indices[:_MAX_NAMES])
    if len(indices) > _MAX_NAMES:
        return f"{names} and {len(indices) - _MAX_NAMES} more"
    return names
