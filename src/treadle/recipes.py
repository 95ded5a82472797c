"""A recipe of your own, for the command to run."""

from treadle._recipes.own.recipe import Recipe
from treadle._recipes.settings import Settings, setting

__all__ = ["Recipe", "Settings", "setting"]
