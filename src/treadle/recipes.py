"""The interface of a recipe. The built-in recipes are written on it, and so is one of your own."""

from treadle._recipes.core.mixins import (
    Batching,
    CustomSplits,
    DataToScore,
    Exporting,
    FineTuning,
    Monitoring,
    Predicting,
    Reporting,
)
from treadle._recipes.core.recipe import Recipe
from treadle._recipes.core.settings import Settings, setting

__all__ = [
    "Batching",
    "CustomSplits",
    "DataToScore",
    "Exporting",
    "FineTuning",
    "Monitoring",
    "Predicting",
    "Recipe",
    "Reporting",
    "Settings",
    "setting",
]
