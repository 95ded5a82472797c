"""The names that Treadle writes under in a run's folder, and the refusal of a folder where others have used them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from treadle._run.files import read_json
from treadle.errors import RunError

INVENTORY = "treadle-files.txt"
OWNER = "treadle-owner.txt"
JOB = "treadle-job"
EVENTS = "events.out.tfevents.treadle"
REPORT = "report.html"
REPORT_START = b'<!doctype html>\n<html lang="en" data-treadle>'

LOGS = ("log.txt", "steps.jsonl", "timing.jsonl", "history.csv")
DETAILS = ("curves.json", "matrices.json", "histograms.json", "hardest.json", "profile.json")
TRACKERS = ("mlflow.json", "wandb.json")
RESULTS = ("scores.json", "slim.json")
"""They are written after training, and describe the run as it was then."""
FOLDERS = ("checkpoints", "weights", "pictures", "tensorboard")
COMMAND_FOLDERS = ("predictions", "slimming")

# A count at the end tells apart two of one step.
CHECKPOINT = re.compile(r"step-(?P<step>\d{10})(-(?P<count>\d+))?")
WEIGHTS = re.compile(r"step-\d{10}(-ema)?(-\d+)?\.safetensors")
PICTURE = re.compile(r"step-(?P<step>\d{10})(-\d+)?\.jpg")

_TOKEN = re.compile(rb"[0-9a-f]{32}")
_MOST_NAMED = 8


def numbered(path: Path) -> Iterator[Path]:
    """The path, and then without end the same with `-2`, `-3` and so on before its suffix."""
    yield path
    count = 2
    while True:
        yield path.with_stem(f"{path.stem}-{count}")
        count += 1


def matching(folder: Path, glob: str, name: re.Pattern[str]) -> list[Path]:
    return sorted(path for path in folder.glob(glob) if name.fullmatch(path.name))


def is_run(folder: Path) -> bool:
    """Whether a run was ever started here. Its `run.json` may have been moved away."""
    if (folder / INVENTORY).exists() or {"format", "attempts"} <= read_json(folder / "run.json").keys():
        return True
    marks_of_format_1 = ("steps.jsonl", "checkpoints", f"tensorboard/train/{EVENTS}")
    return all((folder / name).exists() for name in marks_of_format_1)


def is_foreign_page(path: Path) -> bool:
    """Whether there is a file with something in it that is no report of Treadle's."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(REPORT_START)) not in (b"", REPORT_START)
    return path.is_dir()


def _is_foreign_token(path: Path) -> bool:
    """A start that was killed may have left its token, and nothing else."""
    with suppress(OSError), path.open("rb") as file:
        return not _TOKEN.fullmatch(file.read(100))
    return path.exists()


def in_the_way_of_a_new_run(folder: Path) -> list[Path]:
    """What lies under a name that any run writes. Other names within `weights/` and the like are free to stay."""
    return [
        *(folder / name for name in (*LOGS, *DETAILS, *TRACKERS) if (folder / name).exists()),
        *(folder / name for name in FOLDERS if (folder / name).is_file()),
        *([folder / REPORT] if is_foreign_page(folder / REPORT) else []),
        *([folder / OWNER] if _is_foreign_token(folder / OWNER) else []),
        *matching(folder, "checkpoints/step-*", CHECKPOINT),
        *matching(folder, "weights/step-*", WEIGHTS),
        *matching(folder, "pictures/*/step-*", PICTURE),
        *folder.glob(f"tensorboard/*/{EVENTS}"),
    ]


def refuse_to_overwrite(folder: Path, paths: Iterable[Path]) -> None:
    """Raise if there are any `paths`."""
    names = [path.relative_to(folder).as_posix() for path in paths]
    if not names:
        return
    listed = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        listed += f" and {len(names) - _MOST_NAMED} more"
    raise RunError(
        f"{folder} holds files that Treadle did not write there, under names that it needs: {listed}. "
        "Nothing was changed. Name another folder, or move those files away."
    )
