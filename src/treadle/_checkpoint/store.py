"""Checkpoints and kept weights on the disk: how they are committed, verified and pruned.

`checkpoints/step-N/` holds a few `.safetensors` files and a manifest of their hashes. The manifest also names the
files in `weights/` that the run had kept by then, such as its best.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from treadle._run.files import PARTIAL, rename, replacing, sync_file, sync_folder, writing
from treadle._run.reading import COUNT, parse_json, read_whole, shaped
from treadle._run.record import FORMAT, check_format
from treadle.errors import RunError, warn

Write = Callable[[IO[bytes]], str]
"""Writes a file's content and gives its SHA-256."""

_KEEP = 2
_CHECKPOINT = re.compile(r"step-\d{10}")
_WEIGHTS = re.compile(r"step-\d{10}(-ema)?(-\d+)?\.safetensors")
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


class Store:
    def __init__(self, run: Path) -> None:
        self.checkpoints, self.weights = run / "checkpoints", run / "weights"

    def newest(self) -> Checkpoint | None:
        """The newest checkpoint that verifies. It is an error if there are some, and none does."""
        paths = self._listed()
        for path in reversed(paths):
            try:
                return Checkpoint.verified(path)
            except _Damaged as damage:
                warn(f"{damage} Falling back to the checkpoint before it.")
        if paths:
            raise RunError(f"Every checkpoint in {self.checkpoints} is damaged. Move that folder away to start afresh.")
        return None

    def clear_after(self, checkpoint: Checkpoint | None) -> None:
        """Remove what a kill left half written, and set aside the damaged checkpoints that `newest` passed over."""
        with writing(self.checkpoints):
            for folder in (self.checkpoints, self.weights):
                for path in folder.glob(f".*{PARTIAL}"):
                    _remove(path)
            for path in self._listed():
                if checkpoint and path.name > checkpoint.path.name:
                    aside = path.with_name(f"damaged-{path.name}")
                    _remove(aside)
                    rename(path, aside)

    def write_weights(self, name: str, write: Write) -> str:
        with writing(self.weights):
            self.weights.mkdir(exist_ok=True)
        with replacing(self.weights / name) as file:
            return write(file)

    def commit(self, step: int, files: Mapping[str, Write], fields: Mapping[str, Any]) -> None:
        target = self.checkpoints / f"step-{step:010d}"
        partial = target.with_name(f".{target.name}{PARTIAL}")
        with writing(target):
            try:
                partial.mkdir(parents=True)
                hashes = {}
                for name, write in files.items():
                    with (partial / name).open("wb") as file:
                        hashes[name] = write(file)
                        sync_file(file)
                with (partial / "manifest.json").open("wb") as file:
                    file.write(_sealed({"format": FORMAT, "layout": "whole", "step": step, "files": hashes, **fields}))
                    sync_file(file)
                sync_folder(partial)
                replaced = _retire(target)  # a step is saved twice when the run's settings change there
                rename(partial, target)
                sync_folder(self.checkpoints)
                _remove(replaced)
            finally:
                shutil.rmtree(partial, ignore_errors=True)

    def prune(self, wanted: Iterable[str]) -> None:
        """Keep the newest checkpoints, the weights that they name, and the `wanted` weights."""
        with writing(self.checkpoints):
            for path in self._listed()[:-_KEEP]:
                _remove(_retire(path))
            named = set(wanted)
            for path in self._listed():
                try:
                    named.update(_read_manifest(path)["weights"])
                except _Damaged:
                    return  # there is no telling what it names
            for path in self.weights.glob("step-*"):
                if _WEIGHTS.fullmatch(path.name) and path.name not in named:
                    path.unlink()

    def _listed(self) -> list[Path]:
        return sorted(path for path in self.checkpoints.glob("step-*") if _CHECKPOINT.fullmatch(path.name))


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
        for key, names in (("files", _PART), ("weights", _WEIGHTS)):  # a name is never a path out of the folder
            shaped(list(manifest[key]), [names], path, key)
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
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
