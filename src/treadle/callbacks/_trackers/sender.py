"""Sending a run's history to an experiment tracker in a background thread: each row once, with retries."""

import threading
from contextlib import suppress
from typing import Literal, Protocol

from treadle.callbacks._trackers.isolated_thread import start_isolated_thread
from treadle.callbacks._trackers.receipt import Abandoned, Receipt

Row = dict[str, float]
FinalStatus = Literal["FINISHED", "FAILED", "KILLED"]

_FIRST_RETRY_SECONDS = 0.5
_LONGEST_RETRY_SECONDS = 60.0
_TRIES_AT_THE_END = 2
_MAX_VALUES_AT_ONCE = 1000


class Connection(Protocol):
    """One run in a tracker. Any method may fail or hang, and may be called again after it failed."""

    is_local: bool
    """Whether `prepare` only works on this machine's disk."""

    def prepare(self) -> None:
        """Set up the client."""

    def open(self) -> int:
        """Find or create the run. Return the last step that it is known to hold."""

    def send(self, rows: list[Row]) -> None:
        """Log these rows of the history."""

    def send_settings(self) -> None:
        """Log the run's settings."""

    def close(self, status: FinalStatus) -> None:
        """Mark the run as ended."""


class Sender:
    """The thread that feeds a `Connection`. The training loop never waits for it, except briefly in `finish`."""

    def __init__(self, connection: Connection, receipt: Receipt, history: list[Row]) -> None:
        self.error: Exception | None = None
        """Why the last try failed, if it did."""
        self.is_prepared = threading.Event()
        """Set once the client has been set up, or has failed."""
        self._connection = connection
        self._receipt = receipt
        self._history = history
        self._final_status: FinalStatus | None = None
        self._sent_step: int = receipt["step"]
        self._is_open = False
        self._has_sent_settings = False
        self._has_work = threading.Event()
        self._is_ending = threading.Event()
        self._is_abandoned = False
        self._thread = start_isolated_thread(self._run, f"treadle-{receipt.path.stem}")

    @property
    def missing_rows(self) -> list[Row]:
        return [row for row in self._history if row["step"] > self._sent_step]

    def offer(self, history: list[Row]) -> None:
        """Hand over the whole history, of which the missing rows will be sent."""
        self._history = history
        self._has_work.set()

    def finish(self, status: FinalStatus, seconds: float) -> None:
        """Wait at most `seconds` for the thread to send the missing rows and to mark the run with `status`."""
        self._final_status = status
        self._is_ending.set()
        self._has_work.set()
        try:
            self._thread.join(seconds)
        finally:
            self._is_abandoned = True
            self._receipt.abandon()

    def _run(self) -> None:
        """Send until the run ends, and retry with exponential backoff."""
        delay = _FIRST_RETRY_SECONDS
        tries_left = _TRIES_AT_THE_END
        while tries_left and not self._is_abandoned:
            self._has_work.clear()
            status = self._final_status
            try:
                self._send_missing()
                if status:
                    self._close(status)
                self.error = None
            except Abandoned:
                break
            except Exception as error:  # a server that is down must not cost a run
                self.error = error
                self._is_open = False
                self.is_prepared.set()
                if status is not None:
                    tries_left -= 1
                self._is_ending.wait(delay)
                delay = min(2 * delay, _LONGEST_RETRY_SECONDS)
                continue
            if status:
                return
            delay = _FIRST_RETRY_SECONDS
            self._has_work.wait()
        if not self._is_abandoned:
            with suppress(Exception):  # the run is not running, and with something missing it is not finished either
                self._connection.close("FAILED" if self._final_status == "FAILED" else "KILLED")

    def _send_missing(self) -> None:
        if not self._is_open:
            self._connection.prepare()
            self.is_prepared.set()
            self._receipt.update(status="RUNNING")
            self._sent_step = self._connection.open()
            self._is_open = True
        try:
            if not self._has_sent_settings:
                self._connection.send_settings()
                self._has_sent_settings = True
        finally:  # settings that the tracker rejects must not keep the rows from it
            while rows := self.missing_rows:
                max_rows = max(1, _MAX_VALUES_AT_ONCE // len(rows[0]))
                rows = rows[:max_rows]
                self._connection.send(rows)
                self._sent_step = int(rows[-1]["step"])

    def _close(self, status: FinalStatus) -> None:
        self._connection.close(status)
        self._receipt.update(status=status, step=self._sent_step)
