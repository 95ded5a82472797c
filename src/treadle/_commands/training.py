"""`treadle train`, `treadle resume` and `treadle check`: reading the data, building the model, and fitting it."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

import treadle
from treadle import _recipes
from treadle._checkpoint.sources import find_checkpoint
from treadle._commands import calibrating, final_scores, head_start, time_limit
from treadle._commands.best_weights import describe_weights
from treadle._commands.branching import read_branch_data
from treadle._commands.config import Config
from treadle._commands.console import say
from treadle._commands.final_scores import SCORES_FILE, Scores
from treadle._commands.frozen_features import cache_frozen_features
from treadle._commands.hardest_examples import save_hardest_examples
from treadle._commands.precision import precision_of
from treadle._commands.stored import BranchRecord, StoredRun
from treadle._commands.time_estimate import describe_plan
from treadle._commands.trainer_setup import (
    fit_arguments,
    make_loader,
    make_validation_loader,
    training_arguments,
)
from treadle._commands.untrusted_settings import resume_command
from treadle._distributed.devices import find_device, join_world
from treadle._distributed.world import World
from treadle._engine.assembly import check_invariant
from treadle._engine.command_context import run_by_command
from treadle._engine.malloc_tuning import keeping_freed_memory
from treadle._engine.saving import SavePolicy
from treadle._recipes.core.freezing import requiring_weights_for_frozen_layers
from treadle._recipes.core.job import Job
from treadle._recipes.core.recipe import SizedDataset
from treadle._recipes.core.training import initialise_weights, make_callbacks, make_optimizer, starts_pretrained
from treadle._remote import reading
from treadle._remote.location import local_path, locate
from treadle._remote.writer import RunWriter, writing
from treadle._run import names
from treadle._run.files import read_optional_json
from treadle._run.folds import is_fold_or_trial
from treadle._run.lock import RunLock, require_room_for_run
from treadle._run.metadata import default_folder
from treadle._urls import url_of
from treadle.callbacks import Callback, Loop
from treadle.errors import SettingError

_RESULTS = [SCORES_FILE, names.CALIBRATION]
_CHECKED_WITH_INVARIANT = {"micro_batch", "parallel", "deterministic", "sync_batchnorm", "halve_on_oom"}


@dataclass(frozen=True)
class PreparedJob:
    """A job with its data read, and its model as training starts or resumes with it."""

    config: Config
    """With no `auto` left that the data or the machine decides."""
    job: Job
    datasets: Mapping[str, SizedDataset]
    model: nn.Module
    branch: BranchRecord | None


@run_by_command()
def train(config: Config, folder: Path | None, stored: StoredRun | None, *, accept_changes: bool) -> bool:
    """Train or resume a run, and score its best weights. Return false if its time limit has paused it before that.

    Args:
        config: the recipe, the data and the settings.
        folder: the run's folder, or None for a new one under `runs/`.
        stored: what that folder holds already.
        accept_changes: whether the user has asked for the settings that differ from the stored ones.
    """
    is_resumed = stored is not None and stored.is_under_way
    if stored:
        config = stored.keeping_disk_cache_off(config)
        if is_resumed:
            config = config.keeping_choices_of(stored.config)
    world = join_world(find_device(config.settings.device))
    check_before_reading(config, folder)
    prepared = prepare(config, stored)
    config = prepared.config
    job = prepared.job
    datasets = prepared.datasets
    branch = prepared.branch
    settings = config.settings
    if folder is None:
        folder = world.on_main(lambda: default_folder(config.recipe))
        say(f"This run is saved in {folder}. To resume it: {resume_command(folder, settings)}")

    untrained = _Untrained(make_loader(job, datasets[final_scores.final_split(datasets)]))
    if not is_resumed and not branch:
        if plan := describe_plan(job, prepared.model, datasets, world.size):
            say(plan)
        head_start.fit_head(job, prepared.model, datasets["train"], before=untrained.score_with)
    recipe_callbacks = job.monitoring.callbacks(datasets["val"], partial(make_loader, job))
    trainer = make_trainer(prepared, [untrained, *recipe_callbacks], folder)
    train_loader = make_loader(job, datasets["train"], training=True)
    val_loader = make_validation_loader(job, datasets["val"])
    writers: list[RunWriter] = []
    with ExitStack() as stack:

        def lock() -> None:
            if writer := stack.enter_context(writing(folder)):
                writers.append(writer)
            stack.callback(RunLock(folder, also_writes=_RESULTS, around_fit=True).release)

        world.on_main(lock)
        options = fit_options(config, stored, accept_changes=accept_changes)
        options["validate_first"] |= head_start.validates_its_start(settings)
        trainer.fit(train_loader, val_loader, max_time=time_limit.time_left(settings), **options)
        if not trainer.finished:
            if not is_fold_or_trial(folder):
                command = resume_command(folder, settings)
                say(f"It is not scored yet. To go on for another {settings.max_time}: {command}")
            return False
        save_hardest_examples(job, trainer, datasets, folder)
        has_untrained_scores = branch is None or branch.has_untrained_scores
        _score_best_weights(job, trainer, datasets, folder, untrained.scores if has_untrained_scores else {})
        for writer in writers:  # the store gets the scores and the report too
            writer.flush()
    return True


def catch_up_trackers(config: Config, folder: Path, stored: StoredRun | None, world: World) -> None:
    """Repeat the command on a scored fold or trial if an experiment tracker lacks some of it. That trains nothing."""

    def is_behind() -> bool:
        receipts = [folder / name for name in names.TRACKERS if getattr(config.settings, Path(name).stem)]
        statuses = [read_optional_json(path).get("status") for path in receipts]
        return (folder / SCORES_FILE).exists() and any(status != "FINISHED" for status in statuses)

    if world.on_main(is_behind):
        train(config, folder, stored, accept_changes=False)


def check_before_reading(config: Config, folder: Path | None) -> None:
    """Refuse wrong settings of the Trainer, or a wrong folder, before the data is read, which may take minutes."""
    settings = config.settings
    SavePolicy(settings.checkpoint_every, settings.pin_every)
    time_limit.time_left(settings)
    if settings.invariant:
        check_invariant(**settings.model_dump(include=_CHECKED_WITH_INVARIANT))
    if folder is not None and not locate(folder):
        join_world(find_device(settings.device)).on_main(partial(require_room_for_run, folder, _RESULTS))


def fit_options(config: Config, stored: StoredRun | None, *, accept_changes: bool) -> dict[str, Any]:
    """Return the arguments of `fit`, but for the loaders and the time limit."""
    settings = config.settings
    options = fit_arguments(settings, accept_changes=accept_changes)
    options["epochs"] = settings.epochs
    options["validate_first"] = bool(settings.init_from)
    # A stored path is not followed: the parent may be gone, and the path is relative to another working directory.
    if not (stored and stored.is_under_way and stored.config.settings.from_checkpoint == settings.from_checkpoint):
        options["from_checkpoint"] = settings.from_checkpoint
    return options


def check(config: Config, out: Path | None) -> None:
    """Read the data as training would, describe it, and picture some samples at `out`."""
    if config.settings.from_checkpoint:  # it refuses data that does not fit the parent
        read_branch_data(config, lambda _: None)
    _recipes.make_job(config.recipe, config.settings, None, say).check(config.data, out)


def prepare(config: Config, stored: StoredRun | None) -> PreparedJob:
    """Read the data and build the model. A resume or a branch gets its weights later, from a checkpoint."""
    settings = config.settings
    device = find_device(settings.device)
    branch: BranchRecord | None
    resumed = stored if stored and stored.is_under_way else None
    is_new_run = not (resumed or settings.from_checkpoint)
    if settings.from_checkpoint and not resumed:
        job, datasets, branch = read_branch_data(config, say)
    else:
        job = _recipes.make_job(config.recipe, settings, resumed.facts if resumed else None, say)
        datasets = job.read(config.data)
        branch = resumed.branch if resumed else None
    calibrating.require_fitting_settings(job)
    job.settle(job.settings.model_copy(update={"precision": precision_of(job)}))

    treadle.seed(settings.seed)
    is_pretrained = starts_pretrained(settings)
    model = job.model(pretrained=is_pretrained and is_new_run).to(device)
    initialise_weights(job.fine_tuning.head(model) if is_pretrained else model, settings)
    if settings.init_from and is_new_run:
        with (
            reading.fetched(local_path(settings.init_from), reading.weights()) as source,
            requiring_weights_for_frozen_layers(model, job.fine_tuning.head(model), settings),
        ):
            _refuse_slimmed(source)
            job.fine_tuning.load_initial(treadle.Trainer(model, device=device), source)
    cache_frozen_features(model, job.settings)
    return PreparedJob(replace(config, settings=job.settings), job, datasets, model, branch)


def make_trainer(prepared: PreparedJob, extra_callbacks: Sequence[Callback], folder: Path | None) -> treadle.Trainer:
    """Return the Trainer that the settings describe."""
    config = prepared.config
    model = prepared.model
    head = prepared.job.fine_tuning.head(model)
    arguments = training_arguments(prepared.job, config)
    if prepared.branch:
        arguments["info"]["branch"] = prepared.branch._asdict()
    return treadle.Trainer(
        model,
        lambda model: make_optimizer(model, head, config.settings),
        **arguments,
        callbacks=[*make_callbacks(model, head, config.settings), *extra_callbacks],
        run_dir=folder,
    )


def make_trainer_at_start(prepared: PreparedJob) -> treadle.Trainer:
    """Return a Trainer for trial steps, whose model has the weights that the run would load."""
    trainer = make_trainer(prepared, [], None)
    if source := prepared.config.settings.from_checkpoint:
        with reading.fetched(local_path(source), reading.CHECKPOINT) as path:
            checkpoint = find_checkpoint(path).path
            trainer.load(url_of(checkpoint) or checkpoint)
    return trainer


class _Untrained(Callback):
    """Scores the model before its first step, and remembers that through resumes."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader
        self._scores_before_fit: dict[str, float] = {}
        self.scores: dict[str, float] = {}

    def on_start(self, trainer: Loop) -> None:
        if trainer.step == 0:  # a checkpoint holds what a hook has changed, so the scores are set here
            self.scores = self._scores_before_fit or trainer.evaluate(self._loader)

    def score_with(self, trainer: treadle.Trainer) -> None:
        """Score it now, since its head is about to be fitted."""
        with keeping_freed_memory(on_cpu=trainer.device.type == "cpu"):
            self._scores_before_fit = trainer.evaluate(self._loader)


def _score_best_weights(
    job: Job, trainer: treadle.Trainer, datasets: Mapping[str, SizedDataset], folder: Path, untrained_scores: Scores
) -> None:
    """Print and save the final scores, beside those of the baselines."""
    split = final_scores.final_split(datasets)
    with reading.fetched(folder, reading.weights()) as run:  # a rank on another machine needs the store
        weights = describe_weights(run)
    trainer.load(folder)  # the ranks of a sharded model must name the same place, and each has its own download
    calibrating.calibrate(job, trainer, datasets["val"], folder)
    scores = final_scores.score(job, trainer, datasets[split])
    untrained = job.reporting.reported_scores(untrained_scores) if untrained_scores else {}
    trivial_name, trivial = job.reporting.trivial_baseline(datasets[split])
    fitted = job.reporting.fitted_baselines(datasets, split) if trainer.is_main else {}
    final_scores.print_scores(job, split, {weights: scores, **fitted, "untrained": untrained, trivial_name: trivial})
    final_scores.save_scores(job, folder, split, weights, scores, untrained=untrained, trivial=trivial, **fitted)


def _refuse_slimmed(source: Path) -> None:
    """Raise if `init_from` is of a slimmed run. Only a few of its weights would fit, and the rest stay untrained."""
    for folder in names.possible_runs_of(source):
        info = read_optional_json(folder / names.METADATA).get("info")
        if isinstance(info, dict) and "slim" in info:
            raise SettingError(
                f"init_from={source} is slimmed. Start from the run that it was slimmed from, then slim."
            )
