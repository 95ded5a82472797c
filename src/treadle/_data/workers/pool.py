"""Starting and stopping DataLoader worker processes.

They survive a stop signal to the process group, so that the run can save, but they never outlive their parent.
"""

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
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from treadle._data.batch import Batch
from treadle._data.fetch import BatchFetcher, BatchRequest
from treadle._data.workers.link import WorkerLink, answer_parent, dismiss_workers
from treadle.errors import TreadleError

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]
_SECONDS_TO_FINISH_A_BATCH = 5
_SECONDS_TO_EXIT = 2
_SECONDS_TO_DIE = 5

# Keeps the links open for as long as their workers are known.
_links_by_process: "weakref.WeakKeyDictionary[BaseProcess, list[WorkerLink]]" = weakref.WeakKeyDictionary()


class WorkerPool:
    """Torch's own workers, set up as `loader` describes, each answering requests with `fetcher[request]`."""

    def __init__(self, loader: DataLoader, fetcher: BatchFetcher, *, pin_memory: bool) -> None:
        self._sampler = _RequestSampler()
        self._iterator: Any = None
        self._processes: set[BaseProcess] = set()
        self._request_loader: DataLoader = DataLoader(
            fetcher,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_unchanged,
            num_workers=loader.num_workers,
            pin_memory=pin_memory,
            timeout=loader.timeout,
            worker_init_fn=partial(_init_pool_worker, loader.worker_init_fn, loader.dataset),
            multiprocessing_context=loader.multiprocessing_context,
            generator=torch.Generator(),  # or `iter` would draw from the global one
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=True,
        )

    def fetch(self, requests: Iterable[BatchRequest]) -> Iterator[Batch | TreadleError]:
        """Return the results in order, as an iterator. The first call starts the workers."""
        self._sampler.requests = requests
        children_before = set(multiprocessing.active_children())
        with stop_signals_blocked(self._request_loader):
            self._iterator = iter(self._request_loader)
        self._processes |= set(multiprocessing.active_children()) - children_before
        return self._iterator

    def close(self) -> None:
        end_workers(self._iterator, self._processes)
        self._iterator = None
        self._processes = set()


def end_workers(iterator: object, processes: Collection[BaseProcess]) -> None:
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


def _kill(processes: Collection[BaseProcess]) -> None:
    for process in processes:
        process.kill()  # one that is stuck has ignored torch's SIGTERM
    for process in processes:
        process.join(_SECONDS_TO_DIE)  # a wait for a dead disk may outlast even that


def _dismiss(processes: Iterable[BaseProcess]) -> None:
    """Tell the workers to exit, whatever they are doing."""
    for link in {link for process in processes for link in _links_by_process.get(process, ())}:
        link.dismiss(only_if_busy=False)


class _RequestSampler:
    """A sampler whose items can be replaced, so that the same workers serve one series of requests after another."""

    requests: Iterable[BatchRequest] = ()

    def __iter__(self) -> Iterator[BatchRequest]:
        return iter(self.requests)


def _unchanged(batch: object) -> object:
    return batch


@contextmanager
def stop_signals_blocked(loader: object) -> Iterator[None]:
    """Block the stop signals, so that workers that `loader` starts in here are deaf to them from their first instant.

    The workers of a `DataLoader` also get a `WorkerLink`: they die with this process, and can say where they are stuck.
    """
    with_workers = loader if isinstance(loader, DataLoader) and loader.num_workers > 0 else None
    with nullcontext() if with_workers is None else _linking_workers(with_workers):
        # Without workers there is nothing to protect, and programs that the dataset starts would inherit the mask.
        loads_in_process = isinstance(loader, DataLoader) and with_workers is None
        if loads_in_process or not hasattr(signal, "pthread_sigmask"):
            yield
            return
        if with_workers is not None and _start_method(with_workers) != "fork":
            resource_tracker.ensure_running()  # or their first queue would start it, which unblocks SIGINT and SIGTERM
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_method(loader: DataLoader) -> str | None:
    return (loader.multiprocessing_context or multiprocessing).get_start_method()


@contextmanager
def _linking_workers(loader: DataLoader) -> Iterator[None]:
    """Give a `WorkerLink` to each worker that `loader` starts in here."""
    _dismiss_workers_at_exit(os.getpid())
    links = [WorkerLink(worker_id) for worker_id in range(loader.num_workers)]
    children_before = set(multiprocessing.active_children())
    worker_init_fn = loader.worker_init_fn
    loader.worker_init_fn = partial(_start_linked_worker, [link.worker_end for link in links], worker_init_fn)
    try:
        yield
    finally:
        loader.worker_init_fn = worker_init_fn
        for link in links:
            link.worker_end.close()
        for process in set(multiprocessing.active_children()) - children_before:
            _links_by_process[process] = links


@cache
def _dismiss_workers_at_exit(pid: int) -> None:
    """Register this once per process. Python would send them the SIGTERM that they ignore, and wait for ever."""
    multiprocessing.util.Finalize(None, _end_all_workers, exitpriority=0)


def _end_all_workers() -> None:
    dismiss_workers(only_busy=False)
    workers = [process for process in multiprocessing.active_children() if process in _links_by_process]
    for process in workers:
        process.join(_SECONDS_TO_EXIT)
    _kill(workers)  # one whose native code holds the GIL cannot be told anything


def _start_linked_worker(
    sockets: list[socket.socket], worker_init_fn: Callable[[int], None] | None, worker_id: int
) -> None:
    """In a new worker: survive the stop signals, answer on its own socket, and then run `worker_init_fn`."""
    _survive_stop_signals()
    worker_socket = sockets[worker_id]
    for other_socket in sockets:
        if other_socket is not worker_socket:
            other_socket.close()
    if worker_socket.fileno() != -1:  # a subclass may keep this function, and start more workers later
        answer_parent(worker_socket, worker_id)
    if worker_init_fn:
        worker_init_fn(worker_id)


def _survive_stop_signals() -> None:
    """Keep this worker going after a stop signal, since the loop needs its batch to reach the next save.

    They get a handler that does nothing. Were they ignored or blocked, the programs that a dataset starts would inherit
    that, and could not be terminated.
    """
    handled = [signal_number for signal_number in STOP_SIGNALS if signal.getsignal(signal_number) != signal.SIG_IGN]
    for signal_number in handled:
        signal.signal(signal_number, lambda *_: None)
    if sys.platform != "win32":
        for signal_number in handled:
            signal.siginterrupt(signal_number, False)  # native code may not try a system call again
        os.register_at_fork(after_in_child=partial(_restore_defaults, handled))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _restore_defaults(signal_numbers: list[int]) -> None:
    for signal_number in signal_numbers:
        signal.signal(signal_number, signal.SIG_DFL)


def _init_pool_worker(worker_init_fn: Callable[[int], None] | None, dataset: object, worker_id: int) -> None:
    object.__setattr__(get_worker_info(), "dataset", dataset)  # the user's code expects its own, not the fetcher
    if worker_init_fn:
        worker_init_fn(worker_id)
