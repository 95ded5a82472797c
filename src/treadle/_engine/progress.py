"""How far a run has come: its step, its epoch, its length and its history. Every checkpoint holds this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from treadle._data.batch import Batch
from treadle.errors import SettingError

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
    num_skipped: int = 0
    """The number of steps that `skip_nonfinite` has skipped."""
    parent_step: int | None = None
    """The step at which a branch has left its parent."""
    data_position: tuple[int, int] | None = None
    """The epoch and number of the loader's next batch, where those are not `epoch` and `batch`: see `next_batch`."""
    data_since_step: int = 0
    """In a branch with other data or another batch size, the step after which it has had them."""
    data_offset: int | None = 0
    """How far `step` is ahead of the loader's own count of batches in such a branch, or None if that is not known."""
    schedule_offset: int = 0
    """How far `step` is ahead of what the run's epochs would have taken, had they always been as long as now."""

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

    def advance(self, batch: Batch, steps_per_epoch: int | None) -> None:
        """Count the step that has just trained on `batch`. Without `steps_per_epoch`, the loader ends the epochs."""
        self.step += 1
        if steps_per_epoch or self.data_position:
            data_epoch, batch_number = self.next_batch
            self.data_position = (data_epoch + 1, 0) if batch.ends_epoch else (data_epoch, batch_number + 1)
        ends_epoch = self.batch + 1 == steps_per_epoch if steps_per_epoch else batch.ends_epoch
        if ends_epoch:
            self.epoch += 1
            self.batch = 0
        else:
            self.batch += 1

    @property
    def next_batch(self) -> tuple[int, int]:
        """The loader's epoch, and the number of its next batch.

        They are the run's own, except with `steps_per_epoch`, and in a branch that has begun another stream.
        """
        return self.data_position or (self.epoch, self.batch)

    def loader_step(self, step: int) -> int:
        """Return which of the loader's batches, counted from 1, the run's `step` is trained on."""
        if step <= self.data_since_step:
            raise SettingError(
                f"Step {step} is the parent's, which had other batches. This branch has its own from step "
                f"{self.data_since_step + 1} on."
            )
        if self.data_offset is None:
            raise SettingError("This branch began within a stream of unknown length, so its steps cannot be replayed.")
        return step - self.data_offset

    @property
    def current_epoch(self) -> int:
        """The epoch of the last step, counted from 1."""
        return self.epoch + 1 if self.batch > 0 else self.epoch

    @property
    def has_row(self) -> bool:
        """Whether the history has a row for the last step."""
        return bool(self.history) and self.history[-1]["step"] == self.step
