"""The start-up of a session: opening the run, going back to its checkpoint, and calling `on_start`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from treadle._checkpoint.async_writer import AsyncCheckpointWriter
from treadle._checkpoint.hashing import on_main_sharing_hashing
from treadle._data.map_style import MapStyleFeed
from treadle._engine import determinism, history_rows
from treadle._engine.conditions import Conditions
from treadle._engine.micro_batch import MicroBatchSize
from treadle._engine.resume.restore import CheckpointRestorer
from treadle._engine.resume.start import call_on_start, start_or_resume
from treadle._engine.validation_check import check_validation_sets
from treadle._logging.name_lists import first_names
from treadle._remote.location import locate
from treadle.errors import SettingError

if TYPE_CHECKING:
    from treadle._engine.session import FitSession

_MAX_LAYERS_NAMED = 3


class SessionStartup:
    """Takes a session to its first step: call `open_run`, and then enter `training_started`."""

    def __init__(
        self, session: "FitSession", conditions: Conditions, micro_batch: MicroBatchSize, *, saves_checkpoints: bool
    ) -> None:
        self._session = session
        self._conditions = conditions
        self._micro_batch = micro_batch
        self._saves_checkpoints = saves_checkpoints
        self._world = session.state.strategy.world
        self._restorer: CheckpointRestorer | None = None
        self._downloads = ExitStack()
        """Holds the checkpoints that were fetched from a store, until they are restored."""
        self._needs_first_save = False
        """Whether the run is new, or has accepted changes that no checkpoint has yet."""
        self._is_new_variant = False
        """Whether the run is a new branch that differs from its parent in more than its length."""

    def open_run(self, stack: ExitStack, data_content: str | None) -> None:
        """Lock the folder until `stack` closes, go back to its checkpoint if it has one, and record the attempt."""
        session = self._session
        saves_checkpoints = self._saves_checkpoints
        stack.enter_context(self._downloads)
        open_record = partial(session.record.open, stack, self._downloads)
        parent = session.plan.from_checkpoint
        if session.remote.is_on_one_disk and not (parent and locate(parent)):
            contents = on_main_sharing_hashing(self._world, open_record)
        else:  # the other ranks may not see what rank 0 reads
            contents = self._world.on_main(open_record)
        contents = session.remote.on_this_machine(contents, self._downloads)
        if contents.checkpoint and not saves_checkpoints:
            raise SettingError(
                f"{contents.folder} has checkpoints, so it cannot go on with checkpoint_every=None. Give an interval, "
                "or branch into another folder with from_checkpoint=."
            )
        start = start_or_resume(session.state, session.plan, session.train_metrics, contents)
        if start.checkpoint is None:
            self._world.on_main(lambda: session.record.require_nothing_to_lose(start.parent))
        self._is_new_variant = start.is_variant
        self._restorer = start.restorer
        self._needs_first_save = start.checkpoint is None or bool(start.changes)
        threads = self._conditions.threads
        if start.checkpoint:
            session.checkpoint_writer = AsyncCheckpointWriter(
                session.record.store, self._world, start.checkpoint.manifest
            )
        has_same_processes = contents.previous_attempt.get("processes") == self._world.size
        if start.restorer and has_same_processes and not self._conditions.invariant:
            threads = contents.previous_attempt.get("threads") or threads
        stack.enter_context(determinism.threads(threads))
        conditions = self._conditions.as_stored(
            micro_batch=self._micro_batch.requested, data_content=data_content, threads=threads
        )
        begin_attempt = partial(session.record.begin_attempt, parent=start.parent, saves_checkpoints=saves_checkpoints)
        metrics = session.evaluator.new_accumulator().metrics
        self._world.on_main(lambda: begin_attempt(start.checkpoint, start.changes, conditions, metrics))
        session.remote.start_uploading()
        if start.parent:
            labels = start.parent.labels_for_branch(is_variant=start.is_variant)
            adopted = session.checkpoint_writer.adopt_weights(start.parent.checkpoint, labels)
            tracker = session.state.best_tracker
            tracker.best = {name: best for name, best in tracker.best.items() if f"best:{name}" in adopted}

    @contextmanager
    def training_started(self) -> Iterator[None]:
        """Make the last preparations for the first step, and call `on_exit` afterwards."""
        session = self._session
        state = session.state
        session.evaluator.prediction_seeds.start_fit()
        self._micro_batch.start_fit(
            state.progress, session.plan.train, session.evaluator, may_halve=state.updater.retries_on_oom
        )
        with ExitStack() as stack:
            stack.enter_context(determinism.explaining_nondeterministic_operations())
            stack.callback(state.kept_weights.end_hook)
            self._start_callbacks(stack)
            stack.callback(session.logger.flush_quietly)  # before `on_exit`, in which trackers read the last steps
            session.logger.start_clock(session.workload)
            yield

    def _start_callbacks(self, stack: ExitStack) -> None:
        """Call `on_start`, finish restoring the checkpoint around it, and have `stack` call `on_exit`."""
        session = self._session
        state = session.state
        progress = state.progress
        will_train = not progress.ended and not session.plan.is_earlier_stage(progress)
        if progress.step == 0:  # a resume from here calls `on_start` again, on the state as it was before
            self._save_first_checkpoint()
        is_untried = will_train and (progress.step == 0 or self._is_new_variant)
        if is_untried:
            self._check_new_run()
        if progress.ended:
            state.callbacks.catch_up(session.trainer)
        if will_train or (self._restorer and self._restorer.needs_on_start):
            stack.callback(state.callbacks.call, "on_exit", session.trainer)
            state.schedules.start_at(session.plan.clock(progress))
            call_on_start(session.trainer, state, self._restorer)
        self._restorer = None  # it holds a copy of the whole state
        self._downloads.close()
        if is_untried and session.plan.check_validation and not session.plan.validates_before_training(progress):
            check_validation_sets(state, session.plan, session.evaluator)
        self._save_first_checkpoint()

    def _check_new_run(self) -> None:
        """Refuse data that cannot be repeated and misspelt names, and mention layers that stay in evaluation mode."""
        session = self._session
        if self._conditions.deterministic and isinstance(session.plan.train, MapStyleFeed):
            self._world.on_main(session.plan.train.refuse_if_unrepeatable)
        history_rows.check_watched_names(session.state, session.plan, session.evaluator)
        if layers := session.state.training_mode.eval_layer_names():
            names = first_names(layers, _MAX_LAYERS_NAMED)
            session.logger.log_message(f"Left in evaluation mode by the script, and trained so: {names}.")

    def _save_first_checkpoint(self) -> None:
        """Save a new run, or one with newly accepted changes, unless that has been done."""
        session = self._session
        if self._needs_first_save:
            self._needs_first_save = False
            session.save_checkpoint()
            self._world.on_main(session.checkpoint_writer.wait)
