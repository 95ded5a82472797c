"""FSDP sharding (FSDP2's `fully_shard`): each process holds a shard of the parameters and of the optimizer's state.

A unit is a module whose parameters FSDP gathers together. The units are the model's blocks, and a root for the rest.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, empty
from torch.optim import Optimizer

from treadle._checkpoint.shards import is_sharded
from treadle._checkpoint.stored_tensor import StoredTensor
from treadle._distributed.world import World
from treadle._step.empty_terms import backward_nodes
from treadle._step.fsdp_blocks import find_blocks
from treadle._step.fsdp_casts import recasting_in_backward
from treadle._step.fsdp_evaluation import BlockGatherer
from treadle._step.fsdp_optimizers import prepare_optimizer_for_shards
from treadle._step.meta_init import MetaTensors
from treadle._step.objective import Objective
from treadle._step.strategy import Strategy
from treadle.errors import SettingError

_END_OF_FORWARD = -1
"""What a process reports in place of a block's index once its forward pass is over."""


class FSDPStrategy(Strategy):
    """Shards the model in place, and raises an error where processes that diverge would make FSDP hang.

    Args:
        objective: Holds the model.
        world: The processes.
        meta_tensors: Those of the objective. They are allocated here, one unit at a time.
        hybrid: Whether to shard within each node only, and replicate across the nodes.
    """

    is_sharded = True

    def __init__(self, objective: Objective, world: World, meta_tensors: MetaTensors, *, hybrid: bool) -> None:
        super().__init__(objective, world)
        if any(is_sharded(param) for param in objective.parameters()):
            raise SettingError("This model is sharded already. Make a new one, and load the weights into that.")
        unsharded = dict(objective.named_parameters())
        for name, param in unsharded.items():
            if not param.ndim:
                raise SettingError(f"FSDP cannot shard the scalar parameter {name}. Give it the shape (1,).")
        self._mesh = _make_mesh(objective.device, world, hybrid=hybrid)
        meta_tensors.move_others_to_device()
        world.broadcast_from_main(
            [tensor for tensor in [*unsharded.values(), *objective.buffers()] if not tensor.is_meta]
        )
        objective.caches_casts = False  # the cache would grow into a copy of the whole model

        # `fully_shard` gives these modules FSDP's methods, which their static types lack.
        self._root: Any = _RootUnit(objective)
        self._blocks: list[Any] = find_blocks(objective)
        for block in self._blocks:
            block.register_forward_hook(_own_output)
        for unit in [*self._blocks, self._root]:
            meta_tensors.allocate(unit)
            for param in unit.parameters():
                if not is_sharded(param):
                    param.data = param.data.contiguous()  # FSDP rejects channels_last
            fully_shard(unit, mesh=self._mesh)
        self.replaced = {unsharded[name]: shard for name, shard in objective.named_parameters()}

        self._is_evaluating = False
        self._gathered_ids: dict[Tensor, tuple[int, int]] = {}
        """For each gathered parameter, an id that is the same on every process: (its unit's index, its own)."""
        module_names = {module: name.removeprefix("model.") for name, module in objective.named_modules()}
        self._block_names = [module_names[block] for block in self._blocks]
        self._register_divergence_checks()

    def adopt(self, optimizers: list[Optimizer]) -> None:
        super().adopt(optimizers)
        shards = set(self.objective.parameters())
        for optimizer in optimizers:
            if not all(shards.issuperset(group["params"]) for group in optimizer.param_groups):
                raise SettingError("With parallel='fsdp', the optimizer may hold only the model's parameters.")
            prepare_optimizer_for_shards(optimizer, self._mesh, self.objective.device)

    def read_sharded(self, stored: StoredTensor) -> Tensor:
        placements = [*[Replicate()] * (self._mesh.ndim - 1), Shard(0)]
        shard = empty(stored.shape, dtype=stored.dtype, device_mesh=self._mesh, placements=placements)
        return stored.read_shard_into(shard)

    def start(self) -> None:
        """Do nothing: the processes were given the same model before it was sharded."""

    def training_module(self) -> nn.Module:
        self.broadcast_buffers()
        return self._root

    def gradient_sync(self, *, enabled: bool) -> AbstractContextManager:
        """FSDP reduces every micro-batch's gradients, since it would otherwise have to keep them whole."""
        if self.objective.precision in ("bf16", "fp16"):
            return recasting_in_backward(self._gathered_ids)
        return nullcontext()

    @contextmanager
    def evaluation_context(self) -> Iterator[None]:
        """Gather the root's parameters once, and each block's when it is called."""
        if self._is_evaluating:
            yield
            return
        with super().evaluation_context():
            try:
                self._is_evaluating = True
                self._run_root_without_batch()
                self._root.unshard()
                with BlockGatherer(self._blocks, self.world).gathering_on_demand() if self._blocks else nullcontext():
                    yield
                self._run_root_without_batch()
            finally:
                self._is_evaluating = False
                self._root.reshard()

    def _run_root_without_batch(self) -> None:
        """FSDP takes the first unit to run for its root, and prefetches from the last, so all must agree on both."""
        with torch.no_grad():
            self._root()

    def check_graph(self, terms: Iterable[Tensor]) -> None:
        """Raise `SettingError` unless the loss depends on the same parameters on every process.

        FSDP adds up whichever gradients each process has, so it would pair one head's with another's, or hang.
        """
        used_ids = set()
        for node in backward_nodes(terms):
            for next_node, _ in node.next_functions:
                param = getattr(next_node, "variable", None)  # only a leaf's node has one
                if param is not None and param in self._gathered_ids:
                    used_ids.add(self._gathered_ids[param])
        if any(rank_ids != used_ids for rank_ids in self.world.gather(used_ids)):
            raise SettingError(
                "With parallel='fsdp' the loss must depend on the same parameters on every process, and in this step "
                "it did not. Run every branch and multiply what is not wanted by zero, or use parallel='ddp'."
            )

    def _register_divergence_checks(self) -> None:
        for index, unit in enumerate([*self._blocks, self._root]):
            unit.register_forward_pre_hook(partial(self._record_gathered_parameters, index))
        for index, block in enumerate(self._blocks):
            # Ahead of FSDP's own hook, which gathers the block.
            block.register_forward_pre_hook(partial(self._check_same_block, index), prepend=True)
        if self._blocks:
            self.objective.register_forward_hook(partial(self._check_same_block, _END_OF_FORWARD))

    @torch.compiler.disable
    def _record_gathered_parameters(self, unit_index: int, unit: nn.Module, args: object) -> None:
        for param_index, param in enumerate(unit.parameters()):
            if not is_sharded(param):
                self._gathered_ids[param] = (unit_index, param_index)

    @torch.compiler.disable
    def _check_same_block(self, block_index: int, *hook_args: object) -> None:
        """Raise `SettingError` unless every process is about to run this block.

        If one process skips a block, FSDP gathers shards of different blocks into one, or hangs.
        """
        if self._is_evaluating:
            return
        highest, negated_lowest = self.world.maximum(block_index, -block_index)
        lowest = -negated_lowest
        if highest != lowest:
            skipped = highest if lowest == _END_OF_FORWARD else lowest
            raise SettingError(
                "With parallel='fsdp' every process must run the same blocks in the same order, and in this step only "
                f"some ran {self._block_names[skipped]!r}. Run every block and multiply what is not wanted by zero, "
                "or use parallel='ddp'."
            )


class _RootUnit(nn.Module):
    """The unit for the parameters that are in no block, so that an objective may call any part of the model."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective

    def forward(self, *args: Any) -> Any:
        return self.objective(*args) if args else None


@torch.compiler.disable
def _own_output(block: nn.Module, args: object, output: object) -> object:
    """Copy an output that is a view. An in-place layer after it would remove FSDP's hook for the backward pass."""
    if isinstance(output, Tensor) and output.requires_grad and output._base is not None:
        return output.clone()
    return output


def _make_mesh(device: torch.device, world: World, *, hybrid: bool) -> DeviceMesh:
    """Return the ranks as one row, or for hybrid sharding with a row for each node."""
    ranks_per_node = _ranks_per_node(world) if hybrid else world.size
    if ranks_per_node == world.size:
        return init_device_mesh(device.type, (world.size,))
    shape = (world.size // ranks_per_node, ranks_per_node)
    return init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))


def _ranks_per_node(world: World) -> int:
    counts = set(world.gather(os.environ.get("LOCAL_WORLD_SIZE", "unset")))
    count = min(counts)
    if len(counts) > 1 or not count.isdecimal() or not int(count) or world.size % int(count):
        raise SettingError(
            f"parallel='hsdp' needs the same number of processes on every node, and of these {world.size} processes "
            f"LOCAL_WORLD_SIZE is {' and '.join(sorted(counts))}. Start them with torchrun and one --nproc-per-node, "
            "or use parallel='fsdp'."
        )
    return int(count)
