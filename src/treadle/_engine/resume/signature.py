"""A run's signature: the settings that a resume must share with its checkpoint, and how they are compared."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypedDict

from torch import nn

from treadle._checkpoint.weights import plain_name, plain_state_dict, unsharded_class
from treadle._configs import omega
from treadle._data.fingerprints.subsets import are_different_subsets
from treadle._engine.command_context import is_run_by_command
from treadle._run.resume_policy import Difference, refuse_changes
from treadle.errors import SettingError

USER_SETTINGS_KEY = ""
"""The changeable setting that holds the Trainer's `settings=`. It is empty so that messages show only their names."""

_ADDRESS = r" at 0x[0-9a-fA-F]+"
_INCIDENTAL_IN_LAYER = rf"{_ADDRESS}|Sync(?=BatchNorm)|(?<=BatchNorm)\dd"
"""The parts of a layer's `repr` that differ between processes, or with `sync_batchnorm`."""
_MAX_LAYER_CHANGES = 3


class StoredSignature(TypedDict):
    """A `ResumeSignature` as a checkpoint holds it: in plain JSON types, so that a tuple equals a list."""

    fixed: dict[str, Any]
    changeable: dict[str, Any]
    tensors: dict[str, str]
    layers: dict[str, str]


class KeyGroups(NamedTuple):
    """The keys of the changeable settings that a resume treats in a special way."""

    optimizer_and_schedule: frozenset[str]
    """When a change to one of these is accepted, the live value must win over the restored state."""
    function_settings: frozenset[str]
    """The values that the loss or the update function reads. A script may edit these between two stages."""


class Differences(NamedTuple):
    """How a signature differs from a stored one, by the parts of `ResumeSignature`."""

    fixed: list[Difference]
    tensors: list[Difference]
    changeable: list[Difference]
    """The layers' differences are among these."""


class _ScriptWording:
    """Words a refusal for the author of a script."""

    def describe(self, differences: Sequence[Difference]) -> str:
        listed = "; ".join(f"{name} {old}, not {new}" for name, old, new in differences)
        if any(are_different_subsets(old, new) for _, old, new in differences):
            return f"{listed}. Call treadle.seed(0) before a random split."
        return f"{listed}."

    def how_to_start_anew(self, folder: Path) -> str:
        if is_run_by_command():
            return (
                f"branch from it with from_checkpoint={folder} and another --out. Another model can take only its "
                f"weights, with init_from={folder}."
            )
        return (
            f"branch from it: name another folder, and pass from_checkpoint={str(folder)!r} to fit. Another model or "
            f"optimizer can take only its weights: trainer.load({str(folder)!r}) before fit, or init_from={folder}."
        )

    def how_to_accept(self, folder: Path, differences: Sequence[Difference]) -> str:
        return (
            "go on with the change by fit(..., accept_changes=True), or branch from it: name another folder, and pass "
            f"from_checkpoint={str(folder)!r} to fit."
        )


@dataclass(frozen=True)
class ResumeSignature:
    """The settings of one `fit`, each under the name that messages show."""

    fixed: dict[str, Any]
    """Another value makes it another run."""
    changeable: dict[str, Any]
    """Another value is refused unless the user accepts it."""
    tensors: dict[str, str]
    """The model's tensors and their shapes, which are fixed."""
    layers: dict[str, str]
    """The model's layers, which are changeable."""
    key_groups: KeyGroups

    def as_stored(self) -> StoredSignature:
        parts = {"fixed": self.fixed, "changeable": self.changeable, "tensors": self.tensors, "layers": self.layers}
        return json.loads(json.dumps(parts, default=_to_json_type))

    def changes_from(self, saved: StoredSignature, folder: Path, *, accept: bool, same_torch: bool) -> list[str]:
        """Return the changes, each as `name: old -> new`. Raise if one is of a fixed setting, or unless `accept`."""
        differences = self.differences_from(saved, same_torch=same_torch)
        forbidden = (differences.fixed + differences.tensors)[:1]
        changes = differences.changeable
        refuse_changes(folder, fixed=forbidden, changeable=changes, accept=accept, wording=_ScriptWording())
        return [str(change) for change in changes]

    def differences_from(self, saved: StoredSignature, *, same_torch: bool) -> Differences:
        current = self.as_stored()
        changes = list(_differences(saved["changeable"], current["changeable"]))
        if same_torch:  # how a layer prints itself may change with torch's version
            changes += list(_differences(saved["layers"], current["layers"], count_absent=True))[:_MAX_LAYER_CHANGES]
        return Differences(
            fixed=list(_differences(saved["fixed"], current["fixed"])),
            tensors=list(_differences(saved["tensors"], current["tensors"], count_absent=True)),
            changeable=changes,
        )


def data_set_key(set_name: str) -> str:
    """Return the fixed setting that describes the set `train`, `val` or another."""
    return "data set" if set_name == "train" else f"{set_name} data set"


def refuse_lazy_layers(model: nn.Module) -> None:
    if any(nn.parameter.is_lazy(tensor) for tensor in model.state_dict(keep_vars=True).values()):
        raise SettingError("The model has lazy layers whose sizes are not known yet. Call it on one batch first.")


def describe_tensors(model: nn.Module) -> dict[str, str]:
    """Return the shape of each parameter. A buffer is only said to be present, since it may grow in training."""
    refuse_lazy_layers(model)
    params = {plain_name(name): param for name, param in model.named_parameters(remove_duplicate=False)}
    return {
        f"model tensor {name}": f"of shape {tuple(params[name].shape)}" if name in params else "present"
        for name in plain_state_dict(model)
    }


def describe_layers(model: nn.Module) -> dict[str, str]:
    """Return the `repr` of torch's own layers, which shows what no tensor does: an activation, a stride, dropout."""
    layers = {}
    for name, module in model.named_modules():
        cls = unsharded_class(module)
        is_leaf = next(module.children(), None) is None
        if cls.__module__.startswith("torch.nn.") and is_leaf:
            text = repr(module).replace(type(module).__name__, cls.__name__, 1)
            layers[f"model layer {plain_name(name) or 'itself'}"] = re.sub(_INCIDENTAL_IN_LAYER, "", text)
    return layers


def _differences(old: Mapping[str, Any], new: Mapping[str, Any], *, count_absent: bool = False) -> Iterator[Difference]:
    """Yield the innermost values that differ.

    A name on one side only counts just with `count_absent`, since a new torch may bring a new optimizer setting.
    """
    for name in {**old, **new}:
        if not count_absent and (name not in old or name not in new):
            continue
        if json.dumps(old.get(name)) == json.dumps(new.get(name)):
            continue
        before, after = _narrow_to_differing_dicts(old.get(name, "absent"), new.get(name, "absent"))
        if isinstance(before, dict) and isinstance(after, dict):
            for inner in _differences(before, after, count_absent=True):
                yield inner._replace(name=f"{name} {inner.name}".strip())
        else:
            yield Difference(name, _format_value(before), _format_value(after))


def _narrow_to_differing_dicts(before: Any, after: Any) -> tuple[Any, Any]:
    """Of two equally long lists of dicts, such as the schedules, return the first pair that differs."""
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        for old_item, new_item in zip(before, after, strict=True):
            if old_item != new_item:
                return (old_item, new_item) if isinstance(old_item, dict) else (before, after)
    return before, after


def _format_value(value: object) -> str:
    if isinstance(value, dict):
        return "(" + ", ".join(f"{key}={_format_value(item)}" for key, item in value.items()) + ")"
    if isinstance(value, list) and value:
        return "[" + ", ".join(map(_format_value, value)) + "]"
    if isinstance(value, list) or value is None:
        return "none"
    return str(value)


def _to_json_type(value: object) -> object:
    """Convert a value that JSON has no type for, in a way that is the same in every process."""
    if omega.is_omegaconf(value):
        return omega.resolved(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, (set, frozenset)):
        return sorted(value, key=repr)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, PurePath):
        return str(value)
    return re.sub(_ADDRESS, "", repr(value))
