"""Changes that a run makes to the model's structure: buffers and parameters of new shapes, new layers, new hooks.

Buffers and shapes are restored from the weights. Layers and hooks are code, which a checkpoint never holds, so a resume
only checks that the user's `on_start` has put them back.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from treadle._checkpoint.stored_tensor import StoredTensor
from treadle._checkpoint.weights import plain_name
from treadle._engine.changes.scopes import user_hooks

Entry = tuple[str, str]
"""A part of a model: its category (`layer`, `parameter` or `buffer`) and its name."""


class ModelStructure:
    """Compares a model's layers, shapes and hooks with those that the script built it with."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._initial = _describe(model)
        self._initial_hook_counts = _count_hooks(model)
        self._initial_buffer_names = {module: set(module._buffers) for module in model.modules()}

    def reshape_like(self, weights: Mapping[str, object], entries: Iterable[Entry], device: torch.device) -> None:
        """Apply `reshape_like` to the model, and unregister the buffers that were added after `weights` were kept."""
        reshape_like(self._model, weights, entries, device)
        for module, initial_names in self._initial_buffer_names.items():
            for name, buffer in list(module._buffers.items()):
                if buffer is None and name not in initial_names:
                    del module._buffers[name]

    def changes(self) -> dict[Entry, str | None]:
        """Return the description of each entry that is not as the script built it. One that is gone has None."""
        current = _describe(self._model)
        entries = sorted({*current, *self._initial})
        return {entry: current.get(entry) for entry in entries if current.get(entry) != self._initial.get(entry)}

    def changed_hooks(self) -> list[str]:
        """Describe each module or parameter that has more or fewer hooks than at first."""
        changes = []
        for name, count in _count_hooks(self._model).items():
            path = f"model.{name}".rstrip(".")
            initial_count = self._initial_hook_counts.get(name, 0)
            if count > initial_count:
                changes.append(f"{path} got a hook")
            elif count < initial_count:
                changes.append(f"{path} lost a hook")
        return changes

    def structure_differences(self, saved: Mapping[Entry, str | None]) -> list[str]:
        """Describe the layers and parameters that differ from a checkpoint's `saved` changes, other than by shape."""
        current = _describe(self._model)
        expected = {**self._initial, **saved}
        differences = []
        for entry in sorted({*saved, *self.changes()}):
            category, name = entry
            there = expected.get(entry)
            here = current.get(entry)
            is_added_or_removed_param = category == "parameter" and None in (there, here)
            if there != here and (category == "layer" or is_added_or_removed_param):
                differences.append(f"the {category} {name} is {there or 'absent'} there and {here or 'absent'} here")
        return differences


def reshape_like(
    model: nn.Module, weights: Mapping[str, object], entries: Iterable[Entry], device: torch.device
) -> None:
    """Give these buffers and parameters the shapes that they have in `weights`, and the buffers their dtypes too."""
    modules = {plain_name(name): module for name, module in model.named_modules()}
    for category, name in entries:
        module_name, _, attribute = name.rpartition(".")
        module = modules.get(module_name)
        saved = weights.get(name)
        if isinstance(saved, StoredTensor) and category == "buffer":  # a sharded parameter keeps its shape
            saved = saved.read()
        if module is None or not isinstance(saved, Tensor | None):
            continue
        if category == "buffer":
            _reshape_buffer(module, attribute, saved, device)
        elif category == "parameter" and saved is not None:
            param = module._parameters.get(attribute)
            if param is not None and param.shape != saved.shape:
                param.data = saved.to(param)
                param.grad = None


def _reshape_buffer(module: nn.Module, name: str, saved: Tensor | None, device: torch.device) -> None:
    """Give a buffer the shape and dtype of `saved`. Register it if it is missing, and empty it if `saved` is None."""
    if name not in module._buffers:
        if saved is not None and name not in module._parameters:
            vars(module).pop(name, None)
            module.register_buffer(name, saved.to(device))
        return
    buffer = module._buffers[name]
    if saved is None:
        module._buffers[name] = None
    elif buffer is None:
        module._buffers[name] = saved.to(device, copy=True)
    elif (buffer.shape, buffer.dtype) != (saved.shape, saved.dtype):
        module._buffers[name] = saved.to(buffer.device, copy=True)


def _describe(model: nn.Module) -> dict[Entry, str]:
    """Return the class of each layer, and the shape of each parameter and persistent buffer, in words."""
    entries = {}
    for path, module in model.named_modules():
        entries["layer", plain_name(path)] = f"a {type(module).__name__}"
        prefix = f"{plain_name(path)}.".lstrip(".")
        for name, param in module._parameters.items():
            if param is not None:
                entries["parameter", prefix + name] = f"of shape {tuple(param.shape)}"
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                entries["buffer", prefix + name] = f"{buffer.dtype} of shape {tuple(buffer.shape)}"
    return entries


def _count_hooks(model: nn.Module) -> dict[str, int]:
    """Return the number of hooks of each module and parameter, by name."""
    on_modules = {plain_name(name): len(user_hooks(module)) for name, module in model.named_modules()}
    on_params = {plain_name(name): len(param._backward_hooks or ()) for name, param in model.named_parameters()}
    return on_modules | on_params
