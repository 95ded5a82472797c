"""A run's settings as one flat dict, which reports compare and experiment trackers log as hyperparameters."""

from collections.abc import Mapping
from typing import Any

SLIM_PREFIX = "slim "
"""Starts the name of each setting of pruning, as in `slim share`."""

_ATTEMPT_SETTINGS = ("device", "processes", "precision", "micro_batch")


def chosen_settings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in a `run.json`: a recipe's as they are written, or what is known of a script's."""
    info = dict(metadata.get("info", {}))
    slim_plan = info.pop("slim", None)
    slim_settings = {}
    if isinstance(slim_plan, dict):
        slim_settings = {f"{SLIM_PREFIX}{key}": value for key, value in slim_plan.items()}

    if "recipe" in info and isinstance(info.get("settings"), dict):
        return {"recipe": info["recipe"], "data": info.get("data"), **info["settings"], **slim_settings}

    attempts = metadata.get("attempts")
    last_attempt = attempts[-1] if attempts else {}
    attempt_settings = {key: last_attempt[key] for key in _ATTEMPT_SETTINGS if key in last_attempt}
    return metadata.get("settings", {}) | attempt_settings | info | slim_settings
