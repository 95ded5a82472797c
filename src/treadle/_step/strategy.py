"""How the objective runs across processes: alone, or replicated with DDP. FSDP sharding is in `fsdp.py`."""

import gc
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from treadle._checkpoint.stored_tensor import StoredTensor
from treadle._distributed.world import World
from treadle._step.objective import Objective
from treadle._step.writable import is_writable
from treadle.errors import SettingError


class Strategy:
    """Runs the objective without a wrapper. DDP and FSDP subclass it.

    It serves one process, and also several with `update=` or `invariant=True`, which add up the gradients themselves.
    """

    is_invariant = False
    """Whether `invariant=True`. `InvariantAccumulator` then adds up the processes' gradients."""
    is_sharded = False
    """Whether each process holds only a shard of the parameters."""

    def __init__(self, objective: Objective, world: World) -> None:
        self.objective = objective
        self.world = world
        self.replaced: dict[Tensor, Tensor] = {}
        """What has taken the place of each parameter that was sharded, or was on the meta device."""

    def adopt(self, optimizers: list[Optimizer]) -> None:
        """Point the optimizers that were made before the Trainer at the parameters that the model has now."""
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                if not any(param in self.replaced for param in group["params"]):
                    continue
                if optimizer.state:
                    raise SettingError(
                        "With FSDP, or a model from the meta device, pass this optimizer as a function of the model."
                    )
                group["params"] = [self.replaced.get(param, param) for param in group["params"]]
        self.replaced = {}  # frees the whole tensors

    def read_sharded(self, stored: StoredTensor) -> Tensor:
        """Read a tensor that was sharded when it was saved: as a shard again, if this strategy has shards."""
        return stored.read()

    def start(self) -> None:
        """Give every process rank 0's parameters and buffers, before the first step."""
        self.world.broadcast_from_main([*self.objective.parameters(), *filter(is_writable, self.objective.buffers())])

    def training_module(self) -> nn.Module:
        """Return the module to call for this step's forward passes."""
        self.broadcast_buffers()
        return self.objective

    def broadcast_buffers(self) -> None:
        """Give every process rank 0's buffers, as DDP does and as a checkpoint holds them.

        BatchNorm's running statistics differ between the processes after a step.
        """
        if self.world.size > 1:
            self.world.broadcast_from_main(list(filter(is_writable, self.objective.buffers())))

    def gradient_sync(self, *, enabled: bool) -> AbstractContextManager:
        """Return the context for a micro-batch's forward and backward passes.

        Unless `enabled`, the gradients need not be averaged over the processes yet.
        """
        return nullcontext()

    def check_graph(self, terms: Iterable[Tensor]) -> None:
        """Raise `SettingError` if this strategy cannot run the backward pass of these loss terms."""

    def evaluation_context(self) -> AbstractContextManager:
        """Return the context for an evaluation, in which the processes may run different numbers of batches."""
        self.broadcast_buffers()
        return nullcontext()

    def close(self) -> None:
        """Remove what was attached to the model for training."""


class DDPStrategy(Strategy):
    """DistributedDataParallel (DDP): each process holds the whole model, and the gradients are averaged."""

    _ddp: DistributedDataParallel | None = None
    _requires_grad: list[tuple[int, bool]] | None = None
    """Each parameter's id and `requires_grad`, as they were when `_ddp` was built."""

    def training_module(self) -> nn.Module:
        requires_grad = [(id(param), param.requires_grad) for param in self.objective.parameters()]
        # DDP fixes the set of parameters that it reduces when it is built.
        if self._ddp is None or requires_grad != self._requires_grad:
            self.close()
            _silence_unused_parameters_warning(self.objective.device)
            # Searching for unused parameters also stops DDP from rebuilding its buckets after a process's first
            # step. That would change the order of its sums, and with it the bits after a resume.
            self._ddp = DistributedDataParallel(self.objective, find_unused_parameters=True, init_sync=False)
            self._requires_grad = requires_grad
        return self._ddp

    def gradient_sync(self, *, enabled: bool) -> AbstractContextManager:
        assert self._ddp is not None
        return nullcontext() if enabled else self._ddp.no_sync()

    def close(self) -> None:
        if self._ddp is not None:
            self._ddp = None
            gc.collect()  # its hooks leave the parameters when it is freed


@cache
def _silence_unused_parameters_warning(device: torch.device) -> None:
    """Use up DDP's warning to turn `find_unused_parameters` off, which our users cannot do.

    DDP warns once per process, from C++, past Python's filters. So a throwaway model triggers the warning while
    stderr is redirected.
    """
    throwaway = DistributedDataParallel(nn.PReLU(device=device), find_unused_parameters=True, init_sync=False)
    saved_stderr = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as devnull:
            os.dup2(devnull.fileno(), 2)
            throwaway(torch.zeros(1, device=device))
    finally:
        os.dup2(saved_stderr, 2)
        os.close(saved_stderr)
