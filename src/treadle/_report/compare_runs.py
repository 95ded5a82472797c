"""Comparing several runs: a row for each, the settings that differ, and a page that overlays their curves."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from treadle._logging.hyperparameters import SLIM_PREFIX
from treadle._logging.name_lists import first_names
from treadle._logging.throughput import SPEED_NAMES
from treadle._report import blocks
from treadle._report.blocks import Block, Page, display_text, format_score, section, table
from treadle._report.curves import StepCurves
from treadle._report.folder import RunFolder
from treadle._report.history import SAMPLED_ROWS, history_points, metrics_to_chart, x_axis_of
from treadle._run.text import format_amount, format_duration, printable

_POINTS_PER_CHART = 8000
_MIN_BUCKETS_PER_RUN = 8
_MAX_HISTORY_CHARTS = 20
_MAX_REASON_CHARACTERS = 60
_MAX_FINDINGS = 50
_MAX_FINDING_CHARACTERS = 1000
_MAX_NAMED_RUNS = 8

_NamedScore = tuple[str, str]
"""A metric's name and its value as text. The name is empty for a run that has no such score."""


def page_of(runs: Sequence[RunFolder]) -> Page:
    """Return the page that compares the runs."""
    style = {"wide": True, "keyed": True, "sortable": True}
    keys = differing_settings(runs)
    settings_table = None
    if keys:
        settings_rows = [[run.name, *(run.settings.get(key, "") for key in keys)] for run in runs]
        settings_table = table("", ["run", *keys], settings_rows, **style)
    header, rows = overview(runs)
    curves_note = "Click a name under a chart to hide that run."
    if any(run.parent for run in runs):
        curves_note += " A branch's line is pale up to the diamond, where it leaves its parent."
    sections = [
        section(
            "Runs",
            [table("", header, rows, **style)],
            "Intervals hold 95%. Where they overlap much, a gain may be noise.",
        ),
        section("About these scores", [_findings(runs)]),
        section("Settings that differ", [settings_table]),
        section("Curves", _charts(runs), curves_note),
    ]
    return {"title": f"{len(runs)} runs", "status": "", "reason": "", "facts": [], "tiles": [], "sections": sections}


def run_list_entry(run: RunFolder) -> dict[str, Any]:
    """Return a run's entry in the CSV or JSON list of runs. It is flat, but for settings that are lists or dicts."""
    record: dict[str, Any] = {
        "run": run.name,
        "path": str(run.path),
        "status": run.status,
        "reason": run.reason,
        "started": run.metadata.get("created"),
        "seconds": run.total_seconds,
        "host": run.last_attempt.get("host"),
        "parent": run.parent and run.parent.location,
        "parent_step": run.parent and run.parent.step,
    }
    for metric, best in run.best.items():
        record[f"best/{metric}"] = best["value"]
        record[f"best_epoch/{metric}"] = best["epoch"]
    if final := run.final_scores:
        for metric in run.headline_metrics:
            for key in (metric, f"{metric}_low", f"{metric}_high"):
                if key in final["scores"]:
                    record[f"{final['split']}/{key}"] = final["scores"][key]
    for key in ("parameters", "flops", "latency_s"):
        record[key] = run.metadata.get("model", {}).get(key)
    speed = run.speed
    for key in SPEED_NAMES:
        record[key] = speed.get(key)
    for key, value in run.settings.items():
        record[f"settings/{key}"] = value
    return record


def differing_settings(runs: Sequence[RunFolder]) -> list[str]:
    """Return the settings that two of the runs have at different values.

    To lack one of a recipe's settings is no difference: that run is of another recipe.
    """
    has_recipe_run = any("recipe" in run.settings for run in runs)
    all_keys: dict[str, None] = {}
    for run in runs:
        all_keys |= dict.fromkeys(run.settings)
    differing_keys = []
    for key in all_keys:
        absence_counts = key.startswith(SLIM_PREFIX) or not has_recipe_run
        values = {json.dumps(run.settings.get(key)) for run in runs if key in run.settings or absence_counts}
        if len(values) > 1:
            differing_keys.append(key)
    return differing_keys


def overview(runs: Sequence[RunFolder], *, with_final: bool = True) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows of a table of the runs, without its empty columns."""
    columns = [
        ("run", [run.name for run in runs]),
        ("status", [run.status for run in runs]),
        ("parent", _parents(runs)),
        _score_column("best", [_best_score(run) for run in runs]),
        ("epoch", [_best_epoch(run) for run in runs]),
    ]
    if with_final:
        columns.append(_score_column("final", [_final_score(run) for run in runs]))
    columns += [
        ("parameters", [_model_cost(run, "parameters") for run in runs]),
        ("FLOPs", [_model_cost(run, "flops") for run in runs]),
        ("time", [format_duration(run.total_seconds) for run in runs]),
        ("host", [str(run.last_attempt.get("host", "")) for run in runs]),
        ("reason", [_short_reason(run) for run in runs]),
    ]
    columns = [(heading, cells) for heading, cells in columns if any(cells)]
    header = [heading for heading, _ in columns]
    rows = [[cells[index] for _, cells in columns] for index in range(len(runs))]
    return header, rows


def _parents(runs: Sequence[RunFolder]) -> list[str]:
    """Return each run's parent and step, as in `base at 200`. A parent that is one of the runs has its name there."""
    names_by_path = {str(run.path.resolve()): run.name for run in runs}
    cells = []
    for run in runs:
        if parent := run.parent:
            path = os.path.normpath(run.path.resolve() / parent.location)
            cells.append(f"{names_by_path.get(path) or display_text(parent.location)} at {parent.step:,}")
        else:
            cells.append("")
    return cells


def _findings(runs: Sequence[RunFolder]) -> Block | None:
    """Return the findings about the data. Each stands once, after the names of the runs that have it."""
    runs_by_finding: dict[str, list[str]] = {}
    for run in runs:
        for finding in dict.fromkeys(run.findings):
            runs_by_finding.setdefault(finding, []).append(run.name)
    items = []
    for finding, run_names in list(runs_by_finding.items())[:_MAX_FINDINGS]:
        subject = "All runs" if len(run_names) == len(runs) else first_names(run_names, _MAX_NAMED_RUNS)
        items.append(printable(f"{subject}: {finding[:_MAX_FINDING_CHARACTERS]}"))
    return {"kind": "notes", "title": "Findings about the data", "items": items} if items else None


def _best_score(run: RunFolder) -> _NamedScore:
    """Return the best value of the first monitored metric."""
    if not run.best:
        return "", ""
    metric = next(iter(run.best))
    return metric, format_score(run.best[metric]["value"])


def _best_epoch(run: RunFolder) -> str:
    if not run.best:
        return ""
    metric = next(iter(run.best))
    return str(run.best[metric]["epoch"])


def _final_score(run: RunFolder) -> _NamedScore:
    """Return the final score of the first headline metric, with its confidence interval."""
    final = run.final_scores
    if not final or not run.headline_metrics:
        return "", ""
    metric = run.headline_metrics[0]
    text = format_score(final["scores"].get(metric))
    if interval := blocks.format_interval(final["scores"], metric):
        text += f" ({interval})"
    return f"{final['split']}/{metric}{run.optimism_note}", text


def _score_column(title: str, scores: Sequence[_NamedScore]) -> tuple[str, list[str]]:
    """Return a column's heading and cells. A metric's name goes into the heading if all runs share it."""
    metrics = {metric for metric, _ in scores if metric}
    if len(metrics) == 1:
        return f"{title} {metrics.pop()}", [value if metric else "" for metric, value in scores]
    return title, [f"{metric} {value}" if metric else "" for metric, value in scores]


def _model_cost(run: RunFolder, key: str) -> str:
    cost = run.metadata.get("model", {}).get(key)
    return format_amount(cost) if cost else ""


def _short_reason(run: RunFolder) -> str:
    if run.status in ("finished", "killed"):  # the status says it all
        return ""
    return " ".join(run.reason.split())[:_MAX_REASON_CHARACTERS]


def _charts(runs: Sequence[RunFolder]) -> Iterator[Block | None]:
    x_axis = x_axis_of(runs)
    max_buckets = max(_POINTS_PER_CHART // 2 // len(runs), _MIN_BUCKETS_PER_RUN)  # a bucket gives two points
    for key in _history_keys(runs):
        lines = []
        for colour, run in enumerate(runs):
            points = history_points(run.history, key, x_axis, max_buckets)
            lines.append(blocks.series(run.name, points, colour, run.parent))
        yield blocks.chart(key, x_axis, lines)

    envelopes = []
    for run in runs:
        envelope = StepCurves(run.path).read()
        envelope.downsample(max_buckets)
        envelopes.append(envelope)
    for name, title in (("loss", "loss at each step"), ("lr", "learning rate")):
        lines = []
        for colour, (run, envelope) in enumerate(zip(runs, envelopes, strict=True)):
            lines.append(blocks.series(run.name, envelope.extremes(name), colour, run.parent))
        yield blocks.chart(title, "step", lines, splits=["train"])


def _history_keys(runs: Sequence[RunFolder]) -> list[str]:
    """Return the columns of the history that get a chart: each metric on each set, the training set last."""
    set_names: dict[str, None] = {}
    recent_keys: set[str] = set()
    for run in runs:
        set_names |= dict.fromkeys(run.set_names)
        for row in run.history[-SAMPLED_ROWS:]:
            recent_keys.update(row)
    validation_sets = [name for name in set_names if name != "train"]
    keys = []
    for metric in metrics_to_chart(runs):
        keys += [f"{set_name}/{metric}" for set_name in [*validation_sets, "train"]]
        keys.append(metric)  # a callback's value has no set
    return [key for key in keys if key in recent_keys][:_MAX_HISTORY_CHARTS]
