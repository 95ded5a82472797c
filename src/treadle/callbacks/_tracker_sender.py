"""Sending a run's history to a tracker in the background: each row once, with retries."""

import json
import threading
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from treadle._run.files import read_json, write_file
from treadle.callbacks._tracker_thread import start_isolated_thread

Row = dict[str, float]

_FIRST_RETRY_SECONDS = 0.5
_LONGEST_RETRY_SECONDS = 60.0
_TRIES_AT_THE_END = 2
_MAX_VALUES_AT_ONCE = 1000

NO_STEP = -1
"""The last step of a tracker that holds no row. A history may begin at step 0."""


class Abandoned(Exception):
    """`fit` has returned, so the run's folder is no longer this thread's to write."""


class Receipt:
    """The file that says what a tracker has been sent.

    It lies beside the checkpoints and not in them: what has been sent cannot be taken back at a resume.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._values: dict[str, Any] = {"id": None, "step": NO_STEP, "token": uuid.uuid4().hex, **read_json(path)}
        self._lock = threading.Lock()
        self._is_abandoned = False

    def __getitem__(self, key: str) -> Any:
        return self._values.get(key)

    def update(self, **values: Any) -> None:
        with self._lock:
            if self._is_abandoned:
                raise Abandoned
            self._values |= values
            write_file(self.path, json.dumps(self._values).encode())

    def abandon(self) -> None:
        with self._lock:
            self._is_abandoned = True


class Connection(Protocol):
    """One run in a tracker. Any method may fail or hang, and may be called again after it failed."""

    is_local: bool
    """Whether `prepare` only works on this machine's disk."""

    def prepare(self) -> None:
        """Set up the client."""

    def open(self) -> int:
        """Find or create the run. Gives the last step that it is known to hold."""

    def send(self, rows: list[Row]) -> None: ...

    def send_settings(self) -> None: ...

    def close(self, status: str) -> None: ...


class Sender:
    """The loop hands over rows and never waits, but for a few seconds in `finish`."""

    def __init__(self, connection: Connection, receipt: Receipt, history: list[Row]) -> None:
        self.error: Exception | None = None
        """Why the last try failed, if it did."""
        self.is_prepared = threading.Event()
        self._connection = connection
        self._receipt = receipt
        self._history = history
        self._status: str | None = None
        self._sent_step: int = receipt["step"]
        self._is_open = False
        self._has_sent_settings = False
        self._has_news = threading.Event()
        self._is_ending = threading.Event()
        self._is_abandoned = False
        self._thread = start_isolated_thread(self._run, f"treadle-{receipt.path.stem}")

    @property
    def missing_rows(self) -> list[Row]:
        return [row for row in self._history if row["step"] > self._sent_step]

    def offer(self, history: list[Row]) -> None:
        self._history = history
        self._has_news.set()

    def finish(self, status: str, seconds: float) -> None:
        """Give the thread so long to send what is left and to mark the run with `status`."""
        self._status = status
        self._is_ending.set()
        self._has_news.set()
        try:
            self._thread.join(seconds)
        finally:
            self._is_abandoned = True
            self._receipt.abandon()

    def _run(self) -> None:
        delay = _FIRST_RETRY_SECONDS
        tries_left = _TRIES_AT_THE_END
        while tries_left and not self._is_abandoned:
            self._has_news.clear()
            status = self._status
            try:
                self._catch_up()
                if status:
                    self._close(status)
                self.error = None
            except Abandoned:
                break
            except Exception as error:  # a server that is down must not cost a run
                self.error = error
                self._is_open = False
                self.is_prepared.set()
                tries_left -= status is not None
                self._is_ending.wait(delay)
                delay = min(2 * delay, _LONGEST_RETRY_SECONDS)
                continue
            if status:
                return
            delay = _FIRST_RETRY_SECONDS
            self._has_news.wait()
        if not self._is_abandoned:
            with suppress(Exception):  # the run is not running, and with something missing it is not finished either
                self._connection.close("FAILED" if self._status == "FAILED" else "KILLED")

    def _catch_up(self) -> None:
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
                rows = rows[: max(1, _MAX_VALUES_AT_ONCE // len(rows[0]))]
                self._connection.send(rows)
                self._sent_step = int(rows[-1]["step"])

    def _close(self, status: str) -> None:
        self._connection.close(status)
        self._receipt.update(status=status, step=self._sent_step)
