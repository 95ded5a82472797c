"""The parts of the loop: the checks before it, a training step, and a row of the history with its validation."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from treadle import _seeding
from treadle._data.batch import Batch
from treadle._data.map_style import MapStyleFeed
from treadle._engine import determinism, history_rows, malloc_tuning
from treadle._engine.diagnostics import model_cost, non_finite
from treadle._engine.kept_weights import KeptWeights
from treadle._engine.session import FitSession
from treadle._engine.trainer_state import TrainerState
from treadle._logging.run_logger import RunLogger
from treadle._scoring.evaluation import Evaluator
from treadle._step.train_eval_modes import noting_frozen_norms
from treadle._step.updater import RetryWithSmallerMicroBatch, UpdateHooks
from treadle.errors import SettingError


@dataclass
class LoopPhases:
    trainer: Any
    """What the callbacks are given."""
    state: TrainerState
    session: FitSession
    evaluator: Evaluator
    weights: KeptWeights
    logger: RunLogger

    @contextmanager
    def started(self, conditions: dict[str, Any], info: Mapping[str, Any]) -> Iterator[None]:
        """Around the loop: start or resume the run, call `on_start`, and put the process's settings back afterwards."""
        state, session, device = self.state, self.session, self.trainer.device
        plan, deterministic = session.plan, conditions["deterministic"]
        with ExitStack() as stack:
            for close in (state.strategy.close, *(feed.close for feed in plan.val.values())):
                stack.callback(close)
            stack.enter_context(_seeding.preserved(device))
            precision = conditions["precision"]
            stack.enter_context(determinism.kernels(deterministic=deterministic, precision=precision, is_strict=True))
            stack.enter_context(malloc_tuning.kept(on_cpu=device.type == "cpu"))
            stack.enter_context(state.fitting())
            stack.enter_context(session.running(conditions, info))
            self.evaluator.prediction_seeds.start_fit()
            halved = state.progress.halved_to if state.updater.can_retry else None
            micro_batch = min(filter(None, [halved, conditions["micro_batch"]]), default=None)
            plan.train.micro_batch = self.evaluator.micro_batch = micro_batch
            stack.enter_context(determinism.naming_the_switch())
            stack.callback(self.weights.end_hook)
            session.start_callbacks(self.trainer, stack, partial(self._check_new_run, deterministic=deterministic))
            self.logger.start_clock()
            seed = state.script.seed.value
            with non_finite.diagnosing_non_finite(
                state.strategy.objective, session, seed, is_main=state.strategy.world.is_main
            ):
                yield

    def _check_new_run(self, *, deterministic: bool) -> None:
        state, plan = self.state, self.session.plan
        if state.progress.step:
            return
        if deterministic and isinstance(plan.train, MapStyleFeed):
            state.strategy.world.on_main(plan.train.refuse_if_unrepeatable)
        history_rows.check_watched_names(state, plan, self.evaluator)
        if held := state.mode.held_parts():
            more = f" and {len(held) - 3} more" if held[3:] else ""
            self.logger.say(f"Left in evaluation mode by the script, and trained so: {', '.join(held[:3])}{more}.")

    def train_step(self, batches: Iterator[Batch]) -> Batch:
        state, session, trainer = self.state, self.session, self.trainer
        progress, plan, train_metrics = state.progress, session.plan, session.train_metrics
        step = progress.step + 1
        seed = state.script.seed.value
        batch = session.next_batch(batches)
        self.logger.add_time("data")
        session.latest = {step: batch}
        if batch.number == 0 or batch.ends_epoch:
            plan.follow_epoch_lengths(progress)
        if not trainer.model.training:
            state.mode.switch_on()
        if state.callbacks.listens("on_batch"):
            _seeding.reseed((seed, "on_batch", step), trainer.device)
            state.callbacks.call("on_batch", trainer)
        if self.weights.holds_average:
            raise SettingError("A step cannot be trained within trainer.averaged(), which would undo it.")
        state.changes.notice_new_groups()
        factor = math.prod(schedule.factor(plan.clock(progress)) for schedule in state.schedules)
        listeners = UpdateHooks(train_metrics.record, lambda: state.callbacks.call("on_gradients", trainer))
        while True:
            try:
                with model_cost.measuring(state.strategy, batch, session.note_cost) if step == 1 else nullcontext():
                    step_values = state.updater.update(batch.parts, seed, step, factor, listeners)
                break
            except RetryWithSmallerMicroBatch:
                session.halve_micro_batch(batch.parts[0].samples)
                self.evaluator.micro_batch = progress.halved_to
                batch = next(batches)
        train_metrics.end_step(step, batch.indices, step_values)
        progress.advance(batch)
        state.trained_to = step
        state.callbacks.call("on_step", trainer)
        if state.changes.unconfirmed:
            session.confirm_resume()
        self.logger.add_time("compute")
        self.logger.progress(step, plan.total_steps, plan.epoch_label(progress))
        return batch

    def add_row(self) -> None:
        """Validate if that is due, keep the best weights, and call `on_eval`.

        A row at step 0 has no training values, and gets no `on_eval`: it must not use up a callback's patience.
        """
        state, session = self.state, self.session
        plan, progress, objective = session.plan, state.progress, state.strategy.objective
        with state.updater.optimizers.evaluating():
            row, details = history_rows.next_row(state, plan, session.train_metrics, self.evaluator)
            if state.callbacks.adds_to_rows:
                with objective.in_evaluation_mode():
                    self.logger.histograms(
                        progress.step, history_rows.add_own(row, state.callbacks.row_values(self.trainer))
                    )
            if progress.step and plan.validates(progress):
                history_rows.check_row(state, row)
            progress.history.append(row)
            improved = state.best_tracker.improved(row)
            for name in improved:
                labels = ["best"] * (name == state.best_tracker.monitored[0]) + [f"best:{name}"]
                self.weights.keep(session.checkpoint_writer, labels, ema=name.partition("/")[0].endswith("_ema"))
            self.logger.row(progress.history, details, plan.epoch_label(progress), improved)
            if progress.step:
                with objective.in_evaluation_mode() as modes, noting_frozen_norms(modes):
                    state.callbacks.call("on_eval", self.trainer, dict(row))
        self.logger.add_time("validation")

    def call_on_end(self) -> None:
        with self.state.updater.optimizers.evaluating(), self.state.strategy.objective.in_evaluation_mode():
            self.state.callbacks.call("on_end", self.trainer)
