"""Putting a snapshot into the store: first its files, then the index, and only then deleting what that replaces."""

import hashlib
import shutil
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from treadle._checkpoint.manifest import DamagedCheckpointError, require_hash
from treadle._checkpoint.store import is_pinned
from treadle._remote import index as indexes
from treadle._remote.download import file_hash
from treadle._remote.index import STATE_FOLDER, WEIGHTS_INDEX, Index, Piece, Save, StoredFile, position
from treadle._remote.lease import Lease
from treadle._remote.location import home_of, working_folder
from treadle._remote.log_pieces import extend_pieces, matching_pieces
from treadle._remote.snapshot import LocalSave, Snapshot, is_log, is_pinned_in
from treadle._remote.store import Store
from treadle._remote.working_folder import FolderState
from treadle._run import names

COPIED_FILES = (names.METADATA, "history.csv", "scores.json", names.REPORT)
"""They are also kept under their own names, for people and other programs. So are the logs, when a session ends."""
_CHECKPOINTS_TO_KEEP = 2


class ClosedError(Exception):
    """The run was closed while an upload was under way."""


class Publisher:
    """Brings the store from one index to the next. A step that has failed can be repeated, and repeats no upload."""

    def __init__(self, store: Store, lease: Lease, state: FolderState, index: Index) -> None:
        self.index = index
        self.is_closed = threading.Event()
        self.last_progress = time.monotonic()
        self.bytes_in_flight = 0
        self._store = store
        self._lease = lease
        self._state = state
        self._folder = working_folder(store.url)
        self._home = home_of(store.url)
        self._outboxes = self._home / "outbox"
        shutil.rmtree(self._outboxes, ignore_errors=True)
        present = self._list_objects()
        self._missing = {key for key in index.object_keys() if indexes.is_tagged(key)} - present
        """What somebody has deleted from the store. It is uploaded again if the working folder has it."""
        self._stored = self._intact_files_of_saves()
        self._files = {name: file for name, file in index.files.items() if self._is_intact(file)}
        """The last upload of each file that belongs to no save."""
        self._stamps: dict[str, tuple[int, int]] = {}
        self._logs: dict[str, list[Piece]] = {}
        """The pieces that each log is known to begin with."""
        self._copies: dict[str, StoredFile] = {}
        self._has_scores_copy = "scores.json" in index.files
        self._keys = present
        """All that may be in the store, with what earlier writers have left half uploaded."""
        self._index_name: str | None = None
        self._is_index_in_doubt = False
        self._needs_pruning = False

    def distrust_logs(self) -> None:
        """Call this when the logs may have been cut back."""
        self._logs = {}
        self._stamps = {}

    def take_snapshot(self) -> Snapshot:
        saves = self.index.saves
        incomplete = [name for name, save in saves.items() if not all(map(self._is_intact, save.files.values()))]
        outbox = self._new_outbox()
        try:
            return Snapshot(self._folder, outbox, self.index, self._stored, self._stamps, incomplete)
        except BaseException:
            shutil.rmtree(outbox, ignore_errors=True)
            raise

    def publish(self, snapshot: Snapshot) -> None:
        """Upload what the store lacks of the snapshot, and write the index."""
        self._lease.check()
        saves = {name: save for name, save in self.index.saves.items() if self._still_counts(name, snapshot)}
        for name, save in snapshot.saves.items():
            try:
                saves[name] = self._upload_save(save, snapshot)
            except DamagedCheckpointError:
                if name not in snapshot.checkpoints[:-1]:  # an old one must not hold the new ones up
                    raise
        unpinned = [name for name in Index(saves=saves).checkpoints if not saves[name].pinned]
        for name in unpinned[:-_CHECKPOINTS_TO_KEEP]:
            del saves[name]
        files = {name: file for name, file in self.index.files.items() if self._was_lost(name, snapshot)}
        for name, stamp in snapshot.stamps.items():
            if stamp != self._stamps.get(name):
                self._files[name] = self._upload_file(name, snapshot)
                self._stamps[name] = stamp
            files[name] = self._files[name]
        if self._is_index_in_doubt or (saves, files) != (self.index.saves, self.index.files):
            self.commit(saves, files)

    def commit(self, saves: dict[str, Save], files: dict[str, StoredFile]) -> None:
        """Write an index. Once this returns, any later writer starts from it."""
        self._lease.check()
        self._require_open()  # the store may have taken long to answer
        state = self._state
        state.generation += 1
        state.write(self._home)
        index = Index(lineage=state.lineage, generation=state.generation, saves=saves, files=files)
        name = indexes.index_name(self._lease.claim, state.generation)
        self._is_index_in_doubt = True  # a write that fails may still have arrived
        self._store.write(f"{STATE_FOLDER}/{name}", index.model_dump_json().encode())
        self._lease.check()
        self._is_index_in_doubt = False
        self.index = index
        self._index_name = name
        self._needs_pruning = True
        self._files = dict(files)
        self._stamps = {name: stamp for name, stamp in self._stamps.items() if name in files}
        self._logs = {name: list(files[name].pieces) for name in self._logs if name in self._stamps}
        self.last_progress = time.monotonic()

    def tidy(self, *, with_logs: bool) -> None:
        """After `publish`: free the local disk, delete what the index has replaced, and renew the plain copies."""
        self._evict_pinned()
        if self._needs_pruning:
            self._prune()
            self._needs_pruning = False
        logs = [name for name in self.index.files if is_log(name) and name != names.INVENTORY] if with_logs else []
        for name in (*COPIED_FILES, *logs):
            file = self.index.files.get(name)
            if file and file != self._copies.get(name) and self._index_name:
                self._upload_copy(name)
                self._copies[name] = file
        if self._has_scores_copy and "scores.json" not in self.index.files:
            self._lease.check()
            self._store.delete("scores.json")
            self._copies.pop("scores.json", None)
        self._has_scores_copy = "scores.json" in self.index.files

    def _still_counts(self, save: str, snapshot: Snapshot) -> bool:
        """A save of the store's stays unless the run has gone back behind it, or has begun afresh."""
        if snapshot.inventory.is_listed(self._folder / save):
            return True
        if save == WEIGHTS_INDEX or not snapshot.checkpoints:
            return False
        return position(save) <= position(snapshot.checkpoints[-1])

    def _was_lost(self, name: str, snapshot: Snapshot) -> bool:
        """Return whether a file has left the working folder, although the run has not deleted it."""
        return name not in snapshot.stamps and (is_log(name) or snapshot.inventory.is_listed(self._folder / name))

    def _upload_save(self, save: LocalSave, snapshot: Snapshot) -> Save:
        tag = indexes.new_tag()
        for name, sha256 in save.hashes.items():
            if (name, sha256) not in self._stored:
                path = snapshot.outbox / name
                require_hash(path, sha256)
                piece = self._upload_piece(path, indexes.key_for(name, tag), sha256)
                self._stored[name, sha256] = StoredFile(pieces=[piece])
        return Save(
            files={name: self._stored[name, sha256] for name, sha256 in save.hashes.items()}, pinned=save.pinned
        )

    def _upload_file(self, name: str, snapshot: Snapshot) -> StoredFile:
        size, nanoseconds = snapshot.stamps[name]
        previous = self._files.get(name, StoredFile(pieces=[]))
        if is_log(name):
            pieces = self._upload_log(name, size, previous)
        else:
            sha256 = file_hash(snapshot.outbox / name)
            if sha256 == previous.sha256:
                return previous
            pieces = [self._upload_piece(snapshot.outbox / name, indexes.loose_key_for(name), sha256)]
        return StoredFile(pieces=pieces, modified=max(nanoseconds // 10**9, 0))

    def _upload_log(self, name: str, size: int, previous: StoredFile) -> list[Piece]:
        def write(content: bytes) -> Piece:
            self._require_open()
            key = indexes.loose_key_for(name)
            self._keys.add(key)
            self._store.write(key, content)
            self.last_progress = time.monotonic()
            return Piece(key=key, size=len(content), sha256=hashlib.sha256(content).hexdigest())

        path = self._folder / name
        if name not in self._logs or sum(piece.size for piece in self._logs[name]) > size:
            self._logs[name] = matching_pieces(path, previous.pieces)
        extend_pieces(path, size, self._logs[name], write)
        return list(self._logs[name])

    def _upload_copy(self, name: str) -> None:
        """Copies are written over, so a displaced writer may leave an old one. Treadle never reads them."""
        outbox = self._new_outbox()
        try:
            with suppress(FileNotFoundError):
                copy = Path(shutil.copy(self._folder / name, outbox))
                self._lease.check()
                self._upload(copy, name, copy.stat().st_size)
        finally:
            shutil.rmtree(outbox, ignore_errors=True)

    def _upload_piece(self, path: Path, key: str, sha256: str) -> Piece:
        size = path.stat().st_size
        self._keys.add(key)
        self._upload(path, key, size)
        return Piece(key=key, size=size, sha256=sha256)

    def _upload(self, path: Path, key: str, size: int) -> None:
        self._require_open()
        self.bytes_in_flight = size
        try:
            self._store.upload(path, key)
        finally:
            self.bytes_in_flight = 0
        self.last_progress = time.monotonic()

    def _prune(self) -> None:
        """Delete the objects that the index does not name. All were known before the check: none is a successor's."""
        state_names = self._lease.check()
        current = (self._index_name, f"{self._lease.claim}.claim", f"{self._lease.claim}.beat")
        for name in state_names:
            if name not in current and indexes.is_safe_name(name):
                self._store.delete(f"{STATE_FOLDER}/{name}")
        self._stored = self._intact_files_of_saves()
        unused = self._keys - self.index.object_keys()
        for key in sorted(unused, key=lambda key: not key.endswith("/manifest.json")):
            self._require_open()
            if indexes.is_tagged(key) and indexes.is_safe_name(key):
                self._store.delete(key)
            self._keys.remove(key)

    def _evict_pinned(self) -> None:
        """Delete the older pinned checkpoints from the working folder, now that the store has them."""
        local = sorted(names.matching(self._folder, "checkpoints/step-*", names.CHECKPOINT))
        for path in local[:-_CHECKPOINTS_TO_KEEP]:
            if is_pinned(path) and is_pinned_in(self.index, path):
                self._require_open()
                outbox = self._new_outbox()
                with suppress(OSError):
                    path.rename(outbox / path.name)
                shutil.rmtree(outbox, ignore_errors=True)

    def _list_objects(self) -> set[str]:
        return {key for folder in (*indexes.SAVE_FOLDERS, indexes.FILES_FOLDER) for key in self._store.list_all(folder)}

    def _intact_files_of_saves(self) -> dict[tuple[str, str], StoredFile]:
        """Return the files that need no upload, by their names and hashes."""
        files = (item for save in self.index.saves.values() for item in save.files.items())
        return {(name, file.sha256): file for name, file in files if file.sha256 and self._is_intact(file)}

    def _is_intact(self, file: StoredFile) -> bool:
        return self._missing.isdisjoint(piece.key for piece in file.pieces)

    def _new_outbox(self) -> Path:
        self._outboxes.mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self._outboxes))

    def _require_open(self) -> None:
        if self.is_closed.is_set():
            raise ClosedError
        if self._lease.lost:
            raise self._lease.lost
