"""A checkpoint's `manifest.json`: its step, the hash of each of its files, and a hash of the manifest itself."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typing_extensions import TypedDict

from treadle._run import names
from treadle._run.metadata import require_known_format
from treadle._run.reading import parse_json, read_bytes
from treadle._run.validation import Count, name_matching, require_keys, validate
from treadle.errors import RunError

MANIFEST_FILE = "manifest.json"
MODEL_FILE = "model.safetensors"
EMA_FILE = "ema.safetensors"
STATE_FILE = "state.safetensors"

# A name in a manifest is never a path out of its folder.
_PartName = Annotated[str, name_matching(re.compile(r"[a-z]+\.safetensors"))]
_WeightsName = Annotated[str, name_matching(names.WEIGHTS)]


class DamagedCheckpointError(RunError):
    """A file of a checkpoint is missing, unreadable or not as it was written."""


class _SelfHashed(TypedDict):
    sha256: str


class _BestValue(TypedDict):
    epoch: Count


class _Manifest(TypedDict):
    """The entries of a manifest that readers rely on. The file holds more."""

    format: Count
    step: Count
    files: dict[_PartName, str]
    """The SHA-256 of each file in the checkpoint's folder."""
    kept: dict[str, _WeightsName]
    """The file in `weights/` of each label, such as `best val/loss`."""
    weights: dict[_WeightsName, str]
    """The SHA-256 of each of those files."""
    infinite: list[str] | None
    """The model's tensors that were not finite from the start."""
    best: dict[str, _BestValue]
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
    with _reported_as_damage():
        content = read_bytes(path)
        manifest = parse_json(content, path)
        validate(manifest, _SelfHashed, path)
    del manifest["sha256"]
    if encode_manifest(manifest) != content:
        raise _wrong_hash(path)
    require_known_format(manifest, path)
    with _reported_as_damage():
        validate(manifest, _Manifest, path)
        require_keys(manifest["files"], [MODEL_FILE], path, "files")
        require_keys(manifest["weights"], manifest["kept"].values(), path, "weights")
    return manifest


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


def _wrong_hash(path: Path) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{path} is damaged: its hash is not the one that was saved with it.")


@contextmanager
def _reported_as_damage() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise DamagedCheckpointError(str(error)) from None
