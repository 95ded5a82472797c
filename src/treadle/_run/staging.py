"""Staging an output of several files that takes long to make, such as predictions, so that it can resume.

It grows in a hidden folder beside its destination, where it survives a kill. Once it is whole, the files of the output
before it are deleted, and only then are the new ones moved in. So old and new files never lie side by side.
"""

import errno
import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from typing_extensions import TypedDict

from treadle._run import outputs
from treadle._run.confinement import require_no_links
from treadle._run.files import (
    PARTIAL,
    make_folder,
    open_to_append,
    read_optional_json,
    rename,
    reporting_write_errors,
    sync_file,
    sync_folder,
    to_json,
    write_atomically,
)
from treadle._run.lock import lock_file
from treadle._run.validation import Count, is_valid
from treadle.errors import RunError, SettingError


class _Progress(TypedDict):
    """The content of `progress.json`."""

    identity: str
    """Stands for all that determines the output. Only an attempt with the same identity may resume."""
    done: Count
    sizes: dict[str, Count]
    """The size of each file that is appended to."""
    position: list[Count]


class StagedOutput:
    """The output called `name` in `folder`. Any process may write whole files under `files`; one does the rest."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.path = folder / f".{name}{outputs.STAGING_SUFFIX}"
        self.files = self.path / "files"
        self.samples_done = 0
        """The number of samples whose results are safely written."""
        self.position: list[int] = []
        """Where the work goes on, as `append` was last told, for a command that needs more than that number."""
        self._complete_files = self.path / "whole"
        self._progress = self.path / "progress.json"
        self._record = outputs.record_path(folder, name)
        self._identity = ""
        self._sizes: dict[str, int] = {}
        self._lock_descriptor: int | None = None

    def require_room(self, file_names: Collection[str]) -> None:
        """Raise `SettingError` if the names are taken, or the user has edited the previous output. Change nothing."""
        for subfolder in sorted(_subfolders_of(file_names)):
            path = self.folder / subfolder
            if path.is_symlink() or path.is_file():
                raise SettingError(f"{path} is a file or a link, where a folder is needed. Name another --out.")
        outputs.require_writable_names(self.folder, dict.fromkeys([*file_names, *self._previous_files()]))

    def begin(self, identity: str = "") -> None:
        """Take the lock. Keep what an earlier attempt wrote if that had the same identity, or else start anew."""
        require_no_links([self.path])
        make_folder(self.path)
        self._take_lock()
        self._identity = identity
        progress = read_optional_json(self._progress)
        with reporting_write_errors(self.path):
            if self._can_resume(progress):
                self.samples_done = progress["done"]
                self.position = progress["position"]
                self._sizes = progress["sizes"]
            else:
                self._progress.unlink(missing_ok=True)
                for folder in (self.files, self._complete_files):
                    if folder.exists():
                        shutil.rmtree(folder)
                self.files.mkdir()

    @property
    def is_complete(self) -> bool:
        """Whether all files are made, and an earlier attempt was ended while it moved them to their destination."""
        return self._complete_files.is_dir()

    @property
    def appended_bytes(self) -> int:
        return sum(self._sizes.values())

    def size_of(self, name: str) -> int:
        """Return how much of a file is safely appended. A kill may have left more."""
        return self._sizes[name]

    def append(self, pieces: Mapping[str, bytes], done: int, position: Sequence[int] = ()) -> None:
        """Add to the end of each named file. Whatever a kill left after the last call is cut off first."""
        for name, content in pieces.items():
            with (
                reporting_write_errors(self.folder / name),
                open_to_append(self.files / name, self._sizes.get(name, 0)) as file,
            ):
                file.write(content)
                sync_file(file)
                self._sizes[name] = file.tell()
        progress = {"identity": self._identity, "done": done, "sizes": self._sizes, "position": list(position)}
        write_atomically(self._progress, to_json(progress).encode(), durable=True)
        self.samples_done = done
        self.position = list(position)

    def publish(self) -> None:
        """Delete the previous output, and move the staged files to their destination."""
        with reporting_write_errors(self.folder):
            if not self.is_complete:
                staged = list(_files_in(self.files))
                self.require_room(staged)
                self._remove(dict.fromkeys([*reversed(staged), *reversed(self._previous_files())]))
                hashes = ((name, outputs.file_hash(self.files, name) or "") for name in staged)
                outputs.write_record(self._record, hashes)
                rename(self.files, self._complete_files)
            pending = list(_files_in(self._complete_files))
            self.require_room(pending)
            for name in pending:
                make_folder((self.folder / name).parent)
                rename(self._complete_files / name, self.folder / name)
            sync_folder(self.folder)
            self._progress.unlink(missing_ok=True)
        self.samples_done = 0

    def close(self) -> None:
        """Release the lock. The hidden folder stays only if there is something to resume."""
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)
            self._lock_descriptor = None
            if not self.samples_done:
                shutil.rmtree(self.path, ignore_errors=True)

    def _take_lock(self) -> None:
        with reporting_write_errors(self.path):
            descriptor = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            lock_file(descriptor)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # any other means a file system without locks
                os.close(descriptor)
                raise RunError(
                    f"Another command is writing this output in {self.folder}. Wait for it, or name another --out."
                ) from None
        self._lock_descriptor = descriptor

    def _can_resume(self, progress: Mapping[str, Any]) -> bool:
        if not is_valid(progress, _Progress) or progress["identity"] != self._identity:
            return False
        sizes_on_disk = {path.name: path.stat().st_size for path in self.files.glob("*")}
        return self.is_complete or all(sizes_on_disk.get(name, -1) >= size for name, size in progress["sizes"].items())

    def _previous_files(self) -> list[str]:
        return [name for name, _ in outputs.read_record(self._record)]

    def _remove(self, files: Collection[str]) -> None:
        """Delete files, and the folders that this leaves empty. `require_room` has seen that none is the user's."""
        files = [name for name in files if outputs.is_plain_file(self.folder, name)]
        for name in files:
            (self.folder / name).unlink()
        for subfolder in sorted(_subfolders_of(files), reverse=True):
            with suppress(OSError):
                (self.folder / subfolder).rmdir()


def _subfolders_of(file_names: Collection[str]) -> set[Path]:
    subfolders: set[Path] = set()
    for name in file_names:
        subfolders.update(Path(name).parents[:-1])
    return subfolders


def _files_in(folder: Path) -> Iterator[str]:
    """Yield the names of all complete files, in the order in which they are moved to their destination.

    Subfolders come first, each with its hidden marker ahead. So a table is there only if all that it lists is.
    """
    for root, _, files in sorted(os.walk(folder), key=lambda entry: (entry[0] == str(folder), entry[0])):
        subfolder = Path(root).relative_to(folder)
        for name in sorted(files, key=lambda name: (name != outputs.PREDICTIONS_MARKER, name)):
            if not (name.startswith(".") and name.endswith(PARTIAL)):
                yield (subfolder / name).as_posix()
