"""The recipe interface in `core/` and `image/`, and finding a recipe by its name."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from treadle._recipes.core.recipe import USER_RECIPES, Recipe
from treadle._recipes.core.settings import Settings
from treadle.errors import SettingError, did_you_mean

if TYPE_CHECKING:
    from treadle._recipes.core.job import Job

BUILT_IN = ("classify", "segment", "keypoints", "reid", "handpose", "detect", "timeseries")


def names() -> list[str]:
    """Return the names of the built-in recipes, and of those that the user has imported."""
    return [*BUILT_IN, *USER_RECIPES]


def settings_of(name: str) -> type[Settings]:
    """Return a recipe's settings class, without importing torch."""
    _require_known(name)
    if name in USER_RECIPES:
        return USER_RECIPES[name].Settings
    return getattr(import_module(f"treadle._builtin_recipes.{name}.settings"), f"{name.capitalize()}Settings")


def recipe_class(name: str) -> type[Recipe]:
    _require_known(name)
    if name in USER_RECIPES:
        return USER_RECIPES[name]
    return getattr(import_module(f"treadle._builtin_recipes.{name}.recipe"), name.capitalize())


def make_job(name: str, settings: Settings, facts: Mapping[str, Any] | None, say: Callable[[str], None]) -> "Job":
    """Return the recipe of this name, ready to run. `facts` are a stored run's, or `None` for a new run."""
    from treadle._recipes.core.job import Job  # it imports torch

    return Job(recipe_class(name), settings, facts, say)


def _require_known(name: str) -> None:
    if name not in names():
        raise SettingError(
            f"There is no recipe called {name!r}.{did_you_mean(str(name), names())} Recipes: {', '.join(names())}. "
            "For one of your own, begin with: treadle --recipe FILE.py"
        )
    if name in BUILT_IN and name in USER_RECIPES:
        raise SettingError(f"Treadle has a recipe called {name}. Give {USER_RECIPES[name].__name__} another name.")
