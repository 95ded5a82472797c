"""What the commands share: loaders, the Trainer's arguments, a run's best model, and the terminal."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

import treadle
from treadle import _recipes
from treadle._checkpoint.sources import read_stored, read_weights
from treadle._checkpoint.store import CheckpointStore
from treadle._checkpoint.widths import take_widths
from treadle._commands.config import Config
from treadle._commands.stored import StoredRun, to_store
from treadle._distributed.devices import find_device
from treadle._engine.kept_weights import load_stored
from treadle._logging.run_logger import RunLogger
from treadle._logging.terminal import Terminal, class_table, score_table
from treadle._recipes.core import training
from treadle._recipes.core.job import Job
from treadle._recipes.core.settings import Settings
from treadle._report.blocks import interval
from treadle._report.live import LiveReport
from treadle._report.page import NAME
from treadle._run.files import to_json
from treadle._run.inventory import inventory_of
from treadle.errors import RunError, is_rank_zero

SCORES = "scores.json"


def say(text: str) -> None:
    if is_rank_zero():
        Terminal().line(text)


def loader(job: Job, dataset: Any, *, training: bool = False) -> DataLoader:
    settings, workers = job.settings, job.settings.workers
    if workers is None:
        workers = 0 if find_device(settings.device).type == "cpu" else min(8, torch.get_num_threads())
    is_one_left = len(dataset) % settings.batch_size == 1 < len(dataset)  # BatchNorm cannot train on it
    usual = {"batch_size": settings.batch_size, "shuffle": training, "drop_last": training and is_one_left}
    return DataLoader(
        dataset,
        **job.batching.loader_options(dataset, usual | {"num_workers": workers}),
        persistent_workers=workers > 0,
    )


def for_scoring(job: Job) -> dict[str, Any]:
    """Arguments of the Trainer."""
    machine = {"seed", "device", "precision", "deterministic", "micro_batch"}
    return job.scoring() | job.settings.model_dump(include=machine)


def for_training(job: Job, config: Config) -> dict[str, Any]:
    """Arguments of the Trainer: all but the model, the optimizer, the callbacks and the folder."""
    settings = config.settings
    as_they_are = {"parallel", "sync_batchnorm", "compile", "halve_on_oom", "clip", "ema", "checkpoint_every"}
    return {
        **for_scoring(job),
        **settings.model_dump(include=as_they_are),
        "schedule": training.schedule(settings),
        "monitor": training.monitored(settings),
        "settings": settings.shaping(),
        "info": to_store(config, job.facts),
    }


def for_fit(settings: Settings, *, accept_changes: bool) -> dict[str, Any]:
    every = f"{settings.validate_every}epochs"
    return {"validate_every": every, "extend": settings.extend, "accept_changes": accept_changes}


def job_for(run: StoredRun, config: Config, speak: Callable[[str], None] = say) -> Job:
    return _recipes.make_job(config.recipe, config.settings, run.facts, speak)


def best_model(run: StoredRun, job: Job) -> tuple[nn.Module, str]:
    """On the CPU, and with words for the weights that it has."""
    which = which_weights(run.folder)
    with torch.random.fork_rng(devices=[]):
        model = job.model(pretrained=False)
    if run.slim:
        take_widths(model, read_weights(run.folder, None), run.folder)
    else:
        load_stored(model, read_stored(run.folder, None), run.folder)
    return model.eval(), which


def which_weights(folder: Path) -> str:
    """Those that loading the folder gives: the best, or the last if the run has not been validated yet."""
    checkpoint = CheckpointStore(folder).newest()
    if checkpoint is None:
        raise RunError(f"{folder} has no checkpoint yet. Train it first: treadle resume {shlex.quote(str(folder))}")
    for name, best in checkpoint.manifest["best"].items():
        return f"best weights (epoch {best['epoch']}, by {name})"
    return f"last weights (step {checkpoint.manifest['step']}; none is validated yet)"


def scores_of(job: Job, trainer: treadle.Trainer, dataset: Any) -> dict[str, Any]:
    metrics = job.scoring()["metrics"]
    wanted = [name for name in job.headline() if name.partition("/")[0] in metrics or "" in metrics]
    return job.reporting.reported_scores(trainer.evaluate(loader(job, dataset), intervals=wanted))


def headline_of(job: Job, scores: dict[str, Any]) -> list[str]:
    return [name for name in job.headline() if isinstance(scores.get(name), (int, float))]


def show(job: Job, split: str, rows: dict[str, dict[str, float]]) -> None:
    scores = next(iter(rows.values()))
    headline = headline_of(job, scores)
    rows = {name: own for name, own in rows.items() if own}
    tables = class_table(scores, split), score_table(rows, headline, f"{split}, {scores['samples']:,} samples")
    notes = "\n".join(f"- {note}" for note in [*caveats(job, split), *job.facts.get("findings", ())])
    texts = [
        *tables,
        _intervals(scores, headline),
        job.reporting.explain_scores(),
        notes and f"About these scores:\n{notes}",
    ]
    for text in filter(None, texts):
        say(f"\n{text}")


def caveats(job: Job, split: str) -> list[str]:
    """Why the scores of this split are better than those of new data will be."""
    if not job.is_run_data or split not in ("train", "val"):
        return []
    reason = "The model was trained on the train split" if split == "train" else "The val split chose the weights"
    return [f"{reason}, so its scores are optimistic. For a fair score, use a test split."]


def _intervals(scores: dict[str, Any], headline: list[str]) -> str:
    spans = "; ".join(f"{name} {span}" for name in headline if (span := interval(scores, name)))
    groups = scores.get("interval_groups", scores["samples"])
    over = f", over {groups:,} groups of related samples" if groups < scores["samples"] else ""
    if spans:
        return f"95% intervals{over}: {spans}."
    return f"There are no intervals: the samples are in only {groups:,} independent group(s)." if groups < 3 else ""


def keep_scores(job: Job, folder: Path, split: str, which: str, scores: dict[str, Any], **others: Any) -> None:
    """In `scores.json` and in the report."""
    if is_rank_zero():
        headline = headline_of(job, scores)
        result = {"split": split, "weights": which, "headline": headline, "scores": scores, **others}
        result |= {"caveats": caveats(job, split), "findings": job.facts.get("findings", [])}
        inventory_of(folder).write_result(folder / SCORES, to_json(result, indent=2).encode() + b"\n")
        LiveReport(folder, RunLogger(Terminal())).write()
        say(f"\nReport: {folder / NAME}")
