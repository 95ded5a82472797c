"""The ranks' agreement on a sharded save: all publish their shard files, and only then does rank 0 commit them.

It runs in the writer's threads, over a process group of its own. If a rank fails or dies first, nothing is committed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from treadle._checkpoint.copying import PartCopy, ShardCopy
from treadle._checkpoint.frozen_folder import FrozenFolder
from treadle._checkpoint.shard_files import PublishedShard, publish_shard, withdraw_shard
from treadle._distributed.world import World
from treadle.errors import SettingError, TreadleError

T = TypeVar("T")


class _RankFiles(NamedTuple):
    """What one rank has published of one part: a file for each group of its shards."""

    files: list[PublishedShard]
    non_finite: list[str]
    shapes: list[dict[str, tuple[int, ...]]]
    """Those of the tensors in each file."""


def save_sharded(
    run: Path,
    frozen_folder: FrozenFolder,
    world: World,
    copies: Mapping[str, PartCopy],
    commit: Callable[[Mapping[str, PartCopy]], None],
) -> None:
    """Publish this rank's shards, and have rank 0 call `commit` with the parts, which then know all their files.

    Every rank must call this, and every rank raises if any has failed.
    """
    published: list[PublishedShard] = []

    def publish(group: ShardCopy) -> PublishedShard:
        if group.frozen_file:
            sha256 = group.frozen_file.sha256
            if any(shard.sha256 == sha256 for shard in published) or frozen_folder.has(sha256):  # the EMA shares it
                return PublishedShard(sha256, None)
        published.append(publish_shard(run, group.snapshot.write))
        return published[-1]

    def publish_all() -> dict[str, _RankFiles]:
        return {
            part: _RankFiles(
                files=list(map(publish, copy.shards)),
                non_finite=[] if part == "state" else copy.non_finite_in_shards(),
                shapes=[group.shapes for group in copy.shards],
            )
            for part, copy in copies.items()
        }

    def commit_on_main() -> None:
        if world.is_main:
            commit({part: _with_files(copy, [files[part] for files in by_rank]) for part, copy in copies.items()})

    with world.propagating_failures():
        world.gather(None)  # until rank 0 is here, its last write may still delete frozen files
        try:
            by_rank = _on_every_rank(world, publish_all)
            _on_every_rank(world, commit_on_main)
        finally:
            for shard in published:
                withdraw_shard(run, shard)


def hash_sharded(world: World, copy: PartCopy) -> str:
    """Return the SHA-256 that a part's own file would have, and write nothing. Every rank must call this."""
    hashed = [PublishedShard(group.sha256(), None) for group in copy.shards]
    return _with_files(copy, world.gather(_RankFiles(hashed, [], [group.shapes for group in copy.shards]))).write(None)


def _with_files(copy: PartCopy, by_rank: Sequence[_RankFiles]) -> PartCopy:
    """The ranks that write are the first ones, in the order of their shards."""
    writers = [rank for rank in by_rank if rank.files]
    if any(rank.shapes != writers[0].shapes for rank in writers):
        raise SettingError(
            "The processes hold different sharded tensors, so those cannot be saved. Freeze the same layers on every "
            "process, and let each keep the same sharded tensors in its callbacks."
        )
    return replace(
        copy,
        published=[[rank.files[index] for rank in writers] for index in range(len(copy.shards))],
        non_finite_shards=sorted({name for rank in writers for name in rank.non_finite}),
    )


def _on_every_rank(world: World, function: Callable[[], T]) -> list[T]:
    """Return each rank's result. If any rank raises, all do, so that none is left waiting."""
    results: list[T] = []
    own_error = None
    shared_error = None
    try:
        results.append(function())
    except Exception as error:
        own_error = error
        shared_error = error if isinstance(error, TreadleError) else RuntimeError(f"Rank {world.rank}: {error!r}")
    outcomes = world.gather((results, shared_error))
    for error_of_rank in [own_error, *(error for _, error in outcomes)]:
        if error_of_rank:
            raise error_of_rank
    return [results_of_rank[0] for results_of_rank, _ in outcomes]
