"""The names of the files in a run's folder, and the refusal of a folder in which the user's files have those names."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from treadle._migration.folder import is_format_1_run
from treadle._run.files import read_optional_json
from treadle.errors import RunError

METADATA = "run.json"
SWEEP = "sweep.json"
LOCK = "lock"
INVENTORY = "treadle-files.txt"
OWNER = "treadle-owner.txt"
"""Holds the token of the process that may write. See `lock.py`."""
JOB = "treadle-job"
"""A folder that ties the run to a SLURM or `torchrun` job. See `restarts.py`."""
STORE = "treadle-store"
"""A folder that a run has only in object storage. See `_remote/`."""
WEIGHTS_INDEX = "treadle-index.json"
"""Lies in `weights/`, and says which file is which in a run that saves no checkpoints."""
EVENTS = "events.out.tfevents.treadle"
REPORT = "report.html"
REPORT_START = b'<!doctype html>\n<html lang="en" data-treadle>'
"""The first bytes of every report, by which it is told from a page of the user's."""

LOGS = ("log.txt", "steps.jsonl", "timing.jsonl", "history.csv")
DETAILS = ("curves.json", "matrices.json", "histograms.json", "hardest.json", "profile.json")
"""Optional files that are rewritten during training."""
TRACKERS = ("mlflow.json", "wandb.json")
CALIBRATION = "calibration.json"
RESULTS = ("scores.json", "slim.json", "hardest-examples.json", CALIBRATION)
"""They are written after training, and describe the run as it was then."""
SCORES = "scores.json"
SAMPLES_TABLE = "cross-validation.csv"
"""A cross-validation's table of every sample's fold, truth and prediction."""
FOLDERS = ("checkpoints", "weights", "frozen", "pictures", "tensorboard")
COMMAND_FOLDERS = ("predictions", "explanations", "slimming", "tracks")

# A count at the end tells apart two of one step.
CHECKPOINT = re.compile(r"step-(?P<step>\d{10})(-(?P<count>\d+))?")
WEIGHTS = re.compile(r"step-\d{10}(-ema)?(-trainable|-sharded)?(-\d+)?(-rank\d+)?\.safetensors")
SHA256 = re.compile(r"[0-9a-f]{64}")
FROZEN = re.compile(rf"{SHA256.pattern}\.safetensors")
PICTURE = re.compile(r"step-(?P<step>\d{10})(-\d+)?\.jpg")

_TOKEN = re.compile(rb"[0-9a-f]{32}")
_MAX_NAMES_IN_MESSAGE = 8


def numbered(path: Path) -> Iterator[Path]:
    """Yield the path, and then without end the same with `-2`, `-3` and so on before its suffix."""
    yield path
    count = 2
    while True:
        yield path.with_stem(f"{path.stem}-{count}")
        count += 1


def matching(folder: Path, glob: str, pattern: re.Pattern[str]) -> list[Path]:
    """Return the sorted paths that `glob` finds in the folder, and whose names match `pattern`."""
    return sorted(path for path in folder.glob(glob) if pattern.fullmatch(path.name))


def is_run(folder: Path) -> bool:
    """Return whether a run was ever started here. Its `run.json` may have been moved away."""
    if (folder / INVENTORY).exists() or {"format", "attempts"} <= read_optional_json(folder / METADATA).keys():
        return True
    return is_format_1_run(folder)


def possible_runs_of(source: Path) -> list[Path]:
    """Return the folders that may be the run of `source`, which is a run, a checkpoint or a file of weights."""
    if source.parent.name in ("weights", "checkpoints") or source.parent.parent.name == "checkpoints":
        return [source, *source.parents[1:3]]
    return [source]


def is_foreign_page(path: Path) -> bool:
    """Return whether `path` is a folder, or a file that is neither empty nor a report of Treadle's."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(REPORT_START)) not in (b"", REPORT_START)
    return path.is_dir()


def _is_foreign_token(path: Path) -> bool:
    """Return whether `path` holds anything but a lock's token, which is all that a killed start may have left."""
    with suppress(OSError), path.open("rb") as file:
        return not _TOKEN.fullmatch(file.read(100))
    return path.exists()


def conflicts_with_new_run(folder: Path) -> list[Path]:
    """Return the paths that a new run would write over. Other names within `weights/` and the like may stay."""
    conflicts = [folder / name for name in (*LOGS, *DETAILS, *TRACKERS) if (folder / name).exists()]
    conflicts += [folder / name for name in FOLDERS if (folder / name).is_file()]
    if is_foreign_page(folder / REPORT):
        conflicts.append(folder / REPORT)
    if _is_foreign_token(folder / OWNER):
        conflicts.append(folder / OWNER)
    conflicts += matching(folder, "checkpoints/step-*", CHECKPOINT)
    conflicts += matching(folder, "weights/step-*", WEIGHTS)
    conflicts += folder.glob(f"weights/{WEIGHTS_INDEX}")
    conflicts += matching(folder, "pictures/*/step-*", PICTURE)
    conflicts += folder.glob(f"tensorboard/*/{EVENTS}")
    return conflicts


def refuse_to_overwrite(folder: Path, paths: Iterable[Path]) -> None:
    """Raise a `RunError` that lists the `paths`, if there are any."""
    names = [path.relative_to(folder).as_posix() for path in paths]
    if not names:
        return
    listed = ", ".join(names[:_MAX_NAMES_IN_MESSAGE])
    if len(names) > _MAX_NAMES_IN_MESSAGE:
        listed += f" and {len(names) - _MAX_NAMES_IN_MESSAGE} more"
    raise RunError(
        f"{folder} holds files that Treadle did not write there, under names that it needs: {listed}. "
        "Nothing was changed. Name another folder, or move those files away."
    )
