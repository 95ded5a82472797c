"""Worker processes that outlast a signal to the process group, and never outlast their parent."""

import multiprocessing
import multiprocessing.util
import os
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from multiprocessing import resource_tracker
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from treadle._data.workers.link import WorkerLink, answer_parent, dismiss_workers

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]
_SECONDS_TO_FINISH_A_BATCH = 5
_SECONDS_TO_LEAVE = 2
_SECONDS_TO_DIE = 5

# Keeps the links open for as long as their workers are known.
_links_by_process: "weakref.WeakKeyDictionary[Any, list[WorkerLink]]" = weakref.WeakKeyDictionary()


class WorkerPool:
    """Torch's own workers, set up as `loader` describes, each answering requests with `fetcher[request]`."""

    def __init__(self, loader: DataLoader, fetcher: Any, *, pin: bool) -> None:
        self._requests = _Requests()
        self._iterator: Any = None
        self._processes: set[Any] = set()
        self._transport = DataLoader(
            fetcher,
            batch_size=None,
            sampler=self._requests,
            collate_fn=_unchanged,
            num_workers=loader.num_workers,
            pin_memory=pin,
            timeout=loader.timeout,
            worker_init_fn=partial(start_worker, loader.worker_init_fn, loader.dataset),
            multiprocessing_context=loader.multiprocessing_context,
            generator=torch.Generator(),  # or `iter` would draw from the global one
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=True,
        )

    def run(self, requests: Iterable[Any]) -> Iterator[Any]:
        self._requests.source = requests
        before = set(multiprocessing.active_children())
        with signals_held(self._transport):
            self._iterator = iter(self._transport)
        self._processes |= set(multiprocessing.active_children()) - before
        return self._iterator

    def close(self) -> None:
        end_workers(self._iterator, self._processes)
        self._iterator, self._processes = None, set()


def end_workers(iterator: Any, processes: Collection[Any]) -> None:
    """End the worker processes of a `DataLoader`'s iterator."""
    # Torch waits five seconds for each worker that is stuck. This timer ends that wait for all at once.
    timer = threading.Timer(_SECONDS_TO_FINISH_A_BATCH, _dismiss, [processes])
    with suppress(RuntimeError):  # no thread starts while the interpreter exits
        timer.start()
    try:
        # Torch stops workers when their iterator is freed, which a traceback can put off for good.
        getattr(iterator, "_shutdown_workers", lambda: None)()
    finally:  # a signal's handler may raise within that wait
        timer.cancel()
        _kill(processes)


def _kill(processes: Collection[Any]) -> None:
    for process in processes:
        process.kill()  # one that is stuck has ignored torch's SIGTERM
    for process in processes:
        process.join(_SECONDS_TO_DIE)  # a wait for a dead disk may outlast even that


def _dismiss(processes: Iterable[Any]) -> None:
    for link in {link for process in processes for link in _links_by_process.get(process, ())}:
        link.dismiss(only_if_busy=False)


class _Requests:
    source: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.source)


def _unchanged(batch: Any) -> Any:
    return batch


@contextmanager
def signals_held(loader: Any) -> Iterator[None]:
    """Workers that `loader` starts in here are deaf to the stop signals from their first instant.

    Those of a `DataLoader` also die with this process, and can say where they are stuck.
    """
    has_workers = isinstance(loader, DataLoader) and loader.num_workers > 0
    with _linking_workers(loader) if has_workers else nullcontext():
        starts_none = isinstance(loader, DataLoader) and not has_workers
        if starts_none or not hasattr(signal, "pthread_sigmask"):  # a data set's own programs would inherit the mask
            yield
            return
        if has_workers and (loader.multiprocessing_context or multiprocessing).get_start_method() != "fork":
            resource_tracker.ensure_running()  # or their first queue would start it, which unblocks SIGINT and SIGTERM
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def _linking_workers(loader: DataLoader) -> Iterator[None]:
    _dismiss_workers_at_exit(os.getpid())
    links = [WorkerLink(worker) for worker in range(loader.num_workers)]
    before = set(multiprocessing.active_children())
    worker_init_fn = loader.worker_init_fn
    loader.worker_init_fn = partial(_start_linked_worker, [link.far_end for link in links], worker_init_fn)
    try:
        yield
    finally:
        loader.worker_init_fn = worker_init_fn
        for link in links:
            link.far_end.close()
        for process in set(multiprocessing.active_children()) - before:
            _links_by_process[process] = links


@cache
def _dismiss_workers_at_exit(pid: int) -> None:
    """Once for each process. Python would send them the SIGTERM that they ignore, and then wait for ever."""
    multiprocessing.util.Finalize(None, _end_all_workers, exitpriority=0)


def _end_all_workers() -> None:
    dismiss_workers(only_busy=False)
    workers = [process for process in multiprocessing.active_children() if process in _links_by_process]
    for process in workers:
        process.join(_SECONDS_TO_LEAVE)
    _kill(workers)  # one whose native code holds the GIL cannot be told anything


def _start_linked_worker(links: list[socket.socket], then: Callable[[int], None] | None, worker: int) -> None:
    _outlast_stop_signals()
    this_link = links[worker]
    for link in links:
        if link is not this_link:
            link.close()
    if this_link.fileno() != -1:  # a subclass may keep this function, and start more workers later
        answer_parent(this_link, worker)
    if then:
        then(worker)


def _outlast_stop_signals() -> None:
    """The loop needs its batch to reach the next save.

    A handler does nothing with them. Were they ignored or blocked, the programs that a data set starts would inherit
    that, and could not be terminated.
    """
    handled = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    for number in handled:
        signal.signal(number, lambda *_: None)
    if sys.platform != "win32":
        for number in handled:
            signal.siginterrupt(number, False)  # native code may not try a system call again
        os.register_at_fork(after_in_child=partial(_restore_defaults, handled))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _restore_defaults(numbers: list[int]) -> None:
    for number in numbers:
        signal.signal(number, signal.SIG_DFL)


def start_worker(users_init: Callable[[int], None] | None, dataset: Any, worker: int) -> None:
    object.__setattr__(get_worker_info(), "dataset", dataset)  # the user's code expects its own, not the fetcher
    if users_init:
        users_init(worker)
