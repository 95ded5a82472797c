"""The way from a user's image files to data sets, which is the same for every image recipe."""

import math
import statistics
import zlib
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from PIL.Image import Image
from safetensors import safe_open
from torch import Tensor, nn

import treadle
from treadle._recipes.destinations import check_picture
from treadle._recipes.image_settings import FileSettings
from treadle._recipes.job import Job
from treadle._recipes.samples import Sample, Samples, Say, fingerprint
from treadle._recipes.splits import NAMES, is_own_data, split_to_score, witnesses_among
from treadle._run.terminal import score_table
from treadle._vision.cache import ImageCache, try_each
from treadle._vision.decoding import upright_size
from treadle._vision.duplicates import copies, lookalikes
from treadle._vision.networks import ImageNetwork, named_as
from treadle._vision.sheet import Colour, contact_sheet, save_picture, tail
from treadle.errors import DataError, SettingError

S = TypeVar("S", bound=FileSettings)
T = TypeVar("T", bound=Sample)

_SHOWN, _PICTURED, _IN_A_BATCH, _ONE_PASS_MB = 10, 24, 128, 512
_REMEDY = "Mend or remove those files, or pass skip_bad=true to go on without them."


class ImageJob(Job[S], Generic[S, T]):
    SAMPLES: ClassVar[str] = "Images"
    """What its samples are called."""

    def __init__(self, settings: S, facts: Mapping[str, Any] | None, say: Say) -> None:
        super().__init__(settings, facts, say)
        self.cache = ImageCache(min(settings.cache_mb, _ONE_PASS_MB))  # enough, until there is training to do
        self._most_shown: int | None = _SHOWN
        if facts is None:
            self.facts["shrinking"] = "linear"

    @abstractmethod
    def listing(self, data: str) -> list[T]: ...

    def prepare(self, listed: Sequence[T], data: str) -> None:
        """Learn the facts that it takes to open the files."""

    @abstractmethod
    def open(self, sample: T) -> np.ndarray:
        """Its image, through the cache. Raise a `DataError` if the sample cannot be used."""

    @abstractmethod
    def deal(self, samples: Sequence[T]) -> list[T]:
        """Put every sample in a split."""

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

    def read(self, data: str, *, check: bool) -> dict[str, Any]:
        listed = self._to_train_on(data)
        if check:
            self._refuse(self._sift(listed, data))
        splits = self._splits(listed, self.deal(self._unskipped(listed)), data, learn=check)
        if check:
            self.report("file(s) are copies of one in another split", list(copies(_files(splits))))
        return self._datasets(splits, data)

    def read_to_score(self, data: str, split: str | None) -> tuple[str, Any]:
        samples = self.listing(data)
        if self._is_own(samples):
            samples = self._as_dealt(samples)
        split = split_to_score(split, {sample.split for sample in samples}, data)
        chosen = [sample for sample in samples if sample.split == split]
        return split or "all", self.dataset(self.usable(chosen), augment=False)

    def check(self, data: str, out: Path | None) -> None:
        self._most_shown = None
        listed = self._to_train_on(data)
        problems = self._sift(listed, data)
        self._report_unusable(problems)
        splits = self._splits(listed, self._dealt_to_look_at(self._unskipped(listed)), data, learn=True)
        train = self._datasets(splits, data)["train"]
        self.say(_sizes(try_each(self.size_of, {s.source: s for own in splits.values() for s in own}.values())))
        self.say(f"\n{self.balance(splits)}\n")
        alike = lookalikes(_files(splits), self.open)
        self.report("image(s) look the same as one in another split", list(alike))
        self.model(pretrained=False)  # refuses one that cannot be built
        treadle.seed(self.settings.seed)
        shown = np.linspace(0, len(train) - 1, _PICTURED).round().astype(int).tolist()
        sheet = self._sheet([train.samples[index] for index in shown], [train[index] for index in shown])
        save_picture(sheet, out := check_picture(data, out))
        self.say(f"Training samples, as the model will see them: {out}")
        if problems and not self.settings.skip_bad:
            raise DataError(f"{len(problems)} problem(s) would stop training. {_REMEDY}")
        self.say(
            "Nothing would stop training." if "val" in splits else "The file is sound. Training needs more than one."
        )

    def picture_of(self, dataset: Any, indices: Sequence[int], batch: Any) -> Image:
        samples = [dataset.samples[index] for index in indices[:_IN_A_BATCH]]
        return self._sheet(samples, [_row(batch, place) for place in range(len(samples))])

    def usable(self, samples: Sequence[T]) -> list[T]:
        """Open every sample. One that cannot be used is an error, unless the user has asked to skip such."""
        kept, problems = self._opened(samples)
        self._refuse(problems)
        return kept

    def report(self, what: str, items: Sequence[str]) -> None:
        if items:
            self.say(f"{len(items):,} {what}:\n{self._some([f'  {item}' for item in items])}")

    def _sheet(self, samples: Sequence[T], items: Sequence[Any]) -> Image:
        drawn = list(map(self.drawn, samples, items))
        captions = [own or tail(sample.name, 30) for sample, (_, own) in zip(samples, drawn, strict=True)]
        return contact_sheet([picture for picture, _ in drawn], captions, side=256, key=self.colours())

    def _some(self, lines: Sequence[str]) -> str:
        shown = lines[: self._most_shown]
        return "\n".join([*shown, *["... `treadle check` lists them all."] * (len(shown) < len(lines))])

    def _opened(self, samples: Sequence[T]) -> tuple[list[T], list[str]]:
        """Those that can be used, and what is wrong with the others."""
        outcomes = try_each(lambda sample: self.open(sample).shape, samples)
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
        folder = Path(self.settings.cache_dir) if self.settings.cache_dir else None
        self.cache = ImageCache(self.settings.cache_mb, self.settings.cache_disk_mb, folder)
        listed = self.listing(data)
        if all(sample.split in ("val", "test") for sample in listed):
            raise DataError(f"{data} has no training split: all that it holds is called val or test.")
        self.facts["data"] = fingerprint(listed)
        return listed

    def _sift(self, listed: Sequence[T], data: str) -> list[str]:
        """Note which samples cannot be used, and give the causes."""
        self.prepare(listed, data)
        kept, problems = self._opened(listed)
        usable = {sample.name for sample in kept}
        self.facts["skipped"] = [sample.name for sample in listed if sample.name not in usable]
        return problems

    def _unskipped(self, listed: Sequence[T]) -> list[T]:
        """What was skipped at the start stays skipped, even if it has been mended: a resume needs the same samples."""
        skipped = set(self.facts["skipped"])
        return [sample for sample in listed if sample.name not in skipped]

    def _dealt_to_look_at(self, samples: Sequence[T]) -> list[T]:
        try:
            return self.deal(samples)
        except DataError:
            if len(samples) != 1:
                raise
            return [replace(samples[0], split="train")]

    def _splits(self, listed: Sequence[T], dealt: Sequence[T], data: str, *, learn: bool) -> dict[str, list[T]]:
        splits = {name: own for name in NAMES if (own := [sample for sample in dealt if sample.split == name])}
        if "train" not in splits:
            raise DataError(f"None of the training images of {data} can be used.")
        if learn:
            self.learn(splits["train"], data)
            given = {sample.name: sample.split for sample in listed}
            self.facts["held_out"] = {s.name: s.split for s in dealt if s.split not in ("train", given[s.name])}
            self.facts["witnesses"] = {sample.name: _content(sample) for sample in witnesses_among(splits["train"])}
        named = {"train", *(sample.split for sample in listed)}
        sizes = [
            f"{len(own):,} {name}{'' if name in named else ' (held out from train)'}" for name, own in splits.items()
        ]
        skipped = f" {len(self.facts['skipped'])} unusable, skipped." if self.facts["skipped"] else ""
        self.say(f"Found {self.found()}. {self.SAMPLES}: {', '.join(sizes)}.{skipped}")
        return splits

    def _datasets(self, splits: Mapping[str, Sequence[T]], data: str) -> dict[str, Any]:
        sets = {name: self.dataset(own, augment=name == "train") for name, own in splits.items()}
        self.vet(sets, data)
        return sets

    def _is_own(self, listed: Sequence[T]) -> bool:
        if "witnesses" not in self.facts:
            return bool(fingerprint(listed) == self.facts["data"])
        known = self.facts["witnesses"]
        return is_own_data(known, {sample.name: _content(sample) for sample in listed if sample.name in known})

    def _as_dealt(self, listed: Sequence[T]) -> list[T]:
        if fingerprint(listed) == self.facts["data"] or len(listed) == 1:
            return self.deal(self._unskipped(listed))
        self.say("This is the run's data, but its files have changed. Those that were held out still are.")
        held = self.facts["held_out"]
        return [replace(s, split=held.get(s.name, s.split or "train")) for s in self._unskipped(listed)]


def crop_size(longer: int, aspect: float, multiple: int) -> list[int]:
    """A width and a height in about that proportion."""
    shorter = min(longer, max(1, round(longer * min(aspect, 1 / aspect) / multiple)) * multiple)
    return [longer, shorter] if aspect > 1 else [shorter, longer]


def joints_table(joints: Sequence[str], labelled: Mapping[str, Sequence[np.ndarray]]) -> str:
    """`labelled` says, for each split's samples, which joints are."""
    counts = {split: np.sum(own, 0).tolist() for split, own in labelled.items()}
    rows = {name: {split: own[n] for split, own in counts.items()} for n, name in enumerate(joints)}
    return score_table(rows, list(labelled), "times labelled")


def _files(splits: Mapping[str, Sequence[T]]) -> dict[str, dict[Path, T]]:
    return {split: {s.image: s for s in own if isinstance(s.image, Path)} for split, own in splits.items()}


def _row(batch: Any, place: int) -> Any:
    if isinstance(batch, Tensor):
        return batch[place]
    return getattr(batch, "_make", tuple)(_row(field, place) for field in batch)


def _content(sample: Sample) -> int | None:
    if not isinstance(sample.image, Path):
        return zlib.crc32(sample.image.tobytes())
    with suppress(OSError), sample.image.open("rb") as file:
        file.seek(sample.image.stat().st_size // 2)
        return zlib.crc32(file.read(2**16))
    return None


def _sizes(sizes: list[tuple[int, int]]) -> str:
    sizes.sort(key=math.prod)
    least, most = (f"{width} x {height}" for width, height in (sizes[0], sizes[-1]))
    if len(set(sizes)) == 1:
        return f"Every image is {least}."
    usual = " x ".join(str(statistics.median_low(side)) for side in zip(*sizes, strict=True))
    return f"Images are from {least} to {most}, and typically {usual}."
