"""Whether a `fit` may go on from a folder's checkpoint, and what that changes. A refusal leaves the folder as it is."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle._engine.plan import FitPlan, Progress
from treadle._engine.resume.data_signature import Contents
from treadle._engine.resume.signature import ResumeSignature
from treadle._engine.trainer_state import TrainerState
from treadle.errors import SettingError


def check_resume(
    state: TrainerState,
    identity: ResumeSignature,
    plan: FitPlan,
    saved: Mapping[str, Any],
    folder: Path,
    *,
    same_torch: bool,
) -> tuple[Progress, list[str]]:
    """The progress to go on from, and the accepted changes in words."""
    progress = Progress(**saved["progress"])
    is_behind = plan.is_behind(progress)
    _forget_what_the_run_changed(state, identity, saved)
    edits = _edits_between_stages(identity, saved) if _is_next_stage(state, plan, progress) else []
    accept = plan.accept_changes or is_behind
    changes = edits + identity.changes_from(saved["identity"], folder, accept=accept, same_libraries=same_torch)
    changes += _changes_of_content(state, plan, progress, saved["content"], folder)
    if is_behind:
        return progress, []
    if progress.stopped:
        lost_its_stopper = plan.accept_changes and progress.stopped_by not in (None, *state.callbacks.named)
        changes += [f"callbacks: {progress.stopped_by} -> absent"] if lost_its_stopper and not changes else []
        if changes or plan.is_longer(progress):
            progress.stopped = progress.stopped_by = None
    new_length = [] if progress.stopped else plan.adopt(progress, folder, state.schedules)
    progress.ended = progress.ended and plan.is_over(progress)
    if progress.ended and changes and not new_length:
        raise SettingError(
            f"{folder} has ended, so this change would do nothing: {'; '.join(changes)}. Give it more epochs too."
        )
    if progress.step and not progress.ended and state.trained_to != progress.step:
        changes += _restarted_iterators(state, plan, folder)
    _keep_script_seed(state, saved["script seed"], folder, has_ended=progress.ended)
    return progress, changes + new_length


def _is_next_stage(state: TrainerState, plan: FitPlan, progress: Progress) -> bool:
    """A script that asks its own Trainer for more epochs means the edits that it has made to its data or its loss."""
    return state.script.content.follows_own_fit and plan.is_longer(progress)


def _edits_between_stages(identity: ResumeSignature, saved: Mapping[str, Any]) -> list[str]:
    """They are recorded, and taken out of the comparison."""
    before, now = saved["identity"]["changeable"], identity.as_dict()["changeable"]
    names = [name for name in now if name.startswith(("loss setting", "update setting")) and name in before]
    return [f"{name}: {old} -> {now[name]}" for name in names if (old := before.pop(name)) != now[name]]


def _restarted_iterators(state: TrainerState, plan: FitPlan, folder: Path) -> list[str]:
    names = state.changes.iterators()
    if names and not plan.accept_changes:
        raise SettingError(
            f"{folder} cannot resume exactly, since the place of the iterator {names[0]} is not saved. Choose its "
            "items by trainer.step, or let it start again: fit(..., accept_changes=True)."
        )
    return [f"{name}: starts again" for name in names]


def _changes_of_content(
    state: TrainerState, plan: FitPlan, progress: Progress, saved: list[Contents], folder: Path
) -> list[str]:
    content = state.script.content
    is_behind = plan.is_behind(progress)
    names = content.changed_sets(saved, is_behind=is_behind)
    if names and (is_behind or not (plan.accept_changes or _is_next_stage(state, plan, progress))):
        raise SettingError(
            f"{folder} was started on other data: the samples of {' and '.join(map(repr, names))} are not the same. "
            "Name another folder for a new run, as for each fold. If the data is made at random, call treadle.seed(0) "
            "first. To go on with the new data, pass fit(..., accept_changes=True)."
        )
    return [f"data of {name}: other samples" for name in names]


def _forget_what_the_run_changed(state: TrainerState, identity: ResumeSignature, saved: Mapping[str, Any]) -> None:
    """An objective's counter is no setting, though it looks like one when the same object serves a second Trainer."""
    for _, name in (saved["variables"] or [{}])[0]:
        for key in {f"loss setting {name}", f"update setting {name}"} & saved["identity"]["changeable"].keys():
            identity.changeable[key] = state.identity["changeable"][key] = saved["identity"]["changeable"][key]


def _keep_script_seed(state: TrainerState, stored: int | None, folder: Path, *, has_ended: bool) -> None:
    """A run goes on with its own seed. But one seed's results must not be returned for another's."""
    seed = state.script.seed
    if has_ended and None not in (stored, seed.from_script) and stored != seed.from_script:
        raise SettingError(
            f"{folder} has ended, and was started after treadle.seed({stored}), not treadle.seed({seed.from_script}). "
            "Give each seed a folder of its own."
        )
    seed.from_script = stored
