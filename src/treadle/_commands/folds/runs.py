"""The runs of a cross-validation's folds: their configs, and how far they have come. It needs no torch."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from treadle._commands.config import Config
from treadle._commands.stored import StoredRun
from treadle._commands.untrusted_settings import require_source_given
from treadle._recipes.core.settings import shaping_settings
from treadle._recipes.core.splits import uses_all_folds
from treadle._run import names
from treadle._run.confinement import require_no_links
from treadle._run.folds import fold_folders, refuse_cross_validation
from treadle._urls import url_of
from treadle.errors import RunError, SettingError


def config_of_fold(config: Config, fold: int) -> Config:
    """Return the config of one fold, which is counted from 1."""
    return replace(config, settings=config.settings.model_copy(update={"fold": fold}))


def find_folds(folder: Path, num_folds: int) -> list[StoredRun | None]:
    """Return each fold's run, or None if it has not been started."""
    folders = fold_folders(folder, num_folds)
    require_no_links(folders, enter=False)
    return [StoredRun.find(path) for path in folders]


def is_done(run: StoredRun, config: Config) -> bool:
    """Return whether a fold has been trained as its config says, and has its final scores."""
    stored = run.config.settings
    settings = config.keeping_choices_of(run.config).settings
    is_same = (run.config.recipe, stored.epochs) == (config.recipe, settings.epochs)
    return (
        is_same
        and shaping_settings(stored) == shaping_settings(settings)
        and run.has_ended
        and (run.folder / names.SCORES).exists()
    )


def finished_folds(run: StoredRun) -> list[StoredRun]:
    """Return the folds of a cross-validation. Raise `RunError` unless all of them are done, with its settings."""
    folds = []
    for number, fold in enumerate(find_folds(run.folder, run.num_folds), 1):
        if fold is None or not is_done(fold, config_of_fold(run.config, number)):
            raise RunError(
                f"Fold {number} of {run.folder} has not been trained to its end with the settings of the "
                f"cross-validation. Go on with it: treadle resume {shlex.quote(str(run.folder))}"
            )
        folds.append(fold)
    return folds


def require_resumable_folds(run: StoredRun, config: Config, overrides: Mapping[str, object]) -> None:
    """Refuse a resume that adds or drops folds, or in which a fold would start from a path that was not given."""
    if bool(run.num_folds) != uses_all_folds(config.settings):
        require_suitable_folder(config, run.folder)
    if not all(fold and fold.is_under_way for fold in find_folds(run.folder, run.num_folds)):
        require_source_given(run.config.settings.model_dump(), overrides, run.folder)


def require_suitable_folder(config: Config, folder: Path | None) -> None:
    """Refuse a store for a cross-validation, and a folder that holds the other kind of run."""
    is_cross_validation = uses_all_folds(config.settings)
    if config.settings.init_from:
        refuse_cross_validation(Path(config.settings.init_from), "init_from")
    if folder is None:
        return
    if is_cross_validation and url_of(folder):
        raise SettingError(
            f"A cross-validation is kept in a local folder, and {url_of(folder)} is in a store. Name another --out. "
            "A single fold, such as fold=1, may be trained in a store."
        )
    stored = None if url_of(folder) else StoredRun.find(folder)
    if stored and bool(stored.num_folds) != is_cross_validation:
        kind = f"a cross-validation with folds={stored.num_folds}" if stored.num_folds else "no cross-validation"
        raise SettingError(f"{folder} is {kind}. Name another --out.")
