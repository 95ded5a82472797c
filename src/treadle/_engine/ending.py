"""The end of a session: recording whether it finished, was stopped, was interrupted or failed, and speed advice."""

import traceback
from contextlib import suppress
from typing import Literal, NamedTuple

import torch

from treadle._engine.command_context import is_run_by_command
from treadle._engine.plan import FitPlan
from treadle._engine.run_record import RunRecord
from treadle._engine.trainer_state import TrainerState
from treadle._logging import speed_advice
from treadle._run.metadata import RunMetadata
from treadle.errors import NonFiniteError, TreadleError


class Outcome(NamedTuple):
    """How a session ended, as `run.json` has it."""

    status: Literal["finished", "stopped", "paused", "interrupted", "failed"]
    reason: str
    diverged: bool = False
    """Whether it failed on a NaN or an infinity."""


OUT_OF_TIME = Outcome("paused", "its time is up")


class SessionEnding:
    """Writes the end of a session into `run.json`, the log and the report."""

    def __init__(self, state: TrainerState, plan: FitPlan, record: RunRecord, *, saves_checkpoints: bool) -> None:
        self.outcome = Outcome("paused", "the caller left the loop")
        """What `record_outcome` will record."""
        self._saves_checkpoints = saves_checkpoints
        self._state = state
        self._plan = plan
        self._record = record
        self._logger = record.logger

    def record_outcome(self) -> None:
        """Record and print an orderly end, after which everything is saved."""
        progress = self._state.progress
        status, reason, _ = self.outcome
        self._write(self.outcome, with_speed_advice=progress.ended)
        if self._plan.is_earlier_stage(progress):
            self._log_quietly(self.outcome)
        elif progress.ended:
            why = f": {reason}" if progress.stopped else ""
            ended = f"{status.capitalize()} at step {progress.step:,}{why}."
            self._logger.log_message(f"{ended}{self._logger.speed_sentence()} Run: {self._record.folder}")
        elif not self._saves_checkpoints:
            self._logger.log_message(
                f"{status.capitalize()} ({reason}) at step {progress.step:,}. It has no checkpoint to resume from.",
                "yellow",
            )
        else:
            saved = f"{status.capitalize()} ({reason}) and saved at step {progress.step:,}."
            self._logger.log_message(f"{saved} {self._logger.resume_hint}", "yellow")

    def record_interruption(self, reason: str) -> None:
        """Record that a signal is about to end the process. The signal handler calls this, from another thread."""
        self._record_abrupt_end(Outcome("interrupted", reason))

    def record_failure(self, error: BaseException, signal_reason: str | None) -> None:
        """Record the exception that ends the session. Nothing here may hide it.

        `signal_reason` is the signal handler's explanation, if that is what raised.
        """
        is_interrupt = isinstance(error, (KeyboardInterrupt, SystemExit))
        if isinstance(error, torch.OutOfMemoryError):
            can_halve = self._state.strategy.world.size == 1
            halving = ", or let Treadle find one with halve_on_oom=True" if can_halve else ""
            error.add_note(f"The run can resume, with the same updates, on a smaller micro_batch{halving}.")
        if not isinstance(error, TreadleError) and not is_interrupt:
            with suppress(TreadleError):
                self._logger.log_to_file("".join(traceback.format_exception(error)))
        with suppress(TreadleError):
            reason = signal_reason or f"{type(error).__name__}: {error}"
            diverged = isinstance(error, NonFiniteError)
            self._record_abrupt_end(Outcome("interrupted" if is_interrupt else "failed", reason, diverged))

    def _record_abrupt_end(self, outcome: Outcome) -> None:
        self._write(outcome, with_speed_advice=False)
        self._log_quietly(outcome)

    def _write(self, outcome: Outcome, *, with_speed_advice: bool) -> None:
        step = self._state.progress.step
        if self._logger.terminal:
            self._logger.terminal.close()
        if metadata := self._record.metadata:
            if with_speed_advice:
                self._give_speed_advice(metadata)
            if speed := self._logger.speed():
                metadata.data["attempts"][-1]["speed"] = speed
            best = self._state.best_tracker.best
            metadata.end(outcome.status, outcome.reason, step, best=best, diverged=outcome.diverged)
        self._logger.record_timing(step)
        self._record.write_report()

    def _log_quietly(self, outcome: Outcome) -> None:
        self._logger.log_to_file(
            f"{outcome.status.capitalize()} at step {self._state.progress.step:,}. {outcome.reason}"
        )

    def _give_speed_advice(self, metadata: RunMetadata) -> None:
        """Say where the time went and what is most likely to help, and add that to the attempt in `run.json`."""
        seconds, steps = self._logger.time_and_steps()
        if not steps:
            return
        attempt = metadata.data["attempts"][-1]
        workers = getattr(self._plan.train.loader, "num_workers", 0)
        advice = speed_advice.advice(seconds, steps, attempt, workers, is_command=is_run_by_command())
        attempt["advice"] = advice
        self._logger.log_message(f"Time: {speed_advice.shares_in_words(seconds)}. Most likely to help: {advice}")
