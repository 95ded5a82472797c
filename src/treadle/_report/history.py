"""Choosing what to chart from the rows of `history.csv`, for one run or for several."""

from collections.abc import Sequence

from treadle._report.curves import Envelope, Points
from treadle._report.folder import Row, RunFolder

SAMPLED_ROWS = 20
"""How many rows at an end of a history are searched for the names of its metrics."""

_MAX_CHARTS = 16
_NOT_METRICS = ("epoch", "step", "lr", "samples", "queries")


def metrics_to_chart(runs: Sequence[RunFolder]) -> list[str]:
    """Return metrics' names without their sets: the monitored ones, then all that change and are not of one class."""
    metrics = []
    for run in runs:
        metrics += [key.partition("/")[2] for key in run.best]
    for run in runs:
        metrics += _changing_overall_metrics(run)
    return list(dict.fromkeys(metrics))[:_MAX_CHARTS]


def _changing_overall_metrics(run: RunFolder) -> list[str]:
    keys: dict[str, float] = {}
    for row in [*run.history[:SAMPLED_ROWS], *run.history[-SAMPLED_ROWS:]]:
        keys |= row
    metrics = []
    for key in keys:
        first_part, _, rest = key.partition("/")
        has_set = first_part in run.set_names
        metric = rest if has_set else key
        # Within a set, `f1/daisy` is of one class. But `loss/box` is a part of the loss, and `gamma/mean` a callback's.
        max_slashes = 1 if not has_set or metric.startswith("loss/") else 0
        is_overall = metric.count("/") <= max_slashes
        if is_overall and metric not in _NOT_METRICS and not _is_constant(run.history, key):
            metrics.append(metric)
    return metrics


def _is_constant(history: Sequence[Row], key: str) -> bool:
    values = [row[key] for row in history if key in row]
    return len(values) > 1 and len(set(values)) == 1


def x_axis_of(runs: Sequence[RunFolder]) -> str:
    """Return `epoch` if every row of every run is of another epoch and none is a branch, or else `step`."""
    for run in runs:
        epochs = {row["epoch"] for row in run.history}
        if len(epochs) != len(run.history) or run.parent:
            return "step"
    return "epoch"


def history_points(history: Sequence[Row], key: str, x_axis: str, max_buckets: int = 500) -> Points:
    """Return one column of a history, downsampled to the extremes of at most `max_buckets` stretches."""
    envelope = Envelope(max_buckets=max_buckets)
    for row in history:
        if key in row:
            envelope.add(int(row[x_axis]), {key: row[key]})
    return envelope.extremes(key)
