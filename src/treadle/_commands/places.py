"""Where a run may be saved, and where its decoded images may go."""

from dataclasses import replace
from pathlib import Path

from treadle import _recipes
from treadle._commands.config import Config
from treadle._commands.stored import StoredRun
from treadle._commands.untrusted_settings import USUAL_DISK_CACHE_MB
from treadle._recipes.image.settings import FileSettings
from treadle._run import names
from treadle._run.outputs import without_outputs
from treadle.errors import SettingError


def require_apart_from_data(folder: Path, config: Config) -> None:
    """Refuse a new run or sweep whose files would be taken for data, or which would hide data.

    Treadle's recipes pass over a run's whole folder, so it may lie within the data if it holds nothing else.
    """
    if not Path(config.data).exists() or names.is_run(folder) or (folder / "sweep.json").exists():
        return
    data, out = Path(config.data).resolve(), folder.resolve()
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


def without_default_cache(config: Config, stored: StoredRun | None) -> Config:
    """A run that was kept out of the default disk cache stays out of it, if its command comes again without saying."""
    settings = config.settings
    if stored is None or not isinstance(settings, FileSettings):
        return config
    before = stored.config.settings.model_dump()
    is_usual_size = settings.cache_disk_mb == USUAL_DISK_CACHE_MB
    was_kept_out = before.get("cache_dir") or (before.get("cache_disk_mb") == 0 and is_usual_size)
    if settings.cache_dir or not was_kept_out:
        return config
    return replace(config, settings=settings.model_copy(update={"cache_disk_mb": 0}))


def _holds_users_files(folder: Path) -> bool:
    listed = [path.name for path in folder.glob("*")]
    return any(not name.startswith(".") and name != "lock" for name in without_outputs(folder, listed))
