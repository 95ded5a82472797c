"""The settings of the `timeseries` recipe."""

import re
from typing import ClassVar, Literal, Self

from pydantic import field_validator, model_validator

from treadle.recipes import DecisionSettings, Settings, inherited, setting

from .durations import parse_duration

Names = tuple[str, ...]


class TimeseriesSettings(DecisionSettings, Settings):
    """Which columns hold what, how their cells are read, what is predicted, and by which network."""

    FOR_SCORING: ClassVar[frozenset[str]] = Settings.FOR_SCORING | {
        "labels",
        "dictionary",
        "decimal",
        "date_order",
        "time_unit",
        "time_zone",
        "start",
        "units",
        "beyond_limit",
    }
    OF_ITS_DATA: ClassVar[tuple[str, ...]] = ("labels", "dictionary")

    epochs: int = inherited(Settings, "epochs", 20)
    batch_size: int = inherited(Settings, "batch_size", 64)
    lr: float = inherited(Settings, "lr", 2e-3)
    weight_decay: float = inherited(Settings, "weight_decay", 0.1)
    val_share: float = inherited(Settings, "val_share", 0.15)
    test_share: float = setting(0.2, "The share held out to test, if the data has no such split.", "fixed", ge=0, lt=1)

    subject: str | None = setting(
        None, "The subject's column, if its name does not tell; or several, as id+session.", "fixed"
    )
    time: Names | None = setting(None, "The column of times; or one for each table.", "fixed")
    variable: str | None = setting(None, "In a long table, the column of variables.", "fixed")
    value: str | None = setting(None, "In a long table, the column of values.", "fixed")
    label: Names | None = setting(None, "The column to predict; for regression, there may be several.", "fixed")
    labels: str | None = setting(None, "A file with the labels, if it does not lie with the observations.")
    join: Names = setting((), "Keys that join tables without the subject, if their names do not tell.", "fixed")
    dictionary: Names | None = setting(None, "The files that name a long table's codes, if they are not found.")
    merge_codes: Names = setting((), "Names in the dictionary whose several codes are one variable.", "fixed")
    group: str | None = setting(
        "auto", "The column of patients, sites or the like, whose subjects stay in one split; or none.", "fixed"
    )
    inputs: Names | None = setting(None, "The only variables to use; or, as +NAME, one besides the usual.", "fixed")
    exclude: Names = setting((), "Variables not to use.", "fixed")
    categorical: Names = setting((), "Variables whose numbers are codes. Text always is.", "fixed")
    missing: Names | None = setting(None, "What marks a missing value, such as -1, besides NA and the like.", "fixed")
    decimal: Literal["point", "comma"] | None = setting(None, "The decimal mark, if the table does not tell.")
    date_order: Literal["dmy", "mdy", "ymd"] | None = setting(
        None, "How to read 01/02/2024, if the table does not tell."
    )
    units: dict[str, str] | Literal["text"] | None = setting(
        None, "The unit of a variable's bare numbers, as in {weight: kg}; text reads no units.", "fixed"
    )
    beyond_limit: Literal["limit", "half", "missing"] | None = setting(
        None, "What <0.5 counts as: 0.5, 0.25 or nothing.", "fixed"
    )
    sparse: bool = setting(False, "Score or predict although the data lacks most of the run's variables.", "free")
    time_unit: Literal["ms", "s", "min", "h", "d", "w", "mo", "y", "plain"] | None = setting(
        None, "The unit of times that are numbers, if their heading does not tell; plain reads no units.", "fixed"
    )
    time_zone: str | None = setting(None, "The time zone of dates that name none, such as Europe/Paris.", "fixed")
    start: str | None = setting(
        None, "The column of each subject's time zero; first for its first row, or zero for 0.", "fixed"
    )
    cutoff: float | str | None = setting(None, "Hide what was observed after this time, such as 24h or 30d.", "fixed")
    task: Literal["classify", "regress"] | None = setting(None, "By default, as the labels suggest.", "fixed")
    positive: Names | None = setting(  # type: ignore[assignment]
        None, "Labels that count as 1, where all others count as 0.", "fixed"
    )
    event_time: str | None = setting(None, "A column: when the label happened, or following ended.", "fixed")
    horizon: float | str | None = setting(
        None, "Predict whether the positive label happens by this time, such as 5y.", "fixed"
    )

    model: Literal["attention", "simta"] = setting("attention", "The network.", "fixed")
    width: int = setting(64, "The size of the network's layers.", "fixed", ge=2, le=8192)
    layers: int = setting(2, "The number of the network's layers.", "fixed", ge=1, le=64)
    members: int = setting(16, "The ensemble's size: predictors that are trained side by side.", "fixed", ge=1, le=256)
    dropout: float = setting(0.3, "The dropout rate.", ge=0, lt=1)
    modalities: dict[str, Names] | None = setting(
        None, "For simta: groups of variables to summarise apart, as in {lab: [pH, Na]}.", "fixed"
    )
    waves: int = setting(
        0, "Sine waves of the assessment's time, for a label that rises and falls.", "fixed", ge=0, le=1024
    )
    normalise: Literal["quantile", "standard"] = setting(
        "quantile", "quantile tames outliers and skew; standard keeps a straight line.", "fixed"
    )

    @field_validator("label", "inputs", "exclude", "categorical", "missing", "positive", mode="before")
    @classmethod
    def _numbers_as_text(cls, value: object) -> object:
        """Accept `missing: [-1]`, which YAML gives as a list of numbers."""
        if not isinstance(value, (list, tuple)):
            return value
        return [str(item) if isinstance(item, (int, float)) else item for item in value]

    @field_validator("group")
    @classmethod
    def _read_group_keyword(cls, group: str | None) -> str | None:
        return group and {"auto": "auto", "none": None}.get(group.lower(), group)

    @field_validator("cutoff", "horizon")
    @classmethod
    def _check_duration(cls, value: float | str | None) -> float | str | None:
        if not isinstance(value, str) or parse_duration(value):
            return value
        if re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]+)?", value):
            return float(value)
        raise ValueError("give a number and its unit, which is ms, s, min, h, d, w, mo or y, as in 24h")

    def named_inputs(self) -> list[str]:
        """Return the names in `inputs`, without their `+`."""
        return [name.removeprefix("+") for name in self.inputs or ()]

    def has_only_named_inputs(self) -> bool:
        """Return whether `inputs` replaces the usual variables, and does not merely add to them."""
        if self.inputs is None:
            return False
        return not self.inputs or not all(name.startswith("+") for name in self.inputs)

    def named_units(self) -> dict[str, str]:
        """Return the units that `units` gives, by the variable's name."""
        return self.units if isinstance(self.units, dict) else {}

    def group_column(self) -> str | None:
        """Return the column of the groups, if `group` names one."""
        return None if self.group == "auto" else self.group

    def start_column(self) -> str | None:
        """Return the column of each subject's time zero, if `start` names one."""
        return None if self.start in ("first", "zero") else self.start

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if (self.event_time is None) != (self.horizon is None) or (self.event_time and not self.positive):
            raise ValueError("event_time, horizon and positive go together")
        if self.time_unit == "plain" and any(isinstance(length, str) for length in (self.cutoff, self.horizon)):
            raise ValueError("with time_unit=plain, cutoff and horizon are bare numbers")
        if self.positive and self.task == "regress":
            raise ValueError("positive makes two classes, so it does not go with task=regress")
        if self.modalities and self.model != "simta":
            raise ValueError("modalities are for model=simta")
        return self
