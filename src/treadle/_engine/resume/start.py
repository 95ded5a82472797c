"""The start of a session: resuming from the folder's checkpoint, branching from another run's, or beginning anew."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, cast

import torch

from treadle import _codec, _seeding
from treadle._checkpoint import tensorfile
from treadle._checkpoint.store import Checkpoint
from treadle._checkpoint.stored_tensor import StoredTensor
from treadle._data.map_style import MapStyleFeed
from treadle._data.streams.stream import StreamFeed
from treadle._engine.checkpoint_state import SHAPED_LIKE_PARAMETERS, CheckpointState
from treadle._engine.command_context import is_run_by_command
from treadle._engine.parent_run import ParentRun
from treadle._engine.plan import FitPlan
from treadle._engine.resume.branch import start_branch
from treadle._engine.resume.new_split import refuse_new_split
from treadle._engine.resume.policy import check_resume
from treadle._engine.resume.restore import CheckpointRestorer
from treadle._engine.resume.signature import USER_SETTINGS_KEY, ResumeSignature
from treadle._engine.run_record import FolderContents
from treadle._engine.trainer_state import TrainerState
from treadle._migration.checkpoint import ResumingFit, migrate_state
from treadle._scoring.train_metrics import TrainMetrics
from treadle._step.strategy import Strategy
from treadle.callbacks import Loop
from treadle.errors import SettingError
from treadle.metrics._adapters import LogitsOrProbabilitiesAdapter


class StartingPoint(NamedTuple):
    """Where a session starts. A new run has no checkpoint of its own, and no restorer unless it is a branch."""

    checkpoint: Checkpoint | None
    restorer: CheckpointRestorer | None
    """It has begun to restore the checkpoint, and `call_on_start` has it finish."""
    changes: list[str]
    """The changed settings that were accepted, in words."""
    parent: ParentRun | None = None
    """The run that a new branch starts from."""
    is_variant: bool = False
    """Whether that branch differs from its parent in more than its length."""


def start_or_resume(
    state: TrainerState, plan: FitPlan, train_metrics: TrainMetrics, contents: FolderContents
) -> StartingPoint:
    """Put `state` back to the folder's checkpoint, or make it a new run's if there is none.

    Raise `SettingError` if the checkpoint is of another run than this. That leaves the folder as it is.
    """
    signature = state.reset(plan)
    checkpoint = contents.checkpoint
    if parent := contents.parent:
        saved = _read_state(parent.checkpoint, state.strategy, plan, signature, train_metrics)
        recipe_keys = _recipe_setting_keys(signature)
        if not recipe_keys:  # a recipe knows its samples, and keeps the parent's out of validation itself
            refuse_new_split(plan, saved["identity"], parent.folder)
        branch = start_branch(state, signature, plan, train_metrics, parent, saved, recipe_setting_keys=recipe_keys)
        return StartingPoint(None, branch.restorer, branch.changes, parent, branch.is_variant)
    if checkpoint is None:
        return _start_new_run(state, plan, contents.folder)

    saved = _read_state(checkpoint, state.strategy, plan, signature, train_metrics)
    same_torch = contents.previous_attempt.get("torch") == torch.__version__
    try:
        progress, changes = check_resume(state, signature, plan, saved, contents.folder, same_torch=same_torch)
    except SettingError:
        has_nothing_to_lose = contents.failed_untrained and not saved["progress"]["step"]
        if not has_nothing_to_lose:
            raise
    else:
        is_earlier_stage = plan.is_earlier_stage(progress)
        restorer = CheckpointRestorer(state, signature, checkpoint, saved)
        restorer.begin(plan, train_metrics, is_earlier_stage=is_earlier_stage)
        state.progress = progress
        state.last_fit_was_earlier_stage = is_earlier_stage
        if progress.ended and not is_earlier_stage:
            _require_same_streams(plan)
        return StartingPoint(checkpoint, restorer, changes)
    return _start_new_run(state, plan, contents.folder)


def call_on_start(trainer: Loop, state: TrainerState, restorer: CheckpointRestorer | None) -> None:
    """Call the callbacks' `on_start`, and finish restoring the checkpoint at the right point among them."""
    callbacks = state.callbacks
    step = state.progress.step
    _seeding.reseed((state.seed.value, "on_start", step), trainer.device)
    if restorer and step > 0:
        callbacks.call("on_start", trainer, only=restorer.overrides_on_start_of)
        restorer.finish()
        callbacks.call("on_start", trainer, only=lambda name: not restorer.overrides_on_start_of(name))
    else:  # a checkpoint of step 0 was saved before `on_start`
        if restorer:
            restorer.finish()
        callbacks.call("on_start", trainer)
        state.changes.variables.note_first_start()
    _codec.encode(callbacks.state_dict(), "callbacks")  # what cannot be saved fails now, not at the first checkpoint


def _read_state(
    checkpoint: Checkpoint, strategy: Strategy, plan: FitPlan, signature: ResumeSignature, train_metrics: TrainMetrics
) -> CheckpointState:
    """Return the content of the checkpoint's `state.safetensors`, in today's format."""

    def describe_order(whole_epoch: bool) -> str:
        return plan.train.describe_order(whole_epoch) if isinstance(plan.train, MapStyleFeed) else ""

    def read_unless_deferred(entry: str, stored: StoredTensor) -> object:
        if entry in SHAPED_LIKE_PARAMETERS:
            return stored
        return strategy.read_sharded(stored) if stored.was_sharded else stored.read()

    fit = ResumingFit(
        describe_order,
        recipe_setting_keys=_recipe_setting_keys(signature),
        metrics_with_two_readings=[
            name for name, metric in train_metrics.metrics.items() if isinstance(metric, LogitsOrProbabilitiesAdapter)
        ],
        validation_names=plan.val.keys(),
    )
    path = checkpoint.path / "state.safetensors"
    state = tensorfile.read_deferred(path, read_unless_deferred) if strategy.is_sharded else tensorfile.read(path)
    return cast(CheckpointState, migrate_state(state, checkpoint.manifest, fit))


def _recipe_setting_keys(signature: ResumeSignature) -> Collection[str]:
    """Return the names of the recipe's settings. A script has none."""
    return signature.changeable[USER_SETTINGS_KEY] if is_run_by_command() else ()


def _start_new_run(state: TrainerState, plan: FitPlan, folder: Path) -> StartingPoint:
    state.last_fit_was_earlier_stage = False
    plan.apply_length(state.progress, folder, state.schedules.all)
    state.strategy.start()
    return StartingPoint(checkpoint=None, restorer=None, changes=[])


def _require_same_streams(plan: FitPlan) -> None:
    """A run that has ended reads no more batches, which would otherwise show that a stream has changed."""
    for feed in plan.feeds.values():
        if isinstance(feed, StreamFeed):
            feed.require_same_data()
