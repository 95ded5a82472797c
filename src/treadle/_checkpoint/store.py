"""Checkpoints and kept weights on the disk: how they are committed, verified and pruned.

`checkpoints/step-N/` holds a few `.safetensors` files and a manifest of their hashes. The manifest also names the
files in `weights/` that the run had kept by then, such as its best. Whatever else lies in the two folders is the
user's: the run's inventory tells them apart.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from treadle._run import names
from treadle._run.files import PARTIAL, make_folder, rename, replacing, sync_file, sync_folder, writing
from treadle._run.guards import require_still_ours
from treadle._run.inventory import Inventory, inventory_of
from treadle._run.metadata import FORMAT, check_format
from treadle._run.reading import COUNT, parse_json, read_whole, shaped
from treadle.errors import RunError, warn

Write = Callable[[IO[bytes]], str]
"""Writes a file's content and gives its SHA-256."""

_KEEP = 2
_WEIGHTS = names.WEIGHTS
_HALF_DONE = re.compile(rf"\.(old-)?({names.CHECKPOINT.pattern}|{_WEIGHTS.pattern}){re.escape(PARTIAL)}")
_PART = re.compile(r"[a-z]+\.safetensors")
_SHAPE = {
    "format": COUNT,
    "step": COUNT,
    "files": {"model.safetensors": str, "*": str},
    "kept": {"*": _WEIGHTS},
    "weights": {"*": str},
    "infinite": ([str], None),
    "best": {"*": {"epoch": COUNT}},
    "logs": {"*": COUNT},
}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @classmethod
    def verified(cls, path: Path) -> "Checkpoint":
        manifest = _read_manifest(path)
        for name, expected in manifest["files"].items():
            check_hash(path / name, expected)
        return cls(path, manifest)


class _Damaged(RunError):
    pass


class CheckpointStore:
    def __init__(self, run: Path) -> None:
        self._run = run
        self.checkpoints = run / "checkpoints"
        self.weights = run / "weights"
        self._written: dict[Path, tuple[int, int]] = {}
        """The size and time of each weights file that this process wrote, which spares hashing it before it goes."""

    def own_checkpoints(self) -> list[Path]:
        """The oldest first, and not yet verified."""
        # A folder of bare checkpoints can be read from. No run starts in one.
        return self._of_this_run(inventory_of(self._run)) if names.is_run(self._run) else self._listed()

    def newest(self) -> Checkpoint | None:
        """The run's newest checkpoint that verifies. It is an error if there are some, and none does."""
        paths = self.own_checkpoints()
        for path in reversed(paths):
            try:
                return Checkpoint.verified(path)
            except _Damaged as damage:
                warn(f"{damage} Falling back to the checkpoint before it.")
        if paths:
            raise RunError(f"Every checkpoint in {self.checkpoints} is damaged. Move that folder away to start afresh.")
        if foreign := self._listed():
            raise RunError(
                f"{foreign[-1]} was not written by a run in {self._run}, and there is no checkpoint that was. Move it "
                f"away to start afresh. To use its weights, name it in full: trainer.load({str(foreign[-1])!r}), or "
                f"init_from={foreign[-1]}."
            )
        return None

    def clear_after(self, checkpoint: Checkpoint | None) -> None:
        """Remove what a kill left half written, and set aside the damaged checkpoints that `newest` passed over."""
        inventory = inventory_of(self._run)
        with writing(self.checkpoints):
            for folder in (self.checkpoints, self.weights):
                for path in names.matching(folder, f".*{PARTIAL}", _HALF_DONE):
                    _remove(path)
            for path in self._of_this_run(inventory):
                if checkpoint and _age(path) > _age(checkpoint.path) and inventory.lists(path):
                    places = names.numbered(path.with_name(f"damaged-{path.name}"))
                    rename(path, next(place for place in places if not place.exists()))
                    inventory.note_removed(path)

    def free_weights_name(self, step: int, *, ema: bool, taken: Collection[str] = ()) -> str:
        """A name for this step's weights that is not among `taken`, and not that of a file of the user's."""
        inventory = inventory_of(self._run)
        choices = names.numbered(self.weights / weights_name(step, ema=ema))
        return next(path.name for path in choices if path.name not in taken and not inventory.is_foreign(path))

    def write_weights(self, name: str, write: Write) -> str:
        inventory = inventory_of(self._run)
        path = self.weights / name
        names.refuse_to_overwrite(self._run, [path] if inventory.is_foreign(path) else [])
        make_folder(self.weights)
        with replacing(path) as file:
            sha256 = write(file)
            inventory.add(path, sha256)
        with writing(path):
            self._written[path] = _stamp(path)
        return sha256

    def commit(self, step: int, files: Mapping[str, Write], fields: Mapping[str, Any]) -> None:
        inventory = inventory_of(self._run)
        target = self._place_for(step, inventory)
        partial = target.with_name(f".{target.name}{PARTIAL}")
        with writing(target):
            try:
                require_still_ours(partial)
                partial.mkdir(parents=True)
                hashes = {name: _write_part(partial / name, write) for name, write in files.items()}
                manifest = _sealed({"format": FORMAT, "layout": "whole", "step": step, "files": hashes, **fields})
                _write_part(partial / "manifest.json", lambda file: str(file.write(manifest)))
                sync_folder(partial)
                for name in names.RESULTS:  # the run has gone on, so they no longer describe it
                    inventory.remove(self._run / name)
                inventory.add(target, hashes["model.safetensors"])
                replaced = _retire(target)  # a step is saved twice when the run's settings change there
                rename(partial, target)
                sync_folder(self.checkpoints)
                _remove(replaced)
            finally:
                with suppress(OSError, RunError):
                    _remove(partial)

    def prune(self, wanted: Iterable[str], *, keep: int = _KEEP) -> None:
        """Keep the newest checkpoints, the weights that they name, the `wanted` weights, and all that is the user's."""
        inventory = inventory_of(self._run)
        with writing(self.checkpoints):
            for path in self._of_this_run(inventory)[: -keep or None]:
                if _is_removable(path, inventory):
                    _remove(_retire(path))
                    inventory.note_removed(path)
            named = set(wanted)
            for path in self._of_this_run(inventory):
                try:
                    named.update(_read_manifest(path)["weights"])
                except _Damaged:
                    return  # there is no telling what it names
            for path in names.matching(self.weights, "step-*", _WEIGHTS):
                if path.name in named:
                    continue
                if self._written.pop(path, None) == _stamp(path):
                    _remove(path)
                    inventory.note_removed(path)
                else:
                    inventory.remove(path)

    def remove_all(self) -> None:
        """Remove the run's checkpoints and weights, and their folders unless the user has something in them."""
        self.clear_after(None)
        self.prune([], keep=0)
        for folder in (self.checkpoints, self.weights):
            require_still_ours(folder)
            with suppress(OSError):
                folder.rmdir()

    def _listed(self) -> list[Path]:
        """All that is named like a checkpoint, the oldest first."""
        return sorted(names.matching(self.checkpoints, "step-*", names.CHECKPOINT), key=_age)

    def _of_this_run(self, inventory: Inventory) -> list[Path]:
        """With the damaged ones, and any that was pruned and that the user has put back."""
        return [path for path in self._listed() if _is_of_run(path, inventory)]

    def _place_for(self, step: int, inventory: Inventory) -> Path:
        """It takes the place of the run's last checkpoint of this step, or else sorts after it."""
        newest = max(self._of_this_run(inventory), key=_age, default=None)

        def is_usable(path: Path) -> bool:
            if newest and _age(newest)[0] == step and _age(path) < _age(newest):
                return False
            return not path.exists() or (_is_of_run(path, inventory) and _is_removable(path, inventory))

        return next(filter(is_usable, names.numbered(self.checkpoints / f"step-{step:010d}")))


def _age(checkpoint: Path) -> tuple[int, int]:
    """Its step, and its count among those of that step."""
    match = names.CHECKPOINT.fullmatch(checkpoint.name)
    assert match is not None
    return int(match["step"]), int(match["count"] or 1)


def _is_of_run(checkpoint: Path, inventory: Inventory) -> bool:
    """Another run's may have been copied in under the same name, so the hash of its model must be known too."""
    if not inventory.ever_wrote(checkpoint):
        return False
    try:
        return inventory.ever_wrote(checkpoint, _read_manifest(checkpoint)["files"]["model.safetensors"])
    except _Damaged:
        return inventory.lists(checkpoint)


def _is_removable(checkpoint: Path, inventory: Inventory) -> bool:
    """One of the run's checkpoints stays whole if the user has put it back, or has put anything into it."""
    try:
        parts = _read_manifest(checkpoint)["files"].keys()
    except _Damaged:
        parts = {"model.safetensors", "ema.safetensors", "state.safetensors"}
    if not inventory.lists(checkpoint) or not checkpoint.is_dir():
        return False
    return {path.name for path in checkpoint.iterdir()} <= {*parts, "manifest.json"}


def _write_part(path: Path, write: Write) -> str:
    require_still_ours(path)
    with path.open("xb") as file:
        sha256 = write(file)
        sync_file(file)
    return sha256


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def weights_name(step: int, *, ema: bool) -> str:
    return f"step-{step:010d}{'-ema' if ema else ''}.safetensors"


def check_hash(path: Path, expected: str) -> None:
    try:
        with path.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
    except FileNotFoundError:
        raise _Damaged(f"{path} is missing.") from None
    except OSError as error:
        raise _Damaged(f"{path} cannot be read: {error.strerror}.") from None
    if found != expected:
        raise _Damaged(f"{path} is damaged: its hash is not the one that was saved with it.")


def _sealed(manifest: Mapping[str, Any]) -> bytes:
    """The manifest with its own hash, in the one spelling that counts as undamaged."""
    seal = hashlib.sha256(json.dumps(manifest).encode()).hexdigest()
    return json.dumps({**manifest, "sha256": seal}, indent=2).encode() + b"\n"


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / "manifest.json"
    with _as_damage():
        text = read_whole(path)
        manifest = shaped(parse_json(text, path), {"sha256": str}, path)
    del manifest["sha256"]
    if _sealed(manifest) != text:
        raise _Damaged(f"{path} is damaged: its hash is not the one that was saved with it.")
    check_format(manifest, path)
    with _as_damage():
        shaped(manifest, _SHAPE, path)
        shaped(manifest["weights"], dict.fromkeys(manifest["kept"].values(), str), path, "weights")
        for key, pattern in (("files", _PART), ("weights", _WEIGHTS)):  # a name is never a path out of the folder
            shaped(list(manifest[key]), [pattern], path, key)
    return manifest


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise _Damaged(str(error)) from None


def _retire(path: Path) -> Path:
    """Rename a checkpoint before its removal, so that a kill never leaves part of one under its own name."""
    retired = path.with_name(f".old-{path.name}{PARTIAL}")
    if path.exists():
        rename(path, retired)
    return retired


def _remove(path: Path) -> None:
    require_still_ours(path)
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
