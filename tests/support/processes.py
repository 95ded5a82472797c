"""Real processes that start quickly: each is forked from a server that has imported all and run nothing."""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["support.preloaded"])
TIMEOUT = 120
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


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


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _as_rank(function, args, kwargs):
    file = Path(f"rank-{os.environ['RANK']}.pickle")
    try:
        outcome = function(*args, **kwargs)
    except Exception as error:
        file.write_bytes(pickle.dumps(error))
        raise
    is_run = isinstance(outcome, tuple) and hasattr(outcome[0], "fit")
    file.write_bytes(pickle.dumps(outcome[1] if is_run else outcome))


def on_ranks(count, function, *args, **kwargs):
    """Run a job on loopback. Gives each rank's exit code, and what it returned or raised."""
    environment = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), **LOOPBACK}
    ranks = [
        start(_as_rank, function, args, kwargs, environment={**environment, "RANK": str(n), "LOCAL_RANK": str(n)})
        for n in range(count)
    ]
    try:
        codes = [finish(rank) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    files = [Path(f"rank-{n}.pickle") for n in range(count)]
    outcomes = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
    for file in files:
        file.unlink(missing_ok=True)
    return codes, outcomes


def results_on(count, function, *args, **kwargs):
    codes, outcomes = on_ranks(count, function, *args, **kwargs)
    assert codes == [0] * count, outcomes
    return outcomes


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def living_in_group(group):
    members = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, process_group = path.read_text().rpartition(")")[2].split()[:3]
            if int(process_group) == group and state != "Z":
                members.append(path.parent.name)
    return members
