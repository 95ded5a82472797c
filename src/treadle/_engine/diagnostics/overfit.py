"""Overfitting one batch: a model and a loss that are wired up rightly can drive its loss close to zero."""

import math
from contextlib import closing

from torch import Tensor

from treadle import _nest
from treadle._data.batch import Batch
from treadle._data.feeds import Feed
from treadle._engine.diagnostics.trial import bare_training, has_samples, refuse_iterators, trial_step
from treadle._engine.progress import Row
from treadle._engine.trainer_state import TrainerState
from treadle._run.text import format_number
from treadle._scoring.evaluation import Evaluator
from treadle.callbacks import Loop
from treadle.errors import NonFiniteError

_LEARNED_SHARE = 0.5
"""A loss that keeps more than this share of its first value gets advice."""


def overfit_one_batch(trainer: Loop, state: TrainerState, evaluator: Evaluator, feed: Feed, steps: int) -> list[Row]:
    """Train on the first batch again and again, return each step's scores, and leave everything as it was."""
    refuse_iterators(state)
    with feed.leaving_no_trace(), closing(feed.training_batches(0, 0)) as batches:
        batch = next(batch for batch in batches if has_samples(state, batch))
    rows = []
    with bare_training(trainer, state):
        for step in range(1, steps + 1):
            scores = trial_step(state, _copied(batch), step, evaluator.new_accumulator(training=True), lr_factor=1.0)
            if not math.isfinite(scores["loss"]):
                raise NonFiniteError(f"The loss of the one batch is {scores['loss']} at step {step}.")
            rows.append(
                {"step": step, **{name: value for name, value in scores.items() if not isinstance(value, list)}}
            )
    return rows


def describe_overfitting(rows: list[Row]) -> str:
    """Return how far the loss and the overall metrics have come, and advice if the loss has hardly fallen."""
    first = rows[0]
    last = rows[-1]
    names = [name for name in last if name in first and name not in ("step", "samples") and "/" not in name]
    changes = ", ".join(f"{name} {format_number(first[name])} -> {format_number(last[name])}" for name in names)
    text = f"One batch of {first['samples']} samples, trained for {len(rows)} steps: {changes}."
    if first["loss"] > 0 and last["loss"] > _LEARNED_SHARE * first["loss"]:
        text += " The loss has not halved. Check the learning rate, what is frozen, and that the labels fit the inputs."
    return text


def _copied(batch: Batch) -> Batch:
    """An objective may change its batch in place."""
    copies = [
        micro_batch._replace(data=_nest.map_tensors(Tensor.clone, micro_batch.data))
        for micro_batch in batch.micro_batches
    ]
    return batch._replace(micro_batches=copies)
