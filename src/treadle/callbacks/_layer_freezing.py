"""Layer freezing: hold chosen parameters and BatchNorm statistics fixed, as in fine-tuning."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from treadle.callbacks._hooks import Callback, Loop
from treadle.errors import SettingError, did_you_mean, require_whole_number


class Freeze(Callback):
    """Freeze layers of the model, at the start of the run or for all of it.

    A frozen BatchNorm also keeps its running statistics.

    Args:
        parts: names of modules or parameters, which may have wildcards. With none, the whole model is frozen.
        batchnorm_only: freeze only the BatchNorm layers within the parts.
        epochs: unfreeze after this many epochs.
        steps: unfreeze after this many steps. With neither `epochs` nor `steps`, the parts stay frozen.
    """

    def __init__(
        self, *parts: str, batchnorm_only: bool = False, epochs: int | None = None, steps: int | None = None
    ) -> None:
        if epochs is not None and steps is not None:
            raise SettingError("Freeze takes epochs= or steps=, not both.")
        if not all(isinstance(part, str) for part in parts):
            raise SettingError("Freeze takes the names of parts, as in Freeze('layer1', 'layer2').")
        self._parts = parts
        self._batchnorm_only = batchnorm_only
        self._epochs = None if epochs is None else require_whole_number("Freeze's epochs", epochs, 0)
        self._steps = None if steps is None else require_whole_number("Freeze's steps", steps, 0)
        self._params: list[nn.Parameter] = []
        self._norms: list[nn.Module] = []
        # Ordered sets of what this callback has switched off. Only that is switched on again.
        self._frozen_params: dict[nn.Parameter, None] = {}
        self._frozen_norms: dict[nn.Module, None] = {}

    def settings(self) -> Mapping[str, object]:
        return {
            "parts": self._parts,
            "batchnorm_only": self._batchnorm_only,
            "epochs": self._epochs,
            "steps": self._steps,
        }

    def on_start(self, trainer: Loop) -> None:
        modules = dict(trainer.model.named_modules())
        params = dict(trainer.model.named_parameters())
        names = [*modules, *params]
        for part in self._parts:
            if not any(_is_within(name, part) for name in names):
                raise SettingError(f"Freeze: the model has no part called {part!r}.{did_you_mean(part, modules)}")
        self._norms, self._params = self._choose(trainer.model)
        self._frozen_params = {}
        self._frozen_norms = {}

    def on_batch(self, trainer: Loop) -> None:
        if self._remaining(trainer.step, trainer.epoch) <= 0:
            return
        for param in self._params:
            if param.requires_grad:
                self._frozen_params[param] = None
                param.requires_grad = False
        for norm in self._norms:
            if norm.training:
                self._frozen_norms[norm] = None
                norm.training = False

    def on_step(self, trainer: Loop) -> None:
        # Another Freeze that overlaps this one takes hold before the next step.
        if self._remaining(trainer.step, trainer.epoch) == 0:
            self.on_exit(trainer)

    def on_exit(self, trainer: Loop) -> None:
        self._unfreeze()
        self._frozen_params = {}
        self._frozen_norms = {}

    @contextmanager
    def _temporarily_unfrozen(self) -> Iterator[None]:
        """Undo the freezing while a checkpoint is saved.

        It follows from the step or epoch, so a resume with another `Freeze` must not inherit it.
        """
        params = [param for param in self._frozen_params if not param.requires_grad]
        norms = [norm for norm in self._frozen_norms if not norm.training]
        self._unfreeze()
        try:
            yield
        finally:
            for param in params:
                param.requires_grad = False
            for norm in norms:
                norm.training = False

    def _parameters_held(self, model: nn.Module, step: int, epoch: int) -> list[nn.Parameter]:
        """Return those that it freezes in the next step. A checkpoint asks, perhaps before any hook was called."""
        return self._choose(model)[1] if self._remaining(step, epoch) > 0 else []

    def _choose(self, model: nn.Module) -> tuple[list[nn.Module], list[nn.Parameter]]:
        """Return the BatchNorm layers and the parameters that the parts name."""

        def is_chosen(name: str) -> bool:
            return any(_is_within(name, pattern) for pattern in self._parts or ("*",))

        norms: list[nn.Module] = [
            module for name, module in model.named_modules() if isinstance(module, _BatchNorm) and is_chosen(name)
        ]
        if self._batchnorm_only:
            return norms, [param for norm in norms for param in norm.parameters()]
        return norms, [param for name, param in model.named_parameters() if is_chosen(name)]

    def _unfreeze(self) -> None:
        for param in self._frozen_params:
            param.requires_grad = True
        for norm in self._frozen_norms:
            norm.training = True

    def _remaining(self, step: int, epoch: int) -> float:
        """Return the number of steps or epochs until the unfreezing. It is negative after that."""
        if self._steps is not None:
            return self._steps - step
        if self._epochs is not None:
            return self._epochs - epoch
        return math.inf


def _is_within(name: str, pattern: str) -> bool:
    """Return whether `name` matches the pattern, or lies inside a module that does."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
