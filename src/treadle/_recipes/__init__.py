"""Whole jobs for the command. A recipe is a package with a `settings` module, which needs no torch, and a `job`."""

from importlib import import_module
from typing import TYPE_CHECKING

from treadle._recipes.settings import Settings
from treadle.errors import SettingError, nearest

if TYPE_CHECKING:
    from treadle._recipes.job import Job

NAMES = ("classify", "segment", "keypoints", "reid", "handpose", "timeseries")


def settings_of(recipe: str) -> type[Settings]:
    if recipe not in NAMES:
        raise SettingError(
            f"There is no recipe called {recipe!r}.{nearest(str(recipe), NAMES)} Recipes: {', '.join(NAMES)}."
        )
    return import_module(f"{__name__}.{recipe}.settings").SETTINGS


def job_of(recipe: str) -> "type[Job]":
    settings_of(recipe)
    return import_module(f"{__name__}.{recipe}.job").JOB
