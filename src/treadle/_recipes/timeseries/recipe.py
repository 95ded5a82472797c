"""The `timeseries` recipe."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor, nn

import treadle
from treadle import metrics
from treadle._logging.terminal import score_table
from treadle._recipes.core.destinations import check_picture
from treadle._recipes.core.export_spec import ExportInput, ExportSpec
from treadle._recipes.core.mixins import (
    Batching,
    CustomSplits,
    DataToScore,
    Exporting,
    FineTuning,
    Forward,
    MakeLoader,
    Monitoring,
    Predicting,
    Reporting,
)
from treadle._recipes.core.previews import Pictures
from treadle._recipes.core.recipe import Recipe
from treadle._recipes.core.splits import NAMES
from treadle._recipes.core.wording import few
from treadle._recipes.timeseries import baseline, findings, pictures
from treadle._recipes.timeseries.cohort import Cohort, labelled_cohort
from treadle._recipes.timeseries.dataset import Observations, Series, SubjectDataset, collate
from treadle._recipes.timeseries.encoding import channel_names, fit_encoding
from treadle._recipes.timeseries.identifiers import has_personal_heading, people_of, remove_identifiers
from treadle._recipes.timeseries.leaks import find_leaks
from treadle._recipes.timeseries.manifest import copies_among, manifest_facts, recognise
from treadle._recipes.timeseries.network import SeriesNetwork
from treadle._recipes.timeseries.objective import Objective
from treadle._recipes.timeseries.outputs import SubjectWriter
from treadle._recipes.timeseries.partition import Partition, new_partition, partition_to_score, stored_partition
from treadle._recipes.timeseries.reading import read_records
from treadle._recipes.timeseries.records import Records
from treadle._recipes.timeseries.settings import TimeseriesSettings
from treadle._recipes.timeseries.signatures import learn_scales, signatures_of
from treadle._run.metadata import read_metadata
from treadle._vision.sheet import save_picture
from treadle.errors import DataError, SettingError

_MOST_UNCHECKED_LEVELS = 16


class Timeseries(Recipe, CustomSplits, Batching, FineTuning, Monitoring, Reporting, Exporting, Predicting):
    Settings = TimeseriesSettings
    settings: TimeseriesSettings

    def headline(self) -> Sequence[str]:
        return "auroc", "auprc", "accuracy", "mse", "mae"

    def read(self, path: Path) -> dict[str, Any]:
        return self._read(str(path))[2]

    def read_to_score(self, path: Path, split: str | None) -> DataToScore:
        data = str(path)
        records = self._records([data])
        cohort = labelled_cohort(records, self.settings, self.facts, self.add_finding)
        known = recognise(records, self.facts, self.settings.copies)
        name, partition = partition_to_score(
            records,
            cohort,
            known,
            split,
            facts=self.facts,
            settings=self.settings,
            data=data,
            note_finding=self.add_finding,
        )
        return DataToScore(name, self._datasets(records, cohort, partition)["test"], known.is_own_data)

    def check(self, path: Path, out: Path | None) -> None:
        data = str(path)
        records, cohort, sets = self._read(data)
        self.say(f"\n{findings.variables_table(records, self.facts['variables'])}\n")
        self.model()  # refuses one that cannot be built
        if classes := self.facts["classes"]:
            counts = {
                name: {split: int((own.targets == n).sum()) for split, own in sets.items()}
                for n, name in enumerate(classes)
            }
            self.say(f"{score_table(counts, list(sets), records.label[0])}\n")
        out = check_picture(data, out)
        save_picture(pictures.plot_observations(records, cohort, self.facts["variables"]), out)
        self.say(f"Some subjects' observations: {out}\nNothing would stop training.")

    def loader_options(self, dataset: SubjectDataset, usual: dict[str, Any]) -> dict[str, Any]:
        return usual | {"collate_fn": collate, "drop_last": False}

    def model(self) -> nn.Module:
        return SeriesNetwork(self.settings, self.facts)

    def load_initial(self, trainer: treadle.Trainer, source: Path) -> None:
        """Weights belong to variables by their places, so those of other variables would fit, and be wrong."""
        record = read_metadata(source) if source.is_dir() else None
        theirs = record["info"].get("facts", {}).get("variables") if record else self.facts["variables"]
        ours = self.facts["variables"]
        if any(channel_names(theirs or {}, static=kind) != channel_names(ours, static=kind) for kind in (True, False)):
            raise SettingError(f"{source} has the variables {few(list(theirs or ()))}, not {few(list(ours))}.")
        super().load_initial(trainer, source)

    def explain_scores(self) -> str:
        classes = self.facts["classes"] or []
        return f"auprc is that of finding {classes[1]}; positive= chooses another." if len(classes) == 2 else ""

    def scoring(self) -> dict[str, Any]:
        return {"objective": Objective(self.facts), "metrics": self._metrics()}

    def callbacks(self, val: SubjectDataset, loader: MakeLoader) -> list[Any]:
        def draw(answers: Tensor) -> dict[str, Image.Image]:
            if self.facts["classes"]:
                return {"curves": pictures.plot_class_curves(answers.numpy(), val.targets, self.facts["classes"])}
            return {"values": pictures.plot_predictions(answers.numpy(), val.targets, self.facts["label"])}

        return [Pictures(loader(val), Objective(self.facts).predict, draw)]

    def trivial_baseline(self, dataset: SubjectDataset) -> tuple[str, dict[str, float]]:
        usual = torch.tensor(self.facts["shares"] if self.facts["classes"] else self.facts["target_scales"][0])
        return "the training mean", self._scores(usual.expand(len(dataset), -1), dataset)

    def fitted_baselines(self, sets: Mapping[str, SubjectDataset], split: str) -> dict[str, dict[str, float]]:
        train = [own for name, own in sets.items() if name not in (split, "test")]  # they need no validation
        answers = baseline.boosted_tree_predictions(train, sets[split], len(self.facts["classes"] or ()))
        return {"boosted trees": self._scores(answers, sets[split])}

    def export_spec(self) -> ExportSpec:
        variables, classes = self.facts["variables"], self.facts["classes"]
        timed, static = (channel_names(variables, static=kind) for kind in (False, True))
        preprocessing = {
            "steps": "A step is a time at which anything was observed. A variable with a line is interpolated from its "
            "first list to its second; one with levels has a channel for each, 1 for the level seen and else 0. The "
            "assessment is at cutoff, or else at the last step. Pad with an age of 0 and NaN values.",
            **{"channels": timed, "static_channels": static, "variables": self._variables_to_ship()},
            **{"clock": self.facts["clock"], "cutoff": self.facts.get("cutoff", self.settings.cutoff)},
            **{"time_unit": self.facts.get("times", {}).get("unit"), "start": self.settings.start},
            "units": self.facts.get("units", {}),
        }
        last = "then (the assessment's time - clock.mean) / clock.spread, within 8 of 0"
        inputs = {
            "ages": ExportInput(torch.float32, ("batch", "steps"), "(the assessment's time - the step's) / clock.gap."),
            "values": ExportInput(torch.float32, ("batch", "steps", len(timed)), "The channels; NaN if not observed."),
            "static": ExportInput(torch.float32, ("batch", len(static) + 1), f"The static channels or NaN, {last}."),
        }
        outputs = {"probabilities": "(batch, classes)."} if classes else {"predictions": "(batch, labels)."}
        names = {"labels": self.facts["label"]} | ({"classes": classes} if classes else {})
        answer = Objective(self.facts).predict
        return ExportSpec(
            lambda model, ages, values, static: answer(model, Series(ages, values, static, ages)),
            *(inputs, outputs, names, preprocessing, {"steps": 50}),
        )

    def unlabelled(self, inputs: Sequence[Path]) -> SubjectDataset:
        records = self._records(list(map(str, inputs)))
        count = len(records.subjects)
        return SubjectDataset(self._observations(records), np.arange(count), np.zeros(count))

    def prediction_forward(self, dataset: SubjectDataset) -> Forward:
        return Objective(self.facts).predict

    def prediction_writer(self, out: Path) -> SubjectWriter:
        return SubjectWriter(self, out)

    def _variables_to_ship(self) -> dict[str, Any]:
        """A run without `coverage` kept any text as a level, also names. Such levels stay in its `run.json`."""
        variables = dict(self.facts["variables"])
        for key, entry in () if "coverage" in self.facts else variables.items():
            levels = entry.get("levels", ())
            if len(levels) > _MOST_UNCHECKED_LEVELS or (levels and has_personal_heading(entry["name"])):
                variables[key] = entry | {"levels": [f"withheld {number}" for number in range(len(levels))]}
        return variables

    def _records(self, sources: Sequence[str]) -> Records:
        records = read_records(list(map(Path, sources)), self.settings, self.facts, self.say, self.add_finding)
        pa.default_memory_pool().release_unused()  # the tables' text, which Arrow would keep for its next use
        if records.cutoff is not None:
            records.hide_after(records.cutoff)
        if "variables" in self.facts:
            for finding in findings.compare_with_training_data(records, self.facts, self.settings, sources[0]):
                self.add_finding(finding)
        return records

    def _observations(self, records: Records) -> Observations:
        return Observations(records, self.facts, records.cutoff)

    def _read(self, data: str) -> tuple[Records, Cohort, dict[str, SubjectDataset]]:
        records = self._records([data])
        cohort = labelled_cohort(records, self.settings, self.facts, self.add_finding)
        partition = (
            self._split_and_learn(records, cohort, data)
            if self.is_new_run
            else stored_partition(records, cohort, self.facts)
        )
        train = _training_cohort(cohort, partition, data)
        sets = self._datasets(records, cohort, partition)
        names = [entry["name"] for entry in self.facts["variables"].values()]
        goal = f"{few(records.label)} ({few(cohort.classes) if cohort.classes else 'a number'})"
        sizes = ", ".join(f"{len(own):,} {name}" for name, own in sets.items())
        self.say(f"Found {len(names)} variables ({few(names)}) to predict {goal}. Subjects: {sizes}.")
        return records, train, sets

    def _datasets(self, records: Records, cohort: Cohort, partition: Partition) -> dict[str, SubjectDataset]:
        observations = self._observations(records)
        members = {name: np.array([split == name for split in partition.splits]) for name in NAMES}
        return {
            name: SubjectDataset(observations, cohort.indices[is_in], cohort.targets[is_in], partition.clusters)
            for name, is_in in members.items()
            if is_in.any()
        }

    def _split_and_learn(self, records: Records, cohort: Cohort, data: str) -> Partition:
        # Identifiers would hide copies, and copies make an identifier look like a level that many share.
        remove_identifiers(records, people_of(records, cohort.indices, range(len(cohort.indices))), self.settings)
        while True:
            scales = learn_scales(records)
            signatures = signatures_of(records, scales)
            copies = copies_among(signatures[cohort.indices], self.settings.copies)
            people = people_of(records, cohort.indices, copies)
            if not remove_identifiers(records, people, self.settings):
                break
        partition = new_partition(records, cohort, copies, self.settings, self.add_finding)
        self._learn(records, _training_cohort(cohort, partition, data), people)
        if scales.keys() != self.facts["variables"].keys():  # only these are read from now on
            scales = {key: scales[key] for key in self.facts["variables"]}
            signatures = signatures_of(records, scales)
        self.facts |= manifest_facts(records, cohort.indices, partition.splits, scales, signatures)
        self.facts["clusters"] = partition.clusters
        return partition

    def _learn(self, records: Records, train: Cohort, people: np.ndarray) -> None:
        self.facts |= {"label": list(records.label), "classes": train.classes, "by_file": records.by_file}
        self.facts |= {"times": records.times, "cutoff": records.cutoff, "units": records.units, "group": records.group}
        self.facts["columns"] = records.columns
        self.facts |= fit_encoding(records, train.indices, people, self.settings)
        if train.classes:
            self.facts["shares"] = (
                np.bincount(train.targets, minlength=len(train.classes)) / len(train.targets)
            ).tolist()
        elif np.isnan(train.targets).all(0).any():
            raise DataError(f"One of the labels {few(records.label)} is given for no training subject.")
        else:
            spreads = np.nanstd(train.targets, 0)
            self.facts["target_scales"] = [
                np.nanmean(train.targets, 0).tolist(),
                np.where(spreads, spreads, 1).tolist(),
            ]
        for remark in findings.describe_reading(records):
            self.say(remark)
        for finding in findings.describe_unused_variables(records, self.facts["variables"]):
            self.add_finding(finding)
        for leak in find_leaks(records, train, self.facts["variables"], self.settings):
            self.add_finding(f"Warning, this may leak the label: {leak}")

    def _metrics(self) -> dict[str, metrics.Metric]:
        if classes := self.facts["classes"]:
            names = classes if len(classes) > 2 else None
            return {
                "auroc": metrics.AUROC(names),
                "auprc": metrics.AveragePrecision(names),
                "accuracy": metrics.Accuracy(classes),
            }
        columns = self.facts["label"] if len(self.facts["label"]) > 1 else None
        return {"mse": metrics.MSE(columns), "mae": metrics.MAE(columns)}

    def _scores(self, answers: Tensor, dataset: SubjectDataset) -> dict[str, float]:
        return {name: metric(answers, dataset.targets) for name, metric in self._metrics().items()}


def _training_cohort(cohort: Cohort, partition: Partition, data: str) -> Cohort:
    is_train = np.array([split == "train" for split in partition.splits])
    if not is_train.any():
        raise DataError(f"{data} has no training split.")
    return Cohort(cohort.indices[is_train], cohort.targets[is_train], cohort.classes)
