"""The thread that uploads each new checkpoint, and keeps trying while the store is away.

It holds one snapshot at a time, and then takes the newest. So a slow store skips checkpoints, but never a pinned one,
and costs the local disk one checkpoint more.
"""

import math
import os
import shutil
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from treadle._isolated_thread import start_isolated_thread
from treadle._remote.index import WEIGHTS_INDEX
from treadle._remote.lease import BEAT_SECONDS, Lease, LostRunError
from treadle._remote.publisher import ClosedError, Publisher
from treadle._remote.snapshot import Snapshot
from treadle._remote.store import StoreError
from treadle._run.environment import seconds_from_environment
from treadle._run.text import format_duration
from treadle.errors import RunError

_POLL_SECONDS = 0.1
_LOG_INTERVAL_SECONDS = 60.0
_MAX_RETRY_SECONDS = 5.0
_SLOW_BYTES_PER_SECOND = 1e6
_LOCAL_FAILURES_TO_IGNORE = 5


class Uploader:
    """Keeps the store up to date between `start` and the end of a flush."""

    def __init__(self, folder: Path, publisher: Publisher, lease: Lease, patience: float) -> None:
        self.notices: deque[str] = deque()
        """What the user should be told. The loop takes them out."""
        self._folder = folder
        self._publisher = publisher
        self._lease = lease
        self._patience = patience
        self._is_watching = False
        self._wake = threading.Event()
        self._flushed = threading.Event()
        self._flush_started_at = 0.0
        self._flushes_asked = 0
        self._flushes_published = 0
        self._flushes_done = 0
        self._failure: str | None = None
        self._has_reported_failure = False
        start_isolated_thread(self._run, "treadle-uploader")

    def start(self) -> None:
        """Upload from now on. Call this once a resume has cut the logs back."""
        self._publisher.distrust_logs()
        self._is_watching = True

    def begin_flush(self) -> None:
        """Upload the folder as it is now, and then rest until `start`. One that was given up gets no more time."""
        if self._flushes_done == self._flushes_asked:
            self._flush_started_at = time.monotonic()
        self._is_watching = False
        self._flushes_asked += 1
        self._wake.set()

    def is_flushed(self, seconds: float) -> bool:
        """Wait for the flush for `seconds` at most. Raise `RunError` if it has made no progress for too long."""
        if self._flushes_done < self._flushes_asked:
            self._flushed.wait(seconds)
        self._flushed.clear()
        if self._flushes_done == self._flushes_asked:
            return True
        if self._lease.lost:
            raise self._lease.lost
        if not self._is_overdue():
            return False
        if self._flushes_published == self._flushes_asked:  # the run is safe, and the next writer tidies up
            return True
        raise RunError(
            f"{self._folder} is NOT up to date: its store has taken nothing for {format_duration(self._patience)}. "
            f"{self._failure or 'It does not answer.'} All is saved on this machine, in {self._folder.parent}. Run "
            "the same script or command here again to upload it. Another machine would resume from "
            f"{next(reversed(self._publisher.index.checkpoints), 'the start')}."
        )

    @property
    def is_up_to_date(self) -> bool:
        """Whether a flush has ended, and nothing has been trained since."""
        return not self._is_watching and self._flushes_done == self._flushes_asked > 0

    def close(self) -> None:
        self._publisher.is_closed.set()
        self._wake.set()

    def _is_overdue(self) -> bool:
        """A large file gets more time, for as long as the store answers at all."""
        now = time.monotonic()
        allowed = self._patience
        if now - self._lease.last_contact < max(self._patience, 2 * BEAT_SECONDS):
            allowed += self._publisher.bytes_in_flight / _SLOW_BYTES_PER_SECOND
        return now - max(self._flush_started_at, self._publisher.last_progress) > allowed

    def _run(self) -> None:
        uploaded_saves = None
        uploaded_at = -math.inf
        with suppress(ClosedError, LostRunError):
            while True:
                self._pause(_POLL_SECONDS)
                saves = self._look_at_saves()
                is_due = saves != uploaded_saves or time.monotonic() - uploaded_at >= _LOG_INTERVAL_SECONDS
                if self._flushes_done < self._flushes_asked or (self._is_watching and is_due):
                    self._upload_until_done()
                    uploaded_saves = saves
                    uploaded_at = time.monotonic()
        self._flushed.set()

    def _look_at_saves(self) -> list[object]:
        """Return what changes with each save, and is cheap to look at."""
        marks: list[object] = []
        with suppress(OSError), os.scandir(self._folder / "checkpoints") as entries:
            marks += sorted((entry.name, entry.stat().st_mtime_ns) for entry in entries if entry.name[0] != ".")
        with suppress(OSError):
            marks.append((self._folder / WEIGHTS_INDEX).stat().st_mtime_ns)
        return marks

    def _upload_until_done(self) -> None:
        """After a failure of the store the same snapshot is tried again, so that a poor link still completes one."""
        snapshot: Snapshot | None = None
        flush = self._flushes_asked
        failures = 0
        try:
            while True:
                try:
                    if snapshot is None:
                        flush = self._flushes_asked
                        snapshot = self._publisher.take_snapshot()
                    self._publisher.publish(snapshot)
                    break
                except (ClosedError, LostRunError):
                    raise
                except Exception as error:
                    failures += 1
                    self._note_failure(error, failures)
                    self._pause(min(_POLL_SECONDS * 2 ** min(failures - 1, 10), _MAX_RETRY_SECONDS))
                    if snapshot and (flush < self._flushes_asked or not isinstance(error, StoreError)):
                        shutil.rmtree(snapshot.outbox, ignore_errors=True)
                        snapshot = None
        finally:
            if snapshot:
                shutil.rmtree(snapshot.outbox, ignore_errors=True)
        self._flushes_published = flush
        self._failure = None
        if self._has_reported_failure:
            self._has_reported_failure = False
            self.notices.append(f"Uploading to {self._folder} works again.")
        self._tidy(with_logs=self._flushes_done < flush)
        self._flushes_done = flush
        self._flushed.set()

    def _tidy(self, *, with_logs: bool) -> None:
        try:
            self._publisher.tidy(with_logs=with_logs)
        except (StoreError, OSError) as error:
            self.notices.append(f"The run is uploaded, but what it has replaced may not be deleted yet. {error}")

    def _note_failure(self, error: Exception, failures: int) -> None:
        """A local failure is most often a checkpoint that was replaced while its snapshot was taken."""
        self._failure = str(error)
        if not self._has_reported_failure and (isinstance(error, StoreError) or failures > _LOCAL_FAILURES_TO_IGNORE):
            self._has_reported_failure = True
            self.notices.append(f"An upload failed, and is tried again while the run goes on. {error}")

    def _pause(self, seconds: float) -> None:
        self._wake.wait(seconds)
        self._wake.clear()
        if self._publisher.is_closed.is_set():
            raise ClosedError


def patience_seconds() -> float:
    """Return how long the end of a run waits for a store that takes nothing."""
    return seconds_from_environment("TREADLE_STORE_SECONDS", 60.0)
