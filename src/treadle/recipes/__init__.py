"""The interface of a recipe. The built-in recipes are written on it, and so is one of your own.

Start at `Recipe`, or for images at `treadle.vision.ImageRecipe`. The source of `Recipe` and of its mixins is in
`treadle/_recipes/core/`, and `treadle/_builtin_recipes/classify/` is a whole recipe to copy.

Its modules `files`, `tables`, `splits`, `outputs` and `explaining` have the helpers that the built-in recipes use.
"""

from typing import TYPE_CHECKING

from treadle._recipes.lazy_names import lazy_getattr

if TYPE_CHECKING:
    from treadle._recipes.core.cross_validating import CrossValidating, Ensemble
    from treadle._recipes.core.decisions.mixin import Classifying
    from treadle._recipes.core.decisions.rule import DecisionRule
    from treadle._recipes.core.decisions.settings import DecisionSettings
    from treadle._recipes.core.decisions.task import ClassTask
    from treadle._recipes.core.explainer import Explainer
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
    from treadle._recipes.core.tuning import Tuning
    from treadle._recipes.core.writer import PredictionWriter

__all__ = [
    "Batching",
    "ClassTask",
    "Classifying",
    "CrossValidating",
    "CustomSplits",
    "DataToScore",
    "DecisionRule",
    "DecisionSettings",
    "Ensemble",
    "Explainer",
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
    "Tuning",
    "inherited",
    "setting",
]

__getattr__ = lazy_getattr(
    __name__,
    {
        "treadle._recipes.core.cross_validating": ["CrossValidating", "Ensemble"],
        "treadle._recipes.core.decisions.mixin": ["Classifying"],
        "treadle._recipes.core.decisions.rule": ["DecisionRule"],
        "treadle._recipes.core.decisions.settings": ["DecisionSettings"],
        "treadle._recipes.core.decisions.task": ["ClassTask"],
        "treadle._recipes.core.explainer": ["Explainer"],
        "treadle._recipes.core.export_spec": ["ExportInput", "ExportSpec"],
        "treadle._recipes.core.mixins": [
            "Batching",
            "CustomSplits",
            "DataToScore",
            "Exporting",
            "FineTuning",
            "Forward",
            "MakeLoader",
            "Monitoring",
            "Predicting",
            "Reporting",
        ],
        "treadle._recipes.core.previews": ["Pictures"],
        "treadle._recipes.core.recipe": ["Recipe"],
        "treadle._recipes.core.settings": ["Settings", "inherited", "setting"],
        "treadle._recipes.core.tuning": ["Tuning"],
        "treadle._recipes.core.writer": ["PredictionWriter"],
    },
)


def __dir__() -> list[str]:
    return __all__
