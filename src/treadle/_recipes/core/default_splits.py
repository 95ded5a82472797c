"""Splitting, `check` and the export of a recipe without `CustomSplits`, and how its run knows its data again."""

import copy
import itertools
import json
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset

import treadle
from treadle._logging.terminal import score_table
from treadle._migration.splits import migrate_user_recipe_facts, migrate_user_recipe_splits
from treadle._recipes.core import dataset_memory, dataset_splits
from treadle._recipes.core.data_reader import DataReader
from treadle._recipes.core.dataset_facts import DatasetFacts
from treadle._recipes.core.dataset_splits import Datasets, TrainAndVal
from treadle._recipes.core.digests import digest, stamps_digest
from treadle._recipes.core.export_spec import ExportInput, ExportSpec
from treadle._recipes.core.mixins import Batching, DataToScore, mixin_or_default, model_input
from treadle._recipes.core.recipe import Recipe, SizedDataset, restore_findings, take_findings
from treadle._recipes.core.settings import Settings
from treadle._recipes.core.splits import SPLIT_NAMES, split_to_score, uses_all_folds
from treadle._recipes.core.splitting import ScoringCandidate, SplitTerms, untrained_indices
from treadle._vision.files import list_folder
from treadle.errors import DataError, SettingError

_FILES_TO_COMPARE = 64
_MAX_DOUBTFUL_SHARE = 0.05
"""Of the samples to score. A few corrected rows hardly move a score."""
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class DefaultSplitsReader(DataReader):
    """Splits the data sets that a recipe's `read` gives. The recipe sees only the facts under `"own"`."""

    def __init__(
        self,
        recipe_class: type[Recipe],
        settings: Settings,
        stored_facts: Mapping[str, Any] | None,
        say: Callable[[str], None],
    ) -> None:
        if stored_facts is None:
            self.recipe = recipe_class(settings, None, say)
            self._facts = DatasetFacts()
        else:
            self.recipe = recipe_class(settings, stored_facts.get("own", {}), say)
            self._facts = cast(DatasetFacts, migrate_user_recipe_facts(stored_facts))
        self._name = recipe_class.__name__
        self._settings: Settings = self.recipe.settings

    @property
    def facts(self) -> DatasetFacts:
        return self._facts

    def read(self, data: Path) -> dict[str, SizedDataset]:
        datasets = self._read_for_training(data)
        if self.recipe.is_new_run:
            self._learn_facts(data, datasets)
            self._split_anew(datasets)
        elif not self._is_run_data(data, datasets):
            raise SettingError(
                f"{data} is not the data that the run was started with. Give data=PATH of that, or go on with this "
                "data in a branch, with from_checkpoint=RUN and another --out."
            )
        return self._as_trained_on(datasets)

    def read_for_branch(self, data: Path) -> dict[str, SizedDataset]:
        parent = copy.deepcopy(self._facts)
        datasets = self._read_for_training(data)
        self._learn_facts(data, datasets)
        if changed := [key for key, value in parent.get("own", {}).items() if self._facts["own"].get(key) != value]:
            raise DataError(f"{data} changes the fact {changed[0]!r} of {self._name}.")
        self._split_anew(datasets)
        if not dataset_splits.can_tell_trained_samples(parent, self._facts, datasets):
            raise DataError(
                f"The parent has no record of its training samples, so they could be among those that {data} is "
                "scored on."
            )
        return self._as_trained_on(datasets)

    def _read_for_training(self, data: Path) -> dict[str, SizedDataset]:
        datasets = self._read(data)
        if "train" not in datasets:
            raise DataError(f"{data} has no train split.")
        return self._for_folds(datasets)

    def _for_folds(self, datasets: Datasets) -> dict[str, SizedDataset]:
        """In a cross-validation the data's own val split joins train."""
        joined = dict(datasets)
        if self._settings.folds and {"train", "val"} <= joined.keys():
            joined["train"] = TrainAndVal(joined["train"], joined.pop("val"))
        return joined

    def _as_trained_on(self, datasets: dict[str, SizedDataset]) -> dict[str, SizedDataset]:
        """Return what `read` gave in the run's splits, and say how large they are."""
        self._facts["data"] = _sizes_digest(datasets)
        datasets = self._in_splits(datasets, self._without_augmentation(datasets))
        sizes = [f"{len(datasets[split]):,} {split}" for split in SPLIT_NAMES if split in datasets]
        self.recipe.say(f"Samples: {', '.join(sizes)}.")
        return datasets

    def read_to_score(self, data: Path, split: str | None) -> DataToScore:
        stored_findings = take_findings(self.recipe)
        datasets = self._read(data)
        all_folds = uses_all_folds(self._settings)
        is_unchanged = self._is_run_data(data, self._for_folds(datasets))
        is_run_data = is_unchanged and not all_folds
        datasets = self._without_augmentation(self._for_folds(datasets) if is_run_data else datasets)
        if is_run_data:
            restore_findings(self.recipe, stored_findings)
            datasets = self._in_splits(datasets)
        has_splits = len(datasets) > 1 or split in datasets  # a lone data set is all of the data, whatever its key
        split = split_to_score(split, datasets if has_splits else (), str(data))
        dataset = datasets[split] if split else next(iter(datasets.values()))
        if is_run_data:
            return DataToScore(split or "all", dataset, is_run_data)

        candidates = dataset_splits.scoring_candidates(dataset, split or "all", self._facts, self._settings.copies)
        if len(datasets) == 1 and self._is_in_place(data) and not is_unchanged:
            self._check_changed_data(data, candidates)
        kept = untrained_indices(candidates, SplitTerms(), str(data), self.recipe.add_finding, all_folds=all_folds)
        if len(kept) < len(dataset):
            dataset = Subset(cast(Dataset, dataset), kept)
        return DataToScore(split or "all", dataset, is_run_data)

    def check(self, data: Path, out: Path | None) -> None:
        if out:
            raise SettingError(f"{self._name} draws no pictures. Leave --out out.")
        datasets = self.read(data)
        scoring = dict(self.recipe.scoring())
        own_scores = scoring.pop("higher_is_better", ())
        batching = mixin_or_default(self.recipe, Batching)
        trainer = treadle.Trainer(self.recipe.model(), **scoring, device=self._settings.device)
        rows = {}
        for split, dataset in datasets.items():
            options = {"batch_size": self._settings.batch_size, "shuffle": False, "drop_last": False, "num_workers": 0}
            loader = DataLoader(cast(Dataset, dataset), **batching.loader_options(dataset, options))
            rows[split] = trainer.evaluate(loader)
        names = dict.fromkeys([*scoring.get("metrics", ()), *own_scores, "loss"])
        shown = [name for name in names if isinstance(rows["train"].get(name), float)]
        self.recipe.say(f"\n{score_table(rows, shown, 'untrained')}\n\nEvery sample loads and is scored.")

    def input_path(self, name: str) -> Path:
        return _existing_path(Path(name))

    def default_export_spec(self) -> ExportSpec:
        """Describe a model that takes the first field of a sample, and gives one tensor."""
        first_input = self._facts.get("input")
        if not first_input:
            raise SettingError(f"The samples of {self._name} do not begin with one tensor, which is what this needs.")
        dtype, shape = first_input
        inputs = {"input": ExportInput(_DTYPES[dtype], ("batch", *shape), "As the recipe's data set gives it.")}
        return ExportSpec(lambda model, batch: model(batch), inputs, {"output": "The model's."}, self.recipe.facts, {})

    def _read(self, data: Path) -> dict[str, SizedDataset]:
        """Call the recipe's `read`, and validate its result."""
        datasets = self.recipe.read(_existing_path(data))
        if not isinstance(datasets, Mapping) or not datasets or not datasets.keys() <= set(SPLIT_NAMES):
            raise SettingError(f"{self._name}.read must give a dict of data sets, with keys among {SPLIT_NAMES}.")
        for split, dataset in datasets.items():
            if not hasattr(dataset, "__getitem__") or not len(dataset):
                raise DataError(f"The {split} split of {data} must be a data set with an index, and have samples.")
        return dict(datasets)

    def _is_in_place(self, data: Path) -> bool:
        return str(data.resolve()) == self._facts["place"]

    def _is_run_data(self, data: Path, datasets: Datasets) -> bool:
        """Return whether it has the run's samples in their order. It is where it was, or has moved."""
        if _sizes_digest(datasets) != self._facts["data"]:
            return False
        if not self._is_in_place(data) and _files_digest(data) != self._facts["files"]:
            return False
        is_touched = _stamps(data) != self._facts["stamps"]
        return not dataset_splits.has_changed(
            self._without_augmentation(datasets), self._facts, self._settings.seed, in_full=is_touched
        )

    def _check_changed_data(self, data: Path, candidates: Sequence[ScoringCandidate]) -> None:
        """Refuse the run's data if it has changed so much that training samples may be there unrecognised."""
        if self._settings.copies == "ignore":
            self.recipe.add_finding(f"{data} has changed since the run. It is scored with any training samples.")
            return
        memories = self._facts["memories"]
        counts = Counter(candidate.copy_of for candidate in candidates)
        doubtful = counts[None]
        if memories and (trained_count := dataset_memory.trained_count(memories[0])):
            doubtful = min(doubtful, trained_count - counts["train"])
        if doubtful > _MAX_DOUBTFUL_SHARE * (len(candidates) - counts["train"]):
            raise DataError(
                f"{data} has changed since the run, and {doubtful:,} of its samples may be training samples in another "
                "form. Put the run's data back, or if these are new samples, give copies=ignore to score them all."
            )

    def _learn_facts(self, data: Path, datasets: Datasets) -> None:
        """Note a new run's input, the recipe's own facts, and how to know the files again."""
        first = model_input(datasets["train"][0])
        self._facts["input"] = [str(first.dtype), list(first.shape)] if isinstance(first, Tensor) else None
        self._facts["own"] = self._storable_facts()
        self._facts["place"] = str(data.resolve())
        self._facts["files"] = _files_digest(data)
        self._facts["stamps"] = _stamps(data)

    def _storable_facts(self) -> dict[str, Any]:
        """Return a copy of the recipe's facts. Raise a `SettingError` if JSON would change them."""
        with suppress(TypeError, ValueError):
            if (stored := json.loads(json.dumps(self.recipe.facts, allow_nan=False))) == self.recipe.facts:
                return stored
        raise SettingError(
            f"The facts of {self._name} are stored as JSON, so they can hold only numbers, text, lists, and dicts "
            "whose keys are text."
        )

    def _without_augmentation(self, datasets: Datasets) -> dict[str, SizedDataset]:
        """Return the data sets with `train` as it is to be scored."""
        plain = dict(datasets)
        if "train" in plain:
            plain["train"] = self._plain(plain["train"])
        return plain

    def _plain(self, train: SizedDataset) -> SizedDataset:
        if isinstance(train, TrainAndVal):
            return TrainAndVal(self.recipe.without_augmentation(train.train), train.val)
        return self.recipe.without_augmentation(train)

    def _split_anew(self, datasets: Datasets) -> None:
        """Split a new run's samples, and note the result in the facts."""
        plain = self._plain(datasets["train"])
        if len(plain) != len(datasets["train"]):
            raise SettingError(f"{self._name}.without_augmentation must give the same samples as train, in its order.")
        if "val" not in datasets and dataset_splits.is_augmented(plain):
            other_remedy = "" if self._settings.folds else ", or let read give a val"
            raise SettingError(
                f"The train split of {self._name} is augmented, so samples held out from it would be validated with "
                f"their augmentation. Give the recipe a method without_augmentation(train){other_remedy}."
            )
        facts, findings = dataset_splits.split_facts({**datasets, "train": plain}, self._settings)
        self._facts.update(facts)
        for finding in findings:
            self.recipe.add_finding(finding)

    def _in_splits(self, datasets: Datasets, plain: Datasets | None = None) -> dict[str, SizedDataset]:
        """Return the data sets as the run uses them. Held-out samples come from `plain`, if that is given."""
        sizes = {split: len(dataset) for split, dataset in datasets.items()}
        migrate_user_recipe_splits(cast(dict, self._facts), sizes, self._settings.val_share, self._settings.seed)
        return dataset_splits.in_splits(datasets, plain or datasets, self._facts)


def _files_digest(path: Path) -> str:
    """Return a digest of the beginnings of its first files."""
    beginnings = []
    for file in itertools.islice(_files_under(path), _FILES_TO_COMPARE):
        with suppress(OSError), file.open("rb") as stream:
            beginnings.append(zlib.crc32(stream.read(2**16)))
    return digest(beginnings)


def _stamps(path: Path) -> str:
    """Return a digest that changes when any of its files is written, replaced or removed."""
    if path.is_file():
        return stamps_digest([path])
    return stamps_digest(sorted(Path(folder, name) for folder, _, names in os.walk(path) for name in names))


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


def _existing_path(path: Path) -> Path:
    """Return the path, or raise a `DataError` if nothing is there."""
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    return path
