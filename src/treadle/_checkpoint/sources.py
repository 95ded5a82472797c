"""Reading the weights or the checkpoint that a user names: by a label such as `best`, `last` or `ema`, or by a path.

With `deferred`, the model's tensors come as `StoredTensor`s, of which a sharded model then reads only its own rows.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from treadle._checkpoint import tensorfile
from treadle._checkpoint.frozen_folder import require_frozen_files
from treadle._checkpoint.hashing import require_hashes
from treadle._checkpoint.manifest import EXTRAS_SUFFIX, STATE_FILE, part_file, require_hash
from treadle._checkpoint.paths import (
    PICKLE_SUFFIXES,
    is_checkpoint,
    missing_path_error,
    no_checkpoint_error,
    require_run_or_checkpoint,
)
from treadle._checkpoint.shard_files import find_shard
from treadle._checkpoint.store import Checkpoint, CheckpointStore
from treadle._run.confinement import require_confined, require_no_links
from treadle._urls import as_url
from treadle.errors import RunError, SettingError, did_you_mean

KeptWeightsIndex = tuple[Mapping[str, str], Mapping[str, str]]
"""The file of each label, and the hash of each file."""

# These labels name a file of the newest checkpoint. All others name one in `weights/`.
_PART_OF_LABEL: dict[str, Literal["model", "ema"]] = {"last": "model", "ema": "ema"}


class StoredWeights(NamedTuple):
    """Weights as they were read from a run or a file."""

    weights: dict[str, Any]
    """The model's `state_dict`."""
    extras: dict[str, Any]
    """What else training had changed by then, such as a learned temperature outside the model."""
    has_all_extras: bool = True
    """Whether whatever `extras` lacks was as the script had made it. A bare file says nothing of that."""


def find_checkpoint(path: str | Path) -> Checkpoint:
    """Return the checkpoint in this folder, or the newest one of this run, with its hashes checked."""
    path = Path(path).expanduser()
    require_run_or_checkpoint(path)
    if is_checkpoint(path):
        return Checkpoint.verified(path)
    checkpoint = CheckpointStore(path).newest()
    if checkpoint is None:
        raise no_checkpoint_error(path)
    return checkpoint


def read_part(checkpoint: Checkpoint, part: Literal["model", "ema"], *, deferred: bool = False) -> dict[str, Any]:
    """Return the whole `state_dict` of a verified checkpoint's model, or of its EMA."""
    name = part_file(checkpoint.manifest, part)
    if name is None:
        raise SettingError(
            f"{checkpoint.run or checkpoint.path} kept no EMA of its weights. Train with ema=0.999, say, to get one."
        )
    return _read(checkpoint.path / name, deferred=deferred)


def read_from_folder(folder: Path, label: str | None, *, deferred: bool = False) -> StoredWeights:
    """Read a label of a run or of a checkpoint. By default that is a run's best weights, and a checkpoint's own."""
    if not is_checkpoint(folder):
        return _read_label(folder, label, deferred=deferred)
    require_no_links(folder.iterdir())
    checkpoint = Checkpoint.verified(folder)
    label = label or "last"
    if label in _PART_OF_LABEL:
        return _read_checkpoint(checkpoint, label, deferred=deferred)
    if checkpoint.run is None:
        raise SettingError(f"{folder} is not in its run, which has the {label!r} weights. It has only its own step's.")
    require_confined(checkpoint.run)
    return _read_label_of(checkpoint, checkpoint.run, label, deferred=deferred)


def read_weights(source: str | Path, run: Path | None) -> dict[str, Any]:
    """Return only the `state_dict` of `read_weights_and_extras`."""
    return read_weights_and_extras(source, run).weights


def read_weights_and_extras(
    source: str | Path, run: Path | None, live: KeptWeightsIndex | None = None, *, deferred: bool = False
) -> StoredWeights:
    """Read weights and their extras.

    Args:
        source: a label, or the path of a run, a checkpoint or a safetensors file.
        run: the run in which a label is looked up.
        live: what a run in progress has kept, which is ahead of its newest checkpoint.
    """
    if not is_label(source, live):
        return _read_path(Path(source).expanduser(), deferred=deferred)
    label = str(source)
    if run is None:
        raise SettingError(f"There are no {label!r} weights yet: fit first, or give the Trainer a run_dir.")
    if live and label in live[0]:
        return _read_kept(run, label, live, also_has=["last"], deferred=deferred)
    return _read_label(run, label, deferred=deferred)


def is_label(source: str | Path, live: KeptWeightsIndex | None) -> bool:
    """Return whether `source` names weights within a run, as `"best"` does, and is no path or URL."""
    if not isinstance(source, str) or as_url(source):
        return False
    if live and source in live[0]:
        return True
    path = Path(source).expanduser()
    has_colon = ":" in source[2:]  # but for that of a Windows drive
    looks_like_path = not has_colon and (path.exists() or path.suffix or path.name != source)
    return source in ("best", *_PART_OF_LABEL) or not looks_like_path


def _read_label(run: Path, label: str | None, *, deferred: bool) -> StoredWeights:
    """With no label, read the best weights, or the last if there is no best yet."""
    require_confined(run)
    store = CheckpointStore(run)
    index = store.weights.read_index()  # where there is one, it is newer than any checkpoint
    if index is not None:
        return _read_indexed(run, label, index, deferred=deferred)
    checkpoint = store.newest()
    if checkpoint is None:
        raise RunError(f"{run} holds no checkpoint, so there are no weights to load.")
    return _read_label_of(checkpoint, run, label, deferred=deferred)


def _read_indexed(run: Path, label: str | None, index: Mapping[str, Any], *, deferred: bool) -> StoredWeights:
    """Read a label of a run that saves no checkpoints, unless it has saved one by request at that very step."""
    label = label or _default_label(index)
    if label not in _PART_OF_LABEL:
        return _read_kept(run, label, (index["kept"], index["weights"]), also_has=[], deferred=deferred)
    checkpoint = CheckpointStore(run).newest()
    if checkpoint and checkpoint.manifest["step"] == index["step"]:
        return _read_label_of(checkpoint, run, label, deferred=deferred)
    known = ", ".join(map(repr, _labels_in(index["kept"]))) or "no weights"
    raise SettingError(
        f"{run} has no {label!r} weights: those are in a checkpoint, and it was trained with checkpoints switched "
        f"off. It has kept {known}. Train with checkpoints, or call trainer.keep_weights('final') in on_end."
    )


def _default_label(manifest: Mapping[str, Any]) -> str:
    return "best" if "best" in manifest["kept"] else "last"


def _labels_in(files_by_label: Mapping[str, str]) -> list[str]:
    return [label for label in files_by_label if not label.endswith(EXTRAS_SUFFIX)]


def _read_label_of(checkpoint: Checkpoint, run: Path, label: str | None, *, deferred: bool) -> StoredWeights:
    manifest = checkpoint.manifest
    label = label or _default_label(manifest)
    if label not in _PART_OF_LABEL:
        return _read_kept(run, label, (manifest["kept"], manifest["weights"]), also_has=["last"], deferred=deferred)
    return _read_checkpoint(checkpoint, label, deferred=deferred)


def _read_checkpoint(checkpoint: Checkpoint, label: str, *, deferred: bool) -> StoredWeights:
    weights = read_part(checkpoint, _PART_OF_LABEL[label], deferred=deferred)
    extras = None
    if STATE_FILE in checkpoint.manifest["files"]:
        extras = tensorfile.read(checkpoint.path / STATE_FILE, f"extras of {label}")
    return StoredWeights(weights, extras or {}, has_all_extras=extras is not None)


def _read_kept(run: Path, label: str, index: KeptWeightsIndex, *, also_has: list[str], deferred: bool) -> StoredWeights:
    files, hashes = index
    labels = _labels_in(files)
    if label not in labels:
        known = ", ".join(map(repr, [*also_has, *labels])) or "none"
        raise SettingError(f"{run} has no weights called {label!r}.{did_you_mean(label, labels)} It has {known}.")

    def read_verified(name: str, *, deferred: bool = False) -> dict[str, Any]:
        path = CheckpointStore(run).weights.path / name
        require_hash(path, hashes[name])
        return _read_file(path, deferred=deferred)

    weights = read_verified(files[label], deferred=deferred)
    extras = read_verified(files[label + EXTRAS_SUFFIX]) if label + EXTRAS_SUFFIX in files else {}
    return StoredWeights(weights, extras)


def _read_path(path: Path, *, deferred: bool) -> StoredWeights:
    if path.is_dir():
        return read_from_folder(path, None, deferred=deferred)
    if not path.exists():
        raise missing_path_error(path, f"There are no weights at {path}: no such file or folder.")
    if path.suffix in PICKLE_SUFFIXES:
        raise RunError(f"{path} is a pickle, which Treadle never opens. Save it with safetensors.torch.save_model.")
    return StoredWeights(_read_file(path, deferred=deferred), {}, has_all_extras=False)


def _read_file(path: Path, *, deferred: bool) -> dict[str, Any]:
    """Read a file of weights, and check the hashes of any frozen files and shard files that it needs."""
    require_frozen_files(tensorfile.frozen_hashes(path), path)
    require_hashes({find_shard(shard): shard.sha256 for shard in tensorfile.shard_files(path)})
    return _read(path, deferred=deferred)


def _read(path: Path, *, deferred: bool) -> dict[str, Any]:
    return tensorfile.read_deferred(path) if deferred else tensorfile.read(path)
