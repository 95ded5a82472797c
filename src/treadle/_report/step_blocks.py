"""The parts of a run's page that are about single steps: a chart of each logged value, and the skipped steps."""

from collections.abc import Iterator
from itertools import accumulate

from treadle._logging.parent_run import Parent
from treadle._report import blocks
from treadle._report.blocks import Block, Section, Series, display_text, section, table
from treadle._report.curves import GROUP_LEARNING_RATE, Envelope
from treadle._report.folder import RunFolder

_MAX_PARAM_GROUPS = 4
_MAX_BUCKETS_WITHOUT_TREND = 40
_MAX_SKIPPED_STEPS = 200
_MAX_LIST_CHARACTERS = 250
_TITLES = {"loss": "loss", "lr": "learning rate", "grad_norm": "gradient norm"}


def step_charts(steps: Envelope, parent: Parent | None) -> Section:
    """Return a chart for each value in `steps.jsonl`, the usual ones first."""
    notes = []
    if steps.width > 1:
        notes.append(f"Of each {steps.width:,} steps the lowest and the highest are drawn, so no spike is lost.")
    if steps.is_full:
        notes.append(f"Only the first {len(steps.names)} names are read. TensorBoard shows all.")
    return section("Each step", _charts(steps, parent), " ".join(notes))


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


def _charts(steps: Envelope, parent: Parent | None) -> Iterator[Block | None]:
    names = [name for name in steps.names if not GROUP_LEARNING_RATE.fullmatch(name)]
    names.sort(key=lambda name: name not in _TITLES)
    for name in names:
        title = _TITLES.get(name, name)
        lines = _learning_rate_lines(steps, parent) if name == "lr" else _value_lines(steps, name, title, parent)
        yield blocks.chart(title, "step", lines, parent)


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


def _learning_rate_lines(steps: Envelope, parent: Parent | None) -> list[Series]:
    """Return a line for each parameter group whose learning rates differ from those of the groups before it."""
    lines = [blocks.series("group 0", steps.extremes("lr"), 0, parent)]
    for name in steps.names:
        if match := GROUP_LEARNING_RATE.fullmatch(name):
            line = blocks.series(f"group {match[1]}", steps.extremes(name), len(lines), parent)
            if all(line["y"] != earlier["y"] for earlier in lines):
                lines.append(line)
    return lines[:_MAX_PARAM_GROUPS]
