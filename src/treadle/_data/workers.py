"""Worker processes that outlast a signal to the process group, and never outlast their parent."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import resource_tracker
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Workers:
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
        # Torch stops workers when their iterator is freed, which a traceback can put off for good.
        getattr(self._iterator, "_shutdown_workers", lambda: None)()
        for process in self._processes:
            process.kill()  # one that is stuck has ignored torch's SIGTERM
            process.join()
        self._iterator, self._processes = None, set()


class _Requests:
    source: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.source)


def _unchanged(batch: Any) -> Any:
    return batch


@contextmanager
def signals_held(loader: Any) -> Iterator[None]:
    """Workers that `loader` starts in here are deaf to the stop signals from their first instant."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    has_workers = isinstance(loader, DataLoader) and loader.num_workers
    if has_workers and (loader.multiprocessing_context or multiprocessing).get_start_method() != "fork":
        resource_tracker.ensure_running()  # or their first queue would start it, which unblocks SIGINT and SIGTERM
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def start_worker(users_own: Callable[[int], None] | None, dataset: Any, worker: int) -> None:
    for number in STOP_SIGNALS:  # the loop needs its batch to reach the next save
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    object.__setattr__(get_worker_info(), "dataset", dataset)  # the user's code expects its own, not the fetcher
    if users_own:
        users_own(worker)


def _die_with_parent() -> None:
    # Linux's PR_SET_PDEATHSIG follows the thread that started the worker, and other systems lack it.
    parent, parent_id = multiprocessing.parent_process(), os.getppid()
    assert parent is not None
    while not multiprocessing.connection.wait([parent.sentinel], 0.2) and os.getppid() == parent_id:
        pass
    os._exit(1)
