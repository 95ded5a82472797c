"""Guards for stdout and stderr, so that printing can neither crash nor block a run.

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
from typing import Any, TypeGuard

_WRITE_TIMEOUT_SECONDS = 1.0
_EXIT_TIMEOUT_SECONDS = 24 * 3600.0
_MAX_QUEUED_CHARACTERS = 250_000_000

_exit_is_urgent = False


def set_exit_is_urgent(is_urgent: bool) -> None:
    """Set whether to exit without waiting for a paused reader, as a process must that a signal has asked to end."""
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
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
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
            with self._recording_failure():
                self.stream.write(text)
            return len(text)
        self._reset_after_fork()
        self._unfinished_line.append(text)
        if "\n" in text or "\r" in text:
            self.flush()
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        if not _is_plain_file(self.stream):
            with self._recording_failure():
                self.stream.flush()
            return
        self._reset_after_fork()
        pieces = self._unfinished_line
        self._unfinished_line = []
        if not pieces:
            return
        with self._lock:
            if self._queued_characters > _MAX_QUEUED_CHARACTERS:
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
        timeout = None if self.waits_for_reader else _WRITE_TIMEOUT_SECONDS
        is_written = self._all_written.wait(timeout)
        if not is_written and not self._waits_at_exit:
            self._waits_at_exit = True
            # Unlike `atexit`, this also runs in a process of `multiprocessing`.
            multiprocessing.util.Finalize(None, self._drain_at_exit, exitpriority=-100)

    def _reset_after_fork(self) -> None:
        """A forked process has its parent's queue, but not the thread that writes it."""
        if self._pid != os.getpid():
            self._reset()
            self.waits_for_reader = True  # a loader's worker is killed when its epoch ends, with whatever it has queued

    def _drain_at_exit(self) -> None:
        """Wait for as long as the reader keeps taking text."""
        self.flush()
        previous_length = None
        while previous_length != len(self._queue):
            previous_length = len(self._queue)
            self._all_written.wait(_WRITE_TIMEOUT_SECONDS if _exit_is_urgent else _EXIT_TIMEOUT_SECONDS)

    def _write_queue(self) -> None:
        """Write until the queue is empty. This is the writer thread."""
        while True:
            with self._lock:
                if not self._queue:
                    self._all_written.set()
                    return
                text = self._queue.popleft()
                self._queued_characters -= len(text)
            with self._recording_failure():
                self._write_unbuffered(text)

    def _write_unbuffered(self, text: str) -> None:
        """Write past Python's buffer. Text left there would fail again at exit, and turn the exit code into 120."""
        self.stream.flush()
        errors = "backslashreplace" if self.stream.errors == "strict" else self.stream.errors
        data = text.replace("\n", os.linesep).encode(self.stream.encoding, errors)
        file = getattr(self.stream.buffer, "raw", self.stream.buffer)
        while data:
            written = file.write(data)
            if written is None:  # another program has made the pipe non-blocking, and it is full
                time.sleep(0.05)
            else:
                data = data[written:]

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            self.failure = getattr(error, "strerror", None) or str(error)


def guard_stream(stream: object) -> GuardedStream:
    """Return the guard of `sys.stdout` or `sys.stderr`. They are None in a process that started with them closed."""
    if isinstance(stream, GuardedStream):
        return stream
    if _is_plain_file(stream):
        return _guard_of_file(stream)
    return GuardedStream(io.StringIO() if stream is None else stream)


@lru_cache(8)
def _guard_of_file(stream: io.TextIOWrapper) -> GuardedStream:
    return GuardedStream(stream)


def _is_plain_file(stream: object) -> TypeGuard[io.TextIOWrapper]:
    """Return whether it is an unmodified text file. Some trackers replace its `write`, to copy what is printed."""
    return type(stream) is io.TextIOWrapper and "write" not in vars(stream)


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Guard whatever is printed in here, also by the user's own code and by `warnings`."""
    guards = {}
    for name in ("stdout", "stderr"):
        if isinstance(getattr(sys, name), io.TextIOWrapper):
            guards[name] = guard_stream(getattr(sys, name))
            setattr(sys, name, guards[name])
    try:
        yield
    finally:
        for name, guard in guards.items():
            guard.flush()
            if getattr(sys, name) is guard and not guard.is_behind:  # or later text would overtake what is queued
                setattr(sys, name, guard.stream)


def print_to_stderr(text: str) -> None:
    stream = guard_stream(sys.stderr)
    stream.write(f"{text}\n")
    stream.flush()


def fill_closed_descriptors() -> None:
    """Open the null device in place of each standard stream that is closed.

    Otherwise the next file to be opened would take its descriptor, and get what libraries print.
    """
    with suppress(OSError):
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(descriptor, True)
        os.close(descriptor)
