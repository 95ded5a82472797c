"""The training loop, one training step, and the validation between steps. `Trainer.fit` runs `training_loop`.

The forward pass, the backward pass and the optimizer's step are in `Updater.update`, in `_step/updater.py`.
"""

from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext
from typing import Any

from treadle import _seeding
from treadle._data.batch import Batch
from treadle._engine import history_rows
from treadle._engine.diagnostics.model_cost import measuring_model_cost
from treadle._engine.diagnostics.non_finite import diagnosing_non_finite
from treadle._engine.score_names import is_ema_score
from treadle._engine.session import FitSession
from treadle._step.train_eval_modes import recording_frozen_batchnorms
from treadle._step.updater import RetryWithSmallerMicroBatch
from treadle.errors import SettingError


def training_loop(session: FitSession) -> Generator[FitSession, None, None]:
    """Start or resume the run and train it to its end. Yield after each step, which `fit_steps` passes on."""
    with session.running(), diagnosing_non_finite(session):
        plan = session.plan
        progress = session.state.progress
        if plan.is_earlier_stage(progress):  # a resumed script repeats a `fit` that the run has already finished
            session.skip_earlier_stage()
            return
        if plan.validates_before_training(progress):
            add_history_row(session)
        with closing(plan.train.training_batches(*progress.next_batch)) as batches:
            while not plan.is_over(progress):
                train_step(session, batches)
                if progress.batch == 0 or plan.is_validation_due(progress):
                    add_history_row(session)
                caller_left = False  # whether the user has broken out of a loop over `fit_steps` or `fit_epochs`
                try:
                    yield session
                except GeneratorExit:
                    caller_left = True
                # As after a callback's hook: if the body of the user's loop has loaded the EMA, take it out again.
                session.state.kept_weights.end_hook()
                # The one save point: nothing is half done, and every process is at the same step.
                must_leave = session.sync_decisions(caller_left=caller_left)
                if session.wants_save and not plan.is_over(progress):
                    session.save_checkpoint()
                    session.logger.add_time("saving")
                    if must_leave:
                        return
        if not progress.has_row:  # the run was stopped within an epoch
            add_history_row(session)
        session.finish()


def train_step(session: FitSession, batches: Iterator[Batch]) -> None:
    """Fetch the next batch, and update the weights with it."""
    state = session.state
    progress = state.progress
    step = progress.step + 1

    batch = session.next_batch(batches, step)
    session.logger.add_time("data")

    _prepare_step(session, batch, step)
    batch, step_values = _update_weights(session, batch, batches, step)

    session.train_metrics.end_step(step, batch.indices, step_values)  # logs the step, at once or a few steps later
    progress.advance(batch, session.plan.steps_per_epoch)
    state.last_trained_step = step
    state.callbacks.call("on_step", session.trainer)
    if state.changes.unconfirmed:  # only at the first step after a resume
        session.confirm_resume()
    session.logger.add_time("compute")
    if session.logger.is_refresh_due():
        session.logger.refresh_progress(step, session.plan.total_steps(progress), session.plan.epoch_label(progress))


def _prepare_step(session: FitSession, batch: Batch, step: int) -> None:
    """Put the model in training mode, call `on_batch`, and take up any parameter groups that callbacks have added."""
    state = session.state
    trainer = session.trainer
    if batch.number == 0 or batch.ends_epoch:
        session.plan.follow_epoch_lengths(state.progress)  # the schedules' total steps depend on them
    if not trainer.model.training:
        state.training_mode.set_train_mode()
    if state.callbacks.has_hook("on_batch"):
        _seeding.reseed((state.seed.value, "on_batch", step), trainer.device)
        state.callbacks.call("on_batch", trainer)
    if state.kept_weights.model_holds_ema:
        raise SettingError("A step cannot be trained within trainer.averaged(), which would undo it.")
    state.changes.notice_new_groups()
    if step == 1 or state.last_trained_step != step - 1:  # the first that this process trains
        session.check_first_step(batch)


def _update_weights(
    session: FitSession, batch: Batch, batches: Iterator[Batch], step: int
) -> tuple[Batch, dict[str, Any]]:
    """Run the forward pass, the backward pass and the optimizer, with smaller micro-batches if memory runs out.

    Return the batch as it was finally split, and the step's values, such as the learning rate and the gradient's norm.
    """
    state = session.state
    schedules = state.schedules
    lr_factors = schedules.lr_factors(session.plan.clock(state.progress)) if schedules.all else schedules.unit_factors
    hooks = session.update_hooks
    while True:
        try:
            with measuring_model_cost(state.strategy, batch, session.record) if step == 1 else nullcontext():
                step_values = state.updater.update(batch.micro_batches, state.seed.value, step, lr_factors, hooks)
            session.after_update(step, batch)
            return batch, step_values
        except RetryWithSmallerMicroBatch:
            session.halve_micro_batch(batch.micro_batches[0].samples)
            batch = next(batches)  # the feed gives the same batch again, split by the new size
            session.current_step.begin(step, batch)


def add_history_row(session: FitSession) -> None:
    """Validate if that is due, add a row to the history, keep the best weights, and call `on_eval`.

    A row at step 0 has no training values, and gets no `on_eval`: it must not use up early stopping's patience.
    """
    state = session.state
    plan = session.plan
    progress = state.progress
    objective = state.strategy.objective
    with state.updater.optimizers.evaluating():
        row, details = history_rows.compute_row(state, plan, session.train_metrics, session.evaluator)
        if state.callbacks.adds_to_rows:
            with objective.in_evaluation_mode():
                histograms = history_rows.add_callback_values(row, state.callbacks.row_values(session.trainer))
                session.logger.log_histograms(progress.step, histograms)
        if progress.step and plan.is_validation_due(progress):
            history_rows.check_watched_names_in_row(state, row)
        progress.history.append(row)
        improved = state.best_tracker.update_best(progress.history)
        for name in improved:
            _keep_best_weights(session, name)
        session.logger.log_row(progress.history, details, plan.epoch_label(progress), improved)
        if progress.step:
            with objective.in_evaluation_mode() as modes, recording_frozen_batchnorms(modes):
                state.callbacks.call("on_eval", session.trainer, dict(row))
    session.logger.add_time("validation")


def _keep_best_weights(session: FitSession, name: str) -> None:
    """Keep the weights as the best by the monitored value `name`. The first monitored value also decides `"best"`."""
    state = session.state
    labels = [f"best:{name}"]
    if name == state.best_tracker.monitored[0]:
        labels.insert(0, "best")
    state.kept_weights.keep(session.checkpoint_writer, labels, state.progress.step, of_ema=is_ema_score(name))
