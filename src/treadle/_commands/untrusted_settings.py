"""Stored settings that point outside a run's folder, at another path or at a service.

A run or a sweep may come from a stranger, so such a setting counts only if the user gives it again.
"""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle._recipes.core.settings import Settings
from treadle.errors import SettingError, warn

DEFAULT_DISK_CACHE_MB = 20480
_TRAINING_KEYS = ("cache_dir", "mlflow", "wandb")
_PREDICTION_KEYS = ("gallery",)


def untrusted_overrides(
    stored: Mapping[str, Any], overrides: Mapping[str, Any], source: Path, *, trains: bool
) -> dict[str, Any]:
    """Return the overrides that switch off each stored setting that points outside and was not given again.

    Args:
        stored: the settings in the run's or the sweep's folder.
        overrides: the settings on the command line.
        source: the folder, for messages.
        trains: whether the command trains or predicts. It warns only of the settings that it would have used.
    """
    ignored = [key for key in (*_TRAINING_KEYS, *_PREDICTION_KEYS) if stored.get(key) and key not in overrides]
    relevant_keys = _TRAINING_KEYS if trains else _PREDICTION_KEYS
    assignments = [f"{key}={stored[key]}" for key in ignored if key in relevant_keys]
    if assignments:
        warn(f"{source} names {' '.join(assignments)}. A folder has no say outside itself: to use that, give it again.")
    return dict.fromkeys(ignored) | _disk_cache_override(stored, overrides, source)


def resume_command(folder: Path, settings: Settings) -> str:
    """Return the command that continues a run or a sweep, with the settings that must be given again."""
    assignments = [f"{key}={value}" for key in _TRAINING_KEYS if (value := getattr(settings, key, None))]
    return shlex.join(["treadle", "resume", str(folder), *assignments])


def _disk_cache_override(stored: Mapping[str, Any], overrides: Mapping[str, Any], source: Path) -> dict[str, int]:
    """Images that were to be cached in one folder go to no other: the disk cache is off until one is given again."""
    if stored.get("cache_dir") and "cache_dir" not in overrides:
        if overrides.get("cache_disk_mb"):
            raise SettingError(f"{source} cached its images in {stored['cache_dir']}. Give cache_dir= too.")
        return {"cache_disk_mb": 0}
    names_a_folder = overrides.get("cache_dir") and str(overrides["cache_dir"]).lower() != "none"
    if names_a_folder and "cache_disk_mb" not in overrides and stored.get("cache_disk_mb") == 0:
        return {"cache_disk_mb": DEFAULT_DISK_CACHE_MB}
    return {}


def require_source_given(stored: Mapping[str, Any], overrides: Mapping[str, Any], source: Path) -> None:
    """Raise `SettingError` if a run has yet to read its first weights, and their path was not given again."""
    key = "from_checkpoint" if stored.get("from_checkpoint") else "init_from"
    if stored.get(key) and key not in overrides:
        raise SettingError(
            f"{source} would start from {key}={stored[key]}. A folder has no say outside itself: give "
            "that again, or the command that started it."
        )
