"""A recipe of your own, for the command to run."""

from treadle._recipes.core.settings import Settings, setting
from treadle._recipes.own.recipe import Recipe

__all__ = ["Recipe", "Settings", "setting"]
