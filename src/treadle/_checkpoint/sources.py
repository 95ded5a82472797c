"""Finding the weights that a user names: by a label within a run, or by a path."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle._checkpoint import tensorfile
from treadle._checkpoint.store import Checkpoint, Store, check_hash
from treadle._run.confinement import require_confined, require_plain
from treadle.errors import RunError, SettingError, nearest

Kept = tuple[Mapping[str, str], Mapping[str, str]]
"""The file of each label, and the hash of each file."""

_IN_CHECKPOINT = {"last": "model.safetensors", "ema": "ema.safetensors"}


def read_weights(source: str | Path, run: Path | None, live: Kept | None = None) -> dict[str, Any]:
    """`live` is what a run in progress has kept, which is ahead of its newest checkpoint."""
    if isinstance(source, str):
        if run and live and source in live[0]:
            return _read_kept(run, source, live)
        path = Path(source).expanduser()
        looks_like_path = ":" not in source[2:] and (path.exists() or path.suffix or path.name != source)
        if source in ("best", *_IN_CHECKPOINT) or not looks_like_path:
            if run is None:
                raise SettingError(f"There are no {source!r} weights yet: fit first, or give the Trainer a run_dir.")
            return _read_label(run, source)
    return _read_path(Path(source).expanduser())


def _read_label(run: Path, label: str | None) -> dict[str, Any]:
    """With no label: the best weights, or the last if there is no best yet."""
    require_confined(run)
    checkpoint = Store(run).newest()
    if checkpoint is None:
        raise RunError(f"{run} holds no checkpoint, so there are no weights to load.")
    manifest = checkpoint.manifest
    label = label or ("best" if "best" in manifest["kept"] else "last")
    if label not in _IN_CHECKPOINT:
        return _read_kept(run, label, (manifest["kept"], manifest["weights"]))
    if _IN_CHECKPOINT[label] not in manifest["files"]:
        raise SettingError(f"{run} kept no average of its weights. Train with ema=0.999, say, to get one.")
    return tensorfile.read(checkpoint.path / _IN_CHECKPOINT[label])


def _read_kept(run: Path, label: str, kept: Kept) -> dict[str, Any]:
    files, hashes = kept
    if label not in files:
        known = ", ".join(map(repr, ["last", *files]))
        raise SettingError(f"{run} has no weights called {label!r}.{nearest(label, files)} It has {known}.")
    path = Store(run).weights / files[label]
    check_hash(path, hashes[files[label]])
    return tensorfile.read(path)


def _read_path(path: Path) -> dict[str, Any]:
    if (path / "manifest.json").exists():
        require_plain(path.iterdir())
        return tensorfile.read(Checkpoint.verified(path).path / "model.safetensors")
    if path.is_dir():
        return _read_label(path, None)
    if not path.exists():
        raise RunError(f"There are no weights at {path}: no such file or folder.")
    if path.suffix in (".pt", ".pth", ".ckpt", ".bin", ".pkl"):
        raise RunError(f"{path} is a pickle, which Treadle never opens. Save it with safetensors.torch.save_model.")
    return tensorfile.read(path)
