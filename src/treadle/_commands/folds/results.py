"""What a cross-validation prints and saves when its folds are done, and what `treadle evaluate` prints of it."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch.utils.data import Subset

from treadle._commands import final_scores
from treadle._commands.config import Config
from treadle._commands.console import say
from treadle._commands.final_scores import Scores
from treadle._commands.folds import classes
from treadle._commands.folds.ensemble import FoldEnsemble, join_choices
from treadle._commands.folds.members import Member
from treadle._commands.folds.parts import HeldOut, has_test_split, read_held_out, read_untrained
from treadle._commands.folds.pooling import score_held_out
from treadle._commands.folds.runs import finished_folds
from treadle._commands.folds.table import Columns, TablePart, predicted_columns, table_bytes
from treadle._commands.folds.wording import OUT_OF_FOLD
from treadle._commands.stored import StoredRun
from treadle._distributed.world import World
from treadle._run import names
from treadle._run.files import read_optional_json
from treadle._run.inventory import inventory_of
from treadle.errors import DataError, SettingError

_POOLED = "all folds, pooled"
_MEAN = "mean of the folds"


def score_and_save(run: StoredRun, config: Config, world: World) -> dict[str, Any]:
    """Print and write the scores and the table of samples. Return the facts that the report shows."""
    folds = finished_folds(run)
    parts = read_held_out(folds, config, after_training=True)
    if parts is None:
        raise DataError(f"{config.data} has changed while the folds were trained. Start anew, in another --out.")
    job = parts[0].job
    say(f"\nScoring the {len(parts)} folds together.")
    scores, classified = score_held_out(parts)
    columns: Sequence[Columns]
    if classified:
        columns = [classes.columns_of(job, fold) for fold in classified]
        world.on_main(
            partial(classes.save_ensemble_calibration, run, [part.job for part in parts], classes.pooled(classified))
        )
    else:
        columns = [predicted_columns([Member(part.job, part.model())], [part.dataset]) for part in parts]
    table = [TablePart(OUT_OF_FOLD, part.number, part.dataset, own) for part, own in zip(parts, columns, strict=True)]

    stored = [read_optional_json(fold.folder / names.SCORES) for fold in folds]
    rows = {f"fold {number}": _numbers(content.get("scores", {})) for number, content in enumerate(stored, 1)}
    rows[_MEAN] = _weighted_mean(list(rows.values()), parts)
    baselines = _mean_baselines(stored, parts, final_scores.headline_metrics(job, scores))
    trivial_name, _ = job.reporting.trivial_baseline(parts[0].dataset)
    labelled = {f"{trivial_name if name == 'trivial' else name}, {_MEAN}": row for name, row in baselines.items()}
    join_choices([part.job for part in parts])
    final_scores.print_scores(job, OUT_OF_FOLD, {_POOLED: scores, **rows, **labelled})

    try:
        if has_test_split(folds[0], config):
            rows["ensemble on test"], test_table = _score_test_split(FoldEnsemble(run, config), config)
            table.append(test_table)
    except (DataError, SettingError) as error:  # the out-of-fold results stand without it
        job.recipe.add_finding(f"The test split is not scored. {error}", show=False)
        say(f"\nThe test split is not scored. {error}")

    if world.is_main:
        inventory_of(run.folder).write_result(run.folder / names.SAMPLES_TABLE, table_bytes(table))
        say(f"\nEvery sample's truth and prediction: {run.folder / names.SAMPLES_TABLE}")
    final_scores.save_scores(job, run.folder, OUT_OF_FOLD, _POOLED, scores, **rows, **baselines)
    return {key: job.facts[key] for key in ("classes", "findings") if key in job.facts}


def evaluate(run: StoredRun, config: Config, split: str | None) -> Scores:
    """Print and return the out-of-fold scores of the run's own data; or the ensemble's, of a test split or new data."""
    folds = finished_folds(run)
    parts = read_held_out(folds if split is None else folds[:1], config)
    if parts and split is None:
        scores, _ = score_held_out(parts)
        trivial = [part.job.reporting.trivial_baseline(part.dataset) for part in parts]
        trivial_row = {f"{trivial[0][0]}, {_MEAN}": _weighted_mean([row for _, row in trivial], parts)}
        join_choices([part.job for part in parts])
        final_scores.print_scores(parts[0].job, OUT_OF_FOLD, {_POOLED: scores, **trivial_row})
        return scores
    if parts and not (split == "test" and has_test_split(folds[0], config)):
        raise SettingError(
            f"The folds of {run.folder} have no {split} split in common. Leave --split out for the out-of-fold "
            f"scores, or evaluate one fold, such as {folds[0].folder}."
        )
    scores, _ = _score_ensemble(FoldEnsemble(run, config), config, split)
    return scores


def _score_ensemble(ensemble: FoldEnsemble, config: Config, split: str | None) -> tuple[Scores, list[Any]]:
    """Print the scores of the samples that no fold was trained on. Return them, and each member's data set."""
    ensemble.share_frozen_features()
    jobs = [member.job for member in ensemble.members]
    split, datasets = read_untrained(jobs, ensemble.jobs, config.data, split)
    scores = ensemble.score(datasets)
    rows = {ensemble.description: scores}
    if not isinstance(datasets[0], Subset):  # a recipe knows only its own data sets
        trivial_name, trivial = jobs[0].reporting.trivial_baseline(datasets[0])
        rows[trivial_name] = trivial
    final_scores.print_scores(jobs[0], split, rows)
    return scores, datasets


def _score_test_split(ensemble: FoldEnsemble, config: Config) -> tuple[Scores, TablePart]:
    scores, datasets = _score_ensemble(ensemble, config, "test")
    return scores, TablePart("test", None, datasets[0], predicted_columns(ensemble.members, datasets))


def _mean_baselines(
    stored: Sequence[Mapping[str, Any]], parts: Sequence[HeldOut], headline: Sequence[str]
) -> dict[str, Scores]:
    """Return each baseline in the folds' `scores.json` by its name there, with its mean over the folds."""
    baselines = {}
    for name, row in stored[0].items():
        if name != "scores" and isinstance(row, dict) and not row.keys().isdisjoint(headline):
            baselines[name] = _weighted_mean([content.get(name, {}) for content in stored], parts)
    return baselines


def _weighted_mean(rows: Sequence[Scores], parts: Sequence[HeldOut]) -> Scores:
    """Return each score's mean over the folds in which it is defined, weighted by their sizes."""
    rows = [_numbers(row) for row in rows]
    means = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        if name in ("samples", "interval_groups") or name.endswith(("_low", "_high")):
            continue
        pairs = [(row[name], len(part.dataset)) for row, part in zip(rows, parts, strict=True) if name in row]
        means[name] = sum(value * size for value, size in pairs) / sum(size for _, size in pairs)
    return means


def _numbers(scores: Scores) -> Scores:
    return {name: value for name, value in scores.items() if _is_finite_number(value)}


def _is_finite_number(value: object) -> bool:
    return isinstance(value, (int, float)) and math.isfinite(value)
