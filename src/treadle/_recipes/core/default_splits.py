"""Splitting, `check` and the export of a recipe without `CustomSplits`, and how its run knows its data again."""

import itertools
import json
import os
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset

import treadle
from treadle._logging.terminal import score_table
from treadle._recipes.core import dataset_memory, dataset_splits, splits
from treadle._recipes.core.dataset_splits import Datasets
from treadle._recipes.core.export_spec import ExportInput, ExportSpec
from treadle._recipes.core.mixins import Batching, CustomSplits, DataToScore, mixin_or_default, model_input
from treadle._recipes.core.recipe import Recipe, SizedDataset
from treadle._recipes.core.settings import Settings
from treadle._recipes.core.splitting import ScoringCandidate, SplitTerms, set_findings_aside, untrained_indices
from treadle._recipes.image.samples import digest
from treadle._vision.files import list_folder
from treadle.errors import DataError, SettingError

_FILES_TO_COMPARE = 64
_MAX_DOUBTFUL_SHARE = 0.05
"""Of the samples to score. A few corrected rows hardly move a score."""
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class DefaultSplits(CustomSplits):
    """Splits the data sets that a recipe's `read` gives.

    Args:
        recipe: the user's recipe.
        facts: what a stored run has of this class's `facts`, or `None` for a new run. The recipe's are under `"own"`.
    """

    def __init__(self, recipe: Recipe, facts: Mapping[str, Any] | None) -> None:
        self._recipe = recipe
        self.name = type(recipe).__name__
        self.settings: Settings = recipe.settings
        self.facts = dict(facts or {})

    def read(self, data: Path) -> dict[str, Any]:
        datasets = self._read(data)
        if "train" not in datasets:
            raise DataError(f"{data} has no train split.")
        if self._recipe.is_new_run:
            first = model_input(datasets["train"][0])
            self.facts["input"] = [str(first.dtype), list(first.shape)] if isinstance(first, Tensor) else None
            self.facts |= {"own": self._storable_facts(), "place": str(data.resolve()), "files": _files_digest(data)}
            self.facts["stamps"] = _stamps(data)
            self._split_anew(datasets)
        elif not self._is_run_data(data, datasets):
            raise SettingError(f"{data} is not the data that the run was started with. Give data=PATH of that.")
        self.facts["data"] = _sizes_digest(datasets)
        datasets = self._in_splits(datasets, self._without_augmentation(datasets))
        sizes = [f"{len(datasets[split]):,} {split}" for split in splits.SPLIT_NAMES if split in datasets]
        self._recipe.say(f"Samples: {', '.join(sizes)}.")
        return datasets

    def read_to_score(self, data: Path, split: str | None) -> DataToScore:
        restore_findings = set_findings_aside(self._recipe)
        datasets = self._read(data)
        is_run_data = self._is_run_data(data, datasets)
        datasets = self._without_augmentation(datasets)
        if is_run_data:
            restore_findings()
            datasets = self._in_splits(datasets)
        has_splits = len(datasets) > 1 or split in datasets  # a lone data set is all of the data, whatever its key
        split = splits.split_to_score(split, datasets if has_splits else (), str(data))
        dataset = datasets[split] if split else next(iter(datasets.values()))
        if is_run_data:
            return DataToScore(split or "all", dataset, is_run_data)

        candidates = dataset_splits.scoring_candidates(dataset, split or "all", self.facts, self.settings.copies)
        if len(datasets) == 1 and self._is_in_place(data):
            self._check_changed_data(data, candidates)
        kept = untrained_indices(candidates, SplitTerms(), str(data), self._recipe.add_finding)
        if len(kept) < len(dataset):
            dataset = Subset(cast(Dataset, dataset), kept)
        return DataToScore(split or "all", dataset, is_run_data)

    def check(self, data: Path, out: Path | None) -> None:
        if out:
            raise SettingError(f"{self.name} draws no pictures. Leave --out out.")
        datasets = self.read(data)
        scoring = self._recipe.scoring()
        batching = mixin_or_default(self._recipe, Batching)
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
        inputs = {"input": ExportInput(_DTYPES[dtype], ("batch", *shape), "As the recipe's data set gives it.")}
        return ExportSpec(lambda model, batch: model(batch), inputs, {"output": "The model's."}, self._recipe.facts, {})

    def _read(self, data: Path) -> dict[str, SizedDataset]:
        """Call the recipe's `read`, and validate its result."""
        datasets = self._recipe.read(existing_path(data))
        if not isinstance(datasets, Mapping) or not datasets or not datasets.keys() <= set(splits.SPLIT_NAMES):
            raise SettingError(f"{self.name}.read must give a dict of data sets, with keys among {splits.SPLIT_NAMES}.")
        for split, dataset in datasets.items():
            if not hasattr(dataset, "__getitem__") or not len(dataset):
                raise DataError(f"The {split} split of {data} must be a data set with an index, and have samples.")
        return dict(datasets)

    def _is_in_place(self, data: Path) -> bool:
        return str(data.resolve()) == self.facts["place"]

    def _is_run_data(self, data: Path, datasets: Datasets) -> bool:
        """Return whether it has the run's samples in their order. It is where it was, or has moved."""
        if _sizes_digest(datasets) != self.facts["data"]:
            return False
        if not self._is_in_place(data) and _files_digest(data) != self.facts["files"]:
            return False
        is_touched = _stamps(data) != self.facts.get("stamps")
        return not dataset_splits.has_changed(
            self._without_augmentation(datasets), self.facts, self.settings.seed, in_full=is_touched
        )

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

    def _storable_facts(self) -> dict[str, Any]:
        """Return a copy of the recipe's facts. Raise a `SettingError` if JSON would change them."""
        with suppress(TypeError, ValueError):
            if (stored := json.loads(json.dumps(self._recipe.facts, allow_nan=False))) == self._recipe.facts:
                return stored
        raise SettingError(
            f"The facts of {self.name} are stored as JSON, so they can hold only numbers, text, lists, and dicts "
            "whose keys are text."
        )

    def _without_augmentation(self, datasets: Datasets) -> dict[str, SizedDataset]:
        """Return the data sets with `train` as it is to be scored."""
        plain = dict(datasets)
        if "train" in plain:
            plain["train"] = self._recipe.without_augmentation(plain["train"])
        return plain

    def _split_anew(self, datasets: Datasets) -> None:
        """Split a new run's samples, and note the result in the facts."""
        plain = self._recipe.without_augmentation(datasets["train"])
        if len(plain) != len(datasets["train"]):
            raise SettingError(f"{self.name}.without_augmentation must give the same samples as train, in its order.")
        if "val" not in datasets and dataset_splits.is_augmented(plain):
            raise SettingError(
                f"The train split of {self.name} is augmented, so samples held out from it would be validated with "
                "their augmentation. Give the recipe a method without_augmentation(train), or let read give a val."
            )
        facts, findings = dataset_splits.split_facts({**datasets, "train": plain}, self.settings)
        self.facts |= facts
        for finding in findings:
            self._recipe.add_finding(finding)

    def _in_splits(self, datasets: Datasets, plain: Datasets | None = None) -> dict[str, Any]:
        """Return the data sets as the run uses them. Held-out samples come from `plain`, if that is given."""
        if "held_out" not in self.facts:
            count = 0 if "val" in datasets else len(datasets["train"])
            self.facts["held_out"] = dataset_splits.held_out_by_index(count, self.settings)
        return dataset_splits.in_splits(datasets, plain or datasets, self.facts)


def _files_digest(path: Path) -> str:
    """Return a digest of the beginnings of its first files."""
    beginnings = []
    for file in itertools.islice(_files_under(path), _FILES_TO_COMPARE):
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


def _files_under(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir():
        for entry in list_folder(path):
            yield from _files_under(entry)


def _sizes_digest(datasets: Datasets) -> str:
    """Return a digest of the data sets' lengths, and of any fingerprints."""
    return digest(
        [(split, len(dataset), getattr(dataset, "fingerprint", None)) for split, dataset in sorted(datasets.items())]
    )


def existing_path(path: Path) -> Path:
    """Return the path, or raise a `DataError` if nothing is there."""
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    return path
