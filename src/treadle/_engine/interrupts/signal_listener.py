"""Noticing signals while the main thread is in native code, where Python runs no handler.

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
    """Owns the wakeup descriptor and the thread that reads it, for as long as there are subscribers."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._previous_descriptor = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        threading.Thread(target=self._listen, name="treadle-signals", daemon=True).start()

    def close(self) -> None:
        """Give the wakeup descriptor back to its previous owner, and end the thread."""
        try:
            replaced = signal.set_wakeup_fd(self._previous_descriptor)
            if replaced != self._writer.fileno():  # an event loop has taken over meanwhile
                signal.set_wakeup_fd(replaced)
        except (OSError, ValueError):  # the previous one has been closed
            signal.set_wakeup_fd(-1)
        with suppress(OSError):
            self._writer.shutdown(socket.SHUT_WR)
        self._writer.close()

    def _listen(self) -> None:
        with self._reader:
            while signal_numbers := self._reader.recv(64):
                if self._previous_descriptor != -1:  # pass them on to the previous owner, such as asyncio
                    with suppress(OSError):
                        os.write(self._previous_descriptor, signal_numbers)
                for number in signal_numbers:
                    for subscriber in list(_subscribers):
                        subscriber(number)


def subscribe(subscriber: Callable[[int], None]) -> None:
    """Have another thread call `subscriber` with each signal that has a Python handler. For the main thread only."""
    global _listener
    _subscribers.append(subscriber)
    if _listener is None:
        _listener = _Listener()


def unsubscribe(subscriber: Callable[[int], None]) -> None:
    global _listener
    if subscriber in _subscribers:
        _subscribers.remove(subscriber)
    if _listener and not _subscribers and threading.current_thread() is threading.main_thread():
        _listener.close()
        _listener = None


def _forget_in_child() -> None:
    """Drop the listener in a forked child. A signal to the child would otherwise count as one to its parent."""
    global _listener
    if _listener:
        signal.set_wakeup_fd(-1)
        _listener._reader.close()
        _listener._writer.close()
        _listener = None
    _subscribers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
