"""`treadle train --dry-run` and `--overfit`: trying a run's code before its start. Neither leaves a file."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import treadle
from treadle._commands import final_scores, head_start, training
from treadle._commands.config import Config
from treadle._commands.console import say
from treadle._commands.trainer_setup import make_loader
from treadle._engine.command_context import run_by_command
from treadle._engine.stored_state import stored_progress
from treadle._recipes.image.settings import FileSettings
from treadle._remote.location import local_path
from treadle._run.files import to_json
from treadle.errors import SettingError

_NUM_BATCHES = 2


@run_by_command()
def dry_run(config: Config, folder: Path | None) -> None:
    """Try the final scoring, a few steps, a validation with its previews, and a save on the disk of `folder`."""
    config = _without_disk_cache(config)
    training.check_before_reading(config, folder)
    _require_steps_to_try(config)
    prepared = training.prepare(config, None)
    config = prepared.config
    job = prepared.job
    datasets = prepared.datasets
    head_start.fit_head(job, prepared.model, datasets["train"], head_start.SAMPLES_FOR_A_TRIAL)
    callbacks = job.monitoring.callbacks(datasets["val"], partial(make_loader, job))
    trainer = training.make_trainer(prepared, callbacks, folder)
    _try_final_scoring(prepared, trainer)
    train_loader = make_loader(job, datasets["train"], training=True)
    val_loader = make_loader(
        job, datasets["val"], max_batches=min(config.settings.validation_steps or _NUM_BATCHES, _NUM_BATCHES)
    )
    trainer.dry_run(train_loader, val_loader, **training.fit_options(config, None, accept_changes=False))


@run_by_command()
def overfit(config: Config) -> None:
    """Train on the first batch alone, and say how far its loss falls."""
    config = _without_disk_cache(config)
    prepared = training.prepare(config, None)
    trainer = training.make_trainer_at_start(prepared)
    trainer.overfit(make_loader(prepared.job, prepared.datasets["train"], training=True))


def _require_steps_to_try(config: Config) -> None:
    """Refuse a branch that would end where it begins."""
    source = config.settings.from_checkpoint
    epochs = config.settings.epochs
    if source and stored_progress(local_path(source)).epoch == epochs:
        raise SettingError(
            f"from_checkpoint={source} has run its {epochs} epoch(s), so a branch of that length has no step to try. "
            f"A branch's length counts from its parent's start, so give it more, such as epochs={epochs + 1}."
        )


def _try_final_scoring(prepared: training.PreparedJob, trainer: treadle.Trainer) -> None:
    """Make the scores, the baselines and their text as the end of a run does. They mean nothing, so none is shown."""
    job = prepared.job
    datasets = prepared.datasets
    split = final_scores.final_split(datasets)
    scores = final_scores.score(job, trainer, datasets[split], _NUM_BATCHES)
    trivial_name, trivial = job.reporting.trivial_baseline(datasets[split])
    fitted = job.reporting.fitted_baselines(datasets, split) if trainer.is_main else {}
    rows = {"dry run": scores, **fitted, trivial_name: trivial}
    final_scores.describe_scores(job, split, rows)
    to_json(rows)
    say(f"The final scoring ran, on {scores['samples']:,} samples of {split}.")


def _without_disk_cache(config: Config) -> Config:
    if not isinstance(config.settings, FileSettings):
        return config
    return replace(config, settings=config.settings.model_copy(update={"cache_disk_mb": 0}))
