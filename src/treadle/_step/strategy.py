"""Running the objective on one process, or replicated over several."""

import gc
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from treadle._distributed.world import World
from treadle._step.objective import Objective


class Strategy:
    """One process, or several whose gradients someone else averages."""

    def __init__(self, objective: Objective, world: World) -> None:
        self.objective, self.world = objective, world

    def module(self) -> nn.Module:
        """What to call for this step's forward passes."""
        self.share_buffers()
        return self.objective

    def share_buffers(self) -> None:
        """BatchNorm's statistics differ after a step. Rank 0's count, as in DDP and in a checkpoint."""
        if self.world.size > 1:
            self.world.copy_from_main(list(self.objective.buffers()))

    def syncing(self, is_last: bool) -> AbstractContextManager:
        """Around a micro-batch's forward and backward passes."""
        return nullcontext()

    def adopt(self, optimizers: list[Optimizer]) -> None:
        pass

    def check_graph(self, terms: Iterable[torch.Tensor]) -> None:
        """Between a forward pass and its backward pass."""

    def start(self) -> None:
        """Before the first step: give every process the same model."""
        self.world.copy_from_main([*self.objective.parameters(), *self.objective.buffers()])

    def scoring(self) -> AbstractContextManager:
        """Around an evaluation, in which the processes do not keep in step."""
        self.share_buffers()
        return nullcontext()

    def close(self) -> None:
        pass


class DDPStrategy(Strategy):
    _wrapper: DistributedDataParallel | None = None
    _trainable: list[tuple[int, bool]] | None = None

    def module(self) -> nn.Module:
        trainable = [(id(parameter), parameter.requires_grad) for parameter in self.objective.parameters()]
        if self._wrapper is None or trainable != self._trainable:  # DDP fixes the set that it reduces when it is made
            self.close()
            # Searching for unused parameters also stops DDP from rebuilding its buckets after a process's first
            # step. That would change the order of its sums, and with it the bits after a resume.
            _spend_torchs_advice(self.objective.device)
            self._wrapper = DistributedDataParallel(self.objective, find_unused_parameters=True, init_sync=False)
            self._trainable = trainable
        return self._wrapper

    def syncing(self, is_last: bool) -> AbstractContextManager:
        assert self._wrapper is not None
        return nullcontext() if is_last else self._wrapper.no_sync()

    def close(self) -> None:
        if self._wrapper is not None:
            self._wrapper = None
            gc.collect()  # its hooks leave the parameters when it is freed


@cache
def _spend_torchs_advice(device: torch.device) -> None:
    """Once per process, DDP advises turning that search off, which our users cannot do. It writes from C++, past
    Python's filters, so a throwaway model is made to draw the advice while nobody listens."""
    throwaway = DistributedDataParallel(nn.PReLU(device=device), find_unused_parameters=True, init_sync=False)
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            throwaway(torch.zeros(1, device=device))
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
