"""Making a row of the history: the training scores since the last one, and the validation scores."""

import difflib
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from treadle._engine.plan import FitPlan
from treadle._engine.trainer_state import TrainerState
from treadle._logging.histograms import Histogram
from treadle._scoring.best_tracker import require_names
from treadle._scoring.evaluation import Evaluator
from treadle._scoring.hardest_samples import HardestSamples
from treadle._scoring.train_metrics import TrainMetrics
from treadle._step.custom_update import CustomUpdater
from treadle.errors import SettingError

_MISSPELT = 0.85


def next_row(
    state: TrainerState, plan: FitPlan, train_metrics: TrainMetrics, evaluator: Evaluator
) -> tuple[dict[str, float], dict[str, Any]]:
    """The row's numbers; and by the name of its file, what does not fit in a row."""
    progress, ema = state.progress, state.updater.ema
    sets = {}
    hardest = {}
    if progress.step:
        sets["train"] = train_metrics.end_row()
        hardest["train"] = train_metrics.hardest.named(plan.train.name_sample, ends_epoch=progress.batch == 0)
    if plan.validates(progress):
        for name, feed in plan.val.items():
            sets[name] = evaluator.evaluate(feed, own := HardestSamples())
            hardest[name] = own.named(feed.name_sample)
        if ema and plan.val:
            with ema.applied():
                sets |= {f"{name}_ema": evaluator.evaluate(feed) for name, feed in plan.val.items()}
    values: dict[str, Any] = {"epoch": progress.current_epoch, "step": progress.step}
    values |= {name: train_metrics.latest[name] for name in ("lr",) if name in train_metrics.latest}
    values |= {f"{name}/{key}": value for name, scores in sets.items() for key, value in scores.items()}
    row = {key: value for key, value in values.items() if not isinstance(value, list)}
    matrices = {key: value for key, value in values.items() if key not in row}
    return row, {"matrices": matrices, "hardest": {name: own for name, own in hardest.items() if own}}


def add_own(row: dict[str, float], values: Mapping[str, Any]) -> dict[str, Histogram]:
    """Put the callbacks' numbers into the row, and give the histograms of the rest."""
    histograms = {}
    for name, value in values.items():
        if name in row:
            raise SettingError(f"A callback's row_values gives {name!r}, which the history already has.")
        on_host = value.detach().cpu() if isinstance(value, torch.Tensor) else value  # MPS has no float64
        numbers = torch.as_tensor(on_host, dtype=torch.float64, device="cpu")
        if numbers.ndim:
            histograms[name] = Histogram.of(numbers.numpy())
        else:
            row[name] = numbers.item() if numbers == numbers else math.nan
    return histograms


def check_row(state: TrainerState, row: Mapping[str, float]) -> None:
    """Refuse a monitored name that a validated row lacks. A callback may give its value in some rows only."""
    wanted = _wanted(state)
    if state.callbacks.adds_to_rows:
        unseen = [name for name in wanted if not any(name in each for each in [row, *state.progress.history[::-1]])]
        wanted = [name for name in unseen if difflib.get_close_matches(name, list(row), cutoff=_MISSPELT)]
    require_names(wanted, row)


def check_watched_names(state: TrainerState, plan: FitPlan, evaluator: Evaluator) -> None:
    """Refuse a misspelt name now, not after an epoch. The objective is tried only for one that cannot be foreseen."""
    feeds = {"train": plan.train, **plan.val}
    feeds |= {f"{name}_ema": feed for name, feed in plan.val.items() if state.updater.ema}
    has_own_update = isinstance(state.updater, CustomUpdater)
    if plan.val and state.strategy.objective.function is None:
        raise SettingError("Validation needs loss= or objective=, also beside update=.")
    if not set(_wanted(state)) <= set(state.best_tracker.foreseen(feeds)):
        is_scorable = state.strategy.objective.function is not None
        with state.changes.variables.preserved():
            tallies = {
                name: evaluator.dry_run(feed, training=name == "train") for name, feed in feeds.items() if is_scorable
            }
        names = [f"{name}/{key}" for name, accumulator in tallies.items() for key in accumulator.scores()]
        terms = {term for accumulator in tallies.values() for term in accumulator.means.terms if term}
        found = state.strategy.world.gather((names, terms))  # a process's stream may be empty
        state.best_tracker.terms.update(*(terms for _, terms in found))
        # What the user's own update reports is known only once it has run.
        wanted = [name for name in _wanted(state) if not (has_own_update and name.startswith("train/"))]
        existing = dict.fromkeys(name for names, _ in found for name in names)
        if state.callbacks.adds_to_rows:  # a value that a callback gives has a direction from the user
            wanted = [
                name
                for name in wanted
                if name in state.best_tracker.monitored and not state.best_tracker.has_direction(name)
            ]
        require_names(wanted, existing)
    for name in state.best_tracker.monitored:
        state.best_tracker.higher_is_better(name)


def _wanted(state: TrainerState) -> Iterable[str]:
    return [*state.best_tracker.monitored, *state.callbacks.watched()]
