"""The one split, applied to the data sets of a user's recipe."""

import base64
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import treadle
from treadle._recipes.core.settings import Settings
from treadle._recipes.core.splits import NAMES
from treadle._recipes.core.splitting import Item, Terms, clusters_of, copy_sets, holdout, split_items
from treadle._vision.duplicates import SKETCH_LENGTH, near_copies

_PROBES, _DIGEST_LENGTH, _MOST_REMEMBERED = 32, 6, 3_000_000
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
    """The facts that `in_splits` reads, and the findings."""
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
    facts: dict[str, Any] = {"held_out": moved, "clusters": clusters_of(items, copies, result.splits)}
    trained = [digest for digest, split in zip(digests, result.splits, strict=True) if split == "train"]
    if settings.copies != "ignore" and len(trained) <= _MOST_REMEMBERED and not is_augmented(sets["train"]):
        facts["trained"] = base64.b64encode(b"".join(trained)).decode()
    return facts, result.findings


def in_splits(sets: Mapping[str, Any], plain: Mapping[str, Any], facts: Mapping[str, Any]) -> dict[str, Any]:
    """The data sets as the run uses them. `plain` has the same without augmentation."""
    moved, clusters = facts["held_out"], facts.get("clusters", {})
    result = {}
    for split, dataset in sets.items():
        kept = [index for index in range(len(dataset)) if _name(split, index) not in moved]
        if kept:
            is_whole = len(kept) == len(dataset) and (split == "train" or not clusters)
            result[split] = dataset if is_whole else Part(dataset, kept, clusters, split)
    if held := [index for index in range(len(sets["train"])) if moved.get(_name("train", index)) == "val"]:
        result["val"] = Part(plain["train"], held, clusters, "train")
    return result


def held_out_by_index(count: int, settings: Settings) -> dict[str, str]:
    """The `held_out` of a stored run that does not list it: there the seed alone chose."""
    chosen = holdout.by_class({str(index): [None] for index in range(count)}, settings.val_share, settings.seed)
    return {_name("train", int(index)): "val" for index in chosen}


def is_augmented(dataset: Any) -> bool:
    """Whether any of a few samples depends on the random numbers. It seeds the global generators."""
    passes = []
    for seed in (1, 2):
        treadle.seed(seed)
        passes.append(_probed(dataset))
    return passes[0] != passes[1]


def has_changed(train: Any, facts: Mapping[str, Any]) -> bool:
    """Whether a few training samples, as the run uses them but without augmentation, are new to it."""
    trained = _trained(facts)
    return bool(trained) and not trained.issuperset(_probed(train))


def untrained_on(dataset: Any, facts: Mapping[str, Any]) -> Any:
    """The data set without the samples that the run was trained on."""
    if not (trained := _trained(facts)):
        return dataset
    kept = [index for index in range(len(dataset)) if digest_of(dataset[index]) not in trained]
    return dataset if len(kept) == len(dataset) else torch.utils.data.Subset(dataset, kept)


def _trained(facts: Mapping[str, Any]) -> set[bytes]:
    packed = base64.b64decode(facts.get("trained", ""))
    return {packed[start : start + _DIGEST_LENGTH] for start in range(0, len(packed), _DIGEST_LENGTH)}


def _probed(dataset: Any) -> list[bytes]:
    return [digest_of(dataset[index]) for index in range(0, len(dataset), len(dataset) // _PROBES + 1)]


def digest_of(sample: Any) -> bytes:
    digest = hashlib.sha256()
    for leaf in _leaves(sample):
        if isinstance(leaf, Tensor):
            leaf = leaf.detach().cpu().to_dense().reshape(-1).contiguous().view(torch.uint8).numpy()
        digest.update(leaf.tobytes() if hasattr(leaf, "tobytes") else repr(leaf).encode())
    return digest.digest()[:_DIGEST_LENGTH]


def _sketch(model_input: Any) -> np.ndarray:
    """Its floats, or if they are many their means over stretches. Tokens and codes have no near copies."""
    measured = [leaf for leaf in _leaves(model_input) if _is_measured(leaf)]
    arrays = [leaf if isinstance(leaf, Tensor) else torch.from_numpy(leaf.copy()) for leaf in measured]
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
