"""`treadle evaluate`: scoring a run's best weights on a split of its data, or on other data."""

import sys
from contextlib import redirect_stdout

import treadle
from treadle._commands import final_scores
from treadle._commands.best_weights import best_model
from treadle._commands.config import Config
from treadle._commands.console import say
from treadle._commands.folds import results as fold_results
from treadle._commands.stored import StoredRun
from treadle._commands.trainer_setup import scoring_arguments
from treadle._run.files import to_json
from treadle.errors import is_rank_zero


def evaluate(run: StoredRun, config: Config, split: str | None, *, as_json: bool) -> None:
    """Print the scores. With `as_json`, standard output gets one JSON object, and the text goes to standard error."""
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        evaluate_run = fold_results.evaluate if run.num_folds else _evaluate
        scores = evaluate_run(run, config, split)
    if as_json and is_rank_zero():
        print(to_json({name: value for name, value in scores.items() if not isinstance(value, list)}))


def _evaluate(run: StoredRun, config: Config, split: str | None) -> final_scores.Scores:
    job = run.make_job(config, say)
    model, weights = best_model(run, job)
    trainer = treadle.Trainer(model, **scoring_arguments(job))
    split, dataset = job.read_to_score(config.data, split)
    scores = final_scores.score(job, trainer, dataset)
    trivial_name, trivial = job.reporting.trivial_baseline(dataset)
    final_scores.print_scores(job, split, {weights: scores, trivial_name: trivial})
    return scores
