"""An estimate of a new run's time, for a model with a frozen transformer.

The progress bar cannot give one: the first epochs compute the frozen features, and the later ones only look them up.
"""

import math
import time
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from treadle._engine.malloc_tuning import keeping_freed_memory
from treadle._recipes.core.job import Job
from treadle._recipes.core.mixins import model_input
from treadle._recipes.core.recipe import SizedDataset
from treadle._recipes.image.samples import SampleDataset
from treadle._recipes.image.settings import ImageSettings
from treadle._seeding import preserving_rng
from treadle._step.mixed_precision import autocast

_MAX_TIMED_SAMPLES = 8
_FORWARD_PASSES_IN_A_STEP = 4
"""What a training step costs, with its loss, its backward pass and its optimizer."""


class _Seconds(NamedTuple):
    """What one training sample takes."""

    loading: float
    cached_part: float
    """Is spent once for each view."""
    other_part: float
    """The rest of the forward pass."""


def describe_plan(job: Job, model: nn.Module, datasets: Mapping[str, SizedDataset], num_processes: int) -> str:
    """Return a sentence on the run's length, precision and time. It is empty for other models."""
    settings = job.settings
    train = datasets["train"]
    if not (isinstance(settings, ImageSettings) and settings.uses_transformer() and isinstance(train, SampleDataset)):
        return ""
    with preserving_rng(), keeping_freed_memory(on_cpu=next(model.parameters()).is_cpu):
        seconds = _time_a_sample(model, train._first_views(settings.seed), settings)
        crop_values = model_input(train[0]).numel()
        held_out = {split: _values_in(datasets[split]) / crop_values for split in datasets if split != "train"}
    in_epoch = settings.steps_per_epoch * settings.batch_size if settings.steps_per_epoch else len(train)
    epochs = int(settings.epochs)
    num_trained = in_epoch * epochs
    num_views = len(train) * int(settings.views or epochs)
    num_seen_views = num_views * -math.expm1(-num_trained / num_views) if settings.views != 1 else num_views
    num_scored = held_out["val"] * (epochs / int(settings.validate_every) + 1) + 2 * held_out.get("test", 0)
    total = (
        seconds.cached_part * (num_seen_views + sum(held_out.values()))
        + (seconds.loading + _FORWARD_PASSES_IN_A_STEP * seconds.other_part) * num_trained
        + (seconds.loading + seconds.other_part) * num_scored
    )
    views = f" over {settings.views} fixed view(s) of each sample" if settings.views else ""
    return (
        f"effort={settings.effort}: {settings.epochs} epoch(s){views}, in {settings.precision}. "
        f"That takes roughly {_rounded_duration(total / num_processes)} here."
    )


@torch.no_grad()
def _time_a_sample(model: nn.Module, samples: SizedDataset, settings: ImageSettings) -> _Seconds:
    device = next(model.parameters()).device
    count = min(max(len(samples) // 2, 1), _MAX_TIMED_SAMPLES if device.type == "cpu" else settings.batch_size)

    def load(first: int) -> torch.Tensor:
        return torch.stack([model_input(samples[first + offset]) for offset in range(count)]).to(device)

    warm_up_images = load(0)
    start = time.perf_counter()
    images = load(len(samples) - count)
    loading = time.perf_counter() - start

    def time_forward(batch: torch.Tensor) -> float:
        start = time.perf_counter()
        with autocast(settings.precision, device, cache=False):
            model_input(model(batch)).sum().item()  # which waits for a GPU
        return time.perf_counter() - start

    was_training = model.training
    model.eval()
    time_forward(warm_up_images)  # the libraries choose their kernels
    first = time_forward(images)
    again = time_forward(images)
    model.train(was_training)
    return _Seconds(loading / count, max(first - again, 0) / count, again / count)


def _values_in(dataset: SizedDataset) -> int:
    """Return about how many values a data set's images have in all."""
    return len(dataset) * model_input(dataset[0]).numel()


def _rounded_duration(seconds: float) -> str:
    for unit, length in (("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * length:
            return f"{round(seconds / length)} {unit}"
    return f"{max(10, round(seconds, -1)):.0f} seconds"
