"""What is learnt on the validation split after training: a classifier's calibration, and a `Tuning` recipe's choice.

`calibration.json` stores both, for one set of weights.
"""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

import treadle
from treadle import metrics
from treadle._commands.config import Config
from treadle._commands.stored import StoredRun
from treadle._commands.trainer_setup import make_loader, scoring_arguments
from treadle._commands.weights_digest import weights_digest
from treadle._recipes.core.decisions.calibration import Calibration
from treadle._recipes.core.decisions.mixin import Classifying, as_classifier
from treadle._recipes.core.decisions.settings import has_target, threshold_setting
from treadle._recipes.core.job import Job
from treadle._recipes.core.mixins import Predicting, mixin_or_default
from treadle._recipes.core.recipe import SizedDataset
from treadle._recipes.core.settings import on_resume_of
from treadle._recipes.core.tuning import Tuning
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
    learnt: dict[str, object] = {}
    if recipe := as_classifier(job.recipe):
        _, outputs, targets, _ = predictions(job, trainer, val)
        task = recipe.decision_rule().task
        recipe.calibration = Calibration.fit(recipe.logits(outputs), targets, task, rescale=recipe.settings.calibrate)
        learnt |= {"calibrate": recipe.settings.calibrate, "calibration": asdict(recipe.calibration)}
    learnt |= tune(job, trainer, val)
    if learnt and folder is not None:
        save(folder, weights_digest(trainer.model), learnt)


def tune(job: Job, trainer: treadle.Trainer, val: SizedDataset) -> dict[str, object]:
    """Have a `Tuning` recipe choose for the trainer's model, and return what to store. Every process calls it."""
    if not isinstance(job.recipe, Tuning):
        return {}
    forward = mixin_or_default(job.recipe, Predicting).prediction_forward(val)
    job.recipe.tuned = job.recipe.tune(val, trainer.predict(make_loader(job, val), forward))
    return {"tuned": job.recipe.tuned}


def save(folder: Path, weights: str, learnt: Mapping[str, object]) -> None:
    """Write `calibration.json`. `weights` is a hash of those that it holds for."""
    if is_rank_zero():
        content = to_json({"weights": weights, **learnt})
        inventory_of(folder).write_result(folder / names.CALIBRATION, content.encode() + b"\n")


def read(folder: Path, weights: str) -> dict[str, Any]:
    """Return what `calibration.json` holds, or nothing if it is missing or of other weights."""
    content = read_optional_json(folder / names.CALIBRATION)
    return content if content.get("weights") == weights else {}


def forget(job: Job) -> None:
    """Drop the job's calibration, since its model is about to be trained on."""
    if recipe := as_classifier(job.recipe):
        recipe.calibration = None


def restore(run: StoredRun, job: Job, model: nn.Module) -> None:
    """Give the job what was learnt for this model, which is on the CPU.

    The run may have nothing for these weights, as when it has not ended. A calibration is then fitted now, on the
    run's val split.
    """
    recipe = as_classifier(job.recipe)
    if recipe is None and not isinstance(job.recipe, Tuning):
        return
    learnt = read(run.folder, weights_digest(model))
    if isinstance(job.recipe, Tuning):
        job.recipe.tuned = learnt.get("tuned")
    if recipe is None:
        return
    recipe.calibration = None
    require_fitting_settings(job)
    settings = recipe.settings
    if not (settings.calibrate or has_target(settings)):
        return
    if learnt.get("calibrate") == settings.calibrate:
        recipe.calibration = Calibration.parse(learnt.get("calibration"), recipe.decision_rule().task)
    if recipe.calibration:
        return
    try:
        recipe.calibration = _fit_anew(run, job, model)
    except TreadleError as error:
        cause = f"{run.folder} has no calibration for these weights, and its val split cannot be read: {error}"
        remedy = f"To store one: treadle resume {run.folder} data=PATH"
        if given := threshold_setting(settings):
            raise DataError(f"{given} needs the validation data. {cause} {remedy}") from None
        warn(f"The probabilities are not calibrated, and the likeliest class is predicted. {cause} {remedy}")


def config_for_own_data(run: StoredRun, job: Job) -> Config:
    """Return the run's config with the job's free settings. Its others may be for other data."""
    free = {key: value for key, value in job.settings.model_dump().items() if on_resume_of(job.settings, key) == "free"}
    return replace(run.config, settings=run.config.settings.model_copy(update=free))


def _fit_anew(run: StoredRun, job: Job, model: nn.Module) -> Calibration | None:
    """It takes a job of its own, since reading changes a job's findings."""
    config = config_for_own_data(run, job)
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
