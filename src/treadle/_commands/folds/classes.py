"""A classifier in a cross-validation: each fold has its own calibration and decision rule, and so has the ensemble."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

import torch
from torch import Tensor

from treadle._commands import calibrating
from treadle._commands.config import Config
from treadle._commands.final_scores import Scores
from treadle._commands.folds.members import Member, outputs_and_targets
from treadle._commands.folds.parts import HeldOut, read_held_out
from treadle._commands.stored import StoredRun
from treadle._recipes.core.decisions.calibration import Calibration
from treadle._recipes.core.decisions.mixin import Classifying, as_classifier
from treadle._recipes.core.decisions.rule import LABEL_SEPARATOR
from treadle._recipes.core.decisions.scores import decision_headline, decision_scores
from treadle._recipes.core.job import Job
from treadle._recipes.core.recipe import SizedDataset
from treadle._run.files import to_json
from treadle._scoring.intervals.sample_groups import group_of
from treadle.errors import DataError

_LEAST_PROBABILITY = 1e-30


class Classified(NamedTuple):
    """Some samples, with what was predicted for them."""

    probabilities: Tensor
    """Calibrated, (samples, classes)."""
    predicted: Tensor
    targets: Tensor
    groups: list[Hashable | None]


def classify(members: Sequence[Member], datasets: Sequence[SizedDataset]) -> Classified:
    """Return the members' mean probabilities, decided by the first one's rule. Each has its reading of the samples."""
    all_probabilities = []
    for member, dataset in zip(members, datasets, strict=True):
        outputs, targets = outputs_and_targets(member, dataset)
        all_probabilities.append(_classifier(member.job).probabilities(outputs))
    probabilities = torch.stack(all_probabilities).mean(0)
    groups = [group_of(datasets[0], index) for index in range(len(datasets[0]))]
    if len(groups) != len(targets):  # a collate function has dropped samples
        groups = [None] * len(targets)
    return Classified(probabilities, _classifier(members[0].job).decision_rule()(probabilities), targets, groups)


def classify_held_out(part: HeldOut, label: str | None = None) -> Classified:
    """Return what a fold predicts for its held-out part. `label` names other weights than the best."""
    return classify([Member(part.job, part.model(label))], [part.dataset])


def pooled(folds: Sequence[Classified]) -> Classified:
    groups: list[Hashable | None] = []
    for position, fold in enumerate(folds):
        groups += [None if group is None else (position, group) for group in fold.groups]
    probabilities = torch.cat([fold.probabilities for fold in folds])
    predicted = torch.cat([fold.predicted for fold in folds])
    return Classified(probabilities, predicted, torch.cat([fold.targets for fold in folds]), groups)


def scores_of(job: Job, samples: Classified, *, has_one_rule: bool) -> Scores:
    """Return the scores, with intervals. They name a threshold only if one rule has decided all the samples."""
    rule = _classifier(job).decision_rule()
    if not has_one_rule:
        rule = replace(rule, threshold=None, label_thresholds=None)
    return decision_scores(
        rule,
        job.scoring()["metrics"],
        samples.probabilities,
        samples.targets,
        groups=samples.groups,
        predicted=samples.predicted,
        intervals=[*job.headline(), *decision_headline(rule.task)],
    )


def caveats_of(job: Job) -> Sequence[str]:
    """Return what a fold's val split was too small to show."""
    return _classifier(job).decision_rule().caveats


def columns_of(job: Job, samples: Classified) -> dict[str, Sequence[object]]:
    """Return the columns of the table of samples."""
    classes = _classifier(job).decision_rule().task.classes

    def by_name(labels: Tensor) -> list[str]:
        if labels.ndim == 1:
            return [classes[index] for index in labels.long().tolist()]
        return [LABEL_SEPARATOR.join(classes[index] for index in row.nonzero()[:, 0].tolist()) for row in labels]

    columns: dict[str, Sequence[object]] = {"truth": by_name(samples.targets), "prediction": by_name(samples.predicted)}
    return columns | {
        f"p_{name}": column for name, column in zip(classes, samples.probabilities.T.tolist(), strict=True)
    }


def with_one_positive_class(config: Config, first: Job) -> Config:
    """Return the config with the first fold's positive class. By its own shares, another fold might take the other."""
    recipe = as_classifier(first.recipe)
    own_task = recipe.class_task() if recipe else None
    if recipe is None or own_task is None or own_task.positive is not None or recipe.settings.positive:
        return config
    positive = recipe.decision_rule().task.positive
    if positive is None:
        return config
    return replace(config, settings=config.settings.model_copy(update={"positive": own_task.classes[positive]}))


def save_ensemble_calibration(run: StoredRun, jobs: Sequence[Job], out_of_fold: Classified) -> None:
    """Store what the ensemble's thresholds are chosen by, so that it predicts without the run's data."""
    calibrating.save(run.folder, _digest(jobs), {"calibration": asdict(_fit(jobs[0], out_of_fold))})


def give_ensembles_rule(run: StoredRun, folds: Sequence[StoredRun], jobs: Sequence[Job], label: str | None) -> None:
    """Have the first job decide as the ensemble does, by the out-of-fold probabilities. It keeps its own scaling."""
    first = _classifier(jobs[0])
    if first.calibration is None:  # no rule needs one
        return
    stored = calibrating.read(run.folder, _digest(jobs)).get("calibration")
    calibration = Calibration.parse(stored, first.decision_rule().task) or _fit_anew(run, folds, jobs[0], label)
    first.calibration = replace(calibration, scales=first.calibration.scales, biases=first.calibration.biases)


def _classifier(job: Job) -> Classifying:
    assert isinstance(job.recipe, Classifying)
    return job.recipe


def _fit(job: Job, out_of_fold: Classified) -> Calibration:
    """The probabilities are calibrated already, so only what each threshold does on them is learnt."""
    task = _classifier(job).decision_rule().task
    targets = out_of_fold.targets.long()
    counts = targets.sum(0) if task.multilabel else targets.bincount(minlength=len(task.classes))
    task = task._replace(shares=(counts.double() / len(targets)).tolist())  # one fold's may lack a class
    probabilities = out_of_fold.probabilities.clamp(min=_LEAST_PROBABILITY)
    logits = probabilities.log()
    if task.multilabel:
        logits -= (1 - probabilities).clamp(min=_LEAST_PROBABILITY).log()
    return Calibration.fit(logits, out_of_fold.targets, task, rescale=False)


def _digest(jobs: Sequence[Job]) -> str:
    """Return a hash of the folds' own calibrations, which changes with their weights."""
    calibrations = [_classifier(job).calibration for job in jobs]
    content = [jobs[0].settings.model_dump()["calibrate"], *(own and asdict(own) for own in calibrations)]
    return hashlib.sha256(to_json(content).encode()).hexdigest()


def _fit_anew(run: StoredRun, folds: Sequence[StoredRun], job: Job, label: str | None) -> Calibration:
    """Predict the held-out parts again."""
    config = calibrating.config_for_own_data(run, job)
    cause = f"With these weights and settings, the ensemble of {run.folder} needs its own data to choose thresholds"
    try:
        parts = read_held_out(folds, config)
    except DataError as error:
        raise DataError(f"{cause}: {error}") from None
    if parts is None:
        raise DataError(f"{cause}, and {config.data} has changed.")
    return _fit(job, pooled([classify_held_out(part, label) for part in parts]))
