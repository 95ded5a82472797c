"""A session's work in the run's folder beside checkpoints: the lock, `run.json`, the log files and the live report."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from treadle import _codec
from treadle._checkpoint.store import Checkpoint, CheckpointStore
from treadle._data.batch import Batch
from treadle._engine.conditions import StoredConditions, changed_conditions
from treadle._engine.parent_run import ParentRun, require_same_parent
from treadle._engine.plan import FitPlan
from treadle._engine.resume.signature import USER_SETTINGS_KEY
from treadle._engine.score_names import ema_set_name
from treadle._engine.trainer_state import TrainerState
from treadle._logging import pictures
from treadle._logging.log_files import LogFiles
from treadle._logging.name_lists import first_names
from treadle._logging.run_logger import RunLogger
from treadle._remote import reading
from treadle._run.files import reporting_write_errors, to_json
from treadle._run.lock import RunLock
from treadle._run.metadata import RunMetadata, failed_before_first_update
from treadle._step.updater import NonFiniteStep
from treadle.errors import SettingError, warn
from treadle.metrics import ConfusionMatrix

_MAX_NAMES_SHOWN = 16


class Report(Protocol):
    """A view of the run that is kept up to date while it trains. This is all that the engine knows of it."""

    def is_due(self) -> bool:
        """Return whether it is time to write it again. This is asked at every step."""

    def write(self) -> None:
        """Write it, from what the run's folder holds."""


class FolderContents(NamedTuple):
    """What the run's folder held when the session began."""

    folder: Path
    checkpoint: Checkpoint | None
    """The newest one."""
    previous_attempt: dict[str, Any]
    """The last session's entry in `run.json`. It is empty for a new run."""
    failed_untrained: bool
    """Whether the run failed before its first update, and so has nothing to lose by starting afresh."""
    parent: ParentRun | None
    """The run to branch from, unless the folder holds the branch already."""


class RunRecord:
    """Records one session, which `run.json` calls an attempt.

    Only rank 0 calls `open` and `begin_attempt`. On the other ranks the remaining methods write nothing.

    Args:
        folder: The run's folder.
        state: The state, whose progress and settings are recorded.
        plan: What `fit` was asked to do.
        logger: It is given the log files once the attempt begins.
        info: The user's own entries for `run.json`. They are stored without being read.
        make_report: Makes the live report from the folder and the logger, when the attempt begins.
    """

    def __init__(
        self,
        folder: Path,
        state: TrainerState,
        plan: FitPlan,
        logger: RunLogger,
        info: Mapping[str, object],
        *,
        make_report: Callable[[Path, RunLogger], Report],
    ) -> None:
        self.folder = folder
        self.logger = logger
        self.store = CheckpointStore(folder)
        self.metadata: RunMetadata | None = None
        self._state = state
        self._plan = plan
        self._info = info
        self._make_report = make_report
        self._report: Report | None = None

    def open(self, stack: ExitStack, downloads: ExitStack) -> FolderContents:
        """Make the folder, lock it until `stack` closes, and return what it holds.

        A parent in a store can be read until `downloads` closes.
        """
        with reporting_write_errors(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        stack.callback(RunLock(self.folder).release)
        self.metadata = RunMetadata(self.folder)
        self.store.restore_pinned()
        checkpoint = self.store.newest()
        failed_untrained = failed_before_first_update(self.metadata.data)
        source = self._plan.from_checkpoint
        if source and (checkpoint is None or failed_untrained):
            local_source = downloads.enter_context(reading.fetched(source, reading.PARENT))
            if checkpoint is None or local_source.exists():
                parent = ParentRun.find(local_source, self.folder)
                return FolderContents(self.folder, None, parent.last_attempt, failed_untrained, parent)
        if source:
            require_same_parent(source, self.folder, self.metadata.data)
        return FolderContents(self.folder, checkpoint, self.metadata.previous, failed_untrained, None)

    def require_nothing_to_lose(self, parent: ParentRun | None) -> None:
        """Raise if a start without a checkpoint would write over the results of a run that saves none.

        The same run may be trained again, since it gives the same results.
        """
        assert self.metadata is not None
        stored = self.metadata.data
        if stored.get("saves_checkpoints", True) or failed_before_first_update(stored):
            return
        if self._state.last_trained_step:
            reason = "and this Trainer's model has been trained since it began"
        elif stored.get("digest") != self._digest(parent):
            reason = "and its settings or its data were not these"
        else:
            return
        raise SettingError(
            f"{self.folder} holds a run that has no checkpoint to go on from (checkpoint_every=None), {reason}. "
            "Name another folder for a new run."
        )

    def begin_attempt(
        self,
        checkpoint: Checkpoint | None,
        changes: list[str],
        conditions: StoredConditions,
        metrics: Mapping[str, object],
        *,
        parent: ParentRun | None,
        saves_checkpoints: bool,
    ) -> None:
        """Clear away what is newer than `checkpoint`, add the attempt to `run.json`, and open the logs and the report.

        `changes` are the changed settings that the resume has accepted, or by which a new branch differs from `parent`.
        """
        assert self.metadata is not None
        progress = self._state.progress
        condition_changes: list[str] = []
        if checkpoint and progress.step:
            condition_changes = changed_conditions(self.metadata.previous, conditions)
        if condition_changes:
            listed = "; ".join(condition_changes)
            warn(f"{self.folder} goes on, but no longer bit for bit, as this has changed: {listed}.")
        if checkpoint is None:
            self.metadata.forget_start()
        if parent:
            self.store.remove_all()  # what a start that failed has left
            condition_changes = changed_conditions(parent.last_attempt, conditions)
        self.store.clear_after(checkpoint)
        pictures.clear_after(self.folder, progress.step if checkpoint else -1)
        self.metadata.begin(
            progress.step,
            dict(conditions),
            changes + condition_changes,
            settings=self._settings(),
            info=dict(self._info),
            higher_is_better=self._monitored_directions(),
            labels=_class_names(metrics),
            total_steps=self._plan.total_steps(progress),
            saves_checkpoints=saves_checkpoints,
            digest=None if saves_checkpoints else self._digest(parent),
            **(parent.entries_for_branch(self.folder) if parent else {}),
        )
        log_lengths = checkpoint.manifest["logs"] if checkpoint else {}
        if parent:
            log_lengths = parent.copy_step_log(self.folder)
        self.logger.logs = LogFiles(self.folder, self._set_names(), log_lengths, progress.history)
        if parent:
            self.logger.log_message(f"Branching {self.folder} from {parent.folder} at step {parent.step:,}.", "bold")
        self._announce(is_resumed=checkpoint is not None, is_new_branch=parent is not None)
        shown_changes = changes + condition_changes if parent else changes  # a resume has warned of its conditions
        for change in shown_changes:
            self.logger.log_message(f"Changed {change}", "yellow")
        self._report = self._make_report(self.folder, self.logger)
        if not progress.step or parent:  # a run that resumes has a report, which is soon due
            self._report.write()

    def note_change(self, step: int, change: str) -> None:
        """Add to the run's list of changes in `run.json`."""
        if self.metadata:
            self.metadata.note_change(step, change)

    def note_skipped_step(self, step: int, batch: Batch, skip: NonFiniteStep, limit: int) -> None:
        """Say which samples a step had that `skip_nonfinite` has skipped, and add it to `run.json`."""
        samples = [self._plan.train.name_sample(index) for index in batch.indices]
        has_names = all(position < len(samples) for position in skip.suspects)
        suspects = [samples[position] if has_names else f"row {position}" for position in skip.suspects]
        text = f"Step {step:,} was skipped ({self._state.progress.num_skipped} of at most {limit}): {skip.problem}."
        if suspects and len(suspects) != len(samples):
            text += f" Not finite by themselves: {first_names(suspects, _MAX_NAMES_SHOWN)}."
        elif samples:
            text += f" Its samples: {first_names(samples, _MAX_NAMES_SHOWN)}."
        self.logger.log_message(text, "yellow")
        if samples:
            self.logger.log_to_file(f"All the samples of step {step:,}: {', '.join(samples)}")
        if self.metadata:
            self.metadata.note_skipped_step(step, skip.problem, suspects, samples)

    def note_model_cost(self, cost: Mapping[str, object], summary: str) -> None:
        """Print the `summary` of the model's parameters and FLOPs, and put the numbers into `run.json`."""
        self.logger.log_message(summary)
        if self.metadata:
            self.metadata.update(model=cost)

    def refresh_report_if_due(self) -> None:
        if self._report and self._report.is_due():
            self.logger.record_timing(self._state.progress.step)
            self._report.write()
            self.logger.add_time("saving")

    def write_report(self) -> None:
        if self._report:
            self._report.write()

    def close_logs(self) -> None:
        if self.logger.logs:
            self.logger.logs.close()
            self.logger.logs = None

    def _digest(self, parent: ParentRun | None) -> str:
        """Return a digest of all that a resume would compare, for a run that has no checkpoint to hold it."""
        state = self._state
        compared = [
            state.stored_signature,
            state.data_signature.state_dict(),
            self._plan.length,
            parent and parent.digest,
        ]
        return _codec.digest(to_json(compared))

    def _settings(self) -> dict[str, Any]:
        """Return the run's settings in one flat dict, with its length and the user's own settings last."""
        signature = self._state.stored_signature
        settings = signature["fixed"] | signature["changeable"]
        user_settings = settings.pop(USER_SETTINGS_KEY)
        settings[self._plan.length.unit] = self._plan.length.amount
        return settings | user_settings

    def _monitored_directions(self) -> dict[str, bool]:
        """Return whether higher is better, for each monitored value. A reader cannot tell that from the logs."""
        tracker = self._state.best_tracker
        return {name: tracker.higher_is_better(name) for name in tracker.monitored if tracker.knows_direction(name)}

    def _set_names(self) -> list[str]:
        names = ["train", *self._plan.val]
        if self._state.updater.ema:
            names += [ema_set_name(name) for name in self._plan.val]
        return names

    def _announce(self, *, is_resumed: bool, is_new_branch: bool) -> None:
        """Say where the run resumes, or that there is nothing to train."""
        progress = self._state.progress
        if self._plan.is_earlier_stage(progress):
            self.logger.log_message(
                f"NOTHING TO TRAIN: {self.folder} was extended, and is at step {progress.step:,}.", "bold yellow"
            )
        elif progress.ended and is_new_branch:
            self.logger.log_message(
                "NOTHING TO TRAIN: the parent has ended, and the branch changes nothing, so these are the parent's "
                "results. Give the branch more epochs, or start it from an earlier checkpoint.",
                "bold yellow",
            )
        elif progress.ended:
            how = f"was stopped ({progress.stopped})" if progress.stopped else "has already finished"
            self.logger.log_message(
                f"NOTHING TO TRAIN: {self.folder} {how}, at epoch {progress.current_epoch}, step {progress.step:,}. "
                "These are its old results. Give it more epochs to go on, or name another folder for a new run or a "
                "branch (from_checkpoint=).",
                "bold yellow",
            )
        elif is_resumed:
            self.logger.log_message(
                f"Resuming {self.folder} at step {progress.step:,}, in epoch {progress.epoch + 1}.", "bold"
            )


def _class_names(metrics: Mapping[str, object]) -> dict[str, list[str]]:
    """Return the class names of each confusion matrix that has them. The logs hold only its counts."""
    return {
        name: list(metric.names)
        for name, metric in metrics.items()
        if isinstance(metric, ConfusionMatrix) and metric.names
    }
