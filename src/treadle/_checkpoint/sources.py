"""Finding the weights that a user names: by a label within a run, or by a path."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from treadle._checkpoint import tensorfile
from treadle._checkpoint.store import Checkpoint, CheckpointStore, check_hash
from treadle._run.confinement import require_confined, require_plain
from treadle.errors import RunError, SettingError, nearest

EXTRAS = " (extras)"
"""Ends the label of the file that holds what belongs to some kept weights, and is not in the model's `state_dict`."""

Kept = tuple[Mapping[str, str], Mapping[str, str]]
"""The file of each label, and the hash of each file."""

_IN_CHECKPOINT = {"last": "model.safetensors", "ema": "ema.safetensors"}


class StoredWeights(NamedTuple):
    weights: dict[str, Any]
    """The model's `state_dict`."""
    extras: dict[str, Any]
    """What else training had changed by then, such as a learned temperature outside the model."""
    is_whole: bool = True
    """Whether whatever `extras` lacks was as the script had made it. A bare file says nothing of that."""


def read_weights(source: str | Path, run: Path | None) -> dict[str, Any]:
    return read_stored(source, run).weights


def read_stored(source: str | Path, run: Path | None, live: Kept | None = None) -> StoredWeights:
    """`live` is what a run in progress has kept, which is ahead of its newest checkpoint."""
    if isinstance(source, str):
        if run and live and source in live[0]:
            return _read_kept(run, source, live)
        if _is_label(source):
            if run is None:
                raise SettingError(f"There are no {source!r} weights yet: fit first, or give the Trainer a run_dir.")
            return _read_label(run, source)
    return _read_path(Path(source).expanduser())


def _is_label(source: str) -> bool:
    path = Path(source).expanduser()
    looks_like_path = ":" not in source[2:] and (path.exists() or path.suffix or path.name != source)
    return source in ("best", *_IN_CHECKPOINT) or not looks_like_path


def _read_label(run: Path, label: str | None) -> StoredWeights:
    """With no label: the best weights, or the last if there is no best yet."""
    require_confined(run)
    checkpoint = CheckpointStore(run).newest()
    if checkpoint is None:
        raise RunError(f"{run} holds no checkpoint, so there are no weights to load.")
    manifest = checkpoint.manifest
    label = label or ("best" if "best" in manifest["kept"] else "last")
    if label not in _IN_CHECKPOINT:
        return _read_kept(run, label, (manifest["kept"], manifest["weights"]))
    if _IN_CHECKPOINT[label] not in manifest["files"]:
        raise SettingError(f"{run} kept no average of its weights. Train with ema=0.999, say, to get one.")
    return _read_checkpoint(checkpoint, label)


def _read_checkpoint(checkpoint: Checkpoint, label: str) -> StoredWeights:
    has_state = "state.safetensors" in checkpoint.manifest["files"]
    extras = tensorfile.read(checkpoint.path / "state.safetensors", f"extras of {label}") if has_state else None
    return StoredWeights(tensorfile.read(checkpoint.path / _IN_CHECKPOINT[label]), extras or {}, extras is not None)


def _read_kept(run: Path, label: str, kept: Kept) -> StoredWeights:
    files, hashes = kept
    labels = [each for each in files if not each.endswith(EXTRAS)]
    if label not in labels:
        known = ", ".join(map(repr, ["last", *labels]))
        raise SettingError(f"{run} has no weights called {label!r}.{nearest(label, labels)} It has {known}.")

    def read(name: str) -> Any:
        path = CheckpointStore(run).weights / name
        check_hash(path, hashes[name])
        return tensorfile.read(path)

    return StoredWeights(read(files[label]), read(files[label + EXTRAS]) if label + EXTRAS in files else {})


def _read_path(path: Path) -> StoredWeights:
    if (path / "manifest.json").exists():
        require_plain(path.iterdir())
        return _read_checkpoint(Checkpoint.verified(path), "last")
    if path.is_dir():
        return _read_label(path, None)
    if not path.exists():
        raise RunError(f"There are no weights at {path}: no such file or folder.")
    if path.suffix in (".pt", ".pth", ".ckpt", ".bin", ".pkl"):
        raise RunError(f"{path} is a pickle, which Treadle never opens. Save it with safetensors.torch.save_model.")
    return StoredWeights(tensorfile.read(path), {}, is_whole=False)
