"""Many runs: a row for each, and a page that lays their curves over each other."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from treadle._report import blocks
from treadle._report.blocks import Block, score, section, table
from treadle._report.curves import StepCurves
from treadle._report.folder import RunFolder
from treadle._run.text import amount, duration

_POINTS_IN_A_CHART = 8000


def record_of(run: RunFolder) -> dict[str, Any]:
    """Flat, but for settings that are lists or dicts."""
    found = {"run": run.name, "path": str(run.path), "status": run.status, "reason": run.reason}
    record: dict[str, Any] = found | {"started": run.record.get("created"), "seconds": run.seconds}
    record["host"] = run.attempt.get("host")
    for name, best in run.best.items():
        record |= {f"best/{name}": best["value"], f"best_epoch/{name}": best["epoch"]}
    scores = run.final.get("scores", {})
    for key in (name + end for name in run.headline for end in ("", "_low", "_high")):
        record |= {f"{run.final['split']}/{key}": scores[key]} if key in scores else {}
    record |= {key: run.record.get("model", {}).get(key) for key in ("parameters", "flops", "latency_s")}
    return record | {f"settings/{key}": value for key, value in run.settings.items()}


def differing(runs: Sequence[RunFolder]) -> list[str]:
    """The settings that two of the runs have at different values. To lack one of a recipe's is no difference: that run
    is of another recipe, or older than the setting."""

    def counts(run: RunFolder, key: str) -> bool:
        return key in run.settings or key.startswith("slim ") or not any("recipe" in own.settings for own in runs)

    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if len({json.dumps(run.settings.get(key)) for run in runs if counts(run, key)}) > 1]


def overview(runs: Sequence[RunFolder], *, with_final: bool = True) -> tuple[list[str], list[list[str]]]:
    """A header and rows for a person."""
    bests = [next(iter(run.best.items()), ("", {})) for run in runs]
    best, best_cells = _column([(name, score(own.get("value"))) for name, own in bests], "best")
    final, final_cells = _column([_final(run) if with_final and run.headline else ("", "") for run in runs], "final")
    rows = []
    for run, (_, own), *scores in zip(runs, bests, best_cells, final_cells, strict=True):
        cost = [
            amount(size) if (size := run.record.get("model", {}).get(key)) else "" for key in ("parameters", "flops")
        ]
        reason = "" if run.status in ("finished", "killed") else " ".join(run.reason.split())[:60]
        rows.append([run.name, run.status, scores[0], str(own.get("epoch", "")), scores[1], *cost])
        rows[-1] += [duration(run.seconds), str(run.attempt.get("host", "")), reason]
    header = ["run", "status", best, "epoch", final, "parameters", "FLOPs", "time", "host", "reason"]
    used = [place for place in range(len(header)) if any(row[place] for row in rows)]
    return [header[place] for place in used], [[row[place] for place in used] for row in rows]


def _final(run: RunFolder) -> tuple[str, str]:
    scores, name = run.final["scores"], run.headline[0]
    span = blocks.interval(scores, name)
    label = f"{run.final['split']}/{name}{' (optimistic)' * run.is_optimistic}"
    return label, f"{score(scores.get(name))}{span and f' ({span})'}"


def _column(values: Sequence[tuple[str, str]], title: str) -> tuple[str, list[str]]:
    """From each run's name of a score and its value. A name that all share goes into the header."""
    names = {name for name, _ in values if name}
    if len(names) == 1:
        return f"{title} {names.pop()}", [name and value for name, value in values]
    return title, [name and f"{name} {value}" for name, value in values]


def page_of(runs: Sequence[RunFolder]) -> Block:
    keys = differing(runs)
    settings = [[run.name, *(run.settings.get(key, "") for key in keys)] for run in runs if keys]
    look: dict[str, Any] = {"wide": True, "keyed": True, "sortable": True}
    sections = [
        section(
            "Runs",
            [table("", *overview(runs), **look)],
            "Intervals hold 95%. Where they overlap much, a gain may be noise.",
        ),
        section("Settings that differ", [table("", ["run", *keys], settings, **look)]),
        section("Curves", _charts(runs), "Click a name under a chart to hide that run."),
    ]
    return {"title": f"{len(runs)} runs", "status": "", "reason": "", "facts": [], "tiles": [], "sections": sections}


def _charts(runs: Sequence[RunFolder]) -> Iterator[Block | None]:
    across, most = blocks.counted_in(runs), max(_POINTS_IN_A_CHART // 2 // len(runs), 8)
    sets = list(dict.fromkeys(name for run in runs for name in blocks.sets_of(run)))
    keys = [key for name in blocks.charted(runs) for key in (*(f"{own}/{name}" for own in [*sets[1:], "train"]), name)]
    for key in [key for key in keys if any(key in row for run in runs for row in run.history[-20:])][:20]:
        lines = (
            blocks.series(run.name, blocks.history_points(run.history, key, across, most), n)
            for n, run in enumerate(runs)
        )
        yield blocks.chart(key, across, lines)
    steps = [StepCurves(run.path).read().thinned(most) for run in runs]
    for name, title in (("loss", "loss at each step"), ("lr", "learning rate")):
        lines = (blocks.series(run.name, steps[n].extremes(name), n) for n, run in enumerate(runs))
        yield blocks.chart(title, "step", lines)
