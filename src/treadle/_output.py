"""Standard output and standard error that cannot end or hold up a run.

The disk behind them may be full, the pipe broken or the terminal closed. `GuardedStream` loses the text in those cases,
and remembers why in `failure`. For a reader that has paused it keeps the text, and the process waits at its exit.
"""

import io
import multiprocessing.util
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

_PATIENCE_SECONDS = 1.0
_PATIENCE_AT_EXIT_SECONDS = 24 * 3600.0
_MOST_QUEUED_CHARACTERS = 250_000_000

_exit_is_urgent = False


def set_exit_is_urgent(is_urgent: bool) -> None:
    """A process that a signal has asked to end does not wait for a reader that has paused."""
    global _exit_is_urgent
    _exit_is_urgent = is_urgent


class GuardedStream:
    """Stands in for a text stream. A thread does the writing, and the caller waits for it for a second at most."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.failure: str | None = None
        """Why some text was lost, if any was."""
        self.waits_for_reader = False
        """Whether the text is the program's result, so that a paused reader is waited for."""
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._process = os.getpid()
        self._unfinished_line: list[str] = []
        self._queue: deque[str] = deque()
        self._queued_characters = 0
        self._waits_at_exit = False
        self._lock = threading.RLock()  # a signal handler may print too
        self._all_written = threading.Event()
        self._all_written.set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    @property
    def is_behind(self) -> bool:
        """Whether the reader has yet to take earlier text."""
        return not self._all_written.is_set()

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if not _is_plain_file(self.stream):  # such as a notebook's, which must be written from the caller's thread
            with self._noting_failure():
                self.stream.write(text)
            return len(text)
        self._leave_parent_behind()
        self._unfinished_line.append(text)
        if "\n" in text or "\r" in text:
            self.flush()
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        if not _is_plain_file(self.stream):
            with self._noting_failure():
                self.stream.flush()
            return
        self._leave_parent_behind()
        pieces, self._unfinished_line = self._unfinished_line, []
        if not pieces:
            return
        with self._lock:
            if self._queued_characters > _MOST_QUEUED_CHARACTERS:
                self.failure = "its reader is too far behind"
                return
            self._queue.append("".join(pieces))
            self._queued_characters += len(self._queue[-1])
            if self.is_behind and not self.waits_for_reader:
                return
            needs_writer = not self.is_behind
            self._all_written.clear()
        if needs_writer:
            try:
                threading.Thread(target=self._write_queue, name="treadle-output", daemon=True).start()
            except RuntimeError:  # no thread starts while the interpreter exits
                self._write_queue()
        if not self._all_written.wait(None if self.waits_for_reader else _PATIENCE_SECONDS) and not self._waits_at_exit:
            self._waits_at_exit = True
            # Unlike `atexit`, this also runs in a process of `multiprocessing`.
            multiprocessing.util.Finalize(None, self._wait_while_read, exitpriority=-100)

    def _leave_parent_behind(self) -> None:
        """A forked process has its parent's queue, but not the thread that writes it."""
        if self._process != os.getpid():
            self._start_afresh()
            self.waits_for_reader = True  # a loader's worker is killed when its epoch ends, with whatever it has queued

    def _wait_while_read(self) -> None:
        self.flush()
        left = None
        while left != len(self._queue):
            left = len(self._queue)
            self._all_written.wait(_PATIENCE_SECONDS if _exit_is_urgent else _PATIENCE_AT_EXIT_SECONDS)

    def _write_queue(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._all_written.set()
                    return
                text = self._queue.popleft()
                self._queued_characters -= len(text)
            with self._noting_failure():
                self._write_unbuffered(text)

    def _write_unbuffered(self, text: str) -> None:
        """Text left in Python's buffer would fail again at exit, and turn the exit code into 120."""
        self.stream.flush()
        errors = "backslashreplace" if self.stream.errors == "strict" else self.stream.errors
        data = text.replace("\n", os.linesep).encode(self.stream.encoding, errors)
        file = getattr(self.stream.buffer, "raw", self.stream.buffer)
        while data:
            written = file.write(data)
            if written is None:  # another program has made the pipe non-blocking, and it is full
                time.sleep(0.05)
            data = data[written or 0 :]

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            self.failure = getattr(error, "strerror", None) or str(error)


def guarded(stream: Any) -> GuardedStream:
    """The guard of `sys.stdout` or `sys.stderr`. They are None in a process that was started with them closed."""
    if isinstance(stream, GuardedStream):
        return stream
    if _is_plain_file(stream):
        return _guard_of_file(stream)
    return GuardedStream(io.StringIO() if stream is None else stream)


@lru_cache(8)
def _guard_of_file(stream: io.TextIOWrapper) -> GuardedStream:
    return GuardedStream(stream)


def _is_plain_file(stream: Any) -> bool:
    """Some trackers replace the method `write`, to copy what is printed."""
    return type(stream) is io.TextIOWrapper and "write" not in vars(stream)


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Guard whatever is printed in here, also by the user's own code and by `warnings`."""
    guards = {}
    for name in ("stdout", "stderr"):
        if isinstance(getattr(sys, name), io.TextIOWrapper):
            guards[name] = guarded(getattr(sys, name))
            setattr(sys, name, guards[name])
    try:
        yield
    finally:
        for name, guard in guards.items():
            guard.flush()
            if getattr(sys, name) is guard and not guard.is_behind:  # or later text would overtake what is queued
                setattr(sys, name, guard.stream)


def print_to_stderr(text: str) -> None:
    stream = guarded(sys.stderr)
    stream.write(f"{text}\n")
    stream.flush()


def fill_closed_descriptors() -> None:
    """If a standard stream is closed, the next file to be opened takes its number, and gets what libraries print."""
    with suppress(OSError):
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(descriptor, True)
        os.close(descriptor)
