"""The way from a user's image files to data sets, which is the same for every image recipe."""

import math
import statistics
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from PIL.Image import Image
from safetensors import safe_open
from torch import Tensor, nn

import treadle
from treadle._formats.tables import text_encoding
from treadle._logging.terminal import score_table
from treadle._recipes.core.destinations import check_picture
from treadle._recipes.core.mixins import (
    Batching,
    CustomSplits,
    DataToScore,
    Exporting,
    FineTuning,
    Monitoring,
    Predicting,
    Reporting,
)
from treadle._recipes.core.recipe import Recipe
from treadle._recipes.core.splits import NAMES, split_to_score
from treadle._recipes.core.splitting import Terms, facts_of_earlier_run, set_findings_aside, untrained_indices
from treadle._recipes.core.wording import few
from treadle._recipes.image import splits as image_splits
from treadle._recipes.image.manifest import Content, Manifest, content_of, file_stamps, manifest_facts, name_key
from treadle._recipes.image.samples import Sample, Samples, Say, fingerprint
from treadle._recipes.image.settings import FileSettings
from treadle._vision.bands import learn_ranges
from treadle._vision.cache import ImageCache, LastImageCache, try_each
from treadle._vision.decoding import upright_size
from treadle._vision.networks import ImageNetwork, named_as
from treadle._vision.sheet import Colour, contact_sheet, save_picture, tail
from treadle.errors import DataError, SettingError

S = TypeVar("S", bound=FileSettings)
T = TypeVar("T", bound=Sample)

_SHOWN, _PICTURED, _IN_A_BATCH, _ONE_PASS_MB = 10, 24, 128, 512
_REMEDY = "Mend or remove those files, or pass skip_bad=true to go on without them."
_NO_GROUPS = {
    "group_by": "If the folders are kinds of image, give group_by=image.",
    "group": "To take another column of the table for the groups, give group=COLUMN or group=none.",
}


class ImageRecipe(
    Recipe, CustomSplits, Batching, FineTuning, Monitoring, Reporting, Exporting, Predicting, Generic[S, T]
):
    Settings: ClassVar[type[FileSettings]] = FileSettings
    settings: S

    HEADLINE: ClassVar[Sequence[str]] = ()
    """The scores to show beside the baselines."""
    SAMPLES: ClassVar[str] = "Images"
    """What its samples are called."""
    GROUPS: ClassVar[str] = "groups"
    """What the groups are called that a split keeps whole."""
    FEWEST_GROUPS: ClassVar[int] = 1
    """How many of them a held-out split needs."""

    def __init__(self, settings: S, facts: Mapping[str, Any] | None = None, say: Say = print) -> None:
        super().__init__(settings, facts, say)
        self.cache = ImageCache(min(settings.cache_mb, _ONE_PASS_MB))  # enough, until there is training to do
        self.is_own_data = True
        self._most_shown: int | None = _SHOWN
        self._contents: dict[str, Content] = {}
        self._keeps_findings = facts is None  # a stored run has those of its data
        if facts is None:
            self.facts["shrinking"] = "linear"
        self._follow_check_range()

    @abstractmethod
    def listing(self, data: str) -> list[T]: ...

    def prepare(self, listed: Sequence[T], data: str) -> None:
        """Learn the facts that it takes to open the files."""

    @abstractmethod
    def open(self, sample: T) -> np.ndarray:
        """Its image, through the cache. Raise a `DataError` if the sample cannot be used."""

    def label_content(self, sample: T) -> bytes:
        """All of its labels, by which a resume notices that they were replaced."""
        return ascii(sample.mark()).encode()

    def split_lone_image(self, samples: Sequence[T]) -> list[T] | None:
        """Every sample in a split, where there is one training image and it can be cut."""
        return None

    def redundant_copies(self, copies: Sequence[T]) -> list[T]:
        """Of copies of one picture within a scored split, those that would flatter the score."""
        return []

    @abstractmethod
    def learn(self, train: Sequence[T], data: str) -> None:
        """Learn the other facts."""

    @abstractmethod
    def found(self) -> str:
        """The facts in a few words."""

    @abstractmethod
    def dataset(self, samples: Sequence[T], *, augment: bool) -> Samples[T]: ...

    @abstractmethod
    def balance(self, splits: Mapping[str, Sequence[T]]) -> str:
        """A table of how much each split has of each class or joint."""

    @abstractmethod
    def drawn(self, sample: T, item: Any) -> tuple[np.ndarray, str | None]:
        """A data set's item with its labels drawn, and a caption if its name will not do."""

    def vet(self, sets: Mapping[str, Any], data: str) -> None:
        """Refuse data sets, or settings, that cannot be trained with."""

    @abstractmethod
    def build_model(self, *, pretrained: bool) -> nn.Module:
        """Build the model from the settings and the facts, with or without its backbone's pretrained weights."""

    def model(self) -> nn.Module:
        return self.build_model(pretrained=False)

    def pretrained_model(self) -> nn.Module:
        return self.build_model(pretrained=True)

    def headline(self) -> Sequence[str]:
        return self.HEADLINE

    def head(self, model: nn.Module) -> nn.Module:
        assert isinstance(model, ImageNetwork)
        return model.head()

    def load_initial(self, trainer: treadle.Trainer, source: Path) -> None:
        assert isinstance(trainer.model, ImageNetwork)
        try:
            super().load_initial(trainer, source)
        except SettingError:  # not a run's weights, but the bare network's
            bare = trainer.model.bare()
            if source.is_file():
                with safe_open(source, "pt") as file:
                    bare = named_as(bare, file.keys())
            super().load_initial(treadle.Trainer(bare, device=trainer.device), source)

    def size_of(self, sample: T) -> tuple[int, int]:
        return upright_size(sample.image) if isinstance(sample.image, Path) else sample.image.shape[1::-1]

    def colours(self) -> Mapping[str, Colour]:
        return {}

    def read(self, path: Path) -> dict[str, Any]:
        data = str(path)
        with text_encoding(self.settings.encoding):
            listed = self._to_train_on(data)
            if not self.is_new_run:
                return self._stored_datasets(listed, data)
            self._refuse(self._sift(listed, data))
            return self._datasets(self._new_splits(listed, data), data)

    def read_to_score(self, path: Path, split: str | None) -> DataToScore:
        data = str(path)
        restore_findings = set_findings_aside(self)
        with text_encoding(self.settings.encoding):
            listed = samples = self.listing(data)
        manifest = Manifest(self.facts)
        try_each(self._inspect, manifest.witnesses_in(samples))
        self.is_own_data = manifest.is_own_data(samples, data, self._contents)
        is_unchanged = self.is_own_data and fingerprint(samples) == self.facts["data"]
        self._keeps_findings = not is_unchanged
        is_cut = self.is_own_data and self._lone_image_splits(self._unskipped(samples)) is not None
        if self.is_own_data:
            restore_findings()
            samples = [sample for sample in self._in_stored_splits(samples, manifest) if sample.split]
            if not is_unchanged:
                self.say("This is the run's data, but its files have changed. Those that were held out still are.")
        split = split_to_score(split, {sample.split for sample in samples}, data)
        chosen, problems = self._opened([sample for sample in samples if sample.split == split], inspect=True)
        self._refuse(problems)
        if self.is_own_data and not is_cut and self._are_renumbered(chosen, manifest):
            self.say("The run's images have changed their names. Those that it held out are found by their looks.")
            chosen = self._by_content(listed, split, manifest) or chosen
            is_unchanged = False
        if not (is_cut or (self.is_own_data and split == "train")):
            chosen = self._without_training_copies(chosen, manifest, data)
        if not (is_unchanged and manifest.entries):
            chosen = self._clustered(chosen, split or "all", may_leave_out=bool(manifest.entries))
        return DataToScore(split or "all", self.dataset(chosen, augment=False), self.is_own_data)

    def check(self, path: Path, out: Path | None) -> None:
        data = str(path)
        self._most_shown = None
        with text_encoding(self.settings.encoding):
            listed = self._to_train_on(data)
            problems = self._sift(listed, data)
            self._report_unusable(problems)
            splits = self._new_splits(listed, data, to_look_at=True)
        train = self._datasets(splits, data)["train"]
        self.say(_sizes(try_each(self.size_of, {s.source: s for own in splits.values() for s in own}.values())))
        self.say(f"\n{self.balance(splits)}\n")
        self.model()  # refuses one that cannot be built
        treadle.seed(self.settings.seed)
        shown = np.linspace(0, len(train) - 1, _PICTURED).round().astype(int).tolist()
        sheet = self._sheet([train.samples[index] for index in shown], [train[index] for index in shown])
        save_picture(sheet, out := check_picture(data, out))
        self.say(f"Training samples, as the model will see them: {out}")
        if problems and not self.settings.skip_bad:
            raise DataError(f"{len(problems)} problem(s) would stop training. {_REMEDY}")
        if "val" in splits:
            self.say("Nothing would stop training.")
        else:
            self.say("The data is sound, but it holds only one picture. Training needs more.")

    def draw_batch(self, dataset: Any, indices: Sequence[int], batch: Any) -> Image:
        samples = [dataset.samples[index] for index in indices[:_IN_A_BATCH]]
        return self._sheet(samples, [_row(batch, place) for place in range(len(samples))])

    def usable(self, samples: Sequence[T]) -> list[T]:
        """Open every sample to predict. One that cannot be used is an error, unless the user has asked to skip such."""
        self.cache = LastImageCache()  # so that memory stays flat
        kept, problems = self._opened(samples)
        self._refuse(problems)
        return kept

    def report(self, what: str, items: Sequence[str]) -> None:
        """Name the files that have a fault, and keep that as a finding."""
        if items:
            self.say(f"{len(items):,} {what}:\n{self._some([f'  {item}' for item in items])}")
            if self._keeps_findings:
                self.add_finding(
                    f"{len(items):,} {what}: {'; '.join(items[:3])}{'; ...' if items[3:] else ''}", show=False
                )

    def _sheet(self, samples: Sequence[T], items: Sequence[Any]) -> Image:
        drawn = list(map(self.drawn, samples, items))
        captions = [own or tail(sample.name, 30) for sample, (_, own) in zip(samples, drawn, strict=True)]
        return contact_sheet([picture for picture, _ in drawn], captions, side=256, key=self.colours())

    def _some(self, lines: Sequence[str]) -> str:
        shown = lines[: self._most_shown]
        return "\n".join([*shown, *["... `treadle check` lists them all."] * (len(shown) < len(lines))])

    def _inspect(self, sample: T) -> None:
        self._contents[sample.name] = content_of(sample, self.open(sample), self.label_content(sample))

    def _opened(self, samples: Sequence[T], *, inspect: bool = False) -> tuple[list[T], list[str]]:
        """Those that can be used, and what is wrong with the others. `inspect` also notes their contents."""
        outcomes = try_each(self._inspect if inspect else lambda sample: self.open(sample).shape, samples)
        problems = list(dict.fromkeys(str(each) for each in outcomes if isinstance(each, DataError)))
        kept = [sample for sample, each in zip(samples, outcomes, strict=True) if not isinstance(each, DataError)]
        if problems and not kept:
            raise DataError(f"{self._some(problems)}\nNone of the images can be used.")
        return kept, problems

    def _refuse(self, problems: Sequence[str]) -> None:
        if problems and not self.settings.skip_bad:
            raise DataError(f"{self._some(problems)}\nThat is {len(problems)} problem(s). {_REMEDY}")
        self._report_unusable(problems)

    def _report_unusable(self, problems: Sequence[str]) -> None:
        self.report("file(s) cannot be used" + (", and are skipped" if self.settings.skip_bad else ""), problems)

    def _to_train_on(self, data: str) -> list[T]:
        self.cache = self._training_cache()
        listed = self.listing(data)
        if all(sample.split in ("val", "test") for sample in listed):
            raise DataError(f"{data} has no training split: all that it holds is called val or test.")
        return listed

    def _training_cache(self) -> ImageCache:
        folder = Path(self.settings.cache_dir) if self.settings.cache_dir else None
        return ImageCache(self.settings.cache_mb, self.settings.cache_disk_mb, folder)

    def _follow_check_range(self) -> None:
        if "accepted" in self.facts and not getattr(self.settings, "check_range", True):
            self.facts["accepted"] = None

    def _scale_by(self, train: Sequence[T], samples: Sequence[T]) -> None:
        """Learn the scale of images of over 8 bits from `train` alone. `prepare` came before the split."""
        if not self.facts.get("ranges"):
            return
        ranges = learn_ranges(list(dict.fromkeys(sample.image for sample in train)), self.facts)
        if ranges != self.facts["ranges"]:
            self.facts["ranges"] = ranges
            self.cache = self._training_cache()
            self._opened(samples, inspect=True)

    def _sift(self, listed: Sequence[T], data: str) -> list[str]:
        """Note which samples cannot be used, and give the causes."""
        self.facts |= {"data": fingerprint(listed), "stamps": file_stamps(listed)}
        self.prepare(listed, data)
        self._follow_check_range()
        kept, problems = self._opened(listed, inspect=True)
        usable = {sample.name for sample in kept}
        self.facts["skipped"] = [sample.name for sample in listed if sample.name not in usable]
        return problems

    def _unskipped(self, listed: Sequence[T]) -> list[T]:
        """What was skipped at the start stays skipped, even if it has been mended: a resume needs the same samples."""
        skipped = set(self.facts["skipped"])
        return [sample for sample in listed if sample.name not in skipped]

    def _lone_image_splits(self, samples: Sequence[T]) -> list[T] | None:
        is_lone = sum(sample.split in (None, "train") for sample in samples) == 1
        return self.split_lone_image(samples) if is_lone else None

    def _new_splits(self, listed: Sequence[T], data: str, *, to_look_at: bool = False) -> dict[str, list[T]]:
        """Split the samples that `_sift` has kept, learn from the training ones, and note all that in the facts."""
        samples = self._unskipped(listed)
        earlier = Manifest(facts_of_earlier_run(self.settings))
        dealt = self._lone_image_splits(samples)
        if dealt is None and to_look_at and len({self._contents[sample.name].pixels for sample in samples}) == 1:
            dealt = [replace(sample, split="train") for sample in samples]
        if dealt is None:
            dealt = self._split(samples, data, earlier)
        splits = _by_split(dealt, data)
        self._scale_by(splits["train"], samples)
        self.learn(splits["train"], data)
        given = {sample.name: sample.split for sample in listed}
        self.facts["held_out"] = {s.name: s.split for s in dealt if s.split not in (None, "train", given[s.name])}
        self.facts["clusters"] = {sample.name: sample.cluster for sample in dealt if sample.cluster}
        self.facts |= manifest_facts(dealt, self._contents, data, earlier)
        self._announce(listed, splits)
        return splits

    def _split(self, samples: Sequence[T], data: str, manifest: Manifest) -> list[T]:
        remedy = next((text for key, text in _NO_GROUPS.items() if hasattr(self.settings, key)), "")
        terms = Terms(self.SAMPLES.lower(), self.GROUPS, self.FEWEST_GROUPS, remedy)
        earlier = {}
        if self.settings.init_from:
            earlier = image_splits.earlier_splits(samples, self._contents, manifest, data, self.settings.copies)
        dealt, findings = image_splits.new_split(samples, self._contents, self.settings, terms, earlier)
        for finding in findings:
            self.add_finding(finding)
        scored = {
            sample: sample
            for split in ("val", "test")
            for sample in self._clustered([sample for sample in dealt if sample.split == split], split)
        }
        return [s if s.split == "train" else scored.get(s) or replace(s, split=None) for s in dealt]

    def _clustered(self, samples: Sequence[T], split: str, *, may_leave_out: bool = True) -> list[T]:
        redundant = self.redundant_copies if may_leave_out else lambda copies: []
        kept, left_out = image_splits.for_scoring(samples, self._contents, self.settings, redundant)
        self.report(f"{split} image(s) are copies or near copies of others there, and are left out", _names(left_out))
        return kept

    def _in_stored_splits(self, listed: Sequence[T], manifest: Manifest) -> list[T]:
        """The run's own samples, in the splits that it gave them."""
        samples = self._unskipped(listed)
        clusters = self.facts.get("clusters", {})
        return self._lone_image_splits(samples) or [
            replace(sample, split=manifest.split_by_name(sample), cluster=clusters.get(sample.name))
            for sample in samples
        ]

    def _are_renumbered(self, samples: Sequence[T], manifest: Manifest) -> bool:
        """Whether most of these names of the run's now hold other pictures that it knows."""
        matches = manifest.matches(samples, self._contents, self.settings.copies, by_name=True)
        return sum(bool(match.split) and not match.is_namesake for match in matches) > len(samples) / 2

    def _by_content(self, listed: Sequence[T], split: str | None, manifest: Manifest) -> list[T]:
        """The samples whose pictures the run had in `split`, whatever their names."""
        samples, problems = self._opened(self._unskipped(listed), inspect=True)
        self._refuse(problems)
        matches = manifest.matches(samples, self._contents, self.settings.copies, by_name=True)
        return [replace(s, split=split) for s, match in zip(samples, matches, strict=True) if match.split == split]

    def _without_training_copies(self, samples: Sequence[T], manifest: Manifest, data: str) -> list[T]:
        candidates = image_splits.scoring_candidates(
            samples, self._contents, manifest, self.settings.copies, is_run_data=self.is_own_data
        )
        terms = Terms(self.SAMPLES.lower(), self.GROUPS)
        return [samples[index] for index in untrained_indices(candidates, terms, data, self.add_finding)]

    def _stored_datasets(self, listed: Sequence[T], data: str) -> dict[str, Any]:
        """Those that the run began with. Other data gets another fingerprint, which the Trainer refuses."""
        manifest = Manifest(self.facts)
        samples = self._in_stored_splits(listed, manifest)
        splits = _by_split(samples, data)
        is_grown = any(manifest.entries and not manifest.entry_named(s) for s in samples if s.split != "test")
        is_touched = file_stamps(listed) != self.facts.get("stamps")
        lost: set[str] = set()
        is_whole = True
        if is_touched and not is_grown and (manifest.entries or self.settings.skip_bad):
            lost, is_whole = self._lost_since_the_start([sample for sample in samples if sample.split], manifest)
            if test := [sample for sample in splits.pop("test", ()) if sample.name not in lost]:
                splits["test"] = self._without_training_copies(test, manifest, data)
        self._announce(listed, splits)
        if is_whole:
            self.facts["data"] = fingerprint(listed)
            return self._datasets(splits, data)
        shapes = self.facts.get("sets") or _shapes(self._datasets(splits, data))
        splits |= {split: image_splits.with_stand_ins(samples, lost, manifest, split) for split in ("train", "val")}
        if not (splits["train"] and splits["val"]):
            raise DataError(f"None of the run's training images, or none of its validation images, is left in {data}.")
        sets = self._datasets(splits, data)
        for split, (length, first_fingerprint) in shapes.items():
            sets[split].samples = list(islice(cycle(sets[split].samples), length))  # of crops there may be fewer
            sets[split].fingerprint = first_fingerprint
        self.facts["sets"] = shapes
        return sets

    def _lost_since_the_start(self, samples: Sequence[T], manifest: Manifest) -> tuple[set[str], bool]:
        """The names of those that have gone bad or been replaced, and whether the data is still whole."""
        kept, problems = self._opened(samples, inspect=True)
        lost = set(_names(samples)) - set(_names(kept))
        is_cut = len(set(_names(samples))) < len(samples)  # the manifest has the whole image, and these are strips
        for sample in () if is_cut else kept:
            entry = manifest.entry_named(sample)
            if entry and entry.is_replaced_by(self._contents[sample.name]):
                lost.add(sample.name)
                problems.append(f"{sample.image} has another image or other labels than when the run began.")
        present = set(map(name_key, samples))
        gone = sum(bool(entry.split) and entry.name not in present for entry in manifest.entries)
        problems += [f"{gone:,} of the run's {self.SAMPLES.lower()} are no longer there."] * (gone > 0)
        if not problems:
            return lost, True
        is_most = len(lost) + gone > (len(samples) + gone) / 2
        if is_most or not self.settings.skip_bad:
            remedy = "" if is_most else ", go on without them by `treadle resume RUN skip_bad=true`"
            raise DataError(
                f"{self._some(problems)}\nThis is not the data that the run was started with. Put that back{remedy}, "
                "or start a new run from its weights with init_from=RUN."
            )
        self.say(self._some(problems))
        self.add_finding(
            f"{len(lost) + gone:,} {self.SAMPLES.lower()} went bad or missing during the run, and were skipped from "
            f"then on{f': {few(sorted(lost))}' if lost else ''}. In train and val, others of the split count twice."
        )
        return lost, False

    def _announce(self, listed: Sequence[T], splits: Mapping[str, Sequence[T]]) -> None:
        named = {"train", *(sample.split for sample in listed)}
        sizes = [
            f"{len(samples):,} {name}{'' if name in named else ' (held out from train)'}"
            for name, samples in splits.items()
        ]
        skipped = f" {len(self.facts['skipped'])} unusable, skipped." if self.facts["skipped"] else ""
        self.say(f"Found {self.found()}. {self.SAMPLES}: {', '.join(sizes)}.{skipped}")

    def _datasets(self, splits: Mapping[str, Sequence[T]], data: str) -> dict[str, Any]:
        sets = {name: self.dataset(samples, augment=name == "train") for name, samples in splits.items()}
        self.vet(sets, data)
        self.facts["sets"] = _shapes(sets)
        return sets


def crop_size(longer: int, aspect: float, multiple: int) -> list[int]:
    """A width and a height in about that proportion."""
    shorter = min(longer, max(1, round(longer * min(aspect, 1 / aspect) / multiple)) * multiple)
    return [longer, shorter] if aspect > 1 else [shorter, longer]


def joints_table(joints: Sequence[str], labelled: Mapping[str, Sequence[np.ndarray]]) -> str:
    """`labelled` says, for each split's samples, which joints are."""
    counts = {split: np.sum(own, 0).tolist() for split, own in labelled.items()}
    rows = {name: {split: own[n] for split, own in counts.items()} for n, name in enumerate(joints)}
    return score_table(rows, list(labelled), "times labelled")


def _by_split(samples: Sequence[T], data: str) -> dict[str, list[T]]:
    splits = {name: members for name in NAMES if (members := [s for s in samples if s.split == name])}
    if "train" not in splits:
        raise DataError(f"None of the training images of {data} can be used.")
    return splits


def _shapes(sets: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The lengths and fingerprints that the Trainer compares at a resume."""
    return {split: [len(sets[split]), sets[split].fingerprint] for split in ("train", "val") if split in sets}


def _names(samples: Sequence[Sample]) -> list[str]:
    return [sample.name for sample in samples]


def _row(batch: Any, place: int) -> Any:
    if isinstance(batch, Tensor):
        return batch[place]
    return getattr(batch, "_make", tuple)(_row(field, place) for field in batch)


def _sizes(sizes: list[tuple[int, int]]) -> str:
    sizes.sort(key=math.prod)
    least, most = (f"{width} x {height}" for width, height in (sizes[0], sizes[-1]))
    if len(set(sizes)) == 1:
        return f"Every image is {least}."
    usual = " x ".join(str(statistics.median_low(side)) for side in zip(*sizes, strict=True))
    return f"Images are from {least} to {most}, and typically {usual}."
