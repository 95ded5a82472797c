"""`train`, `check`, `evaluate` and `predict`, once their arguments are known to be sound."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

import treadle
from treadle import _recipes
from treadle._commands import parts, places, predicting
from treadle._commands.config import Config
from treadle._commands.stored import StoredRun
from treadle._distributed.devices import find_device, join_world
from treadle._engine.command_context import run_by_command
from treadle._recipes.core import freezing, training
from treadle._recipes.core.job import Job
from treadle._run.files import read_json, to_json
from treadle._run.lock import Lock, require_room_for_run
from treadle._run.metadata import default_folder
from treadle.callbacks import Callback, Loop
from treadle.errors import SettingError


@run_by_command()
def train(config: Config, folder: Path | None, stored: StoredRun | None, *, accept_changes: bool) -> None:
    config = places.without_default_cache(config, stored)
    settings = config.settings
    world = join_world(find_device(settings.device))
    if folder is not None:  # before the data is read, which may take minutes
        world.on_main(partial(require_room_for_run, folder, [parts.SCORES]))
    job, sets, model = begin(config, stored)
    loader = partial(parts.loader, job)
    split = "test" if "test" in sets else "val"
    if folder is None:
        folder = world.on_main(lambda: default_folder(config.recipe))
        parts.say(f"This run is saved in {folder}. To resume it: treadle resume {shlex.quote(str(folder))}")
    untrained = _Untrained(loader(sets[split]))
    trainer = trainer_for(job, model, config, [untrained, *job.monitoring.callbacks(sets["val"], loader)], folder)
    loaders = loader(sets["train"], training=True), loader(sets["val"])
    with ExitStack() as stack:

        def lock() -> None:
            stack.callback(Lock(folder, also_writes=[parts.SCORES], around_fit=True).release)

        world.on_main(lock)
        options = parts.for_fit(settings, accept_changes=accept_changes)
        trainer.fit(*loaders, epochs=settings.epochs, validate_first=bool(settings.init_from), **options)
        which = parts.which_weights(folder)
        trainer.load(folder)
        scores = parts.scores_of(job, trainer, sets[split])
        before = job.reporting.reported_scores(untrained.scores)
        name, trivial = job.reporting.trivial_baseline(sets[split])
        rivals = job.reporting.fitted_baselines(sets, split) if trainer.is_main else {}
        parts.show(job, split, {which: scores, **rivals, "untrained": before, name: trivial})
        parts.keep_scores(job, folder, split, which, scores, untrained=before, trivial=trivial, **rivals)


def begin(config: Config, stored: StoredRun | None) -> tuple[Job, dict[str, Any], nn.Module]:
    """The job, its data sets, and its model as training starts or resumes with it."""
    settings, resumes = config.settings, stored is not None and stored.is_under_way
    device = find_device(settings.device)
    job = _recipes.make_job(config.recipe, settings, stored.facts if stored and resumes else None, parts.say)
    sets = job.read(config.data)
    treadle.seed(settings.seed)
    is_pretrained = training.is_pretrained(settings)
    model = job.model(pretrained=is_pretrained and not resumes).to(device)
    training.initialise(job.fine_tuning.head(model) if is_pretrained else model, settings)
    if settings.init_from and not resumes:
        with freezing.filling_frozen_layers(model, job.fine_tuning.head(model), settings):
            job.fine_tuning.load_initial(treadle.Trainer(model, device=device), _unslimmed(Path(settings.init_from)))
    return job, sets, model


def trainer_for(job: Job, model: nn.Module, config: Config, more: list[Any], folder: Path | None) -> treadle.Trainer:
    head = job.fine_tuning.head(model)
    return treadle.Trainer(
        model,
        lambda model: training.optimizer(model, head, config.settings),
        **parts.for_training(job, config),
        callbacks=[*training.run_callbacks(model, head, config.settings), *more],
        run_dir=folder,
    )


def check(config: Config, out: Path | None) -> None:
    _recipes.make_job(config.recipe, config.settings, None, parts.say).check(config.data, out)


def evaluate(run: StoredRun, config: Config, split: str | None, *, as_json: bool) -> None:
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        job, trainer, which = _best_of(run, config)
        split, dataset = job.read_to_score(config.data, split)
        scores = parts.scores_of(job, trainer, dataset)
        name, trivial = job.reporting.trivial_baseline(dataset)
        parts.show(job, split, {which: scores, name: trivial})
    if as_json and trainer.is_main:
        print(to_json({key: value for key, value in scores.items() if not isinstance(value, list)}))


def predict(run: StoredRun, config: Config, inputs: Sequence[str], out: Path | None) -> None:
    job = parts.job_for(run, config)
    writer = job.prediction_writer(out or run.folder / "predictions")
    model, which = parts.best_model(run, job)
    parts.say(f"Predicting with the {which}.")
    predicting.write_predictions(job, writer, model, inputs)


class _Untrained(Callback):
    """Scores the model before its first step, and remembers that through resumes."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader
        self.scores: dict[str, float] = {}

    def on_start(self, trainer: Loop) -> None:
        if trainer.step == 0:
            self.scores = trainer.evaluate(self._loader)


def _best_of(run: StoredRun, config: Config) -> tuple[Job, treadle.Trainer, str]:
    job = parts.job_for(run, config)
    model, which = parts.best_model(run, job)
    return job, treadle.Trainer(model, **parts.for_scoring(job)), which


def _unslimmed(source: Path) -> Path:
    """Of a slimmed run's weights only a few would fit, and the rest would stay untrained."""
    is_within = source.parent.name in ("weights", "checkpoints") or source.parent.parent.name == "checkpoints"
    places = [source, *source.parents[1:3]] if is_within else [source]
    infos = [read_json(place / "run.json").get("info") for place in places]
    if any(isinstance(info, dict) and "slim" in info for info in infos):
        raise SettingError(f"init_from={source} is slimmed. Start from the run that it was slimmed from, then slim.")
    return source
