"""Making a row of the history: the training scores since the last one, and the validation scores."""

import difflib
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from treadle._engine.evaluation import Evaluator
from treadle._engine.hardest import Hardest
from treadle._engine.ledger import Ledger
from treadle._engine.own_update import OwnUpdater
from treadle._engine.plan import Plan
from treadle._engine.state import State
from treadle._engine.watch import require_names
from treadle._run.histograms import Histogram
from treadle.errors import SettingError

_MISSPELT = 0.85


def next_row(state: State, plan: Plan, ledger: Ledger, evaluator: Evaluator) -> tuple[dict[str, float], dict[str, Any]]:
    """The row's numbers; and by the name of its file, what does not fit in a row."""
    progress, average = state.progress, state.updater.average
    sets = {}
    hardest = {}
    if progress.step:
        sets["train"] = ledger.close_row()
        hardest["train"] = ledger.hardest.named(plan.train.name_sample, ends_epoch=progress.batch == 0)
    if plan.validates(progress):
        for name, feed in plan.val.items():
            sets[name] = evaluator.evaluate(feed, own := Hardest())
            hardest[name] = own.named(feed.name_sample)
        if average and plan.val:
            with average.applied():
                sets |= {f"{name}_ema": evaluator.evaluate(feed) for name, feed in plan.val.items()}
    values: dict[str, Any] = {"epoch": progress.current_epoch, "step": progress.step}
    values |= {name: ledger.latest[name] for name in ("lr",) if name in ledger.latest}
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


def check_row(state: State, row: Mapping[str, float]) -> None:
    """Refuse a monitored name that a validated row lacks. A callback may give its value in some rows only."""
    wanted = _wanted(state)
    if state.hooks.adds_to_rows:
        unseen = [name for name in wanted if not any(name in each for each in [row, *state.progress.history[::-1]])]
        wanted = [name for name in unseen if difflib.get_close_matches(name, list(row), cutoff=_MISSPELT)]
    require_names(wanted, row)


def check_watched_names(state: State, plan: Plan, evaluator: Evaluator) -> None:
    """Refuse a misspelt name now, not after an epoch. The objective is tried only for one that cannot be foreseen."""
    feeds = {"train": plan.train, **plan.val}
    feeds |= {f"{name}_ema": feed for name, feed in plan.val.items() if state.updater.average}
    has_own_update = isinstance(state.updater, OwnUpdater)
    if plan.val and state.parallel.objective.function is None:
        raise SettingError("Validation needs loss= or objective=, also beside update=.")
    if not set(_wanted(state)) <= set(state.watch.foreseen(feeds)):
        is_scorable = state.parallel.objective.function is not None
        with state.changes.variables.preserved():
            tallies = {
                name: evaluator.try_out(feed, training=name == "train") for name, feed in feeds.items() if is_scorable
            }
        names = [f"{name}/{key}" for name, tally in tallies.items() for key in tally.scores()]
        terms = {term for tally in tallies.values() for term in tally.means.terms if term}
        found = state.parallel.world.gather((names, terms))  # a process's stream may be empty
        state.watch.terms.update(*(terms for _, terms in found))
        # What the user's own update reports is known only once it has run.
        wanted = [name for name in _wanted(state) if not (has_own_update and name.startswith("train/"))]
        existing = dict.fromkeys(name for names, _ in found for name in names)
        if state.hooks.adds_to_rows:  # a value that a callback gives has a direction from the user
            wanted = [name for name in wanted if name in state.watch.monitored and not state.watch.has_direction(name)]
        require_names(wanted, existing)
    for name in state.watch.monitored:
        state.watch.higher_is_better(name)


def _wanted(state: State) -> Iterable[str]:
    return [*state.watch.monitored, *state.hooks.watched()]
