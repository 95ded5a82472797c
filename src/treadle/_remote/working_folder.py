"""The working folder of a run in a store: whether it can go on as it is, and making it anew from the store if not."""

import filecmp
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from treadle._checkpoint.store import Checkpoint, CheckpointStore
from treadle._output import print_to_stderr
from treadle._remote.download import Downloader
from treadle._remote.index import WEIGHTS_INDEX, Index, Version, position
from treadle._remote.location import home_of, working_folder
from treadle._remote.snapshot import files_in, files_named_by, is_log
from treadle._remote.store import Store
from treadle._run import names
from treadle._run.files import reporting_write_errors, sync_file, write_atomically
from treadle._run.inventory import Inventory
from treadle._run.text import printable
from treadle.errors import RunError, warn

ESSENTIAL_FILES = (names.METADATA, names.INVENTORY)
_RUNS_OWN_FILES = (names.METADATA, names.REPORT, *names.LOGS, *names.DETAILS, *names.TRACKERS, *names.RESULTS)


class FolderState(BaseModel):
    """How the working folder stands to the store. It is kept beside the folder."""

    lineage: str = ""
    """Drawn when the folder is made. Each index that is made from the folder has it."""
    base: str | None = None
    """The name of the index that the folder was made from."""
    generation: int = 0
    """That of the last index that was begun."""
    claim: str | None = None
    """The last claim that was made from here."""
    is_uploaded: bool = False
    """Whether the last session has ended with everything in the store."""

    @classmethod
    def read(cls, home: Path) -> "FolderState":
        with suppress(OSError, ValidationError):
            return cls.model_validate_json((home / "state.json").read_bytes())
        return cls()

    def write(self, home: Path) -> None:
        write_atomically(home / "state.json", self.model_dump_json().encode(), durable=True)


def bring_up_to_date(store: Store, state: FolderState, version: Version | None) -> Index:
    """Make the working folder hold the run's newest state. Return the store's index, without what is damaged.

    The folder stays if the store has nothing that did not come from it. It may then be ahead of the store.
    """
    folder = working_folder(store.url)
    home = home_of(store.url)
    if version and descends_from(state, version) and _is_sound(folder, version.content):
        return version.content
    state.lineage = ""
    state.base = None
    state.write(home)  # after a kill from here on, nothing trusts the folder
    incoming = home / "incoming"
    with reporting_write_errors(incoming):
        shutil.rmtree(incoming, ignore_errors=True)
        incoming.mkdir()
        downloader = Downloader(store, incoming, lambda name, sha256: [folder / name, home / "objects" / sha256])
        index = _download(downloader, version.content, store.url) if version else Index()
        for path in filter(Path.is_file, incoming.rglob("*")):
            with path.open("ab") as file:
                sync_file(file)
        if not state.is_uploaded and _is_ahead(folder, index):
            _set_aside(folder)
        elif folder.exists():
            _rescue_users_files(folder, incoming)
            shutil.rmtree(folder)
        folder.parent.mkdir(exist_ok=True)
        incoming.rename(folder)
        shutil.rmtree(home / "objects", ignore_errors=True)
    state.lineage = secrets.token_hex(16)
    state.generation = 0
    is_whole = version is not None and index == version.content  # or else the next start must see the damage too
    state.base = version.name if version and is_whole else None
    state.write(home)
    return index


def _is_ahead(folder: Path, index: Index) -> bool:
    """Return whether the folder has a checkpoint of a later step than any that the store has."""
    stored_step = max((position(name)[0] for name in index.checkpoints), default=0)
    checkpoints = names.matching(folder, "checkpoints/step-*", names.CHECKPOINT)
    return any(position(path.name)[0] > stored_step for path in checkpoints)


def _set_aside(folder: Path) -> None:
    """Keep a folder that holds the only copy of some steps. A disk that is not mounted looks like a deleted run."""
    kept = next(path for path in names.numbered(folder.parent.with_name("not-uploaded")) if not path.exists())
    folder.rename(kept)
    print_to_stderr(
        printable(f"This machine has later checkpoints of {folder} than its store. They are now a local run: {kept}")
    )


def _rescue_users_files(folder: Path, incoming: Path) -> None:
    """Move aside what the user has put into a folder that is about to be replaced, unless the store has it too."""
    inventory = Inventory(folder)
    rescued = next(path for path in names.numbered(folder.parent.with_name("your-files")) if not path.exists())
    for offline_run in list(folder.glob("wandb/offline-run-*")):  # the only copy, until `wandb sync` has sent it
        (rescued / "wandb").mkdir(parents=True, exist_ok=True)
        offline_run.rename(rescued / "wandb" / offline_run.name)
    for name in list(files_in(folder, skip=("wandb", ".wandb", *_RUNS_OWN_FILES))):
        path = folder / name
        is_in_checkpoint = name.startswith("checkpoints/") and path.suffix in (".safetensors", ".json", "")
        is_runs_own = is_log(name) or inventory.ever_wrote(path) or is_in_checkpoint
        if not is_runs_own and not ((incoming / name).is_file() and filecmp.cmp(path, incoming / name, shallow=False)):
            (rescued / name).parent.mkdir(parents=True, exist_ok=True)
            path.rename(rescued / name)
    if rescued.exists():
        print_to_stderr(printable(f"Files of yours that the store of {folder} does not have are now in {rescued}."))


def descends_from(state: FolderState, version: Version) -> bool:
    """Return whether the store has nothing that the working folder does not know of."""
    if not state.lineage or not version.name:
        return False
    is_own = version.content.lineage == state.lineage and version.content.generation <= state.generation
    return is_own or version.name == state.base


def _is_sound(folder: Path, index: Index) -> bool:
    """Return whether the folder has all that a resume needs. Caches get cleaned, also in part."""
    if not all((folder / name).is_file() for name in (*ESSENTIAL_FILES, *index.files.keys() & set(names.LOGS))):
        return False
    try:
        checkpoints = CheckpointStore(folder).list_checkpoints()
        if not checkpoints:
            return not index.checkpoints
        manifest = Checkpoint.verified(checkpoints[-1]).manifest
        sizes = {name: (folder / name).stat().st_size for name in [*files_named_by(manifest), *manifest["logs"]]}
    except (RunError, OSError):
        return False
    has_logs = all(sizes[name] >= size for name, size in manifest["logs"].items())
    return has_logs and all(position(name) <= position(checkpoints[-1].name) for name in index.checkpoints)


def _download(downloader: Downloader, index: Index, url: str) -> Index:
    """Download all but the older checkpoints, and return the index without what is damaged."""
    damage = downloader.fetch(index.files)
    for name, error in damage.items():
        if name in ESSENTIAL_FILES:
            raise error
        warn(f"{error} The run goes on without its {name}.")
    files = {name: file for name, file in index.files.items() if name not in damage}
    saves = dict(index.saves)

    def download_save(name: str) -> bool:
        save = saves.pop(name)
        damage = downloader.fetch(save.files)
        frozen_damage = [error for file_name, error in damage.items() if file_name.startswith("frozen/")]
        if frozen_damage and not _may_give_up(index, name):
            raise RunError(f"No checkpoint in {url} can be read. {frozen_damage[0]} Put it back, and start again.")
        for file_name, error in damage.items():
            if file_name == name or not file_name.startswith("weights/"):
                warn(f"{error} Falling back to the checkpoint before it.")
                downloader.discard(name)
                return False
            warn(f"{error} The run goes on without those weights.")
        intact = {file_name: file for file_name, file in save.files.items() if file_name not in damage}
        saves[name] = save.model_copy(update={"files": intact})
        downloader.mark_if_pinned(index, name)
        return True

    if WEIGHTS_INDEX in saves:
        download_save(WEIGHTS_INDEX)
    if index.checkpoints and not any(map(download_save, reversed(index.checkpoints))):
        raise RunError(f"Every checkpoint in {url} is damaged. Delete the run there to start afresh.")
    return index.model_copy(update={"files": files, "saves": saves})


def _may_give_up(index: Index, save: str) -> bool:
    """A file of frozen tensors that can be put back is no reason to start afresh, or to lose a pinned checkpoint."""
    if save == WEIGHTS_INDEX:
        return True
    trained_before = [name for name in index.checkpoints if position(name)[0] > 0 and position(name) < position(save)]
    return bool(trained_before) and not index.saves[save].pinned
