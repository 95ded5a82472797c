"""Whether some data is that which a stored run was trained on."""

import copy
from collections.abc import Callable
from dataclasses import replace

from treadle._commands.config import Config
from treadle._commands.stored import StoredRun
from treadle._data.fingerprints.description import describe_dataset
from treadle._recipes.core.job import Job
from treadle._recipes.core.recipe import SizedDataset
from treadle._remote import reading
from treadle._run.metadata import read_metadata
from treadle.errors import DataError, SettingError

_DESCRIPTION_KEYS = {"train": "data set", "val": "val data set"}
"""Where among the settings in `run.json` the Trainer describes each split."""


def read_if_data_of(
    run: StoredRun, config: Config, say: Callable[[str], None]
) -> tuple[Job, dict[str, SizedDataset]] | None:
    """Return the job and its data sets if the run could resume on the config's data with no sample skipped.

    The data may have moved.
    """
    if getattr(config.settings, "skip_bad", False):
        config = replace(config, settings=config.settings.model_copy(update={"skip_bad": False}))
    job = replace(run, facts=copy.deepcopy(run.facts)).make_job(config, say)
    try:
        datasets = job.read(config.data)
    except (DataError, SettingError):
        return None
    with reading.fetched(run.folder, reading.METADATA) as folder:
        described = (read_metadata(folder) or {}).get("settings", {})
    has_same_splits = all(
        describe_dataset(datasets.get(split)) == described.get(key) for split, key in _DESCRIPTION_KEYS.items()
    )
    return (job, datasets) if has_same_splits and job.facts.get("data") == run.facts.get("data") else None
