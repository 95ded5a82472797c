"""The train, val and test split, applied to the data sets of a user's recipe."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset

import treadle
from treadle._recipes.core import dataset_memory
from treadle._recipes.core.dataset_facts import DatasetFacts
from treadle._recipes.core.dataset_memory import SampleContent, content_of_sample, digest_of, group_of_sample
from treadle._recipes.core.recipe import SizedDataset
from treadle._recipes.core.settings import Settings
from treadle._recipes.core.splits import SPLIT_NAMES
from treadle._recipes.core.splitting import (
    Copies,
    ScoringCandidate,
    SplitItem,
    SplitTerms,
    clusters_of,
    facts_of_earlier_run,
    find_copies,
    split_with_copies,
    with_parents_groups,
)
from treadle._vision.neighbours import NearCopies, near_copies

Datasets = Mapping[str, SizedDataset]
"""By their split."""

_PROBES = 32
_MIN_SAMPLES_PER_CLASS = 10
"""On average. Whole numbers with more values than that allows are taken for counts, and not for classes."""
_MAX_DISTANCE = 0.02
"""Between near copies. It is less than for images, since nothing is known of how alike unrelated samples may be."""


class Part(Subset):
    """Some samples of a data set, with the clusters that intervals are taken over."""

    def __init__(self, dataset: SizedDataset, indices: Sequence[int], clusters: Mapping[str, str], split: str) -> None:
        super().__init__(cast(Dataset, dataset), indices)
        self._clusters = clusters
        self._split = split

    def sample_group(self, index: int) -> str | None:
        return self._clusters.get(_name(self._split, self.indices[index]))


class TrainAndVal(ConcatDataset):
    """The data's own train and val splits as one data set, from which folds are cut."""

    def __init__(self, train: SizedDataset, val: SizedDataset) -> None:
        super().__init__([cast(Dataset, train), cast(Dataset, val)])
        self.train = train
        self.val = val
        self.fingerprint = [getattr(dataset, "fingerprint", None) for dataset in (train, val)]

    def sample_name(self, index: int) -> str:
        split, dataset, index = self._place(index)
        return str(dataset.sample_name(index)) if hasattr(dataset, "sample_name") else _name(split, index)

    def sample_group(self, index: int) -> str | None:
        _, dataset, index = self._place(index)
        return group_of_sample(dataset, index)

    def _place(self, index: int) -> tuple[str, SizedDataset, int]:
        if index < len(self.train):
            return "train", self.train, index
        return "val", self.val, index - len(self.train)


def split_facts(datasets: Datasets, settings: Settings) -> tuple[DatasetFacts, list[str]]:
    """Split the samples. Return the facts that the other functions here read, and the findings."""
    steady = [split for split in SPLIT_NAMES if split in datasets and not is_augmented(datasets[split])]
    facts: DatasetFacts = {"probes": {split: _probe_digest(datasets[split]) for split in steady}, "digests": {}}
    items = []
    contents: list[SampleContent] = []
    for split in sorted(datasets, key=SPLIT_NAMES.index):
        dataset = datasets[split]
        items += [
            SplitItem(_name(split, index), split, group_of_sample(dataset, index)) for index in range(len(dataset))
        ]
        if settings.copies != "ignore":
            # Every process must draw the same. Splits that draw their samples at random must not all draw the same.
            treadle.seed(settings.seed if split in steady else settings.seed + SPLIT_NAMES.index(split))
            split_contents = _contents(dataset)
            contents += split_contents
            if split in steady:
                facts["digests"][split] = _joined([content.digest for content in split_contents])

    if settings.folds:
        classes = _classes(datasets["train"])
        items[: len(classes)] = [item._replace(stratum=label) for item, label in zip(items, classes, strict=False)]

    earlier = facts_of_earlier_run(settings).get("memories", [])
    if earlier:
        items = _with_earlier_splits(items, contents or _all_contents(datasets), earlier, settings.copies)
        trained_groups = dataset_memory.trained_groups_among({item.group for item in items if item.group}, earlier)
        items = with_parents_groups(items, trained_groups, settings)
    copies = _copies(contents, settings.copies) if contents else Copies(list(range(len(items))))
    result = split_with_copies(items, copies, settings, SplitTerms())

    placed = list(zip(items, result.splits, strict=True))
    facts["held_out"] = {item.name: split for item, split in placed if split != item.split}
    facts["clusters"] = clusters_of(items, copies.firsts, result.splits, is_fold=bool(settings.folds))
    remembered = []
    for (item, new_split), content in zip(placed, contents, strict=False):  # there are no contents with copies=ignore
        if new_split and item.split in steady:
            remembered.append((new_split, content))
    trained_groups = {item.group for item, split in placed if item.group and split == "train"}
    facts["memories"] = dataset_memory.new_memories(remembered, trained_groups, earlier)
    return facts, result.findings


def can_tell_trained_samples(parent: DatasetFacts, branch: DatasetFacts, datasets: Datasets) -> bool:
    """Return whether a branch's scored samples are known not to be its parent's training samples.

    They are if the parent remembers those, or if the branch is scored on the very sets that the parent was.
    """
    memories = parent.get("memories")
    if memories and dataset_memory.trained_count(memories[0]):
        return True
    scored = datasets.keys() - {"train"}
    digests = parent.get("digests", {})
    return "val" in scored and all(
        split in digests and digests[split] == branch["digests"].get(split) for split in scored
    )


def in_splits(datasets: Datasets, plain: Datasets, facts: DatasetFacts) -> dict[str, SizedDataset]:
    """Return the data sets as the run uses them. `plain` has the same without augmentation."""
    moved = facts["held_out"]
    clusters = facts["clusters"]
    result = {}
    for split, dataset in datasets.items():
        kept = [index for index in range(len(dataset)) if _name(split, index) not in moved]
        if kept:
            is_whole = len(kept) == len(dataset) and (split == "train" or not clusters)
            result[split] = dataset if is_whole else Part(dataset, kept, clusters, split)
    for split in ("val", "test"):
        if held := [index for index in range(len(datasets["train"])) if moved.get(_name("train", index)) == split]:
            result[split] = Part(plain["train"], held, clusters, "train")
    return result


def is_augmented(dataset: SizedDataset) -> bool:
    """Return whether any of a few samples depends on the random numbers. It seeds the global generators."""
    digests = []
    for seed in (1, 2):
        treadle.seed(seed)
        digests.append(_probe_digest(dataset))
    return digests[0] != digests[1]


def has_changed(plain: Datasets, facts: DatasetFacts, seed: int, *, in_full: bool) -> bool:
    """Return whether a sample differs from the one that the run had in its place. It seeds the global generators.

    Args:
        plain: the data sets as `read` gives them, without augmentation. They have the splits that they had then.
        facts: those of the run.
        seed: the run's.
        in_full: compare every sample, and not just a few.
    """
    for split, stored in facts["probes"].items():
        treadle.seed(1)
        if _probe_digest(plain[split]) != stored:
            return True
    if not in_full:
        return False
    for split, stored in facts["digests"].items():
        treadle.seed(seed)
        if _joined([digest_of(plain[split][index]) for index in range(len(plain[split]))]) != stored:
            return True
    return False


def scoring_candidates(dataset: SizedDataset, split: str, facts: DatasetFacts, mode: str) -> list[ScoringCandidate]:
    """Return what the run knows of each sample of other data. `mode` is the setting `copies`."""
    memories = facts["memories"]
    splits: list[str | None] = [None] * len(dataset)
    if memories and mode != "ignore":
        splits = dataset_memory.known_splits(_contents(dataset), memories, mode)
    groups = [group_of_sample(dataset, index) for index in range(len(dataset))]
    trained_groups = dataset_memory.trained_groups_among({group for group in groups if group}, memories)
    return [
        ScoringCandidate(_name(split, index), copy_of, group if group in trained_groups else None)
        for index, (copy_of, group) in enumerate(zip(splits, groups, strict=True))
    ]


def _classes(dataset: SizedDataset) -> list[int]:
    """Return each sample's class if the samples are pairs of an input and one of a few whole numbers, or else none."""
    labels = []
    for index in range(len(dataset)):
        match dataset[index]:
            case (_, int() as label):
                labels.append(label)
            case (_, Tensor() | np.ndarray() | np.generic() as target) if _is_one_whole_number(target):
                labels.append(int(target.item()))
            case _:
                return []
    return labels if len(set(labels)) * _MIN_SAMPLES_PER_CLASS <= len(labels) else []


def _is_one_whole_number(target: Tensor | np.ndarray | np.generic) -> bool:
    number = target.item() if math.prod(target.shape) == 1 else None
    return isinstance(number, (int, float)) and float(number).is_integer()


def _with_earlier_splits(
    items: Sequence[SplitItem], contents: Sequence[SampleContent], earlier: Sequence[dataset_memory.Memory], mode: str
) -> list[SplitItem]:
    """Give each item the split that it had. One that was a test sample stays out of training, in val."""
    splits = dataset_memory.known_splits(contents, earlier, mode)
    return [
        item._replace(earlier_split="val" if split == "test" else split)
        for item, split in zip(items, splits, strict=True)
    ]


def _copies(contents: Sequence[SampleContent], mode: str) -> Copies:
    def find_near(indices: Sequence[int]) -> NearCopies:
        vectors = np.stack([contents[index].sketch for index in indices])
        spreads = vectors.std(0)
        if not spreads.any():
            return NearCopies([])
        return near_copies(vectors[:, spreads > 0] / spreads[spreads > 0], _MAX_DISTANCE)

    return find_copies([content.digest for content in contents], find_near, mode)


def _contents(dataset: SizedDataset) -> list[SampleContent]:
    return [content_of_sample(dataset[index]) for index in range(len(dataset))]


def _all_contents(datasets: Datasets) -> list[SampleContent]:
    return [content for split in sorted(datasets, key=SPLIT_NAMES.index) for content in _contents(datasets[split])]


def _probe_digest(dataset: SizedDataset) -> str:
    """Return a digest of a few samples, from all over the data set."""
    return _joined([digest_of(dataset[index]) for index in range(0, len(dataset), len(dataset) // _PROBES + 1)])


def _joined(digests: Sequence[bytes]) -> str:
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def _name(split: str, index: int) -> str:
    return f"{split}[{index}]"
