"""Ctrl-C, SIGTERM and SIGUSR1 only set a flag, which the loop reads at its next save point."""

import atexit
import multiprocessing.util
import signal
import threading
import weakref
from collections.abc import Callable, Generator
from types import FrameType
from typing import Any

from treadle._data.workers import STOP_SIGNALS


class Signals:
    def __init__(self, *, alone: bool) -> None:
        self.received = 0
        self._alone = alone
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():  # Python delivers signals to no other
            self._previous = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *exception: object) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == self.received == signal.SIGINT and self._alone:  # `torchrun` repeats the first Ctrl-C
            raise KeyboardInterrupt
        self.received = self.received or number


def exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def closing_at_exit(loop: Generator) -> Callable[[], Any]:
    """A loop that its caller never finishes is saved and closed by the next `fit`, or while Python can still write."""
    reference = weakref.ref(loop)

    def close() -> None:
        atexit.unregister(close)
        in_child.cancel()
        if open_loop := reference():
            open_loop.close()

    atexit.register(close)
    in_child = multiprocessing.util.Finalize(None, close, exitpriority=100)  # it would wait for the workers first
    return close
