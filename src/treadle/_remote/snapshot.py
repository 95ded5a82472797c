"""A snapshot of a working folder, which stays whole while the run writes on and deletes its old checkpoints.

It takes no lock, so the loop never waits for it. A save's files are hard links, which cost no space until the run
deletes their first names. Logs only grow, so their sizes are enough.
"""

import os
import shutil
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from treadle._checkpoint.manifest import (
    MANIFEST_FILE,
    PIN_FILE,
    DamagedCheckpointError,
    frozen_hashes,
    read_manifest,
    read_weights_index,
)
from treadle._checkpoint.store import CheckpointStore, is_pinned
from treadle._remote.download import file_hash, link_or_copy
from treadle._remote.index import SAVE_FOLDERS, WEIGHTS_INDEX, Index, belongs_in_store, manifest_of
from treadle._run import names
from treadle._run.files import PARTIAL, size_and_time
from treadle._run.inventory import Inventory

_LOGS = ("log.txt", "steps.jsonl", "timing.jsonl", names.INVENTORY)
_NOT_UPLOADED = ("wandb", ".wandb", *SAVE_FOLDERS)


class LocalSave(NamedTuple):
    hashes: dict[str, str]
    """The SHA-256 of each of its files, with its manifest last."""
    pinned: bool


class Snapshot:
    """What the working folder holds for the store. Raises `OSError` or `RunError` if it changed too fast to be taken.

    Args:
        outbox: an empty folder on the same disk, for the links and the copies.
        index: what the store has.
        stored: the name and hash of each file that needs no upload.
        stamps: the size and time that each file had when it was last uploaded.
        incomplete: the saves of the index that have lost objects.
    """

    def __init__(
        self,
        folder: Path,
        outbox: Path,
        index: Index,
        stored: Container[tuple[str, str]],
        stamps: Mapping[str, tuple[int, int]],
        incomplete: Container[str],
    ) -> None:
        self.outbox = outbox
        self._folder = folder
        self._stored = stored
        self.stamps: dict[str, tuple[int, int]] = {}
        """The size and time of each file that belongs to no save. Those that have changed are in the outbox."""
        self.saves: dict[str, LocalSave] = {}
        """The newest checkpoint, the index of weights, and the older checkpoints that are due in the store."""

        # The order matters: `run.json` must not be ahead of the checkpoint, and the logs must not be behind it.
        for name in files_in(folder, skip=_NOT_UPLOADED):
            if not is_log(name):
                self._add_file(name, stamps.get(name))
        checkpoints = CheckpointStore(folder).list_checkpoints()
        self.checkpoints = [f"checkpoints/{path.name}" for path in checkpoints]
        for name, path in zip(self.checkpoints, checkpoints, strict=True):
            if path == checkpoints[-1]:
                self._add_save(name)
            elif name in incomplete or (is_pinned(path) and not is_pinned_in(index, path)):
                with suppress(DamagedCheckpointError):
                    self._add_save(name)
        if (folder / WEIGHTS_INDEX).exists():
            self._add_save(WEIGHTS_INDEX)
        self.inventory = Inventory(folder)
        self.stamps |= {name: size_and_time(folder / name) for name in files_in(folder, _NOT_UPLOADED) if is_log(name)}
        if not {names.METADATA, names.INVENTORY} <= self.stamps.keys():
            raise FileNotFoundError(f"{folder.parent} has lost the run's files")

    def _add_file(self, name: str, last_stamp: tuple[int, int] | None) -> None:
        with suppress(FileNotFoundError):
            stamp = size_and_time(self._folder / name)
            if stamp != last_stamp:
                (self.outbox / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._folder / name, self.outbox / name)
            self.stamps[name] = stamp

    def _add_save(self, name: str) -> None:
        path = self._folder / name
        manifest_name = manifest_of(name)
        self._link(manifest_name)
        if name == WEIGHTS_INDEX:
            manifest = read_weights_index(self.outbox / name)
            hashes = {}
        else:
            manifest = read_manifest(self.outbox / name)
            hashes = {f"{name}/{file}": sha256 for file, sha256 in manifest["files"].items()}
            for file in files_in(path, skip=[PIN_FILE]):  # the user's own
                if f"{name}/{file}" not in (*hashes, manifest_name):
                    hashes[f"{name}/{file}"] = file_hash(path / file)
        manifest_hash = file_hash(self.outbox / manifest_name)
        hashes |= files_named_by(manifest)
        for file, sha256 in list(hashes.items()):
            try:
                if (file, sha256) not in self._stored:
                    self._link(file)
            except FileNotFoundError:
                if not file.startswith("weights/"):
                    raise
                del hashes[file]  # the user has deleted them, unless the check below fails
        pinned = is_pinned(path)
        if file_hash(self._folder / manifest_name) != manifest_hash:
            raise FileNotFoundError(f"{path} was replaced")
        self.saves[name] = LocalSave(hashes | {manifest_name: manifest_hash}, pinned)

    def _link(self, name: str) -> None:
        target = self.outbox / name
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(self._folder / name, target)


def files_named_by(manifest: Mapping[str, Any]) -> dict[str, str]:
    """Return the hash of each file that a manifest names outside its own folder, by its path from the run."""
    weights = {f"weights/{name}": sha256 for name, sha256 in manifest["weights"].items()}
    frozen = frozen_hashes(manifest, manifest.get("frozen", {}))
    return weights | {f"frozen/{sha256}.safetensors": sha256 for sha256 in frozen}


def is_pinned_in(index: Index, checkpoint: Path) -> bool:
    """Return whether the store has this very checkpoint, pinned. A step is saved twice if settings change there."""
    name = f"checkpoints/{checkpoint.name}"
    save = index.saves.get(name)
    manifest = save.files.get(manifest_of(name)) if save and save.pinned else None
    with suppress(FileNotFoundError):
        return manifest is not None and manifest.sha256 == file_hash(checkpoint / MANIFEST_FILE)
    return False


def is_log(name: str) -> bool:
    return name in _LOGS or (name.startswith("tensorboard/") and name.endswith(names.EVENTS))


def files_in(folder: Path, skip: Container[str], prefix: str = "") -> Iterator[str]:
    """Yield the names of the complete regular files, without following links."""
    with os.scandir(folder) as scan:
        entries = list(scan)
    for entry in entries:
        name = prefix + entry.name
        if name in skip or name.endswith(PARTIAL) or not belongs_in_store(name):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from files_in(Path(entry), skip, f"{name}/")
        elif entry.is_file(follow_symlinks=False):
            yield name
