"""`treadle explain` and `treadle predict --least-sure`."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import treadle
from treadle._commands import predicting
from treadle._commands.best_weights import best_model
from treadle._commands.config import Config
from treadle._commands.console import say
from treadle._commands.folds.parts import read_held_out
from treadle._commands.folds.runs import config_of_fold, finished_folds
from treadle._commands.folds.wording import OUT_OF_FOLD
from treadle._commands.hardest_examples import item_predictor
from treadle._commands.stored import StoredRun
from treadle._commands.trainer_setup import scoring_arguments
from treadle._recipes.core.destinations import folder_only
from treadle._recipes.core.explainer import ExplainOptions, ScoredPart, explainer_of
from treadle._recipes.core.job import Job
from treadle._recipes.core.least_sure import LeastSureWriter
from treadle._recipes.core.recipe import SizedDataset
from treadle._recipes.core.writer import PredictionWriter
from treadle._run.files import write_atomically
from treadle._run.staging import StagedOutput
from treadle._run.text import csv_lines
from treadle._vision.picture_files import encode_picture
from treadle.errors import SettingError, is_rank_zero

_DEFAULT_FOLDER = "explanations"
_IMPORTANCE_TABLE = "importance.csv"
_IMPORTANCE_PICTURE = "importance.png"


def list_least_sure(run: StoredRun, config: Config, inputs: Sequence[str], out: Path | None, count: int) -> None:
    """Write the `count` inputs that the run's best weights are least sure of."""
    predicting.predict(run, config, inputs, out, lambda job, out: LeastSureWriter(job, out, count))


def explain_inputs(
    run: StoredRun, config: Config, inputs: Sequence[str], out: Path | None, options: ExplainOptions
) -> None:
    """Write why the run's best weights predict what they do for these files and folders."""

    def make_writer(job: Job, folder: Path) -> PredictionWriter:
        return explainer_of(job.recipe).explanation_writer(folder, options)

    predicting.predict(run, config, inputs, out or run.outputs / _DEFAULT_FOLDER, make_writer)


def explain_model(run: StoredRun, config: Config, split: str | None, out: Path | None, options: ExplainOptions) -> None:
    """Write how much the run's best weights depend on each variable, on one split or out of fold."""
    folder = folder_only(out or run.outputs / _DEFAULT_FOLDER).folder
    folds = finished_folds(run) if run.num_folds else []
    job = folds[0].make_job(config_of_fold(config, 1), say) if folds else run.make_job(config, say)
    explainer = explainer_of(job.recipe)
    if not explainer.HAS_IMPORTANCE:
        explainer.explanation_writer(folder, options)  # refuses a recipe that has no explanations at all
        raise SettingError("Name the files or folders to explain.")
    options.require_only([], "the variables' importance. For the risk over time, name the subjects' tables too")

    with closing(StagedOutput(folder, "importance")) as staging:
        staging.require_room([_IMPORTANCE_TABLE, _IMPORTANCE_PICTURE])
        if folds:
            parts = _out_of_fold_parts(folds, config, split)
            split = OUT_OF_FOLD
        else:
            split, dataset = job.read_to_score(config.data, split)
            parts = [_with_best_model(run, job, dataset)]
        importance = explainer.importance(parts, split)
        if not is_rank_zero():
            return
        staging.begin()
        write_atomically(staging.files / _IMPORTANCE_TABLE, csv_lines(importance.rows))
        write_atomically(staging.files / _IMPORTANCE_PICTURE, encode_picture(importance.picture, ".png"))
        staging.publish()
    say(f"\n{importance.summary}")
    if split == "train":
        say("The model was trained on this split, so a variable that it has only memorised counts too.")
    say(f"\nAll variables are in {folder / _IMPORTANCE_TABLE}, with a chart in {folder / _IMPORTANCE_PICTURE}")


def _out_of_fold_parts(folds: Sequence[StoredRun], config: Config, split: str | None) -> list[ScoredPart]:
    """Return each fold's model with the samples that it holds out."""
    held_out = None if split else read_held_out(folds, config)
    if held_out is None:
        raise SettingError(
            "A cross-validation's importance is that out of fold, on its own data. For a --split or for other data, "
            f"explain one fold, such as {folds[0].folder}."
        )
    return [_with_best_model(part.run, part.job, part.dataset) for part in held_out]


def _with_best_model(run: StoredRun, job: Job, dataset: SizedDataset) -> ScoredPart:
    model, _ = best_model(run, job)
    trainer = treadle.Trainer(model, **scoring_arguments(job))
    return ScoredPart(job.recipe, dataset, item_predictor(job, trainer, dataset))
