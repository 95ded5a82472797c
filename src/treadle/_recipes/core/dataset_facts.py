"""The facts that Treadle stores of the data of a recipe without `CustomSplits`."""

from typing import Any, TypedDict

from treadle._recipes.core.dataset_memory import Memory


class DatasetFacts(TypedDict, total=False):
    """A sample's name is its place in what `read` gave, such as `train[17]`."""

    own: dict[str, Any]
    """The recipe's `facts`."""
    input: list[Any] | None
    """The type's name and the shape of the first sample's input, or `None` if that is not one tensor."""

    # How the run knows its data again
    place: str
    """The data's absolute path."""
    data: str
    """A digest of the data sets' lengths and fingerprints."""
    files: str
    """A digest of the beginnings of the first files."""
    stamps: str | None
    """A digest of all files' sizes and times, or `None` if they are not known."""
    probes: dict[str, str]
    """For each split that is not augmented, a digest of a few of its samples."""
    digests: dict[str, str]
    """For each of those splits, a digest of all its samples. It is empty with `copies=ignore`."""

    # The splits
    held_out: dict[str, str | None]
    """By name, the split of each sample that was moved to another, or `None` for one that was left out."""
    clusters: dict[str, str]
    """By name, the cluster of each held-out sample that is not independent of all others."""
    memories: list[Memory]
    """The record of the run's samples, and then those of the runs that it started from."""
