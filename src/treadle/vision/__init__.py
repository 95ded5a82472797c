"""The image pipeline for a recipe: decoding, a cache, checks, splits and resumes come with `ImageRecipe`.

A band is a channel of an image file: 3 for RGB, more for a satellite's. A view is an affine map that crops, rotates
and resizes an image. The source of `ImageRecipe` is in `treadle/_recipes/image/recipe.py`.

Its modules `warp`, `decoding`, `networks`, `drawing`, `label_tables` and `settings` have the helpers that the built-in
recipes use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle._recipes.image.facts import BandFacts
    from treadle._recipes.image.recipe import ImageRecipe
    from treadle._recipes.image.samples import Sample, SampleDataset
    from treadle._recipes.image.settings import FileSettings, ImageSettings, MapSettings
    from treadle._vision.bands import ImageDecoder, learn_bands
    from treadle._vision.cache import ImageCache
    from treadle._vision.networks import ImageNetwork

__all__ = [
    "BandFacts",
    "FileSettings",
    "ImageCache",
    "ImageDecoder",
    "ImageNetwork",
    "ImageRecipe",
    "ImageSettings",
    "MapSettings",
    "Sample",
    "SampleDataset",
    "learn_bands",
]

_DEFINING_MODULES = {
    "BandFacts": "_recipes.image.facts",
    "FileSettings": "_recipes.image.settings",
    "ImageCache": "_vision.cache",
    "ImageDecoder": "_vision.bands",
    "ImageNetwork": "_vision.networks",
    "ImageRecipe": "_recipes.image.recipe",
    "ImageSettings": "_recipes.image.settings",
    "MapSettings": "_recipes.image.settings",
    "Sample": "_recipes.image.samples",
    "SampleDataset": "_recipes.image.samples",
    "learn_bands": "_vision.bands",
}


def __getattr__(name: str) -> object:
    """Import on first use, so that a recipe's settings can be read without torch."""
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"treadle.{_DEFINING_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
