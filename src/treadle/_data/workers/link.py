"""A socket to each worker process, over which it says where it is stuck, or is told to exit.

In the worker a thread answers, since the worker's main thread is the one that hangs.
"""

import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import sys
import threading
import weakref
from contextlib import suppress
from types import FrameType

from treadle._logging import stacks

_DESCRIBE = b"d"
_EXIT_IF_BUSY = b"l"
_EXIT = b"x"
_IDLE = "idle"
_ANSWER_SECONDS = 1.0
_STACK_SIGNAL = getattr(signal, "SIGUSR2", None)

_links: "weakref.WeakSet[WorkerLink]" = weakref.WeakSet()


class WorkerLink:
    """The main process's end of the socket. `worker_end` goes to the worker, which passes it to `answer_parent`."""

    def __init__(self, worker_id: int) -> None:
        self._worker_id = worker_id
        self._parent_pid = os.getpid()
        self._worker_pid: int | None = None
        self._socket, self.worker_end = socket.socketpair()
        weakref.finalize(self, self._socket.close).atexit = False
        _links.add(self)

    def describe(self) -> str | None:
        """Return where the worker is, or None if it is idle or gone."""
        name = f"Worker {self._worker_id}"
        try:
            earlier = self._receive(0)  # its process id, and any answers that came too late
            self._worker_pid = self._worker_pid or int(earlier.partition("\n")[0] or 0)
            if not self._worker_pid:
                return f"{name} has not started yet."
            self._socket.sendall(_DESCRIBE)
            if answer := self._receive(_ANSWER_SECONDS):
                return None if answer.endswith(_IDLE) else answer
            if _STACK_SIGNAL:
                os.kill(self._worker_pid, _STACK_SIGNAL)
            return f"{name} is in native code that holds the GIL.\n{self._receive(_ANSWER_SECONDS)}".rstrip()
        except (OSError, EOFError):
            return None

    def dismiss(self, *, only_if_busy: bool) -> None:
        """Tell the worker to exit. Its code is 0, since torch raises in the main process when one is killed."""
        with suppress(OSError):
            self._socket.sendall(_EXIT_IF_BUSY if only_if_busy else _EXIT)

    def _receive(self, seconds: float) -> str:
        """Wait up to `seconds` for text, and return all that has come."""
        received = b""
        while multiprocessing.connection.wait([self._socket], 0.05 if received else seconds):
            if not (more := self._socket.recv(1 << 16)):
                raise EOFError
            received += more
        return received.decode(errors="replace")


def describe_busy_workers() -> list[str]:
    """Return a stack trace for each worker that is loading."""
    return [text for link in _links_of_this_process() if (text := link.describe())]


def dismiss_workers(*, only_busy: bool) -> None:
    """Tell this process's workers to exit."""
    for link in _links_of_this_process():
        link.dismiss(only_if_busy=only_busy)


def _links_of_this_process() -> list[WorkerLink]:
    return sorted((link for link in list(_links) if link._parent_pid == os.getpid()), key=lambda link: link._worker_id)


def answer_parent(link: socket.socket, worker_id: int) -> None:
    """In a worker: start the thread that answers the main process, and that ends the worker when that dies."""
    if _STACK_SIGNAL:
        faulthandler.register(_STACK_SIGNAL, link.fileno(), all_threads=True)
    with suppress(OSError):
        link.sendall(f"{os.getpid()}\n".encode())
    threading.Thread(target=_answer_until_orphaned, args=(link, worker_id), daemon=True).start()


def _answer_until_orphaned(link: socket.socket, worker_id: int) -> None:
    # Linux's PR_SET_PDEATHSIG follows the thread that started the worker, and other systems lack it.
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent_pid = os.getppid()
    watched: list[int | socket.socket] = [parent.sentinel, link]
    while os.getppid() == parent_pid:
        ready = multiprocessing.connection.wait(watched, 0.2)
        if parent.sentinel in ready:
            break
        if ready and not _answer(link, worker_id):
            watched.remove(link)
    os._exit(1)


def _answer(link: socket.socket, worker_id: int) -> bool:
    """Answer one message, and return whether the link is still open."""
    try:
        message = link.recv(1)
        frames = _frames_of_worker_loop()
        if message == _EXIT or (message == _EXIT_IF_BUSY and not _is_idle(frames)):
            os._exit(0)
        if message == _DESCRIBE:
            answer = _IDLE if _is_idle(frames) else stacks.describe(f"Worker {worker_id}", frames)
            link.sendall(answer.encode(errors="replace"))
    except OSError:
        return False
    return bool(message)


def _frames_of_worker_loop() -> list[FrameType]:
    """Return the main thread's stack, without the parent's frames with which a forked worker's begins."""
    frames = stacks.frames_of(sys._current_frames().get(threading.main_thread().ident or 0))
    starts = [depth for depth, frame in enumerate(frames) if frame.f_code.co_name == "_worker_loop"]
    return frames[starts[-1] :] if starts else frames


def _is_idle(frames: list[FrameType]) -> bool:
    """Return whether torch's worker loop is waiting on its queue of requests."""
    return stacks.runs_in(frames[1:2], "multiprocessing.queues")
