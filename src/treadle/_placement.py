"""Where this process works: finding its device, and joining its job."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from treadle._world import World
from treadle.errors import SettingError


def find_device(name: str | torch.device | None) -> torch.device:
    """The named device, or the best one present. Under `torchrun` each process takes the GPU of its local rank."""
    present: dict[str, Callable[[], bool]] = {
        "cuda": torch.cuda.is_available,
        "mps": torch.backends.mps.is_available,
        "cpu": lambda: True,
    }
    try:
        device = torch.device(next(kind for kind in present if present[kind]()) if name in (None, "auto") else name)
    except RuntimeError:
        raise SettingError(
            f"device={name!r} is no device. Name one such as 'cpu', 'cuda', 'cuda:1' or 'mps'."
        ) from None
    if not present.get(device.type, lambda: True)():
        raise SettingError(f"device={name!r} is not available on this machine. Leave it out to use the best one here.")
    if device.type != "cuda":
        return device
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise SettingError(f"There is no cuda:{index}: this machine has {torch.cuda.device_count()} GPU(s).")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def join_world(device: torch.device) -> World:
    """The job that `torchrun` or the user started, or this process alone."""
    if not dist.is_available():
        return World()
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ:
        follow_launcher()
        store, rank, size = next(dist.rendezvous("env://"))
        # `torchrun` keeps one store through its restarts, and the addresses in it are those of dead processes.
        store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=size)
        atexit.register(_leave)
    return _world_of(dist.group.WORLD) if dist.is_initialized() and dist.get_world_size() > 1 else World()


@cache
def follow_launcher() -> None:
    """Die with `torchrun`. It gives each rank a session of its own, so they would outlive a `kill -9` of it."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    if "TORCHELASTIC_RUN_ID" in os.environ and os.name == "posix":  # on Windows a venv's launcher is the parent
        threading.Thread(
            target=watch, args=(int(os.environ.get("TREADLE_LAUNCHER", os.getppid())),), daemon=True
        ).start()


@cache
def _world_of(group: Any) -> World:
    return World(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo"))


def _leave() -> None:
    _world_of.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
