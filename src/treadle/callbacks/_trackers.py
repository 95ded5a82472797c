"""Copies of a run's history in MLflow and in Weights & Biases."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from treadle import _seeding
from treadle._report.settings import chosen_settings
from treadle._run.metadata import read_metadata
from treadle._run.probe import current_probe
from treadle.callbacks._hooks import Callback, Loop
from treadle.callbacks._tracker_mlflow import MLflowConnection
from treadle.callbacks._tracker_sender import Connection, Receipt, Sender
from treadle.callbacks._tracker_wandb import WandBConnection
from treadle.errors import SettingError, warn

_SECONDS_AT_THE_END = 5.0
_SECONDS_TO_SET_UP_A_STORE = 20.0


class _DefaultName(str):
    """A name that the user has not chosen, and that the package's own variable therefore replaces."""


_TREADLE = _DefaultName("treadle")


class _Tracker(Callback, ABC):
    """Hands each new row of the history to a thread, which sends it."""

    def __init__(self, package: str) -> None:
        if not find_spec(package):
            raise SettingError(f"{type(self).__name__} needs a package that is not installed: pip install {package}")
        self._package = package
        self._sender: Sender | None = None
        self._has_ended = False
        self._has_told_of_failure = False

    @abstractmethod
    def _connect(self, receipt: Receipt, settings: dict[str, Any]) -> Connection:
        """Import the package and read its variables, without a call to any server."""

    def on_start(self, trainer: Loop) -> None:
        self._has_ended = False
        self._has_told_of_failure = False
        if receipt := self._receipt(trainer):
            self._start_sending(trainer, receipt)

    def on_eval(self, trainer: Loop, scores: Mapping[str, float]) -> None:
        if self._sender is None:
            return
        self._sender.offer(trainer.history)
        if (error := self._sender.error) and not self._has_told_of_failure:
            self._has_told_of_failure = True
            trainer.print(f"{type(self).__name__} failed, and is tried again in the background: {error}")

    def on_end(self, trainer: Loop) -> None:
        self._has_ended = True

    def on_exit(self, trainer: Loop) -> None:
        has_failed = isinstance(sys.exception(), Exception) and not self._has_ended
        self._finish(trainer, "FINISHED" if self._has_ended else "FAILED" if has_failed else "KILLED")

    def _catch_up(self, trainer: Loop) -> None:
        """The engine calls this in place of the hooks when the run has ended before: send what is still missing."""
        receipt = self._receipt(trainer)
        if receipt is None or not trainer.history:
            return
        if receipt["step"] < trainer.history[-1]["step"] or receipt["status"] not in ("FINISHED", None):
            self._start_sending(trainer, receipt)
            self._finish(trainer, "FINISHED")

    def _receipt(self, trainer: Loop) -> Receipt | None:
        """None where nothing is to be sent."""
        if not trainer.is_main or trainer.run_dir is None or current_probe.get():
            return None
        return Receipt(trainer.run_dir.resolve() / f"{self._package}.json")

    def _start_sending(self, trainer: Loop, receipt: Receipt) -> None:
        try:
            with _seeding.preserved():
                connection = self._connect(receipt, chosen_settings(read_metadata(receipt.path.parent) or {}))
        except Exception as error:  # a broken package must not cost a run
            warn(f"{type(self).__name__} failed, and is sent nothing until the run is started again: {error}")
            return
        self._sender = Sender(connection, receipt, trainer.history)
        if connection.is_local:  # a short run could otherwise exit while a new database is half made
            self._sender.is_prepared.wait(_SECONDS_TO_SET_UP_A_STORE)

    def _finish(self, trainer: Loop, status: str) -> None:
        sender = self._sender
        self._sender = None
        if sender is None:
            return
        sender.offer(trainer.history)
        sender.finish(status, _SECONDS_AT_THE_END)
        if sender.error or sender.missing_rows:
            warn(
                f"{type(self).__name__} failed: {sender.error or 'it did not answer in time'}. It lacks "
                f"{len(sender.missing_rows)} row(s) of the history. Run the same script or command again to send "
                "what is missing."
            )


class MLflow(_Tracker):
    """Send the settings and the history to an MLflow `experiment`. A resume continues the same MLflow run."""

    def __init__(self, experiment: str = _TREADLE, *, tracking_uri: str | None = None) -> None:
        super().__init__("mlflow")
        self._experiment = None if isinstance(experiment, _DefaultName) else experiment
        self._tracking_uri = tracking_uri

    def _connect(self, receipt: Receipt, settings: dict[str, Any]) -> Connection:
        return MLflowConnection(receipt, settings, self._experiment, self._tracking_uri)


class WandB(_Tracker):
    """The same for Weights & Biases. `options` are those of `wandb.init`, such as `mode="offline"`."""

    def __init__(self, project: str = _TREADLE, **options: Any) -> None:
        super().__init__("wandb")
        self._options = options if isinstance(project, _DefaultName) else {"project": project, **options}

    @property
    def _run(self) -> Any:
        """The package's own object for the latest run."""
        return self._connection.run

    def _connect(self, receipt: Receipt, settings: dict[str, Any]) -> Connection:
        self._connection = WandBConnection(receipt, settings, self._options)
        return self._connection
