"""The images that `evaluate` scores: the run's held-out ones, or other data without the training images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from treadle._recipes.core.mixins import DataToScore
from treadle._recipes.core.recipe import restore_findings, take_findings
from treadle._recipes.core.splits import split_to_score, uses_all_folds
from treadle._recipes.core.splitting import ScoringCandidate, untrained_indices
from treadle._recipes.image.manifest import Manifest, Match
from treadle._recipes.image.samples import Sample, fingerprint
from treadle._recipes.image.splits import ImageSplitter, with_val_in_train

T = TypeVar("T", bound=Sample)


def images_to_score(splitter: ImageSplitter[T], asked_split: str | None) -> DataToScore:
    """Return one split of the splitter's data, by default the last of train, val and test."""
    recipe = splitter.recipe
    inspector = splitter.inspector
    stored_findings = take_findings(recipe)
    listed = recipe.list_samples(splitter.data)
    manifest = Manifest(splitter.facts)
    inspector.inspect_quietly(manifest.probe_samples_in(listed))
    is_run_data = manifest.is_run_data(listed, splitter.data, inspector.contents)
    knows_names = is_run_data
    is_run_data = is_run_data and not uses_all_folds(recipe.settings)
    if is_run_data and recipe.settings.folds:
        listed = with_val_in_train(listed)
    is_unchanged = is_run_data and fingerprint(listed) == splitter.facts["data"]
    inspector.adds_findings = not is_unchanged

    samples = splitter.without_skipped(listed) if knows_names else listed
    is_cut = False
    if is_run_data:
        restore_findings(recipe, stored_findings)
        is_cut = splitter.lone_image_splits(splitter.without_skipped(listed)) is not None
        samples = [sample for sample in splitter.in_stored_splits(listed, manifest) if sample.split]
        if not is_unchanged:
            recipe.say("This is the run's data, but its files have changed. Those that were held out still are.")
    split = split_to_score(asked_split, {sample.split for sample in samples}, splitter.data)
    chosen = inspector.usable([sample for sample in samples if sample.split == split], note_contents=True)

    if is_run_data and not is_cut and _are_renumbered(splitter, chosen, manifest):
        recipe.say("The run's images have changed their names. Those that it held out are found by their looks.")
        chosen = _split_by_content(splitter, listed, split, manifest) or chosen
        is_unchanged = False
    wants_training_images = is_run_data and split == "train"
    if not is_cut and not wants_training_images:
        chosen = without_training_copies(splitter, chosen, manifest, is_run_data=knows_names)
    has_stored_clusters = is_unchanged and bool(manifest.entries)
    if not has_stored_clusters:
        fold_of = samples if is_run_data and recipe.settings.folds and split == "test" else ()
        chosen = splitter.with_clusters(chosen, split or "all", drop_redundant=bool(manifest.entries), fold_of=fold_of)
    return DataToScore(split or "all", recipe.make_dataset(chosen, augment=False), is_run_data)


def without_training_copies(
    splitter: ImageSplitter[T], samples: Sequence[T], manifest: Manifest, *, is_run_data: bool
) -> list[T]:
    """Leave out the inspected samples that the run was trained on, under any name and in any form."""
    recipe = splitter.recipe
    trained_groups = manifest.trained_groups(samples)
    candidates = []
    for sample, match in zip(samples, _matches(splitter, samples, manifest, by_name=is_run_data), strict=True):
        copy_of = None if recipe.settings.copies == "ignore" else match.split
        trained_group = sample.group if sample.group in trained_groups else None
        candidates.append(ScoringCandidate(sample.name, copy_of, trained_group, match.is_namesake))
    all_folds = uses_all_folds(recipe.settings)
    kept = untrained_indices(candidates, splitter.terms, splitter.data, recipe.add_finding, all_folds=all_folds)
    return [samples[index] for index in kept]


def _are_renumbered(splitter: ImageSplitter[T], samples: Sequence[T], manifest: Manifest) -> bool:
    """Return whether most of these names of the run's now hold other pictures that it knows."""
    matches = _matches(splitter, samples, manifest, by_name=True)
    return sum(bool(match.split) and not match.is_namesake for match in matches) > len(samples) / 2


def _split_by_content(
    splitter: ImageSplitter[T], listed: Sequence[T], split: str | None, manifest: Manifest
) -> list[T]:
    """Return the samples whose pictures the run had in `split`, whatever their names."""
    samples = splitter.inspector.usable(splitter.without_skipped(listed), note_contents=True)
    matches = _matches(splitter, samples, manifest, by_name=True)
    return [
        replace(sample, split=split) for sample, match in zip(samples, matches, strict=True) if match.split == split
    ]


def _matches(splitter: ImageSplitter[T], samples: Sequence[T], manifest: Manifest, *, by_name: bool) -> list[Match]:
    return manifest.matches(samples, splitter.inspector.contents, splitter.recipe.settings.copies, by_name=by_name)
