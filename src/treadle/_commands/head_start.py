"""Starting a new run's head from a closed-form fit to the training set."""

from collections.abc import Callable

import numpy as np
from torch import nn
from torch.utils.data import DataLoader, Subset

import treadle
from treadle._commands.trainer_setup import scoring_arguments
from treadle._engine.malloc_tuning import keeping_freed_memory
from treadle._recipes.core.job import Job
from treadle._recipes.core.recipe import SizedDataset
from treadle._recipes.core.settings import Settings
from treadle._recipes.core.splitting.earlier import facts_of_earlier_run
from treadle._recipes.image.samples import SampleDataset
from treadle._recipes.image.settings import ImageSettings
from treadle._vision.closed_form import ClosedForm
from treadle._vision.networks import ImageNetwork

SAMPLES_FOR_A_TRIAL = 64
"""A command that only tries a few steps fits the head to so many."""
_NEIGHBOURS = 4
_FACTS_THAT_NAME_OUTPUTS = ("classes", "identities")


def validates_its_start(settings: Settings) -> bool:
    """Return whether a run may start from a fitted head, which then competes for the best weights."""
    return isinstance(settings, ImageSettings) and settings.uses_transformer()


def _needed_fit(job: Job, model: nn.Module) -> ClosedForm | None:
    """Return a new run's closed form, unless it has none or `init_from` has brought a head for the same classes."""
    closed_form = model.closed_form() if isinstance(model, ImageNetwork) else None
    if closed_form is None or job.settings.from_checkpoint:
        return None
    if closed_form.has_weights:
        earlier = facts_of_earlier_run(job.settings)
        if all(earlier.get(key) == job.facts.get(key) for key in _FACTS_THAT_NAME_OUTPUTS):
            return None
    return closed_form


def fit_head(
    job: Job,
    model: nn.Module,
    train: SizedDataset,
    max_samples: int | None = None,
    *,
    before: Callable[[treadle.Trainer], None] | None = None,
) -> None:
    """Fit the head, if it needs that. Every process must call it. `before` may score the model as it is until then."""
    closed_form = _needed_fit(job, model)
    if closed_form is None or not isinstance(train, SampleDataset):
        return
    settings = job.settings
    indices = _spread_indices(len(train), max_samples or closed_form.max_samples)
    defaults = {"batch_size": settings.batch_size, "shuffle": False, "drop_last": False, "num_workers": 0}
    collate = job.batching.loader_options(train, defaults).get("collate_fn")
    loader = DataLoader(Subset(train._first_views(settings.seed), indices), settings.batch_size, collate_fn=collate)
    if before:
        before(treadle.Trainer(model, **scoring_arguments(job)))
    trainer = treadle.Trainer(model, **scoring_arguments(job))
    with keeping_freed_memory(on_cpu=trainer.device.type == "cpu"):
        features, targets = trainer.predict(loader, closed_form.features)
    closed_form.fit(features.float().cpu(), targets.cpu())


def _spread_indices(length: int, count: int) -> list[int]:
    """Return at most `count` indices from all over a data set, in short rows: neighbours tend to share an identity."""
    if length <= count:
        return list(range(length))
    starts = np.linspace(0, length - _NEIGHBOURS, count // _NEIGHBOURS).astype(int)
    return (starts[:, None] + np.arange(_NEIGHBOURS)).ravel().tolist()
