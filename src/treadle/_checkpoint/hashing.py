"""Checking the hashes of a checkpoint's files on all the ranks at once, so that each reads only its share."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from treadle._checkpoint.manifest import DamagedCheckpointError, require_hash, shard_number

if TYPE_CHECKING:  # listing runs must not wait for torch
    from treadle._distributed.world import World

T = TypeVar("T")

_waiting_ranks: ContextVar["World | None"] = ContextVar("waiting_ranks", default=None)


def on_main_sharing_hashing(world: "World", function: Callable[[], T]) -> T:
    """Do as `world.on_main(function)`, while the other ranks help with each `require_hashes` that it calls."""
    if world.size == 1:
        return function()

    def call_with_help() -> T:
        token = _waiting_ranks.set(world)
        try:
            return function()
        finally:
            _waiting_ranks.reset(token)
            world.on_main(lambda: None)

    if not world.is_main:
        while (hashes := world.on_main(dict[Path, str])) is not None:  # what rank 0 sends, and None at its end
            _check_own_share(world, hashes)
    return world.on_main(call_with_help)


def require_hashes(hashes: Mapping[Path, str]) -> None:
    """Raise `DamagedCheckpointError` unless each file has its SHA-256."""
    world = _waiting_ranks.get()
    if world is None:
        for path, sha256 in hashes.items():
            require_hash(path, sha256)
        return
    world.on_main(lambda: hashes)
    for problem in _check_own_share(world, hashes):
        if problem:
            raise DamagedCheckpointError(problem)


def _check_own_share(world: "World", hashes: Mapping[Path, str]) -> list[str | None]:
    """Return what each rank has found wrong. A shard file goes to the rank that will load it."""
    problem = None
    try:
        for index, (path, sha256) in enumerate(hashes.items()):
            number = shard_number(path.name)
            if (index if number is None else number) % world.size == world.rank:
                require_hash(path, sha256)
    except DamagedCheckpointError as error:
        problem = str(error)
    return world.gather(problem)
