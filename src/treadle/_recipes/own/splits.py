"""The one split, applied to the data sets of a user's recipe."""

import hashlib
import random
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import treadle
from treadle._recipes.settings import Settings
from treadle._recipes.splits import NAMES
from treadle._recipes.splitting import Item, Terms, clusters_of, copy_sets, holdout, split_items
from treadle._vision.duplicates import SKETCH_LENGTH, near_copies

_PROBES = 16
_FARTHEST = 0.02
"""Less than for images, since nothing is known of how alike unrelated samples may be."""


class Part(torch.utils.data.Subset):
    """Some samples of a data set, with the clusters that intervals are taken over."""

    def __init__(self, dataset: Any, indices: Sequence[int], clusters: Mapping[str, str], split: str) -> None:
        super().__init__(dataset, indices)
        self._clusters = clusters
        self._split = split

    def sample_group(self, index: int) -> str | None:
        return self._clusters.get(_name(self._split, self.indices[index]))


def split_facts(sets: Mapping[str, Any], settings: Settings) -> tuple[dict[str, Any], list[str]]:
    """The facts that `in_splits` reads, and the findings. No data set may augment."""
    items, digests, sketches = [], [], []
    for split in (name for name in NAMES if name in sets):
        group_of = getattr(sets[split], "sample_group", lambda index: None)
        for index in range(len(sets[split])):
            group = group_of(index)
            items.append(Item(_name(split, index), split, None if group is None else str(group)))
            sample = sets[split][index] if settings.copies != "ignore" else ()
            digests.append(digest_of(sample))
            sketches.append(_sketch(sample[0] if isinstance(sample, (tuple, list)) and sample else sample))

    def near_pairs(indices: Sequence[int]) -> list[tuple[int, int]]:
        vectors = np.stack([sketches[index] for index in indices])
        spreads = vectors.std(0)
        return near_copies(vectors[:, spreads > 0] / spreads[spreads > 0], _FARTHEST) if spreads.any() else []

    copies = copy_sets(digests, near_pairs, settings.copies)
    result = split_items(items, copies, settings, Terms())
    moved = {item.name: split for item, split in zip(items, result.splits, strict=True) if split != item.split}
    return {"held_out": moved, "clusters": clusters_of(items, copies, result.splits)}, result.findings


def in_splits(sets: Mapping[str, Any], plain_train: Any, facts: Mapping[str, Any]) -> dict[str, Any]:
    """The data sets as the run uses them. `plain_train` is `train` without its augmentation."""
    moved, clusters = facts["held_out"], facts.get("clusters", {})
    result = {}
    for split, dataset in sets.items():
        kept = [index for index in range(len(dataset)) if _name(split, index) not in moved]
        if kept:
            is_whole = len(kept) == len(dataset) and (split == "train" or not clusters)
            result[split] = dataset if is_whole else Part(dataset, kept, clusters, split)
    if held := [index for index in range(len(plain_train)) if moved.get(_name("train", index)) == "val"]:
        result["val"] = Part(plain_train, held, clusters, "train")
    return result


def held_out_by_index(count: int, settings: Settings) -> dict[str, str]:
    """The `held_out` of a stored run that does not list it: there the seed alone chose."""
    chosen = holdout.by_class({str(index): [None] for index in range(count)}, settings.val_share, settings.seed)
    return {_name("train", int(index)): "val" for index in chosen}


def is_augmented(dataset: Any) -> bool:
    """Whether any of a few samples depends on the random numbers."""
    states = random.getstate(), np.random.get_state()
    passes = []
    with torch.random.fork_rng(devices=[]):
        for seed in (1, 2):
            treadle.seed(seed)
            passes.append([digest_of(dataset[index]) for index in range(0, len(dataset), len(dataset) // _PROBES + 1)])
    random.setstate(states[0])
    np.random.set_state(states[1])
    return passes[0] != passes[1]


def digest_of(sample: Any) -> Hashable:
    digest = hashlib.sha256()
    for leaf in _leaves(sample):
        if isinstance(leaf, Tensor):
            leaf = leaf.detach().cpu().to_dense().reshape(-1).contiguous().view(torch.uint8).numpy()
        digest.update(leaf.tobytes() if hasattr(leaf, "tobytes") else repr(leaf).encode())
    return digest.digest()[:12]


def _sketch(model_input: Any) -> np.ndarray:
    """Its floats, or if they are many their means over stretches. Tokens and codes have no near copies."""
    arrays = [
        leaf if isinstance(leaf, Tensor) else torch.from_numpy(leaf.copy())
        for leaf in _leaves(model_input)
        if _is_measured(leaf)
    ]
    if not arrays:
        return np.zeros(SKETCH_LENGTH, np.float32)
    values = torch.cat([array.detach().cpu().float().reshape(-1) for array in arrays]).nan_to_num(0, 0, 0)
    if len(values) > SKETCH_LENGTH:
        values = torch.nn.functional.adaptive_avg_pool1d(values[None], SKETCH_LENGTH)[0]
    return np.pad(values.numpy(), (0, SKETCH_LENGTH - len(values)))


def _is_measured(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return leaf.layout == torch.strided and (leaf.is_floating_point() or leaf.dtype == torch.uint8)
    return isinstance(leaf, np.ndarray) and leaf.dtype in (np.float32, np.float64, np.uint8)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (Mapping, tuple, list)):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(part)
    else:
        yield value


def _name(split: str, index: int) -> str:
    return f"{split}[{index}]"
