"""The data sets of an image run that resumes: those that it began with, or stand-ins for files that have gone bad."""

from collections.abc import Collection, Mapping, Sequence
from itertools import cycle, islice
from typing import NamedTuple, TypeVar

from treadle._recipes.core.wording import brief_list
from treadle._recipes.image.evaluating import without_training_copies
from treadle._recipes.image.manifest import Manifest, file_stamps, group_key, name_key
from treadle._recipes.image.samples import Sample, SampleDataset, fingerprint
from treadle._recipes.image.splits import ImageSplitter
from treadle.errors import DataError

T = TypeVar("T", bound=Sample)


class _Damage(NamedTuple):
    """What has become of a run's samples since it began."""

    lost: set[str]
    """The names of those that have gone bad or been replaced."""
    gone_count: int
    """How many are no longer listed."""
    problems: list[str]


def resumed_datasets(splitter: ImageSplitter[T], listed: Sequence[T]) -> dict[str, SampleDataset[T]]:
    """Return the data sets that the run began with. Other data gets another fingerprint, which the Trainer refuses."""
    recipe = splitter.recipe
    manifest = Manifest(splitter.facts)
    samples = splitter.in_stored_splits(listed, manifest)
    splits = splitter.by_split(samples)
    has_new_samples = bool(manifest.entries) and any(
        not manifest.entry_named(sample) for sample in samples if sample.split != "test"
    )
    is_touched = file_stamps(listed) != splitter.facts["stamps"]
    damage = _Damage(lost=set(), gone_count=0, problems=[])
    if is_touched and not has_new_samples and (manifest.entries or recipe.settings.skip_bad):
        used = [sample for sample in samples if sample.split]
        damage = _find_damage(splitter, used, manifest)
        if damage.problems:
            _refuse_or_skip(splitter, damage, len(used))
        if test := [sample for sample in splits.pop("test", ()) if sample.name not in damage.lost]:
            splits["test"] = without_training_copies(splitter, test, manifest, is_run_data=True)
    if not is_touched:  # frames are cached now, since out of order each is decoded from the key frame before it
        splitter.inspector.inspect_quietly([sample for sample in samples if sample.frame_kind and sample.split])
    splitter.announce(listed, splits)
    if not damage.problems:
        splitter.facts["data"] = fingerprint(listed)
        return splitter.datasets(splits)

    stand_ins = {split: _with_stand_ins(samples, damage.lost, manifest, split) for split in ("train", "val")}
    return _as_at_the_start(splitter, splits, stand_ins)


def _find_damage(splitter: ImageSplitter[T], samples: Sequence[T], manifest: Manifest) -> _Damage:
    kept, problems = splitter.inspector.inspect(samples)
    names = {sample.name for sample in samples}
    lost = names - {sample.name for sample in kept}
    is_cut = len(names) < len(samples)  # the manifest has the whole image, and these are strips
    if not is_cut:
        for sample in kept:
            entry = manifest.entry_named(sample)
            if entry and entry.is_replaced_by(splitter.inspector.contents[sample.name]):
                lost.add(sample.name)
                problems.append(f"{sample.image} has another image or other labels than when the run began.")
    present = set(map(name_key, samples))
    gone_count = sum(bool(entry.split) and entry.name not in present for entry in manifest.entries)
    if gone_count:
        problems.append(f"{gone_count:,} of the run's {splitter.terms.samples} are no longer there.")
    return _Damage(lost, gone_count, problems)


def _refuse_or_skip(splitter: ImageSplitter[T], damage: _Damage, listed_count: int) -> None:
    """Raise a `DataError`, unless `skip_bad` is set and most of the data is left. Then add a finding."""
    recipe = splitter.recipe
    problems = splitter.inspector.shortened(damage.problems)
    count = len(damage.lost) + damage.gone_count
    is_most = count > (listed_count + damage.gone_count) / 2
    if is_most or not recipe.settings.skip_bad:
        remedy = "" if is_most else ", go on without them by giving this command skip_bad=true"
        raise DataError(
            f"{problems}\nThis is not the data that the run was started with. Put that back{remedy}, "
            "or go on with the data as it is in a branch, with from_checkpoint=RUN and another --out."
        )
    recipe.say(problems)
    names = f": {brief_list(sorted(damage.lost))}" if damage.lost else ""
    recipe.add_finding(
        f"{count:,} {splitter.terms.samples} went bad or missing during the run, and were skipped from "
        f"then on{names}. In train and val, others of the split count twice."
    )


def _with_stand_ins(samples: Sequence[T], lost: Collection[str], manifest: Manifest, split: str) -> list[T]:
    """Return a split's samples in their first order, with a survivor in the place of each that is lost or gone.

    A resume needs data sets of the same length. The survivor is of the same group, where one of that is left.
    """
    present = [sample for sample in samples if sample.split == split]
    survivors = {name_key(sample): sample for sample in present if sample.name not in lost}
    if not survivors:
        return []
    if manifest.entries:
        slots = [(entry.name, entry.group) for entry in manifest.entries if entry.split == split]
    else:
        slots = [(name_key(sample), group_key(sample)) for sample in present]
    survivor_of_group = {group_key(sample): sample for sample in survivors.values() if sample.group}
    filled = []
    previous = next(iter(survivors.values()))
    for name, group in slots:
        previous = survivors.get(name) or survivor_of_group.get(group) or previous
        filled.append(previous)
    return filled


def _as_at_the_start(
    splitter: ImageSplitter[T], splits: Mapping[str, list[T]], stand_ins: Mapping[str, list[T]]
) -> dict[str, SampleDataset[T]]:
    """Return data sets of the stand-ins, with the lengths and fingerprints that the Trainer expects."""
    facts = splitter.facts
    if not facts["sets"]:
        splitter.datasets(splits)  # which notes them
    at_start = facts["sets"]
    if not all(stand_ins.values()):
        raise DataError(
            f"None of the run's training images, or none of its validation images, is left in {splitter.data}."
        )
    datasets = splitter.datasets({**splits, **stand_ins})
    for split, (length, first_fingerprint) in at_start.items():
        dataset = datasets[split]
        dataset.samples = list(islice(cycle(dataset.samples), length))  # of crops there may be fewer
        dataset.fingerprint = first_fingerprint
    facts["sets"] = at_start
    return datasets
