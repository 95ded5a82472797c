"""Whether a `fit` may go on from a checkpoint, and which changes it accepts in doing so.

The rule for changed settings is in `_run/resume_policy.py`. The checks of the data, the length and the seed are here.
A refusal is a `SettingError`, and leaves the run's folder as it is.
"""

from pathlib import Path
from typing import get_args

from treadle._engine.checkpoint_state import CheckpointState
from treadle._engine.plan import FitPlan
from treadle._engine.progress import Progress
from treadle._engine.resume.data_signature import ContentBySet
from treadle._engine.resume.function_signature import Role, setting_key
from treadle._engine.resume.signature import ResumeSignature, StoredSignature
from treadle._engine.run_seed import RunSeed
from treadle._engine.trainer_state import TrainerState
from treadle.errors import SettingError


def check_resume(
    state: TrainerState,
    signature: ResumeSignature,
    plan: FitPlan,
    saved: CheckpointState,
    folder: Path,
    *,
    same_torch: bool,
) -> tuple[Progress, list[str]]:
    """Return the progress to go on from, and the accepted changes in words. Raise if the run may not resume."""
    progress = Progress.from_state_dict(saved["progress"])
    is_earlier_stage = plan.is_earlier_stage(progress)

    # The settings and the data.
    ignore_variables_that_the_run_changed(state, signature, saved)
    changes = []
    if _is_next_stage(state, plan, progress):
        changes += _accept_edits_between_stages(signature, saved["identity"])
    accept = plan.accept_changes or is_earlier_stage
    changes += signature.changes_from(saved["identity"], folder, accept=accept, same_torch=same_torch)
    changes += _check_data(state, plan, progress, saved["content"], folder)
    if is_earlier_stage:
        return progress, []

    # A run that was stopped early stays stopped, unless something has changed or it is given more epochs.
    if progress.stopped:
        stopper_is_gone = progress.stopped_by is not None and progress.stopped_by not in state.callbacks.named
        if stopper_is_gone and plan.accept_changes and not changes:
            changes.append(f"callbacks: {progress.stopped_by} -> absent")
        if changes or plan.extends_run(progress):
            progress.stopped = None
            progress.stopped_by = None

    # The length.
    length_change = None if progress.stopped else plan.apply_length(progress, folder, state.schedules.all)
    progress.ended = progress.ended and plan.is_over(progress)
    if progress.ended and changes and length_change is None:
        raise SettingError(
            f"{folder} has ended, so this change would do nothing: {'; '.join(changes)}. Give it more epochs too, or "
            "branch into another folder from one of its checkpoints, with from_checkpoint=."
        )

    if progress.step and not progress.ended and state.last_trained_step != progress.step:
        changes += _check_iterators(state, plan, folder)
    _restore_script_seed(state.seed, saved["script seed"], folder, has_ended=progress.ended)
    if length_change is not None:
        changes.append(length_change)
    return progress, changes


def _is_next_stage(state: TrainerState, plan: FitPlan, progress: Progress) -> bool:
    """Return whether a script asks its own Trainer for more epochs. It then means its edits to the data or the loss."""
    return state.data_signature.follows_own_fit and plan.extends_run(progress)


def ignore_variables_that_the_run_changed(
    state: TrainerState, signature: ResumeSignature, saved: CheckpointState
) -> None:
    """Give such variables their saved value in the signature.

    An objective's counter is no setting, though it looks like one when the same object serves a second Trainer.
    """
    saved_settings = saved["identity"]["changeable"]
    changed_on_rank_zero = saved["variables"][0] if saved["variables"] else {}
    for _, name in changed_on_rank_zero:
        for role in get_args(Role):
            key = setting_key(role, name)
            if key in saved_settings:
                signature.changeable[key] = saved_settings[key]
                state.stored_signature["changeable"][key] = saved_settings[key]


def _accept_edits_between_stages(signature: ResumeSignature, saved: StoredSignature) -> list[str]:
    """Return the edits to values that the loss or the update reads, and take those values out of `saved`."""
    edits = []
    for key, new in signature.as_stored()["changeable"].items():
        if key in signature.key_groups.function_settings and key in saved["changeable"]:
            old = saved["changeable"].pop(key)
            if old != new:
                edits.append(f"{key}: {old} -> {new}")
    return edits


def _check_data(
    state: TrainerState, plan: FitPlan, progress: Progress, saved: list[ContentBySet], folder: Path
) -> list[str]:
    """Return a change for each set whose samples differ from the checkpoint's. Raise unless that is accepted."""
    is_earlier_stage = plan.is_earlier_stage(progress)
    names = state.data_signature.changed_sets(saved, is_earlier_stage=is_earlier_stage)
    is_accepted = not is_earlier_stage and (plan.accept_changes or _is_next_stage(state, plan, progress))
    if names and not is_accepted:
        raise SettingError(
            f"{folder} was started on other data: the samples of {' and '.join(map(repr, names))} are not the same. "
            "Name another folder for a new run, as for each fold. If the data is made at random, call treadle.seed(0) "
            "first. To go on with the new data, pass fit(..., accept_changes=True), or branch into another folder "
            f"with from_checkpoint={str(folder)!r}."
        )
    return [f"data of {name}: other samples" for name in names]


def _check_iterators(state: TrainerState, plan: FitPlan, folder: Path) -> list[str]:
    """Return a change for each iterator that the objective draws from, which starts again. Raise unless accepted."""
    names = state.changes.iterators()
    if names and not plan.accept_changes:
        raise SettingError(
            f"{folder} cannot resume exactly, since the position of the iterator {names[0]} is not saved. Choose its "
            "items by trainer.step, or let it start again: fit(..., accept_changes=True), or in a branch with "
            "from_checkpoint=."
        )
    return [f"{name}: starts again" for name in names]


def _restore_script_seed(seed: RunSeed, stored: int | None, folder: Path, *, has_ended: bool) -> None:
    """A run goes on with its own seed. But raise if one seed's results would be returned for another's."""
    if has_ended and stored is not None and seed.from_script is not None and stored != seed.from_script:
        raise SettingError(
            f"{folder} has ended, and was started after treadle.seed({stored}), not treadle.seed({seed.from_script}). "
            "Give each seed a folder of its own. It can share this run's beginning, with from_checkpoint=."
        )
    seed.from_script = stored
