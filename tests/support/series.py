"""Time series as the recipe reads them."""

from pathlib import Path

from treadle._builtin_recipes.timeseries.recipe import Timeseries
from treadle._builtin_recipes.timeseries.settings import TimeseriesSettings


def read(data="data", settings=None, **given):
    said = []
    job = Timeseries(settings or TimeseriesSettings(**given), None, said.append)
    return job, job.read(Path(data)), "\n".join(said)


def series(data="data", **settings):
    sets = read(data, **settings)[1]
    return {
        (split, own.sample_name(index)): [
            part.nan_to_num(99).double().round(decimals=4).tolist() for part in own[index]
        ]
        for split, own in sets.items()
        for index in range(len(own))
    }
