"""`train()` and `eval()` mode, layer by layer. A layer that the user has put in evaluation mode stays there."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.batchnorm import _NormBase


class TrainingMode:
    """Puts the model in training mode, except the layers that the script has left in evaluation mode."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._eval_layers: set[nn.Module] = set()

    @contextmanager
    def during_fit(self) -> Iterator[None]:
        """Wrap a whole `fit`. Afterwards the model is as trainable as it came, whatever callbacks have frozen."""
        model = self._model
        saved_requires_grad = [(param, param.requires_grad) for param in model.parameters()]
        if model.training:
            in_eval_mode = {module for module in model.modules() if not module.training}
            self._eval_layers = in_eval_mode - _layers_left_in_eval_by_from_pretrained(model)
        elif any(module.training for module in model.modules()):  # as in `model.eval(); model.head.train()`
            self._eval_layers = _frozen_layers_in_eval_mode(model)
        self.set_train_mode()
        try:
            yield
        finally:
            if model.training:
                self.set_train_mode()
            for param, requires_grad in saved_requires_grad:
                param.requires_grad = requires_grad

    def set_train_mode(self) -> None:
        """Call `model.train()`, but keep in evaluation mode the layers that the script has left there."""
        self._model.train()
        if self._eval_layers:
            set_modes({module: module.training and module not in self._eval_layers for module in self._model.modules()})

    def eval_layer_names(self) -> list[str]:
        """Return the names of the outermost layers that stay in evaluation mode."""
        modules = dict(self._model.named_modules())
        names = []
        for name, module in modules.items():
            parent = modules.get(name.rpartition(".")[0])
            if module in self._eval_layers and parent not in self._eval_layers:
                names.append(name)
        return names


def set_modes(modes: Mapping[nn.Module, bool]) -> None:
    """Set each module's `training` flag. Parents must come before their children.

    It calls `train`, since that is how some modules undo their `eval`.
    """
    for module, mode in modes.items():
        if module.training != mode:
            module.train(mode)


@contextmanager
def recording_frozen_batchnorms(modes: dict[nn.Module, bool]) -> Iterator[None]:
    """Record in `modes` each BatchNorm on which `eval()` is called, so that it stays in evaluation mode.

    It wraps a hook that runs in evaluation mode, after which the layers go back to `modes`. A call of a BatchNorm's
    own `eval()` changes nothing there, and can only be meant to freeze it from then on. `model.eval()` is not
    recorded: it calls its layers' `train(False)`.
    """

    def record_and_eval(layer: nn.Module) -> nn.Module:
        if layer in modes:
            modes[layer] = False
        return nn.Module.eval(layer)

    if "eval" in vars(_NormBase):  # within the hook of another trainer
        yield
        return
    _NormBase.eval = record_and_eval  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        del _NormBase.eval


def _frozen_layers_in_eval_mode(model: nn.Module) -> set[nn.Module]:
    """`eval()` on the whole model says nothing about a part that is trained, so only the frozen parts count."""
    layers: set[nn.Module] = set()
    for module in model.modules():
        params = list(module.parameters())
        if params and not any(param.requires_grad for param in params):
            layers.update(layer for layer in module.modules() if not layer.training)
    return layers


def _layers_left_in_eval_by_from_pretrained(model: nn.Module) -> set[nn.Module]:
    """Hugging Face's `from_pretrained` leaves a model in evaluation mode, which is not the user's wish to train so."""
    layers: set[nn.Module] = set()
    for module in model.modules():
        if not _is_from_hugging_face(module) or module.training:
            continue
        if any(param.requires_grad for param in module.parameters()):
            layers.update(module.modules())
    return layers


def _is_from_hugging_face(module: nn.Module) -> bool:
    """Return whether it is a whole Hugging Face model, or a part that was taken out of one."""
    is_library_class = type(module).__module__.startswith(("transformers.", "diffusers."))
    return (is_library_class and bool(module._modules)) or hasattr(type(module), "from_pretrained")
