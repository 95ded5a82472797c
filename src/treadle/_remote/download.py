"""Downloading a run's files into a local folder, each checked against its hash."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from treadle._checkpoint.manifest import PIN_FILE
from treadle._remote.index import Index, Piece, StoredFile
from treadle._remote.log_pieces import matching_pieces
from treadle._remote.store import MissingObjectError, Store
from treadle._run.files import reporting_write_errors
from treadle.errors import RunError

_PARALLEL_DOWNLOADS = 8


class DamagedObjectError(RunError):
    """An object that the index names is missing, or is not as it was written."""

    file_name = ""
    """The run's file that the object belongs to."""


class Downloader:
    """Fills the new folder `folder`.

    Args:
        spares: returns the local files that may have a file's content already, given its name and its hash.
    """

    def __init__(self, store: Store, folder: Path, spares: Callable[[str, str], Iterable[Path]]) -> None:
        self.folder = folder
        self._store = store
        self._spares = spares

    def fetch(self, files: Mapping[str, StoredFile]) -> dict[str, DamagedObjectError]:
        """Download the files, and return what is wrong with those that are damaged."""

        def damage_of(name: str) -> DamagedObjectError | None:
            try:
                self._fetch_file(name, files[name])
            except DamagedObjectError as error:
                error.file_name = name
                return error
            return None

        pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
        try:
            outcomes = dict(zip(files, pool.map(damage_of, files), strict=True))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return {name: error for name, error in outcomes.items() if error}

    def require(self, files: Mapping[str, StoredFile]) -> None:
        """Download the files, and raise `DamagedObjectError` if one is damaged."""
        for error in self.fetch(files).values():
            raise error

    def mark_if_pinned(self, index: Index, checkpoint: str) -> None:
        if index.saves[checkpoint].pinned:
            with reporting_write_errors(self.folder / checkpoint):
                (self.folder / checkpoint / PIN_FILE).touch()

    def discard(self, save: str) -> None:
        """Remove what was downloaded of a checkpoint that turned out to be damaged."""
        shutil.rmtree(self.folder / save, ignore_errors=True)

    def _fetch_file(self, name: str, file: StoredFile) -> None:
        path = self.folder / name
        with reporting_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() and file.sha256 and file_hash(path) == file.sha256:
                return
            path.unlink(missing_ok=True)
            if file.sha256 and self._link_spare(name, file.sha256, path):
                return
            try:
                if not self._copy_spare(name, file, path):
                    self._download(file, path)
            except DamagedObjectError:
                path.unlink(missing_ok=True)
                raise
            if file.modified:
                os.utime(path, (file.modified, file.modified))

    def _link_spare(self, name: str, sha256: str, path: Path) -> bool:
        """Only tensors are linked: they are large, and nothing changes them in place."""
        for spare in self._spares(name, sha256) if name.endswith(".safetensors") else ():
            with suppress(OSError):
                link_or_copy(spare, path)
                if file_hash(path) == sha256:
                    return True
            path.unlink(missing_ok=True)
        return False

    def _copy_spare(self, name: str, file: StoredFile, path: Path) -> bool:
        """Copy a local file that has the same content, or that as a log begins with it."""
        for spare in self._spares(name, file.sha256 or "none"):
            with suppress(OSError):
                if spare.is_file() and matching_pieces(spare, file.pieces) == file.pieces:
                    shutil.copyfile(spare, path)
                    os.truncate(path, file.size)
                    if matching_pieces(path, file.pieces) == file.pieces:  # a live run may have changed it since
                        return True
            path.unlink(missing_ok=True)
        return False

    def _download(self, file: StoredFile, path: Path) -> None:
        try:
            if len(file.pieces) == 1:
                self._store.download(file.pieces[0].key, path)
                self._require_intact(file.pieces[0], file_hash(path))
                return
            with path.open("xb") as target:
                for piece in file.pieces:
                    content = self._store.read(piece.key)
                    self._require_intact(piece, hashlib.sha256(content).hexdigest())
                    target.write(content)
        except MissingObjectError:
            name = path.relative_to(self.folder).as_posix()
            raise DamagedObjectError(f"{self._store.url}/{name} is missing from the store.") from None

    def _require_intact(self, piece: Piece, sha256: str) -> None:
        if piece.sha256 not in (None, sha256):
            raise DamagedObjectError(
                f"{self._store.url}/{piece.key} is damaged: its hash is not the one that was saved with it."
            )


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def link_or_copy(source: Path, target: Path) -> None:
    """Give a file a second name, which outlasts the first. Where the file system has no hard links, copy it."""
    try:
        target.hardlink_to(source)
    except FileNotFoundError:
        raise
    except OSError:
        shutil.copyfile(source, target)
