"""Parameter groups that a run adds, removes or refills, as state."""

from typing import Any

from torch import Tensor

from treadle._step.optimizers import Optimizers

Members = list[list[list[str]]]
"""For each optimizer and each of its groups, the names of the parameters."""


class ParamGroupTracker:
    def __init__(self, optimizers: Optimizers) -> None:
        self._optimizers = optimizers
        self._scripted = [list(optimizer.param_groups) for optimizer in optimizers.all]
        self._scripted_members = self._members()
        self._left: set[int] = set()
        """The parameters that were held when the last `fit` returned. A group of others is the script's addition."""
        self._left_settings: dict[int, dict[str, str]] = {}
        self.leave()

    def leave(self) -> None:
        self._left = {id(parameter) for group in self._optimizers.groups for parameter in group["params"]}
        self._left_settings = self._settings()

    def edited_settings(self) -> dict[int, set[str]]:
        """By the id of each group, the settings that the script has changed since the last `fit`."""
        return {
            key: {name for name, value in settings.items() if self._left_settings[key].get(name) != value}
            for key, settings in self._settings().items()
            if key in self._left_settings
        }

    def changes(self) -> Members | None:
        """Nothing while the groups are those that the script made."""
        members = self._members()
        return None if members == self._scripted_members else members

    def lacks_some(self, saved: Members | None) -> bool:
        """Whether the checkpoint has parameters that no live group holds. The user's `on_start` may add them."""
        held = {name for groups in self._members() for names in groups for name in names}
        return not held.issuperset(_flat(saved or self._scripted_members))

    def unknown(self, saved: Members | None) -> list[str]:
        return sorted(set(_flat(saved or self._scripted_members)) - set(self._optimizers.names.values()))

    def restore(self, saved: Members | None) -> None:
        """Arrange the groups as they were. Their settings and state are for the optimizer to load."""
        by_name = {name: parameter for parameter, name in self._optimizers.names.items()}
        wanted = saved or self._scripted_members
        for optimizer, scripted, members in zip(self._optimizers.all, self._scripted, wanted, strict=True):
            groups: list[dict[str, Any]] = []
            for number, names in enumerate(members):
                parameters = [by_name[name] for name in names]
                group = _group_of(parameters, optimizer.param_groups)
                if group is None and number < len(scripted) and not any(scripted[number] is each for each in groups):
                    group = scripted[number]
                group = dict(optimizer.defaults) if group is None else group
                group["params"] = parameters
                if "param_names" in scripted[0] and len(group.get("param_names", ())) != len(names):
                    group["param_names"] = list(names)
                groups.append(group)
            taken = self._left | {id(parameter) for group in groups for parameter in group["params"]}
            added = [group for group in optimizer.param_groups if taken.isdisjoint(map(id, group["params"]))]
            optimizer.param_groups[:] = groups + [group for group in added if group["params"]]
            held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            for parameter in [each for each in optimizer.state if isinstance(each, Tensor) and id(each) not in held]:
                del optimizer.state[parameter]
        self._optimizers.refresh()

    def scripted(self) -> list[dict[str, Any]]:
        return [group for groups in self._scripted for group in groups]

    def _settings(self) -> dict[int, dict[str, str]]:
        groups = self._optimizers.groups
        return {id(group): {name: repr(group[name]) for name in group if name != "params"} for group in groups}

    def _members(self) -> Members:
        self._optimizers.refresh()
        names = self._optimizers.names
        return [[[names[p] for p in group["params"]] for group in each.param_groups] for each in self._optimizers.all]


def _group_of(parameters: list[Tensor], groups: list[dict[str, Any]]) -> dict[str, Any] | None:
    ids = {id(parameter) for parameter in parameters}
    return next((group for group in groups if ids and {id(each) for each in group["params"]} == ids), None)


def _flat(members: Members) -> list[str]:
    return [name for groups in members for names in groups for name in names]
