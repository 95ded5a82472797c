"""Calibrating a model on the validation split, and `calibration.json`, which stores that for one set of weights."""

from collections.abc import Collection, Hashable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn

import treadle
from treadle import metrics
from treadle._commands import tuning
from treadle._commands.stored import StoredRun
from treadle._commands.trainer_setup import make_loader, scoring_arguments
from treadle._commands.weights_digest import weights_digest
from treadle._recipes.core.decisions.calibration import Calibration
from treadle._recipes.core.decisions.mixin import Classifying, as_classifier
from treadle._recipes.core.job import Job
from treadle._recipes.core.recipe import SizedDataset
from treadle._run import names
from treadle._run.files import read_optional_json, to_json
from treadle._run.inventory import inventory_of
from treadle.errors import DataError, SettingError, TreadleError, is_rank_zero, warn

_COLLECTOR = "treadle.outputs"


class Predictions(NamedTuple):
    """One pass of a classifier over a split."""

    scores: dict[str, Any]
    """The loss and the recipe's own metrics, of the uncalibrated outputs."""
    outputs: Tensor
    targets: Tensor
    groups: list[Hashable | None] | None


def require_fitting_settings(job: Job) -> None:
    """Refuse a threshold or a positive class that does not fit the data, before anything is trained."""
    if recipe := as_classifier(job.recipe):
        recipe.decision_rule()


def predictions(
    job: Job,
    trainer: treadle.Trainer,
    dataset: SizedDataset,
    *,
    intervals: Collection[str] = (),
    max_batches: int | None = None,
) -> Predictions:
    """Score the trainer's model, and keep what its metrics were given. Every process must call it."""
    from treadle._scoring.intervals.sample_groups import group_of  # SciPy would slow the start of `predict`

    collected: list[Tensor] = []

    def keep(outputs: Tensor, targets: Tensor) -> dict[str, float]:
        collected[:] = outputs, targets
        return {}

    loader = make_loader(job, dataset, max_batches=max_batches)
    with_collector = {**job.scoring()["metrics"], _COLLECTOR: metrics.Collected(keep)}
    scores = trainer.evaluate(loader, intervals=intervals, metrics=with_collector)
    outputs, targets = collected
    _require_class_targets(job, outputs, targets)
    groups = [group_of(dataset, index) for batch in loader.batch_sampler or () for index in batch]
    return Predictions(scores, outputs, targets, groups if len(groups) == len(targets) else None)


def calibrate(job: Job, trainer: treadle.Trainer, val: SizedDataset, folder: Path | None = None) -> None:
    """Calibrate the trainer's model, for the job to use. With a run's `folder`, store that. Every process calls it."""
    recipe = as_classifier(job.recipe)
    if recipe is None:
        tuning.tune(job, trainer, val, folder)
        return
    _, outputs, targets, _ = predictions(job, trainer, val)
    task = recipe.decision_rule().task
    recipe.calibration = Calibration.fit(recipe.logits(outputs), targets, task, rescale=recipe.settings.calibrate)
    if folder is not None:
        content = {**_fitted_for(recipe, trainer.model), "calibration": asdict(recipe.calibration)}
        if is_rank_zero():
            inventory_of(folder).write_result(folder / names.CALIBRATION, to_json(content).encode() + b"\n")


def forget(job: Job) -> None:
    """Drop the job's calibration, since its model is about to be trained on."""
    if recipe := as_classifier(job.recipe):
        recipe.calibration = None


def restore(run: StoredRun, job: Job, model: nn.Module) -> None:
    """Give the job the calibration of this model, which is on the CPU.

    The run may have none for these weights, as when it has not ended. It is then fitted now, on the run's val split.
    """
    recipe = as_classifier(job.recipe)
    if recipe is None:
        tuning.restore(run.folder, job, model)
        return
    recipe.calibration = None
    require_fitting_settings(job)
    settings = recipe.settings
    if not (settings.calibrate or settings.has_target()):
        return
    recipe.calibration = _read(run.folder, recipe, model)
    if recipe.calibration:
        return
    try:
        recipe.calibration = _fit_anew(run, job, model)
    except TreadleError as error:
        cause = f"{run.folder} has no calibration for these weights, and its val split cannot be read: {error}"
        remedy = f"To store one: treadle resume {run.folder} data=PATH"
        if given := settings.threshold_setting():
            raise DataError(f"{given} needs the validation data. {cause} {remedy}") from None
        warn(f"The probabilities are not calibrated, and the likeliest class is predicted. {cause} {remedy}")


def _fitted_for(recipe: Classifying, model: nn.Module) -> dict[str, object]:
    """Return what a stored calibration holds for. Every process must call it."""
    return {"weights": weights_digest(model), "calibrate": recipe.settings.calibrate}


def _read(folder: Path, recipe: Classifying, model: nn.Module) -> Calibration | None:
    """Return the stored calibration, unless it is missing, damaged or of other weights."""
    content = read_optional_json(folder / names.CALIBRATION)
    if not content or any(content.get(key) != value for key, value in _fitted_for(recipe, model).items()):
        return None
    try:
        calibration = TypeAdapter(Calibration).validate_python(content.get("calibration"))
    except ValidationError:
        return None
    columns = (calibration.scales, calibration.biases, calibration.shares, calibration.curves)
    num_classes = len(recipe.decision_rule().task.classes)
    return calibration if all(len(column) == num_classes for column in columns) else None


def _fit_anew(run: StoredRun, job: Job, model: nn.Module) -> Calibration | None:
    """It takes a job of its own: reading changes a job's findings, and `job` may have settings for other data."""
    given = job.settings.model_dump()
    free = {key: value for key, value in given.items() if job.settings.on_resume(key) == "free"}
    config = replace(run.config, settings=run.config.settings.model_copy(update=free))
    own_job = run.make_job(config, lambda _: None)
    _, val = own_job.read_to_score(config.data, "val")
    if not own_job.is_run_data:
        raise DataError(f"{config.data} is no longer the data that it was trained on.")
    try:
        calibrate(own_job, treadle.Trainer(model, **scoring_arguments(own_job)), val)
    finally:
        model.cpu()
    assert isinstance(own_job.recipe, Classifying)
    return own_job.recipe.calibration


def _require_class_targets(job: Job, outputs: object, targets: object) -> None:
    """Raise if a recipe's outputs and targets are not those of its `class_task`."""
    recipe = as_classifier(job.recipe)
    assert recipe is not None
    task = recipe.decision_rule().task
    num_classes = len(task.classes)
    if isinstance(outputs, Tensor) and isinstance(targets, Tensor):
        shape = (len(targets), num_classes)
        if recipe.logits(outputs).shape == shape and targets.shape == (shape if task.multilabel else shape[:1]):
            return
    wanted = "a row of 0 and 1" if task.multilabel else "a class's index"
    raise SettingError(
        f"{job.name} has {num_classes} classes, so each sample needs {num_classes} logits, and {wanted} as its target."
    )
