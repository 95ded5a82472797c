"""The rows of the history: computing the training and validation scores, and checking the monitored names."""

import difflib
import math
from collections.abc import Mapping
from typing import Any

import torch

from treadle._data.feeds import Feed
from treadle._engine.plan import FitPlan
from treadle._engine.progress import Row
from treadle._engine.score_names import ema_set_name, is_training_score
from treadle._engine.trainer_state import TrainerState
from treadle._logging.histograms import Histogram
from treadle._scoring.best_tracker import require_monitored_names
from treadle._scoring.evaluation import Evaluator
from treadle._scoring.hardest_samples import HardestSamples
from treadle._scoring.train_metrics import TrainMetrics
from treadle._step.custom_update import CustomUpdater
from treadle.errors import SettingError

_MISSPELLING_SIMILARITY = 0.85
"""A missing name that is at least this similar to an existing one is taken for a misspelling."""


def compute_row(
    state: TrainerState, plan: FitPlan, train_metrics: TrainMetrics, evaluator: Evaluator
) -> tuple[Row, dict[str, Any]]:
    """Collect the training scores since the last row, and validate if that is due.

    Return the row, and what does not fit in a row by the name of its file: the matrices and the hardest samples.
    """
    progress = state.progress
    ema = state.updater.ema
    scores_by_set = {}
    hardest_by_set = {}
    if progress.step:
        scores_by_set["train"] = train_metrics.end_row()
        hardest_by_set["train"] = train_metrics.hardest.top_by_name(
            plan.train.name_sample, ends_epoch=progress.batch == 0
        )
    if plan.is_validation_due(progress):
        for set_name, feed in plan.val.items():
            hardest = HardestSamples()
            scores_by_set[set_name] = evaluator.evaluate(feed, hardest)
            hardest_by_set[set_name] = hardest.top_by_name(feed.name_sample)
        if ema and plan.val:
            with ema.swapped_in():
                for set_name, feed in plan.val.items():
                    scores_by_set[ema_set_name(set_name)] = evaluator.evaluate(feed)

    row: Row = {"epoch": progress.current_epoch, "step": progress.step}
    if "lr" in train_metrics.latest:
        row["lr"] = train_metrics.latest["lr"]
    matrices = {}
    for set_name, scores in scores_by_set.items():
        for score_name, value in scores.items():
            if isinstance(value, list):
                matrices[f"{set_name}/{score_name}"] = value
            else:
                row[f"{set_name}/{score_name}"] = value
    hardest_by_set = {set_name: samples for set_name, samples in hardest_by_set.items() if samples}
    return row, {"matrices": matrices, "hardest": hardest_by_set}


def add_callback_values(row: Row, values: Mapping[str, Any]) -> dict[str, Histogram]:
    """Put the callbacks' scalars into the row, and return histograms of their other values."""
    histograms = {}
    for name, value in values.items():
        if name in row:
            raise SettingError(f"A callback's row_values gives {name!r}, which the history already has.")
        on_host = value.detach().cpu() if isinstance(value, torch.Tensor) else value  # MPS has no float64
        numbers = torch.as_tensor(on_host, dtype=torch.float64, device="cpu")
        if numbers.ndim:
            histograms[name] = Histogram.from_values(numbers.numpy())
        elif numbers.isnan():
            row[name] = math.nan  # always the same object, so that two histories compare as equal
        else:
            row[name] = numbers.item()
    return histograms


def check_watched_names_in_row(state: TrainerState, row: Row) -> None:
    """Refuse a monitored or watched name that a validated row lacks."""
    required = watched_names(state)
    if state.callbacks.adds_to_rows:  # a callback may give its value in some rows only
        rows = [row, *reversed(state.progress.history)]
        never_seen = [name for name in required if not any(name in seen for seen in rows)]
        required = [name for name in never_seen if _looks_misspelt(name, row)]
    require_monitored_names(required, row)


def check_watched_names(state: TrainerState, plan: FitPlan, evaluator: Evaluator) -> None:
    """Refuse a misspelt name before training, not after an epoch.

    The objective is tried on a batch only for a name that cannot be foreseen without it.
    """
    tracker = state.best_tracker
    objective = state.strategy.objective
    if plan.val and objective.function is None and objective.val_function is None:
        raise SettingError("Validation needs loss=, objective= or val_objective=, also beside update=.")
    feeds = plan.feeds
    if state.updater.ema:
        feeds |= {ema_set_name(set_name): feed for set_name, feed in plan.val.items()}
    expected: set[str] = set()
    for set_name in feeds:
        expected.update(tracker.expected_names(set_name, has_metrics=set_name != "train" or evaluator.scores_training))
    if not set(watched_names(state)) <= expected:
        # What the user's update reports is known only once it has run. A branch's stream must stay where it is.
        tries_training = not isinstance(state.updater, CustomUpdater) and state.progress.step == 0
        if state.progress.step or objective.function is None:
            del feeds["train"]
        existing = _score_names_from_first_batches(state, feeds, evaluator)
        required = [name for name in watched_names(state) if name not in expected]
        if not tries_training:
            required = [name for name in required if not is_training_score(name)]
        if state.callbacks.adds_to_rows:  # a value that a callback gives has a direction from the user
            required = [name for name in required if name in tracker.monitored and not tracker.has_user_direction(name)]
        require_monitored_names(required, existing)
    for name in tracker.monitored:
        tracker.higher_is_better(name)  # raises if that is not known


def _score_names_from_first_batches(state: TrainerState, feeds: Mapping[str, Feed], evaluator: Evaluator) -> list[str]:
    """Score one micro-batch of each set, and return the scores' names. Tell the best tracker the loss's terms."""
    accumulators = {}
    with state.changes.variables.preserved():
        for set_name, feed in feeds.items():
            accumulators[set_name] = evaluator.try_first_batch(feed, training=set_name == "train")
    names: list[str] = []
    terms: set[str] = set()
    for set_name, accumulator in accumulators.items():
        names += [f"{set_name}/{score_name}" for score_name in accumulator.scores()]
        terms |= {term for term in accumulator.means.terms if term}
    all_names = []
    for rank_names, rank_terms in state.strategy.world.gather((names, terms)):  # a process's stream may be empty
        all_names += rank_names
        state.best_tracker.terms.update(rank_terms)
    return list(dict.fromkeys(all_names))


def watched_names(state: TrainerState) -> list[str]:
    """Return the names of the history's values that `monitor=` or a callback reads."""
    return [*state.best_tracker.monitored, *state.callbacks.watched_names()]


def _looks_misspelt(name: str, row: Row) -> bool:
    return bool(difflib.get_close_matches(name, list(row), cutoff=_MISSPELLING_SIMILARITY))
