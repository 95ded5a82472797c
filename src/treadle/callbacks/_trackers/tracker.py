"""The callback that the MLflow and Weights & Biases trackers share: when to connect, to send and to finish."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib.util import find_spec

from treadle import _seeding
from treadle._logging.hyperparameters import chosen_settings
from treadle._logging.parent_run import Parent, parent_of
from treadle._run.metadata import read_metadata
from treadle._run.probe import current_probe
from treadle.callbacks._hooks import Callback, Loop
from treadle.callbacks._trackers.receipt import Receipt
from treadle.callbacks._trackers.sender import Connection, FinalStatus, Sender
from treadle.errors import SettingError, warn

_SECONDS_AT_THE_END = 5.0
_SECONDS_TO_SET_UP_A_STORE = 20.0


class DefaultName(str):
    """A name that the user has not chosen, and that the tracker's environment variable therefore replaces."""


DEFAULT_NAME = DefaultName("treadle")


class _Tracker(Callback, ABC):
    """The base of the experiment trackers. It starts a thread that sends the history and the steps."""

    def __init__(self, package: str) -> None:
        if not find_spec(package):
            remedy = f"pip install 'treadle[{package}]'"
            raise SettingError(f"{type(self).__name__} needs a package that is not installed: {remedy}")
        self._package = package
        self._sender: Sender | None = None
        self._has_ended = False
        self._has_reported_failure = False

    @abstractmethod
    def _connect(self, receipt: Receipt, settings: Mapping[str, object], parent: Parent | None) -> Connection:
        """Import the package and read its environment variables, without a call to any server."""

    def on_start(self, trainer: Loop) -> None:
        self._has_ended = False
        self._has_reported_failure = False
        if receipt := self._receipt(trainer):
            self._start_sending(trainer, receipt)

    def on_eval(self, trainer: Loop, scores: Mapping[str, float]) -> None:
        if self._sender is None:
            return
        self._sender.wake()
        if (error := self._sender.error) and not self._has_reported_failure:
            self._has_reported_failure = True
            trainer.print(f"{type(self).__name__} failed, and is tried again in the background: {error}")

    def on_end(self, trainer: Loop) -> None:
        self._has_ended = True

    def on_exit(self, trainer: Loop) -> None:
        if self._has_ended:
            self._finish(trainer, "FINISHED")
        elif isinstance(sys.exception(), Exception):
            self._finish(trainer, "FAILED")
        else:
            self._finish(trainer, "KILLED")

    def _catch_up(self, trainer: Loop) -> None:
        """Send what is still missing of a run that had already ended. The engine calls this in place of the hooks."""
        receipt = self._receipt(trainer)
        if receipt is None or not trainer.history:
            return
        lacks_rows = receipt["step"] < trainer.history[-1]["step"]
        if lacks_rows or receipt["status"] not in ("FINISHED", None):
            self._start_sending(trainer, receipt)
            self._finish(trainer, "FINISHED")

    def _receipt(self, trainer: Loop) -> Receipt | None:
        """Return None if nothing is to be sent: on other ranks, without a run folder, and under `treadle.verify`."""
        if not trainer.is_main or trainer.run_dir is None or current_probe.get():
            return None
        return Receipt(trainer.run_dir.resolve() / f"{self._package}.json")

    def _start_sending(self, trainer: Loop, receipt: Receipt) -> None:
        try:
            with _seeding.preserving_rng():
                metadata = read_metadata(receipt.path.parent) or {}
                connection = self._connect(receipt, chosen_settings(metadata), parent_of(metadata))
        except Exception as error:  # a broken package must not cost a run
            warn(f"{type(self).__name__} failed, and is sent nothing until the run is started again: {error}")
            return
        self._sender = Sender(connection, receipt, lambda: trainer.history)
        if connection.is_local:  # a short run could otherwise exit while a new database is half made
            self._sender.is_prepared.wait(_SECONDS_TO_SET_UP_A_STORE)

    def _finish(self, trainer: Loop, status: FinalStatus) -> None:
        sender = self._sender
        self._sender = None
        if sender is None:
            return
        sender.finish(status, _SECONDS_AT_THE_END)
        if sender.error or sender.missing_rows:
            warn(
                f"{type(self).__name__} failed: {sender.error or 'it did not answer in time'}. It lacks "
                f"{len(sender.missing_rows)} row(s) of the history. Run the same script or command again to send "
                "what is missing."
            )
