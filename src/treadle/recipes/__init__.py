"""The interface of a recipe. The built-in recipes are written on it, and so is one of your own.

Start at `Recipe`, or for images at `treadle.vision.ImageRecipe`. The source of `Recipe` and of its mixins is in
`treadle/_recipes/core/`, and `treadle/_builtin_recipes/classify/` is a whole recipe to copy.

Its modules `tables`, `arrays`, `files`, `splits` and `outputs` have the helpers that the built-in recipes use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle._recipes.core.export_spec import ExportInput, ExportSpec
    from treadle._recipes.core.mixins import (
        Batching,
        CustomSplits,
        DataToScore,
        Exporting,
        FineTuning,
        Forward,
        MakeLoader,
        Monitoring,
        Predicting,
        Reporting,
    )
    from treadle._recipes.core.previews import Pictures
    from treadle._recipes.core.recipe import Recipe
    from treadle._recipes.core.settings import Settings, inherited, setting
    from treadle._recipes.core.writer import PredictionWriter

__all__ = [
    "Batching",
    "CustomSplits",
    "DataToScore",
    "ExportInput",
    "ExportSpec",
    "Exporting",
    "FineTuning",
    "Forward",
    "MakeLoader",
    "Monitoring",
    "Pictures",
    "Predicting",
    "PredictionWriter",
    "Recipe",
    "Reporting",
    "Settings",
    "inherited",
    "setting",
]

_DEFINING_MODULES = {
    "Batching": "_recipes.core.mixins",
    "CustomSplits": "_recipes.core.mixins",
    "DataToScore": "_recipes.core.mixins",
    "ExportInput": "_recipes.core.export_spec",
    "ExportSpec": "_recipes.core.export_spec",
    "Exporting": "_recipes.core.mixins",
    "FineTuning": "_recipes.core.mixins",
    "Forward": "_recipes.core.mixins",
    "MakeLoader": "_recipes.core.mixins",
    "Monitoring": "_recipes.core.mixins",
    "Pictures": "_recipes.core.previews",
    "Predicting": "_recipes.core.mixins",
    "PredictionWriter": "_recipes.core.writer",
    "Recipe": "_recipes.core.recipe",
    "Reporting": "_recipes.core.mixins",
    "Settings": "_recipes.core.settings",
    "inherited": "_recipes.core.settings",
    "setting": "_recipes.core.settings",
}


def __getattr__(name: str) -> object:
    """Import on first use, so that a recipe's settings can be read without torch."""
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"treadle.{_DEFINING_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
