"""What a resume must agree on with its checkpoint, and what to say when it does not."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from torch import nn

from treadle._checkpoint.weights import plain_name, weights_of
from treadle.errors import SettingError

_INCIDENTAL = r" at 0x[0-9a-fA-F]+|Sync(?=BatchNorm)|(?<=BatchNorm)\dd"


@dataclass(frozen=True)
class ResumeSignature:
    fixed: dict[str, Any]
    """Another value makes it another run."""
    changeable: dict[str, Any]
    """Another value is refused unless the user accepts it."""
    tensors: dict[str, str]
    layers: dict[str, str]

    def as_dict(self) -> dict[str, Any]:
        """In plain JSON types, in which a tuple equals a list."""
        return json.loads(json.dumps(vars(self), default=_plain))

    def changes_from(self, saved: Mapping[str, Any], run: object, *, accept: bool, same_libraries: bool) -> list[str]:
        """The accepted changes, each as `name: old -> new`. Any other is refused."""
        ours = self.as_dict()
        fixed = [*_differences(saved["fixed"], ours["fixed"]), *_differences(saved["tensors"], ours["tensors"], True)]
        changes = list(_differences(saved["changeable"], ours["changeable"]))
        if same_libraries:  # how a layer prints itself is its library's business
            changes += list(_differences(saved["layers"], ours["layers"], True))[:3]
        if fixed:
            name, old, new = fixed[0]
            hint = " Call treadle.seed(0) before a random split." if "Subset" in new and "Subset" in old else ""
            raise SettingError(
                f"{run} was started with {name} {old}, not {new}.{hint} Set it back, or start a new run from its "
                f"weights: name another folder, and call trainer.load({str(run)!r}) before fit, or give the "
                f"command init_from={run}."
            )
        if changes and not accept:
            found = "; ".join(f"{name} {old}, not {new}" for name, old, new in changes)
            raise SettingError(
                f"{run} was started with {found}. Set it back, name another folder for a new run, or go on with the "
                "change: fit(..., accept_changes=True), or `treadle resume` with the new value."
            )
        return [f"{name}: {old} -> {new}" for name, old, new in changes]


def describe_tensors(model: nn.Module) -> dict[str, str]:
    if any(nn.parameter.is_lazy(tensor) for tensor in model.state_dict(keep_vars=True).values()):
        raise SettingError("The model has lazy layers whose sizes are not known yet. Call it on one batch first.")
    parameters = {plain_name(name): parameter for name, parameter in model.named_parameters(remove_duplicate=False)}
    # A buffer may grow as the model trains.
    shapes = {
        name: f"of shape {tuple(parameters[name].shape)}" if name in parameters else "present"
        for name in weights_of(model)
    }
    return {f"model tensor {name}": shape for name, shape in shapes.items()}


def describe_layers(model: nn.Module) -> dict[str, str]:
    """Torch's own layers, which show what no tensor does: an activation, a stride, a rate of dropout."""
    return {
        f"model layer {plain_name(name) or 'itself'}": re.sub(_INCIDENTAL, "", repr(module))
        for name, module in model.named_modules()
        if type(module).__module__.startswith("torch.nn.") and not any(True for _ in module.children())
    }


def _differences(old: Mapping[str, Any], new: Mapping[str, Any], whole: bool = False) -> Iterator[tuple[str, str, str]]:
    """Unless `whole`, a name on one side only is no difference: a new torch may bring a new optimizer setting."""
    for name in {**old, **new}:
        if (whole or (name in old and name in new)) and json.dumps(old.get(name)) != json.dumps(new.get(name)):
            before, after = old.get(name, "absent"), new.get(name, "absent")
            if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
                pairs = [pair for pair in zip(before, after, strict=True) if pair[0] != pair[1]]
                before, after = pairs[0] if pairs and isinstance(pairs[0][0], dict) else (before, after)
            if isinstance(before, dict) and isinstance(after, dict):
                yield from ((f"{name} {inner}".strip(), a, b) for inner, a, b in _differences(before, after, True))
            else:
                yield name, _shown(before), _shown(after)


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "(" + ", ".join(f"{key}={_shown(item)}" for key, item in value.items()) + ")"
    if isinstance(value, list):
        return "[" + ", ".join(map(_shown, value)) + "]" if value else "none"
    return "none" if value is None else str(value)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, (set, frozenset)):
        return sorted(value, key=repr)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return str(value) if isinstance(value, PurePath) else re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
