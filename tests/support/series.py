"""Time series as the recipe reads them."""

from pathlib import Path

from treadle._builtin_recipes.timeseries.recipe import Timeseries
from treadle._builtin_recipes.timeseries.settings import TimeseriesSettings


def read(data="data", settings=None, **overrides):
    messages = []
    recipe = Timeseries(settings or TimeseriesSettings(**overrides), None, messages.append)
    return recipe, recipe.read(Path(data)), "\n".join(messages)


def series(data="data", **settings):
    sets = read(data, **settings)[1]
    return {
        (split, dataset.sample_name(index)): [
            part.nan_to_num(99).double().round(decimals=4).tolist() for part in dataset[index]
        ]
        for split, dataset in sets.items()
        for index in range(len(dataset))
    }
