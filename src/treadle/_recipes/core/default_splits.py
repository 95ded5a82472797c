"""Holding out, and knowing a run's data again, for a recipe that leaves those to Treadle."""

import itertools
import json
import os
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset

import treadle
from treadle._logging.terminal import score_table
from treadle._recipes.core import dataset_memory, dataset_splits, splits
from treadle._recipes.core.export_spec import ExportInput, ExportSpec
from treadle._recipes.core.mixins import Batching, CustomSplits, DataToScore, model_input
from treadle._recipes.core.recipe import Recipe
from treadle._recipes.core.settings import Settings
from treadle._recipes.core.splitting import ScoringCandidate, Terms, set_findings_aside, untrained_indices
from treadle._recipes.image.samples import digest
from treadle._vision.files import entries
from treadle.errors import DataError, SettingError

_WITNESSES = 64
_MAX_DOUBTFUL_SHARE = 0.05
"""Of the samples to score. A few corrected rows hardly move a score."""
_TYPES = {str(own): own for own in vars(torch).values() if isinstance(own, torch.dtype)}


class DefaultSplits(CustomSplits):
    """Splits the data sets that a recipe's `read` gives.

    Args:
        facts: what a stored run has of this class's `facts`, or `None` for a new run. The recipe's are under `"own"`.
    """

    def __init__(self, recipe: Recipe, facts: Mapping[str, Any] | None) -> None:
        self._recipe = recipe
        self.name = type(recipe).__name__
        self.settings: Settings = recipe.settings
        self.facts = dict(facts or {})

    def read(self, data: Path) -> dict[str, Any]:
        sets = self._read(data)
        if "train" not in sets:
            raise DataError(f"{data} has no train split.")
        if self._recipe.is_new_run:
            first = model_input(sets["train"][0])
            self.facts["input"] = [str(first.dtype), list(first.shape)] if isinstance(first, Tensor) else None
            self.facts |= {"own": self._storable(), "place": str(data.resolve()), "files": _files(data)}
            self.facts["stamps"] = _stamps(data)
            self._split_anew(sets)
        elif not self._is_own(data, sets):
            raise SettingError(f"{data} is not the data that the run was started with. Give data=PATH of that.")
        self.facts["data"] = _sizes(sets)
        sets = self._in_splits(sets, self._plain(sets))
        self._recipe.say(
            f"Samples: {', '.join(f'{len(sets[name]):,} {name}' for name in splits.NAMES if name in sets)}."
        )
        return sets

    def read_to_score(self, data: Path, split: str | None) -> DataToScore:
        restore_findings = set_findings_aside(self._recipe)
        sets = self._read(data)
        is_run_data = self._is_own(data, sets)
        sets = self._plain(sets)
        if is_run_data:
            restore_findings()
            sets = self._in_splits(sets)
        split = splits.split_to_score(split, sets if len(sets) > 1 or split in sets else (), str(data))
        dataset = sets[split] if split else next(iter(sets.values()))
        if is_run_data:
            return DataToScore(split or "all", dataset, is_run_data)

        candidates = dataset_splits.scoring_candidates(dataset, split or "all", self.facts, self.settings.copies)
        if len(sets) == 1 and self._is_in_place(data):
            self._check_changed_data(data, candidates)
        kept = untrained_indices(candidates, Terms(), str(data), self._recipe.add_finding)
        return DataToScore(split or "all", dataset if len(kept) == len(dataset) else Subset(dataset, kept), is_run_data)

    def check(self, data: Path, out: Path | None) -> None:
        if out:
            raise SettingError(f"{self.name} draws no pictures. Leave --out out.")
        datasets = self.read(data)
        scoring = self._recipe.scoring()
        batching = self._recipe if isinstance(self._recipe, Batching) else Batching()
        trainer = treadle.Trainer(self._recipe.model(), **scoring, device=self.settings.device)
        rows = {}
        for split, dataset in datasets.items():
            options = {"batch_size": self.settings.batch_size, "shuffle": False, "drop_last": False, "num_workers": 0}
            rows[split] = trainer.evaluate(DataLoader(dataset, **batching.loader_options(dataset, options)))
        shown = [name for name in (*scoring.get("metrics", ()), "loss") if isinstance(rows["train"].get(name), float)]
        self._recipe.say(f"\n{score_table(rows, shown, 'untrained')}\n\nEvery sample loads and is scored.")

    def export_spec(self) -> ExportSpec:
        """Describe a model that takes the first field of a sample, and gives one tensor."""
        if not self.facts.get("input"):
            raise SettingError(f"The samples of {self.name} do not begin with one tensor, which is what this needs.")
        dtype, shape = self.facts["input"]
        inputs = {"input": ExportInput(_TYPES[dtype], ("batch", *shape), "As the recipe's data set gives it.")}
        return ExportSpec(lambda model, batch: model(batch), inputs, {"output": "The model's."}, self._recipe.facts, {})

    def _read(self, data: Path) -> dict[str, Any]:
        sets = self._recipe.read(existing(data))
        if not isinstance(sets, Mapping) or not sets or not sets.keys() <= set(splits.NAMES):
            raise SettingError(f"{self.name}.read must give a dict of data sets, with keys among {splits.NAMES}.")
        for name, own in sets.items():
            if not hasattr(own, "__getitem__") or not len(own):
                raise DataError(f"The {name} split of {data} must be a data set with an index, and have samples.")
        return dict(sets)

    def _is_in_place(self, data: Path) -> bool:
        return str(data.resolve()) == self.facts["place"]

    def _is_own(self, data: Path, sets: Mapping[str, Any]) -> bool:
        """Return whether it has the run's samples in their order. It is where it was, or has moved."""
        if _sizes(sets) != self.facts["data"]:
            return False
        if not self._is_in_place(data) and _files(data) != self.facts["files"]:
            return False
        is_touched = _stamps(data) != self.facts.get("stamps")
        return not dataset_splits.has_changed(self._plain(sets), self.facts, self.settings.seed, in_full=is_touched)

    def _check_changed_data(self, data: Path, candidates: Sequence[ScoringCandidate]) -> None:
        """Refuse the run's data if it has changed so much that training samples may be there unrecognised."""
        if self.settings.copies == "ignore":
            self._recipe.add_finding(f"{data} has changed since the run. It is scored with any training samples.")
            return
        memories = self.facts.get("memories")
        counts = Counter(candidate.copy_of for candidate in candidates)
        doubtful = counts[None]
        if memories and (trained_count := dataset_memory.trained_count(memories[0])):
            doubtful = min(doubtful, trained_count - counts["train"])
        if doubtful > _MAX_DOUBTFUL_SHARE * (len(candidates) - counts["train"]):
            raise DataError(
                f"{data} has changed since the run, and {doubtful:,} of its samples may be training samples in another "
                "form. Put the run's data back, or if these are new samples, give copies=ignore to score them all."
            )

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
        if "val" not in sets and dataset_splits.is_augmented(plain):
            raise SettingError(
                f"The train split of {self.name} is augmented, so samples held out from it would be validated with "
                "their augmentation. Give the recipe a method without_augmentation(train), or let read give a val."
            )
        facts, findings = dataset_splits.split_facts({**sets, "train": plain}, self.settings)
        self.facts |= facts
        for finding in findings:
            self._recipe.add_finding(finding)

    def _in_splits(self, sets: Mapping[str, Any], plain: Mapping[str, Any] | None = None) -> dict[str, Any]:
        if "held_out" not in self.facts:
            count = 0 if "val" in sets else len(sets["train"])
            self.facts["held_out"] = dataset_splits.held_out_by_index(count, self.settings)
        return dataset_splits.in_splits(sets, plain or sets, self.facts)


def _files(path: Path) -> str:
    """A digest of the beginnings of its first files."""
    beginnings = []
    for file in itertools.islice(_within(path), _WITNESSES):
        with suppress(OSError), file.open("rb") as stream:
            beginnings.append(zlib.crc32(stream.read(2**16)))
    return digest(beginnings)


def _stamps(path: Path) -> str:
    """Return a digest that changes when any of its files is written, replaced or removed."""
    stamps = []
    below = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    for file in [path] if path.is_file() else sorted(below):
        with suppress(OSError):
            status = file.stat()
            stamps.append((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return digest(stamps)


def _within(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir():
        for entry in entries(path):
            yield from _within(entry)


def _sizes(sets: Mapping[str, Any]) -> str:
    return digest([(name, len(own), getattr(own, "fingerprint", None)) for name, own in sorted(sets.items())])


def existing(path: Path) -> Path:
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    return path
