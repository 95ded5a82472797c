"""Tracking the optimizers' parameter groups, which a run may add, remove or refill, so that a resume restores them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from treadle._step.optimizers import Optimizers

ParamGroup = dict[str, Any]
GroupLayout = list[list[list[str]]]
"""For each optimizer and each of its groups, the names of the parameters."""


class ParamGroupTracker:
    """Compares the parameter groups with those that the script made.

    Wherever a method takes `saved`, that is what `changes` gave for a checkpoint.
    """

    def __init__(self, optimizers: Optimizers) -> None:
        self._optimizers = optimizers
        self._initial_groups = [list(optimizer.param_groups) for optimizer in optimizers.all]
        self._initial_layout = self._layout()
        self._param_ids_after_fit: set[int] = set()
        """The parameters that were held when the last `fit` returned. A group of others is the script's addition."""
        self._settings_after_fit: dict[int, dict[str, str]] = {}
        self.end_fit()

    def end_fit(self) -> None:
        """Note the groups as they are, to recognize what the script changes before the next `fit`."""
        self._param_ids_after_fit = _param_ids(self._optimizers.groups)
        self._settings_after_fit = self._settings()

    def edited_settings(self) -> dict[int, set[str]]:
        """Return the names of the settings that the script has changed since the last `fit`, by each group's id."""
        edited = {}
        for group_id, settings in self._settings().items():
            if group_id in self._settings_after_fit:
                before = self._settings_after_fit[group_id]
                edited[group_id] = {name for name, value in settings.items() if before.get(name) != value}
        return edited

    def changes(self) -> GroupLayout | None:
        """Return the layout of the groups, or None while it is the one that the script made."""
        layout = self._layout()
        return None if layout == self._initial_layout else layout

    def lacks_saved_params(self, saved: GroupLayout | None) -> bool:
        """Return whether the checkpoint has parameters that no live group holds. The user's `on_start` may add them."""
        return not _names_in(self._layout()).issuperset(_names_in(saved or self._initial_layout))

    def unknown_param_names(self, saved: GroupLayout | None) -> list[str]:
        """Return the names of the checkpoint's parameters that do not exist in this job."""
        return sorted(_names_in(saved or self._initial_layout) - set(self._optimizers.names.values()))

    def restore(self, saved: GroupLayout | None) -> None:
        """Arrange the groups as they were. Their settings and state are for the optimizer to load."""
        params_by_name = {name: param for param, name in self._optimizers.names.items()}
        layout = saved or self._initial_layout
        for optimizer, initial_groups, names in zip(self._optimizers.all, self._initial_groups, layout, strict=True):
            groups = _rebuild_groups(optimizer, initial_groups, names, params_by_name)
            known_ids = self._param_ids_after_fit | _param_ids(groups)
            for group in optimizer.param_groups:
                is_added_by_script = group["params"] and known_ids.isdisjoint(_param_ids([group]))
                if is_added_by_script:
                    groups.append(group)
            optimizer.param_groups[:] = groups
            _drop_unused_state(optimizer)
        self._optimizers.refresh()

    def initial_param_groups(self) -> list[ParamGroup]:
        """Return the groups that the script made, of all optimizers."""
        return [group for groups in self._initial_groups for group in groups]

    def _settings(self) -> dict[int, dict[str, str]]:
        """Return the `repr` of each group's settings, such as its learning rate, by the group's id."""
        return {
            id(group): {name: repr(value) for name, value in group.items() if name != "params"}
            for group in self._optimizers.groups
        }

    def _layout(self) -> GroupLayout:
        self._optimizers.refresh()
        names = self._optimizers.names
        layout = []
        for optimizer in self._optimizers.all:
            layout.append([[names[param] for param in group["params"]] for group in optimizer.param_groups])
        return layout


def _rebuild_groups(
    optimizer: Optimizer,
    initial_groups: list[ParamGroup],
    names_by_group: list[list[str]],
    params_by_name: Mapping[str, Tensor],
) -> list[ParamGroup]:
    """Return groups with these parameters.

    Each is the live group that has them already, or else the script's group at that index, or else a new one.
    """
    groups: list[ParamGroup] = []
    for index, names in enumerate(names_by_group):
        params = [params_by_name[name] for name in names]
        group = _group_holding(params, optimizer.param_groups)
        if group is None:
            is_initial_free = index < len(initial_groups) and not any(initial_groups[index] is used for used in groups)
            group = initial_groups[index] if is_initial_free else dict(optimizer.defaults)
        group["params"] = params
        if "param_names" in initial_groups[0] and len(group.get("param_names", ())) != len(names):
            group["param_names"] = list(names)
        groups.append(group)
    return groups


def _group_holding(params: list[Tensor], groups: list[ParamGroup]) -> ParamGroup | None:
    """Return the group that holds exactly these parameters, if there are any."""
    if not params:
        return None
    ids = {id(param) for param in params}
    return next((group for group in groups if _param_ids([group]) == ids), None)


def _drop_unused_state(optimizer: Optimizer) -> None:
    """Delete the state of the parameters that no group holds."""
    held_ids = _param_ids(optimizer.param_groups)
    for key in list(optimizer.state):
        if isinstance(key, Tensor) and id(key) not in held_ids:
            del optimizer.state[key]


def _param_ids(groups: list[ParamGroup]) -> set[int]:
    return {id(param) for group in groups for param in group["params"]}


def _names_in(layout: GroupLayout) -> set[str]:
    return {name for groups in layout for names in groups for name in names}
