"""Hearing of signals while the main thread is in native code, where Python runs no handler.

Python writes each signal's number to its wakeup descriptor at once. A thread reads them there.
"""

import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

_subscribers: list[Callable[[int], None]] = []
_listener: "_Listener | None" = None


class _Listener:
    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._previous = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        threading.Thread(target=self._listen, name="treadle-signals", daemon=True).start()

    def close(self) -> None:
        try:
            replaced = signal.set_wakeup_fd(self._previous)
            if replaced != self._writer.fileno():  # an event loop has taken over meanwhile
                signal.set_wakeup_fd(replaced)
        except (OSError, ValueError):  # the previous one has been closed
            signal.set_wakeup_fd(-1)
        with suppress(OSError):
            self._writer.shutdown(socket.SHUT_WR)
        self._writer.close()

    def _listen(self) -> None:
        with self._reader:
            while numbers := self._reader.recv(64):
                if self._previous != -1:  # such as asyncio's
                    with suppress(OSError):
                        os.write(self._previous, numbers)
                for number in numbers:
                    for subscriber in list(_subscribers):
                        subscriber(number)


def subscribe(subscriber: Callable[[int], None]) -> None:
    """From the main thread. `subscriber` is called in another, with each signal that has a Python handler."""
    global _listener
    _subscribers.append(subscriber)
    _listener = _listener or _Listener()


def unsubscribe(subscriber: Callable[[int], None]) -> None:
    global _listener
    if subscriber in _subscribers:
        _subscribers.remove(subscriber)
    if _listener and not _subscribers and threading.current_thread() is threading.main_thread():
        _listener.close()
        _listener = None


def _forget_in_child() -> None:
    """Or a signal to a forked child would count as one to its parent."""
    global _listener
    if _listener:
        signal.set_wakeup_fd(-1)
        _listener._reader.close()
        _listener._writer.close()
        _listener = None
    _subscribers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
