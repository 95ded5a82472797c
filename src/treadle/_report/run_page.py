"""The report of one run. `page_of` lists its sections."""

import base64
import io
from collections.abc import Iterator

from typing_extensions import TypedDict

from treadle._logging.speed_advice import PHASES
from treadle._logging.throughput import format_speed
from treadle._report import blocks
from treadle._report.blocks import Block, Page, Tile, display_text, format_score, section, table, tile
from treadle._report.calibration_blocks import calibration_blocks
from treadle._report.curves import Envelope
from treadle._report.fold_blocks import fold_section
from treadle._report.folder import RunFolder
from treadle._report.hardest_blocks import hardest_samples
from treadle._report.history import history_points, metrics_to_chart, x_axis_of
from treadle._report.score_blocks import score_blocks
from treadle._report.step_blocks import skipped_steps, step_charts
from treadle._run.names import PICTURE, matching
from treadle._run.reading import read_bytes
from treadle._run.text import format_amount, format_duration, printable
from treadle._run.validation import FiniteNumber
from treadle.errors import RunError

# These limits keep the page small, whatever the run's folder holds.
_MAX_REASON_CHARACTERS = 4000
_MAX_SCORE_TILES = 3
_MAX_FINDINGS = 50
_MAX_FINDING_CHARACTERS = 1000
_MAX_PICTURES = 8
_MAX_BYTES_OF_ALL_PICTURES = 1_400_000
_MAX_PIXELS = 50_000_000
_MAX_HISTOGRAMS = 300
_MAX_SETTINGS = 300
_MAX_ATTEMPTS = 50
_MAX_CHANGES = 50

_MACHINE_KEYS = ("host", "platform", "device", "processes", "threads", "git")
_SPEED_NOTES = {
    "samples/s": "of all processes",
    "tokens/s": "padding included",
    "MFU": "of the GPUs' peak FLOPs",
    "peak memory": "of the first process",
}


class _StoredHistogram(TypedDict):
    """An entry of `histograms.json`."""

    edges: list[FiniteNumber]
    counts: list[FiniteNumber]


def page_of(run: RunFolder, steps: Envelope) -> Page:
    """Return the page of a run. `steps` holds its `steps.jsonl`."""
    sections = [
        section("About these scores", [_findings(run)]),
        section("Curves", _history_charts(run)),
        step_charts(run, steps),
        skipped_steps(run),
        section("Scores", score_blocks(run)),
        section("Probabilities", calibration_blocks(run)),
        fold_section(run),
        section("Pictures", _pictures(run)),
        hardest_samples(run),
        section("Histograms", _histograms(run)),
        section("Speed", [_speed(run)]),
        section("Settings", _settings(run)),
    ]
    return {
        "title": display_text(run.name),
        "status": run.status,
        "reason": run.reason[:_MAX_REASON_CHARACTERS],
        "facts": _subtitle_parts(run, steps),
        "tiles": list(_tiles(run)),
        "sections": sections,
    }


def _subtitle_parts(run: RunFolder, steps: Envelope) -> list[str]:
    step = steps.buckets[-1].last_step if steps.buckets else run.metadata.get("step", 0)
    progress = f"step {step:,}"
    if total_steps := run.metadata.get("total_steps"):
        progress += f" of {total_steps:,}"
    epoch = f"epoch {run.history[-1]['epoch']:.0f}" if run.history else None
    parts = [
        run.settings.get("recipe"),
        run.parent and f"branch of {run.parent.location} at step {run.parent.step:,}",
        progress,
        epoch,
        format_duration(run.total_seconds),
        run.last_attempt.get("host"),
    ]
    return [display_text(part) for part in parts if part]


def _tiles(run: RunFolder) -> Iterator[Tile]:
    if final := run.final_scores:
        for metric in run.headline_metrics[:_MAX_SCORE_TILES]:
            label = f"{final['split']} {metric}{run.optimism_note}"
            interval = blocks.format_interval(final["scores"], metric)
            yield tile(label, format_score(final["scores"].get(metric)), f"95%: {interval}" if interval else "")
    for metric, best in run.best.items():
        yield tile(f"best {metric}", format_score(best["value"]), f"epoch {best['epoch']}, step {best['step']:,}")
    if cost := run.metadata.get("model"):
        has_frozen = cost["trained"] != cost["parameters"]
        yield tile(
            "parameters",
            format_amount(cost["parameters"]),
            f"{format_amount(cost['trained'])} trained" if has_frozen else "",
        )
        if cost.get("flops"):
            yield tile("FLOPs", format_amount(cost["flops"]), "one sample, forward")
        if cost.get("latency_s"):
            device = run.last_attempt.get("device")
            milliseconds = cost["latency_s"] * 1000
            latency = f"{milliseconds:.3g} ms" if milliseconds >= 0.1 else f"{milliseconds * 1000:.3g} µs"
            yield tile("latency", latency, f"one sample, on {device}")
    for label, text in format_speed(run.speed).items():
        yield tile(label, text, _SPEED_NOTES[label])


def _findings(run: RunFolder) -> Block | None:
    items = [printable(text[:_MAX_FINDING_CHARACTERS]) for text in run.findings[:_MAX_FINDINGS]]
    return {"kind": "notes", "title": "Findings about the data", "items": items} if items else None


def _history_charts(run: RunFolder) -> Iterator[Block | None]:
    """Yield a chart for each metric, with a line for each set."""
    x_axis = x_axis_of([run])
    for metric in metrics_to_chart([run]):
        keys = [f"{set_name}/{metric}" for set_name in run.set_names]
        keys.append(metric)  # a callback's value has no set
        lines = []
        for colour, key in enumerate(keys):
            points = history_points(run.history, key, x_axis)
            line = blocks.series(key.removesuffix(f"/{metric}"), points, colour, run.parent)
            if best := run.best.get(key):
                line["best"] = [best[x_axis], best["value"]]
            lines.append(line)
        splits = [name for name, line in zip(run.set_names, lines, strict=False) if line["x"]]
        yield blocks.chart(metric, x_axis, lines, run.parent, splits=splits)


def _pictures(run: RunFolder) -> Iterator[Block]:
    """Yield the newest picture of each name."""
    newest = []
    for folder in sorted(run.path.glob("pictures/*/")):
        if paths := matching(folder, "step-*", PICTURE):
            newest.append(paths[-1])
    newest = newest[:_MAX_PICTURES]
    split = "val" if "recipe" in run.settings else ""  # a recipe's callbacks are given no other data
    for path in newest:
        try:
            jpeg = _shrink_jpeg(read_bytes(path), _MAX_BYTES_OF_ALL_PICTURES // len(newest))
            step = int(path.stem.split("-")[1])
        except (OSError, ValueError, SyntaxError, RunError) as error:
            run.damaged_files[path] = f"{path} cannot be shown: {error}"
        else:
            title = f"{path.parent.name}, step {step:,}"
            yield {"kind": "picture", "title": title, "split": split, "jpeg": base64.b64encode(jpeg).decode()}


def _shrink_jpeg(jpeg: bytes, max_bytes: int) -> bytes:
    """Halve the picture's sides until it fits."""
    while len(jpeg) > max_bytes:
        # By its content Pillow would choose any of its readers, and that of EPS runs a program.
        from PIL.JpegImagePlugin import JpegImageFile

        buffer = io.BytesIO()
        with JpegImageFile(io.BytesIO(jpeg)) as image:
            if image.width * image.height > _MAX_PIXELS:
                raise ValueError(f"it is over the limit of {_MAX_PIXELS:,} pixels")
            image.reduce(2).save(buffer, "JPEG", quality=85)
        jpeg = buffer.getvalue()
    return jpeg


def _histograms(run: RunFolder) -> Iterator[Block | None]:
    """Yield the latest histograms and the pruning thresholds. A pruned run shows those of its sparsity training."""
    sparse_folder = run.path / "slimming/sparse"
    is_pruned = (sparse_folder / "histograms.json").exists()
    source = RunFolder(sparse_folder) if is_pruned else run
    if histograms := source.read_optional("histograms.json", dict[str, _StoredHistogram]):
        options = []
        for name, histogram in list(histograms.items())[:_MAX_HISTOGRAMS]:
            if edges := histogram["edges"]:
                options.append(
                    {"name": display_text(name), "low": edges[0], "high": edges[-1], "counts": histogram["counts"]}
                )
        title = "BatchNorm's scales, |γ|" if "gamma" in histograms else "Latest"  # noqa: RUF001
        if is_pruned:
            title += ", before the cut"
        yield {"kind": "histogram", "title": title, "options": options}

    last_row = source.history[-1] if source.history else {}
    rows = []
    for key, threshold in last_row.items():
        if key.startswith("gamma/cut/"):
            rows.append([key.rpartition("/")[2], format_score(threshold)])
    yield table("Thresholds", ["share of the channels", "with a scale under"], rows, numeric=True)


def _speed(run: RunFolder) -> Block | None:
    phase_seconds = run.phase_seconds
    total = sum(phase_seconds.values())
    if not total:
        return None
    parts = [[PHASES[phase], seconds / total, format_duration(seconds)] for phase, seconds in phase_seconds.items()]
    advice = next((attempt["advice"] for attempt in reversed(run.metadata["attempts"]) if "advice" in attempt), None)
    note = f"Most likely to help: {advice}" if advice else None
    return {"kind": "shares", "title": "Where the time went", "parts": parts, "note": note}


def _settings(run: RunFolder) -> Iterator[Block | None]:
    yield table("Settings", [], list(run.settings.items())[:_MAX_SETTINGS], columns=True)

    versions = list(run.last_attempt.get("versions", {}).items())
    machine = [(key, run.last_attempt[key]) for key in _MACHINE_KEYS if run.last_attempt.get(key)]
    yield table("Versions", [], versions + machine)

    attempts = []
    for attempt in run.metadata["attempts"][-_MAX_ATTEMPTS:]:
        started = attempt.get("started", "")[: len("2000-01-01T00:00:00")].replace("T", " ")
        status = attempt.get("status", run.status)
        attempts.append([started, attempt.get("from_step"), attempt.get("to_step", ""), status])
    yield table("Attempts", ["started", "from step", "to step", "end"], attempts)

    changes = [[change["step"], change["change"]] for change in run.metadata["changes"][-_MAX_CHANGES:]]
    yield table("Changes", ["step", "change"], changes)
