"""The one split, applied to images: making it, and finding it again at a resume and for scoring."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from treadle._recipes.core.splitting import Copies, Item, ScoringCandidate, Terms, clusters_of, split_items
from treadle._recipes.image.manifest import Content, Manifest, group_key, image_copies, name_key
from treadle._recipes.image.samples import Sample
from treadle._recipes.image.settings import FileSettings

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
    copies = _copies(samples, contents, settings)
    split = split_items(items, copies.firsts, settings, terms, copies.look_alikes)
    return [replace(s, split=name) for s, name in zip(samples, split.splits, strict=True)], split.findings


def for_scoring(
    samples: Sequence[T], contents: Contents, settings: FileSettings, redundant: Redundant[T]
) -> tuple[list[T], list[T]]:
    """The samples of one split, each with its cluster; and those that `redundant` has left out."""
    copies = _copies(samples, contents, settings).firsts
    sets = defaultdict(list)
    for sample, first in zip(samples, copies, strict=True):
        sets[first].append(sample)
    left_out = [sample for members in sets.values() if members[1:] for sample in redundant(members)]
    gone = set(left_out)
    splits = [None if sample in gone else "test" for sample in samples]
    clusters = clusters_of([_item(sample, settings) for sample in samples], copies, splits)
    return [replace(s, cluster=clusters.get(s.name)) for s in samples if s not in gone], left_out


def scoring_candidates(
    samples: Sequence[Sample], contents: Contents, manifest: Manifest, mode: str, *, is_run_data: bool
) -> list[ScoringCandidate]:
    """Return what the run knows of each sample, under any name and in any form. `mode` is the setting `copies`."""
    matches = manifest.matches(samples, contents, mode, by_name=is_run_data)
    trained_groups = manifest.trained_groups(samples)
    candidates = []
    for sample, match in zip(samples, matches, strict=True):
        copy_of = None if mode == "ignore" else match.split
        trained_group = sample.group if sample.group in trained_groups else None
        candidates.append(ScoringCandidate(sample.name, copy_of, trained_group, match.is_namesake))
    return candidates


def earlier_splits(
    samples: Sequence[Sample], contents: Contents, manifest: Manifest, data: str, mode: str
) -> dict[str, str | None]:
    """Return by name the split that each sample had in the run of `manifest`. `mode` is the setting `copies`."""
    is_run_data = manifest.is_own_data(samples, data, contents)
    if is_run_data and not manifest.entries:
        splits = {sample.name: manifest.split_by_name(sample) for sample in samples}
        return {name: split for name, split in splits.items() if split != "train"}
    matches = manifest.matches(samples, contents, mode, by_name=is_run_data)
    return {
        sample.name: manifest.split_of_exact_copy(contents[sample.name]) or match.split
        for sample, match in zip(samples, matches, strict=True)
    }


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


def _copies(samples: Sequence[Sample], contents: Contents, settings: FileSettings) -> Copies:
    return image_copies([contents[sample.name] for sample in samples], settings.copies)
