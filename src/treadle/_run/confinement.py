"""A run's folder may be a stranger's. Nothing in it may lead Treadle out of it."""

import os
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from treadle._run.reading import DEEPEST
from treadle.errors import RunError, SettingError, warn

# What Treadle opens or enters. The rest of the folder is the user's own, and may hold links.
_OURS = """run.json sweep.json lock log.txt steps.jsonl timing.jsonl history.csv report.html curves.json matrices.json
histograms.json hardest.json scores.json slim.json profile.json profile.json.tmp mlflow.json wandb.json
checkpoints weights tensorboard pictures slimming predictions treadle-files.txt treadle-owner.txt treadle-job"""
USUAL_DISK_CACHE_MB = 20480
_JUNCTION = 0xA0000003  # Windows' other kind of link
_FOR_TRAINING, _FOR_PREDICTING = ("cache_dir", "mlflow", "wandb"), ("gallery",)


def require_confined(folder: Path) -> None:
    """Whatever reads or writes a run comes by here first. The folder itself may be a link: its user has named it."""
    require_plain(folder / name for name in _OURS.split())
    require_plain([folder / "wandb", folder / ".wandb"], enter=False)  # that package keeps links of its own there


def require_plain(paths: Iterable[Path], depth: int = 0, *, enter: bool = True) -> None:
    """Each is absent, or a file, or a folder of such."""
    for path in paths:
        try:
            status = path.lstat()
            if stat.S_ISLNK(status.st_mode) or getattr(status, "st_reparse_tag", 0) == _JUNCTION:
                raise RunError(
                    f"{path} is a link, and Treadle follows none within a run. Remove it, or put what it leads to in "
                    "its place. To keep a run elsewhere, link its whole folder."
                )
            if stat.S_ISREG(status.st_mode):
                continue
            if not stat.S_ISDIR(status.st_mode):
                raise RunError(f"{path} is neither a file nor a folder. Remove it.")
            if depth == DEEPEST:
                raise RunError(f"{path} is nested deeper than the limit of {DEEPEST} levels.")
            if enter:
                with os.scandir(path) as entries:
                    inner = [Path(own) for own in entries if not own.is_file(follow_symlinks=False)]
                require_plain(inner, depth + 1)
        except (FileNotFoundError, NotADirectoryError):  # a live run may have pruned it just now
            pass
        except OSError as error:
            raise RunError(f"Cannot read {path}: {error.strerror}.") from None


def passed_over(stored: Mapping[str, Any], given: Mapping[str, Any], source: Path, *, trains: bool) -> dict[str, Any]:
    """The stored settings that name other places or services count only if they are `given` again."""
    keys = [key for key in (*_FOR_TRAINING, *_FOR_PREDICTING) if stored.get(key) and key not in given]
    if missed := [f"{key}={stored[key]}" for key in keys if (key in _FOR_TRAINING) == trains]:
        warn(f"{source} names {' '.join(missed)}. A folder has no say outside itself: to use that, give it again.")
    return dict.fromkeys(keys) | _disk_cache(stored, given, source)


def _disk_cache(stored: Mapping[str, Any], given: Mapping[str, Any], source: Path) -> dict[str, int]:
    """Pixels that were meant for one folder go to no other. The disk cache is off until a folder is given again."""
    if stored.get("cache_dir") and "cache_dir" not in given:
        if given.get("cache_disk_mb"):
            raise SettingError(f"{source} cached its images in {stored['cache_dir']}. Give cache_dir= too.")
        return {"cache_disk_mb": 0}
    if given.get("cache_dir") and "cache_disk_mb" not in given and stored.get("cache_disk_mb") == 0:
        return {"cache_disk_mb": USUAL_DISK_CACHE_MB} if str(given["cache_dir"]).lower() != "none" else {}
    return {}


def require_given_start(stored: Mapping[str, Any], given: Mapping[str, Any], source: Path) -> None:
    """For a run that has yet to read its initial weights."""
    if stored.get("init_from") and "init_from" not in given:
        raise SettingError(
            f"{source} would start from init_from={stored['init_from']}. A folder has no say outside itself: give "
            "that again, or the command that started it."
        )
