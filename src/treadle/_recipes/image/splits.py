"""The one split, applied to images: making it, and finding it again at a resume and for scoring."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from treadle._recipes.core.splitting import Item, Terms, clusters_of, copy_sets, split_items
from treadle._recipes.image.manifest import Content, Manifest, group_key, name_key
from treadle._recipes.image.samples import Sample
from treadle._recipes.image.settings import FileSettings
from treadle._vision.duplicates import near_copy_images

T = TypeVar("T", bound=Sample)
Contents = Mapping[str, Content]
"""By the samples' names."""
Redundant = Callable[[Sequence[T]], list[T]]
"""Given copies of one picture within a scored split, those that must not be scored."""


def new_split(
    samples: Sequence[T], contents: Contents, settings: FileSettings, terms: Terms, earlier: Mapping[str, str | None]
) -> tuple[list[T], list[str]]:
    """Every sample with its split, or `None` if it is left out; and the findings."""
    items = [_item(sample, settings, earlier.get(sample.name)) for sample in samples]
    split = split_items(items, _copies(samples, contents, settings), settings, terms)
    return [replace(s, split=name) for s, name in zip(samples, split.splits, strict=True)], split.findings


def for_scoring(
    samples: Sequence[T], contents: Contents, settings: FileSettings, redundant: Redundant[T]
) -> tuple[list[T], list[T]]:
    """The samples of one split, each with its cluster; and those that `redundant` has left out."""
    copies = _copies(samples, contents, settings)
    sets = defaultdict(list)
    for sample, first in zip(samples, copies, strict=True):
        sets[first].append(sample)
    left_out = [sample for members in sets.values() if members[1:] for sample in redundant(members)]
    gone = set(left_out)
    splits = [None if sample in gone else "test" for sample in samples]
    clusters = clusters_of([_item(sample, settings) for sample in samples], copies, splits)
    return [replace(s, cluster=clusters.get(s.name)) for s in samples if s not in gone], left_out


def training_copies(samples: Sequence[T], contents: Contents, manifest: Manifest, copies: str) -> list[T]:
    """Those that the run was trained on, under any name and in any form."""
    if copies == "ignore":
        return []
    entries = [manifest.entry_with(contents[sample.name]) for sample in samples]
    found = [s for s, entry in zip(samples, entries, strict=True) if entry and entry.split == "train"]
    unknown = [s for s, entry in zip(samples, entries, strict=True) if not entry] if copies == "near" else []
    is_near = manifest.near_training([contents[sample.name] for sample in unknown])
    return found + [sample for sample, near in zip(unknown, is_near, strict=True) if near]


def earlier_splits(samples: Sequence[T], contents: Contents, manifest: Manifest, data: str) -> dict[str, str | None]:
    """By name, the split that each sample had in the run of `manifest`."""
    is_own = manifest.is_own_data(samples, data, contents)
    found: dict[str, str | None] = {}
    for sample in samples:
        entry = manifest.entry_with(contents[sample.name]) or (manifest.entry_named(sample) if is_own else None)
        if entry:
            found[sample.name] = entry.split
        elif is_own and not manifest.entries and (split := manifest.split_by_name(sample)) != "train":
            found[sample.name] = split
    return found


def with_stand_ins(samples: Sequence[T], lost: Collection[str], manifest: Manifest, split: str) -> list[T]:
    """A split's samples in their first order, with a survivor in the place of each that is lost or gone.

    A resume needs data sets of the same length. The survivor is of the same group, where one of that is left.
    """
    present = [sample for sample in samples if sample.split == split]
    places = [(name_key(sample), group_key(sample)) for sample in present]
    if manifest.entries:
        places = [(entry.name, entry.group) for entry in manifest.entries if entry.split == split]
    survivors = {name_key(sample): sample for sample in present if sample.name not in lost}
    of_group = {group_key(sample): sample for sample in survivors.values() if sample.group}
    filled: list[T] = []
    for name, group in places if survivors else ():
        neighbour = filled[-1] if filled else next(iter(survivors.values()))
        filled.append(survivors.get(name) or of_group.get(group) or neighbour)
    return filled


def _item(sample: Sample, settings: FileSettings, earlier_split: str | None = None) -> Item:
    group = None if getattr(settings, "group_by", None) == "image" else sample.group
    return Item(sample.name, sample.split, group, sample.stratum, sample.source, earlier_split)


def _copies(samples: Sequence[Sample], contents: Contents, settings: FileSettings) -> list[int]:
    found = [contents[sample.name] for sample in samples]

    def near_pairs(indices: Sequence[int]) -> list[tuple[int, int]]:
        return near_copy_images([found[index].appearance for index in indices])

    return copy_sets([content.pixels for content in found], near_pairs, settings.copies)
