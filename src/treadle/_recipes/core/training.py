"""The weight initialisation, optimizer, learning rate schedule and callbacks that a recipe's settings ask for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from treadle import callbacks, schedules
from treadle._recipes.core.freezing import freeze_callbacks
from treadle._recipes.core.settings import Settings, monitored_score
from treadle._recipes.image.settings import ImageSettings
from treadle.errors import SettingError


def initialise_weights(module: nn.Module, settings: Settings) -> None:
    """Initialise the linear and convolutional layers as the setting `init` says, but for those that start at zero."""
    if settings.init == "default":
        return
    for layer in module.modules():
        if isinstance(layer, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d)) and layer.weight.any():
            if settings.init == "kaiming":
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            else:
                nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def make_optimizer(model: nn.Module, head: nn.Module, settings: Settings) -> torch.optim.Optimizer:
    """Return the optimizer that the settings name, over all parameters of the model."""
    groups = _param_groups(model, head, settings)
    if settings.optimizer == "rmsprop":
        return torch.optim.RMSprop(groups, momentum=settings.momentum)
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=settings.momentum, nesterov=settings.momentum > 0, fused=True)
    optimizer_class = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
    return optimizer_class(groups, betas=(settings.momentum, 0.999), fused=True)


def _param_groups(model: nn.Module, head: nn.Module, settings: Settings) -> list[dict[str, Any]]:
    """Return up to four groups: the head's and then the backbone's parameters, each with and without weight decay."""
    in_head = set(head.parameters())
    head_params = [param for param in model.parameters() if param in in_head]
    backbone_params = [param for param in model.parameters() if param not in in_head]
    backbone_factor = settings.backbone_lr_factor if isinstance(settings, ImageSettings) else 1
    groups: list[dict[str, Any]] = []
    for name, params, lr_factor in (("head", head_params, 1), ("backbone", backbone_params, backbone_factor)):
        shared = {"name": name, "lr": settings.lr * lr_factor}
        weights = [param for param in params if param.ndim > 1]
        biases_and_norms = [param for param in params if param.ndim <= 1]
        groups.append({"params": weights, **shared, "weight_decay": settings.weight_decay})
        groups.append({"params": biases_and_norms, **shared, "weight_decay": 0.0})
    return [group for group in groups if group["params"]]


def make_schedules(settings: Settings) -> Sequence[callbacks.Callback]:
    """Return the learning rate schedules: any warm-up, and then the decay."""
    if settings.warmup_epochs is None:
        warmup_share = settings.warmup
        warmup = [schedules.warmup(share=warmup_share)] if warmup_share else []
    else:
        warmup_share = min(settings.warmup_epochs / settings.epochs, 1.0)
        warmup = [schedules.warmup(epochs=settings.warmup_epochs)] if warmup_share else []
    match settings.schedule:
        case "one_cycle":
            return [schedules.one_cycle(peak=warmup_share)]
        case "cosine":
            return [*warmup, schedules.cosine()]
        case "polynomial":
            return [*warmup, schedules.polynomial()]
        case "milestones" if all(milestone < 1 for milestone in settings.milestones):
            return [*warmup, schedules.milestones(shares=settings.milestones)]
        case "milestones":
            epochs = [_whole_epoch(milestone) for milestone in settings.milestones]
            return [*warmup, schedules.milestones(epochs=epochs)]
        case "wsd":
            return [*warmup, schedules.warmup_stable_decay(decay_share=settings.cooldown)]
        case "plateau":
            return [*warmup, schedules.plateau(monitored_score(settings))]
    return warmup


def starts_pretrained(settings: Settings) -> bool:
    """Return whether a new run starts from the backbone's pretrained weights."""
    return isinstance(settings, ImageSettings) and settings.pretrained and not settings.init_from


def make_callbacks(model: nn.Module, head: nn.Module, settings: Settings) -> list[callbacks.Callback]:
    """Return the callbacks for freezing layers, profiling, experiment trackers and early stopping."""
    chosen: list[callbacks.Callback] = []
    if isinstance(settings, ImageSettings):
        chosen += freeze_callbacks(model, head, settings)
    if settings.profile:
        chosen.append(callbacks.Profile())
    if settings.mlflow:
        chosen.append(callbacks.MLflow(settings.mlflow))
    if settings.wandb:
        chosen.append(callbacks.WandB(settings.wandb))
    if settings.patience:
        chosen.append(callbacks.EarlyStop(monitored_score(settings), settings.patience))
    return chosen


def _whole_epoch(milestone: float) -> int:
    if not milestone.is_integer():
        raise SettingError(f"milestones mixes epochs with {milestone}. Give whole epochs, or shares under 1.")
    return int(milestone)
