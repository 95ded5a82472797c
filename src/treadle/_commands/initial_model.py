"""The model that `init_from` has weights for, which is then the default. It needs no torch."""

from contextlib import suppress
from typing import Any

from safetensors import SafetensorError, safe_open

from treadle._recipes.image.settings import CONVOLUTIONAL_DEFAULT
from treadle._remote import reading
from treadle._remote.location import local_path
from treadle._run import names
from treadle._run.metadata import read_metadata
from treadle.errors import TreadleError

MODEL_KEYS = ("model", "classifier")
"""The settings that say which weights a backbone has."""


def settings_of_weights(source: str) -> dict[str, Any]:
    """Return those settings for a run or a file. A source that cannot be read gives none, and is refused later."""
    with (
        suppress(TreadleError, OSError, SafetensorError),
        reading.fetched(local_path(source), reading.METADATA) as path,
    ):
        for folder in names.possible_runs_of(path):
            if folder.is_dir() and (metadata := read_metadata(folder)) and "settings" in metadata["info"]:
                stored = metadata["info"]["settings"]
                return {key: stored[key] for key in MODEL_KEYS if key in stored}
        with safe_open(path, "np") as file:
            keys = file.keys()
        if not any(key.endswith("pos_embed") for key in keys):
            return {"model": CONVOLUTIONAL_DEFAULT}
    return {}
