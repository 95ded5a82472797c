"""An output of several files that takes long to make.

It grows in a hidden folder beside its place, where it survives a kill. Once it is whole, the files of the output
before it are deleted, and only then are the new ones moved in. So old and new files never lie side by side.
"""

import errno
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from treadle._run import outputs
from treadle._run.confinement import require_plain
from treadle._run.files import (
    PARTIAL,
    make_folder,
    open_to_append,
    read_json,
    rename,
    sync_file,
    sync_folder,
    to_json,
    write_file,
    writing,
)
from treadle._run.lock import take_lock
from treadle._run.reading import COUNT, misfit
from treadle.errors import RunError, SettingError

_PROGRESS = {"identity": str, "done": COUNT, "sizes": {"*": COUNT}}


class Staging:
    """The output called `name` in `folder`. Any process may write whole files under `files`; one does the rest."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.path = folder / f".{name}{outputs.STAGING_SUFFIX}"
        self.files = self.path / "files"
        self.done = 0
        """The samples whose results are safely written."""
        self._whole = self.path / "whole"
        self._progress = self.path / "progress.json"
        self._record = outputs.record_path(folder, name)
        self._identity = ""
        self._sizes: dict[str, int] = {}
        self._lock: int | None = None

    def require_room(self, wanted: Collection[str]) -> None:
        """Refuse if the names are taken, or if the user has edited the output before this one. This changes nothing."""
        subfolders = {parent for name in wanted for parent in Path(name).parents[:-1]}
        for path in (self.folder / subfolder for subfolder in sorted(subfolders)):
            if path.is_symlink() or path.is_file():
                raise SettingError(f"{path} is a file or a link, where a folder is needed. Name another --out.")
        outputs.require_free(self.folder, dict.fromkeys([*wanted, *self._former_files()]))

    def begin(self, identity: str = "") -> None:
        """Take the lock. Keep what an earlier attempt wrote if that had the same identity, or else start anew."""
        require_plain([self.path])
        make_folder(self.path)
        self._take_lock()
        self._identity = identity
        progress = read_json(self._progress)
        with writing(self.path):
            if self._can_go_on(progress):
                self.done = progress["done"]
                self._sizes = progress["sizes"]
            else:
                self._progress.unlink(missing_ok=True)
                for folder in filter(Path.exists, (self.files, self._whole)):
                    shutil.rmtree(folder)
                self.files.mkdir()

    @property
    def is_whole(self) -> bool:
        """Whether an attempt was ended while it moved the files in."""
        return self._whole.is_dir()

    @property
    def appended_bytes(self) -> int:
        return sum(self._sizes.values())

    def append(self, pieces: Mapping[str, bytes], done: int) -> None:
        """Add to the end of each named file. Whatever a kill left after the last call is cut off first."""
        for name, content in pieces.items():
            with writing(self.folder / name), open_to_append(self.files / name, self._sizes.get(name, 0)) as file:
                file.write(content)
                sync_file(file)
                self._sizes[name] = file.tell()
        progress = {"identity": self._identity, "done": done, "sizes": self._sizes}
        write_file(self._progress, to_json(progress).encode(), durable=True)
        self.done = done

    def publish(self) -> None:
        with writing(self.folder):
            if not self.is_whole:
                new = list(_files_in(self.files))
                self.require_room(new)
                self._remove(dict.fromkeys([*reversed(new), *reversed(self._former_files())]))
                outputs.write_record(self._record, ((name, outputs.hash_of(self.files, name) or "") for name in new))
                rename(self.files, self._whole)
            waiting = list(_files_in(self._whole))
            self.require_room(waiting)
            for name in waiting:
                make_folder((self.folder / name).parent)
                rename(self._whole / name, self.folder / name)
            sync_folder(self.folder)
            self._progress.unlink(missing_ok=True)
        self.done = 0

    def close(self) -> None:
        """Release the lock. The hidden folder stays only if there is something to go on from."""
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None
            if not self.done:
                shutil.rmtree(self.path, ignore_errors=True)

    def _take_lock(self) -> None:
        with writing(self.path):
            descriptor = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            take_lock(descriptor)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # any other means a file system without locks
                os.close(descriptor)
                raise RunError(
                    f"Another command is writing this output in {self.folder}. Wait for it, or name another --out."
                ) from None
        self._lock = descriptor

    def _can_go_on(self, progress: Mapping[str, object]) -> bool:
        if misfit(progress, _PROGRESS) or progress["identity"] != self._identity:
            return False
        sizes = progress["sizes"]
        assert isinstance(sizes, dict)
        found = {path.name: path.stat().st_size for path in self.files.glob("*")}
        return self.is_whole or all(found.get(name, -1) >= size for name, size in sizes.items())

    def _former_files(self) -> list[str]:
        return [name for name, _ in outputs.recorded(self._record)]

    def _remove(self, files: Collection[str]) -> None:
        """With the folders that this leaves empty. `require_room` has seen that none of them is the user's."""
        files = [name for name in files if outputs.is_plain_file(self.folder, name)]
        for name in files:
            (self.folder / name).unlink()
        for subfolder in sorted({parent for name in files for parent in Path(name).parents[:-1]}, reverse=True):
            with suppress(OSError):
                (self.folder / subfolder).rmdir()


def _files_in(folder: Path) -> Iterator[str]:
    """Sub-folders come first, each with its hidden marker ahead. So a table is there only if all that it lists is."""
    for root, _, files in sorted(os.walk(folder), key=lambda entry: (entry[0] == str(folder), entry[0])):
        within = Path(root).relative_to(folder)
        for name in sorted(files, key=lambda name: (name != outputs.PREDICTED, name)):
            if not (name.startswith(".") and name.endswith(PARTIAL)):
                yield (within / name).as_posix()
