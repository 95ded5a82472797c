"""The parts of the loop: the checks before it, a training step, and a row of the history with its validation."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from treadle import _seeding
from treadle._data.batch import Batch
from treadle._data.indexed import Indexed
from treadle._engine import autopsy, cost, heap, numerics, review
from treadle._engine.attempt import Attempt
from treadle._engine.evaluation import Evaluator
from treadle._engine.modes import noting_frozen_norms
from treadle._engine.state import State
from treadle._engine.update import Listeners, NoRoom
from treadle._engine.weight_access import WeightAccess
from treadle._run.journal import Journal
from treadle.errors import SettingError


@dataclass
class Phases:
    trainer: Any
    """What the callbacks are given."""
    state: State
    attempt: Attempt
    evaluator: Evaluator
    weights: WeightAccess
    journal: Journal

    @contextmanager
    def started(self, conditions: dict[str, Any], info: Mapping[str, Any]) -> Iterator[None]:
        """Around the loop: start or resume the run, call `on_start`, and put the process's settings back afterwards."""
        state, attempt, device = self.state, self.attempt, self.trainer.device
        plan, deterministic = attempt.plan, conditions["deterministic"]
        with ExitStack() as stack:
            for close in (state.parallel.close, *(feed.close for feed in plan.val.values())):
                stack.callback(close)
            stack.enter_context(_seeding.preserved(device))
            precision = conditions["precision"]
            stack.enter_context(numerics.kernels(deterministic=deterministic, precision=precision, is_strict=True))
            stack.enter_context(heap.kept(on_cpu=device.type == "cpu"))
            stack.enter_context(state.fitting())
            stack.enter_context(attempt.running(conditions, info))
            self.evaluator.prediction_seeds.start_fit()
            halved = state.progress.halved_to if state.updater.can_retry else None
            micro_batch = min(filter(None, [halved, conditions["micro_batch"]]), default=None)
            plan.train.micro_batch = self.evaluator.micro_batch = micro_batch
            stack.enter_context(numerics.naming_the_switch())
            stack.callback(self.weights.end_hook)
            attempt.start_callbacks(self.trainer, stack, partial(self._check_new_run, deterministic=deterministic))
            self.journal.start_clock()
            seed = state.script.seed.value
            with autopsy.explaining(state.parallel.objective, attempt, seed, is_main=state.parallel.world.is_main):
                yield

    def _check_new_run(self, *, deterministic: bool) -> None:
        state, plan = self.state, self.attempt.plan
        if state.progress.step:
            return
        if deterministic and isinstance(plan.train, Indexed):
            state.parallel.world.on_main(plan.train.refuse_if_unrepeatable)
        review.check_watched_names(state, plan, self.evaluator)
        if held := state.mode.held_parts():
            more = f" and {len(held) - 3} more" if held[3:] else ""
            self.journal.say(f"Left in evaluation mode by the script, and trained so: {', '.join(held[:3])}{more}.")

    def train_step(self, batches: Iterator[Batch]) -> Batch:
        state, attempt, trainer = self.state, self.attempt, self.trainer
        progress, plan, ledger = state.progress, attempt.plan, attempt.ledger
        step = progress.step + 1
        seed = state.script.seed.value
        batch = attempt.next_batch(batches)
        self.journal.lap("data")
        attempt.latest = {step: batch}
        if batch.number == 0 or batch.ends_epoch:
            plan.follow_epoch_lengths(progress)
        if not trainer.model.training:
            state.mode.switch_on()
        if state.hooks.listens("on_batch"):
            _seeding.reseed((seed, "on_batch", step), trainer.device)
            state.hooks.call("on_batch", trainer)
        if self.weights.holds_average:
            raise SettingError("A step cannot be trained within trainer.averaged(), which would undo it.")
        state.changes.notice_new_groups()
        factor = math.prod(schedule.factor(plan.clock(progress)) for schedule in state.schedules)
        listeners = Listeners(ledger.record, lambda: state.hooks.call("on_gradients", trainer))
        while True:
            try:
                with cost.measuring(state.parallel, batch, attempt.note_cost) if step == 1 else nullcontext():
                    figures = state.updater.update(batch.parts, seed, step, factor, listeners)
                break
            except NoRoom:
                attempt.halve_micro_batch(batch.parts[0].samples)
                self.evaluator.micro_batch = progress.halved_to
                batch = next(batches)
        ledger.close_step(step, batch.indices, figures)
        progress.advance(batch)
        state.trained_to = step
        state.hooks.call("on_step", trainer)
        if state.changes.unconfirmed:
            attempt.confirm_resume()
        self.journal.lap("compute")
        self.journal.progress(step, plan.total_steps, plan.epoch_label(progress))
        return batch

    def add_row(self) -> None:
        """Validate if that is due, keep the best weights, and call `on_eval`.

        A row at step 0 has no training values, and gets no `on_eval`: it must not use up a callback's patience.
        """
        state, attempt = self.state, self.attempt
        plan, progress, objective = attempt.plan, state.progress, state.parallel.objective
        with state.updater.optimizers.evaluating():
            row, details = review.next_row(state, plan, attempt.ledger, self.evaluator)
            if state.hooks.adds_to_rows:
                with objective.in_evaluation_mode():
                    self.journal.histograms(progress.step, review.add_own(row, state.hooks.row_values(self.trainer)))
            if progress.step and plan.validates(progress):
                review.check_row(state, row)
            progress.history.append(row)
            improved = state.watch.improved(row)
            for name in improved:
                labels = ["best"] * (name == state.watch.monitored[0]) + [f"best:{name}"]
                self.weights.keep(attempt.saver, labels, ema=name.partition("/")[0].endswith("_ema"))
            self.journal.row(progress.history, details, plan.epoch_label(progress), improved)
            if progress.step:
                with objective.in_evaluation_mode() as modes, noting_frozen_norms(modes):
                    state.hooks.call("on_eval", self.trainer, dict(row))
        self.journal.lap("validation")

    def call_on_end(self) -> None:
        with self.state.updater.optimizers.evaluating(), self.state.parallel.objective.in_evaluation_mode():
            self.state.hooks.call("on_end", self.trainer)
