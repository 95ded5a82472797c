"""Keeping weights under a label, such as the best ones, loading them, and putting the EMA into the model for a while.

Weights travel with their extras: what training had changed beside the model's `state_dict`, such as a learned
temperature outside the model.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from treadle import _nest
from treadle._checkpoint.async_writer import AsyncCheckpointWriter
from treadle._checkpoint.frozen import PartlyFrozen
from treadle._checkpoint.manifest import EXTRAS_SUFFIX
from treadle._checkpoint.sources import StoredWeights
from treadle._checkpoint.weights import load_weights, plain_name, plain_state_dict, sharded_like
from treadle._engine.changes.model_structure import reshape_like
from treadle._engine.changes.run_changes import RunChangeTracker, search_objective
from treadle._engine.changes.scopes import ScopeSearch
from treadle._engine.changes.variables import VariableTracker
from treadle._engine.frozen_names import frozen_names
from treadle._step.meta_init import MetaTensors
from treadle._step.objective import Objective
from treadle._step.updater import Updater
from treadle.errors import SettingError


class KeptWeights:
    """Keeps and loads weights for a Trainer that has an optimizer.

    The methods that load return the names of the model's tensors that the weights did not cover.
    """

    def __init__(self, objective: Objective, updater: Updater, changes: RunChangeTracker) -> None:
        self.model_holds_ema = False
        self._objective = objective
        self._updater = updater
        self._optimizers = updater.optimizers
        self._changes = changes
        self._ema_until_hook_ends: ExitStack | None = None
        """Open while the model holds the EMA because a hook has called `load("ema")`."""
        self._weights_before_load: StoredWeights | None = None
        """Training's own weights, once a hook has loaded others."""

    def keep(self, writer: AsyncCheckpointWriter, labels: Sequence[str], step: int, *, of_ema: bool = False) -> None:
        """Keep the weights as they are at this call under `labels`, or with `of_ema` their EMA if there is one."""
        ema = self._updater.ema if of_ema else None
        extras_labels = [label + EXTRAS_SUFFIX for label in labels]
        with self._optimizers.evaluating():
            weights = ema.weights() if ema else plain_state_dict(self._objective.model)
            frozen = frozen_names(self._objective.model, self._updater, of_ema=of_ema)
            writer.save_weights(labels, step, PartlyFrozen(weights, frozen), part="ema" if of_ema else "model")
            extras = self._changes.weight_extras(ema.tensors_by_live_id() if ema else {})
            if extras:
                writer.save_weights(extras_labels, step, extras, part="extras")
            else:
                for label in extras_labels:
                    writer.files_by_label.pop(label, None)

    def drop(self, writer: AsyncCheckpointWriter, label: str) -> None:
        writer.files_by_label.pop(label, None)
        writer.files_by_label.pop(label + EXTRAS_SUFFIX, None)

    def load(self, stored: StoredWeights, source: str | Path, *, strict: bool, only_tensors: bool) -> list[str]:
        """Load weights and their extras. With `only_tensors`, counters and annealed numbers stay where they are."""
        objective = self._objective
        changes = self._changes
        with self._optimizers.evaluating():
            if strict and changes.has_started:  # tensors may have grown since those weights were kept
                changes.structure.reshape_like(stored.weights, changes.structure.changes(), objective.device)
            missing = _load_with_variables(
                objective.model, stored, source, changes.variables, strict=strict, only_tensors=only_tensors
            )
            if not missing:
                self._load_parameters_outside_model(stored)
        return missing

    def load_during_fit(
        self, source: str | Path, read: Callable[[], StoredWeights], *, strict: bool, is_over: bool
    ) -> list[str]:
        """Load from within a hook. `read` reads the weights that `source` names.

        The newest checkpoint may be of any earlier step, so `"ema"` and `"last"` mean the live weights here. Until
        the run `is_over`, counters and annealed numbers stay where they are.
        """
        hook_had_loaded_ema = self._ema_until_hook_ends is not None
        self._unload_ema()
        if self.model_holds_ema:
            raise SettingError("trainer.load cannot be called within trainer.averaged(), which would undo it.")
        if source == "ema":
            self._ema_until_hook_ends = ExitStack()
            self._ema_until_hook_ends.enter_context(self.using_ema())
            return []
        if source == "last":
            if self._weights_before_load:
                self.load(self._weights_before_load, source, strict=True, only_tensors=not is_over)
            elif not hook_had_loaded_ema and not is_over:
                raise SettingError(
                    "During a fit the model holds the last weights already, and the newest checkpoint may be of any "
                    "step. To go back, call trainer.keep_weights('good') while all is well, and trainer.load('good') "
                    "later."
                )
            return []
        stored = read()
        if self._weights_before_load is None:
            self._weights_before_load = self._copy_weights()
        return self.load(stored, source, strict=strict, only_tensors=not is_over)

    def end_hook(self) -> None:
        """Call this when a hook returns. An EMA that it has loaded leaves the model, and any other load is final."""
        self._weights_before_load = None
        self._unload_ema()

    @contextmanager
    def using_ema(self) -> Iterator[None]:
        """Put the live EMA into the model, and training's own weights back afterwards."""
        ema = self._updater.ema
        if ema is None:
            raise SettingError("This run keeps no EMA of its weights. Give the Trainer ema=0.999, say.")
        if not self._changes.has_started:
            raise SettingError("This Trainer has no live EMA before fit. For a stored one, call load('ema').")
        if self.model_holds_ema:
            yield
            return
        with self._optimizers.evaluating(), ema.swapped_in():
            self.model_holds_ema = True
            try:
                yield
            finally:
                self.model_holds_ema = False

    def _unload_ema(self) -> None:
        stack = self._ema_until_hook_ends
        if stack:
            self._ema_until_hook_ends = None
            stack.close()

    def _load_parameters_outside_model(self, stored: StoredWeights) -> None:
        saved_params = stored.extras.get("parameters", {})
        for name, param in self._objective.named_parameters():
            saved = saved_params.get(plain_name(name))
            if isinstance(saved, Tensor) and saved.shape == param.shape:
                param.detach().copy_(sharded_like(param, saved))

    def _copy_weights(self) -> StoredWeights:
        with self._optimizers.evaluating():
            weights = plain_state_dict(self._objective.model)
            extras = self._changes.weight_extras({})
            return StoredWeights(*_nest.map_tensors(lambda tensor: tensor.detach().clone(), [weights, extras]))


def load_stored_weights(model: nn.Module, stored: StoredWeights, source: str | Path) -> None:
    """Load weights and their extras into a model that has no Trainer. `source` names them in errors."""

    def search_model() -> ScopeSearch:
        search = ScopeSearch()
        search.add_model(model)
        return search

    device = next((param.device for param in model.parameters() if not param.is_meta), torch.device("cpu"))
    if meta_tensors := MetaTensors(nn.ModuleDict({"model": model}), device):
        meta_tensors.allocate(model)
        meta_tensors.initialise(0, [], stored.weights)
    _load_with_variables(model, stored, source, VariableTracker(search_model, device), strict=True, only_tensors=False)


def load_without_optimizer(
    objective: Objective, stored: StoredWeights, source: str | Path, *, strict: bool
) -> list[str]:
    """Load weights for a Trainer that only evaluates. Return the names of the tensors that they did not cover."""
    variables = VariableTracker(partial(search_objective, objective, []), objective.device)
    return _load_with_variables(objective.model, stored, source, variables, strict=strict, only_tensors=False)


def _load_with_variables(
    model: nn.Module,
    stored: StoredWeights,
    source: str | Path,
    variables: VariableTracker,
    *,
    strict: bool,
    only_tensors: bool,
) -> list[str]:
    """Load the weights and, if they cover the model, the variables. Return the names of the tensors not covered."""
    if strict:
        reshape_like(model, stored.weights, stored.extras.get("reshaped", ()), variables.device)
    missing = load_weights(model, stored.weights, source, strict=strict)
    if not missing and stored.has_all_extras:
        variables.load(stored.extras.get("variables", {}), only_tensors=only_tensors)
    return missing
