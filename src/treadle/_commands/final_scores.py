"""Scoring a split with confidence intervals, printing the scores beside baselines, and saving `scores.json`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import treadle
from treadle._commands import calibrating
from treadle._commands.console import say
from treadle._commands.folds.wording import OUT_OF_FOLD, describe_fold_decisions
from treadle._commands.trainer_setup import make_loader
from treadle._logging.run_logger import RunLogger
from treadle._logging.terminal import Terminal, class_table, score_table
from treadle._recipes.core.decisions import scores as class_scores
from treadle._recipes.core.decisions.calibration import to_probabilities
from treadle._recipes.core.decisions.mixin import Classifying, as_classifier, task_of
from treadle._recipes.core.job import Job
from treadle._recipes.core.recipe import SizedDataset
from treadle._report.blocks import format_interval
from treadle._report.live import LiveReport
from treadle._run import names
from treadle._run.files import to_json
from treadle._run.inventory import inventory_of
from treadle.errors import is_rank_zero

SCORES_FILE = "scores.json"
_MIN_GROUPS_FOR_INTERVALS = 3

Scores = dict[str, Any]
"""Numbers by their metric's name. A confusion matrix is a list of rows."""


def final_split(datasets: Mapping[str, SizedDataset]) -> str:
    """Return the split that a run is scored on when it ends."""
    return "test" if "test" in datasets else "val"


def score(job: Job, trainer: treadle.Trainer, dataset: SizedDataset, max_batches: int | None = None) -> Scores:
    """Return the scores of the trainer's model, with confidence intervals for the headline metrics."""
    metrics = job.scoring()["metrics"]
    with_intervals = [name for name in job.headline() if name.partition("/")[0] in metrics or "" in metrics]
    if recipe := as_classifier(job.recipe):
        rescored = class_scores.rescored_metrics(recipe.decision_rule().task, metrics)
        with_intervals = [name for name in with_intervals if name.partition("/")[0] not in rescored]
        predictions = calibrating.predictions(job, trainer, dataset, intervals=with_intervals, max_batches=max_batches)
        scores = _with_decision_scores(job, recipe, predictions)
    else:
        # The trainer's own metrics may be older than what a `Tuning` recipe has chosen.
        loader = make_loader(job, dataset, max_batches=max_batches)
        scores = trainer.evaluate(loader, intervals=with_intervals, metrics=metrics)
    return job.reporting.reported_scores(scores)


def _with_decision_scores(job: Job, recipe: Classifying, predictions: calibrating.Predictions) -> Scores:
    """Return the pass's scores, with those of the calibrated probabilities and the decision rule in their place."""
    own_scores, outputs, targets, groups = predictions
    rule = recipe.decision_rule()
    scores = class_scores.decision_scores(
        rule, job.scoring()["metrics"], recipe.probabilities(outputs), targets, groups=groups, intervals=_headline(job)
    )
    if recipe.calibration and recipe.settings.calibrate:
        uncalibrated = to_probabilities(recipe.logits(outputs).float(), multilabel=rule.task.multilabel)
        scores["brier_uncalibrated"] = class_scores.brier_score(rule.task, uncalibrated, targets)
        scores["calibration_curve_uncalibrated"] = class_scores.calibration_curve(rule.task, uncalibrated, targets)
    return own_scores | scores


def _headline(job: Job) -> list[str]:
    task = task_of(job.recipe)
    return list(dict.fromkeys([*job.headline(), *(class_scores.decision_headline(task) if task else ())]))


def headline_metrics(job: Job, scores: Scores) -> list[str]:
    """Return the recipe's headline metrics that are among these scores."""
    return [name for name in _headline(job) if isinstance(scores.get(name), (int, float))]


def print_scores(job: Job, split: str, rows: Mapping[str, Scores]) -> None:
    """Print the scores and what bears on them. The first of the `rows` is the model's, and the others are baselines."""
    for paragraph in describe_scores(job, split, rows):
        say(f"\n{paragraph}")


def describe_scores(job: Job, split: str, rows: Mapping[str, Scores]) -> list[str]:
    """Return the paragraphs that `print_scores` prints."""
    scores = next(iter(rows.values()))
    headline = headline_metrics(job, scores)
    filled_rows = {label: row for label, row in rows.items() if row}
    paragraphs = [
        class_table(scores, split),
        score_table(filled_rows, headline, f"{split}, {scores['samples']:,} samples"),
        _describe_intervals(scores, headline),
        " ".join(_describe_decisions(job, split)),
        job.reporting.explain_scores(),
    ]
    if notes := [*_caveats(job, split), *job.facts.get("findings", ())]:
        paragraphs.append("\n- ".join(["About these scores:", *notes]))
    return [paragraph for paragraph in paragraphs if paragraph]


def save_scores(job: Job, folder: Path, split: str, weights: str, scores: Scores, **baselines: Scores) -> None:
    """Write `scores.json` and the report. `weights` says which weights were scored."""
    if not is_rank_zero():
        return
    content = {
        "split": split,
        "weights": weights,
        "headline": headline_metrics(job, scores),
        "scores": scores,
        **baselines,
        "caveats": _caveats(job, split),
        "findings": job.facts.get("findings", []),
    }
    if explanation := job.reporting.explain_scores():
        content["explanation"] = explanation
    if decisions := _describe_decisions(job, split):
        content["decision"] = decisions
    inventory_of(folder).write_result(folder / SCORES_FILE, to_json(content, indent=2).encode() + b"\n")
    LiveReport(folder, RunLogger(Terminal())).write()
    say(f"\nReport: {folder / names.REPORT}")


def _caveats(job: Job, split: str) -> list[str]:
    """Return why the scores of this split may be better than those of new data will be."""
    recipe = as_classifier(job.recipe)
    caveats = list(recipe.decision_rule().caveats) if recipe and split != OUT_OF_FOLD else []
    if not job.is_run_data or split not in ("train", "val"):
        return caveats
    reason = "The model was trained on the train split" if split == "train" else "The val split chose the weights"
    return [f"{reason}, so its scores are optimistic. For a fair score, use a test split.", *caveats]


def _describe_decisions(job: Job, split: str) -> list[str]:
    """Return how a classifier's probabilities are calibrated, and how its classes are predicted from them."""
    recipe = as_classifier(job.recipe)
    if recipe is None:
        return []
    if of_folds := describe_fold_decisions(recipe, split):
        return of_folds
    calibration = recipe.calibration
    state = "The probabilities are not calibrated."
    if calibration and recipe.settings.calibrate:
        state = f"The probabilities are calibrated on the {calibration.num_samples:,} samples of the val split."
    return [state, recipe.decision_rule().description]


def _describe_intervals(scores: Scores, headline: list[str]) -> str:
    spans = "; ".join(f"{name} {span}" for name in headline if (span := format_interval(scores, name)))
    num_samples: int = scores["samples"]
    num_groups = scores.get("interval_groups", num_samples)
    if spans:
        over = f", over {num_groups:,} groups of related samples" if num_groups < num_samples else ""
        return f"95% intervals{over}: {spans}."
    if num_groups < _MIN_GROUPS_FOR_INTERVALS:
        return f"There are no intervals: the samples are in only {num_groups:,} independent group(s)."
    return ""
