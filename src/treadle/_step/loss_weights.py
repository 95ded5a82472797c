"""What torch's own losses are a mean over, such as the labels that are not ignored.

Gradient accumulation needs this count. Taking it to be the number of samples would skew the gradient.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle import _codec
from treadle.errors import SettingError

_CLASSIFICATION_LOSSES = ("cross_entropy", "nll_loss", "CrossEntropyLoss", "NLLLoss")
_OPTIONS = ("weight", "pos_weight", "ignore_index", "reduction", "label_smoothing", "beta", "delta", "margin", "p")
_DEFAULT_IGNORE_INDEX = -100
_DEFAULT_OPTIONS = {"reduction": "mean", "ignore_index": _DEFAULT_IGNORE_INDEX, "label_smoothing": 0.0}


class LossWeighting:
    """Calls the user's `loss=`, and reads its reduction, class weights and `ignore_index` if it is one of torch's.

    It recognises a torch loss module, a function of `torch.nn.functional`, and a `partial` of one.
    """

    def __init__(self, loss: Callable[..., Any]) -> None:
        self._loss = loss
        self._keywords: dict[str, Any] | None = None if isinstance(loss, nn.Module) else getattr(loss, "keywords", {})
        self._name = _torch_loss_name(loss)
        self._is_classification = self._name in _CLASSIFICATION_LOSSES
        reduction = self._option("reduction", "mean") if self._name else "mean"
        if reduction == "none":
            raise SettingError("loss= has reduction='none', but must give one number. Use 'mean' or 'sum'.")
        self.is_sum = reduction == "sum"
        self._is_torch_mean = self._name is not None and reduction == "mean"

        overrides_call = isinstance(loss, nn.Module) and type(loss).__call__ is not nn.Module.__call__
        has_legacy_reduction = any(self._option(name, None) is not None for name in ("size_average", "reduce"))
        self._is_plain_torch_loss = self._name is not None and not overrides_call and not has_legacy_reduction
        """Whether it is safe to call it a second time, or on reshaped arguments."""

    def call(self, output: Any, target: Any) -> Any:
        """Return the loss."""
        if self._is_pixelwise_on_cuda(output, target):
            # On CUDA a mean over maps of classes has no deterministic kernel, and one over their pixels has.
            return self._loss(output.movedim(1, -1).flatten(0, -2), target.flatten())
        return self._loss(output, target)

    def weight(self, output: object, target: object) -> Tensor | int | None:
        """Return what this batch's loss is a mean over, or None for the number of samples."""
        if not self._is_torch_mean or not isinstance(output, Tensor) or not isinstance(target, Tensor):
            return None
        loss_weight = self._option("weight", None)
        if self._is_classification:
            return self._classification_weight(output, target, loss_weight)
        if self._name in ("mse_loss", "l1_loss") and loss_weight is not None:
            return loss_weight.sum()
        return output.numel() if output.shape == target.shape else None

    def per_sample(self, output: object, target: Any, samples: int) -> Tensor | None:
        """Return each sample's loss. It is None for the user's own loss, which may do anything when called again."""
        if not self._is_plain_torch_loss or not isinstance(output, Tensor) or not samples:
            return None
        if isinstance(self._loss, nn.Module):
            if self._loss._forward_pre_hooks or self._loss._forward_hooks:
                return None
            unreduced_loss: Any = object.__new__(type(self._loss))
            vars(unreduced_loss).update(vars(self._loss), reduction="none")
            losses = unreduced_loss.forward(output.detach(), target)
        else:
            losses = self._loss(output.detach(), target, reduction="none")

        if losses.shape[:1] != (samples,):
            return None
        if losses.ndim == 1:
            return losses
        if self._is_classification and not target.is_floating_point():
            num_labels = (target != self._ignore_index()).flatten(1).sum(1)
            return losses.flatten(1).sum(1) / num_labels.clamp(min=1)
        return losses.flatten(1).mean(1)

    def describe(self) -> dict[str, Any]:
        """Return a torch loss's options, which a resume compares. For any other loss the dict is empty."""
        if not self._name:
            return {}
        description: dict[str, object] = {"kind": self._name}
        for name in _OPTIONS:
            value = self._option(name, _DEFAULT_OPTIONS.get(name))
            if isinstance(value, Tensor):
                description[name] = f"tensor {_codec.digest(value)}"
            elif value is not None:
                description[name] = value
        return {"loss": description}

    def _is_pixelwise_on_cuda(self, output: object, target: object) -> bool:
        """Return whether it is a classification loss of CUDA scores (N, C, H, ...) against labels (N, H, ...)."""
        if not (self._is_classification and self._is_plain_torch_loss):
            return False
        if not (isinstance(output, Tensor) and output.ndim > 2 and output.is_cuda):
            return False
        return isinstance(target, Tensor) and target.shape == output[:, 0].shape

    def _classification_weight(self, output: Tensor, target: Tensor, class_weights: Tensor | None) -> Tensor | int:
        if target.is_floating_point():  # class probabilities
            return output.numel() // output.shape[1]
        if class_weights is None and _is_faster_to_count_in_python(target):
            labels = target.tolist()
            return len(labels) - labels.count(self._ignore_index())
        is_counted = target != self._ignore_index()
        if class_weights is None:
            return is_counted.sum()
        return (class_weights[target.long() * is_counted] * is_counted).sum()

    def _ignore_index(self) -> int:
        return self._option("ignore_index", _DEFAULT_IGNORE_INDEX)

    def _option(self, name: str, default: object) -> Any:
        """Return a module's attribute, or a `partial`'s keyword argument."""
        return getattr(self._loss, name, default) if self._keywords is None else self._keywords.get(name, default)


def _torch_loss_name(loss: Callable[..., Any]) -> str | None:
    """Return the name of torch's class or function that computes this loss, or None if it is not torch's."""
    if isinstance(loss, nn.Module) and type(loss).forward.__module__ == nn.modules.loss.__name__:
        return type(loss).forward.__qualname__.partition(".")[0]
    function = loss.func if isinstance(loss, partial) else loss
    if inspect.isfunction(function) and getattr(F, function.__name__, None) is function:
        return function.__name__
    return None


def _is_faster_to_count_in_python(target: Tensor) -> bool:
    return not torch.compiler.is_compiling() and target.is_cpu and target.ndim == 1 and target.shape[0] <= 256
