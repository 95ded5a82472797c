"""Sending shard files to rank 0 from the ranks that do not share its disk, as when a run is in object storage.

The files go in pieces, so rank 0 needs room for the whole checkpoint on its disk, and not in its memory.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

import torch
import torch.distributed as dist

from treadle._checkpoint.shard_files import PublishedShard, hidden_path, write_hidden
from treadle._distributed.world import World
from treadle.errors import RunError

_PIECE_BYTES = 1 << 25


def relay_shards(run: Path, world: World, shards_by_sender: Mapping[int, Sequence[PublishedShard]]) -> None:
    """Copy the published files of these ranks into rank 0's folder, under the same hidden names.

    Every piece is sent and received whatever fails, so no rank is left waiting. Rank 0 then raises.
    """
    for shard in shards_by_sender.get(world.rank, ()):
        _send(hidden_path(run, shard), world)
    if not world.is_main:
        return
    errors = []
    for sender, shards in shards_by_sender.items():
        for shard in shards:
            pieces = _receive(sender, world)
            try:
                if write_hidden(hidden_path(run, shard), partial(_write_pieces, pieces)) != shard.sha256:
                    raise RunError(f"Rank {sender} could not send a shard of the checkpoint. Check its disk.")
            except RunError as error:
                errors.append(error)
            for _ in pieces:
                pass
    if errors:
        raise errors[0]


def _send(path: Path, world: World) -> None:
    with suppress(OSError), path.open("rb") as file:  # rank 0 sees a failure by the hash
        while piece := file.read(_PIECE_BYTES):
            dist.send(torch.tensor(len(piece)), 0, group=world.host_group)
            dist.send(torch.frombuffer(bytearray(piece), dtype=torch.uint8), 0, group=world.host_group)
    dist.send(torch.tensor(0), 0, group=world.host_group)


def _receive(sender: int, world: World) -> Iterator[memoryview]:
    length = torch.tensor(0)
    while True:
        dist.recv(length, sender, group=world.host_group)
        if not length:
            return
        piece = torch.empty(int(length), dtype=torch.uint8)
        dist.recv(piece, sender, group=world.host_group)
        yield piece.numpy().data


def _write_pieces(pieces: Iterator[memoryview], file: IO[bytes]) -> str:
    hasher = hashlib.sha256()
    for piece in pieces:
        hasher.update(piece)
        file.write(piece)
    return hasher.hexdigest()
