"""The samples that the folds may score: each fold's held-out part, and those that none of them was trained on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn
from torch.utils.data import Subset

from treadle._commands.best_weights import best_model
from treadle._commands.config import Config
from treadle._commands.folds.runs import config_of_fold
from treadle._commands.frozen_features import cache_frozen_features
from treadle._commands.stored import StoredRun
from treadle._recipes.core.job import Job
from treadle._recipes.core.mixins import CustomSplits
from treadle._recipes.core.recipe import SizedDataset, findings_of, restore_findings, take_findings
from treadle._recipes.core.splitting.scoring import AllTrainedOnError
from treadle._recipes.core.wording import brief_list
from treadle._recipes.image.manifest import Manifest
from treadle._recipes.image.recipe import ImageRecipe
from treadle._recipes.image.settings import FileSettings
from treadle._vision.feature_cache import FeatureCache
from treadle._vision.recent_features import RecentFeatures
from treadle.errors import DataError, SettingError


class HeldOut(NamedTuple):
    """A fold with the samples that it holds out."""

    number: int
    run: StoredRun
    job: Job
    dataset: SizedDataset
    features: FeatureCache | None
    """The cache of a frozen transformer's features, or `None` for the one that training has filled."""

    def model(self, label: str | None = None) -> nn.Module:
        """Return the fold's model, and give the job its calibration. `label` names other weights than the best."""
        model, _ = best_model(self.run, self.job, label)
        cache_frozen_features(model, self.job.settings, self.features)
        return model


def read_held_out(folds: Sequence[StoredRun], config: Config, *, after_training: bool = False) -> list[HeldOut] | None:
    """Return each fold's held-out part, or None if this is not the folds' data. The first job has all findings."""
    features = None if after_training else RecentFeatures()
    if isinstance(config.settings, FileSettings):  # the folds are open at once, and each has a cache
        shared = {"cache_mb": config.settings.cache_mb // len(folds)}
        config = replace(config, settings=config.settings.model_copy(update=shared))
    parts = []
    for number, run in enumerate(folds, 1):
        job = run.make_job(config_of_fold(config, number).keeping_choices_of(run.config), lambda _: None)
        split, dataset = job.read_to_score(config.data, None)
        if not job.is_run_data:
            return None
        if split != "test":
            raise DataError(f"{config.data} has none of the samples that fold {number} held out.")
        parts.append(HeldOut(number, run, job, dataset, features))
    _require_disjoint(parts, config.data)
    _require_same_classes(parts)
    findings = merged_findings([findings_of(part.job.recipe) for part in parts])
    take_findings(parts[0].job.recipe)
    restore_findings(parts[0].job.recipe, findings)
    return parts


def read_untrained(jobs: Sequence[Job], folds: Sequence[Job], data: str, split: str | None) -> tuple[str, list[Any]]:
    """Return a split's name and, as each of `jobs` reads them, its samples that none of the `folds` was trained on.

    The jobs are among the folds, and both have the settings of the whole cross-validation.
    """
    if isinstance(jobs[0].recipe, ImageRecipe):  # each fold knows the images of all, and opening them is slow
        folds = jobs
    datasets = {}
    for job in folds:
        split_name, datasets[job] = job.read_to_score(data, split)
    keys = {job: _sample_keys(job, dataset) for job, dataset in datasets.items()}
    untrained = set.intersection(*map(set, keys.values()))
    if not untrained:
        raise DataError(
            f"Every sample to score in {data} was trained on by one of the folds, or is a copy of one that was. To "
            "score them all the same, give copies=ignore."
        )
    if num_left_out := sum(key not in untrained for key in keys[jobs[0]]):
        jobs[0].recipe.add_finding(f"{num_left_out:,} more are left out, since other folds were trained on them.")
    kept = []
    for job in jobs:
        indices = [index for index, key in enumerate(keys[job]) if key in untrained]
        dataset: Any = datasets[job]
        kept.append(dataset if len(indices) == len(dataset) else Subset(dataset, indices))
    return split_name, kept


def has_test_split(fold: StoredRun, config: Config) -> bool:
    """Return whether the folds' data has a test split of its own. `config` is that of the whole cross-validation."""
    try:
        split, _ = fold.make_job(config, lambda _: None).read_to_score(config.data, "test")
    except (SettingError, AllTrainedOnError):  # it has other splits, or none, and all their samples are in the folds
        return False
    return split == "test"


def sample_names(dataset: SizedDataset) -> list[str]:
    """Return each sample's name, or else its index in the data set that the recipe has read."""
    whole, indices = _within_whole(dataset)
    name_of = getattr(whole, "sample_name", str)
    return [str(name_of(index)) for index in indices]


def _within_whole(dataset: SizedDataset) -> tuple[object, Sequence[int]]:
    """Return the data set that `dataset` is a subset of, and its samples' indices there."""
    indices: Sequence[int] = range(len(dataset))
    whole: object = dataset
    while isinstance(whole, Subset) and not hasattr(type(whole), "sample_name"):
        indices = [int(whole.indices[index]) for index in indices]
        whole = whole.dataset
    return whole, indices


def _sample_keys(job: Job, dataset: SizedDataset) -> Sequence[object]:
    """Return what tells a sample in every fold's reading. Without `CustomSplits`, names need not be unique."""
    return sample_names(dataset) if isinstance(job.recipe, CustomSplits) else _within_whole(dataset)[1]


def _require_disjoint(parts: Sequence[HeldOut], data: str) -> None:
    """Treadle's own splitter knows its data exactly. With other data for one fold than for another, folds overlap."""
    whole, _ = _within_whole(parts[0].dataset)
    recipe = parts[0].job.recipe
    if not isinstance(recipe, CustomSplits) or not hasattr(whole, "sample_name"):
        return
    if isinstance(recipe, ImageRecipe) and Manifest(recipe.facts).is_cut:  # every fold has a part of the one image
        return
    counts = Counter(name for part in parts for name in set(sample_names(part.dataset)))
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise DataError(
            f"{len(repeated):,} samples are held out by more than one fold: {brief_list(repeated)}. Did {data} change "
            "while the folds were trained? Start anew, in another --out."
        )


def _require_same_classes(parts: Sequence[HeldOut]) -> None:
    first = parts[0].job
    for part in parts:
        if part.job.recipe.facts.get("classes") != first.recipe.facts.get("classes"):
            raise DataError(
                f"Folds 1 and {part.number} have learnt other classes, so their outputs do not line up. With folds, "
                f"{first.name} must list the classes of all its samples, and not only of those that it trains on."
            )


def merged_findings(findings_by_fold: Sequence[Sequence[str]]) -> list[str]:
    """Return the findings of all folds once, and then the others with their fold."""
    common = [text for text in findings_by_fold[0] if all(text in findings for findings in findings_by_fold)]
    merged = list(common)
    for number, findings in enumerate(findings_by_fold, 1):
        merged += [f"Fold {number}: {text}" for text in findings if text not in common]
    return merged
