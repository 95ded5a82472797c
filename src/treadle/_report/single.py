"""The page of one run."""

import base64
import io
from collections.abc import Iterator, Mapping
from typing import Any

from treadle._logging.speed_advice import PHASES
from treadle._logging.terminal import class_columns
from treadle._report import blocks
from treadle._report.blocks import Block, interval, score, section, table, tile
from treadle._report.comparison import comparison_rows
from treadle._report.curves import Envelope
from treadle._report.folder import RunFolder
from treadle._run.names import PICTURE, matching
from treadle._run.reading import NUMBER_OR_NONE, misfit, read_whole
from treadle._run.text import amount, duration, printable
from treadle.errors import RunError

_MOST_CLASSES, _MOST_IN_A_MATRIX, _MOST_PICTURES, _PICTURE_BYTES, _MOST_HISTOGRAMS = 300, 100, 8, 1_400_000, 300
_MOST_PIXELS = 50_000_000
_MOST_FINDINGS, _LONGEST_FINDING = 50, 1000


def page_of(run: RunFolder, steps: Envelope) -> Block:
    record, last = run.record, run.history[-1] if run.history else {}
    step, total = steps.buckets[-1][0] if steps.buckets else record.get("step", 0), record.get("total_steps")
    facts = [run.settings.get("recipe"), f"step {step:,}{f' of {total:,}' if total else ''}"]
    facts += [last and f"epoch {last['epoch']:.0f}", duration(run.seconds), run.attempt.get("host")]
    sections = [
        section("About these scores", [_findings(run)]),
        section("Curves", _history_charts(run)),
        section("Each step", _step_charts(steps), _thinned(steps)),
        section("Scores", [_final(run), _slimming(run), _by_class(run), *_matrices(run)]),
        section("Pictures", _pictures(run)),
        section("Hardest samples", _hardest(run), "The highest losses. Look at these files: wrong labels end up here."),
        section("Histograms", _histograms(run)),
        section("Speed", [_speed(run)]),
        section("Settings", _settings(run)),
    ]
    head = {"title": blocks.shown(run.name), "status": run.status, "reason": run.reason[:4000]}
    return head | {
        "facts": [blocks.shown(own) for own in facts if own],
        "tiles": list(_tiles(run)),
        "sections": sections,
    }


def _tiles(run: RunFolder) -> Iterator[Block]:
    for name in run.headline[:3]:
        span = interval(run.final["scores"], name)
        label = f"{run.final['split']} {name}{' (optimistic)' * run.is_optimistic}"
        yield tile(label, score(run.final["scores"].get(name)), span and f"95%: {span}")
    for name, best in run.best.items():
        yield tile(f"best {name}", score(best["value"]), f"epoch {best['epoch']}, step {best['step']:,}")
    if cost := run.record.get("model"):
        is_all = cost["trained"] == cost["parameters"]
        yield tile("parameters", amount(cost["parameters"]), "" if is_all else f"{amount(cost['trained'])} trained")
        if cost.get("flops"):
            yield tile("FLOPs", amount(cost["flops"]), "one sample, forward")
        if cost.get("latency_s"):
            yield tile("latency", f"{cost['latency_s'] * 1000:.3g} ms", f"one sample, on {run.attempt.get('device')}")


def _findings(run: RunFolder) -> Block | None:
    items = [printable(text[:_LONGEST_FINDING]) for text in run.findings[:_MOST_FINDINGS]]
    return {"kind": "notes", "title": "Findings about the data", "items": items} if items else None


def _history_charts(run: RunFolder) -> Iterator[Block | None]:
    across = blocks.counted_in([run])
    for name in blocks.charted([run]):
        lines = []
        for colour, key in enumerate([*(f"{own}/{name}" for own in blocks.sets_of(run)), name]):
            points, best = blocks.history_points(run.history, key, across), run.best.get(key)
            mark = {"best": [best[across], best["value"]]} if best else {}
            lines.append(blocks.series(key.removesuffix(f"/{name}"), points, colour, **mark))
        yield blocks.chart(name, across, lines)


def _step_charts(steps: Envelope) -> Iterator[Block | None]:
    names = [name for name in steps.names if not name.startswith("lr/")]
    titles = {"lr": "learning rate", "grad_norm": "gradient norm"}
    for name in sorted(names, key=lambda own: own not in ("loss", *titles))[:9]:
        lines = [blocks.series(titles.get(name, name), steps.extremes(name), 0)]
        if name == "lr":
            lines[0]["name"] = "group 0"
            for other in [own for own in steps.names if own.startswith("lr/")]:
                line = blocks.series(f"group {other[3:]}", steps.extremes(other), len(lines))
                lines += [line] * all(line["y"] != own["y"] for own in lines)
        elif len(steps.buckets) > 40:
            lines = [lines[0] | {"faint": True}, blocks.series("mean", steps.means(name), 0, trend=True)]
        yield blocks.chart(titles.get(name, name), "step", lines[:4])


def _thinned(steps: Envelope) -> str:
    return f"Of each {steps.width:,} steps the lowest and the highest are drawn, so no spike is lost." * (
        steps.width > 1
    )


def _final(run: RunFolder) -> Block | None:
    if not run.final:
        return None
    scores, names = run.final["scores"], run.headline
    rows = [[run.final["weights"], *(score(scores.get(name)) for name in names)]]
    rows += [["its 95% interval", *(interval(scores, n) for n in names)]] * any(interval(scores, n) for n in names)
    others = {label: own for label, own in run.final.items() if isinstance(own, dict) and own is not scores}
    rows += [[label, *(score(own.get(name)) for name in names)] for label, own in others.items()]
    return table(
        f"{run.final['split']}, {score(scores.get('samples'))} samples", ["", *names], rows, numeric=True, wide=True
    )


def _slimming(run: RunFolder) -> Block | None:
    figures = {"*": NUMBER_OR_NONE}
    found = run.read("slim.json", {"before": figures, "after": figures}) if run.status == "finished" else {}
    rows = comparison_rows(found["before"], found["after"]) if found else []
    return table("Slimming", ["", "before", "after", "change"], rows, numeric=True)


def _scored(run: RunFolder) -> tuple[str, Mapping[str, Any]]:
    """The final scores; or else the last validation's, with the matrices that belong to it."""
    if run.final:
        return run.final["split"], run.final["scores"]
    name = blocks.sets_of(run)[:2][-1]
    row = next((row for row in reversed(run.history) if f"{name}/samples" in row), {"epoch": 0})
    values = {**row, **run.read("matrices.json", dict)}
    own = {key.removeprefix(f"{name}/"): value for key, value in values.items() if key.startswith(f"{name}/")}
    return f"{name}, epoch {row['epoch']:.0f}", own


def _columns(scores: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Those that have any value."""
    columns = class_columns({key: None if misfit(value, float) else value for key, value in scores.items()})
    return {metric: own for metric, own in columns.items() if any(value is not None for value in own.values())}


def _by_class(run: RunFolder) -> Block | None:
    where, scores = _scored(run)
    columns = _columns(scores)
    names = list(dict.fromkeys(name for column in columns.values() for name in column))
    tops = [max(1, *(abs(value or 0) for value in column.values())) for column in columns.values()]
    rows = [
        [
            name,
            *(
                (score(own.get(name)), (own.get(name) or 0) / top)
                for own, top in zip(columns.values(), tops, strict=True)
            ),
        ]
        for name in names[:_MOST_CLASSES]
    ]
    rows += [[f"and {len(names) - _MOST_CLASSES:,} more, in history.csv"]] * (len(names) > _MOST_CLASSES)
    kind = "joint" if run.settings.get("recipe") in ("keypoints", "handpose") else "class"
    return table(f"By {kind}: {where}", [kind, *columns], rows, numeric=True, sortable=True)


def _matrices(run: RunFolder) -> Iterator[Block]:
    (where, scores), facts = _scored(run), run.record["info"].get("facts")
    for key, rows in scores.items():
        is_small = isinstance(rows, list) and 0 < len(rows) <= _MOST_IN_A_MATRIX
        if is_small and not misfit(rows, [[NUMBER_OR_NONE]]) and {*map(len, rows)} == {len(rows)}:
            known = [run.record.get("labels", {}).get(key), isinstance(facts, dict) and facts.get("classes")]
            known += [*map(list, _columns(scores).values()), range(len(rows))]
            names = next(own for own in known if isinstance(own, (list, range)) and len(own) == len(rows))
            yield {
                "kind": "matrix",
                "title": blocks.shown(f"{key}: {where}"),
                "rows": rows,
                "names": list(map(blocks.shown, names)),
            }


def _pictures(run: RunFolder) -> Iterator[Block]:
    folders = sorted(run.path.glob("pictures/*/"))
    newest = [path for own in folders if (path := max(matching(own, "step-*", PICTURE), default=None))][:_MOST_PICTURES]
    for path in newest:
        try:
            content = _at_most(read_whole(path), _PICTURE_BYTES // len(newest))
            title = f"{path.parent.name}, step {int(path.stem[5:15]):,}"
        except (OSError, ValueError, SyntaxError, RunError) as error:
            run.faults[path] = f"{path} cannot be shown: {error}"
        else:
            yield {"kind": "picture", "title": title, "jpeg": base64.b64encode(content).decode()}


def _at_most(jpeg: bytes, size: int) -> bytes:
    while len(jpeg) > size:
        # By its content Pillow would choose any of its readers, and that of EPS runs a program.
        from PIL.JpegImagePlugin import JpegImageFile

        with JpegImageFile(io.BytesIO(jpeg)) as image:
            if image.width * image.height > _MOST_PIXELS:
                raise ValueError(f"it is over the limit of {_MOST_PIXELS:,} pixels")
            image.reduce(2).save(out := io.BytesIO(), "JPEG", quality=85)
        jpeg = out.getvalue()
    return jpeg


def _hardest(run: RunFolder) -> Iterator[Block | None]:
    for name, samples in run.read("hardest.json", {"*": [{"name": object, "loss": NUMBER_OR_NONE}]}).items():
        top = max((abs(own["loss"] or 0) for own in samples), default=0) or 1
        rows = [
            [own["name"], ("not finite", 1) if own["loss"] is None else (score(own["loss"]), own["loss"] / top)]
            for own in samples
        ]
        yield table(blocks.shown(name), ["sample", "loss"], rows, numeric=True, short=True)


def _histograms(run: RunFolder) -> Iterator[Block | None]:
    sparse = run.path / "slimming/sparse"
    source = RunFolder(sparse) if (sparse / "histograms.json").exists() else run
    if named := source.read("histograms.json", {"*": {"edges": [float], "counts": [float]}}):
        options = [
            {"name": blocks.shown(name), "low": own["edges"][0], "high": own["edges"][-1], "counts": own["counts"]}
            for name, own in list(named.items())[:_MOST_HISTOGRAMS]
            if own["edges"]
        ]
        title = "BatchNorm's scales, |γ|" if "gamma" in named else "Latest"  # noqa: RUF001
        yield {"kind": "histogram", "title": title + ", before the cut" * (source is not run), "options": options}
    last = source.history[-1] if source.history else {}
    rows = [[key.rpartition("/")[2], score(value)] for key, value in last.items() if key.startswith("gamma/cut/")]
    yield table("Thresholds", ["share of the channels", "with a scale under"], rows, numeric=True)


def _speed(run: RunFolder) -> Block | None:
    if not sum((phases := run.phases).values()):
        return None
    advice = next((own["advice"] for own in reversed(run.record["attempts"]) if "advice" in own), None)
    parts = [[PHASES[name], seconds / sum(phases.values()), duration(seconds)] for name, seconds in phases.items()]
    return {
        "kind": "shares",
        "title": "Where the time went",
        "parts": parts,
        "note": advice and f"Most likely to help: {advice}",
    }


def _settings(run: RunFolder) -> Iterator[Block | None]:
    yield table("Settings", [], list(run.settings.items())[:300], columns=True)
    machine = {
        key: run.attempt[key]
        for key in ("host", "platform", "device", "processes", "threads", "git")
        if run.attempt.get(key)
    }
    yield table("Versions", [], [*run.attempt.get("versions", {}).items(), *machine.items()])
    attempts = [
        [
            own.get("started", "")[:19].replace("T", " "),
            own.get("from_step"),
            own.get("to_step", ""),
            own.get("status", run.status),
        ]
        for own in run.record["attempts"][-50:]
    ]
    yield table("Attempts", ["started", "from step", "to step", "end"], attempts)
    yield table("Changes", ["step", "change"], [[own["step"], own["change"]] for own in run.record["changes"][-50:]])
