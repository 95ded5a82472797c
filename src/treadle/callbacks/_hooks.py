"""The `Callback` base class with its hooks, and the part of the `Trainer` that a hook may use."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn


class Loop(Protocol):
    """What a callback may use of the `Trainer`. Every hook gets it as `trainer`."""

    run_dir: Path | None
    """The run's folder, if it has one."""

    @property
    def model(self) -> nn.Module:
        """The model, without the wrappers of DDP or `torch.compile`."""

    @property
    def optimizer(self) -> Any:
        """The optimizer, or the list or dict of them, as it was given."""

    @property
    def device(self) -> torch.device:
        """The device that this process trains on."""

    @property
    def step(self) -> int:
        """The number of updates attempted so far."""

    @property
    def epoch(self) -> int:
        """The number of epochs completed so far."""

    @property
    def share(self) -> float:
        """The fraction of the run that is done, from 0 to just under 1."""

    @property
    def batch(self) -> Any:
        """This process's share of the step's batch, on the device. It exists from `on_batch` on."""

    @property
    def loss(self) -> float:
        """The mean loss of the step's whole batch, in `on_gradients` and `on_step`."""

    @property
    def outputs(self) -> Any:
        """The model's outputs for `batch`, detached, in `on_gradients` and `on_step`."""

    @property
    def history(self) -> list[dict[str, float]]:
        """A copy of the history: a row for each epoch, and for each validation within one."""

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that should print and write."""

    def higher_is_better(self, name: str) -> bool:
        """Return the direction of a metric, or raise a `SettingError` if it is unknown.

        Args:
            name: the metric's name in the history, such as `"val/accuracy"`.
        """

    def stop(self, reason: str = ...) -> None:
        """Ask for the run to end after this step.

        Args:
            reason: why it ended, for the log and the run's metadata.
        """

    def save(self, *, pin: bool = ...) -> None:
        """Ask for a checkpoint after this step.

        Args:
            pin: whether it is never deleted, so that a branch can start from it later.
        """

    def log(self, name: str, value: Any) -> None:
        """Record a value for this step, in `steps.jsonl` and wherever steps are shown.

        Args:
            name: the name of its curve.
            value: a number, or a vector of them.
        """

    def keep_weights(self, label: str) -> None:
        """Keep the weights as they are now, for `load(label)`.

        Args:
            label: a name for them. They replace any weights that had it.
        """

    def drop_weights(self, label: str) -> None:
        """Give up weights that `keep_weights` kept.

        Args:
            label: the name that they were kept under.
        """

    def load(self, source: str | Path, *, strict: bool = ...) -> None:
        """Load weights into the model.

        Args:
            source: `"best"`, `"last"`, `"ema"`, a label of `keep_weights`, or the path of a file, checkpoint or run.
            strict: whether to refuse weights that do not match the model. Otherwise those that fit are loaded.
        """

    def averaged(self) -> AbstractContextManager[None]:
        """Return a context within which the model holds the EMA of its weights."""

    def evaluate(self, loader: Any) -> dict[str, Any]:
        """Return the loss, the metrics and the number of `samples`, for the model as it is.

        Args:
            loader: a `DataLoader`, or an iterable of batches.
        """

    def predict(self, loader: Any, forward: Callable[[Any, Any], Any] | None = ...) -> Any:
        """Return the model's outputs, on the CPU and in data set order.

        Args:
            loader: a `DataLoader`, or an iterable of batches.
            forward: a function of the model and a batch, to call in place of `model(batch[0])`.
        """

    def print(self, text: object, *more: object) -> None:
        """Show a line once, whatever the number of processes, and keep it in the run's log.

        Args:
            text: the line, or any value.
            *more: further values. They are joined with spaces, as by `print`.
        """

    def add_picture(self, name: str, image: Any) -> None:
        """Log a picture at this step, in the run's folder and in TensorBoard.

        Args:
            name: the name of the series that it belongs to.
            image: a tensor or an array of one picture or of a batch, a Pillow image, or a matplotlib figure.
        """


class Callback:
    """The base class of callbacks. Override the hooks that you need.

    Attributes are saved in every checkpoint and restored at a resume, except those whose names start with an
    underscore. Define `state_dict` and `load_state_dict` to choose otherwise.
    """

    needs_outputs = False
    """Set it to read `trainer.outputs` with gradient accumulation. All micro-batches' outputs then stay in memory."""

    def watches(self) -> Sequence[str]:
        """Return the names of the metrics that this callback reads. A misspelt one is refused before training."""
        return ()

    def settings(self) -> Mapping[str, Any]:
        """Return the settings that affect the result. A resume with other values is refused."""
        return {}

    def row_values(self, trainer: Loop) -> Mapping[str, Any]:
        """Return numbers to add to each row of the history, by name. A tensor of several is logged as a histogram.

        Args:
            trainer: the running `Trainer`.
        """
        return {}

    def on_start(self, trainer: Loop) -> None:
        """Called at every start and resume, once the state is restored.

        Args:
            trainer: the running `Trainer`. Its `step` is 0 in a new run.
        """

    def on_batch(self, trainer: Loop) -> None:
        """Called before each step.

        Args:
            trainer: the running `Trainer`. Its `step` and `epoch` count those that are done.
        """

    def on_gradients(self, trainer: Loop) -> None:
        """Called between the backward pass and the update.

        Args:
            trainer: the running `Trainer`. Its model's gradients are the whole batch's, unscaled and not yet clipped.
        """

    def on_step(self, trainer: Loop) -> None:
        """Called after each update.

        Args:
            trainer: the running `Trainer`. Its `step` includes this update.
        """

    def on_eval(self, trainer: Loop, scores: Mapping[str, float]) -> None:
        """Called after each new row of the history: at the end of an epoch, and at a validation within one.

        Args:
            trainer: the running `Trainer`.
            scores: the new row, with names such as `"epoch"` and `"val/loss"`.
        """

    def on_end(self, trainer: Loop) -> None:
        """Called when the run has finished, or a callback has stopped it.

        Args:
            trainer: the running `Trainer`.
        """

    def on_exit(self, trainer: Loop) -> None:
        """Called whenever `fit` is left after `on_start`, also by an error or a signal. Release resources here.

        Args:
            trainer: the `Trainer` whose `fit` is being left.
        """
