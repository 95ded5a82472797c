"""The folds' models together: building the ensemble, averaging its members' predictions, and scoring it."""

from collections.abc import Callable, Hashable, Sequence

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import treadle
from treadle import _nest
from treadle._commands import console, final_scores
from treadle._commands.best_weights import best_model
from treadle._commands.config import Config
from treadle._commands.final_scores import Scores
from treadle._commands.folds import classes
from treadle._commands.folds.members import Member, average, outputs_and_targets
from treadle._commands.folds.pooling import evaluate_without_model
from treadle._commands.folds.runs import finished_folds
from treadle._commands.folds.scoring_function import ScoringFunction
from treadle._commands.frozen_features import cache_frozen_features
from treadle._commands.stored import StoredRun
from treadle._distributed.devices import find_device
from treadle._recipes.core.cross_validating import CrossValidating
from treadle._recipes.core.decisions.mixin import as_classifier
from treadle._recipes.core.job import Job
from treadle._recipes.core.recipe import SizedDataset
from treadle._recipes.core.tuning import Tuning
from treadle._recipes.image.rescaling import Rescaled
from treadle._scoring.intervals.sample_groups import group_of
from treadle._vision.recent_features import RecentFeatures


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
        self.jobs = [
            fold.make_job(config.keeping_choices_of(fold.config), say if fold is folds[0] else lambda _: None)
            for fold in folds
        ]
        """Each fold's. The first speaks for the ensemble."""
        models = [best_model(fold, job, label)[0] for fold, job in zip(folds, self.jobs, strict=True)]
        join_choices(self.jobs)
        first = self.jobs[0]
        joined = None
        if as_classifier(first.recipe):  # each model has a calibration of its own
            classes.give_ensembles_rule(run, folds, self.jobs, label)
        elif isinstance(first.recipe, CrossValidating):
            rescaled = [_on_scale_of(first, job, model) for job, model in zip(self.jobs, models, strict=True)]
            joined = first.recipe.ensemble(rescaled)
        self.members = list(map(Member, self.jobs, models)) if joined is None else [Member(first, joined.eval())]
        """Their predictions are averaged. If the recipe makes one model of the folds', that is the only member."""
        self.description = f"ensemble of {len(folds)} folds"

    def share_frozen_features(self) -> None:
        """Compute a frozen transformer once for all folds. The models then take no other device and no gradient."""
        cache = RecentFeatures()
        for job, model in self.members:
            cache_frozen_features(model, job.settings, cache)

    def score(self, datasets: Sequence[SizedDataset]) -> Scores:
        """Return the scores of some samples. `datasets` has them as each member has read them."""
        first = self.members[0]
        if as_classifier(first.job.recipe):
            scores = classes.scores_of(first.job, classes.classify(self.members, datasets), has_one_rule=True)
            return first.job.reporting.reported_scores(scores)
        if len(self.members) == 1:
            return final_scores.score(first.job, first.trainer(), datasets[0])
        device = find_device(first.job.settings.device)
        outputs = []
        for member, dataset in zip(self.members, datasets, strict=True):
            output, target = outputs_and_targets(member, dataset)
            outputs.append(output)
        rows = (average(outputs, first.job), target)
        function = ScoringFunction(first.job, device)

        def look_up(_: nn.Module, indices: Tensor) -> treadle.Result:
            batch = _nest.take_samples(rows, indices.cpu().numpy(), len(datasets[0]))
            return function.of_output(*_nest.to_device(batch, device))

        loader = DataLoader(_Indices(datasets[0]), first.job.settings.batch_size)
        scores = evaluate_without_model(first.job, look_up, first.job.scoring()["metrics"], loader)
        return first.job.reporting.reported_scores(scores)


def join_choices(jobs: Sequence[Job]) -> None:
    """Give the first job, which speaks for the ensemble, what a `Tuning` recipe makes of the folds' choices."""
    recipes = [job.recipe for job in jobs if isinstance(job.recipe, Tuning)]
    if recipes:
        recipes[0].tuned = recipes[0].tuned_for_ensemble([recipe.tuned for recipe in recipes])


def _on_scale_of(first: Job, job: Job, model: nn.Module) -> nn.Module:
    """Return a fold's model for images that the first fold decodes. Over 8 bits, each fold learns its own scale."""
    own = job.facts.get("ranges")
    given = first.facts.get("ranges")
    return Rescaled(model, own, given) if own and given and own != given else model


class _Indices(Dataset):
    """The indices of a data set, with its groups."""

    def __init__(self, dataset: SizedDataset) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> int:
        return index

    def sample_group(self, index: int) -> Hashable | None:
        return group_of(self._dataset, index)
