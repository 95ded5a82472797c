"""Runs of format 1, which have no inventory: guessing which of the files in such a folder Treadle wrote."""

import math
import re
from pathlib import Path

from treadle._run import names
from treadle._run.files import read_json

_KEYS_OF_RESULTS = {"scores.json": {"split", "weights", "scores"}, "slim.json": {"before", "after"}}


def guess_written_files(folder: Path) -> list[Path]:
    """Return the files that a run without an inventory has written. What is in doubt is left out."""
    metadata = read_json(folder / names.METADATA)
    has_ended = metadata.get("status") != "running" and isinstance(metadata.get("step"), int)
    last_step = metadata["step"] if has_ended else math.inf

    def up_to_last_step(glob: str, pattern: re.Pattern[str]) -> list[Path]:
        paths = names.matching(folder, glob, pattern)
        return [path for path in paths if int(path.name.removeprefix("step-")[:10]) <= last_step]

    written = [folder / name for name in names.DETAILS if (folder / name).exists()]
    written += up_to_last_step("pictures/*/step-*", names.PICTURE)
    for name, keys in _KEYS_OF_RESULTS.items():
        if keys <= read_json(folder / name).keys():
            written.append(folder / name)
    max_checkpoints = 2 if has_ended else 3  # a kill may have come before the oldest was deleted
    for checkpoint in up_to_last_step("checkpoints/step-*", names.CHECKPOINT)[-max_checkpoints:]:
        written.append(checkpoint)
        weights = read_json(checkpoint / "manifest.json").get("weights")
        if isinstance(weights, dict):
            written += [folder / "weights" / name for name in weights if names.WEIGHTS.fullmatch(name)]
    return written
