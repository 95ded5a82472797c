"""The folder of a cross-validation. Its `run.json` has `folds` and no `fold`, and each fold is a run within it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle._run import names
from treadle._run.files import read_optional_json
from treadle.errors import SettingError

MAX_FOLDS = 1000


def fold_folders(folder: Path, num_folds: int) -> list[Path]:
    """Return the folders of the folds' runs, whether or not they exist."""
    return [folder / f"fold-{fold}" for fold in range(1, num_folds + 1)]


def num_folds_of(metadata: Mapping[str, Any]) -> int:
    """Return the number of folds in the folder with this `run.json`, or 0 if it is no cross-validation."""
    match metadata:
        case {"info": {"settings": {"folds": int(num_folds), "fold": None}}} if 0 < num_folds <= MAX_FOLDS:
            return num_folds
    return 0


def is_fold_or_trial(folder: Path) -> bool:
    """Return whether a run is one of those that a cross-validation or a sweep trains."""
    if folder.name.isdecimal():
        return (folder.parent / names.SWEEP).is_file()
    return folder.name.startswith("fold-") and num_folds_of(read_optional_json(folder.parent / names.METADATA)) > 0


def refuse_cross_validation(folder: Path, needed_by: str) -> None:
    """Raise `SettingError` if the folder holds a cross-validation. `needed_by` names what takes a single model."""
    if num_folds := num_folds_of(read_optional_json(folder / names.METADATA)):
        raise SettingError(
            f"{folder} is a cross-validation with {num_folds} models, and {needed_by} takes one. Name a fold, such as "
            f"{fold_folders(folder, 1)[0]}, or train one model on all the data, without folds."
        )
