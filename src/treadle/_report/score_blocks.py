"""The "Scores" section of a run's report: final scores, pruning's results, scores by class and confusion matrices."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from typing_extensions import TypedDict

from treadle._logging.terminal import class_columns, classes_in
from treadle._report.blocks import Block, display_text, format_interval, format_score, table
from treadle._report.folder import RunFolder
from treadle._report.pruning_comparison import comparison_rows
from treadle._run.validation import FiniteNumber, is_valid

_MAX_CLASSES = 300
_MAX_NARROW_COLUMNS = 6
_MAX_SENTENCES = 10
_MAX_MATRIX_CLASSES = 100
_RECIPES_WITH_JOINTS = ("keypoints", "handpose")


class _SlimJson(TypedDict):
    before: dict[str, FiniteNumber | None]
    after: dict[str, FiniteNumber | None]


def score_blocks(run: RunFolder) -> Iterator[Block | None]:
    yield _final_scores_table(run)
    if run.final_scores and (explanation := run.final_scores.get("explanation")):
        sentences = re.split(r"(?<=\.) ", explanation)[:_MAX_SENTENCES]
        yield {"kind": "notes", "title": "How they were taken", "items": list(map(display_text, sentences))}
    yield _slimming_table(run)
    origin, scores = _latest_scores(run)
    columns = _class_columns_with_values(scores)
    yield _class_table(run, origin, columns)
    for metric, value in scores.items():
        if _is_confusion_matrix(value):
            class_names = _matrix_class_names(run, metric, len(value), columns)
            yield {"kind": "matrix", "title": display_text(f"{metric}: {origin}"), "rows": value, "names": class_names}


def _final_scores_table(run: RunFolder) -> Block | None:
    final = run.final_scores
    if not final:
        return None
    scores = final["scores"]
    metrics = run.headline_metrics
    rows = [[final["weights"], *(format_score(scores.get(metric)) for metric in metrics)]]
    intervals = [format_interval(scores, metric) for metric in metrics]
    if any(intervals):
        rows.append(["its 95% interval", *intervals])
    for label, baseline in final.items():
        if isinstance(baseline, dict) and baseline and label != "scores":
            rows.append([label, *(format_score(baseline.get(metric)) for metric in metrics)])
    title = f"{final['split']}, {format_score(scores.get('samples'))} samples"
    return table(title, ["", *metrics], rows, numeric=True, wide=True)


def _slimming_table(run: RunFolder) -> Block | None:
    results = run.read_optional("slim.json", _SlimJson) if run.status == "finished" else None
    if not results:
        return None
    rows = comparison_rows(results["before"], results["after"])
    return table("Slimming", ["", "before", "after", "change"], rows, numeric=True)


def _latest_scores(run: RunFolder) -> tuple[str, Mapping[str, Any]]:
    """Return where the scores are from, and the final scores; or else the last validation's, with its matrices."""
    if run.final_scores:
        return run.final_scores["split"], run.final_scores["scores"]
    set_name = run.set_names[1] if len(run.set_names) > 1 else "train"
    prefix = f"{set_name}/"
    row = next((row for row in reversed(run.history) if f"{prefix}samples" in row), {"epoch": 0})
    matrices = run.read_optional("matrices.json", dict) or {}
    scores = {key.removeprefix(prefix): value for key, value in (row | matrices).items() if key.startswith(prefix)}
    return f"{set_name}, epoch {row['epoch']:.0f}", scores


def _class_columns_with_values(scores: Mapping[str, Any]) -> dict[str, dict[str, float | None]]:
    """Return the per-class scores of each metric that has a number for any class."""
    numbers = {key: value if is_valid(value, FiniteNumber) else None for key, value in scores.items()}
    columns = {}
    for metric, column in class_columns(numbers).items():
        if any(value is not None for value in column.values()):
            columns[metric] = column
    return columns


def _class_table(run: RunFolder, origin: str, columns: Mapping[str, Mapping[str, float | None]]) -> Block | None:
    class_names = classes_in(columns)
    full_bars = {}
    for metric, column in columns.items():
        full_bars[metric] = max(1, *(abs(value or 0) for value in column.values()))
    rows: list[list[object]] = []
    for class_name in class_names[:_MAX_CLASSES]:
        row: list[object] = [class_name]
        for metric, column in columns.items():
            value = column.get(class_name)
            row.append((format_score(value), (value or 0) / full_bars[metric]))
        rows.append(row)
    if len(class_names) > _MAX_CLASSES:
        rows.append([f"and {len(class_names) - _MAX_CLASSES:,} more, in history.csv"])
    noun = "joint" if run.settings.get("recipe") in _RECIPES_WITH_JOINTS else "class"
    is_wide = len(columns) > _MAX_NARROW_COLUMNS
    return table(f"By {noun}: {origin}", [noun, *columns], rows, numeric=True, sortable=True, wide=is_wide)


def _is_confusion_matrix(value: object) -> bool:
    """Return whether it is a square matrix of numbers, and small enough to draw."""
    if not isinstance(value, list) or not 0 < len(value) <= _MAX_MATRIX_CLASSES:
        return False
    return is_valid(value, list[list[FiniteNumber | None]]) and all(len(row) == len(value) for row in value)


def _matrix_class_names(
    run: RunFolder, metric: str, num_classes: int, columns: Mapping[str, Mapping[str, object]]
) -> list[str]:
    """Return the first list of names that has the right length, or else the classes' numbers."""
    candidates = [run.metadata.get("labels", {}).get(metric), run.data_info.get("classes")]
    candidates += [list(column) for column in columns.values()]
    for class_names in candidates:
        if isinstance(class_names, list) and len(class_names) == num_classes:
            return [display_text(name) for name in class_names]
    return [str(index) for index in range(num_classes)]
