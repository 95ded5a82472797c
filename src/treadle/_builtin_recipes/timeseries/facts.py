"""What a `timeseries` run learns from its training data, and stores as JSON."""

from collections.abc import Mapping
from typing import NotRequired, TypedDict


class VariableEncoding(TypedDict):
    """How one variable becomes the model's channels. It has either a `line` or `levels`."""

    name: str
    """As the data spells it."""
    is_static: bool
    """Whether it describes a subject, and does not change over time."""
    line: NotRequired[list[list[float]]]
    """Of a numeric variable, a piecewise linear map as two lists: its knots' raw and normalised values."""
    levels: NotRequired[list[str]]
    """Of a categorical variable, the texts that each get a one-hot channel."""


Encodings = Mapping[str, VariableEncoding]
"""By each variable's key, in the order of the channels."""


class VariableScale(TypedDict):
    """The typical size of a variable's values and times, by which subjects are compared."""

    is_static: bool
    middle: float
    spread: float
    duration: float
    """The mean time since a subject's first observation."""


Scales = Mapping[str, VariableScale]
"""By each variable's key."""


class ColumnRoles(TypedDict):
    """The headings that held the subjects and the times. They come first in other data."""

    subjects: list[str]
    times: list[list[str | None]]
    """Pairs of a time's heading and that of its time of day, if it has one."""
    key: NotRequired[str]
    """The subjects' heading, if it was chosen among the keys of a database's tables."""
    item_names: NotRequired[dict[str, str]]
    """The variable that each code of a long table stands for, if a dictionary named them."""


class TimeAxis(TypedDict):
    """How the training data's times were written."""

    unit: str | None
    """`None` for numbers in an unknown unit."""
    kinds: list[str]
    """Such as dates or durations."""


class ReadingRules(TypedDict):
    """The optional steps of reading. A run reads all data by the same rules."""

    finds_packed_tables: bool
    """Whether workbooks and compressed tables in a folder are read."""
    reviews_time_column: bool
    """Whether the time may be another column than that with the likeliest heading, or a pair of columns."""
    separates_similar_names: bool
    """Whether names such as `PM1.0` and `PM10` are two variables."""
    refuses_parallel_series: bool
    """Whether a subject with several series on one clock, such as sessions, is refused. If not, they are averaged."""
    joins_through_keys: bool
    """Whether tables without the subject are joined through other keys, or read as dictionaries of codes."""


class SubjectManifest(TypedDict):
    """What it takes to recognise the run's subjects in other files."""

    scales: Scales
    """Those with which the subjects' signatures were made."""
    entries: str
    """Each subject's hashed name and group, its split and its signature: an array, compressed and in base64."""
    unlisted_split: str | None
    """The split of a subject in the run's own data that has no entry and was not held out. With `None`, it is new."""


class TimeseriesFacts(TypedDict, total=False):
    """The facts of `timeseries`. A new run has none until it has read its data."""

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
    rules: ReadingRules
    columns: ColumnRoles
    group: str | None
    """The heading of the groups."""
    times: TimeAxis | None
    """With `None`, times stay in the unit of the data at hand."""
    cutoff: float | None
    """The time after which observations are hidden, in that unit."""
    units: dict[str, str]
    """The unit of each variable and label that names one, by its key."""

    # The model's inputs
    variables: dict[str, VariableEncoding]
    """By each variable's key, in the order of the channels."""
    coverage: dict[str, float]
    """By each variable's key, the share of the training subjects that have it."""
    levels_are_shared: bool
    """Whether several people have each level of each variable, so that no level identifies anyone."""
    clock: dict[str, float]
    """The scales of time: the times' `mean` and `spread`, and the mean `gap` between steps.

    Where subjects' series lie far apart in time, `age` is the spread within a series.
    """

    # The subjects and their splits
    held_out: dict[str, str]
    """The split of each validation and test subject, by its name."""
    left_out: list[str]
    """The labelled subjects that are in no split."""
    clusters: Mapping[str, str] | None
    """By name, the cluster of each held-out subject that is not independent of all others.

    With `None`, they are found in the data that is scored.
    """
    witnesses: dict[str, str]
    """By name, a digest of a few training subjects' first values. The run knows its own data by them."""
    manifest: SubjectManifest
    """The record of all its subjects."""
    earlier_manifests: list[SubjectManifest]
    """Those of the runs that it started from, whose training subjects have shaped its weights too."""
    training_findings: list[str]
    """The findings on the split and on the training subjects. They hold for the run's own data alone."""
