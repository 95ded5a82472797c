"""Running the objective on one process, or replicated over several."""

import gc
from contextlib import AbstractContextManager, nullcontext

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from treadle._engine.objective import Objective
from treadle._world import World


class Parallel:
    """One process: nothing to do."""

    def __init__(self, objective: Objective, world: World) -> None:
        self.objective, self.world = objective, world

    def module(self) -> nn.Module:
        """What to call for this step's forward passes."""
        return self.objective

    def syncing(self, is_last: bool) -> AbstractContextManager:
        """Around a micro-batch's forward and backward passes."""
        return nullcontext()

    def start(self) -> None:
        """Before the first step: give every process the same model."""
        self.world.copy_from_main([*self.objective.parameters(), *self.objective.buffers()])

    def scoring(self) -> AbstractContextManager:
        """Around an evaluation, in which the processes do not keep in step."""
        self.world.copy_from_main(list(self.objective.buffers()))  # BatchNorm's statistics differ after a step
        return nullcontext()

    def close(self) -> None:
        pass


class Replicated(Parallel):
    _wrapper: DistributedDataParallel | None = None
    _trainable: list[bool] | None = None

    def module(self) -> nn.Module:
        trainable = [parameter.requires_grad for parameter in self.objective.parameters()]
        if self._wrapper is None or trainable != self._trainable:  # DDP fixes the set that it reduces when it is made
            self.close()
            # Searching for unused parameters also stops DDP from rebuilding its buckets after a process's first
            # step. That would change the order of its sums, and with it the bits after a resume.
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


def parallel_for(objective: Objective, world: World) -> Parallel:
    return Replicated(objective, world) if world.size > 1 else Parallel(objective, world)
