"""The calibration curve of a classifier's report, and the words on its decision rule."""

from collections.abc import Iterator

from typing_extensions import TypedDict

from treadle._report.blocks import Block, chart, display_text, series, table
from treadle._report.folder import RunFolder
from treadle._run.validation import Count, FiniteNumber, is_valid

_MAX_BINS = 100
_MAX_SENTENCES = 10


class _Bin(TypedDict):
    probability: FiniteNumber
    observed: FiniteNumber
    samples: Count


def calibration_blocks(run: RunFolder) -> Iterator[Block | None]:
    if not run.final_scores:
        return
    sentences = run.final_scores.get("decision")
    if isinstance(sentences, list) and is_valid(sentences, list[str]):
        items = [display_text(sentence) for sentence in sentences[:_MAX_SENTENCES]]
        yield {"kind": "notes", "title": "Calibration and decision rule", "items": items}

    scores = run.final_scores["scores"]
    bins = _bins(scores.get("calibration_curve"))
    if not bins:
        return
    split = run.final_scores["split"]
    ideal = series("ideal", [(0, 0), (100, 100)], 2)
    ideal["faint"] = True
    lines = [ideal, series("observed, %", _points(bins), 0)]
    if uncalibrated := _bins(scores.get("calibration_curve_uncalibrated")):
        lines.append(series("before calibration", _points(uncalibrated), 1))
    yield chart(f"Calibration curve: {split}", "probability, %", lines)
    rows = [[f"{row['probability']:.3f}", f"{row['observed']:.3f}", f"{row['samples']:,}"] for row in bins]
    yield table(f"Calibration: {split}", ["probability", "observed share", "samples"], rows, numeric=True)


def _bins(value: object) -> list[_Bin]:
    return value[:_MAX_BINS] if isinstance(value, list) and is_valid(value, list[_Bin]) else []


def _points(bins: list[_Bin]) -> list[tuple[float, float]]:
    """Return them in percent, since a chart's horizontal axis has ticks only at whole numbers."""
    return [(round(100 * row["probability"], 2), 100 * row["observed"]) for row in bins]
