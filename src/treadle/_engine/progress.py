"""How far a run has come: its step, its epoch, its length and its history. Every checkpoint holds this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from treadle._data.batch import Batch

Row = dict[str, float]
"""A row of the history, such as `{"epoch": 1, "step": 50, "train/loss": 0.7, "val/loss": 0.8}`."""


class Length(NamedTuple):
    """The length of a whole run."""

    amount: int
    unit: Literal["steps", "epochs"]

    def __str__(self) -> str:
        return f"{self.amount} {self.unit}"


@dataclass
class Progress:
    """The fields' names are keys in checkpoints, and so must not change."""

    step: int = 0
    """The number of steps that are done."""
    epoch: int = 0
    """The number of epochs that are done."""
    batch: int = 0
    """The number of batches that are done within the current epoch."""
    length: Length | None = None
    """The length that was asked for."""
    finished_lengths: list[Length] = field(default_factory=list)
    """The lengths at which the run had finished before it was extended."""
    horizon: int | None = None
    """The total steps of the learning-rate schedules. It may differ from the run's length after it was extended."""
    horizon_epochs: int | None = None
    """The same in epochs, if it was given so. `horizon` then follows the lengths that the epochs turn out to have."""
    stopped: str | None = None
    """The reason, if the run was stopped early."""
    stopped_by: str | None = None
    """The name of the callback that stopped it."""
    ended: bool = False
    """Whether the run has finished or was stopped, and `on_end` has been called."""
    halved_to: int | None = None
    """The micro-batch size that was found to fit in memory. Only `MicroBatchSize` uses it."""
    history: list[Row] = field(default_factory=list)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "Progress":
        progress = cls(**state)
        if progress.length is not None:
            progress.length = Length(*progress.length)
        progress.finished_lengths = [Length(*length) for length in progress.finished_lengths]
        return progress

    def state_dict(self) -> dict[str, Any]:
        """Return the fields by name. A checkpoint holds plain tuples, not named ones."""
        state = dict(vars(self))
        state["length"] = None if self.length is None else tuple(self.length)
        state["finished_lengths"] = [tuple(length) for length in self.finished_lengths]
        return state

    def advance(self, batch: Batch) -> None:
        """Count the step that has just trained on `batch`."""
        self.step += 1
        if batch.ends_epoch:
            self.epoch += 1
            self.batch = 0
        else:
            self.batch += 1

    @property
    def current_epoch(self) -> int:
        """The epoch of the last step, counted from 1."""
        return self.epoch + 1 if self.batch > 0 else self.epoch

    @property
    def has_row(self) -> bool:
        """Whether the history has a row for the last step."""
        return bool(self.history) and self.history[-1]["step"] == self.step
