"""Where a run or a sweep may be saved: not among its data's files. It needs no torch."""

from pathlib import Path

from treadle import _recipes
from treadle._commands.config import Config
from treadle._run import names
from treadle._run.outputs import without_outputs
from treadle.errors import SettingError


def require_apart_from_data(folder: Path, config: Config) -> None:
    """Refuse a new run or sweep whose files would be taken for data, or would mix with it.

    The built-in recipes pass over a run's own files, so a run may lie within their data, in a folder of its own.
    """
    if not Path(config.data).exists() or names.is_run(folder) or (folder / names.SWEEP).exists():
        return
    data = Path(config.data).resolve()
    out = folder.resolve()
    subfolders = [out / name for name in (*names.FOLDERS, *names.COMMAND_FOLDERS)]
    if data == out:
        cause = "is the data"
    elif data.is_file() and data.parent == out and _holds_users_files(out / "pictures"):
        cause = f"would get a run's pictures among those beside {config.data}"
    elif any(map(data.is_relative_to, subfolders)):
        cause = f"would get a run's files in {config.data}, which is the data"
    elif out.is_relative_to(data) and config.recipe not in _recipes.BUILT_IN:
        cause = f"lies within {config.data}, where {config.recipe} could take the run's files for data"
    elif out.is_relative_to(data) and _holds_users_files(out):
        cause = f"is a part of the data in {config.data}"
    else:
        return
    raise SettingError(f"--out {folder} {cause}. Name a folder of its own, such as runs/first.")


def _holds_users_files(folder: Path) -> bool:
    entries = [path.name for path in folder.glob("*")]
    return any(not name.startswith(".") and name != names.LOCK for name in without_outputs(folder, entries))
