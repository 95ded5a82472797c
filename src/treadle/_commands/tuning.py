"""Letting a `Tuning` recipe make its choice for one set of weights, and keeping that in `calibration.json`."""

from pathlib import Path

from torch import nn

import treadle
from treadle._commands.trainer_setup import make_loader
from treadle._commands.weights_digest import weights_digest
from treadle._recipes.core.job import Job
from treadle._recipes.core.mixins import Predicting, mixin_or_default
from treadle._recipes.core.recipe import SizedDataset
from treadle._recipes.core.tuning import Tuning
from treadle._run import names
from treadle._run.files import read_optional_json, to_json
from treadle._run.inventory import inventory_of
from treadle.errors import is_rank_zero


def tune(job: Job, trainer: treadle.Trainer, val: SizedDataset, folder: Path | None) -> None:
    """Make the choice for the trainer's model. With a run's `folder`, store it. Every process must call it."""
    recipe = job.recipe
    if not isinstance(recipe, Tuning):
        return
    forward = mixin_or_default(recipe, Predicting).prediction_forward(val)
    recipe.tuned = recipe.tune(val, trainer.predict(make_loader(job, val), forward))
    if folder is not None:
        content = {"weights": weights_digest(trainer.model), "tuned": recipe.tuned}
        if is_rank_zero():
            inventory_of(folder).write_result(folder / names.CALIBRATION, to_json(content).encode() + b"\n")


def restore(folder: Path, job: Job, model: nn.Module) -> None:
    """Give the recipe the choice that the run has stored, if it was made for this model."""
    if isinstance(job.recipe, Tuning):
        content = read_optional_json(folder / names.CALIBRATION)
        is_for_model = "tuned" in content and content.get("weights") == weights_digest(model)
        job.recipe.tuned = content["tuned"] if is_for_model else None
