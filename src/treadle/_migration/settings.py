"""Migration of a recipe's settings: those that format 1 lacked, and those that it called otherwise."""

from collections.abc import Collection, Mapping
from typing import Any

_ADDED_TO_EVERY_RECIPE = {
    "validate_every": 1,
    "split_seed": None,
    "folds": None,
    "fold": None,
    "spelling": "exact",
    "split_names": "any",
    "copies": "ignore",
    "shared_groups": True,
    "steps_per_epoch": None,
    "validation_steps": None,
    "train_metrics": True,
    "warmup_epochs": None,
    "cooldown": 0.2,
}
_ADDED_WITH_A_BACKBONE = {"effort": "balanced", "views": None}
_ADDED_BY_RECIPE: dict[str, dict[str, object]] = {
    "classify": {
        **_ADDED_WITH_A_BACKBONE,
        "classifier": "timm",
        "test_share": 0.0,
        "tables": "basic",
        "group": "auto",
        "reader": "pillow",
        "framing": "centre",
        "aspect": None,
        "calibrate": False,
        "multilabel": False,
        "label_separator": "auto",
        "label_columns": None,
    },
    "segment": {
        **_ADDED_WITH_A_BACKBONE,
        "tables": "basic",
        "group": "auto",
        "no_data": "predictions",
        "mask_values": "shown",
        "per_pixel": False,
        "long_side": None,
        "polygons": None,
        "class_field": "auto",
        "outside": "auto",
    },
    "keypoints": {
        **_ADDED_WITH_A_BACKBONE,
        "tables": "basic",
        "group": "auto",
        "category": "all",
        "identity": True,
        "box_size": None,
        "use_predictions": False,
        "markers": "points",
        "coordinates": "pixels",
        "box_layout": "xywh",
    },
    "reid": {**_ADDED_WITH_A_BACKBONE, "tables": "basic", "reader": "pillow"},
    "handpose": {
        "tables": "basic",
        "group": "auto",
        "depth_unit": 1.0,
        "joint_unit": "mm",
        "markers": "points",
        "check_joints": False,
        "published_centres": False,
    },
    "timeseries": {
        "time_unit": "plain",
        "time_zone": None,
        "start": None,
        "units": "text",
        "beyond_limit": None,
        "join": (),
        "dictionary": None,
        "merge_codes": (),
        "calibrate": False,
    },
}
"""A key has the same value in every recipe that has it, since a checkpoint does not name its recipe."""
_EARLIER_DEFAULTS: dict[str, dict[str, object]] = {
    "classify": {"model": "resnet18", "precision": "fp32", "monitor": "loss"},
    "segment": {"model": "resnet18", "precision": "fp32"},
    "keypoints": {"model": "resnet18", "precision": "fp32", "monitor": "error_px", "rotate": 25.0},
    "reid": {"model": "resnet18", "precision": "fp32"},
    "timeseries": {"group": None},
}
_RENAMED_IN_HANDPOSE = {"zoom": "zoom_share", "jitter": "shift_mm"}


def format_1_values(recipe: str) -> dict[str, Any]:
    """Return the settings that format 1 lacked or had another default for, with the values that give its behaviour."""
    return _ADDED_TO_EVERY_RECIPE | _ADDED_BY_RECIPE.get(recipe, {}) | _EARLIER_DEFAULTS.get(recipe, {})


def format_1_defaults(recipe: str, settings: Mapping[str, object]) -> dict[str, Any]:
    """Return `format_1_values` as the defaults of a command that has these settings today."""
    defaults = format_1_values(recipe)
    if settings.get("model") == "small":  # the digits' default has not changed
        defaults.pop("model", None)
    return defaults


def format_1_values_in(recipe: str, settings: Mapping[str, object]) -> dict[str, Any]:
    """Return those of a run's settings that have format 1's value.

    The command that started such a run could not name them. They are its defaults when it is given again.
    """
    return {key: value for key, value in format_1_values(recipe).items() if key in settings and settings[key] == value}


def migrate_settings(recipe: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in a `run.json` or a `sweep.json` of format 1, as today's."""
    renames = _RENAMED_IN_HANDPOSE if recipe == "handpose" else {}
    return _migrated(settings, renames, format_1_values(recipe))


def migrate_checkpoint_settings(settings: Mapping[str, Any], current_keys: Collection[str]) -> dict[str, Any]:
    """Return the settings in a checkpoint of format 1, as today's. `current_keys` are those that it would hold now."""
    added: dict[str, object] = dict(_ADDED_TO_EVERY_RECIPE)
    for values in _ADDED_BY_RECIPE.values():
        added |= values
    added = {key: value for key, value in added.items() if key in current_keys}
    renames = {old: new for old, new in _RENAMED_IN_HANDPOSE.items() if old not in current_keys and new in current_keys}
    return _migrated(settings, renames, added)


def _migrated(settings: Mapping[str, Any], renames: Mapping[str, str], added: Mapping[str, object]) -> dict[str, Any]:
    migrated = {renames.get(key, key): value for key, value in settings.items()}
    for key, value in added.items():
        migrated.setdefault(key, value)
    return migrated
