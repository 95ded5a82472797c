"""Real processes that start quickly: each is forked from a server that has imported torch and run nothing."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch._dynamo", "torch._inductor.config", "treadle._engine.trainer", "pytest"])
TIMEOUT = 90


def _child(function, args, kwargs, environment):
    os.setsid()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    try:
        function(*args, **kwargs)
    except KeyboardInterrupt:
        sys.exit(130)


def start(function, *args, environment=None, **kwargs):
    """The process leads a group of its own, which its workers join."""
    process = _CONTEXT.Process(target=_child, args=(function, args, kwargs, environment or {}))
    process.start()
    return process


def finish(process):
    process.join(TIMEOUT)
    if process.is_alive():
        os.killpg(process.pid, signal.SIGKILL)
        raise AssertionError("the process hung")
    return process.exitcode


def call(function, *args, **kwargs):
    return finish(start(function, *args, **kwargs))


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def living_in_group(group):
    members = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, own_group = path.read_text().rpartition(")")[2].split()[:3]
            members += [path.parent.name] if int(own_group) == group and state != "Z" else []
    return members
