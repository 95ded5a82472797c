"""Run folders of format 1, which have no inventory: telling one, and guessing which of its files Treadle wrote.

The files' names are spelt out here, since they are format 1's whatever today's become.
"""

import math
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

ReadJson = Callable[[Path], dict[str, Any]]
"""Gives the object in a JSON file, or an empty one if the file is missing or damaged."""

_IN_EVERY_RUN = ("steps.jsonl", "checkpoints", "tensorboard/train/events.out.tfevents.treadle")
_DETAILS = ("curves.json", "matrices.json", "histograms.json", "hardest.json", "profile.json")
_KEYS_OF_RESULTS = {"scores.json": {"split", "weights", "scores"}, "slim.json": {"before", "after"}}
_CHECKPOINT = re.compile(r"step-\d{10}(-\d+)?")
_WEIGHTS = re.compile(r"step-\d{10}(-ema)?(-\d+)?\.safetensors")
_PICTURE = re.compile(r"step-\d{10}(-\d+)?\.jpg")
_COMMAND_OUTPUT = re.compile(r"model\.onnx|step-\d+\.jpg")


def is_format_1_run(folder: Path) -> bool:
    """Return whether the folder has the files of such a run, with or without its `run.json`."""
    return all((folder / name).exists() for name in _IN_EVERY_RUN)


def has_format_1_checkpoint(folder: Path, read_json: ReadJson) -> bool:
    """Return whether the newest checkpoint is of format 1."""
    manifests = sorted(folder.glob("checkpoints/step-*/manifest.json"))
    return bool(manifests) and read_json(manifests[-1]).get("format") == 1


def unrecorded_outputs(entries: Collection[str]) -> set[str]:
    """Return those of a run's entries that `export` and `replay` wrote, when outputs had no records yet."""
    return {name for name in entries if _COMMAND_OUTPUT.fullmatch(name) and f".{name}.treadle" not in entries}


def guess_written_files(folder: Path, read_json: ReadJson) -> list[Path]:
    """Return the files that a run without an inventory has written. What is in doubt is left out."""
    metadata = read_json(folder / "run.json")
    has_ended = metadata.get("status") != "running" and isinstance(metadata.get("step"), int)
    last_step = metadata["step"] if has_ended else math.inf

    def up_to_last_step(glob: str, pattern: re.Pattern[str]) -> list[Path]:
        paths = sorted(path for path in folder.glob(glob) if pattern.fullmatch(path.name))
        return [path for path in paths if int(path.name.removeprefix("step-")[:10]) <= last_step]

    written = [folder / name for name in _DETAILS if (folder / name).exists()]
    written += up_to_last_step("pictures/*/step-*", _PICTURE)
    for name, keys in _KEYS_OF_RESULTS.items():
        if keys <= read_json(folder / name).keys():
            written.append(folder / name)
    max_checkpoints = 2 if has_ended else 3  # a kill may have come before the oldest was deleted
    for checkpoint in up_to_last_step("checkpoints/step-*", _CHECKPOINT)[-max_checkpoints:]:
        written.append(checkpoint)
        weights = read_json(checkpoint / "manifest.json").get("weights")
        if isinstance(weights, dict):
            written += [folder / "weights" / name for name in weights if _WEIGHTS.fullmatch(name)]
    return written
