"""A thread for calls to a tracker or a store, which cannot disturb training's random numbers or its forked workers."""

import os
import random
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_SECONDS_FOR_IMPORTS = 5.0

_lock = threading.Lock()
_generators: dict[int, random.Random] = {}
"""The private generator of each isolated thread, by the thread's id."""
_requests: Counter[int] = Counter()
_originals: dict[str, Callable[..., Any]] = {}
"""The functions of the module `random` that have been replaced, by name."""


def start_isolated_thread(work: Callable[[], None], name: str) -> threading.Thread:
    """Start a daemon thread in which the functions of the module `random` draw from a generator of its own.

    Client libraries call them for names and for the jitter of retries. On the global generator, such a draw would
    change the numbers that the step or the sample of that moment gets. The module is put back when the last such
    thread ends.
    """
    is_isolated = threading.Event()

    def run() -> None:
        with private_random(threading.get_ident()):
            is_isolated.set()
            work()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    is_isolated.wait()
    return thread


@contextmanager
def private_random(thread: int) -> Iterator[None]:
    """Give the thread with this id a generator of its own meanwhile. Several callers may ask for one thread."""
    with _lock:
        if not _generators:
            _route_draws_by_thread()
        _generators.setdefault(thread, random.Random())
        _requests[thread] += 1
    try:
        yield
    finally:
        with _lock:
            _requests[thread] -= 1
            if _requests[thread] <= 0:
                del _requests[thread]
                _generators.pop(thread, None)
            if not _generators:
                _restore_random()


def _route_draws_by_thread() -> None:
    """Replace each function of `random` that draws from its global generator."""
    for name in random.__all__:
        function = getattr(random, name)
        if isinstance(getattr(function, "__self__", None), random.Random):
            _originals[name] = function
            setattr(random, name, _routed(name, function))


def _routed(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that draws from the calling thread's private generator, or else calls `original`."""

    def draw(*args: Any, **kwargs: Any) -> Any:
        generator = _generators.get(threading.get_ident())
        function = original if generator is None else getattr(generator, name)
        return function(*args, **kwargs)

    draw.__module__ = "random"  # so that a data set that holds it can be pickled for its workers
    draw.__name__ = draw.__qualname__ = name
    return draw


def _restore_random() -> None:
    vars(random).update(_originals)
    _originals.clear()


def _wait_for_imports() -> None:
    """Delay a fork while an isolated thread imports a module. The child would hang when it imports that module."""
    if not _generators or threading.get_ident() in _generators:
        return
    deadline = time.monotonic() + _SECONDS_FOR_IMPORTS
    while _is_importing() and time.monotonic() < deadline:
        time.sleep(0.01)


def _is_importing() -> bool:
    """Return whether any isolated thread is within an import."""
    stacks = [frame for thread, frame in sys._current_frames().items() if thread in _generators]
    return any(
        frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        for stack in stacks
        for frame, _ in traceback.walk_stack(stack)
    )


def _forget_threads() -> None:
    """Reset this module in a forked process, which has none of its parent's threads."""
    global _lock
    _lock = threading.Lock()
    _generators.clear()
    _requests.clear()
    _restore_random()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_imports, after_in_child=_forget_threads)
