"""Branching with `from_checkpoint=`: a new run that starts from another run's weights, optimizer, EMA and step.

A branch is a resume into another folder, where all may change but the model's tensors and the kind of optimizer. It
copies what it needs of its parent, and from its own first checkpoint on it resumes as any run does.
"""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import torch

from treadle._data.streams.stream import StreamFeed
from treadle._engine.checkpoint_state import CheckpointState
from treadle._engine.parent_run import ParentRun
from treadle._engine.plan import FitPlan
from treadle._engine.progress import Progress
from treadle._engine.resume.policy import ignore_variables_that_the_run_changed
from treadle._engine.resume.restore import CheckpointRestorer
from treadle._engine.resume.signature import ResumeSignature, data_set_key
from treadle._engine.trainer_state import TrainerState
from treadle._run.resume_policy import Difference
from treadle._scoring.train_metrics import TrainMetrics
from treadle.errors import SettingError

_OPTIMIZER_KEYS = ("optimizer", "parameter groups")
_ORDER_KEYS = ("seed", "order")


class Branch(NamedTuple):
    """A branch whose parent's checkpoint is being restored."""

    restorer: CheckpointRestorer
    changes: list[str]
    """How it differs from its parent, in words."""
    is_variant: bool
    """Whether more than its length differs. Its best values and weights are then its own, not its parent's."""


def start_branch(
    state: TrainerState,
    signature: ResumeSignature,
    plan: FitPlan,
    train_metrics: TrainMetrics,
    parent: ParentRun,
    saved: CheckpointState,
    *,
    recipe_setting_keys: Collection[str],
) -> Branch:
    """Begin to restore `saved`, the parent's state, as far as it fits the branch's data and settings."""
    ignore_variables_that_the_run_changed(state, signature, saved)
    same_torch = parent.last_attempt.get("torch", torch.__version__) == torch.__version__
    differences = signature.differences_from(saved["identity"], same_torch=same_torch)
    forbidden = differences.tensors + [change for change in differences.fixed if change.name in _OPTIMIZER_KEYS]
    if forbidden:
        name, old, new = forbidden[0]
        raise SettingError(
            f"{parent.folder} has {name} {old}, not {new}. A branch takes over its parent's weights and optimizer, so "
            f"those must fit. For the weights alone, call trainer.load({str(parent.checkpoint.path)!r}) before fit, "
            "or give the command init_from= in place of from_checkpoint=."
        )
    changed_keys = {change.name for change in differences.fixed}
    batch_sizes = _batch_sizes(plan, saved)
    has_other_batch_size = batch_sizes[0] != batch_sizes[1]
    other_sets = _sets_with_other_data(state, plan, saved)
    changes = _describe(differences.fixed + differences.changeable, recipe_setting_keys)
    changes += [f"data of {name}: other samples" for name in other_sets if data_set_key(name) not in changed_keys]
    if has_other_batch_size and "batch size" not in changed_keys:  # of a stream on several processes
        changes.append(f"batch size: {batch_sizes[0]} -> {batch_sizes[1]}")

    progress = Progress.from_state_dict(saved["progress"])
    progress.parent_step = progress.step
    is_variant = bool(changes)
    if progress.stopped_by is not None and progress.stopped_by not in state.callbacks.named:
        changes.append(f"callbacks: {progress.stopped_by} -> absent")
    if is_variant:
        saved = _without_scores(saved, train_metrics)
    saved["validation data"] = {
        name: states for name, states in saved["validation data"].items() if name not in other_sets
    }
    has_other_batches = "train" in other_sets or has_other_batch_size or not changed_keys.isdisjoint(_ORDER_KEYS)
    if has_other_batches:
        # A sampler's order is known by its batches, so with another batch size it is taken to be the same.
        has_same_samples = has_other_batch_size and "train" not in other_sets and "seed" not in changed_keys
        _place_in_other_batches(plan, progress, saved, batch_sizes if has_same_samples else (None, None))
    if has_other_batches or "steps_per_epoch" in changed_keys:
        _align_epochs(plan, progress, saved["identity"]["fixed"]["steps_per_epoch"])

    if progress.length != plan.length:
        changes.append(f"length: {progress.length} -> {plan.length}")
    has_other_schedule = saved["identity"]["changeable"]["schedule"] != state.stored_signature["changeable"]["schedule"]
    _apply_length(state, plan, progress, parent.folder, changes, has_other_schedule=has_other_schedule)
    changes += _added_callbacks(state, saved)

    restorer = CheckpointRestorer(state, signature, parent.checkpoint, saved)
    restorer.begin(plan, train_metrics, is_earlier_stage=False)
    if is_variant:
        state.callbacks.forget_scores()
    state.progress = progress
    state.last_fit_was_earlier_stage = False
    return Branch(restorer, changes, is_variant)


def _describe(differences: list[Difference], settings: Collection[str]) -> list[str]:
    """Return the changes in words. Where a recipe's `settings` have changed, what follows from those is left out."""
    if any(difference.name in settings for difference in differences):
        differences = [change for change in differences if change.name in settings or change.name.endswith("data set")]
    by_name = {difference.name: difference for difference in differences}  # the user's settings come last
    return [str(difference) for difference in by_name.values()]


def _sets_with_other_data(state: TrainerState, plan: FitPlan, saved: CheckpointState) -> list[str]:
    """Return the names of the sets that are new, or whose samples are not the parent's."""
    parent_fixed = saved["identity"]["fixed"]
    other_content = state.data_signature.changed_sets(saved["content"], is_earlier_stage=False)
    names = []
    for name, feed in plan.feeds.items():
        is_train = name == "train"
        states = saved["streams"] if is_train else saved["validation data"].get(name, [])
        is_other = name in other_content or feed.describe()["data set"] != parent_fixed.get(data_set_key(name))
        if is_other or not feed.begins_as_saved(states):
            names.append(name)
    return names


def _batch_sizes(plan: FitPlan, saved: CheckpointState) -> tuple[int | None, int | None]:
    """Return the parent's and the branch's, where they are known."""
    if isinstance(plan.train, StreamFeed):
        return plan.train.branch_placer.batch_sizes(saved["streams"])
    return saved["identity"]["fixed"].get("batch size"), plan.train.describe()["batch size"]


def _added_callbacks(state: TrainerState, saved: CheckpointState) -> list[str]:
    """One without `settings` may only watch, so it is recorded and makes no variant."""
    callbacks = state.callbacks
    with_settings = state.stored_signature["changeable"]["callbacks"]
    parent_callbacks = saved["callbacks"][0]
    users_callbacks = [name for name in callbacks.named if callbacks.stored_key(name) == name]  # all but the schedules
    added = [name for name in users_callbacks if name not in parent_callbacks]
    return [f"callbacks: absent -> {name}" for name in added if name not in with_settings]


def _without_scores(saved: CheckpointState, train_metrics: TrainMetrics) -> CheckpointState:
    """Leave out what the parent has measured, and the changes of code that its own callbacks had made."""
    state = saved.copy()
    state["best"] = {}
    state["running"] = train_metrics.state_dict()
    state["unsaved"] = []
    return state


def _place_in_other_batches(
    plan: FitPlan, progress: Progress, saved: CheckpointState, batch_sizes: tuple[int | None, int | None]
) -> None:
    """Find the branch's first batch. With both `batch_sizes`, it is the one that holds the parent's next sample."""
    data_epoch, batch_number = progress.next_batch
    parent_batch_size, batch_size = batch_sizes
    if parent_batch_size and batch_size:
        start = plan.train.start_with_other_batch_size(
            saved["streams"], data_epoch, batch_number * parent_batch_size // batch_size
        )
    else:
        start = plan.train.start_on_other_data(data_epoch)
    saved["streams"] = start.states
    progress.data_position = (start.epoch, start.batch_number)
    progress.data_since_step = progress.step
    steps_before = plan.train.steps_in(start.epoch) if start.epoch else 0
    progress.data_offset = None if steps_before is None else progress.step - int(steps_before) - start.batch_number


def _align_epochs(plan: FitPlan, progress: Progress, parent_steps_per_epoch: int | None) -> None:
    """Make the run's epoch fit the branch's data, and keep the schedules at the point that they have reached."""
    data_position = progress.next_batch
    if not plan.steps_per_epoch:
        progress.batch = data_position[1]
    elif plan.steps_per_epoch != parent_steps_per_epoch:
        progress.batch = 0
    progress.data_position = None if data_position == (progress.epoch, progress.batch) else data_position
    steps_before = plan.steps_in(progress.epoch) if progress.epoch else 0
    progress.schedule_offset = 0 if steps_before is None else progress.step - int(steps_before) - progress.batch
    plan.follow_epoch_lengths(progress)


def _apply_length(
    state: TrainerState,
    plan: FitPlan,
    progress: Progress,
    parent: Path,
    changes: list[str],
    *,
    has_other_schedule: bool,
) -> None:
    """Give the branch its length. With nothing changed, a parent that was stopped early stays so."""
    if changes:
        progress.stopped = None
        progress.stopped_by = None
    plan.apply_length_to_branch(progress, parent, state.schedules.all, has_other_schedule=has_other_schedule)
    is_over = plan.is_over(progress)
    if is_over and changes and progress.ended:
        raise SettingError(
            f"{parent} has run its {plan.length}, so a branch of that length would do nothing with this change: "
            f"{'; '.join(changes)}. A branch's length counts from its parent's start, so give it more."
        )
    progress.ended = progress.ended and is_over
