"""Which rows of a sharded tensor (a `DTensor`) a rank holds. FSDP cuts dimension 0 as `torch.chunk` does."""

from typing import Any, NamedTuple

from torch import Tensor, distributed


class ShardPlace(NamedTuple):
    """A rank's place among those that hold one copy of a tensor together."""

    number: int
    num_shards: int
    is_first_replica: bool
    """With hybrid sharding each node holds a copy, and only the first node's is saved."""


def is_sharded(value: object) -> bool:
    return hasattr(value, "device_mesh")


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a tensor, which is all of it unless it is sharded."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def is_sharded_by_rows(tensor: Any) -> bool:
    """Return whether it is sharded as FSDP's parameters are. An optimizer may also keep state in other ways."""
    if not is_sharded(tensor) or tensor.device_mesh.size() != distributed.get_world_size():
        return False
    *across_nodes, within_node = tensor.placements
    return within_node.is_shard(0) and all(placement.is_replicate() for placement in across_nodes)


def place_of(sharded: Any) -> ShardPlace:
    mesh = sharded.device_mesh
    *replica, number = mesh.get_coordinate()
    return ShardPlace(number, mesh.shape[-1], is_first_replica=not any(replica))


def rows_of_shard(num_rows: int, number: int, num_shards: int) -> range:
    """The last shards may be shorter than the others, or empty."""
    rows_per_shard = -(-num_rows // num_shards)
    return range(num_rows)[number * rows_per_shard : (number + 1) * rows_per_shard]


def local_rows(sharded: Tensor) -> range:
    place = place_of(sharded)
    return rows_of_shard(len(sharded), place.number, place.num_shards)
