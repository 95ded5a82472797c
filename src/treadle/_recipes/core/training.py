"""From the common settings to the Trainer's optimizer, schedule and callbacks."""

from typing import Any

import torch
from torch import nn

from treadle import callbacks, schedules
from treadle._recipes.core.freezing import freezes
from treadle._recipes.core.settings import Settings
from treadle._recipes.image.settings import ImageSettings
from treadle.errors import SettingError


def initialise(module: nn.Module, settings: Settings) -> None:
    if settings.init == "default":
        return
    for layer in module.modules():
        if isinstance(layer, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d)):
            if settings.init == "kaiming":
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            else:
                nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def optimizer(model: nn.Module, head: nn.Module, settings: Settings) -> torch.optim.Optimizer:
    """Four groups, the head's first: head and backbone, each with and without weight decay."""
    in_head = set(head.parameters())
    factor = settings.backbone_lr_factor if isinstance(settings, ImageSettings) else 1
    groups = [
        {"params": members, "lr": rate, "weight_decay": settings.weight_decay * decays}
        for is_head, rate in ((True, settings.lr), (False, settings.lr * factor))
        for decays in (True, False)
        if (members := [p for p in model.parameters() if (p in in_head) == is_head and (p.ndim > 1) == decays])
    ]
    if settings.optimizer == "rmsprop":
        return torch.optim.RMSprop(groups, momentum=settings.momentum)
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=settings.momentum, nesterov=settings.momentum > 0, fused=True)
    kind = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
    return kind(groups, betas=(settings.momentum, 0.999), fused=True)


def monitored(settings: Settings) -> str:
    return f"{'val_ema' if settings.ema else 'val'}/{settings.monitor.removeprefix('val/')}"


def schedule(settings: Settings) -> list[Any]:
    rise = [schedules.warmup(share=settings.warmup)] if settings.warmup else []
    match settings.schedule:
        case "one_cycle":
            return [schedules.one_cycle(peak=settings.warmup)]
        case "cosine":
            return [*rise, schedules.cosine()]
        case "polynomial":
            return [*rise, schedules.polynomial()]
        case "milestones" if all(milestone < 1 for milestone in settings.milestones):
            return [*rise, schedules.milestones(shares=settings.milestones)]
        case "milestones":
            return [*rise, schedules.milestones(epochs=[_whole(milestone) for milestone in settings.milestones])]
        case "plateau":
            return [*rise, schedules.plateau(monitored(settings))]
    return rise


def is_pretrained(settings: Settings) -> bool:
    return isinstance(settings, ImageSettings) and settings.pretrained and not settings.init_from


def run_callbacks(model: nn.Module, head: nn.Module, settings: Settings) -> list[callbacks.Callback]:
    found: list[callbacks.Callback] = []
    found += freezes(model, head, settings) if isinstance(settings, ImageSettings) else []
    found += [callbacks.Profile()] if settings.profile else []
    found += [callbacks.MLflow(settings.mlflow)] if settings.mlflow else []
    found += [callbacks.WandB(settings.wandb)] if settings.wandb else []
    return found + ([callbacks.EarlyStop(monitored(settings), settings.patience)] if settings.patience else [])


def _whole(milestone: float) -> int:
    if not milestone.is_integer():
        raise SettingError(f"milestones mixes epochs with {milestone}. Give whole epochs, or shares under 1.")
    return int(milestone)
