"""How a shard file gets from the rank that writes it to the run, and from there to a rank that reads it.

A rank publishes its file under a random hidden name, and rank 0 alone gives it its place. So a rank that has outlived
its job can never write over a file of the run. A rank on another disk sends its file over: see `shard_relay.py`.
"""

import re
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from treadle._checkpoint.frozen_folder import find_frozen_file
from treadle._checkpoint.manifest import shard_name
from treadle._run.files import PARTIAL, FileWriter, rename, reporting_write_errors, sync_file

UNPLACED_NAME = re.compile(r"shard-[0-9a-f]{32}")


class PublishedShard(NamedTuple):
    """A shard file that is on the disk, and has no place in the run yet."""

    sha256: str
    hidden_name: str | None
    """None for a file of frozen tensors that the run has already."""


class ShardFile(NamedTuple):
    """A shard file, as the file that lists it knows it."""

    listed_in: Path
    number: int
    sha256: str
    is_frozen: bool


def publish_shard(run: Path, write: FileWriter) -> PublishedShard:
    """Write one of this rank's shard files where rank 0 can take it. Any rank may call this."""
    path = run / "weights" / f".shard-{uuid.uuid4().hex}{PARTIAL}"
    return PublishedShard(write_hidden(path, write), path.name)


def hidden_path(run: Path, shard: PublishedShard) -> Path:
    assert shard.hidden_name is not None
    return run / "weights" / shard.hidden_name


def write_hidden(path: Path, write: FileWriter) -> str:
    """Write a file that has no place in the run yet, and return its SHA-256."""
    with reporting_write_errors(path):
        path.parent.mkdir(exist_ok=True)
        try:
            with path.open("xb") as file:
                sha256 = write(file)
                sync_file(file)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
    return sha256


def place_shard(run: Path, shard: PublishedShard, target: Path) -> None:
    """Move a published file to its place in the run. Only rank 0 calls this."""
    rename(hidden_path(run, shard), target)


def withdraw_shard(run: Path, shard: PublishedShard) -> None:
    """Delete a published file, unless it was placed."""
    if shard.hidden_name:
        with suppress(OSError):
            hidden_path(run, shard).unlink()


def find_shard(shard: ShardFile) -> Path:
    """Return the path at which this process can open a shard file, whichever rank has written it."""
    if shard.is_frozen:
        return find_frozen_file(shard.sha256, shard.listed_in)
    listed_in = shard.listed_in.resolve() if shard.listed_in.is_symlink() else shard.listed_in
    return listed_in.with_name(shard_name(listed_in.name, shard.number))
