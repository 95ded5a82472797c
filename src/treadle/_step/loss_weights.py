"""What torch's own losses are a mean over. Taking it to be the samples skews an update made of micro-batches."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle import _codec
from treadle.errors import SettingError

_BY_CLASS = ("cross_entropy", "nll_loss", "CrossEntropyLoss", "NLLLoss")
_OPTIONS = ("weight", "pos_weight", "ignore_index", "reduction", "label_smoothing", "beta", "delta", "margin", "p")


class LossWeighting:
    """Read from a torch loss module, a function of `torch.nn.functional`, or a `partial` of one."""

    def __init__(self, loss: Callable[..., Any]) -> None:
        self._loss = loss
        self.name: str | None = None
        """The name of the torch loss, or nothing for any other."""
        function = loss.func if isinstance(loss, partial) else loss
        if isinstance(loss, nn.Module) and type(loss).forward.__module__ == nn.modules.loss.__name__:
            self.name = type(loss).forward.__qualname__.partition(".")[0]
        elif inspect.isfunction(function) and getattr(F, function.__name__, None) is function:
            self.name = function.__name__
        reduction = self._option("reduction", "mean") if self.name else "mean"
        if reduction == "none":
            raise SettingError("loss= has reduction='none', but must give one number. Use 'mean' or 'sum'.")
        self.is_sum = reduction == "sum"
        is_called_its_own_way = isinstance(loss, nn.Module) and type(loss).__call__ is not nn.Module.__call__
        is_legacy = any(self._option(name, None) is not None for name in ("size_average", "reduce"))
        self._can_repeat = self.name is not None and not is_called_its_own_way and not is_legacy
        self._is_mean = self.name is not None and reduction == "mean"

    def call(self, output: Any, target: Any) -> Any:
        """The loss. On CUDA a mean over maps of classes has no deterministic kernel, and one over their pixels has."""
        is_maps = self.name in _BY_CLASS and isinstance(output, Tensor) and output.ndim > 2 and self._can_repeat
        if is_maps and output.is_cuda and isinstance(target, Tensor) and target.shape == output[:, 0].shape:
            return self._loss(output.movedim(1, -1).flatten(0, -2), target.flatten())
        return self._loss(output, target)

    def weight(self, output: Any, target: Any) -> Tensor | int | None:
        """What this batch's loss is a mean over; nothing for the samples."""
        if not self._is_mean or not isinstance(output, Tensor) or not isinstance(target, Tensor):
            return None
        class_weights = self._option("weight", None)
        if self.name in _BY_CLASS and target.is_floating_point():
            return output.numel() // output.shape[1]
        if self.name in _BY_CLASS and class_weights is None and _is_short_list(target):
            return len(labels := target.tolist()) - labels.count(self._option("ignore_index", -100))
        if self.name in _BY_CLASS:
            counted = target != self._option("ignore_index", -100)
            if class_weights is None:
                return counted.sum()
            return (class_weights[target.long() * counted] * counted).sum()
        if self.name in ("mse_loss", "l1_loss") and class_weights is not None:
            return class_weights.sum()
        return output.numel() if output.shape == target.shape else None

    def per_sample(self, output: Any, target: Any, samples: int) -> Tensor | None:
        """Nothing for the user's own loss, which may do anything when it is called again."""
        if not self._can_repeat or not isinstance(output, Tensor) or not samples:
            return None
        if isinstance(self._loss, nn.Module):
            if self._loss._forward_pre_hooks or self._loss._forward_hooks:
                return None
            unreduced: Any = object.__new__(type(self._loss))
            vars(unreduced).update(vars(self._loss), reduction="none")
            losses = unreduced.forward(output.detach(), target)
        else:
            losses = self._loss(output.detach(), target, reduction="none")
        if losses.shape[:1] != (samples,):
            return None
        if losses.ndim > 1 and self.name in _BY_CLASS and not target.is_floating_point():
            counted = (target != self._option("ignore_index", -100)).flatten(1).sum(1)
            return losses.flatten(1).sum(1) / counted.clamp(min=1)
        return losses.flatten(1).mean(1) if losses.ndim > 1 else losses

    def describe(self) -> dict[str, Any]:
        """A torch loss's options, which are compared at a resume. Nothing for any other loss."""
        if not self.name:
            return {}
        defaults = {"reduction": "mean", "ignore_index": -100, "label_smoothing": 0.0}
        options = {name: self._option(name, defaults.get(name)) for name in _OPTIONS}
        shown = {k: f"tensor {_codec.digest(v)}" if isinstance(v, Tensor) else v for k, v in options.items()}
        return {"loss": {"kind": self.name} | {name: value for name, value in shown.items() if value is not None}}

    def _option(self, name: str, default: Any) -> Any:
        if isinstance(self._loss, nn.Module):
            return getattr(self._loss, name, default)
        return getattr(self._loss, "keywords", {}).get(name, default)


def _is_short_list(target: Tensor) -> bool:
    """Python then counts it sooner than torch."""
    return not torch.compiler.is_compiling() and target.is_cpu and target.ndim == 1 and target.shape[0] <= 256
