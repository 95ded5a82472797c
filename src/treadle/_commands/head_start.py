"""Starting a new run's head from a closed-form fit to the training set."""

from collections.abc import Mapping

from torch import nn
from torch.utils.data import DataLoader, Subset

import treadle
from treadle._commands import final_scores
from treadle._commands.trainer_setup import make_loader, scoring_arguments
from treadle._engine.malloc_tuning import keeping_freed_memory
from treadle._recipes.core.job import Job
from treadle._recipes.core.recipe import SizedDataset
from treadle._recipes.core.settings import Settings
from treadle._recipes.image.samples import SampleDataset
from treadle._recipes.image.settings import ImageSettings
from treadle._vision.networks import ImageNetwork

_BATCH_SIZE = 32


def has_closed_form(settings: Settings) -> bool:
    """Return whether a run may start from a fitted head, which then competes for the best weights."""
    return isinstance(settings, ImageSettings) and settings.uses_transformer()


def fit_head(job: Job, model: nn.Module, datasets: Mapping[str, SizedDataset]) -> final_scores.Scores:
    """Start a new head from its closed form, if it has one. Return the final split's scores before that, or none."""
    closed_form = model.closed_form() if isinstance(model, ImageNetwork) else None
    train = datasets["train"]
    if closed_form is None or not isinstance(train, SampleDataset):
        return {}
    trainer = treadle.Trainer(model, **scoring_arguments(job))
    count = min(len(train), closed_form.max_samples)
    samples = Subset(train.first_views(job.settings.seed), [index * len(train) // count for index in range(count)])
    with keeping_freed_memory(on_cpu=trainer.device.type == "cpu"):
        untrained = trainer.evaluate(make_loader(job, datasets[final_scores.final_split(datasets)]))
        features, targets = trainer.predict(DataLoader(samples, _BATCH_SIZE), closed_form.features)
    closed_form.fit(features.float().cpu(), targets.cpu())
    return untrained
