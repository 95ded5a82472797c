"""The ranks' agreement on a sharded save: all publish their shard files, and only then does rank 0 commit them.

It runs in the writer's threads, over a process group of its own. If a rank fails or dies first, nothing is committed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from treadle._checkpoint.copying import PartCopy, ShardCopy
from treadle._checkpoint.shard_files import PublishedShard, publish_shard, withdraw_shard
from treadle._checkpoint.shard_relay import relay_shards
from treadle._checkpoint.store import CheckpointStore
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
    store: CheckpointStore,
    world: World,
    copies: Mapping[str, PartCopy],
    commit: Callable[[Mapping[str, PartCopy]], None],
) -> None:
    """Publish this rank's shards, and have rank 0 call `commit` with the parts, which then know all their files.

    Every rank must call this, and every rank raises if any has failed.
    """
    run = store.run
    published: list[PublishedShard] = []
    frozen_on_main: set[str] = set()

    def publish(group: ShardCopy) -> PublishedShard:
        if group.frozen_file:
            sha256 = group.frozen_file.sha256
            is_stored = store.frozen.has(sha256) if store.is_on_main_disk else sha256 in frozen_on_main
            if is_stored or any(shard.sha256 == sha256 for shard in published):  # the EMA shares it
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
        # Until rank 0 is here, its last write may still delete frozen files.
        frozen_by_sender = _frozen_hashes_by_sender(store, world, copies)
        if frozen_by_sender:
            asked = [sha256 for hashes in frozen_by_sender.values() for sha256 in hashes]
            frozen_on_main = world.on_main(lambda: set(filter(store.frozen.has, asked)))
        try:
            by_rank = _on_every_rank(world, publish_all)
            if frozen_by_sender:
                to_send = {rank: _hidden_files(by_rank[rank]) for rank in frozen_by_sender}
                if world.is_main:
                    published += [shard for shards in to_send.values() for shard in shards]
                _on_every_rank(world, partial(relay_shards, run, world, to_send))
            _on_every_rank(world, commit_on_main)
        finally:
            for shard in published:
                withdraw_shard(run, shard)


def hash_sharded(world: World, copy: PartCopy) -> str:
    """Return the SHA-256 that a part's own file would have, and write nothing. Every rank must call this."""
    hashed = [PublishedShard(group.sha256(), None) for group in copy.shards]
    return _with_files(copy, world.gather(_RankFiles(hashed, [], [group.shapes for group in copy.shards]))).write(None)


def _frozen_hashes_by_sender(
    store: CheckpointStore, world: World, copies: Mapping[str, PartCopy]
) -> dict[int, list[str]]:
    """Return the hashes of the frozen shard files of each rank that does not share rank 0's disk."""
    hashes = [group.frozen_file.sha256 for copy in copies.values() for group in copy.shards if group.frozen_file]
    by_rank = world.gather(None if store.is_on_main_disk else hashes)
    return {rank: rank_hashes for rank, rank_hashes in enumerate(by_rank) if rank_hashes is not None}


def _hidden_files(files_by_part: Mapping[str, _RankFiles]) -> list[PublishedShard]:
    return [shard for part in files_by_part.values() for shard in part.files if shard.hidden_name]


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
