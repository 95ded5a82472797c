"""Out-of-fold scores: one evaluation pass over all held-out parts, in which each batch goes to its fold's model."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, cast

from torch import nn
from torch.utils.data import DataLoader, Dataset

import treadle
from treadle._commands.final_scores import Scores
from treadle._commands.folds import classes
from treadle._commands.folds.parts import HeldOut, merged_findings
from treadle._commands.folds.scoring_function import ScoringFunction
from treadle._commands.trainer_setup import make_loader, scoring_arguments
from treadle._distributed.devices import find_device
from treadle._recipes.core.cross_validating import CrossValidating
from treadle._recipes.core.decisions.mixin import as_classifier
from treadle._recipes.core.job import Job
from treadle._recipes.core.mixins import mixin_or_default
from treadle._scoring.intervals.sample_groups import group_of


class OutOfFold(NamedTuple):
    """The result of `score_held_out`."""

    scores: Scores
    classified: list[classes.Classified]
    """What each fold predicts, if the recipe is a classifier."""


def score_held_out(parts: Sequence[HeldOut]) -> OutOfFold:
    """Score all held-out samples together, with intervals that resample their groups."""
    first = parts[0].job
    if not as_classifier(first.recipe):
        return OutOfFold(first.reporting.reported_scores(_pooled_scores(parts, {})), [])
    classified = [classes.classify_held_out(part) for part in parts]
    for caveat in merged_findings([classes.caveats_of(part.job) for part in parts]):
        first.recipe.add_finding(caveat, show=False)
    class_scores = classes.scores_of(first, classes.pooled(classified), has_one_rule=False)
    return OutOfFold(first.reporting.reported_scores(_pooled_scores(parts, class_scores) | class_scores), classified)


def _pooled_scores(parts: Sequence[HeldOut], known: Collection[str]) -> Scores:
    """Return the loss and the recipe's metrics, but for the `known` ones."""
    first = parts[0].job
    device = find_device(first.settings.device)
    recipes = [mixin_or_default(part.job.recipe, CrossValidating) for part in parts]

    @lru_cache(maxsize=1)  # the batches come fold by fold
    def fold_at(position: int) -> tuple[nn.Module, ScoringFunction]:
        part = parts[position]
        return part.model().to(device), ScoringFunction(part.job, device)

    def score_by_its_fold(_: nn.Module, batch: tuple[int, Any]) -> treadle.Result:
        position, data = batch
        model, function = fold_at(position)
        result = function(model, data)
        return replace(result, target=recipes[position].pooled_target(result.target, parts[position].number))

    metrics = recipes[0].pooled_metrics(recipes) or first.scoring()["metrics"]
    metrics = {name: metric for name, metric in metrics.items() if name not in known}
    loaders = [make_loader(part.job, part.dataset) for part in parts]
    pooled = _Pooled(loaders)
    loader = DataLoader(
        pooled, batch_sampler=pooled.batches, collate_fn=pooled.collate, num_workers=loaders[0].num_workers
    )
    return evaluate_without_model(first, score_by_its_fold, metrics, loader)


def evaluate_without_model(job: Job, function: Any, metrics: Any, loader: DataLoader) -> Scores:
    """Return the scores of what `function(_, batch)` gives, with intervals for the headline ones."""
    arguments = {**scoring_arguments(job), "loss": None, "objective": function, "val_objective": function}
    trainer = treadle.Trainer(nn.Identity(), **arguments | {"metrics": metrics})
    with_intervals = [name for name in job.headline() if name.partition("/")[0] in metrics or "" in metrics]
    return trainer.evaluate(loader, intervals=with_intervals)


class _Pooled(Dataset):
    """The samples of several loaders, one after the other. A batch is a loader's position and one of its batches."""

    def __init__(self, loaders: Sequence[DataLoader]) -> None:
        self._loaders = loaders
        self._places: list[tuple[int, Any]] = []
        """Each sample's loader, and its index there."""
        self.batches: list[list[int]] = []
        for position, loader in enumerate(loaders):
            batches: Any = loader.batch_sampler or ([index] for index in loader.sampler)
            for indices in batches:
                self.batches.append(list(range(len(self), len(self) + len(indices))))
                self._places += [(position, index) for index in indices]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> tuple[int, Any]:
        position, index_in_fold = self._places[index]
        return position, self._loaders[position].dataset[index_in_fold]

    def sample_group(self, index: int) -> Hashable | None:
        position, index_in_fold = self._places[index]
        group = group_of(self._loaders[position].dataset, index_in_fold)
        return None if group is None else (position, group)

    def collate(self, samples: Sequence[tuple[int, Any]]) -> tuple[int, Any] | None:
        position = samples[0][0]
        loader = self._loaders[position]
        contents = [sample for _, sample in samples]
        batch = cast(Any, loader.collate_fn)(contents if loader.batch_sampler else contents[0])
        return None if batch is None else (position, batch)
