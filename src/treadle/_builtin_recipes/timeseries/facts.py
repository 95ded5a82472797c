"""What a `timeseries` run learns from its training data, and stores as JSON."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict


class VariableEncoding(TypedDict):
    """How one variable becomes the model's channels. It has either a `line` or `levels`."""

    name: str
    """As the data spells it."""
    is_static: bool
    """Whether it describes a subject, and does not change over time."""
    line: NotRequired[list[Any]]
    """Of a numeric variable, a piecewise linear map as two lists: its knots' raw and normalised values."""
    levels: NotRequired[list[str]]
    """Of a categorical variable, the texts that each get a one-hot channel."""


Encodings = Mapping[str, VariableEncoding]
"""By each variable's key, in the order of the channels."""


class SubjectManifest(TypedDict):
    """What it takes to recognise the run's subjects in other files."""

    scales: Mapping[str, Mapping[str, Any]]
    """The `Scales` with which the subjects' signatures were made."""
    entries: str
    """Each subject's hashed name and group, its split and its signature: an array, compressed and in base64."""


class TimeseriesFacts(TypedDict, total=False):
    """The facts of `timeseries`. A new run starts with none, and a run of an earlier release lacks some."""

    # The targets
    label: list[str]
    """The headings of the labels."""
    classes: list[str] | None
    """The names of the classes in the order of the model's outputs, or `None` for regression."""
    shares: list[float]
    """For classification: each class's share of the training subjects."""
    target_scales: list[list[float]]
    """For regression: the labels' means, and then their standard deviations."""

    # How the tables were read, so that other data is read in the same way
    by_file: bool
    """Whether some table has a file for each subject."""
    columns: dict[str, Any]
    """Under `subjects` the headings of the subjects, and under `times` pairs of a time's heading and its clock's."""
    group: str | None
    """The heading of the groups."""
    times: dict[str, Any]
    """The `unit` of the times, and their `kinds`, such as dates or durations."""
    cutoff: float | None
    """The time after which observations are hidden, in that unit."""
    units: dict[str, str]
    """The unit of each variable and label that names one, by its key."""

    # The model's inputs
    variables: dict[str, VariableEncoding]
    """By each variable's key, in the order of the channels."""
    coverage: dict[str, float]
    """By each variable's key, the share of the training subjects that have it."""
    clock: dict[str, float]
    """The scales of time: the times' `mean` and `spread`, and the mean `gap` between steps.

    Where subjects' series lie far apart in time, `age` is the spread within a series.
    """

    # The subjects and their splits
    held_out: dict[str, str]
    """The split of each validation and test subject, by its name."""
    left_out: list[str]
    """The labelled subjects that are in no split."""
    clusters: Mapping[str, str]
    """By name, the cluster of each held-out subject that is not independent of all others."""
    witnesses: dict[str, str]
    """By name, a digest of a few training subjects' first values. The run knows its own data by them."""
    manifest: SubjectManifest
    """The record of all its subjects."""
    earlier_manifests: list[SubjectManifest]
    """Those of the runs that it started from, whose training subjects have shaped its weights too."""
