"""All that a run changes in the user's objects beside the values of the weights, gathered for a checkpoint."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from treadle import _nest
from treadle._distributed.world import World
from treadle._engine.callback_list import CallbackList
from treadle._engine.changes.model_structure import ModelStructure
from treadle._engine.changes.param_groups import ParamGroupTracker
from treadle._engine.changes.scopes import ScopeSearch
from treadle._engine.changes.values import fingerprint_of
from treadle._engine.changes.variables import Changes, Key, Variables, belongs_to_weights
from treadle._step.objective import Objective
from treadle._step.optimizers import Optimizers
from treadle.callbacks import Freeze
from treadle.schedules._schedule import StepFunction
from treadle.schedules._torch import TorchSchedule


class RunChanges:
    def __init__(self, objective: Objective, update: Any, optimizers: Optimizers, hooks: CallbackList) -> None:
        self._objective, self._update = objective, update
        self._optimizers, self._hooks = optimizers, hooks
        self.variables = Variables(self._search, objective.device)
        self.unconfirmed: list[str] = []
        """Changes that the checkpoint could not hold, until the resumed run is seen to have made them again."""
        self._first: tuple[ModelStructure, ParamGroupTracker] | None = None

    @property
    def structure(self) -> ModelStructure:
        return self._as_first_seen()[0]

    @property
    def groups(self) -> ParamGroupTracker:
        return self._as_first_seen()[1]

    @property
    def has_started(self) -> bool:
        return self._first is not None

    def start(self) -> None:
        self._as_first_seen()
        self.adopt_outside_layers()
        self.variables.start()
        self.unconfirmed = []

    def leave(self) -> None:
        self.variables.leave()
        self.groups.leave()

    def notice_new_groups(self) -> None:
        if self._optimizers.has_changed():
            self.adopt_outside_layers()

    def adopt_outside_layers(self) -> None:
        self._optimizers.refresh()
        if self._objective.other_count:
            self._objective.adopt_layers(self._search(with_callbacks=True).modules.values())

    def state_dict(self, world: World) -> dict[str, Any]:
        """Every rank must call this."""
        self.notice_new_groups()
        groups = self.groups.changes()
        with self._without_freezing():
            variables = self.variables.changes()
        return {
            "variables": _by_rank(variables, world),
            "structure": self.structure.changes(),
            "unsaved": sorted({*self.unconfirmed, *self.unsaved()}),
            "groups": groups,
            "outside": self._places_of_others(),
        }

    def extras(self, replacements: Mapping[int, Tensor]) -> dict[str, Any]:
        """What must be loaded with the model's `state_dict` to get its results again. Often nothing."""
        self.notice_new_groups()
        names = {name: parameter for parameter, name in self._optimizers.names.items()}
        trained = set(self._optimizers.parameters)
        extras = {
            "variables": self.variables.changes(belongs_to_weights),
            "parameters": {n: p for n, p in names.items() if p in trained and not n.startswith("model.")},
            "reshaped": [entry for entry in self.structure.changes() if entry[0] != "layer"],
        }
        extras = {name: part for name, part in extras.items() if part}
        return _nest.map_tensors(lambda each: replacements.get(id(each), each), extras) if replacements else extras

    def unsaved(self) -> list[str]:
        """Changes of code, which no checkpoint holds."""
        return self.variables.swapped_objects() + self.structure.changed_hooks()

    def iterators(self) -> list[str]:
        """Those that the objective draws from, such as a second loader's. Their places cannot be saved."""
        return [
            f"{path.removesuffix(' (variables)')}.{name}"
            for path, scope in self._search().scopes.items()
            for name, value in scope.values.items()
            if isinstance(value, Iterator) and not isinstance(value, itertools.count) and not scope.is_of_callbacks
            if not hasattr(value, "write")  # a file
        ]

    def find_others(self, places: Mapping[str, Key]) -> None:
        """Take up the parameters outside the model that the run had added to an optimizer."""
        self._optimizers.refresh()
        scopes = self._search(with_callbacks=True).scopes
        while (place := places.get(f"others.{self._objective.other_count}")) and place[0] in scopes:
            parameter = scopes[place[0]].values.get(place[1])
            if not isinstance(parameter, Tensor):
                break
            self._objective.add_other(parameter)
        self.adopt_outside_layers()

    def _places_of_others(self) -> dict[str, Key]:
        names = {id(each): f"others.{name}" for name, each in self._objective.others.named_parameters()}
        scopes = self._search(with_callbacks=True).scopes if names else {}
        return {
            names[id(value)]: (path, name)
            for path, scope in scopes.items()
            for name, value in scope.values.items()
            if id(value) in names and not scope.holds_copies
        }

    def _as_first_seen(self) -> tuple[ModelStructure, ParamGroupTracker]:
        self._first = self._first or (ModelStructure(self._objective.model), ParamGroupTracker(self._optimizers))
        return self._first

    def _search(self, *, with_callbacks: bool = False) -> ScopeSearch:
        callbacks = self._hooks.named
        schedulers = [each.scheduler for each in callbacks.values() if isinstance(each, TorchSchedule)]
        search = search_of(self._objective, [*self._optimizers.all, *schedulers, *callbacks.values()])
        search.add("update", self._update)
        for number, optimizer in enumerate(self._optimizers.all):
            search.add_optimizer(f"optimizer {number}", optimizer)
        for name, callback in callbacks.items():
            search.add_callback(name, callback, callback.function if isinstance(callback, StepFunction) else None)
        for name, callback in callbacks.items() if with_callbacks else ():
            search.add(name, getattr(callback, "__dict__", None))
        return search

    @contextmanager
    def _without_freezing(self) -> Iterator[None]:
        with ExitStack() as stack:
            for callback in self._hooks.named.values():
                if isinstance(callback, Freeze):
                    stack.enter_context(callback._released())
            yield


def search_of(objective: Objective, skipped: list[Any]) -> ScopeSearch:
    search = ScopeSearch(skipped)
    search.add_model(objective.model)
    search.add("objective", objective.function)
    return search


def variables_of(by_rank: list[Changes], world: World) -> Changes:
    """This rank's. On another number of processes, each takes rank 0's."""
    changes = by_rank[0] | (by_rank[world.rank] if len(by_rank) == world.size else {})
    return {key: change for key, change in changes.items() if "as scripted" not in change}


def _by_rank(changes: Changes, world: World) -> list[Changes]:
    """All of rank 0's, and of each other rank those that differ, so that a large tensor is stored once."""
    if world.size == 1:
        return [changes]
    fingerprints = {key: fingerprint_of(change) for key, change in changes.items()}
    on_main = world.on_main(lambda: fingerprints)
    differing = {key: change for key, change in changes.items() if fingerprints[key] != on_main.get(key)}
    differing |= {key: {"as scripted": True} for key in on_main if key not in changes}
    return [changes, *world.gather(_nest.map_tensors(lambda each: each.detach().cpu(), differing))[1:]]
