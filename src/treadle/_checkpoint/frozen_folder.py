"""A run's `frozen/`: files of frozen tensors, which its checkpoints and labelled weights share.

Each file is named by its SHA-256. So a name never gets another content, and a tensor that changes gets a new file.
"""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from treadle._checkpoint.hashing import require_hashes
from treadle._checkpoint.manifest import DamagedCheckpointError, require_hash
from treadle._run import names
from treadle._run.files import atomic_write, make_folder, reporting_write_errors, size_and_time, sync_folder
from treadle._run.guards import require_still_ours
from treadle._run.inventory import inventory_of

_FOLDER = "frozen"
_LEVELS_SEARCHED = 3  # from a checkpoint's file up to its run


class DamagedFrozenFileError(DamagedCheckpointError):
    """A file of frozen tensors is missing or not as it was written."""


class FrozenFolder:
    """Writes and deletes the files in `frozen/`."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self.path = run / _FOLDER
        self.verified: dict[str, tuple[int, int]] = {}
        """By hash, the size and time of each file when this object wrote or hashed it."""

    def write_unless_present(self, sha256: str, write: Callable[[IO[bytes]], object]) -> None:
        """See that the file with this hash is on the disk. One that was deleted or damaged is written again."""
        path = self.path / _file_name(sha256)
        with reporting_write_errors(path):
            if not self._is_intact(path, sha256):
                make_folder(self.path)
                with atomic_write(path) as file:
                    write(file)
                    inventory_of(self._run).add(path, sha256)
                if not self.verified:  # the folder itself may be new
                    sync_folder(self._run)
            self.verified[sha256] = size_and_time(path)

    def has(self, sha256: str) -> bool:
        """Return whether the file with this hash is on the disk and intact. Any rank may ask."""
        path = self.path / _file_name(sha256)
        if not self._is_intact(path, sha256):
            return False
        self.verified[sha256] = size_and_time(path)
        return True

    def move_in(self, sha256: str, move: Callable[[Path], None]) -> None:
        """Add a file that is written already. `move` moves it to the path that it is given."""
        path = self.path / _file_name(sha256)
        with reporting_write_errors(path):
            make_folder(self.path)
            inventory_of(self._run).add(path, sha256)
            move(path)
            sync_folder(self.path)
            sync_folder(self._run)

    def remove_all_but(self, needed: Collection[str]) -> None:
        """Delete the run's files whose hashes are not in `needed`."""
        inventory = inventory_of(self._run)
        for path in names.matching(self.path, "*.safetensors", names.FROZEN):
            if path.stem not in needed and inventory.is_listed(path):
                require_still_ours(path)
                path.unlink()
                inventory.note_removed(path)
                self.verified.pop(path.stem, None)

    def _is_intact(self, path: Path, sha256: str) -> bool:
        with suppress(FileNotFoundError, DamagedCheckpointError):
            if self.verified.get(sha256) != size_and_time(path):
                require_hash(path, sha256)
            return True
        return False


def find_frozen_file(sha256: str, needed_by: Path) -> Path:
    """Return the file with this hash in the `frozen/` of the run of the file `needed_by`, or in a nearer one."""
    if not names.SHA256.fullmatch(sha256):
        raise DamagedCheckpointError(f"{needed_by} is damaged: it names frozen tensors by what is not a hash.")
    relative = f"{_FOLDER}/{_file_name(sha256)}"
    for spelling in (needed_by, needed_by.resolve()):
        for folder in spelling.parents[:_LEVELS_SEARCHED]:
            if (folder / relative).is_file():
                return folder / relative
    raise DamagedFrozenFileError(
        f"{needed_by} needs frozen tensors that its run stores only once, and {relative} is missing. If you "
        f"have copied it from a run, copy that run's folder {_FOLDER} next to it. To get the weights as one file, use: "
        "treadle export RUN --out model.safetensors."
    )


def require_frozen_files(hashes: Iterable[str], needed_by: Path) -> None:
    """Raise `DamagedFrozenFileError` unless each of these files is there, and has its hash."""
    hashes_by_path = {find_frozen_file(sha256, needed_by): sha256 for sha256 in hashes}
    try:
        require_hashes(hashes_by_path)
    except DamagedCheckpointError as error:
        raise DamagedFrozenFileError(
            f"{error} It holds frozen tensors of {needed_by}. If training never changed them, a new run of the "
            "same script writes a file of that name, which you can copy over it."
        ) from None


def _file_name(sha256: str) -> str:
    return f"{sha256}.safetensors"
