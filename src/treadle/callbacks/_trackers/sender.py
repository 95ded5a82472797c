"""Sending a run's history and steps to an experiment tracker in a background thread: each once, with retries.

Both go as one series of rows, in the order of their steps, since Weights & Biases takes no step twice or out of order.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal, Protocol

from treadle._isolated_thread import start_isolated_thread
from treadle.callbacks._trackers.logged_steps import Allowance, NewSpeed, Row, UnsentSteps
from treadle.callbacks._trackers.receipt import NO_STEP, Abandoned, Receipt

FinalStatus = Literal["FINISHED", "FAILED", "KILLED"]

_SECONDS_BETWEEN_ROUNDS = 5.0
_SECONDS_FOR_A_ROWS_STEP = 0.25
_FIRST_RETRY_SECONDS = 0.5
_LONGEST_RETRY_SECONDS = 60.0
_TRIES_AT_THE_END = 2
_WAITS_OF_A_FINISHED_RUN = 6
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
        """Log these rows, whose steps rise."""

    def send_settings(self) -> None:
        """Log the run's settings."""

    def close(self, status: FinalStatus) -> None:
        """Mark the run as ended."""


class Sender:
    """The thread that feeds a `Connection`. The training loop never waits for it, except briefly in `finish`.

    Args:
        read_history: returns a copy of the history so far. It is called from the thread.
    """

    def __init__(self, connection: Connection, receipt: Receipt, read_history: Callable[[], list[Row]]) -> None:
        self.error: Exception | None = None
        """Why the last try failed, if it did."""
        self.is_prepared = threading.Event()
        """Set once the client has been set up, or has failed."""
        self._connection = connection
        self._receipt = receipt
        self._read_history = read_history
        self._allowance = Allowance()
        self._new_speed = NewSpeed(receipt.path.parent)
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
        """The rows of the history that the tracker lacks."""
        return [row for row in self._read_history() if row["step"] > self._sent_step]

    def wake(self) -> None:
        """Have the thread send what is missing now."""
        self._has_work.set()

    def finish(self, status: FinalStatus, seconds: float) -> None:
        """Wait `seconds` for the thread to send the missing rows and to mark the run with `status`.

        A finished run is in no hurry, and waits as long again, a few times, while rows keep arriving.
        """
        history = self._read_history()
        self._read_history = lambda: history  # a thread that hangs must not see the Trainer's next fit
        self._final_status = status
        self._is_ending.set()
        self._has_work.set()
        try:
            for _ in range(_WAITS_OF_A_FINISHED_RUN if status == "FINISHED" else 1):
                step_before = self._sent_step
                self._thread.join(seconds)
                if self._sent_step == step_before:
                    break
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
                self._send_missing(is_ending=status is not None)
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
            self._has_work.wait(_SECONDS_FOR_A_ROWS_STEP if self.missing_rows else _SECONDS_BETWEEN_ROUNDS)
        if not self._is_abandoned:
            with suppress(Exception):  # the run is not running, and with something missing it is not finished either
                self._connection.close("FAILED" if self._final_status == "FAILED" else "KILLED")

    def _send_missing(self, *, is_ending: bool) -> None:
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
            for rows in _in_requests(self._rows_to_send(is_ending=is_ending)):
                self._connection.send(rows)
                self._sent_step = int(rows[-1]["step"])
                self._allowance.spend(len(rows))

    def _rows_to_send(self, *, is_ending: bool) -> list[Row]:
        """Return the missing steps and rows of the history, merged by step, as far as nothing more can come for them.

        The newest step waits until it has its row or a next step: it may yet be validated, if only after a resume.
        """
        steps = UnsentSteps(self._receipt.path.parent, self._sent_step)
        history = self.missing_rows  # read second, so that it has every row before the newest step
        ready_rows = [row for row in history if is_ending or row["step"] <= steps.last_step]
        last_step = max(steps.last_step - 1, int(ready_rows[-1]["step"]) if ready_rows else NO_STEP)
        rows_by_step: dict[float, Row] = {}
        for row in [*steps.rows(last_step, self._allowance.available()), *ready_rows]:
            if row["step"] > self._sent_step:
                rows_by_step.setdefault(row["step"], {}).update(row)
        rows = [rows_by_step[step] for step in sorted(rows_by_step)]
        if rows:
            rows[-1] |= self._new_speed.take()
        return rows

    def _close(self, status: FinalStatus) -> None:
        self._connection.close(status)
        self._receipt.update(status=status, step=self._sent_step)


def _in_requests(rows: list[Row]) -> Iterator[list[Row]]:
    """Yield the rows in groups of at most `_MAX_VALUES_AT_ONCE` values. A larger row goes alone."""
    request: list[Row] = []
    num_values = 0
    for row in rows:
        if request and num_values + len(row) > _MAX_VALUES_AT_ONCE:
            yield request
            request = []
            num_values = 0
        request.append(row)
        num_values += len(row)
    if request:
        yield request
