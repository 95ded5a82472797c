"""`FitSession`: one call of `fit`, from a start or a resume to whatever ends it, and the checkpoints that it saves.

Starting is in `startup.py`, ending in `ending.py`, and `run.json` and the logs in `run_record.py`.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from signal import Signals
from typing import NamedTuple

from treadle import _seeding
from treadle._checkpoint.async_writer import AsyncCheckpointWriter
from treadle._data.batch import Batch
from treadle._engine import determinism
from treadle._engine.conditions import Conditions
from treadle._engine.current_step import CurrentStep
from treadle._engine.diagnostics.workload import TrainingWorkload
from treadle._engine.ending import OUT_OF_TIME, Outcome, SessionEnding
from treadle._engine.interrupts.signals import SignalHandler, exception_for_signal
from treadle._engine.malloc_tuning import keeping_freed_memory
from treadle._engine.micro_batch import MicroBatchSize
from treadle._engine.plan import FitPlan
from treadle._engine.remote_run import RemoteRun
from treadle._engine.resume.restore import cannot_rebuild_error
from treadle._engine.run_record import RunRecord
from treadle._engine.saving import SavePolicy
from treadle._engine.startup import SessionStartup
from treadle._engine.trainer_state import TrainerState
from treadle._output import guarded_streams
from treadle._scoring.evaluation import Evaluator
from treadle._scoring.metric_merging import MetricsByRank, MetricsInFixedOrder
from treadle._scoring.train_metrics import TrainMetrics
from treadle._step.updater import UpdateHooks
from treadle._watchdog import Watchdog
from treadle.callbacks import Loop
from treadle.errors import RunError, SettingError


class StopRequest(NamedTuple):
    """A call of `trainer.stop`."""

    reason: str
    callback: str | None
    """The name of the callback that asks, if one does."""


class FitSession:
    """Holds what the training loop works with, sets the run up around it, and saves checkpoints.

    Args:
        trainer: What the callbacks are given.
        state: The parts whose state a checkpoint holds.
        plan: The data and the length that `fit` was given.
        evaluator: Scores the validation sets.
        record: Writes `run.json`, the logs and the live report.
        conditions: The device, the precision and so on.
        micro_batch: The size of the micro-batches.
        save_policy: When a checkpoint is due, and when it is pinned.
    """

    def __init__(
        self,
        *,
        trainer: Loop,
        state: TrainerState,
        plan: FitPlan,
        evaluator: Evaluator,
        record: RunRecord,
        conditions: Conditions,
        micro_batch: MicroBatchSize,
        save_policy: SavePolicy,
    ) -> None:
        self.trainer = trainer
        self.state = state
        self.plan = plan
        self.evaluator = evaluator
        self.record = record
        self.logger = record.logger
        self._conditions = conditions
        self._micro_batch = micro_batch
        self._save_policy = save_policy
        self._world = state.strategy.world
        save_policy.check_plan(plan)

        accumulator = evaluator.new_accumulator(plan.train, training=True)
        merging = MetricsByRank(accumulator, self._world)
        if conditions.invariant:
            merging = MetricsInFixedOrder(accumulator, self._world, evaluator.new_accumulator(training=True))
        self.train_metrics = TrainMetrics(
            accumulator,
            merging,
            self._world,
            self.logger,
            plan.train.name_samples,
            on_cpu=conditions.is_on_cpu,
        )
        self.current_step = CurrentStep(
            self._world,
            conditions.device,
            keeps_split_outputs=state.callbacks.needs_outputs,
        )
        self.update_hooks = UpdateHooks(
            record=self.train_metrics.record,
            observe=self.current_step.observe,
            on_gradients=self._call_on_gradients,
            records_outputs=bool(self.train_metrics.metrics),
        )
        self._shares_loss = self._world.size > 1 and state.callbacks.may_read_loss
        self.checkpoint_writer = AsyncCheckpointWriter(record.store, self._world, {})
        self.workload = TrainingWorkload(state.strategy, record)
        self._ending = SessionEnding(state, plan, record, saves_checkpoints=save_policy.saves_checkpoints)
        log_line = partial(self.logger.log_to_file_from_any_rank, record.folder)
        self._watchdog = Watchdog(self._world, state.strategy.objective, log_line)
        self.remote = RemoteRun(record.folder, self._world, self.logger, partial(self._watchdog.heartbeat, "uploading"))
        self._signals = SignalHandler(
            self._watchdog,
            is_single_process=self._world.size == 1,
            save=self._save_and_wait,
            record_end=self._ending.record_interruption,
        )

        self.stop_request: StopRequest | None = None
        self.wants_save = False
        self._wants_pin = False
        self._last_save_time = time.monotonic()
        self._startup = SessionStartup(self, conditions, micro_batch, saves_checkpoints=save_policy.saves_checkpoints)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Start or resume the run and call `on_start`. Afterwards, record how it ended and undo the set-up."""
        data_content = self.plan.train.describe_content()
        with self._process_set_up(), self._run_opened(data_content), self._startup.training_started():
            yield

    def next_batch(self, batches: Iterator[Batch], step: int) -> Batch:
        """Return the batch for `step`. A signal during the wait for it saves the run and ends it."""
        batch = self._signals.next_batch(batches)
        self.workload.count_tokens(batch)
        self.current_step.begin(step, batch)
        self.train_metrics.step_log.open_step = step
        self.state.updater.num_skipped = self.state.progress.num_skipped
        return batch

    def check_first_step(self, batch: Batch) -> None:
        """With `invariant=True`, refuse an objective that remembers its earlier calls."""
        accumulator = self.state.updater.accumulator
        if self._conditions.deterministic and self._conditions.invariant:
            with self.state.changes.variables.preserved():
                accumulator.refuse_hidden_state(batch.micro_batches, (self.state.seed.value, "step", 1))

    def after_update(self, step: int, batch: Batch) -> None:
        """Record the step if it was skipped, and have its loss ready for `on_step`."""
        if self._shares_loss:
            self.current_step.share_loss()
        updater = self.state.updater
        if updater.last_skip:
            self.state.progress.num_skipped += 1
            self.record.note_skipped_step(step, batch, updater.last_skip, updater.max_skips)
            updater.last_skip = None

    def request_save(self, *, pin: bool) -> None:
        """Ask for a checkpoint at the end of this step."""
        if not self._save_policy.saves_checkpoints:
            raise SettingError("trainer.save() needs checkpoints, and the Trainer has checkpoint_every=None.")
        self.wants_save = True
        self._wants_pin |= pin

    def halve_micro_batch(self, failed_size: int) -> None:
        """Go on with half of the micro-batch size that ran out of memory, and record the change."""
        progress = self.state.progress
        size = self._micro_batch.halve(failed_size, progress, self.plan.train, self.evaluator)
        change = f"micro_batch: {failed_size} -> {size} (out of memory)"
        self.logger.log_message(f"Changed {change}", "yellow")
        self.record.note_change(progress.step, change)

    def confirm_resume(self) -> None:
        """Raise if the resume has lost a change that the run had made and that its checkpoint could not hold.

        Call this after the first step. A forward pass makes some such changes again, such as a cache that it keeps.
        """
        changes = self.state.changes
        lost = sorted(set(changes.unconfirmed) - set(changes.unsavable_changes()))
        changes.unconfirmed = []
        if lost and not self.plan.accept_changes:
            raise cannot_rebuild_error(self.record.folder, lost, " To go on without it, pass accept_changes=True.")
        for change in lost:
            self.record.note_change(self.state.progress.step - 1, f"undone by the resume: {change}")

    def sync_decisions(self, *, caller_left: bool) -> bool:
        """Agree between the processes whether to stop the run and whether to save.

        Return whether all of them must leave the loop, because of a signal, the time limit, or a caller that has left.
        """
        progress = self.state.progress
        self._watchdog.heartbeat("saving")
        self.checkpoint_writer.raise_if_failed()
        self.remote.raise_if_lost()
        any_stops, any_saves, signal_number, any_left, is_out_of_time = self._world.maximum(
            self.stop_request is not None,
            self._is_save_due(),
            self._signals.received,
            caller_left,
            self.plan.is_out_of_time(),
        )
        if is_out_of_time:
            self._ending.outcome = OUT_OF_TIME
        if any_stops:
            request = next(request for request in self._world.gather(self.stop_request) if request)
            progress.stopped = request.reason
            progress.stopped_by = request.callback
        if signal_number:
            self._signals.received = signal_number
            self._ending.outcome = Outcome("interrupted", Signals(signal_number).name)
        if not self.plan.is_over(progress):  # `on_end` may still log a value for the last step
            self.train_metrics.close_step()
        self.record.refresh_report_if_due()
        must_leave = bool(signal_number or any_left or is_out_of_time)
        self.wants_save = bool(any_saves) or must_leave
        return must_leave

    def save_checkpoint(self) -> None:
        """Copy the state, and start writing it in the background. Every rank must call this.

        A run without checkpoints saves only which weights it has kept.
        """
        state = self.state
        logs = self.logger.logs
        self.train_metrics.close_step()
        self.train_metrics.flush_steps()  # refuses a step that was not finite
        manifest_fields = {
            "epoch": state.progress.current_epoch,
            "best": dict(state.best_tracker.best),
            "logs": logs.flush() if logs else None,
        }
        step = state.progress.step
        if self._save_policy.saves_checkpoints:
            (pinned,) = self._world.maximum(self._wants_pin or self._save_policy.is_pin_due(state.progress))
            files = state.checkpoint_files(self.plan, self.train_metrics)
            sync_logs = logs.sync if logs else lambda: None
            self.checkpoint_writer.save_checkpoint(step, files, manifest_fields, sync_logs, pinned=bool(pinned))
        else:
            self.checkpoint_writer.save_weights_index(step, manifest_fields)
        self.wants_save = False
        self._wants_pin = False
        self._last_save_time = time.monotonic()

    @property
    def ran_out_of_time(self) -> bool:
        """Whether `max_time` has paused the run."""
        return self._ending.outcome == OUT_OF_TIME

    def skip_earlier_stage(self) -> None:
        """End a `fit` that the run is already past, without training."""
        self._ending.outcome = Outcome("paused", "it is past the length that was asked for")
        for feed in self.plan.feeds.values():
            feed.note_script_is_behind()

    def finish(self) -> None:
        """End a run that has reached its length or was stopped: call `on_end`, save, and show the best values."""
        state = self.state
        progress = state.progress
        if not progress.ended:
            with state.updater.optimizers.evaluating(), state.strategy.objective.in_evaluation_mode():
                state.callbacks.call("on_end", self.trainer)
            progress.ended = True
            self.save_checkpoint()
        if progress.stopped:
            self._ending.outcome = Outcome("stopped", progress.stopped)
        else:
            self._ending.outcome = Outcome("finished", "it ran its full length")
        self.logger.log_summary(progress.history, state.best_tracker.best, next(iter(self.plan.val), "train"))

    @contextmanager
    def _process_set_up(self) -> Iterator[None]:
        """Set torch, malloc and the model up for training, and put them and the random generators back afterwards."""
        conditions = self._conditions
        with ExitStack() as stack:
            stack.callback(self.state.strategy.close)
            for feed in self.plan.val.values():
                stack.callback(feed.close)
            with (
                _seeding.preserving_rng(conditions.device),
                determinism.using_kernels(
                    deterministic=conditions.deterministic, precision=conditions.precision, strict=True
                ),
                keeping_freed_memory(on_cpu=conditions.is_on_cpu),
                self.state.fitting(),
            ):
                yield

    @contextmanager
    def _run_opened(self, data_content: str | None) -> Iterator[None]:
        """Handle signals and hold the run's folder. Afterwards, record how the session ended."""
        with ExitStack() as stack:
            stack.enter_context(guarded_streams())
            self.remote.open(stack)
            self.record.store.is_on_main_disk = self.remote.sees_main
            stack.enter_context(self._watchdog)
            stack.enter_context(self._signals)
            stack.callback(self.record.close_logs)
            stack.enter_context(self.logger.logging_warnings())
            self._startup.open_run(stack, data_content)
            try:
                with self._world.propagating_failures():
                    yield
                    # No rank may go on to read the checkpoint, or to exit, before it is written.
                    self._world.on_main(self.checkpoint_writer.wait)
                    self.checkpoint_writer.wait()  # under FSDP every rank has a thread
            except BaseException as error:
                self._flush_after_failure()
                self._ending.record_failure(error, self._signals.reason)
                self.remote.flush_alone()
                raise
            self._world.on_main(self._ending.record_outcome)
            self._upload_last_save()
            (self._signals.received,) = self._world.maximum(self._signals.received)
        if self._signals.received:
            raise exception_for_signal(self._signals.received)

    def _call_on_gradients(self) -> None:
        callbacks = self.state.callbacks
        if callbacks.has_hook("on_gradients"):
            if self._shares_loss and self.state.updater.has_loss_before_step:
                self.current_step.share_loss()
            callbacks.call("on_gradients", self.trainer)

    def _is_save_due(self) -> bool:
        """Return whether to save. Only rank 0's clock counts, and only while no checkpoint is being written."""
        if self.wants_save:
            return True
        counts_time = self._world.is_main and not self.checkpoint_writer.is_writing
        seconds = time.monotonic() - self._last_save_time if counts_time else 0.0
        return self._save_policy.is_save_due(self.state.progress, seconds)

    def _save_and_wait(self) -> None:
        self.save_checkpoint()
        self.checkpoint_writer.wait()
        self.remote.flush_alone()

    def _upload_last_save(self) -> None:
        """Wait until a run in a store is there. If it stays away after a signal, the signal's exit code stands."""
        try:
            self.remote.flush()
        except RunError as error:
            if not self._world.maximum(self._signals.received)[0]:
                raise
            if self._world.is_main:
                self._watchdog.say(f"Error: {error}")

    def _flush_after_failure(self) -> None:
        """Let the write in progress end, and log the last steps. Nothing is saved, as a step may be half done."""
        with suppress(Exception):  # nothing here may hide the error
            self.checkpoint_writer.wait()
        with suppress(Exception):
            self.train_metrics.step_log.open_step = None
            if self._world.size == 1:
                self.train_metrics.flush_steps()
            else:  # the other ranks may be gone
                self.train_metrics.step_log.write_closed([self.train_metrics.step_log.take_logged()])
