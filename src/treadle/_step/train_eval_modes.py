"""Training and evaluation mode, layer by layer. A layer that the user has put in evaluation mode stays there."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.batchnorm import _NormBase


class TrainingMode:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._held: set[nn.Module] = set()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """For a whole `fit`. Afterwards the model is as trainable as it came, whatever callbacks have frozen."""
        model = self._model
        flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
        if model.training:
            self._held = {module for module in model.modules() if not module.training} - _just_loaded(model)
        elif any(module.training for module in model.modules()):  # as in `model.eval(); model.head.train()`
            self._held = _frozen_in_evaluation_mode(model)
        self.switch_on()
        try:
            yield
        finally:
            if model.training:
                self.switch_on()
            for parameter, flag in flags:
                parameter.requires_grad = flag

    def switch_on(self) -> None:
        """`model.train()`, but for the layers that the script has left in evaluation mode."""
        self._model.train()
        if self._held:
            set_modes({module: module.training and module not in self._held for module in self._model.modules()})

    def held_parts(self) -> list[str]:
        """The names of the outermost layers that stay in evaluation mode."""
        modules = dict(self._model.named_modules())
        held = [name for name, module in modules.items() if module in self._held]
        return [name for name in held if modules.get(name.rpartition(".")[0]) not in self._held]


def set_modes(modes: Mapping[nn.Module, bool]) -> None:
    """Parents come first. `train` is called, since that is how some modules undo their `eval`."""
    for module, mode in modes.items():
        if module.training != mode:
            module.train(mode)


@contextmanager
def noting_frozen_norms(modes: dict[nn.Module, bool]) -> Iterator[None]:
    """Around a hook that runs in evaluation mode, after which the layers go back to `modes`.

    A call of a BatchNorm's own `eval()` changes nothing there, and can only be meant to freeze it from then on.
    `model.eval()` does not come by here: it calls its layers' `train(False)`.
    """

    def freeze(layer: nn.Module) -> nn.Module:
        if layer in modes:
            modes[layer] = False
        return nn.Module.eval(layer)

    if "eval" in vars(_NormBase):  # within the hook of another trainer
        yield
        return
    _NormBase.eval = freeze  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        del _NormBase.eval


def _frozen_in_evaluation_mode(model: nn.Module) -> set[nn.Module]:
    """`eval()` on the whole model says nothing about a part that is trained."""
    return {
        layer
        for module in model.modules()
        if (parameters := list(module.parameters())) and not any(parameter.requires_grad for parameter in parameters)
        for layer in module.modules()
        if not layer.training
    }


def _is_from_a_hub(module: nn.Module) -> bool:
    """A whole model, or a part that was taken out of one."""
    is_of_library = type(module).__module__.startswith(("transformers.", "diffusers."))
    return (is_of_library and bool(module._modules)) or hasattr(type(module), "from_pretrained")


def _just_loaded(model: nn.Module) -> set[nn.Module]:
    """Hugging Face's `from_pretrained` leaves a model in evaluation mode, which is not the user's wish to train so."""
    return {
        layer
        for module in model.modules()
        if _is_from_a_hub(module) and not module.training
        if any(parameter.requires_grad for parameter in module.parameters())
        for layer in module.modules()
    }
