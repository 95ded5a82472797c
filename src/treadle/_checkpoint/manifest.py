"""A checkpoint's `manifest.json`: its step, the hash of each of its files, and a hash of the manifest itself.

A run without checkpoints has an index of its labelled weights instead, which is a manifest with no files of its own.
"""

import hashlib
import json
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path
from typing import IO, Annotated, Any, NotRequired

from typing_extensions import TypedDict

from treadle._run import names
from treadle._run.metadata import require_known_format
from treadle._run.reading import parse_json, read_bytes
from treadle._run.validation import Count, name_matching, require_keys, validate
from treadle.errors import RunError

MANIFEST_FILE = "manifest.json"
STATE_FILE = "state.safetensors"
TRAINABLE = "-trainable"
"""Is in the name of a file of weights that lacks the frozen tensors, so that it cannot pass for a whole model."""
SHARDED = "-sharded"
"""Is in the name of a file of weights that leaves its sharded tensors to the ranks' shard files."""
PIN_FILE = "pinned"
"""An empty file that keeps a checkpoint from being deleted. It comes and goes, so the manifest does not list it."""

EXTRAS_SUFFIX = " (extras)"
"""Ends the label of the file that holds what belongs to some kept weights, and is not in the model's `state_dict`."""

_COPY_BYTES = 1 << 22
_SHARD_NAME = re.compile(r".*-rank(?P<number>\d+)\.safetensors")

# A name in a manifest is never a path out of its folder.
_PartName = Annotated[str, name_matching(re.compile(rf"[a-z]+({TRAINABLE}|{SHARDED})?(-rank\d+)?\.safetensors"))]
_WeightsName = Annotated[str, name_matching(names.WEIGHTS)]
_FrozenHash = Annotated[str, name_matching(names.SHA256)]


class DamagedCheckpointError(RunError):
    """A file of a checkpoint is missing, unreadable or not as it was written."""


class _SelfHashed(TypedDict):
    sha256: str


class _BestValue(TypedDict):
    epoch: Count


class _WeightsIndex(TypedDict):
    """The entries of an index of weights that readers rely on. The file holds more."""

    format: Count
    step: Count
    kept: dict[str, _WeightsName]
    """The file in `weights/` of each label, such as `best val/loss`."""
    weights: dict[_WeightsName, str]
    """The SHA-256 of each of those files, and of their shard files."""
    frozen: NotRequired[dict[str, list[_FrozenHash]]]
    """The files in `frozen/` that hold the rest of each of those, and of each of a checkpoint's own files."""
    best: dict[str, _BestValue]


class _Manifest(_WeightsIndex):
    """What a checkpoint's manifest has besides."""

    files: dict[_PartName, str]
    """The SHA-256 of each file in the checkpoint's folder, shard files included."""
    infinite: list[str] | None
    """The model's tensors that were not finite from the start."""
    logs: dict[str, Count]
    """The size of each log, to which a resume cuts it back."""


def encode_manifest(manifest: Mapping[str, object]) -> bytes:
    """Return the manifest with its own hash added, in the one spelling that counts as undamaged."""
    sha256 = hashlib.sha256(json.dumps(manifest).encode()).hexdigest()
    return json.dumps({**manifest, "sha256": sha256}, indent=2).encode() + b"\n"


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    """Return the manifest in a checkpoint's folder, without its own hash.

    Raises `DamagedCheckpointError`; but for a later format a plain `RunError`, so that no resume falls back past it.
    """
    path = checkpoint / MANIFEST_FILE
    manifest = _read_self_hashed(path, _Manifest)
    with _reported_as_damage():
        require_keys(manifest["files"], [part_file(manifest, "model") or "model.safetensors"], path, "files")
    return manifest


def read_weights_index(path: Path) -> dict[str, Any]:
    """Return the index of weights in this file. It raises as `read_manifest` does."""
    return _read_self_hashed(path, _WeightsIndex)


def _read_self_hashed(path: Path, schema: type[_WeightsIndex]) -> dict[str, Any]:
    with _reported_as_damage():
        content = read_bytes(path)
        manifest = parse_json(content, path)
        validate(manifest, _SelfHashed, path)
    del manifest["sha256"]
    if encode_manifest(manifest) != content:
        raise _wrong_hash(path)
    require_known_format(manifest, path)
    with _reported_as_damage():
        validate(manifest, schema, path)
        require_keys(manifest["weights"], manifest["kept"].values(), path, "weights")
    return manifest


def part_file_names(part: str) -> list[str]:
    """Return the names that the file of a part, such as `model`, may have."""
    return [f"{part}{suffix}.safetensors" for suffix in ("", TRAINABLE, SHARDED)]


def shard_name(name: str, number: int) -> str:
    """Return the name of a shard file that lies beside the file `name`."""
    return f"{name.removesuffix('.safetensors')}-rank{number}.safetensors"


def shard_names(name: str, among: Container[str]) -> list[str]:
    """Return the names of all the shard files of the file `name`. A whole file has none."""
    return list(takewhile(among.__contains__, (shard_name(name, number) for number in count())))


def shard_number(name: str) -> int | None:
    """Return the rank that wrote the file of this name, if it is a shard file."""
    match = _SHARD_NAME.fullmatch(name)
    return int(match["number"]) if match else None


def part_file(manifest: Mapping[str, Any], part: str) -> str | None:
    """Return the name of a part's file in a checkpoint, or None if it has no such part."""
    return next((name for name in part_file_names(part) if name in manifest["files"]), None)


def frozen_hashes(manifest: Mapping[str, Any], file_names: Iterable[str]) -> list[str]:
    """Return the hashes of the frozen files that these files of a manifest need, each once."""
    hashes_by_file = manifest.get("frozen", {})
    return list(dict.fromkeys(sha256 for name in file_names for sha256 in hashes_by_file.get(name, [])))


def require_hash(path: Path, expected: str) -> None:
    """Raise `DamagedCheckpointError` unless the file has this SHA-256."""
    try:
        with path.open("rb") as file:
            actual = hashlib.file_digest(file, "sha256").hexdigest()
    except FileNotFoundError:
        raise DamagedCheckpointError(f"{path} is missing.") from None
    except OSError as error:
        raise DamagedCheckpointError(f"{path} cannot be read: {error.strerror}.") from None
    if actual != expected:
        raise _wrong_hash(path)


def copy_verified(source: Path, expected: str, target: IO[bytes]) -> str:
    """Copy a file into `target`, and return its SHA-256. Raise `DamagedCheckpointError` if that is not `expected`."""
    hasher = hashlib.sha256()
    for piece in _pieces_of(source):
        hasher.update(piece)
        target.write(piece)
    if hasher.hexdigest() != expected:
        raise _wrong_hash(source)
    return expected


def _pieces_of(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            while piece := file.read(_COPY_BYTES):
                yield piece
    except OSError as error:
        raise DamagedCheckpointError(f"{path} cannot be read: {error.strerror}.") from None


def _wrong_hash(path: Path) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{path} is damaged: its hash is not the one that was saved with it.")


@contextmanager
def _reported_as_damage() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise DamagedCheckpointError(str(error)) from None
