"""The folds' models together: building the ensemble, averaging its members' predictions, and scoring it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import treadle
from treadle import _nest
from treadle._commands import console, final_scores
from treadle._commands.best_weights import best_model
from treadle._commands.config import Config
from treadle._commands.final_scores import Scores
from treadle._commands.folds.parts import sample_names
from treadle._commands.folds.pooling import evaluate_without_model
from treadle._commands.folds.runs import finished_folds
from treadle._commands.folds.scoring_function import ScoringFunction
from treadle._commands.stored import StoredRun
from treadle._commands.trainer_setup import make_loader, scoring_arguments
from treadle._distributed.devices import find_device
from treadle._recipes.core.cross_validating import CrossValidating
from treadle._recipes.core.job import Job
from treadle._recipes.core.mixins import mixin_or_default
from treadle._recipes.core.recipe import SizedDataset
from treadle._recipes.image.rescaling import Rescaled
from treadle._scoring.intervals.sample_groups import _group_of
from treadle.errors import DataError, SettingError


class Member(NamedTuple):
    """A model with the job that feeds it."""

    job: Job
    model: nn.Module

    def trainer(self) -> treadle.Trainer:
        return treadle.Trainer(self.model, **scoring_arguments(self.job))


class FoldEnsemble:
    """The models of a finished cross-validation.

    Args:
        run: the cross-validation.
        config: its config, with a command's changes.
        label: other weights than the best, such as `last`.
        say: shows the first fold's messages, which the others would only repeat.
    """

    def __init__(
        self, run: StoredRun, config: Config, label: str | None = None, say: Callable[[str], None] = console.say
    ) -> None:
        folds = finished_folds(run)
        self.jobs = [fold.make_job(config, say if fold is folds[0] else lambda _: None) for fold in folds]
        """Each fold's. The first speaks for the ensemble."""
        models = [best_model(fold, job, label)[0] for fold, job in zip(folds, self.jobs, strict=True)]
        first = self.jobs[0]
        hooks = mixin_or_default(first.recipe, CrossValidating)
        joined = hooks.ensemble([_on_scale_of(first, *member) for member in zip(self.jobs, models, strict=True)])
        self.members = list(map(Member, self.jobs, models)) if joined is None else [Member(first, joined.eval())]
        """Their predictions are averaged. If the recipe makes one model of the folds', that is the only member."""
        self.description = f"ensemble of {len(folds)} folds"

    def score(self, datasets: Sequence[SizedDataset]) -> Scores:
        """Return the scores of some samples. `datasets` has them as each member has read them."""
        first = self.members[0]
        if len(self.members) == 1:
            return final_scores.score(first.job, first.trainer(), datasets[0])
        device = find_device(first.job.settings.device)
        outputs = []
        for member, dataset in zip(self.members, datasets, strict=True):
            output, target = _outputs_and_targets(member, dataset)
            outputs.append(output)
        rows = (average(outputs, first.job), target)
        function = ScoringFunction(first.job, device)

        def look_up(_: nn.Module, indices: Tensor) -> treadle.Result:
            batch = _nest.take_samples(rows, indices.cpu().numpy(), len(datasets[0]))
            return function.of_output(*_nest.to_device(batch, device))

        loader = DataLoader(_Indices(datasets[0]), first.job.settings.batch_size)
        return evaluate_without_model(first.job, look_up, first.job.scoring()["metrics"], loader)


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


def _on_scale_of(first: Job, job: Job, model: nn.Module) -> nn.Module:
    """Return a fold's model for images that the first fold decodes. Over 8 bits, each fold learns its own scale."""
    own = job.facts.get("ranges")
    given = first.facts.get("ranges")
    return Rescaled(model, own, given) if own and given and own != given else model


def _outputs_and_targets(member: Member, dataset: SizedDataset) -> tuple[Any, Any]:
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


class _Indices(Dataset):
    """The indices of a data set, with its groups."""

    def __init__(self, dataset: SizedDataset) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> int:
        return index

    def sample_group(self, index: int) -> Hashable | None:
        return _group_of(self._dataset, index)
