"""The parts of a run's page that are about single steps: a chart of each logged value, and the skipped steps."""

from collections.abc import Iterator
from itertools import accumulate

from treadle._logging.parent_run import Parent
from treadle._report import blocks
from treadle._report.blocks import Block, Section, Series, display_text, section, table
from treadle._report.curves import GROUP_LEARNING_RATE, Envelope
from treadle._report.folder import RunFolder

_MAX_PARAM_GROUPS = 8
_MAX_BUCKETS_WITHOUT_TREND = 40
_MAX_SKIPPED_STEPS = 200
_MAX_LIST_CHARACTERS = 250
_TITLES = {"loss": "loss", "lr": "learning rate", "grad_norm": "gradient norm"}


def step_charts(run: RunFolder, steps: Envelope) -> Section:
    """Return a chart for each value in `steps.jsonl`, the usual ones first."""
    notes = []
    if steps.width > 1:
        notes.append(f"Of each {steps.width:,} steps the lowest and the highest are drawn, so no spike is lost.")
    if steps.is_full:
        notes.append(f"Only the first {len(steps.names)} names are read. TensorBoard shows all.")
    return section("Each step", _charts(run, steps), " ".join(notes))


def skipped_steps(run: RunFolder) -> Section:
    """Return the table of the steps that were skipped because their loss or gradient was not finite."""
    stored = run.metadata.get("skipped_steps")
    entries = [entry for entry in stored if isinstance(entry, dict)] if isinstance(stored, list) else []
    rows = []
    for entry in entries[-_MAX_SKIPPED_STEPS:]:
        step = entry.get("step", "")
        step_text = f"{step:,}" if isinstance(step, int) else step
        rows.append(
            [step_text, entry.get("problem", ""), _listed(entry.get("suspects")), _listed(entry.get("samples"))]
        )
    note = f"{len(entries):,} step(s) changed no weight. The suspects are the samples most likely at fault."
    if len(entries) > len(rows):
        note += f" These are the last {len(rows)}; run.json has all."
    header = ["step", "problem", "suspects", "samples of the batch"]
    return section("Skipped steps", [table("", header, rows, wide=True, short=True)], note)


def _listed(names: object) -> str:
    """Return as many whole names as fit a cell, and the number of the others."""
    if not isinstance(names, list):
        return ""
    texts = [display_text(name) for name in names]
    lengths = accumulate(len(text) + len(", ") for text in texts)
    num_shown = max(sum(length <= _MAX_LIST_CHARACTERS for length in lengths), 1)
    listed = ", ".join(texts[:num_shown])
    return f"{listed} and {len(texts) - num_shown:,} more" if len(texts) > num_shown else listed


def _charts(run: RunFolder, steps: Envelope) -> Iterator[Block | None]:
    names = [name for name in steps.names if not GROUP_LEARNING_RATE.fullmatch(name)]
    names.sort(key=lambda name: name not in _TITLES)
    for name in names:
        title = _TITLES.get(name, name)
        lines = _learning_rate_lines(run, steps) if name == "lr" else _value_lines(steps, name, title, run.parent)
        chart = blocks.chart(title, "step", lines, run.parent, splits=_splits_of(run, name))
        if chart and name == "lr" and lines[0]["name"] != "group 0":
            chart["legend"] = True  # a single line too shows the names of its groups
        yield chart


def _splits_of(run: RunFolder, name: str) -> list[str]:
    """Return `train`, unless the user has logged the value under another set's name, as in `val/bleu`."""
    return [] if name.partition("/")[0] in run.set_names[1:] else ["train"]


def _value_lines(steps: Envelope, name: str, title: str, parent: Parent | None) -> list[Series]:
    """Return a value's line, and its smoothed line if it has many points."""
    line = blocks.series(title, steps.extremes(name), 0, parent)
    if name == "skipped":
        line["dots"] = True
        return [line]
    if sum(name in bucket.statistics for bucket in steps.buckets) <= _MAX_BUCKETS_WITHOUT_TREND:
        return [line]
    line["faint"] = True
    mean = blocks.series("mean", steps.means(name), 0, parent)
    mean["trend"] = True
    return [line, mean]


def _learning_rate_lines(run: RunFolder, steps: Envelope) -> list[Series]:
    """Return a line for each parameter group. Groups with the same learning rates share one, under all their names."""
    keys = {0: "lr"} | {int(match[1]): name for name in steps.names if (match := GROUP_LEARNING_RATE.fullmatch(name))}
    groups_by_rates: dict[tuple[tuple[float, float], ...], list[int]] = {}
    for index, key in keys.items():
        groups_by_rates.setdefault(tuple(steps.extremes(key)), []).append(index)
    lines = []
    for colour, (points, indices) in enumerate(list(groups_by_rates.items())[:_MAX_PARAM_GROUPS]):
        names = dict.fromkeys(name for index in indices if (name := _group_name(run, index)))
        lines.append(blocks.series(", ".join(names) or f"group {indices[0]}", list(points), colour, run.parent))
    return lines


def _group_name(run: RunFolder, index: int) -> str:
    """Return a parameter group's key `name`, which `run.json` has among the optimizer's settings, or nothing."""
    name = run.metadata["settings"].get(f"optimizer name (group {index})" if index else "optimizer name")
    return "" if name is None else display_text(name)
