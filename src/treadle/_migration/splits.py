"""Migration of the facts on a recipe's splits.

Some runs of format 1 do not list their held-out samples, since the seed alone chose them. Making the list takes the
data, so it is added when the data is read. The choice is spelt out here, since it is format 1's whatever today's
becomes. Each function leaves the facts of today's format as they are.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol


class ListedImage(Protocol):
    """What format 1's split knew of an image. Its `stratum` is its class."""

    @property
    def name(self) -> str: ...
    @property
    def split(self) -> str | None: ...
    @property
    def group(self) -> str | None: ...
    @property
    def stratum(self) -> str | None: ...


def migrate_user_recipe_facts(facts: Mapping[str, Any]) -> dict[str, Any]:
    """Return the facts of a user's recipe. Format 1 stored nothing of the samples' contents or groups."""
    return {"stamps": None, "probes": {}, "digests": {}, "clusters": {}, "memories": [], **facts}


def migrate_user_recipe_splits(facts: dict[str, Any], sizes: Mapping[str, int], val_share: float, seed: int) -> None:
    """List the held-out samples of a user's recipe, in place. `sizes` has the lengths of what its `read` gave."""
    if "held_out" in facts:
        return
    count = 0 if "val" in sizes else sizes["train"]
    held = _held_out_groups({str(index): [None] for index in range(count)}, val_share, seed)
    facts["held_out"] = {f"train[{index}]": "val" for index in held}


def migrate_image_splits(facts: dict[str, Any], images: Sequence[ListedImage], val_share: float, seed: int) -> None:
    """Complete an image recipe's facts on its splits, in place. `images` are the run's, without the skipped ones."""
    facts.setdefault("stamps", None)
    facts.setdefault("clusters", {})
    facts.setdefault("sets", {})
    is_classify = all(image.stratum is not None for image in images)  # the other recipes always listed theirs
    if is_classify and "held_out" not in facts:
        facts["held_out"] = dict.fromkeys(_held_out_images(images, val_share, seed), "val")


def _held_out_images(images: Sequence[ListedImage], share: float, seed: int) -> list[str]:
    """Return the names of the images that `classify` held out."""
    if any(image.split == "val" for image in images):
        return []
    train = [image for image in images if image.split in (None, "train")]
    classes_of_group = defaultdict(list)
    for image in train:
        classes_of_group[image.group or image.name].append(image.stratum)
    held = set(_held_out_groups(classes_of_group, share, seed))
    return [image.name for image in train if (image.group or image.name) in held]


def _held_out_groups(classes_of_group: Mapping[str, Sequence[Hashable]], share: float, seed: int) -> list[str]:
    """Return whole groups that hold `share` of each class, and never all of one."""

    def shuffling_key(group: str) -> str:
        return hashlib.sha256(ascii((seed, group)).encode()).hexdigest()[:16]

    remaining = Counter(label for labels in classes_of_group.values() for label in labels)
    wanted = Counter({label: math.ceil(share * count - 1e-9) for label, count in remaining.items()})
    held = []
    for group in sorted(classes_of_group, key=shuffling_key):
        counts = Counter(classes_of_group[group])
        commonest, _ = counts.most_common(1)[0]
        if wanted[commonest] > 0 and all(remaining[label] > count for label, count in counts.items()):
            held.append(group)
            remaining.subtract(counts)
            wanted.subtract(counts)
    return held
