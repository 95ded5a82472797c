"""Optimizers: their state by parameter name, restored exactly, and their settings."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from treadle import _codec
from treadle._checkpoint.weights import plain_name, shaped_like
from treadle._step.strategy import Strategy
from treadle.errors import SettingError

_KERNEL_CHOICES = ("fused", "foreach", "capturable", "differentiable")
_MODES = ("train", "eval")
_NOT_SETTINGS = ("params", "param_names", "initial_lr", *_KERNEL_CHOICES)


class Optimizers:
    """The user's optimizer, or several."""

    def __init__(self, given: Any, strategy: Strategy) -> None:
        objective, model = strategy.objective, strategy.objective.model
        self.given = given(model) if callable(given) and not hasattr(given, "param_groups") else given
        several = self.given.values() if isinstance(self.given, Mapping) else self.given
        self.all: list[Optimizer] = list(several) if isinstance(several, Iterable) else [several]
        if not self.all or not all(hasattr(each, "param_groups") for each in self.all):
            raise SettingError(f"Expected a torch optimizer, or a function from the model to one, not {self.given!r}.")
        strategy.adopt(self.all)
        self._objective = objective
        self.parameters: list[Tensor] = []
        """All that the optimizers hold. The list stays the same object when a group is added."""
        self.names: dict[Tensor, str] = {}
        self._held: list[int] = []
        self._is_training = False
        self._with_modes = [each for each in self.all if all(callable(getattr(each, m, None)) for m in _MODES)]
        if set(objective.parameters()).isdisjoint(p for group in self.groups for p in group["params"]):
            raise SettingError("The optimizer holds none of this model's parameters. Was it made for another model?")
        self.refresh()
        for optimizer in self.all:
            if optimizer.state:  # made before the model moved to its device
                _load_in_place(optimizer, optimizer.state_dict())

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.all for group in optimizer.param_groups]

    @property
    def has_modes(self) -> bool:
        """A schedule-free optimizer keeps other weights in the model for training than for scoring."""
        return bool(self._with_modes)

    def has_changed(self) -> bool:
        """Whether they hold other parameters than at the last `refresh`. A callback may have added a group."""
        return self._held != [id(parameter) for group in self.groups for parameter in group["params"]]

    def refresh(self) -> None:
        """Name each parameter. One outside the model is saved, and shared between processes, with the objective."""
        held = [parameter for group in self.groups for parameter in group["params"]]
        self._held = [id(parameter) for parameter in held]
        self.parameters[:] = dict.fromkeys(held)
        known = set(self._objective.parameters())
        for parameter in self.parameters:
            if parameter not in known:
                self._objective.add_other(parameter)
        self.names = {parameter: plain_name(name) for name, parameter in self._objective.named_parameters()}

    def train(self, mode: bool = True) -> None:
        """Call `train()` or `eval()` of the optimizers that have them."""
        if mode != self._is_training:
            self._is_training = mode
            for optimizer in self._with_modes:
                getattr(optimizer, "train" if mode else "eval")()

    @contextmanager
    def evaluating(self, *, exactly: bool = False) -> Iterator[None]:
        """The weights to score and to keep are in the model for a while.

        Going there and back rounds them, as in a plain loop. A save may fall on any step, so it goes back `exactly`.
        """
        if not (self._with_modes and self._is_training):
            yield
            return
        before = [(parameter, parameter.detach().clone()) for parameter in self.parameters if exactly]
        self.train(False)
        try:
            yield
        finally:
            self.train()
            for parameter, values in before:
                parameter.detach().copy_(values)

    def prepare_for_skipped_steps(self) -> None:
        """Fused SGD whose first step is skipped would keep uninitialised memory as its momentum."""
        for optimizer in self.all:
            for group in optimizer.param_groups if isinstance(optimizer, torch.optim.SGD) else ():
                for parameter in group["params"] if group.get("fused") and group["momentum"] else ():
                    optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))

    def describe_kind(self) -> dict[str, Any]:
        members = [sorted(self.names.get(p, "?") for p in group["params"]) for group in self.groups]
        return {
            "optimizer": " and ".join(type(optimizer).__name__ for optimizer in self.all),
            "parameter groups": ", ".join(f"{len(names)} tensors ({_codec.digest(names)})" for names in members),
        }

    @staticmethod
    def setting_name(name: str, group_number: int) -> str:
        return f"optimizer {name} (group {group_number})" if group_number else f"optimizer {name}"

    def describe_settings(self) -> dict[str, Any]:
        return {
            self.setting_name(name, number): value
            for number, group in enumerate(self.groups)
            for name, value in group.items()
            if name not in _NOT_SETTINGS
        }

    def state_dict(self) -> list[dict[str, Any]]:
        states = []
        for optimizer in self.all:
            state = dict(optimizer.state_dict())
            names = {index: self.names[p] for p, index in _indices(optimizer, state).items()}
            by_name = {names.get(index, index): values for index, values in state["state"].items()}
            state["state"] = dict(sorted(by_name.items(), key=lambda item: str(item[0])))
            state["param_groups"] = [
                {key: value for key, value in group.items() if key not in ("params", "param_names", *_KERNEL_CHOICES)}
                for group in state["param_groups"]
            ]
            states.append(state)
        return states

    def load_state_dict(self, states: list[dict[str, Any]], *, live_settings: Mapping[int, Collection[str]]) -> None:
        """`live_settings` names, by the id of each group, the settings that stay as they are."""
        for optimizer, saved in zip(self.all, states, strict=True):
            live = optimizer.state_dict()
            indices = _indices(optimizer, live)
            by_name = {self.names[parameter]: index for parameter, index in indices.items()}
            groups = live["param_groups"]  # the script may have added some since, which come last
            for group, packed, theirs in zip(optimizer.param_groups, groups, saved["param_groups"], strict=False):
                packed |= {
                    name: value for name, value in theirs.items() if name not in live_settings.get(id(group), ())
                }
            values = {by_name.get(name, name): dict(state) for name, state in saved["state"].items()}
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of a cast that is undone below
                _load_in_place(optimizer, {**saved, "state": values, "param_groups": groups})
            for parameter, index in indices.items():
                for key, value in values.get(index, {}).items():
                    loaded = optimizer.state.get(parameter, {})  # a wrapper may keep it in the optimizer within
                    if isinstance(value, Tensor) and key in loaded:
                        loaded[key] = _as_saved(value, loaded[key], parameter)


def _load_in_place(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Torch makes new groups when it loads, but the user's code may hold the old ones."""
    groups = list(optimizer.param_groups)
    optimizer.load_state_dict(state)
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        group.update(loaded)
    optimizer.param_groups[:] = groups


def _indices(optimizer: Optimizer, state: Mapping[str, Any]) -> dict[Tensor, int]:
    pairs = zip(optimizer.param_groups, state["param_groups"], strict=True)
    return {p: index for live, packed in pairs for p, index in zip(live["params"], packed["params"], strict=True)}


def _as_saved(saved: Tensor, loaded: Tensor, parameter: Tensor) -> Tensor:
    """`load_state_dict` casts state to the parameter's type, and a fused kernel pairs elements by memory order."""
    if saved.shape != parameter.shape or not saved.ndim or saved.is_sparse:
        return saved.to(loaded.device)
    if type(parameter) is nn.Parameter and parameter.stride() == saved.stride():
        return saved.to(parameter.device)
    like = torch.empty_like(parameter, dtype=saved.dtype, requires_grad=False)
    return like.copy_(shaped_like(parameter, saved))
