"""Migration of a run's tensor files: a checkpoint's `state.safetensors`, and a slimmed run's pruned weights."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from treadle._migration.data import OrderDescriber, migrate_order, migrate_stream_states, unrecorded_states
from treadle._migration.settings import migrate_checkpoint_settings
from treadle._migration.user_settings import migrate_user_settings

_USER_SETTINGS_KEY = ""


class ResumingFit(NamedTuple):
    """What the migration must know of the `fit` that resumes, since an old checkpoint does not say it."""

    describe_order: OrderDescriber
    recipe_setting_keys: Collection[str]
    """The keys of the recipe's settings that a checkpoint holds. A script has none."""
    metrics_with_two_readings: Collection[str]
    """The names of the torchmetrics objects that take their input both as probabilities and as logits."""
    validation_names: Collection[str] = ()
    """The names of the validation loaders."""


def migrate_state(state: dict[str, Any], manifest: Mapping[str, Any], fit: ResumingFit) -> dict[str, Any]:
    """Return the content of a checkpoint's `state.safetensors` in today's format."""
    if manifest["format"] != 1:
        return state
    _migrate_signature(state["identity"], fit)
    _migrate_train_metrics(state["running"], fit)
    # Format 1 knew nothing of what a run changes beside its weights, and its EMA covered the model alone.
    has_ema = "ema.safetensors" in manifest["files"]
    return state | {
        "script seed": None,
        "content": [],
        "streams": migrate_stream_states(state["streams"]) if state.get("streams") else unrecorded_states(),
        "validation data": {name: unrecorded_states() for name in fit.validation_names},
        "variables": [],  # no rank recorded any, which is not to say that none had changed
        "structure": {},
        "unsaved": [],
        "groups": None,
        "outside": {},
        "training weights": {},
        "averaged": _ema_state(state["identity"]["tensors"]) if has_ema else None,
    }


def migrate_pruned_weights(content: dict[str, Any]) -> dict[str, Any]:
    """Return the content of `slimming/cut.safetensors`. Where it names no prunable dimensions, all are."""
    return {"inner": None} | content


def _migrate_signature(signature: dict[str, Any], fit: ResumingFit) -> None:
    fixed = signature["fixed"]
    if "order" in fixed:
        fixed["order"] = migrate_order(fixed["order"], fit.describe_order)
    fixed["steps_per_epoch"] = None
    changeable = signature["changeable"]
    changeable |= {"validation_steps": None, "val_objective": None}
    if fit.recipe_setting_keys:
        settings = changeable[_USER_SETTINGS_KEY]
        changeable[_USER_SETTINGS_KEY] = migrate_checkpoint_settings(settings, fit.recipe_setting_keys)
    else:
        changeable[_USER_SETTINGS_KEY] = migrate_user_settings(changeable[_USER_SETTINGS_KEY])


def _migrate_train_metrics(running: dict[str, Any], fit: ResumingFit) -> None:
    running.setdefault("hardest", {"now": {}, "before": {}, "floor": -math.inf})
    for states_of_rank in running["metrics"]:
        for name in states_of_rank.keys() & set(fit.metrics_with_two_readings):
            only_reading = states_of_rank[name]
            states_of_rank[name] = only_reading | {"as logits": only_reading, "saw logits": False}


def _ema_state(tensors: Mapping[str, str]) -> dict[str, None]:
    """Return the names of what format 1's EMA averaged: the model's parameters, and BatchNorm's statistics."""
    names = []
    for key, shape in tensors.items():
        name = key.removeprefix("model tensor ")
        is_parameter = shape != "present"
        if is_parameter or name.endswith(("running_mean", "running_var")):
            names.append(f"model.{name}")
    return dict.fromkeys(names)
