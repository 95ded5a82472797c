"""`treadle predict` for every recipe: part by part, in flat memory, and from where it was after a kill."""

import hashlib
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

import treadle
from treadle import _seeding
from treadle._commands import parts
from treadle._distributed.devices import find_device, join_world
from treadle._formats.tables import text_encoding
from treadle._recipes.core.job import Job
from treadle._recipes.core.writer import PredictionWriter
from treadle._run.staging import Staging
from treadle._version import __version__

_FEWEST_BATCHES = 8
_BYTES_IN_A_PART = 8 * 2**20
_SECONDS_BETWEEN_NEWS = 30
_OF_THE_MACHINE = ("device", "devices", "workers", "skip_bad", "cache_mb", "cache_disk_mb", "cache_dir")


def write_predictions(job: Job, writer: PredictionWriter, model: nn.Module, inputs: Sequence[str]) -> None:
    world = join_world(find_device(job.settings.device))
    with text_encoding(job.settings.encoding), closing(Staging(*writer.destination)) as staging:

        def begin() -> tuple[range, bool]:
            staging.require_room(writer.files)
            staging.begin(_identity(job, writer, model))
            if staging.done:
                parts.say(f"Resuming after {staging.done:,} of {len(writer.dataset):,} samples.")
            return _next_part(job, writer, staging), staging.is_whole

        def append(part: range, answers: Any) -> range:
            staging.append(writer.rows(part, answers), part.stop)
            return _next_part(job, writer, staging)

        world.on_main(partial(staging.require_room, writer.files))  # before the inputs are read, which takes a while
        writer.read(inputs, staging.files)
        part, is_whole = world.on_main(begin)
        last_news = time.monotonic()
        while part:
            part = world.on_main(partial(append, part, _answers(job, writer, model, part)))
            if part and time.monotonic() - last_news > _SECONDS_BETWEEN_NEWS:
                parts.say(f"{part.start:,} of {len(writer.dataset):,} samples are saved in {staging.path}")
                last_news = time.monotonic()
        pictured = [] if is_whole else writer.pictured()
        answers = _answers(job, writer, model, pictured) if pictured else None
        if world.is_main:
            if not is_whole:
                writer.finish(staging.files, answers)
            staging.publish()
            parts.say(writer.summary())


def _next_part(job: Job, writer: PredictionWriter, staging: Staging) -> range:
    """Whole batches. Parts grow, and depend on neither the clock nor the processes, so a resume has the same ones."""
    batch_size = parts.loader(job, writer.dataset).batch_size or 1
    done = staging.done
    batches = min(max(done // batch_size, _FEWEST_BATCHES), writer.MOST_BATCHES)
    if staging.appended_bytes:
        that_fit = _BYTES_IN_A_PART * done // staging.appended_bytes // batch_size
        batches = min(batches, max(that_fit, _FEWEST_BATCHES))
    return range(done, min(done + batches * batch_size, len(writer.dataset)))


def _answers(job: Job, writer: PredictionWriter, model: nn.Module, places: Sequence[int]) -> Any:
    """Each part has a Trainer and a seed of its own, so what it draws at random is the same after a resume."""
    seed = _seeding.derive((job.settings.seed, "part", places[0]))[0] >> 1
    arguments: dict[str, Any] = {**parts.for_scoring(job), "seed": seed}
    trainer = treadle.Trainer(model, **arguments)
    return trainer.predict(parts.loader(job, _Part(writer.dataset, places)), writer.forward)


class _Part(Dataset):
    def __init__(self, dataset: Any, places: Sequence[int]) -> None:
        self._dataset, self._places = dataset, places

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Any:
        return self._dataset[self._places[index]]

    def sample_name(self, index: int) -> str:
        return self._dataset.sample_name(self._places[index])


def _identity(job: Job, writer: PredictionWriter, model: nn.Module) -> str:
    """A hash of all that the files' bytes depend on."""
    digest = hashlib.sha256()
    for name, value in model.state_dict().items():
        digest.update(name.encode())
        if isinstance(value, Tensor):
            digest.update(value.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    settings = job.settings.model_dump(exclude=set(_OF_THE_MACHINE))
    device = find_device(job.settings.device).type
    digest.update(ascii((__version__, torch.__version__, device, settings, job.facts, writer.files)).encode())
    for source in writer.sources():
        digest.update(ascii(_stamp(source) if isinstance(source, Path) else source).encode())
    return digest.hexdigest()


def _stamp(path: Path) -> tuple[Any, ...]:
    try:
        status = path.stat()
    except OSError:  # if it is needed, its reader names the cause
        return (str(path),)
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
