"""Checking that all processes of a distributed run have the same map-style data.

Each process takes its shard of the same batch. If their batches differed, samples would be lost.
"""

from collections.abc import Mapping

from treadle._data.sampling.order import digest_of_indices
from treadle._data.sampling.samplers import IndexChunk
from treadle._distributed.world import World
from treadle.errors import SettingError


def check_same_data(world: World, description: Mapping[str, object]) -> None:
    """Raise if any entry of `description` differs between the ranks. Its keys are words for the message."""
    on_rank_0, *on_other_ranks = world.gather(description)
    for rank, on_rank in enumerate(on_other_ranks, 1):
        for name in description:
            if on_rank[name] != on_rank_0[name]:
                raise SettingError(
                    f"The {name} is {on_rank_0[name]} on rank 0, and {on_rank[name]} on rank {rank}. Treadle shards "
                    "each batch over the processes itself, so give all of them the same seed and the whole data set. "
                    "Call treadle.seed(0) before making random data."
                )


def check_same_batches(world: World, chunk: IndexChunk, batch_number: int) -> None:
    """Raise if the ranks' samplers have drawn different indices, from `batch_number` to the end of the chunk."""
    digest = digest_of_indices(chunk.batches[batch_number - chunk.start :])
    if len(set(world.gather(digest))) > 1:
        raise SettingError(
            f"The sampler gives the processes different batches in epoch {chunk.epoch + 1}, and each would take "
            "only its shard of them. Make the same change to the sampler on every process."
        )
