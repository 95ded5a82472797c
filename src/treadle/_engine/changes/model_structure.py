"""Changes that a run makes to the model's structure: buffers and parameters of new shapes, new layers, new hooks.

Buffers and shapes are restored from the weights. Layers and hooks are code, which a checkpoint never holds, so a resume
only checks that the user's `on_start` has put them back.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle._checkpoint.weights import plain_name
from treadle._engine.changes.scopes import users_hooks

Entry = tuple[str, str]
"""`layer`, `parameter` or `buffer`, and its name."""


class ModelStructure:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._scripted = _describe(model)
        self._hooks = _count_hooks(model)
        self._buffer_names = {module: set(module._buffers) for module in model.modules()}

    def reshape_like(self, weights: Mapping[str, Any], entries: Iterable[Entry], device: torch.device) -> None:
        """Also unregister the buffers that were added after `weights` were kept."""
        reshape_like(self._model, weights, entries, device)
        for module, scripted in self._buffer_names.items():
            for name in [name for name, buffer in module._buffers.items() if buffer is None and name not in scripted]:
                del module._buffers[name]

    def changes(self) -> dict[Entry, str | None]:
        """What is not as the script built it. An entry that is gone has `None`."""
        now = _describe(self._model)
        return {key: now.get(key) for key in sorted({*now, *self._scripted}) if now.get(key) != self._scripted.get(key)}

    def changed_hooks(self) -> list[str]:
        gains = {name: count - self._hooks.get(name, 0) for name, count in _count_hooks(self._model).items()}
        return [
            f"model.{name}".rstrip(".") + (" got a hook" if gain > 0 else " lost a hook")
            for name, gain in gains.items()
            if gain
        ]

    def missing(self, saved: Mapping[Entry, str | None]) -> list[str]:
        """The layers and parameters in which the model differs from the `saved` changes, other than by shape."""
        now, wanted = _describe(self._model), {**self._scripted, **saved}
        differences = []
        for kind, name in sorted({*saved, *self.changes()}):
            there, here = wanted.get((kind, name)), now.get((kind, name))
            if there != here and (kind == "layer" or (kind == "parameter" and None in (there, here))):
                differences.append(f"the {kind} {name} is {there or 'absent'} there and {here or 'absent'} here")
        return differences


def reshape_like(model: nn.Module, weights: Mapping[str, Any], entries: Iterable[Entry], device: torch.device) -> None:
    """Give these buffers and parameters the shapes that they have in `weights`, and the buffers their types too."""
    modules = {plain_name(name): module for name, module in model.named_modules()}
    for kind, name in entries:
        path, _, attribute = name.rpartition(".")
        module, saved = modules.get(path), weights.get(name)
        if module is None or not isinstance(saved, Tensor | None):
            continue
        if kind == "buffer" and attribute in module._buffers:
            module._buffers[attribute] = None if saved is None else _fitted(module._buffers[attribute], saved, device)
        elif kind == "buffer" and saved is not None and attribute not in module._parameters:
            vars(module).pop(attribute, None)
            module.register_buffer(attribute, saved.to(device))
        elif kind == "parameter" and saved is not None:
            parameter = module._parameters.get(attribute)
            if parameter is not None and parameter.shape != saved.shape:
                parameter.data, parameter.grad = saved.to(parameter), None


def _fitted(buffer: Tensor | None, saved: Tensor, device: torch.device) -> Tensor:
    if buffer is not None and (buffer.shape, buffer.dtype) == (saved.shape, saved.dtype):
        return buffer
    return saved.to(device if buffer is None else buffer.device, copy=True)


def _describe(model: nn.Module) -> dict[Entry, str]:
    entries = {}
    for path, module in model.named_modules():
        entries["layer", plain_name(path)] = f"a {type(module).__name__}"
        prefix = f"{plain_name(path)}.".lstrip(".")
        for name, parameter in module._parameters.items():
            if parameter is not None:
                entries["parameter", prefix + name] = f"of shape {tuple(parameter.shape)}"
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                entries["buffer", prefix + name] = f"{buffer.dtype} of shape {tuple(buffer.shape)}"
    return entries


def _count_hooks(model: nn.Module) -> dict[str, int]:
    counts = {plain_name(name): len(users_hooks(module)) for name, module in model.named_modules()}
    return counts | {plain_name(name): len(each._backward_hooks or ()) for name, each in model.named_parameters()}
