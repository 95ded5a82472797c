"""One stretch of a run, from a start or a resume to whatever ends it: the lock, the checkpoints and the record."""

import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from signal import Signals as SignalName
from typing import Any

import torch

from treadle import _codec, _seeding
from treadle._checkpoint.async_writer import AsyncCheckpointWriter
from treadle._checkpoint.store import Checkpoint, CheckpointStore
from treadle._data.batch import Batch
from treadle._data.streams.stream import StreamFeed
from treadle._engine import determinism
from treadle._engine.interrupts.signals import SignalHandler, exit_for
from treadle._engine.plan import FitPlan, Interval
from treadle._engine.resume import migration, policy
from treadle._engine.resume.restore import CheckpointRestorer, cannot_rebuild
from treadle._engine.trainer_state import TrainerState
from treadle._logging import pictures, speed_advice
from treadle._logging.log_files import LogFiles
from treadle._logging.run_logger import RunLogger
from treadle._output import guarded_streams
from treadle._report.live import LiveReport
from treadle._run.files import writing
from treadle._run.lock import Lock
from treadle._run.metadata import RunMetadata, failed_untrained
from treadle._scoring.train_metrics import TrainMetrics
from treadle._watchdog import Watchdog
from treadle.errors import SettingError, TreadleError, warn
from treadle.metrics import ConfusionMatrix


class FitSession:
    def __init__(
        self,
        folder: Path,
        state: TrainerState,
        plan: FitPlan,
        train_metrics: TrainMetrics,
        logger: RunLogger,
        checkpoint_every: Interval,
    ) -> None:
        self.folder, self.plan, self.train_metrics = folder, plan, train_metrics
        self.stop_request: tuple[str, str | None] | None = None
        """The reason, and the name of the callback that asks."""
        self.wants_save = False
        self.latest: dict[int, Batch] = {}
        """The newest step's batch, which a stream could not give again."""
        self._report: LiveReport | None = None
        self._state, self._logger, self._every = state, logger, checkpoint_every
        self._world, self._store = state.strategy.world, CheckpointStore(folder)
        self._watchdog = Watchdog(self._world, state.strategy.objective, partial(logger.note_from_any_rank, folder))
        record_end = partial(self._end, "interrupted", aloud=False)
        self._signals = SignalHandler(
            self._watchdog, alone=self._world.size == 1, save=self._save_and_wait, record_end=record_end
        )
        self.next_batch = self._signals.next_batch
        self._metadata: RunMetadata | None = None  # on rank 0 alone
        self._saved_at = time.monotonic()
        self._status = "paused", "the caller left the loop"
        self._restoration: CheckpointRestorer | None = None
        self._is_unsaved = False
        """Whether the run is new, or has changes that no checkpoint has yet."""
        self.checkpoint_writer = AsyncCheckpointWriter(self._store, self._world, {})

    @contextmanager
    def running(self, conditions: dict[str, Any], info: Mapping[str, Any]) -> Iterator[None]:
        """`conditions` are what the run's bits depend on, but may change: the device, the precision and so on."""
        with ExitStack() as stack:
            stack.enter_context(guarded_streams())
            stack.enter_context(self._watchdog)
            stack.enter_context(self._signals)
            stack.callback(self._close_logs)
            stack.enter_context(self._logger.keeping_warnings())
            checkpoint, previous, untrained = self._world.on_main(lambda: self._open(stack))
            checkpoint, changes = self._resume(checkpoint, previous, untrained)
            keeps_threads = checkpoint and previous.get("processes") == self._world.size
            threads = previous.get("threads") if keeps_threads else None
            conditions = {**conditions, "threads": threads or torch.get_num_threads()}
            stack.enter_context(determinism.threads(conditions["threads"]))
            self._world.on_main(lambda: self._begin(checkpoint, conditions, changes, info))
            try:
                with self._world.sharing_failures():
                    self._is_unsaved = checkpoint is None or bool(changes)
                    yield
                    self._world.on_main(
                        self.checkpoint_writer.wait
                    )  # no rank may go on to read, or to exit, before this
            except BaseException as error:
                self._fail(error)
                raise
            self._world.on_main(lambda: self._end(*self._status))
            (self._signals.received,) = self._world.maximum(self._signals.received)
        if self._signals.received:
            raise exit_for(self._signals.received)

    def start_callbacks(self, trainer: Any, stack: ExitStack, before: Callable[[], None]) -> None:
        """Call `on_start`, and finish restoring the state around it. `before` is for checks on a run that trains."""
        state, restoration = self._state, self._restoration
        trains = not state.progress.ended and not self.plan.is_behind(state.progress)
        is_first = state.progress.step == 0
        if is_first:  # a resume from here calls `on_start` again, on the state as it was before
            self._save_if_unsaved()
        if trains:
            before()
        elif state.progress.ended:
            state.callbacks.catch_up(trainer)
        if trains or (restoration and restoration.needs_on_start):
            stack.callback(state.callbacks.call, "on_exit", trainer)
            _seeding.reseed((state.script.seed.value, "on_start", state.progress.step), trainer.device)
            if restoration and not is_first:
                state.callbacks.call("on_start", trainer, only=restoration.knows)
                restoration.finish()
                state.callbacks.call("on_start", trainer, only=lambda name: not restoration.knows(name))
            else:
                if restoration:
                    restoration.finish()
                state.callbacks.call("on_start", trainer)
                state.changes.variables.note_first_start()
            _codec.encode(state.callbacks.state_dict(), "callbacks")  # what cannot be saved fails now
        self._restoration = None  # it holds a copy of the whole state
        self._save_if_unsaved()

    def confirm_resume(self) -> None:
        """After a step, which makes again whatever a forward pass only keeps for itself."""
        changes = self._state.changes
        lost, changes.unconfirmed = sorted(set(changes.unconfirmed) - set(changes.unsaved())), []
        if lost and not self.plan.accept_changes:
            raise cannot_rebuild(self.folder, lost, " To go on without it, pass accept_changes=True.")
        if self._metadata:
            for change in lost:
                self._metadata.note_change(self._state.progress.step - 1, f"undone by the resume: {change}")

    def sync_decisions(self, *, leaving: bool) -> bool:
        """Settle between the processes whether to stop, to save and to leave. Gives the last."""
        self._watchdog.beat("saving")
        self.checkpoint_writer.check()
        if self._report and self._report.is_due():
            self._logger.record_timing(self._state.progress.step)
            self._report.write()
            self._logger.add_time("saving")
        progress = self._state.progress
        waited = 0.0 if self.checkpoint_writer.busy or not self._world.is_main else time.monotonic() - self._saved_at
        is_due = self.wants_save or self._every.is_due(progress, waited)
        flags = (self.stop_request is not None, is_due, self._signals.received, leaving)
        stops, saves, signal, leaves = self._world.maximum(*flags)
        if stops:
            progress.stopped, progress.stopped_by = next(filter(None, self._world.gather(self.stop_request)))
        if signal:
            self._signals.received = signal
            self._status = "interrupted", SignalName(signal).name
        self.wants_save = bool(saves or signal or leaves)
        return bool(signal or leaves)

    def save(self) -> None:
        state, logs = self._state, self._logger.logs
        self.train_metrics.settle()  # refuses a step that was not finite
        fields = {
            "epoch": state.progress.current_epoch,
            "best": dict(state.best_tracker.best),
            "logs": logs and logs.flush(),
        }
        self.checkpoint_writer.save(
            state.progress.step, state.files(self.plan, self.train_metrics), fields, logs.sync if logs else lambda: None
        )
        self.wants_save, self._saved_at = False, time.monotonic()

    def _save_and_wait(self) -> None:
        self.save()
        self.checkpoint_writer.wait()

    def finish(self) -> None:
        progress = self._state.progress
        if not progress.ended:
            progress.ended = True
            self.save()
        self._status = ("stopped", progress.stopped) if progress.stopped else ("finished", "it ran its full length")

    def halve_micro_batch(self, samples: int) -> None:
        progress = self._state.progress
        progress.halved_to = self.plan.train.micro_batch = (samples + 1) // 2
        change = f"micro_batch: {samples} -> {progress.halved_to} (out of memory)"
        self._logger.say(f"Changed {change}", "yellow")
        if self._metadata:
            self._metadata.note_change(progress.step, change)

    def note_cost(self, cost: dict[str, Any], in_words: str) -> None:
        self._logger.say(in_words)
        if self._metadata:
            self._metadata.update(model=cost)

    def _save_if_unsaved(self) -> None:
        if self._is_unsaved:
            self._is_unsaved = False
            self.save()
            self._world.on_main(self.checkpoint_writer.wait)

    def _open(self, stack: ExitStack) -> tuple[Checkpoint | None, dict[str, Any], bool]:
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        stack.callback(Lock(self.folder).release)
        self._metadata = RunMetadata(self.folder)
        return self._store.newest(), self._metadata.previous, failed_untrained(self._metadata.data)

    def _resume(
        self, checkpoint: Checkpoint | None, previous: Mapping[str, Any], untrained: bool
    ) -> tuple[Checkpoint | None, list[str]]:
        """Go back to the checkpoint, unless this is another run than it was. A refusal changes nothing."""
        state, plan = self._state, self.plan
        identity = state.start(plan)
        if checkpoint:
            saved = migration.read_state(checkpoint, plan.train)
            same_torch = previous.get("torch") == torch.__version__
            try:
                progress, changes = policy.check_resume(
                    state, identity, plan, saved, self.folder, same_torch=same_torch
                )
            except SettingError:
                if not untrained or saved["progress"]["step"]:
                    raise
            else:
                self._restoration = CheckpointRestorer(state, checkpoint, saved)
                self._restoration.begin(plan, self.train_metrics, is_behind=plan.is_behind(progress))
                state.progress, state.was_behind = progress, plan.is_behind(progress)
                for feed in plan.feeds.values():
                    if isinstance(feed, StreamFeed) and progress.ended and not state.was_behind:
                        feed.require_same_data()
                self.checkpoint_writer = AsyncCheckpointWriter(self._store, self._world, checkpoint.manifest)
                return checkpoint, changes
        state.was_behind = False
        plan.adopt(state.progress, self.folder, state.schedules)
        state.strategy.start()
        return None, []

    def _begin(
        self, checkpoint: Checkpoint | None, conditions: dict[str, Any], changes: list[str], info: Mapping[str, Any]
    ) -> None:
        assert self._metadata is not None
        state, progress, previous = self._state, self._state.progress, self._metadata.previous
        previous = {**previous.get("versions", {}), **previous}
        drifts = [
            f"{name}: {previous[name]} -> {value}"
            for name, value in conditions.items()
            if checkpoint and progress.step and name != "threads" and previous.get(name, value) != value
        ]
        if drifts:
            warn(f"{self.folder} goes on, but no longer bit for bit, as this has changed: {'; '.join(drifts)}.")
        self._store.clear_after(checkpoint)
        pictures.clear_after(self.folder, progress.step if checkpoint else -1)
        settings = state.identity["fixed"] | state.identity["changeable"]
        settings |= {self.plan.length[1]: self.plan.length[0], **settings.pop("")}
        self._metadata.begin(
            progress.step, conditions, changes + drifts, settings=settings, info=dict(info), **self._for_readers()
        )
        sets = ["train", *self.plan.val, *(f"{name}_ema" for name in self.plan.val if state.updater.ema)]
        self._logger.logs = LogFiles(
            self.folder, sets, checkpoint.manifest["logs"] if checkpoint else {}, progress.history
        )
        if self.plan.is_behind(progress):
            self._status = "paused", "it is past the length that was asked for"
            self._logger.say(
                f"NOTHING TO TRAIN: {self.folder} was extended, and is at step {progress.step:,}.", "bold yellow"
            )
        elif progress.ended:
            how = f"was stopped ({progress.stopped})" if progress.stopped else "has already finished"
            self._logger.say(
                f"NOTHING TO TRAIN: {self.folder} {how}, at epoch {progress.current_epoch}, step {progress.step:,}. "
                "These are its old results. Give it more epochs to go on, or name another folder for a new run.",
                "bold yellow",
            )
        elif checkpoint:
            self._logger.say(
                f"Resuming {self.folder} at step {progress.step:,}, in epoch {progress.epoch + 1}.", "bold"
            )
        for change in changes:
            self._logger.say(f"Changed {change}", "yellow")
        self._report = LiveReport(self.folder, self._logger)
        if not progress.step:  # a run that resumes has a page, which is soon due
            self._report.write()

    def _for_readers(self) -> dict[str, Any]:
        """What the report cannot tell from the logs."""
        best_tracker, metrics = self._state.best_tracker, self.train_metrics.metrics
        directions = {
            name: best_tracker.higher_is_better(name) for name in best_tracker.monitored if best_tracker.knows(name)
        }
        labels = {
            name: list(own.names) for name, own in metrics.items() if isinstance(own, ConfusionMatrix) and own.names
        }
        return {"higher_is_better": directions, "labels": labels, "total_steps": self.plan.total_steps}

    def _fail(self, error: BaseException) -> None:
        """Record why. Nothing is saved, as a step may be half done, and nothing here may hide the error."""
        is_interrupt = isinstance(error, (KeyboardInterrupt, SystemExit))
        if isinstance(error, torch.OutOfMemoryError):
            halving = ", or let Treadle find one with halve_on_oom=True" if self._world.size == 1 else ""
            error.add_note(f"The run can resume, with the same updates, on a smaller micro_batch{halving}.")
        with suppress(Exception):
            self.checkpoint_writer.wait()
        with suppress(Exception):
            if self._world.size == 1:
                self.train_metrics.settle()
        with suppress(TreadleError):
            if not isinstance(error, TreadleError) and not is_interrupt:
                self._logger.note("".join(traceback.format_exception(error)))
        with suppress(TreadleError):
            reason = self._signals.reason or f"{type(error).__name__}: {error}"
            self._end("interrupted" if is_interrupt else "failed", reason, aloud=False)

    def _end(self, status: str, reason: str, *, aloud: bool = True) -> None:
        progress, logger = self._state.progress, self._logger
        if logger.terminal:
            logger.terminal.close()
        if self._metadata:
            if progress.ended and aloud:
                self._judge_speed(self._metadata)
            self._metadata.end(status, reason, progress.step, best=self._state.best_tracker.best)
        logger.record_timing(progress.step)
        if self._report:
            self._report.write()
        where = f"at step {progress.step:,}"
        if not aloud or self.plan.is_behind(progress):
            logger.note(f"{status.capitalize()} {where}. {reason}")
        elif progress.ended:
            logger.say(f"{status.capitalize()} {where}{f': {reason}' if progress.stopped else ''}. Run: {self.folder}")
        else:
            logger.say(f"{status.capitalize()} ({reason}) and saved {where}. {logger.resume_hint}", "yellow")

    def _judge_speed(self, record: RunMetadata) -> None:
        seconds, steps = self._logger.spent()
        if steps:
            attempt, workers = record.data["attempts"][-1], getattr(self.plan.train.loader, "num_workers", 0)
            is_command = "recipe" in record.data["info"]
            attempt["advice"] = speed_advice.advice(seconds, steps, attempt, workers, is_command=is_command)
            self._logger.say(f"Time: {speed_advice.shares_in_words(seconds)}. Most likely to help: {attempt['advice']}")

    def _close_logs(self) -> None:
        if self._logger.logs:
            self._logger.logs.close()
            self._logger.logs = None
