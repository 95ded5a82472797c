"""FSDP sharding (FSDP2's `fully_shard`): each process holds a shard of the parameters and of the optimizer's state.

A unit is a module whose parameters FSDP gathers together. The units are the model's blocks, and a root for the rest.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim import Optimizer

from treadle._distributed.world import World
from treadle._step.empty_terms import backward_nodes
from treadle._step.fsdp_optimizers import prepare_optimizer_for_shards
from treadle._step.objective import Objective
from treadle._step.strategy import Strategy
from treadle.errors import SettingError

_END_OF_FORWARD = -1
"""What a process reports in place of a block's index once its forward pass is over."""


class FSDPStrategy(Strategy):
    """Shards the model in place, and raises an error where processes that diverge would make FSDP hang."""

    def __init__(self, objective: Objective, world: World) -> None:
        super().__init__(objective, world)
        if any(_is_sharded(param) for param in objective.parameters()):
            raise SettingError("This model is sharded already. Make a new one, and load the weights into that.")
        super().start()  # while the parameters are still whole
        self._unsharded_names = {param: name for name, param in objective.named_parameters()}
        for param, name in self._unsharded_names.items():
            if not param.ndim:
                raise SettingError(f"FSDP cannot shard the scalar parameter {name}. Give it the shape (1,).")
            param.data = param.data.contiguous()  # FSDP rejects channels_last

        self._mesh = init_device_mesh(objective.device.type, (world.size,))
        use_counts = Counter(param for _, param in objective.named_parameters(remove_duplicate=False))
        # `fully_shard` gives these modules FSDP's methods, which their static types lack.
        self._root: Any = _RootUnit(objective)
        self._blocks: list[Any] = list(_find_blocks(objective, use_counts))
        for unit in [*self._blocks, self._root]:
            fully_shard(unit, mesh=self._mesh)

        self._is_evaluating = False
        self._gathered_ids: dict[Tensor, tuple[int, int]] = {}
        """For each gathered parameter, an id that is the same on every process: (its unit's index, its own)."""
        module_names = {module: name.removeprefix("model.") for name, module in objective.named_modules()}
        self._block_names = [module_names[block] for block in self._blocks]
        self._register_divergence_checks()

    def adopt(self, optimizers: list[Optimizer]) -> None:
        """Point an optimizer that was made before the sharding at the shards."""
        shards_by_name = dict(self.objective.named_parameters())
        shards = set(shards_by_name.values())
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                if optimizer.state and not shards.issuperset(group["params"]):
                    raise SettingError("With parallel='fsdp', pass this optimizer as a function of the model.")
                if not all(param in shards or param in self._unsharded_names for param in group["params"]):
                    raise SettingError("With parallel='fsdp', the optimizer may hold only the model's parameters.")
                group["params"] = [
                    param if param in shards else shards_by_name[self._unsharded_names[param]]
                    for param in group["params"]
                ]
            prepare_optimizer_for_shards(optimizer, self._mesh, self.objective.device)
        self._unsharded_names = {}  # frees the whole tensors

    def start(self) -> None:
        """Do nothing: the processes were given the same model before it was sharded."""

    def training_module(self) -> nn.Module:
        self.broadcast_buffers()
        return self._root

    @contextmanager
    def evaluation_context(self) -> Iterator[None]:
        """Gather the parameters once. A gather in every forward pass would hang when a process has fewer batches."""
        with super().evaluation_context():
            was_evaluating = self._is_evaluating
            try:
                self._is_evaluating = True
                for block in self._blocks:
                    block.set_reshard_after_forward(False, recurse=False)
                self._run_root_without_batch()
                for unit in [self._root, *self._blocks]:
                    unit.unshard()
                yield
                self._run_root_without_batch()
            finally:
                self._is_evaluating = was_evaluating
                for block in self._blocks:
                    block.set_reshard_after_forward(True, recurse=False)
                for unit in [self._root, *self._blocks]:
                    unit.reshard()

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
            if not _is_sharded(param):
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


def _is_sharded(param: Tensor) -> bool:
    return hasattr(param, "to_local")


def _find_blocks(module: nn.Module, use_counts: Mapping[nn.Parameter, int]) -> Iterator[nn.Module]:
    """Yield the outermost compound layers within lists of layers, unless they share a parameter with another."""
    is_layer_list = isinstance(module, (nn.Sequential, nn.ModuleList))
    for child in module.children():
        is_compound = any(True for _ in child.children()) and not isinstance(child, (nn.ModuleList, nn.ModuleDict))
        has_only_unshared_params = {use_counts[param] for param in child.parameters()} == {1}
        if is_layer_list and is_compound and has_only_unshared_params:
            yield child
        else:
            yield from _find_blocks(child, use_counts)
