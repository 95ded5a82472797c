"""Trying a batch of each validation set before the first step, so that a broken one fails before an epoch is spent."""

import torch

from treadle._engine import history_rows
from treadle._engine.diagnostics.trial import restoring_callback_attributes
from treadle._engine.plan import FitPlan
from treadle._engine.score_names import ema_set_name
from treadle._engine.trainer_state import TrainerState
from treadle._scoring.evaluation import Evaluator
from treadle._step.model_calls import restoring_attributes
from treadle.errors import SettingError


def check_validation_sets(state: TrainerState, plan: FitPlan, evaluator: Evaluator) -> None:
    """Load the first micro-batch of each set, run the objective on it, and update a copy of the metrics.

    The metrics are not computed, since many cannot be on a few samples.
    """
    for set_name, feed in plan.val.items():
        try:
            with (
                state.changes.variables.preserved(),
                restoring_attributes(state.strategy.objective),
                restoring_callback_attributes(state.callbacks),
            ):
                accumulator = evaluator.try_first_batch(feed, training=False)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) and state.updater.retries_on_oom:
                continue  # the first step finds a micro-batch size that fits
            error.add_note(
                f"This was the first batch of the validation set {set_name!r}, tried before training. If it can only "
                "work later in the run, pass check_validation=False to fit."
            )
            raise
        if accumulator.means.samples:  # a process's stream may be empty
            accumulator.require_outputs()
            if not accumulator.means.terms:
                _refuse_watching_loss(state, set_name)


def _refuse_watching_loss(state: TrainerState, set_name: str) -> None:
    for name in (f"{set_name}/loss", f"{ema_set_name(set_name)}/loss"):
        if name in history_rows.watched_names(state):
            raise SettingError(
                f"val_objective gives no loss, so there is no {name} to monitor. Name the score that counts, as in "
                f"monitor='{set_name}/accuracy' or monitor={{'{set_name}/bleu': 'max'}}, also for early stopping. "
                "With monitor=False no best weights are kept."
            )
