"""Keeping and loading weights, each with what training had changed beside them, and lending the EMA to a hook."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from treadle import _nest
from treadle._checkpoint.async_writer import AsyncCheckpointWriter
from treadle._checkpoint.sources import EXTRAS, StoredWeights
from treadle._checkpoint.weights import load_weights, plain_name, shaped_like, weights_of
from treadle._engine.changes.model_structure import reshape_like
from treadle._engine.changes.scopes import ScopeSearch
from treadle._engine.changes.variables import Variables
from treadle._engine.trainer_state import TrainerState
from treadle.errors import SettingError


def load_stored(model: nn.Module, stored: StoredWeights, source: object) -> None:
    """Into a model that has no Trainer."""

    def search() -> ScopeSearch:
        found = ScopeSearch()
        found.add_model(model)
        return found

    device = next((tensor.device for tensor in model.parameters()), torch.device("cpu"))
    load_with_variables(model, stored, source, Variables(search, device), strict=True, only_tensors=False)


def load_with_variables(
    model: nn.Module, stored: StoredWeights, source: object, variables: Variables, *, strict: bool, only_tensors: bool
) -> list[str]:
    """Gives the names of the model's tensors that the weights did not cover."""
    if strict:
        reshape_like(model, stored.weights, stored.extras.get("reshaped", ()), variables.device)
    left = load_weights(model, stored.weights, source, strict=strict)
    if not left and stored.is_whole:
        variables.load(stored.extras.get("variables", {}), only_tensors=only_tensors)
    return left


class KeptWeights:
    def __init__(self, state: TrainerState) -> None:
        self._state, self._objective = state, state.strategy.objective
        self._optimizers = state.updater.optimizers
        self._loan: ExitStack | None = None
        """While the model holds the EMA that a hook has loaded."""
        self._before_load: StoredWeights | None = None
        """Training's own weights, once a hook has loaded others."""
        self._is_averaged = False

    def keep(self, checkpoint_writer: AsyncCheckpointWriter, labels: Sequence[str], *, ema: bool = False) -> None:
        """The weights as they are at this call, or their EMA."""
        weight_ema = self._state.updater.ema if ema else None
        step = self._state.progress.step
        with self._optimizers.evaluating():
            weights = weight_ema.weights() if weight_ema else weights_of(self._objective.model)
            checkpoint_writer.keep(labels, step, weights, part="ema" if ema else "model")
            if extras := self._state.changes.extras(weight_ema.replacements() if weight_ema else {}):
                checkpoint_writer.keep([label + EXTRAS for label in labels], step, extras, part="extras")
        for label in () if extras else labels:
            checkpoint_writer.kept.pop(label + EXTRAS, None)

    def drop(self, checkpoint_writer: AsyncCheckpointWriter, label: str) -> None:
        checkpoint_writer.kept.pop(label, None)
        checkpoint_writer.kept.pop(label + EXTRAS, None)

    def load(self, stored: StoredWeights, source: object, *, strict: bool, only_tensors: bool) -> list[str]:
        objective, changes = self._objective, self._state.changes
        with self._optimizers.evaluating():
            if strict and changes.has_started:  # what has grown since those weights were kept
                changes.structure.reshape_like(stored.weights, changes.structure.changes(), objective.device)
            left = load_with_variables(
                objective.model, stored, source, changes.variables, strict=strict, only_tensors=only_tensors
            )
            for name, parameter in () if left else objective.named_parameters():
                values = stored.extras.get("parameters", {}).get(plain_name(name))
                if isinstance(values, Tensor) and values.shape == parameter.shape:
                    parameter.detach().copy_(shaped_like(parameter, values))
        return left

    def load_in_fit(
        self, source: str | Path, read: Callable[[], StoredWeights], *, strict: bool, is_over: bool
    ) -> list[str]:
        """The newest checkpoint may be of any earlier step, so `"ema"` and `"last"` mean the live weights here.

        While training goes on, counters and annealed numbers stay where they are.
        """
        had_loan = self._loan is not None
        self._end_loan()
        if self._is_averaged:
            raise SettingError("trainer.load cannot be called within trainer.averaged(), which would undo it.")
        if source == "ema":
            self._loan = ExitStack()
            self._loan.enter_context(self.averaged())
        elif source != "last":
            stored = read()
            self._before_load = self._before_load or self._copy()
            return self.load(stored, source, strict=strict, only_tensors=not is_over)
        elif self._before_load:
            self.load(self._before_load, source, strict=True, only_tensors=not is_over)
        elif not had_loan and not is_over:
            raise SettingError(
                "During a fit the model holds the last weights already, and the newest checkpoint may be of any step. "
                "To go back, call trainer.keep_weights('good') while all is well, and trainer.load('good') later."
            )
        return []

    def end_hook(self) -> None:
        self._before_load = None
        self._end_loan()

    @contextmanager
    def averaged(self) -> Iterator[None]:
        ema = self._state.updater.ema
        if ema is None:
            raise SettingError("This run keeps no average of its weights. Give the Trainer ema=0.999, say.")
        if not self._state.changes.has_started:
            raise SettingError("This Trainer has no live average before fit. For a stored one, call load('ema').")
        if self._is_averaged:
            yield
            return
        with self._optimizers.evaluating(), ema.applied():
            self._is_averaged = True
            try:
                yield
            finally:
                self._is_averaged = False

    @property
    def holds_average(self) -> bool:
        return self._is_averaged

    def _end_loan(self) -> None:
        loan, self._loan = self._loan, None
        if loan:
            loan.close()

    def _copy(self) -> StoredWeights:
        with self._optimizers.evaluating():
            weights, extras = weights_of(self._objective.model), self._state.changes.extras({})
            return StoredWeights(*_nest.map_tensors(lambda tensor: tensor.detach().clone(), [weights, extras]))
