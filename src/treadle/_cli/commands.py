"""What each command does, once its arguments are known to be sound."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import treadle
from treadle import _recipes
from treadle._checkpoint.store import Store
from treadle._cli.config import Config
from treadle._cli.stored import StoredRun, to_store
from treadle._placement import find_device, join_world
from treadle._recipes import training
from treadle._recipes.job import Job
from treadle._recipes.settings import Settings
from treadle._run.files import replacing, to_json
from treadle._run.record import default_folder
from treadle._run.terminal import Terminal, class_table, score_table
from treadle.callbacks import Callback, Loop
from treadle.errors import RunError, is_rank_zero


def train(config: Config, folder: Path | None, stored: StoredRun | None, *, accept_changes: bool) -> None:
    settings, resumes = config.settings, stored is not None and stored.is_under_way
    device = find_device(settings.device)
    job = _recipes.job_of(config.recipe)(settings, stored.facts if stored and resumes else None, _say)
    sets = job.read(config.data, check=not resumes)
    loader = partial(_loader, job)
    split = "test" if "test" in sets else "val"
    treadle.seed(settings.seed)
    is_pretrained = training.is_pretrained(settings)
    model = job.model(pretrained=is_pretrained and not resumes).to(device)
    head, untrained = job.head(model), _Untrained(loader(sets[split]))
    training.initialise(head if is_pretrained else model, settings)
    if settings.init_from and not resumes:
        job.load_initial(treadle.Trainer(model, device=device), Path(settings.init_from))
    if folder is None:
        folder = join_world(device).on_main(lambda: default_folder(config.recipe))
        _say(f"This run is saved in {folder}. To resume it: treadle resume {shlex.quote(str(folder))}")
    trainer = treadle.Trainer(
        model,
        lambda model: training.optimizer(model, head, settings),
        **job.scoring(),
        **_machine(settings),
        **settings.model_dump(include={"parallel", "sync_batchnorm", "compile", "halve_on_oom"}),
        callbacks=[*training.run_callbacks(model, head, settings), untrained, *job.callbacks(sets["val"], loader)],
        schedule=training.schedule(settings),
        monitor=training.monitored(settings),
        clip=settings.clip,
        ema=settings.ema,
        run_dir=folder,
        checkpoint_every=settings.checkpoint_every,
        settings=settings.shaping(),
        info=to_store(config, job.facts),
    )
    loaders = loader(sets["train"], training=True), loader(sets["val"])
    every = f"{settings.validate_every}epochs"
    trainer.fit(
        *loaders, epochs=settings.epochs, validate_every=every, extend=settings.extend, accept_changes=accept_changes
    )
    which = _load_best(trainer, folder)
    scores, before = job.reported(trainer.evaluate(loader(sets[split]))), job.reported(untrained.scores)
    (name, trivial), rivals = job.trivial(sets[split]), job.rivals(sets, split) if trainer.is_main else {}
    _show(job, split, {which: scores, **rivals, "untrained": before, name: trivial})
    if trainer.is_main:
        with replacing(folder / "scores.json") as file:
            result = {
                "split": split,
                "weights": which,
                "scores": scores,
                "untrained": before,
                "trivial": trivial,
                **rivals,
            }
            file.write(to_json(result, indent=2).encode() + b"\n")


def check(config: Config, out: Path | None) -> None:
    _recipes.job_of(config.recipe)(config.settings, None, _say).check(config.data, out)


def evaluate(run: StoredRun, config: Config, split: str | None, *, as_json: bool) -> None:
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        job, trainer, which = _best_of(run, config)
        split, dataset = job.read_to_score(config.data, split)
        scores = job.reported(trainer.evaluate(_loader(job, dataset)))
        name, trivial = job.trivial(dataset)
        _show(job, split, {which: scores, name: trivial})
    if as_json and trainer.is_main:
        print(to_json({key: value for key, value in scores.items() if not isinstance(value, list)}))


def predict(run: StoredRun, config: Config, inputs: Sequence[str], out: Path | None) -> None:
    job, trainer, which = _best_of(run, config)
    _say(f"Predicting with the {which}.")
    job.predict(trainer, partial(_loader, job), inputs, out or run.folder / "predictions")


class _Untrained(Callback):
    """Scores the model before its first step, and remembers that through resumes."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader
        self.scores: dict[str, float] = {}

    def on_start(self, trainer: Loop) -> None:
        if trainer.step == 0:
            self.scores = trainer.evaluate(self._loader)


def _best_of(run: StoredRun, config: Config) -> tuple[Job, treadle.Trainer, str]:
    job = _recipes.job_of(config.recipe)(config.settings, run.facts, _say)
    trainer = treadle.Trainer(
        job.model(pretrained=False), **job.scoring(), **_machine(config.settings), run_dir=run.folder
    )
    return job, trainer, _load_best(trainer, run.folder)


def _load_best(trainer: treadle.Trainer, folder: Path) -> str:
    """Load the best weights, or the last if the run has not been validated yet, and say which."""
    checkpoint = Store(folder).newest()
    if checkpoint is None:
        raise RunError(f"{folder} has no checkpoint yet. Train it first: treadle resume {shlex.quote(str(folder))}")
    trainer.load(folder)
    for name, best in checkpoint.manifest["best"].items():
        return f"best weights (epoch {best['epoch']}, by {name})"
    return f"last weights (step {checkpoint.manifest['step']}; none is validated yet)"


def _machine(settings: Settings) -> dict[str, Any]:
    return settings.model_dump(include={"seed", "device", "precision", "deterministic", "micro_batch"})


def _loader(job: Job, dataset: Any, *, training: bool = False) -> DataLoader:
    settings, workers = job.settings, job.settings.workers
    if workers is None:
        workers = 0 if find_device(settings.device).type == "cpu" else min(8, torch.get_num_threads())
    is_one_left = len(dataset) % settings.batch_size == 1 < len(dataset)  # BatchNorm cannot train on it
    usual = {"batch_size": settings.batch_size, "shuffle": training, "drop_last": training and is_one_left}
    return DataLoader(dataset, **job.loading(dataset, usual | {"num_workers": workers}), persistent_workers=workers > 0)


def _show(job: Job, split: str, rows: dict[str, dict[str, float]]) -> None:
    scores = next(iter(rows.values()))
    headline = [name for name in job.HEADLINE if name in scores]
    tables = class_table(scores, split), score_table(rows, headline, f"{split}, {scores['samples']:,} samples")
    for text in filter(None, [*tables, job.explain_scores()]):
        _say(f"\n{text}")


def _say(text: str) -> None:
    if is_rank_zero():
        Terminal().line(text)
