"""Reading the weights that a user names: by a label such as `best`, `last` or `ema`, or by a path."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from treadle._checkpoint import tensorfile
from treadle._checkpoint.manifest import EMA_FILE, MANIFEST_FILE, MODEL_FILE, STATE_FILE, require_hash
from treadle._checkpoint.store import Checkpoint, CheckpointStore
from treadle._run.confinement import require_confined, require_no_links
from treadle.errors import RunError, SettingError, did_you_mean

EXTRAS_SUFFIX = " (extras)"
"""Ends the label of the file that holds what belongs to some kept weights, and is not in the model's `state_dict`."""

KeptWeightsIndex = tuple[Mapping[str, str], Mapping[str, str]]
"""The file of each label, and the hash of each file."""

# These labels name a file of the newest checkpoint. All others name one in `weights/`.
_CHECKPOINT_FILE_OF_LABEL = {"last": MODEL_FILE, "ema": EMA_FILE}
_PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".pkl")


class StoredWeights(NamedTuple):
    """Weights as they were read from a run or a file."""

    weights: dict[str, Any]
    """The model's `state_dict`."""
    extras: dict[str, Any]
    """What else training had changed by then, such as a learned temperature outside the model."""
    has_all_extras: bool = True
    """Whether whatever `extras` lacks was as the script had made it. A bare file says nothing of that."""


def read_weights(source: str | Path, run: Path | None) -> dict[str, Any]:
    """Return only the `state_dict` of `read_weights_and_extras`."""
    return read_weights_and_extras(source, run).weights


def read_weights_and_extras(
    source: str | Path, run: Path | None, live: KeptWeightsIndex | None = None
) -> StoredWeights:
    """Read weights and their extras.

    Args:
        source: a label, or the path of a run, a checkpoint or a safetensors file.
        run: the run in which a label is looked up.
        live: what a run in progress has kept, which is ahead of its newest checkpoint.
    """
    if isinstance(source, str):
        if run and live:
            live_files, _ = live
            if source in live_files:
                return _read_kept(run, source, live)
        if _is_label(source):
            if run is None:
                raise SettingError(f"There are no {source!r} weights yet: fit first, or give the Trainer a run_dir.")
            return _read_label(run, source)
    return _read_path(Path(source).expanduser())


def _is_label(source: str) -> bool:
    path = Path(source).expanduser()
    has_colon = ":" in source[2:]  # but for that of a Windows drive
    looks_like_path = not has_colon and (path.exists() or path.suffix or path.name != source)
    return source in ("best", *_CHECKPOINT_FILE_OF_LABEL) or not looks_like_path


def _read_label(run: Path, label: str | None) -> StoredWeights:
    """With no label, read the best weights, or the last if there is no best yet."""
    require_confined(run)
    checkpoint = CheckpointStore(run).newest()
    if checkpoint is None:
        raise RunError(f"{run} holds no checkpoint, so there are no weights to load.")
    manifest = checkpoint.manifest
    if not label:
        label = "best" if "best" in manifest["kept"] else "last"
    if label not in _CHECKPOINT_FILE_OF_LABEL:
        return _read_kept(run, label, (manifest["kept"], manifest["weights"]))
    if _CHECKPOINT_FILE_OF_LABEL[label] not in manifest["files"]:
        raise SettingError(f"{run} kept no EMA of its weights. Train with ema=0.999, say, to get one.")
    return _read_checkpoint(checkpoint, label)


def _read_checkpoint(checkpoint: Checkpoint, label: str) -> StoredWeights:
    extras = None
    if STATE_FILE in checkpoint.manifest["files"]:
        extras = tensorfile.read(checkpoint.path / STATE_FILE, f"extras of {label}")
    weights = tensorfile.read(checkpoint.path / _CHECKPOINT_FILE_OF_LABEL[label])
    return StoredWeights(weights, extras or {}, has_all_extras=extras is not None)


def _read_kept(run: Path, label: str, index: KeptWeightsIndex) -> StoredWeights:
    files, hashes = index
    labels = [name for name in files if not name.endswith(EXTRAS_SUFFIX)]
    if label not in labels:
        known = ", ".join(map(repr, ["last", *labels]))
        raise SettingError(f"{run} has no weights called {label!r}.{did_you_mean(label, labels)} It has {known}.")

    def read_verified(name: str) -> dict[str, Any]:
        path = CheckpointStore(run).weights / name
        require_hash(path, hashes[name])
        return tensorfile.read(path)

    weights = read_verified(files[label])
    extras = read_verified(files[label + EXTRAS_SUFFIX]) if label + EXTRAS_SUFFIX in files else {}
    return StoredWeights(weights, extras)


def _read_path(path: Path) -> StoredWeights:
    if (path / MANIFEST_FILE).exists():
        require_no_links(path.iterdir())
        return _read_checkpoint(Checkpoint.verified(path), "last")
    if path.is_dir():
        return _read_label(path, None)
    if not path.exists():
        raise RunError(f"There are no weights at {path}: no such file or folder.")
    if path.suffix in _PICKLE_SUFFIXES:
        raise RunError(f"{path} is a pickle, which Treadle never opens. Save it with safetensors.torch.save_model.")
    return StoredWeights(tensorfile.read(path), {}, has_all_extras=False)
