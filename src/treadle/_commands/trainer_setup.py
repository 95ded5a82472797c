"""From a recipe's settings to its DataLoaders, and to the arguments of the Trainer and of `fit`."""

from typing import Any

from torch.utils.data import DataLoader

from treadle._commands.config import Config
from treadle._commands.partial_loading import with_few_batches
from treadle._commands.precision import precision_of
from treadle._commands.stored import to_store
from treadle._distributed.devices import find_device, local_world_size
from treadle._recipes.core.job import Job
from treadle._recipes.core.recipe import SizedDataset
from treadle._recipes.core.settings import Settings, shaping_settings
from treadle._recipes.core.training import make_schedules

_MAX_DEFAULT_WORKERS = 14
_CORES_FOR_TRAINING = 2
# These settings are arguments of the Trainer, under the same names.
_SCORING_SETTINGS = {"seed", "device", "deterministic", "micro_batch"}
_TRAINING_SETTINGS = {
    "parallel",
    "invariant",
    "sync_batchnorm",
    "compile",
    "halve_on_oom",
    "clip",
    "ema",
    "checkpoint_every",
    "pin_every",
    "skip_nonfinite",
    "train_metrics",
}


def make_loader(job: Job, dataset: Any, *, training: bool = False, max_batches: int | None = None) -> DataLoader:
    """Return the DataLoader of one of the recipe's data sets. With `max_batches`, it has samples from all over it."""
    settings = job.settings
    num_workers = _num_workers(settings)
    defaults = {
        "batch_size": settings.batch_size,
        "shuffle": training,
        "drop_last": training and _ends_with_single_sample(dataset, settings.batch_size),
        "num_workers": num_workers,
    }
    options = job.batching.loader_options(dataset, defaults)
    if max_batches:
        options = with_few_batches(job.recipe, dataset, options, max_batches)
    return DataLoader(dataset, **options, persistent_workers=num_workers > 0)


def make_validation_loader(job: Job, dataset: Any) -> DataLoader:
    """Return the DataLoader that validates during training."""
    return make_loader(job, dataset, max_batches=job.settings.validation_steps)


def scoring_arguments(job: Job) -> dict[str, Any]:
    """Return the arguments of a Trainer that only evaluates or predicts."""
    return job.scoring() | job.settings.model_dump(include=_SCORING_SETTINGS) | {"precision": precision_of(job)}


def training_arguments(job: Job, config: Config) -> dict[str, Any]:
    """Return the arguments of a Trainer that trains, but for the model, the optimizer, the callbacks and the folder."""
    settings = config.settings
    return {
        **scoring_arguments(job),
        **settings.model_dump(include=_TRAINING_SETTINGS),
        "schedule": make_schedules(settings),
        "monitor": job.monitor(),
        "settings": shaping_settings(settings),
        "info": to_store(config, job.facts),
    }


def fit_arguments(settings: Settings, *, accept_changes: bool) -> dict[str, Any]:
    """Return the arguments of `fit`, but for the loaders and the length."""
    return {
        "validate_every": f"{settings.validate_every}epochs",
        "steps_per_epoch": settings.steps_per_epoch,
        "validation_steps": settings.validation_steps,
        "extend": settings.extend,
        "accept_changes": accept_changes,
    }


def _num_workers(settings: Settings) -> int:
    if settings.workers is not None:
        return settings.workers
    if find_device(settings.device).type == "cpu":
        return 0
    from joblib import cpu_count  # it heeds a container's quota and a job's affinity

    cores = cpu_count() // local_world_size()
    return min(_MAX_DEFAULT_WORKERS, max(cores - _CORES_FOR_TRAINING, 1))


def _ends_with_single_sample(dataset: SizedDataset, batch_size: int) -> bool:
    """BatchNorm cannot train on a last batch of one sample."""
    return len(dataset) > 1 and len(dataset) % batch_size == 1
