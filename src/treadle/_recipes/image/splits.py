"""The train, val and test split of an image recipe: making it for a new run, and building its data sets."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Generic, TypeVar

from treadle._migration.splits import migrate_image_splits
from treadle._recipes.core.split_names import may_name_scored_split
from treadle._recipes.core.splits import SPLIT_NAMES, shares_to_hold_out
from treadle._recipes.core.splitting import (
    Copies,
    SplitItem,
    SplitTerms,
    clusters_of,
    facts_of_earlier_run,
    split_with_copies,
    with_parents_groups,
)
from treadle._recipes.core.wording import brief_list
from treadle._recipes.image.facts import ImageFacts
from treadle._recipes.image.footage import are_frames, copies_mode, split_frames
from treadle._recipes.image.inspection import SampleInspector
from treadle._recipes.image.manifest import Manifest, file_stamps, image_copies, image_videos, manifest_facts
from treadle._recipes.image.samples import Sample, SampleDataset, fingerprint
from treadle._vision.bands import learn_ranges
from treadle._vision.files import natural_order
from treadle._vision.frame_sequences import Videos
from treadle.errors import DataError, RunError

if TYPE_CHECKING:
    from treadle._recipes.image.recipe import AnyImageRecipe

T = TypeVar("T", bound=Sample)

_GROUP_REMEDIES = {
    "group_by": "If the folders are kinds of image, give group_by=image.",
    "group": "To take another column of the table for the groups, give group=COLUMN or group=none.",
}
"""By the setting with which a recipe's user says that the groups are none."""


def with_val_in_train(listed: Sequence[T]) -> list[T]:
    """Return the samples as a cross-validation takes them: the data's own val split goes into the folds too."""
    return [replace(sample, split="train") if sample.split == "val" else sample for sample in listed]


class ImageSplitter(Generic[T]):
    """Splits the samples of the data at one path."""

    def __init__(self, recipe: AnyImageRecipe[T], inspector: SampleInspector[T], data: str) -> None:
        self.recipe = recipe
        self.inspector = inspector
        self.data = data
        remedy = next((text for key, text in _GROUP_REMEDIES.items() if hasattr(recipe.settings, key)), "")
        self.terms = SplitTerms(recipe.SAMPLES.lower(), recipe.GROUPS, recipe.MIN_GROUPS, remedy)

    @property
    def facts(self) -> ImageFacts:
        """The recipe's facts, as far as all image recipes share them."""
        return self.recipe.facts

    def list_for_training(self) -> list[T]:
        """Return the recipe's samples. Raise `DataError` if none of them is for training."""
        self.recipe._reset_training_cache()
        listed = self.recipe.list_samples(self.data)
        if self.recipe.settings.folds:
            listed = with_val_in_train(listed)
        if all(sample.split in ("val", "test") for sample in listed):
            raise DataError(f"{self.data} has no training split: all that it holds is called val or test.")
        return listed

    def find_unusable(self, listed: Sequence[T]) -> list[str]:
        """Open every sample of a new run, and note in the facts which cannot be used. Return the causes."""
        self.facts["data"] = fingerprint(listed)
        self.facts["stamps"] = file_stamps(listed)
        if self.recipe.is_new_run:  # a branch reads the files as its parent did
            self.recipe.learn_file_format(listed, self.data)
            self.recipe._follow_check_range()
        kept, problems = self.inspector.inspect(listed)
        usable = {sample.name for sample in kept}
        self.facts["skipped"] = [sample.name for sample in listed if sample.name not in usable]
        return problems

    def new_splits(self, listed: Sequence[T], *, allow_one_picture: bool = False) -> dict[str, list[T]]:
        """Split what `find_unusable` has kept, learn from the training samples, and note all that in the facts."""
        contents = self.inspector.contents
        samples = self.without_skipped(listed)
        earlier = Manifest(facts_of_earlier_run(self.recipe.settings))
        assigned = self.lone_image_splits(samples)
        if assigned is None and allow_one_picture and len({contents[sample.name].pixels for sample in samples}) == 1:
            assigned = [replace(sample, split="train") for sample in samples]
        if assigned is None:
            assigned = self._assign(samples, earlier)
        splits = self.by_split(assigned)
        self._learn_ranges(splits["train"], samples)
        self.recipe.learn_facts(splits["train"], self.data)
        self._note_splits(listed, assigned, earlier)
        self.announce(listed, splits)
        return splits

    def branch_splits(self, listed: Sequence[T]) -> dict[str, list[T]]:
        """Split other data than the stored run's for a branch of it. What was learned for the model stays as it is."""
        parent = Manifest(dict(self.facts))
        if not parent.entries:
            raise DataError(f"The parent has no record of its images, so it cannot tell them among {self.data}.")
        self.inspector.adds_findings = True
        self.inspector.refuse_or_skip(self.find_unusable(listed))
        samples = self.without_skipped(listed)
        if parent.is_cut or self.lone_image_splits(samples):
            raise DataError(
                "A lone training image is split into strips, which a branch on other data cannot keep apart."
            )
        assigned = self._assign(samples, parent)
        splits = self.by_split(assigned)
        self._note_splits(listed, assigned, parent)
        self.announce(listed, splits)
        return splits

    def _note_splits(self, listed: Sequence[T], assigned: Sequence[T], earlier: Manifest) -> None:
        facts = self.facts
        listed_splits = {sample.name: sample.split for sample in listed}
        facts["held_out"] = {
            sample.name: sample.split
            for sample in assigned
            if sample.split and sample.split not in ("train", listed_splits[sample.name])
        }
        facts["clusters"] = {sample.name: sample.cluster for sample in assigned if sample.cluster}
        facts.pop("manifest", None)  # a parent's, which too many samples would not replace
        is_branch = bool(self.recipe.settings.from_checkpoint)
        facts.update(manifest_facts(assigned, self.inspector.contents, self.data, earlier, is_branch=is_branch))

    def in_stored_splits(self, listed: Sequence[T], manifest: Manifest) -> list[T]:
        """Return the run's own samples, in the splits that it gave them."""
        samples = self.without_skipped(listed)
        migrate_image_splits(self.recipe.facts, samples, self.recipe.settings.val_share, self.recipe.settings.seed)
        if strips := self.lone_image_splits(samples):
            return strips
        if "held_out" not in self.facts:
            raise RunError("The run's run.json is damaged: it does not list the held-out samples.")
        if self.recipe.settings.folds:  # a sample that has joined the data's own test split is in no fold either
            samples = [sample for sample in samples if sample.split != "test" or manifest.entry_named(sample)]
        clusters = self.facts["clusters"]
        return [
            replace(sample, split=manifest.split_by_name(sample), cluster=clusters.get(sample.name))
            for sample in samples
        ]

    def without_skipped(self, listed: Sequence[T]) -> list[T]:
        """What was skipped at the start stays skipped, even if it has been mended: a resume needs the same samples."""
        skipped = set(self.facts["skipped"])
        return [sample for sample in listed if sample.name not in skipped]

    def lone_image_splits(self, samples: Sequence[T]) -> list[T] | None:
        """Return the parts of the only training image, if there is only one and the recipe can cut it."""
        settings = self.recipe.settings
        train = [sample for sample in samples if sample.split in (None, "train")]
        if len(train) != 1:
            return None
        if settings.folds:  # the recipe gives the fold as test, and the data's own test split is in no fold
            return self.recipe.split_lone_image(train, shares_to_hold_out({"test"}, settings))
        shares = shares_to_hold_out({sample.split for sample in samples}, settings)
        return self.recipe.split_lone_image(samples, shares)

    def with_clusters(
        self, samples: Sequence[T], split: str, *, drop_redundant: bool = True, fold_of: Sequence[T] = ()
    ) -> list[T]:
        """Return the samples of one scored split, each with its cluster, and without the recipe's redundant copies.

        If they are a fold, `fold_of` has the samples of all folds.
        """
        found = self._copies(samples)
        firsts = found.firsts
        redundant = []
        if drop_redundant:
            copy_sets = defaultdict(list)
            for sample, first in zip(samples, firsts, strict=True):
                copy_sets[first].append(sample)
            for copies in copy_sets.values():
                if len(copies) > 1:
                    redundant += self.recipe.redundant_copies(copies)
        fault = f"{split} image(s) are copies or near copies of others there, and are left out"
        self.inspector.report(fault, [sample.name for sample in redundant])

        left_out = set(redundant)
        splits = [None if sample in left_out else "test" for sample in samples]
        items = [self._item(sample) for sample in (*samples, *fold_of)]  # of the others, only the groups are read
        if videos := self._videos(samples, items[: len(samples)], found):
            names: dict[int, str] = {}
            for index, frame in videos.frames.items():
                clip = names.setdefault(frame.clip, samples[index].name)
                items[index] = items[index]._replace(group=items[index].group or clip)
        clusters = clusters_of(items, firsts, splits, is_fold=bool(fold_of))
        return [replace(sample, cluster=clusters.get(sample.name)) for sample in samples if sample not in left_out]

    def by_split(self, samples: Sequence[T]) -> dict[str, list[T]]:
        splits = {}
        for split in SPLIT_NAMES:
            if members := [sample for sample in samples if sample.split == split]:
                splits[split] = members
        if "train" not in splits:
            raise DataError(f"None of the training images of {self.data} can be used.")
        return splits

    def announce(self, listed: Sequence[T], splits: Mapping[str, Sequence[T]]) -> None:
        """Tell the user what was found, and how large each split is."""
        listed_splits = {"train", *(sample.split for sample in listed)}
        sizes = []
        for split, samples in splits.items():
            origin = "" if split in listed_splits else " (held out from train)"
            if split == "test" and (folds := self.recipe.settings.folds):
                origin = f" (fold {self.recipe.settings.fold or 1} of {folds})"
            sizes.append(f"{len(samples):,} {split}{origin}")
        text = f"Found {self.recipe.describe_facts()}. {self.recipe.SAMPLES}: {', '.join(sizes)}."
        if skipped := self.facts["skipped"]:
            text += f" {len(skipped)} unusable, skipped."
        self.recipe.say(text)
        if getattr(self.recipe.settings, "named_splits", False) and not self.recipe.settings.folds:
            self._name_doubtful_folders(listed)

    def _name_doubtful_folders(self, listed: Sequence[T]) -> None:
        """Say which folders are trained on though their names have a word such as `test`."""
        paths = {sample.source.rpartition("/")[0] for sample in listed if sample.split in (None, "train")}
        if doubtful := sorted({name for path in paths for name in path.split("/") if may_name_scored_split(name)}):
            self.recipe.say(
                f"These folders are not taken for splits, since their names may be those of subjects: "
                f"{brief_list(doubtful)}. If they are splits, give split_names=any."
            )

    def datasets(self, splits: Mapping[str, Sequence[T]]) -> dict[str, SampleDataset[T]]:
        """Build and validate the data sets. Note the lengths and fingerprints that the Trainer compares at a resume."""
        datasets = {
            split: self.recipe.make_dataset(samples, augment=split == "train") for split, samples in splits.items()
        }
        self.recipe.validate_datasets(datasets, self.data)
        self.facts["sets"] = {
            split: (len(dataset), dataset.fingerprint) for split, dataset in datasets.items() if split != "test"
        }
        return datasets

    def _assign(self, samples: Sequence[T], earlier: Manifest) -> list[T]:
        """Return every sample with its split, which is `None` if it is left out, and its cluster."""
        settings = self.recipe.settings
        has_earlier_run = settings.from_checkpoint or settings.init_from
        earlier_splits = self._earlier_splits(samples, earlier) if has_earlier_run else {}
        ordered = sorted(samples, key=lambda sample: natural_order(sample.name))  # a table's order must not matter
        items = [self._item(sample, earlier_splits.get(sample.name)) for sample in ordered]
        items = with_parents_groups(items, earlier.trained_groups(samples), settings)
        copies = self._copies(ordered)
        if are_frames(ordered):
            result = split_frames(ordered, items, copies.firsts, settings, self.terms)
        else:
            result = split_with_copies(items, copies, settings, self.terms, self._videos(ordered, items, copies))
        for finding in result.findings:
            self.recipe.add_finding(finding)
        split_of = dict(zip(ordered, result.splits, strict=True))
        assigned = [replace(sample, split=split_of[sample]) for sample in samples]

        scored: dict[T, T] = {}  # a sample finds its own copy with a cluster, since equality ignores that
        for split in ("val", "test"):
            members = [sample for sample in assigned if sample.split == split]
            fold_of = samples if settings.folds and split == "test" else ()
            scored |= {sample: sample for sample in self.with_clusters(members, split, fold_of=fold_of)}
        final = []
        for sample in assigned:
            if sample.split == "train":
                final.append(sample)
            else:
                final.append(scored.get(sample) or replace(sample, split=None))
        return final

    def _earlier_splits(self, samples: Sequence[T], earlier: Manifest) -> dict[str, str | None]:
        """Return by name the split that each sample had in the run that this one starts from."""
        contents = self.inspector.contents
        is_its_data = earlier.is_run_data(samples, self.data, contents)
        if is_its_data and not earlier.entries:
            splits = {sample.name: earlier.split_by_name(sample) for sample in samples}
            return {name: split for name, split in splits.items() if split != "train"}
        matches = earlier.matches(samples, contents, self.recipe.settings.copies, by_name=is_its_data)
        return {
            sample.name: earlier.split_of_exact_copy(contents[sample.name]) or match.split
            for sample, match in zip(samples, matches, strict=True)
        }

    def _learn_ranges(self, train: Sequence[T], samples: Sequence[T]) -> None:
        """Learn the scale of images of over 8 bits from `train` alone. `learn_file_format` came before the split."""
        facts = self.facts
        if not facts.get("ranges"):
            return
        ranges = learn_ranges(list(dict.fromkeys(sample.image for sample in train)), facts)
        if ranges != facts["ranges"]:
            facts["ranges"] = ranges
            self.recipe._reset_training_cache()
            self.inspector.inspect(samples)

    def _item(self, sample: T, earlier_split: str | None = None) -> SplitItem:
        group = None if getattr(self.recipe.settings, "group_by", None) == "image" else sample.group
        return SplitItem(sample.name, sample.split, group, sample.stratum, sample.source, earlier_split)

    def _videos(self, samples: Sequence[T], items: Sequence[SplitItem], copies: Copies) -> Videos | None:
        """Find the frames among the samples. Where groups are what a score is made of, as identities are, they tell."""
        if copies_mode(samples, self.recipe.settings.copies) != "near" or self.terms.fewest_groups > 1:
            return None
        return image_videos(items, [self.inspector.contents[sample.name] for sample in samples], copies)

    def _copies(self, samples: Sequence[T]) -> Copies:
        contents = [self.inspector.contents[sample.name] for sample in samples]
        return image_copies(contents, copies_mode(samples, self.recipe.settings.copies))
