"""Choosing the engine's parts from the Trainer's arguments."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import LBFGS

from treadle._distributed.world import World
from treadle._step.custom_update import CustomUpdater
from treadle._step.objective import Objective
from treadle._step.optimizers import Optimizers
from treadle._step.strategy import DDPStrategy, Strategy
from treadle._step.updater import Updater
from treadle.errors import SettingError
from treadle.schedules._schedule import Schedule, as_schedules
from treadle.schedules._torch import TorchSchedule


def check_combination(update: Any, parallel: str, precision: str, **needing_our_passes: Any) -> None:
    if parallel not in ("ddp", "fsdp"):
        raise SettingError(f"parallel={parallel!r} is unknown. Choose 'ddp' or 'fsdp'.")
    if (compile := needing_our_passes["compile"]) not in (False, True, None, "graphs"):
        raise SettingError(f"compile={compile!r} is unknown. Choose False, True or 'graphs'.")
    if compile == "graphs" and parallel == "fsdp":
        raise SettingError("CUDA graphs need weights that stay in place, and FSDP moves them. Use compile=True.")
    needing_our_passes |= {"precision='fp16'": precision == "fp16", "parallel='fsdp'": parallel == "fsdp"}
    for name, is_asked in needing_our_passes.items():
        if is_asked and update is not None:
            raise SettingError(
                f"{name} needs Treadle to run the forward and backward passes, which update= takes over."
            )


def synchronise_batchnorm(model: nn.Module, world: World, *, on_cuda: bool) -> None:
    if world.size == 1:
        return
    if not on_cuda:
        raise SettingError(
            "sync_batchnorm works on CUDA only. Without it, each process normalises its own share of a batch."
        )
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if type(layer) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
                setattr(parent, name, nn.SyncBatchNorm.convert_sync_batchnorm(layer))
    # Torch would convert a subclass too, and lose what it adds, such as timm's activation.
    kinds = {type(layer) for layer in model.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)}
    if left := sorted(kind.__name__ for kind in kinds if not issubclass(kind, nn.SyncBatchNorm)):
        raise SettingError(
            f"sync_batchnorm cannot convert {', '.join(left)} without losing what it adds to BatchNorm. Convert the "
            "model with its own library's function first, such as timm.layers.convert_sync_batchnorm."
        )


def make_strategy(objective: Objective, world: World, kind: str, *, has_own_update: bool) -> Strategy:
    if world.size == 1 or has_own_update:
        return Strategy(objective, world)
    if kind == "ddp":
        return DDPStrategy(objective, world)
    from treadle._step.fsdp import FSDPStrategy  # slow to import

    return FSDPStrategy(objective, world)


def make_updater(
    parallel: Strategy, optimizer: Any, update: Callable[..., Any] | None, clip: float | None, ema: float | None
) -> Updater:
    optimizers = Optimizers(optimizer, parallel)
    if update is None and any(isinstance(each, LBFGS) for each in optimizers.all):
        raise SettingError("LBFGS needs a closure. Call its step yourself, in update=.")
    return (
        Updater(parallel, optimizers, clip, ema)
        if update is None
        else CustomUpdater(update, parallel, optimizers, clip, ema)
    )


def make_schedules(schedule: Any, optimizers: Optimizers, monitored: list[str]) -> list[Schedule]:
    schedules = as_schedules(schedule)
    for each in schedules:
        if isinstance(each, TorchSchedule):
            each.attach(optimizers.all, monitored[0] if monitored else "val/loss")
    return schedules
