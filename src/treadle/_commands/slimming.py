"""`treadle slim`, and `treadle resume` of its run: pruning a run's channels, and fine-tuning what is left."""

from functools import partial
from pathlib import Path

from torch import nn

from treadle._checkpoint import tensorfile
from treadle._checkpoint.widths import load_pruned_weights
from treadle._commands import calibrating, final_scores
from treadle._commands.best_weights import best_model, describe_weights
from treadle._commands.config import Config
from treadle._commands.console import say
from treadle._commands.stored import StoredRun
from treadle._commands.trainer_setup import fit_arguments, make_loader, make_validation_loader, training_arguments
from treadle._engine.command_context import run_by_command
from treadle._recipes.core.job import Job
from treadle._recipes.core.training import make_callbacks, make_optimizer
from treadle._run.lock import require_room_for_run
from treadle._run.names import RESULTS
from treadle._slim.phases import Slimming
from treadle._slim.plan import WIDE_WEIGHTS_FILE, SlimPlan
from treadle.errors import SettingError


def slim(source: StoredRun, config: Config, folder: Path, plan: SlimPlan) -> None:
    """Prune the best model of `source`, as a new run in `folder`."""
    require_room_for_run(folder, RESULTS)  # before the data is read
    job = source.make_job(config, say)
    wide, _ = best_model(source, job)
    calibrating.forget(job)
    _prune_and_score(job, wide, config, folder, plan, accept_changes=False)


def resume(run: StoredRun, config: Config) -> None:
    """Go on with a slimmed run, from its own copy of the unpruned weights."""
    assert run.slim is not None
    job = run.make_job(config, say)
    wide = job.model(pretrained=False)
    load_pruned_weights(wide, tensorfile.read(run.folder / WIDE_WEIGHTS_FILE), run.folder / WIDE_WEIGHTS_FILE)
    _prune_and_score(job, wide, config, run.folder, run.slim, accept_changes=True)


@run_by_command()
def _prune_and_score(
    job: Job, wide: nn.Module, config: Config, folder: Path, plan: SlimPlan, *, accept_changes: bool
) -> None:
    if not any(isinstance(layer, nn.Conv2d) for layer in wide.modules()):
        raise SettingError(
            f"A {config.recipe} model cannot be slimmed: it has no convolutions, whose channels slimming removes. "
            "For a smaller one, train with a lower width or fewer members."
        )
    settings = config.settings
    stored_fingerprint = job.facts.get("data")
    datasets = job.read(config.data)
    if job.facts.get("data") != stored_fingerprint:
        raise SettingError(
            f"{config.data} does not hold the files that the run was trained on, so what was held out then could be "
            "trained on now. Give data=PATH of the data as it was."
        )
    options = training_arguments(job, config) | fit_arguments(settings, accept_changes=accept_changes)
    options["callbacks"] = make_callbacks(wide, job.fine_tuning.head(wide), settings)
    options["callbacks"] += job.monitoring.callbacks(datasets["val"], partial(make_loader, job))
    slimming = Slimming(
        wide,
        lambda model: make_optimizer(model, job.fine_tuning.head(model), settings),
        make_loader(job, datasets["train"], training=True),
        folder,
        plan,
        options,
    )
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
