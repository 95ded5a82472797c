"""`treadle predict`: batch inference, part by part, so that memory stays flat and a killed command can resume."""

import hashlib
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

import treadle
from treadle import _seeding
from treadle._commands.best_weights import best_model
from treadle._commands.config import Config
from treadle._commands.console import say
from treadle._commands.folds.ensemble import FoldEnsemble
from treadle._commands.folds.members import Member, average, require_same_samples
from treadle._commands.stored import StoredRun
from treadle._commands.trainer_setup import make_loader, scoring_arguments
from treadle._distributed.devices import find_device, join_world
from treadle._formats.tables import text_encoding
from treadle._recipes.core.job import Job
from treadle._recipes.core.mixins import Forward
from treadle._recipes.core.recipe import SizedDataset
from treadle._recipes.core.writer import PredictionWriter
from treadle._run.outputs import outputs_among
from treadle._run.staging import StagedOutput
from treadle._version import __version__

_MIN_BATCHES_IN_PART = 8
_MAX_BYTES_IN_PART = 8 * 2**20
_SECONDS_BETWEEN_MESSAGES = 30
_SETTINGS_WITHOUT_EFFECT = {"device", "devices", "workers", "skip_bad", "cache_mb", "cache_disk_mb", "cache_dir"}
"""A prediction may resume with other values of these."""


class _Predictor(NamedTuple):
    """A model, with the writer that reads its inputs. An ensemble has several, and the first writes their mean."""

    job: Job
    writer: PredictionWriter
    model: nn.Module


class ProgressMessages:
    """Says how far a command has come, and passes over the messages that follow too soon."""

    def __init__(self) -> None:
        self._last_time = time.monotonic()

    def say(self, message: str) -> None:
        if time.monotonic() - self._last_time > _SECONDS_BETWEEN_MESSAGES:
            say(message)
            self._last_time = time.monotonic()


def predict(
    run: StoredRun,
    config: Config,
    inputs: Sequence[str],
    out: Path | None,
    make_writer: Callable[[Job, Path], PredictionWriter] = Job.prediction_writer,
) -> None:
    """Write the predictions of the run's best weights for these files and folders, or what another writer makes."""
    out = out or run.outputs / "predictions"
    members, weights = load_members(run, config)
    predictors = [_Predictor(job, make_writer(job, out), model) for job, model in members]
    say(f"Predicting with the {weights}.")
    _write_predictions(predictors, without_earlier_outputs(inputs))


def load_members(run: StoredRun, config: Config) -> tuple[list[Member], str]:
    """Return the models whose mean is the run's prediction, and words for their weights."""
    if run.num_folds:
        ensemble = FoldEnsemble(run, config)
        ensemble.share_frozen_features()
        return ensemble.members, ensemble.description
    job = run.make_job(config, say)
    model, weights = best_model(run, job)
    return [Member(job, model)], weights


def without_earlier_outputs(inputs: Sequence[str]) -> Sequence[str]:
    """Drop Treadle's own outputs, which a pattern such as `*.jpg` brings along. Named alone, they are meant."""
    outputs = outputs_among(map(Path, inputs))
    remaining = [name for name in inputs if Path(name) not in outputs]
    if not outputs or not remaining:
        return inputs
    say(f"Left out {len(outputs):,} file(s) that Treadle wrote itself, such as {min(outputs)}.")
    return remaining


def _write_predictions(predictors: Sequence[_Predictor], inputs: Sequence[str]) -> None:
    job, writer, _ = predictors[0]
    world = join_world(find_device(job.settings.device))
    with text_encoding(job.settings.encoding), closing(StagedOutput(*writer.destination)) as staging:

        def begin() -> tuple[range, bool]:
            staging.require_room(writer.files)
            staging.begin(_joint_identity(predictors))
            if staging.samples_done:
                say(f"Resuming after {staging.samples_done:,} of {len(writer.dataset):,} samples.")
            return _next_part(job, writer, staging), staging.is_complete

        def append(part: range, predictions: Any) -> range:
            staging.append(writer.rows(part, predictions), part.stop)
            return _next_part(job, writer, staging)

        world.on_main(partial(staging.require_room, writer.files))  # before the inputs are read, which takes a while
        for predictor in predictors:
            predictor.writer.read(inputs, staging.files)
        require_same_samples([predictor.writer.dataset for predictor in predictors])
        part, is_whole = world.on_main(begin)
        progress = ProgressMessages()
        while part:
            predictions = _mean_prediction(predictors, part)
            part = world.on_main(partial(append, part, predictions))
            del predictions  # before the next part's are made
            if part:
                progress.say(f"{part.start:,} of {len(writer.dataset):,} samples are saved in {staging.path}")
        pictured = [] if is_whole else writer.samples_to_draw()
        predictions = _mean_prediction(predictors, pictured) if pictured else None
        if world.is_main:
            if not is_whole:
                writer.finish(staging.files, predictions)
            staging.publish()
            say(writer.summary())


def _next_part(job: Job, writer: PredictionWriter, staging: StagedOutput) -> range:
    """Return the indices of the next part's samples, in whole batches.

    Parts grow, and depend on neither the clock nor the number of processes, so a resume has the same ones.
    """
    batch_size = make_loader(job, writer.dataset).batch_size or 1
    done = staging.samples_done
    num_batches = min(max(done // batch_size, _MIN_BATCHES_IN_PART), writer.MAX_BATCHES_PER_PART)
    if staging.appended_bytes:
        num_that_fit = _MAX_BYTES_IN_PART * done // staging.appended_bytes // batch_size
        num_batches = min(num_batches, max(num_that_fit, _MIN_BATCHES_IN_PART))
    return range(done, min(done + num_batches * batch_size, len(writer.dataset)))


def _mean_prediction(predictors: Sequence[_Predictor], indices: Sequence[int]) -> Any:
    predictions = [
        predict_part(job, model, writer.dataset, writer.forward, indices) for job, writer, model in predictors
    ]
    return average(predictions, predictors[0].job)


def predict_part(job: Job, model: nn.Module, dataset: SizedDataset, forward: Forward, indices: Sequence[int]) -> Any:
    """Return the predictions. Each part has a seed of its own, so its random draws are the same after a resume."""
    seed = _seeding.derive_seeds((job.settings.seed, "part", indices[0]))[0] >> 1
    arguments: dict[str, Any] = {**scoring_arguments(job), "seed": seed}
    trainer = treadle.Trainer(model, **arguments)
    return trainer.predict(make_loader(job, _Part(dataset, indices)), forward)


class _Part(Dataset):
    """Some samples of a data set, with their names."""

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self._dataset = dataset
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Any:
        return self._dataset[self._indices[index]]

    def sample_name(self, index: int) -> str:
        return self._dataset.sample_name(self._indices[index])


def _joint_identity(predictors: Sequence[_Predictor]) -> str:
    parts = [identity_of(job, model, chain([writer.files], writer.sources())) for job, writer, model in predictors]
    return hashlib.sha256("".join(parts).encode()).hexdigest()


def identity_of(job: Job, model: nn.Module, sources: Iterable[object]) -> str:
    """Return a hash of all that the files' bytes depend on. A killed prediction resumes only if it is the same."""
    digest = hashlib.sha256()
    for name, value in model.state_dict().items():
        digest.update(name.encode())
        if isinstance(value, Tensor):
            digest.update(value.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    settings = job.settings.model_dump(exclude=_SETTINGS_WITHOUT_EFFECT)
    device = find_device(job.settings.device).type
    digest.update(ascii((__version__, torch.__version__, device, settings, job.facts)).encode())
    for source in sources:
        digest.update(ascii(_stamp(source) if isinstance(source, Path) else source).encode())
    return digest.hexdigest()


def _stamp(path: Path) -> tuple[object, ...]:
    """Return what changes when a file does: its size and its times."""
    try:
        status = path.stat()
    except OSError:  # if it is needed, its reader names the cause
        return (str(path),)
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
