"""Making a row of the history: the training scores since the last one, and the validation scores."""

from collections.abc import Iterable
from typing import Any

from treadle._engine.evaluation import Evaluator
from treadle._engine.ledger import Ledger
from treadle._engine.plan import Plan
from treadle._engine.state import State
from treadle._engine.watch import require_names


def next_row(state: State, plan: Plan, ledger: Ledger, evaluator: Evaluator) -> tuple[dict[str, float], dict[str, Any]]:
    """The row's numbers, and the matrices that do not fit in it."""
    progress, average = state.progress, state.updater.average
    sets = {"train": ledger.close_row()}
    if plan.validates(progress):
        sets |= {name: evaluator.evaluate(feed) for name, feed in plan.val.items()}
        if average and plan.val:
            with average.applied():
                sets |= {f"{name}_ema": evaluator.evaluate(feed) for name, feed in plan.val.items()}
    values: dict[str, Any] = {"epoch": progress.current_epoch, "step": progress.step}
    values |= {name: ledger.latest[name] for name in ("lr",) if name in ledger.latest}
    values |= {f"{name}/{key}": value for name, scores in sets.items() for key, value in scores.items()}
    row = {key: value for key, value in values.items() if not isinstance(value, list)}
    if plan.validates(progress):
        require_names(_wanted(state), row)
    return row, {key: value for key, value in values.items() if key not in row}


def check_watched_names(state: State, plan: Plan, evaluator: Evaluator) -> None:
    """Refuse a misspelt name now, not after an epoch. The objective is tried only for one that cannot be foreseen."""
    feeds = {"train": plan.train, **plan.val}
    feeds |= {f"{name}_ema": feed for name, feed in plan.val.items() if state.updater.average}
    if not set(_wanted(state)) <= set(state.watch.foreseen(feeds)):
        tallies = {name: evaluator.try_out(feed, training=name == "train") for name, feed in feeds.items()}
        existing = [f"{name}/{key}" for name, tally in tallies.items() for key in tally.scores()]
        require_names(_wanted(state), existing)
        state.watch.terms |= {term for tally in tallies.values() for term in tally.means.terms if term}
    for name in state.watch.monitored:
        state.watch.higher_is_better(name)


def _wanted(state: State) -> Iterable[str]:
    return [*state.watch.monitored, *state.hooks.watched()]
