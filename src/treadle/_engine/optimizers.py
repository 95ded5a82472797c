"""Optimizers: their state by parameter name, restored exactly, and their settings."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from treadle import _codec
from treadle._checkpoint.weights import plain_name, shaped_like
from treadle._engine.parallel import Parallel
from treadle.errors import SettingError, warn

_KERNEL_CHOICES = ("fused", "foreach", "capturable", "differentiable")
_NOT_SETTINGS = ("params", "param_names", "initial_lr", *_KERNEL_CHOICES)


class Optimizers:
    """The user's optimizer, or several."""

    def __init__(self, given: Any, parallel: Parallel) -> None:
        objective, model = parallel.objective, parallel.objective.model
        self.given = given(model) if callable(given) and not hasattr(given, "param_groups") else given
        several = self.given.values() if isinstance(self.given, Mapping) else self.given
        self.all: list[Optimizer] = list(several) if isinstance(several, Iterable) else [several]
        if not self.all or not all(hasattr(each, "param_groups") for each in self.all):
            raise SettingError(f"Expected a torch optimizer, or a function from the model to one, not {self.given!r}.")
        parallel.adopt(self.all)
        self.parameters: list[Tensor] = list(dict.fromkeys(p for group in self.groups for p in group["params"]))
        known = set(objective.parameters())
        if known.isdisjoint(self.parameters):
            raise SettingError("The optimizer holds none of this model's parameters. Was it made for another model?")
        # Such as a learned temperature: it is saved, and shared between processes, with the objective.
        objective.others = nn.ParameterList()
        for number, parameter in enumerate(p for p in self.parameters if p not in known):
            objective.others._parameters[str(number)] = cast(nn.Parameter, parameter)  # `append` would copy it
        if any(parameter.ndim > 1 for parameter in objective.others.parameters()):
            warn(
                "The optimizer holds a layer that is not in the model. Its weights are trained and checkpointed, but "
                "its buffers are not, it never enters evaluation mode, and best weights leave it out. "
                "Put it in the model."
            )
        self._names: dict[Tensor, str] = {p: plain_name(name) for name, p in objective.named_parameters()}
        for optimizer in self.all:
            if optimizer.state:  # made before the model moved to its device
                optimizer.load_state_dict(optimizer.state_dict())

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.all for group in optimizer.param_groups]

    def prepare_for_skipped_steps(self) -> None:
        """Fused SGD whose first step is skipped would keep uninitialised memory as its momentum."""
        for optimizer in self.all:
            for group in optimizer.param_groups if isinstance(optimizer, torch.optim.SGD) else ():
                for parameter in group["params"] if group.get("fused") and group["momentum"] else ():
                    optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))

    def describe_kind(self) -> dict[str, Any]:
        members = [sorted(self._names.get(p, "?") for p in group["params"]) for group in self.groups]
        return {
            "optimizer": " and ".join(type(optimizer).__name__ for optimizer in self.all),
            "parameter groups": ", ".join(f"{len(names)} tensors ({_codec.digest(names)})" for names in members),
        }

    def describe_settings(self) -> dict[str, Any]:
        return {
            f"optimizer {name}{f' (group {number})' if number else ''}": value
            for number, group in enumerate(self.groups)
            for name, value in group.items()
            if name not in _NOT_SETTINGS
        }

    def state_dict(self) -> list[dict[str, Any]]:
        states = []
        for optimizer in self.all:
            state = dict(optimizer.state_dict())
            names = {index: self._names[p] for p, index in _indices(optimizer, state).items()}
            by_name = {names.get(index, index): values for index, values in state["state"].items()}
            state["state"] = dict(sorted(by_name.items(), key=lambda item: str(item[0])))
            state["param_groups"] = [
                {key: value for key, value in group.items() if key not in ("params", "param_names", *_KERNEL_CHOICES)}
                for group in state["param_groups"]
            ]
            states.append(state)
        return states

    def load_state_dict(self, states: list[dict[str, Any]], *, with_settings: bool) -> None:
        for optimizer, saved in zip(self.all, states, strict=True):
            live = optimizer.state_dict()
            indices = _indices(optimizer, live)
            by_name = {self._names[parameter]: index for parameter, index in indices.items()}
            pairs = zip(live["param_groups"], saved["param_groups"], strict=True)
            groups = [ours | theirs if with_settings else ours for ours, theirs in pairs]
            values = {by_name.get(name, name): dict(state) for name, state in saved["state"].items()}
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of a cast that is undone below
                optimizer.load_state_dict({**saved, "state": values, "param_groups": groups})
            for parameter, index in indices.items():
                for key, value in values.get(index, {}).items():
                    if isinstance(value, Tensor):
                        loaded = optimizer.state[parameter]
                        loaded[key] = _as_saved(value, loaded[key], parameter)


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
