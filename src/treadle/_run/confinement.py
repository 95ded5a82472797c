"""Refusing links and special files in a run's folder. It may come from a stranger, and must not lead outside itself."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

from treadle._run import names
from treadle._run.reading import MAX_DEPTH
from treadle.errors import RunError

# What Treadle opens or enters. The rest of the folder is the user's own, and may hold links.
_OPENED_BY_TREADLE = (
    names.METADATA,
    names.SWEEP,
    names.LOCK,
    *names.LOGS,
    names.REPORT,
    *names.DETAILS,
    *names.RESULTS,
    names.SAMPLES_TABLE,
    "profile.json.tmp",
    *names.TRACKERS,
    *names.FOLDERS,
    *names.COMMAND_FOLDERS,
    names.INVENTORY,
    names.OWNER,
    names.JOB,
)
_JUNCTION_TAG = 0xA0000003  # Windows' other kind of link


def require_confined(folder: Path) -> None:
    """Raise `RunError` if anything that Treadle opens in a run's folder is a link or a special file.

    Whatever reads or writes a run calls this first. The folder itself may be a link, since the user has named it.
    """
    if (folder / names.STORE).is_dir():
        raise RunError(f"{folder} is laid out as a run in a store is. Name it as file://{folder.absolute().as_posix()}")
    require_no_links(folder / name for name in _OPENED_BY_TREADLE)
    require_no_links([folder / "wandb", folder / ".wandb"], enter=False)  # that package keeps links of its own there


def require_no_links(paths: Iterable[Path], depth: int = 0, *, enter: bool = True) -> None:
    """Raise `RunError` unless each path is absent, a regular file or a folder. `enter` checks within folders too."""
    for path in paths:
        try:
            status = path.lstat()
            if stat.S_ISLNK(status.st_mode) or getattr(status, "st_reparse_tag", 0) == _JUNCTION_TAG:
                raise RunError(
                    f"{path} is a link, and Treadle follows none within a run. Remove it, or put what it leads to in "
                    "its place. To keep a run elsewhere, link its whole folder."
                )
            if stat.S_ISREG(status.st_mode):
                continue
            if not stat.S_ISDIR(status.st_mode):
                raise RunError(f"{path} is neither a file nor a folder. Remove it.")
            if depth == MAX_DEPTH:
                raise RunError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels.")
            if enter:
                with os.scandir(path) as entries:
                    children = [Path(entry) for entry in entries if not entry.is_file(follow_symlinks=False)]
                require_no_links(children, depth + 1)
        except (FileNotFoundError, NotADirectoryError):  # a live run may have deleted it just now
            pass
        except OSError as error:
            raise RunError(f"Cannot read {path}: {error.strerror}.") from None
