"""`treadle slim`, and `treadle resume` of its run: pruning a run's model, or distilling it into another network."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

import treadle
from treadle import _recipes
from treadle._checkpoint import tensorfile
from treadle._checkpoint.widths import load_pruned_weights
from treadle._commands import calibrating, final_scores, head_start
from treadle._commands.best_weights import best_model, describe_weights
from treadle._commands.config import Config, validated
from treadle._commands.console import say
from treadle._commands.slim_config import has_transformer
from treadle._commands.stored import StoredRun
from treadle._commands.trainer_setup import fit_arguments, make_loader, make_validation_loader, training_arguments
from treadle._engine.command_context import run_by_command
from treadle._recipes.core.decisions.mixin import task_of
from treadle._recipes.core.job import Job
from treadle._recipes.core.recipe import SizedDataset
from treadle._recipes.core.training import initialise_weights, make_callbacks, make_optimizer, starts_pretrained
from treadle._run.lock import require_room_for_run
from treadle._run.names import RESULTS
from treadle._slim.distillation_losses import Comparison
from treadle._slim.phases import Pruning
from treadle._slim.plan import PRUNED_WEIGHTS_FILE, WIDE_WEIGHTS_FILE, SlimPlan, StudentPlan, slimming_has_begun
from treadle._slim.student import Distilling, Student
from treadle.errors import SettingError

_COMPARISONS: dict[str, Comparison] = {"segment": "classes", "keypoints": "positions", "reid": "similarities"}


def slim(source: StoredRun, config: Config, folder: Path, plan: SlimPlan | StudentPlan) -> None:
    """Slim the best model of `source`, as a new run in `folder`."""
    require_room_for_run(folder, RESULTS)  # before the data is read
    job = source.make_job(config, say)
    wide, _ = best_model(source, _wide_job(source, job, config, plan))
    calibrating.forget(job)
    _slim_and_score(job, wide, config, folder, plan, accept_changes=False)


def resume(run: StoredRun, config: Config) -> None:
    """Go on with a slimmed run, from its own copy of the wide model's weights."""
    assert run.slim is not None
    job = run.make_job(config, say)
    wide = _wide_job(run, job, config, run.slim).model(pretrained=False)
    load_pruned_weights(wide, tensorfile.read(run.folder / WIDE_WEIGHTS_FILE), run.folder / WIDE_WEIGHTS_FILE)
    _slim_and_score(job, wide, config, run.folder, run.slim, accept_changes=True)


def read_run_data(job: Job, config: Config, use: str) -> dict[str, SizedDataset]:
    """Return a stored run's data sets. `use` says what happens to the training set, as in "be trained on"."""
    stored_fingerprint = job.facts.get("data")
    datasets = job.read(config.data)
    if job.facts.get("data") != stored_fingerprint:
        raise SettingError(
            f"{config.data} does not hold the files that the run was trained on, so what was held out then could "
            f"{use} now. Give data=PATH of the data as it was."
        )
    return datasets


def _wide_job(run: StoredRun, job: Job, config: Config, plan: SlimPlan | StudentPlan) -> Job:
    """Return the job that builds the model before slimming."""
    if isinstance(plan, SlimPlan):
        return job
    settings = validated(type(config.settings), config.settings.model_dump() | plan.teacher, {})
    return _recipes.make_job(config.recipe, settings, run.facts, say)


@run_by_command()
def _slim_and_score(
    job: Job, wide: nn.Module, config: Config, folder: Path, plan: SlimPlan | StudentPlan, *, accept_changes: bool
) -> None:
    if isinstance(plan, SlimPlan):
        _require_convolutions(wide, config.recipe)
    datasets = read_run_data(job, config, "be trained on")
    trained = wide if isinstance(plan, SlimPlan) else _new_student(job, datasets["train"], folder)
    settings = job.settings
    config = replace(config, settings=settings)
    options = training_arguments(job, config) | fit_arguments(settings, accept_changes=accept_changes)
    options["callbacks"] = make_callbacks(trained, job.fine_tuning.head(trained), settings)
    options["callbacks"] += job.monitoring.callbacks(datasets["val"], partial(make_loader, job))
    if has_transformer(settings, job.facts):  # with its layers just fitted, it may be as good as any training makes it
        options["validate_first"] = True
    train_loader = make_loader(job, datasets["train"], training=True)

    def optimizer(model: nn.Module) -> object:
        return make_optimizer(model, job.fine_tuning.head(model), settings)

    slimming: Pruning | Distilling
    if isinstance(plan, SlimPlan):
        slimming = Pruning(wide, optimizer, train_loader, folder, plan, options)
    else:
        student = Student(trained, _comparison(job, config.recipe))
        slimming = Distilling(wide, student, optimizer, train_loader, folder, plan, options)
    val_loader = make_validation_loader(job, datasets["val"])
    with slimming.run(val_loader, settings.epochs, [final_scores.SCORES_FILE]) as narrow:
        split = final_scores.final_split(datasets)
        weights = describe_weights(folder)
        calibrating.calibrate(job, slimming.evaluator_for(slimming.wide), datasets["val"])
        before = final_scores.score(job, slimming.evaluator_for(slimming.wide), datasets[split])
        calibrating.calibrate(job, slimming.evaluator_for(narrow), datasets["val"], folder)
        after = final_scores.score(job, slimming.evaluator_for(narrow), datasets[split])
        trivial_name, trivial = job.reporting.trivial_baseline(datasets[split])
        final_scores.print_scores(job, split, {weights: after, "before slimming": before, trivial_name: trivial})
        slimming.compare(split, [before, after], narrow, final_scores.headline_metrics(job, after))
        final_scores.save_scores(job, folder, split, weights, after, unslimmed=before, trivial=trivial)


def _require_convolutions(model: nn.Module, recipe: str) -> None:
    if not any(isinstance(layer, nn.Conv2d) for layer in model.modules()):
        raise SettingError(
            f"A {recipe} model cannot be slimmed: it has no convolutions, whose channels slimming removes. "
            "For a smaller one, train with a lower width or fewer members."
        )


def _new_student(job: Job, train: SizedDataset, folder: Path) -> nn.Module:
    """Return the student as a new run of it would start. A run that has stored that start needs no download."""
    is_stored = slimming_has_begun(folder) and (folder / PRUNED_WEIGHTS_FILE).exists()
    is_pretrained = starts_pretrained(job.settings)
    treadle.seed(job.settings.seed)
    student = job.model(pretrained=is_pretrained and not is_stored)
    initialise_weights(job.fine_tuning.head(student) if is_pretrained else student, job.settings)
    if not is_stored:
        head_start.fit_head(job, student, train)
    return student


def _comparison(job: Job, recipe: str) -> Comparison:
    """Return what the recipe's outputs mean."""
    if (task := task_of(job.recipe)) and task.multilabel:
        return "labels"
    if isinstance(job.scoring().get("loss"), nn.CrossEntropyLoss):
        return "classes"
    if getattr(job.settings, "loss", None) == "mse":  # such heatmaps are no logits
        return "values"
    return _COMPARISONS.get(recipe, "values")
