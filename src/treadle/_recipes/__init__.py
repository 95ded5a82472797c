"""Whole jobs for the command. A recipe is a package with a `settings` module, which needs no torch, and a `job`."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from treadle._recipes.core.settings import Settings
from treadle._recipes.own.recipe import DEFINED
from treadle.errors import SettingError, nearest

if TYPE_CHECKING:
    from treadle._recipes.core.job import Job
    from treadle._recipes.core.writer import PredictionWriter

NAMES = ("classify", "segment", "keypoints", "reid", "handpose", "timeseries")


def names() -> list[str]:
    """Ours, and those that the user has defined."""
    return [*NAMES, *DEFINED]


def settings_of(recipe: str) -> type[Settings]:
    if recipe not in names():
        raise SettingError(
            f"There is no recipe called {recipe!r}.{nearest(str(recipe), names())} Recipes: {', '.join(names())}. "
            "For one of your own, begin with: treadle --recipe FILE.py"
        )
    if recipe in NAMES and recipe in DEFINED:
        raise SettingError(f"Treadle has a recipe called {recipe}. Give {DEFINED[recipe].__name__} another name.")
    return DEFINED[recipe].Settings if recipe in DEFINED else import_module(f"{__name__}.{recipe}.settings").SETTINGS


def job_of(recipe: str) -> "Callable[..., Job]":
    settings_of(recipe)
    if recipe in DEFINED:
        return partial(import_module(f"{__name__}.own.job").OwnJob, DEFINED[recipe])
    return import_module(f"{__name__}.{recipe}.job").JOB


def prediction_writer(recipe: str) -> "type[PredictionWriter]":
    return import_module(f"{__name__}.{'own' if recipe in DEFINED else recipe}.outputs").WRITER
