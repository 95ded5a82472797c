"""The user's optimizers: their parameters and settings, and their state, which a checkpoint holds by parameter name."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from treadle import _codec
from treadle._checkpoint.shards import is_sharded
from treadle._checkpoint.stored_tensor import read_stored
from treadle._checkpoint.weights import plain_name, sharded_like
from treadle._configs.partials import build_optimizer
from treadle._step.strategy import Strategy
from treadle.errors import SettingError

ParamGroup = dict[str, Any]
"""One of an optimizer's `param_groups`."""
OptimizerState = dict[str, Any]
"""An optimizer's `state_dict`."""

_KERNEL_CHOICES = ("fused", "foreach", "capturable", "differentiable")
_UNSAVED_GROUP_KEYS = ("params", "param_names", *_KERNEL_CHOICES)
_UNCOMPARED_GROUP_KEYS = (*_UNSAVED_GROUP_KEYS, "initial_lr")


class Optimizers:
    """The user's optimizer, or several, behind one interface.

    Args:
        optimizer: An optimizer, a list or dict of them, or a function from the model to one of those.
        strategy: Holds the model, and adapts the optimizers to FSDP's shards.
    """

    def __init__(self, optimizer: Any, strategy: Strategy) -> None:
        objective = strategy.objective
        if callable(optimizer) and not hasattr(optimizer, "param_groups"):
            optimizer = build_optimizer(optimizer, objective.model)
        self.as_passed = optimizer
        """The optimizer, list or dict, in the form that the user gave it."""
        self.all = _as_optimizer_list(optimizer)
        strategy.adopt(self.all)
        self.parameters: list[Tensor] = []
        """All that the optimizers hold, each once. The list stays the same object when a group is added."""
        self.names: dict[Tensor, str] = {}
        """Each parameter's name in a checkpoint."""
        self._objective = objective
        self._param_ids: list[int] = []
        self._is_training = False
        self._optimizers_with_modes: list[Any] = list(filter(_has_train_and_eval, self.all))
        if set(objective.parameters()).isdisjoint(self._params_in_groups()):
            raise SettingError("The optimizer holds none of this model's parameters. Was it made for another model?")
        if any(param.is_meta for param in self._params_in_groups()):
            raise SettingError("The optimizer holds a parameter on the meta device that is not the model's.")
        self.refresh()
        self._move_state_to_device()

    @property
    def groups(self) -> list[ParamGroup]:
        """The parameter groups of all the optimizers."""
        return [group for optimizer in self.all for group in optimizer.param_groups]

    def has_changed(self) -> bool:
        """Return whether they hold other parameters than at the last `refresh`. A callback may have added a group."""
        return self._param_ids != [
            id(param) for optimizer in self.all for group in optimizer.param_groups for param in group["params"]
        ]

    def refresh(self) -> None:
        """Bring `parameters` and `names` up to date with the parameter groups.

        A parameter outside the model is registered with the objective, to be saved and shared between processes.
        """
        params = self._params_in_groups()
        self._param_ids = [id(param) for param in params]
        self.parameters[:] = dict.fromkeys(params)
        registered = set(self._objective.parameters())
        for param in self.parameters:
            if param not in registered:
                self._objective.add_external_parameter(param)
        self.names = {param: plain_name(name) for name, param in self._objective.named_parameters()}

    def prepare_for_skipped_steps(self) -> None:
        """Create fused SGD's momentum now. If fp16 skipped its first step, it would keep uninitialised memory."""
        for optimizer in self.all:
            if not isinstance(optimizer, torch.optim.SGD):
                continue
            for group in optimizer.param_groups:
                if group.get("fused") and group["momentum"]:
                    for param in group["params"]:
                        optimizer.state[param].setdefault("momentum_buffer", torch.zeros_like(param))

    def _params_in_groups(self) -> list[Tensor]:
        return [param for group in self.groups for param in group["params"]]

    def _move_state_to_device(self) -> None:
        """Reload any state that was created before the model moved to its device."""
        for optimizer in self.all:
            if optimizer.state:
                _load_keeping_groups(optimizer, optimizer.state_dict())

    # Schedule-free optimizers

    @property
    def is_schedule_free(self) -> bool:
        """Whether one has `train()` and `eval()`. A schedule-free optimizer keeps other weights for each mode."""
        return bool(self._optimizers_with_modes)

    def train(self, mode: bool = True) -> None:
        """Call `train()` or `eval()` of the optimizers that have them."""
        if mode == self._is_training:
            return
        self._is_training = mode
        for optimizer in self._optimizers_with_modes:
            if mode:
                optimizer.train()
            else:
                optimizer.eval()

    @contextmanager
    def evaluating(self, *, exactly: bool = False) -> Iterator[None]:
        """Have a schedule-free optimizer put its evaluation weights in the model, to be scored or saved.

        Switching there and back rounds the weights, as in a plain loop. With `exactly` they are restored bit for bit,
        which a checkpoint needs, since it may fall on any step.
        """
        if not (self._optimizers_with_modes and self._is_training):
            yield
            return
        saved_params = [(param, param.detach().clone()) for param in self.parameters] if exactly else []
        self.train(False)
        try:
            yield
        finally:
            self.train()
            for param, saved in saved_params:
                param.detach().copy_(saved)

    # Checkpoints and resuming

    def describe_structure(self) -> dict[str, Any]:
        """Return the optimizers' classes and the members of their groups, for a resume to compare."""
        groups = []
        for group in self.groups:
            names = sorted(self.names.get(param, "?") for param in group["params"])
            groups.append(f"{len(names)} tensors ({_codec.digest(names)})")
        return {
            "optimizer": " and ".join(type(optimizer).__name__ for optimizer in self.all),
            "parameter groups": ", ".join(groups),
        }

    def describe_settings(self) -> dict[str, Any]:
        """Return each group's hyperparameters, such as its learning rate, for a resume to compare."""
        settings = {}
        for group_index, group in enumerate(self.groups):
            for name, value in group.items():
                if name not in _UNCOMPARED_GROUP_KEYS:
                    settings[self.setting_name(name, group_index)] = value
        return settings

    @staticmethod
    def setting_name(name: str, group_index: int) -> str:
        """Return the key of a group's hyperparameter in `describe_settings`."""
        return f"optimizer {name} (group {group_index})" if group_index else f"optimizer {name}"

    def state_dict(self) -> list[OptimizerState]:
        """Return each optimizer's `state_dict`, with parameters' names in place of torch's indices."""
        return [self._state_by_name(optimizer) for optimizer in self.all]

    def load_state_dict(self, states: list[OptimizerState], *, live_settings: Mapping[int, Collection[str]]) -> None:
        """Restore the optimizers exactly.

        Args:
            states: What `state_dict` returned.
            live_settings: By the id of a parameter group, the hyperparameters that keep their current values.
        """
        for optimizer, saved in zip(self.all, states, strict=True):
            self._load_optimizer(optimizer, saved, live_settings)

    def _state_by_name(self, optimizer: Optimizer) -> OptimizerState:
        state = dict(optimizer.state_dict())
        name_of_index = {index: self.names[param] for param, index in _param_indices(optimizer, state).items()}
        param_states = {name_of_index.get(index, index): values for index, values in state["state"].items()}
        state["state"] = dict(sorted(param_states.items(), key=lambda item: str(item[0])))
        state["param_groups"] = [
            {key: value for key, value in group.items() if key not in _UNSAVED_GROUP_KEYS}
            for group in state["param_groups"]
        ]
        return state

    def _load_optimizer(
        self, optimizer: Optimizer, saved: OptimizerState, live_settings: Mapping[int, Collection[str]]
    ) -> None:
        params_by_name = {name: param for param, name in self.names.items()}
        states = {name: read_stored(values, params_by_name.get(name)) for name, values in saved["state"].items()}
        saved = read_stored({**saved, "state": states})
        current = optimizer.state_dict()
        param_indices = _param_indices(optimizer, current)
        index_of_name = {self.names[param]: index for param, index in param_indices.items()}

        # Not strict: the script may have added groups since the checkpoint, and those come last.
        groups_to_load = current["param_groups"]
        for live_group, group_to_load, saved_group in zip(
            optimizer.param_groups, groups_to_load, saved["param_groups"], strict=False
        ):
            for name, value in saved_group.items():
                if name not in live_settings.get(id(live_group), ()):
                    group_to_load[name] = value

        param_states = {index_of_name.get(name, name): dict(values) for name, values in saved["state"].items()}
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of a cast that is undone below
            _load_keeping_groups(optimizer, {**saved, "state": param_states, "param_groups": groups_to_load})

        for param, index in param_indices.items():
            for key, value in param_states.get(index, {}).items():
                loaded = optimizer.state.get(param, {})  # a wrapper may keep it in the optimizer within
                if isinstance(value, Tensor) and key in loaded:
                    loaded[key] = _exact_state_tensor(value, loaded[key], param)


def _as_optimizer_list(optimizer: Any) -> list[Optimizer]:
    """Return an optimizer, or a list or dict of them, as a list. Raise `SettingError` for anything else."""
    if isinstance(optimizer, Mapping):
        optimizers = list(optimizer.values())
    elif isinstance(optimizer, Iterable):
        optimizers = list(optimizer)
    else:
        optimizers = [optimizer]
    if not optimizers or not all(hasattr(candidate, "param_groups") for candidate in optimizers):
        raise SettingError(f"Expected a torch optimizer, or a function from the model to one, not {optimizer!r}.")
    return optimizers


def _has_train_and_eval(optimizer: Optimizer) -> bool:
    return all(callable(getattr(optimizer, method, None)) for method in ("train", "eval"))


def _load_keeping_groups(optimizer: Optimizer, state: OptimizerState) -> None:
    """Load the state into the existing group dicts. Torch makes new ones, but the user's code may hold the old ones."""
    groups = list(optimizer.param_groups)
    optimizer.load_state_dict(state)
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        group.update(loaded)
    optimizer.param_groups[:] = groups


def _param_indices(optimizer: Optimizer, state: OptimizerState) -> dict[Tensor, int]:
    """Return the index under which each parameter appears in the optimizer's `state_dict`."""
    indices: dict[Tensor, int] = {}
    for live_group, state_group in zip(optimizer.param_groups, state["param_groups"], strict=True):
        indices.update(zip(live_group["params"], state_group["params"], strict=True))
    return indices


def _exact_state_tensor(saved: Tensor, loaded: Tensor, param: Tensor) -> Tensor:
    """Return the saved tensor in its own dtype, with the parameter's device, memory layout and sharding.

    `load_state_dict` casts state to the parameter's dtype, and a fused kernel pairs elements by memory order.
    """
    if saved.shape != param.shape or not saved.ndim or saved.is_sparse:
        return saved.to(loaded.device)
    if is_sharded(saved):
        return saved
    if type(param) is nn.Parameter and param.stride() == saved.stride():
        return saved.to(param.device)
    laid_out_like_param = torch.empty_like(param, dtype=saved.dtype, requires_grad=False)
    return laid_out_like_param.copy_(sharded_like(param, saved))
