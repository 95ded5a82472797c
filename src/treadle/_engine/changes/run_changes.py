"""All that a run changes in the user's objects beside the values of the weights, gathered for a checkpoint."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from treadle import _nest
from treadle._distributed.world import World
from treadle._engine.callback_list import CallbackList
from treadle._engine.changes.model_structure import ModelStructure
from treadle._engine.changes.param_groups import ParamGroupTracker
from treadle._engine.changes.scopes import ScopeSearch
from treadle._engine.changes.values import fingerprint_of
from treadle._engine.changes.variable_records import Changes, VariableKey
from treadle._engine.changes.variables import VariableTracker, belongs_to_weights
from treadle._step.objective import Objective
from treadle._step.optimizers import Optimizers
from treadle.callbacks import Freeze
from treadle.schedules._schedule import StepFunction
from treadle.schedules._torch import TorchSchedule


class _Baseline(NamedTuple):
    """The trackers that compare with the model and the optimizers as they were first seen."""

    structure: ModelStructure
    groups: ParamGroupTracker


class RunChangeTracker:
    """Tracks the user's variables, the model's structure and the parameter groups of one Trainer.

    An outside parameter is one that an optimizer holds and the model does not, such as a learnt loss's.

    Args:
        objective: holds the model and the user's loss or objective.
        update: the user's `update=` function, if any.
        optimizers: the Trainer's.
        hooks: the callbacks and schedules.
    """

    def __init__(
        self, objective: Objective, update: Callable[..., object] | None, optimizers: Optimizers, hooks: CallbackList
    ) -> None:
        self._objective = objective
        self._update = update
        self._optimizers = optimizers
        self._callbacks = hooks
        self.variables = VariableTracker(self._search, objective.device)
        self.unconfirmed: list[str] = []
        """Changes that the checkpoint could not hold, until the resumed run is seen to have made them again."""
        self._baseline: _Baseline | None = None

    @property
    def structure(self) -> ModelStructure:
        return self._ensure_baseline().structure

    @property
    def groups(self) -> ParamGroupTracker:
        return self._ensure_baseline().groups

    @property
    def has_started(self) -> bool:
        return self._baseline is not None

    def start_fit(self) -> None:
        """Note what the script has set up, at the start of each `fit`."""
        self._ensure_baseline()
        self.adopt_outside_layers()
        self.variables.start_fit()
        self.unconfirmed = []

    def end_fit(self) -> None:
        """Note how the `fit` leaves things, to recognize what the script edits before the next."""
        self.variables.end_fit()
        self.groups.end_fit()

    def notice_new_groups(self) -> None:
        """Register any parameters that the optimizers have gained. It is cheap enough to call at every step."""
        if self._optimizers.has_changed():
            self.adopt_outside_layers()

    def adopt_outside_layers(self) -> None:
        """Register the outside parameters with the objective, and the modules that they belong to."""
        self._optimizers.refresh()
        if self._objective.num_external_parameters:
            self._objective.register_external_layers(self._search(all_callback_attributes=True).modules.values())

    def state_dict(self, world: World) -> dict[str, Any]:
        """Return all changes, for a checkpoint. Every rank must call this."""
        self.notice_new_groups()
        groups = self.groups.changes()
        with self._without_freezing():
            variables = self.variables.changes()
        return {
            "variables": _gather_by_rank(variables, world),
            "structure": self.structure.changes(),
            "unsaved": sorted({*self.unconfirmed, *self.unsavable_changes()}),
            "groups": groups,
            "outside": self._locate_outside_params(),
        }

    def weight_extras(self, replacements: Mapping[int, Tensor]) -> dict[str, Any]:
        """Return what must be loaded with the model's `state_dict` to get its results again. It is often empty.

        Args:
            replacements: tensors to store in place of the live ones, by the live ones' ids, such as their EMA.
        """
        self.notice_new_groups()
        params_by_name = {name: param for param, name in self._optimizers.names.items()}
        trained = set(self._optimizers.parameters)
        outside_params = {
            name: param for name, param in params_by_name.items() if param in trained and not name.startswith("model.")
        }
        extras = {
            "variables": self.variables.changes(belongs_to_weights),
            "parameters": outside_params,
            "reshaped": [(category, name) for category, name in self.structure.changes() if category != "layer"],
        }
        extras = {name: part for name, part in extras.items() if part}
        if not replacements:
            return extras
        return _nest.map_tensors(lambda tensor: replacements.get(id(tensor), tensor), extras)

    def unsavable_changes(self) -> list[str]:
        """Describe the changes of code, which no checkpoint holds: swapped functions or objects, and hooks."""
        return self.variables.swapped_objects() + self.structure.changed_hooks()

    def iterators(self) -> list[str]:
        """Name the iterators that the objective draws from, such as a second loader's. No checkpoint can hold those."""
        names = []
        for path, scope in self._search().scopes.items():
            if scope.belongs_to_callback:
                continue
            for name, value in scope.values.items():
                if _is_data_iterator(value):
                    names.append(f"{path.removesuffix(' (variables)')}.{name}")
        return names

    def restore_outside_params(self, locations: Mapping[str, VariableKey]) -> None:
        """At a resume, register the outside parameters that the run had added to an optimizer, in their order.

        Args:
            locations: the variable that held each of them, by the parameter's name.
        """
        self._optimizers.refresh()
        scopes = self._search(all_callback_attributes=True).scopes
        while location := locations.get(f"others.{self._objective.num_external_parameters}"):
            path, name = location
            param = scopes[path].values.get(name) if path in scopes else None
            if not isinstance(param, Tensor):
                break
            self._objective.add_external_parameter(param)
        self.adopt_outside_layers()

    def _locate_outside_params(self) -> dict[str, VariableKey]:
        """Return the variable that holds each outside parameter, by the parameter's name."""
        param_names = {id(param): f"others.{name}" for name, param in self._objective.others.named_parameters()}
        if not param_names:
            return {}
        locations = {}
        for path, scope in self._search(all_callback_attributes=True).scopes.items():
            for name, value in scope.values.items():
                if id(value) in param_names and not scope.holds_copies:
                    locations[param_names[id(value)]] = (path, name)
        return locations

    def _ensure_baseline(self) -> _Baseline:
        """Take the baseline at its first use, so that the script may still change things after making the Trainer."""
        if self._baseline is None:
            self._baseline = _Baseline(ModelStructure(self._objective.model), ParamGroupTracker(self._optimizers))
        return self._baseline

    def _search(self, *, all_callback_attributes: bool = False) -> ScopeSearch:
        """Search the job's objects. The callbacks' attributes are saved elsewhere, so most are left out by default."""
        callbacks = self._callbacks.named
        schedulers = [callback.scheduler for callback in callbacks.values() if isinstance(callback, TorchSchedule)]
        search = search_objective(self._objective, [*self._optimizers.all, *schedulers, *callbacks.values()])
        search.add("update", self._update)
        for index, optimizer in enumerate(self._optimizers.all):
            search.add_optimizer(f"optimizer {index}", optimizer)
        for name, callback in callbacks.items():
            function = callback.function if isinstance(callback, StepFunction) else None
            search.add_callback(name, callback, function)
        if all_callback_attributes:
            for name, callback in callbacks.items():
                search.add(name, getattr(callback, "__dict__", None))
        return search

    @contextmanager
    def _without_freezing(self) -> Iterator[None]:
        """Undo what the `Freeze` callbacks have frozen, so that it is not saved as a change."""
        with ExitStack() as stack:
            for callback in self._callbacks.named.values():
                if isinstance(callback, Freeze):
                    stack.enter_context(callback._temporarily_unfrozen())
            yield


def search_objective(objective: Objective, skipped: Iterable[object]) -> ScopeSearch:
    """Search the model and the user's loss or objective, without entering the `skipped` objects."""
    search = ScopeSearch(skipped)
    search.add_model(objective.model)
    search.add("objective", objective.function)
    search.add("val_objective", objective.val_function)
    return search


def changes_for_rank(by_rank: list[Changes], world: World) -> Changes:
    """Return this rank's changes from a checkpoint's. On another number of processes, each rank takes rank 0's."""
    changes = by_rank[0]
    if len(by_rank) == world.size:
        changes = changes | by_rank[world.rank]
    return {key: change for key, change in changes.items() if "as scripted" not in change}


def _gather_by_rank(changes: Changes, world: World) -> list[Changes]:
    """Return all of rank 0's changes, and of each other rank those that differ, so a large tensor is stored once."""
    if world.size == 1:
        return [changes]
    fingerprints = {key: fingerprint_of(change) for key, change in changes.items()}
    main_fingerprints = world.on_main(lambda: fingerprints)
    differing = {key: change for key, change in changes.items() if fingerprints[key] != main_fingerprints.get(key)}
    for key in main_fingerprints:
        if key not in changes:
            differing[key] = {"as scripted": True}
    by_rank = world.gather(_nest.map_tensors(lambda tensor: tensor.detach().cpu(), differing))
    return [changes, *by_rank[1:]]


def _is_data_iterator(value: object) -> bool:
    """Return whether it is an iterator, other than an `itertools.count`, which can be saved, or a file."""
    return isinstance(value, Iterator) and not isinstance(value, itertools.count) and not hasattr(value, "write")
