"""The image pipeline for a recipe: decoding, a cache, checks, splits and resumes come with `ImageRecipe`.

A band is a channel of an image file: 3 for RGB, more for a satellite's. A view is an affine map that crops, rotates
and resizes an image. The source of `ImageRecipe` is in `treadle/_recipes/image/recipe.py`.

Its modules `warp`, `decoding`, `framing`, `networks`, `drawing`, `tables` and `video` have what the built-in
recipes use.
"""

from typing import TYPE_CHECKING

from treadle._recipes.lazy_names import lazy_getattr

if TYPE_CHECKING:
    from treadle._recipes.image.effort import Effort
    from treadle._recipes.image.explainer import ImageExplainer
    from treadle._recipes.image.heat_maps import HeatMapWriter
    from treadle._recipes.image.recipe import ImageRecipe
    from treadle._recipes.image.samples import ReportFiles, Sample, SampleDataset
    from treadle._recipes.image.settings import Count, FileSettings, ImageSettings, MapSettings, TableSettings
    from treadle._recipes.image.writer import ImageWriter
    from treadle._vision.band_facts import BandFacts
    from treadle._vision.bands import ImageDecoder, learn_bands
    from treadle._vision.cache import ImageCache
    from treadle._vision.networks import ImageNetwork

__all__ = [
    "BandFacts",
    "Count",
    "Effort",
    "FileSettings",
    "HeatMapWriter",
    "ImageCache",
    "ImageDecoder",
    "ImageExplainer",
    "ImageNetwork",
    "ImageRecipe",
    "ImageSettings",
    "ImageWriter",
    "MapSettings",
    "ReportFiles",
    "Sample",
    "SampleDataset",
    "TableSettings",
    "learn_bands",
]

__getattr__ = lazy_getattr(
    __name__,
    {
        "treadle._vision.band_facts": ["BandFacts"],
        "treadle._recipes.image.effort": ["Effort"],
        "treadle._recipes.image.explainer": ["ImageExplainer"],
        "treadle._recipes.image.heat_maps": ["HeatMapWriter"],
        "treadle._recipes.image.recipe": ["ImageRecipe"],
        "treadle._recipes.image.samples": ["ReportFiles", "Sample", "SampleDataset"],
        "treadle._recipes.image.settings": ["Count", "FileSettings", "ImageSettings", "MapSettings", "TableSettings"],
        "treadle._recipes.image.writer": ["ImageWriter"],
        "treadle._vision.bands": ["ImageDecoder", "learn_bands"],
        "treadle._vision.cache": ["ImageCache"],
        "treadle._vision.networks": ["ImageNetwork"],
    },
)


def __dir__() -> list[str]:
    return __all__
