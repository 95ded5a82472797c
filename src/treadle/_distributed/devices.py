"""Choosing this process's device, and joining the process group of a job that `torchrun` launched."""

import atexit
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import cast

import torch
import torch.distributed as dist

from treadle._distributed.world import World
from treadle._output import fill_closed_descriptors, print_to_stderr
from treadle.errors import PeerError, SettingError, is_launched

# Environment variables, each with the launcher that sets it.
_TASK_COUNT_VARIABLES = {"SLURM_STEP_NUM_TASKS": "srun", "OMPI_COMM_WORLD_SIZE": "mpirun", "PMI_SIZE": "mpirun"}
_TASK_RANK_VARIABLES = {"SLURM_PROCID": "srun", "PMIX_RANK": "mpirun"}
_SECONDS_BEFORE_WAIT_NOTICE = 60


def find_device(name: str | torch.device | None) -> torch.device:
    """Return the named device, or the best one available. Under `torchrun` each process takes its local rank's GPU."""
    is_available: dict[str, Callable[[], bool]] = {  # the best first
        "cuda": torch.cuda.is_available,
        "mps": torch.backends.mps.is_available,
        "cpu": lambda: True,
    }
    try:
        if name is None or name == "auto":
            device = torch.device(next(device_type for device_type, check in is_available.items() if check()))
        else:
            device = torch.device(name)
    except RuntimeError:
        raise SettingError(
            f"device={name!r} is no device. Name one such as 'cpu', 'cuda', 'cuda:1' or 'mps'."
        ) from None
    if device.type in is_available and not is_available[device.type]():
        raise SettingError(f"device={name!r} is not available on this machine. Leave it out to use the best one here.")
    if device.type != "cuda":
        return device
    index = device.index
    if index is None:
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    if index >= torch.cuda.device_count():
        raise SettingError(f"There is no cuda:{index}: this machine has {torch.cuda.device_count()} GPU(s).")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def join_world(device: torch.device) -> World:
    """Return the process group that `torchrun` or the user started, or else a `World` of this process alone."""
    fill_closed_descriptors()
    is_joined = dist.is_available() and dist.is_initialized()
    if not is_joined and not is_launched():
        refuse_unjoined_tasks()
    if not dist.is_available():
        return World()
    if not is_joined and is_launched() and int(os.environ["WORLD_SIZE"]) > 1:
        _exit_with_launcher()
        _init_process_group("nccl" if device.type == "cuda" else "gloo")
    if dist.is_initialized() and dist.get_world_size() > 1:
        return _world_of(dist.group.WORLD)
    return World()


def local_world_size() -> int:
    """Return the number of the job's processes on this machine."""
    return _env_int("LOCAL_WORLD_SIZE") or 1


def refuse_unjoined_tasks() -> None:
    """Raise a `SettingError` if this is one of several tasks of SLURM's `srun` or of `mpirun`.

    Each would train the whole model alone, which is seldom what was meant.
    """
    if os.environ.get("TREADLE_INDEPENDENT_TASKS", "0") not in ("", "0"):
        return
    # `SLURM_NTASKS` says nothing: a batch script has it too, and is one process.
    evidence = {name: launcher for name, launcher in _TASK_COUNT_VARIABLES.items() if _env_int(name) > 1}
    if "SLURM_PTY_PORT" in os.environ:  # `srun --pty` gives a shell to its first task alone
        evidence.pop("SLURM_STEP_NUM_TASKS", None)
    evidence |= {name: launcher for name, launcher in _TASK_RANK_VARIABLES.items() if _env_int(name) > 0}
    if evidence:
        name, launcher = next(iter(evidence.items()))
        raise SettingError(
            f"{launcher} started this process as one of several tasks ({name}={os.environ[name]}), and each would "
            f"train alone. For one job, have {launcher} start one torchrun on each machine. If the tasks are meant "
            "to be separate runs, set the environment variable TREADLE_INDEPENDENT_TASKS=1."
        )


def _env_int(variable: str) -> int:
    """Return an environment variable as a number, or 0 if it holds none."""
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0


def _init_process_group(backend: str) -> None:
    with _reporting_a_long_wait():
        store, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(_agree_on_fresh_prefix(store, rank, size), store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    atexit.register(_destroy_process_group)


def _agree_on_fresh_prefix(store: "dist.Store", rank: int, size: int) -> str:
    """Return a prefix for the store's keys that the living ranks share, and that no earlier start has used.

    `torchrun` keeps one store through its restarts, so it holds the addresses of dead processes. Its count of restarts
    will not do as the prefix, since each agent counts only the failures on its own machine. So each rank posts a random
    name, and rank 0 answers whatever name it finds, old or new, until that rank has confirmed.
    """
    name = uuid.uuid4().hex
    if rank != 0:
        store.set(f"treadle/name/{rank}", name)
        prefix = store.get(f"treadle/answer/{name}").decode()
        store.set(f"treadle/confirmed/{prefix}/{rank}", "")
        return prefix
    timeout = store.timeout  # type: ignore[attr-defined]
    deadline = time.monotonic() + timeout.total_seconds()
    missing = list(range(1, size))
    while missing := [other for other in missing if not store.check([f"treadle/confirmed/{name}/{other}"])]:
        if time.monotonic() > deadline:
            raise PeerError(f"Rank {missing[0]} did not join the job in {timeout}. Its own output may say why.")
        for other in missing:
            if store.check([f"treadle/name/{other}"]):
                other_name = store.get(f"treadle/name/{other}").decode()
                store.set(f"treadle/answer/{other_name}", name)
        time.sleep(0.01)
    return name


@contextmanager
def _reporting_a_long_wait() -> Iterator[None]:
    """Print what this rank is waiting for, if the rendezvous takes long."""
    address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    message = (
        f"Rank {os.environ['RANK']} has waited {_SECONDS_BEFORE_WAIT_NOTICE}s for all {os.environ['WORLD_SIZE']} "
        f"processes to meet at {address}, and waits on. Each must reach that address, and make its Trainer."
    )
    timer = threading.Timer(_SECONDS_BEFORE_WAIT_NOTICE, print_to_stderr, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@cache
def _exit_with_launcher() -> None:
    """Die with `torchrun`. It gives each rank a session of its own, so they would outlive a `kill -9` of it."""

    def watch(launcher_pid: int) -> None:
        while os.getppid() == launcher_pid:
            time.sleep(0.1)
        os._exit(1)

    if "TORCHELASTIC_RUN_ID" in os.environ and os.name == "posix":  # on Windows a venv's launcher is the parent
        launcher_pid = int(os.environ.get("TREADLE_LAUNCHER", os.getppid()))
        threading.Thread(target=watch, args=(launcher_pid,), daemon=True).start()


@cache
def _world_of(group: object) -> World:
    """Return one `World` for each default process group. `group` is only the key of the cache."""
    host_group = cast(dist.ProcessGroup, dist.new_group(backend="gloo"))  # every rank is a member
    return World(dist.get_rank(), dist.get_world_size(), host_group)


def _destroy_process_group() -> None:
    _world_of.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
