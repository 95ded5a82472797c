"""A user's recipe as a job of the command."""

import itertools
import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

import treadle
from treadle._logging.terminal import score_table
from treadle._recipes.core import splits
from treadle._recipes.core.export_spec import ExportInput, ExportSpec
from treadle._recipes.core.job import Forward, Job
from treadle._recipes.core.settings import Settings
from treadle._recipes.image.samples import digest
from treadle._recipes.own import splits as own_splits
from treadle._recipes.own.recipe import Recipe
from treadle._vision.files import entries
from treadle.errors import DataError, SettingError

_WITNESSES = 64
_TYPES = {str(own): own for own in vars(torch).values() if isinstance(own, torch.dtype)}


class OwnJob(Job[Settings]):
    def __init__(
        self, kind: type[Recipe], settings: Settings, facts: Mapping[str, Any] | None, say: Callable[[str], None]
    ) -> None:
        super().__init__(settings, facts, say)
        if missing := sorted(kind.__abstractmethods__):
            raise SettingError(f"The recipe {kind.__name__} lacks the method(s) {', '.join(missing)}.")
        self._recipe, self.name = kind(settings, dict(self.facts.get("own", {}))), kind.__name__

    def headline(self) -> list[str]:
        return [*self.scoring()["metrics"], "loss"]

    def read(self, data: str, *, check: bool) -> dict[str, Any]:
        sets = self._read(data)
        if "train" not in sets:
            raise DataError(f"{data} has no train split.")
        if check:
            first = _input_of(sets["train"][0])
            self.facts["input"] = [str(first.dtype), list(first.shape)] if isinstance(first, Tensor) else None
            self.facts |= {"own": self._storable(), "place": str(Path(data).resolve()), "files": _files(Path(data))}
            self._split_anew(sets)
        elif not self._is_own(data, sets) or own_splits.has_changed(
            self._in_splits(self._plain(sets))["train"], self.facts
        ):
            raise SettingError(f"{data} is not the data that the run was started with. Give data=PATH of that.")
        self.facts["data"] = _sizes(sets)
        sets = self._in_splits(sets, self._plain(sets))
        self.say(f"Samples: {', '.join(f'{len(sets[name]):,} {name}' for name in splits.NAMES if name in sets)}.")
        return sets

    def read_to_score(self, data: str, split: str | None) -> tuple[str, Any]:
        sets = self._plain(self._read(data))
        self.is_own_data = self._is_own(data, sets)
        if self.is_own_data:
            sets = self._in_splits(sets)
        split = splits.split_to_score(split, sets if len(sets) > 1 or split in sets else (), data)
        dataset = sets[split] if split else next(iter(sets.values()))
        if self.settings.copies == "ignore" or (self.is_own_data and split == "train"):
            return split or "all", dataset
        unseen = own_splits.untrained_on(dataset, self.facts)
        if not len(unseen):
            raise DataError(f"The run was trained on every sample of {data}. To score them, give copies=ignore.")
        if seen := len(dataset) - len(unseen):
            self.note_finding(f"{seen:,} of the samples to score were trained on, and are left out.")
        return split or "all", unseen

    def check(self, data: str, out: Path | None) -> None:
        if out:
            raise SettingError(f"{self.name} draws no pictures. Leave --out out.")
        sets = self.read(data, check=True)
        trainer = treadle.Trainer(self.model(pretrained=False), **self.scoring(), device=self.settings.device)
        rows = {name: trainer.evaluate(DataLoader(own, self.settings.batch_size)) for name, own in sets.items()}
        shown = [name for name in self.headline() if isinstance(rows["train"].get(name), float)]
        self.say(f"\n{score_table(rows, shown, 'untrained')}\n\nEvery sample loads and is scored.")

    def model(self, *, pretrained: bool) -> nn.Module:
        return self._recipe.model()

    def head(self, model: nn.Module) -> nn.Module:
        return model

    def scoring(self) -> dict[str, Any]:
        given = dict(self._recipe.scoring())
        if stray := sorted(given.keys() - {"loss", "objective", "metrics"}):
            raise SettingError(f"{self.name}.scoring gave {stray[0]!r}. It gives loss or objective, and metrics.")
        return {"metrics": {}} | given

    def trivial(self, dataset: Any) -> tuple[str, dict[str, float]]:
        return "", {}

    def interface(self) -> ExportSpec:
        if not self.facts.get("input"):
            raise SettingError(f"The samples of {self.name} do not begin with one tensor, which is what this needs.")
        dtype, shape = self.facts["input"]
        inputs = {"input": ExportInput(_TYPES[dtype], ("batch", *shape), "As the recipe's data set gives it.")}
        return ExportSpec(lambda model, batch: model(batch), inputs, {"output": "The model's."}, self._recipe.facts, {})

    def unlabelled(self, inputs: Sequence[str], *own: Path) -> tuple[Any, Forward]:
        dataset = self._recipe.unlabelled([_existing(source) for source in inputs])
        return _Named(dataset), lambda model, batch: model(_input_of(batch))

    def _read(self, data: str) -> dict[str, Any]:
        sets = self._recipe.read(_existing(data))
        if not isinstance(sets, Mapping) or not sets or not sets.keys() <= set(splits.NAMES):
            raise SettingError(f"{self.name}.read must give a dict of data sets, with keys among {splits.NAMES}.")
        for name, own in sets.items():
            if not hasattr(own, "__getitem__") or not len(own):
                raise DataError(f"The {name} split of {data} must be a data set with an index, and have samples.")
        return dict(sets)

    def _is_own(self, data: str, sets: Mapping[str, Any]) -> bool:
        """It is where it was, or has moved there."""
        is_there = str(Path(data).resolve()) == self.facts["place"]
        return _sizes(sets) == self.facts["data"] and (is_there or _files(Path(data)) == self.facts["files"])

    def _storable(self) -> dict[str, Any]:
        with suppress(TypeError, ValueError):
            if (stored := json.loads(json.dumps(self._recipe.facts, allow_nan=False))) == self._recipe.facts:
                return stored
        raise SettingError(
            f"The facts of {self.name} are stored as JSON, so they can hold only numbers, text, lists, and dicts "
            "whose keys are text."
        )

    def _plain(self, sets: Mapping[str, Any]) -> dict[str, Any]:
        """With `train` as it is to be scored."""
        return {
            name: self._recipe.without_augmentation(data) if name == "train" else data for name, data in sets.items()
        }

    def _split_anew(self, sets: Mapping[str, Any]) -> None:
        plain = self._recipe.without_augmentation(sets["train"])
        if len(plain) != len(sets["train"]):
            raise SettingError(f"{self.name}.without_augmentation must give the same samples as train, in its order.")
        if "val" not in sets and own_splits.is_augmented(plain):
            raise SettingError(
                f"The train split of {self.name} is augmented, so samples held out from it would be validated with "
                "their augmentation. Give the recipe a method without_augmentation(train), or let read give a val."
            )
        treadle.seed(self.settings.seed)  # in case it is augmented: every process must find the same
        facts, findings = own_splits.split_facts({**sets, "train": plain}, self.settings)
        self.facts |= facts
        for finding in findings:
            self.note_finding(finding)

    def _in_splits(self, sets: Mapping[str, Any], plain: Mapping[str, Any] | None = None) -> dict[str, Any]:
        if "held_out" not in self.facts:
            count = 0 if "val" in sets else len(sets["train"])
            self.facts["held_out"] = own_splits.held_out_by_index(count, self.settings)
        return own_splits.in_splits(sets, plain or sets, self.facts)


class _Named(Subset):
    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset, range(len(dataset)))

    def sample_name(self, index: int) -> str:
        return str(getattr(self.dataset, "sample_name", str)(index))


def _files(path: Path) -> str:
    """A digest of the beginnings of its first files."""
    beginnings = []
    for file in itertools.islice(_within(path), _WITNESSES):
        with suppress(OSError), file.open("rb") as stream:
            beginnings.append(zlib.crc32(stream.read(2**16)))
    return digest(beginnings)


def _within(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir():
        for entry in entries(path):
            yield from _within(entry)


def _sizes(sets: Mapping[str, Any]) -> str:
    return digest([(name, len(own), getattr(own, "fingerprint", None)) for name, own in sorted(sets.items())])


def _input_of(item: Any) -> Any:
    return item[0] if isinstance(item, (tuple, list)) else item


def _existing(name: str) -> Path:
    if not Path(name).exists():
        raise DataError(f"{name} does not exist.")
    return Path(name)
