"""The members of an ensemble, and the mean of what they predict."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import treadle
from treadle import _nest
from treadle._commands.folds.parts import sample_names
from treadle._commands.folds.scoring_function import ScoringFunction
from treadle._commands.trainer_setup import make_loader, scoring_arguments
from treadle._recipes.core.job import Job
from treadle._recipes.core.recipe import SizedDataset
from treadle.errors import DataError, SettingError


class Member(NamedTuple):
    """A model with the job that feeds it."""

    job: Job
    model: nn.Module

    def trainer(self) -> treadle.Trainer:
        return treadle.Trainer(self.model, **scoring_arguments(self.job))


def outputs_and_targets(member: Member, dataset: SizedDataset) -> tuple[Any, Any]:
    """Return what the metrics would get of all samples, in their order."""
    trainer = member.trainer()
    function = ScoringFunction(member.job, trainer.device)

    def forward(model: nn.Module, batch: Any) -> tuple[Any, Any]:
        result = function(model, batch)
        if result.output is None:
            raise SettingError(
                f"The objective of {member.job.name} gives no output that the folds could average, so they cannot be "
                "scored together. Score one fold, or return treadle.Result(loss, output, target)."
            )
        return result.output, result.target

    return trainer.predict(make_loader(member.job, dataset), forward)


def average(predictions: Sequence[Any], job: Job) -> Any:
    """Return the mean of the members' predictions. Of whole numbers, such as classes, it takes the commonest."""
    first = predictions[0]
    if len(predictions) == 1:
        return first
    if isinstance(first, Tensor):
        if all(isinstance(other, Tensor) and other.shape == first.shape for other in predictions):
            stacked = torch.stack(list(predictions))
            return stacked.mean(0) if first.is_floating_point() else stacked.mode(0).values
    elif (children := _nest.children_of(first)) is not None:
        all_children = [_nest.children_of(other) or [] for other in predictions]
        if all(len(others) == len(children) for others in all_children):
            return _nest.rebuild(first, [average(column, job) for column in zip(*all_children, strict=True)])
    elif isinstance(first, (str, int, float, type(None))) and all(other == first for other in predictions):
        return first
    raise SettingError(
        f"What the folds of {job.name} predict cannot be averaged: only tensors of one shape can. Use one fold, or "
        "subclass recipes.CrossValidating and define ensemble(models)."
    )


def require_same_samples(datasets: Sequence[SizedDataset]) -> None:
    """Raise `DataError` unless every member has found the same samples in the inputs, in one order."""
    for number, dataset in enumerate(datasets[1:], 2):
        if sample_names(dataset) != sample_names(datasets[0]):
            raise DataError(f"Folds 1 and {number} find other samples in these inputs. Predict with one fold.")
