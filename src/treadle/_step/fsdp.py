"""FSDP2: each process holds a shard of the model's parameters, and so of the optimizer's state."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from treadle._distributed.world import World
from treadle._step import fsdp_optimizers
from treadle._step.objective import Objective, backward_nodes
from treadle._step.strategy import Strategy
from treadle.errors import SettingError

_END_OF_FORWARD = -1


class FSDPStrategy(Strategy):
    def __init__(self, objective: Objective, world: World) -> None:
        super().__init__(objective, world)
        if any(hasattr(parameter, "to_local") for parameter in objective.parameters()):
            raise SettingError("This model is sharded already. Make a new one, and load the weights into that.")
        super().start()
        self._names = {parameter: name for name, parameter in objective.named_parameters()}
        for parameter, name in self._names.items():
            if not parameter.ndim:
                raise SettingError(f"FSDP cannot shard the scalar parameter {name}. Give it the shape (1,).")
            parameter.data = parameter.data.contiguous()  # FSDP rejects channels_last
        self._mesh = init_device_mesh(objective.device.type, (world.size,))
        uses = Counter(parameter for _, parameter in objective.named_parameters(remove_duplicate=False))
        self._root: Any = _Root(objective)
        self._blocks: list[Any] = list(_blocks(objective, uses))
        for unit in [*self._blocks, self._root]:
            fully_shard(unit, mesh=self._mesh)
        self._gathered: dict[torch.Tensor, tuple[int, int]] = {}
        for number, unit in enumerate([*self._blocks, self._root]):
            unit.register_forward_pre_hook(partial(self._note_gathered, number))
        self._is_scoring = False
        names = {module: name.removeprefix("model.") for name, module in objective.named_modules()}
        self._block_names = [names[block] for block in self._blocks]
        for number, block in enumerate(self._blocks):  # ahead of FSDP's own hook, which gathers the block
            block.register_forward_pre_hook(partial(self._check_same_block, number), prepend=True)
        if self._blocks:
            objective.register_forward_hook(partial(self._check_same_block, _END_OF_FORWARD))

    @torch.compiler.disable
    def _check_same_block(self, number: int, *hook_arguments: Any) -> None:
        """If one process skips a block, FSDP gathers shards of different blocks into one, or hangs."""
        if self._is_scoring:
            return
        highest, negated_lowest = self.world.maximum(number, -number)
        if highest != -negated_lowest:
            skipped = highest if -negated_lowest == _END_OF_FORWARD else -negated_lowest
            raise SettingError(
                "With parallel='fsdp' every process must run the same blocks in the same order, and in this step only "
                f"some ran {self._block_names[skipped]!r}. Run every block and multiply what is not wanted by zero, "
                "or use parallel='ddp'."
            )

    def check_graph(self, terms: Iterable[torch.Tensor]) -> None:
        """FSDP adds up whichever gradients each process has, so it would pair one head's with another's, or hang."""
        ends = (end for node in backward_nodes(terms) for end, _ in node.next_functions)
        used = {self._gathered.get(end.variable) for end in ends if hasattr(end, "variable")} - {None}
        if any(theirs != used for theirs in self.world.gather(used)):
            raise SettingError(
                "With parallel='fsdp' the loss must depend on the same parameters on every process, and in this step "
                "it did not. Run every branch and multiply what is not wanted by zero, or use parallel='ddp'."
            )

    @torch.compiler.disable
    def _note_gathered(self, number: int, unit: nn.Module, arguments: Any) -> None:
        for place, parameter in enumerate(unit.parameters()):
            if not hasattr(parameter, "to_local"):
                self._gathered[parameter] = number, place

    def adopt(self, optimizers: list[torch.optim.Optimizer]) -> None:
        """Point an optimizer that was made before the sharding at the shards."""
        shards = dict(self.objective.named_parameters())
        known = set(shards.values())
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                if optimizer.state and not known.issuperset(group["params"]):
                    raise SettingError("With parallel='fsdp', pass this optimizer as a function of the model.")
                if not all(parameter in known or parameter in self._names for parameter in group["params"]):
                    raise SettingError("With parallel='fsdp', the optimizer may hold only the model's parameters.")
                group["params"] = [p if p in known else shards[self._names[p]] for p in group["params"]]
            fsdp_optimizers.prepare(optimizer, self._mesh, self.objective.device)
        self._names = {}  # frees the whole tensors

    def start(self) -> None:
        pass

    def module(self) -> nn.Module:
        self.share_buffers()
        return self._root

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """Gather the parameters once. A gather in every forward pass would hang when a process has fewer batches."""
        with super().scoring():
            was_scoring = self._is_scoring
            try:
                self._is_scoring = True
                for block in self._blocks:
                    block.set_reshard_after_forward(False, recurse=False)
                self._touch_root()
                for unit in [self._root, *self._blocks]:
                    unit.unshard()
                yield
                self._touch_root()
            finally:
                self._is_scoring = was_scoring
                for block in self._blocks:
                    block.set_reshard_after_forward(True, recurse=False)
                for unit in [self._root, *self._blocks]:
                    unit.reshard()

    def _touch_root(self) -> None:
        # FSDP takes the first unit to run for its root, and prefetches from the last, so all must agree on both.
        with torch.no_grad():
            self._root()


class _Root(nn.Module):
    """Owns what no block does, so an objective may call any part of the model."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective

    def forward(self, *arguments: Any) -> Any:
        return self.objective(*arguments) if arguments else None


def _blocks(module: nn.Module, uses: Mapping[nn.Parameter, int]) -> Iterator[nn.Module]:
    """The outermost compound layers within lists of layers, unless they share a parameter with another."""
    for child in module.children():
        own = [uses[parameter] for parameter in child.parameters()]
        is_compound = any(True for _ in child.children()) and not isinstance(child, (nn.ModuleList, nn.ModuleDict))
        if isinstance(module, (nn.Sequential, nn.ModuleList)) and is_compound and set(own) == {1}:
            yield child
        else:
            yield from _blocks(child, uses)
