"""The `timeseries` recipe: a class or numbers for each subject, from reading the tables to export and prediction."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor, nn

import treadle
from treadle import metrics
from treadle.callbacks import Callback
from treadle.errors import DataError, SettingError
from treadle.recipes import (
    Batching,
    Classifying,
    ClassTask,
    CustomSplits,
    DataToScore,
    Exporting,
    ExportSpec,
    FineTuning,
    MakeLoader,
    Monitoring,
    Pictures,
    Recipe,
    Reporting,
)
from treadle.recipes.outputs import brief_list, score_table
from treadle.recipes.splits import SPLIT_NAMES, facts_of_earlier_run

from . import baseline, findings, pictures
from .cohort import Cohort, labelled_cohort
from .dataset import Observations, Series, SubjectDataset, collate
from .encoding import channel_names, fit_encoding
from .explainer import TimeseriesExplainer
from .export import build_export_spec
from .facts import Scales, TimeseriesFacts
from .folds import TimeseriesFolds
from .identifiers import people_of, remove_identifiers
from .leaks import find_leaks, refuse_leaks
from .manifest import copies_among, earlier_run_facts, inherited_manifests, manifest_facts, recognise, with_earlier_runs
from .network import SeriesNetwork
from .objective import Objective
from .outputs import SubjectWriter
from .partition import Partition, new_partition, partition_to_score, stored_partition
from .reading import read_records, reading_rules
from .records import Records
from .settings import TimeseriesSettings
from .signatures import learn_scales, signatures_of

_MIN_PROBABILITY = 1e-30


class Timeseries(
    Recipe, CustomSplits, Batching, FineTuning, Monitoring, Reporting, Exporting, Classifying, TimeseriesFolds
):
    """Classification or regression of subjects, from their observations at irregular times."""

    Settings = TimeseriesSettings
    Explainer = TimeseriesExplainer
    settings: TimeseriesSettings
    facts: TimeseriesFacts
    REPEATS_FINDINGS = True

    predicted_records: Records
    """Those that `unlabelled` has read last."""

    # Reading the data

    def read(self, data: Path) -> dict[str, SubjectDataset]:
        _, _, datasets = self._read_splits(str(data))
        return datasets

    def read_for_branch(self, data: Path) -> dict[str, SubjectDataset]:
        """Split other subjects than the parent's. They are read and encoded as the parent's were."""
        _, _, datasets = self._read_splits(str(data), is_new_branch=True)
        return datasets

    def read_to_score(self, data: Path, split: str | None) -> DataToScore:
        """Return the subjects that `evaluate` scores. Those that were trained on, and their copies, are left out."""
        records = self._read_records([str(data)])
        cohort = labelled_cohort(records, self.settings, self.facts, self.add_finding)
        recognised = recognise(records, self.facts, self.settings.copies)
        recognised = with_earlier_runs(recognised, records, self.facts, self.settings.copies)
        if recognised.is_own_data:
            for finding in self.facts["training_findings"]:
                self.add_finding(finding, show=False)
        split_name, partition = partition_to_score(
            records,
            cohort,
            recognised,
            split,
            facts=self.facts,
            settings=self.settings,
            data=str(data),
            note_finding=self.add_finding,
        )
        dataset = self._datasets(records, cohort, partition)["test"]
        if not recognised.is_own_data:
            scored = Cohort(dataset.indices, dataset.targets, cohort.classes)
            for finding in find_leaks(records, scored, self.facts["variables"]).findings():
                self.add_finding(finding, show=False)
        return DataToScore(split_name, dataset, recognised.is_own_data)

    def check(self, data: Path, out: Path | None) -> None:
        """Describe the variables and the classes, and plot some subjects, without training."""
        records, train, datasets = self._read_splits(str(data))
        self.say(f"\n{findings.variables_table(records, self.facts['variables'])}\n")
        self.model()  # refuses one that cannot be built
        if classes := self.facts["classes"]:
            self.decision_rule()  # refuses a threshold that does not fit the classes
            counts = {}
            for index, name in enumerate(classes):
                counts[name] = {split: int((dataset.targets == index).sum()) for split, dataset in datasets.items()}
            self.say(f"{score_table(counts, list(datasets), records.label[0])}\n")
        picture = pictures.plot_observations(records, train, self.facts["variables"])
        out = self.save_check_picture(picture, data, out)
        self.say(f"Some subjects' observations: {out}\nNothing would stop training.")

    def loader_options(self, dataset: SubjectDataset, options: dict[str, object]) -> dict[str, object]:
        return options | {"collate_fn": collate, "drop_last": False}

    def _read_records(self, sources: Sequence[str]) -> Records:
        """Read the tables up to the cut-off. For a stored run, note how they differ from its training data."""
        paths = [Path(source) for source in sources]
        records = read_records(paths, self.settings, self.facts, self.say, self.add_finding)
        pa.default_memory_pool().release_unused()  # the tables' text, which Arrow would keep for its next use
        if records.cutoff is not None:
            records.hide_after(records.cutoff)
        if "variables" in self.facts:
            for finding in findings.compare_with_training_data(records, self.facts, self.settings, sources[0]):
                self.add_finding(finding)
        return records

    def _read_splits(
        self, data: str, *, is_new_branch: bool = False
    ) -> tuple[Records, Cohort, dict[str, SubjectDataset]]:
        """Return all records, the training subjects, and the data sets by their split."""
        records = self._read_records([data])
        cohort = labelled_cohort(records, self.settings, self.facts, self.add_finding)
        if self.is_new_run:
            partition = self._split_and_learn(records, cohort, data)
        elif is_new_branch:
            partition = self._split_for_branch(records, cohort, data)
        else:
            partition = stored_partition(records, cohort, self.facts, self.settings)
        train = _training_cohort(cohort, partition, data)
        datasets = self._datasets(records, cohort, partition)

        names = [encoding["name"] for encoding in self.facts["variables"].values()]
        outcomes = brief_list(cohort.classes) if cohort.classes else "a number"
        sizes = ", ".join(f"{len(dataset):,} {split}" for split, dataset in datasets.items())
        self.say(
            f"Found {len(names)} variables ({brief_list(names)}) to predict {brief_list(records.label)} ({outcomes}). "
            f"Subjects: {sizes}."
        )
        return records, train, datasets

    def _datasets(self, records: Records, cohort: Cohort, partition: Partition) -> dict[str, SubjectDataset]:
        observations = Observations(records, self.facts, records.cutoff)
        datasets = {}
        for split in SPLIT_NAMES:
            mask = _is_in_split(partition, split)
            if mask.any():
                datasets[split] = SubjectDataset(
                    observations, cohort.indices[mask], cohort.targets[mask], partition.clusters
                )
        return datasets

    # Learning the facts of a new run

    def _split_and_learn(self, records: Records, cohort: Cohort, data: str) -> Partition:
        """Remove identifiers, find copies, split the subjects, and learn all facts."""
        # Identifiers would hide copies, and copies make an identifier look like a level that many share.
        no_copies = range(len(cohort.indices))
        remove_identifiers(records, people_of(records, cohort.indices, no_copies), self.settings)
        while True:
            scales = learn_scales(records)
            signatures = signatures_of(records, scales)
            copies = copies_among(signatures[cohort.indices], self.settings.copies)
            people = people_of(records, cohort.indices, copies)
            if not remove_identifiers(records, people, self.settings):
                break

        self.facts["training_findings"] = []
        partition = new_partition(records, cohort, copies, self.settings, self._add_training_finding)
        train = _training_cohort(cohort, partition, data)
        self._store_reading(records, train)
        self.facts.update(fit_encoding(records, train.indices, people, self.settings))
        self._learn_targets(records, train)
        self._report_findings(records, train)

        if scales.keys() != self.facts["variables"].keys():  # only these are read from now on
            scales = {key: scales[key] for key in self.facts["variables"]}
            signatures = signatures_of(records, scales)
        self._store_partition(records, cohort, partition, scales, signatures)
        return partition

    def _split_for_branch(self, records: Records, cohort: Cohort, data: str) -> Partition:
        scales = {key: scale for key, scale in learn_scales(records).items() if key in self.facts["variables"]}
        signatures = signatures_of(records, scales)
        copies = copies_among(signatures[cohort.indices], self.settings.copies)
        self.facts["training_findings"] = []
        partition = new_partition(records, cohort, copies, self.settings, self._add_training_finding)
        self._report_findings(records, _training_cohort(cohort, partition, data))
        self._store_partition(records, cohort, partition, scales, signatures)
        return partition

    def _store_partition(
        self, records: Records, cohort: Cohort, partition: Partition, scales: Scales, signatures: np.ndarray
    ) -> None:
        self.facts.update(manifest_facts(records, cohort.indices, partition.splits, scales, signatures))
        self.facts["clusters"] = partition.clusters
        self.facts["earlier_manifests"] = inherited_manifests(earlier_run_facts(self.settings))

    def _store_reading(self, records: Records, train: Cohort) -> None:
        """Store how the tables were understood, so that other data is read in the same way."""
        self.facts["label"] = list(records.label)
        self.facts["classes"] = train.classes
        self.facts["rules"] = reading_rules(self.facts)
        self.facts["by_file"] = records.by_file
        self.facts["times"] = records.times
        self.facts["cutoff"] = records.cutoff
        self.facts["units"] = records.units
        self.facts["group"] = records.group
        self.facts["columns"] = records.columns

    def _learn_targets(self, records: Records, train: Cohort) -> None:
        """Learn the classes' shares, or for regression the labels' means and standard deviations."""
        if train.classes:
            counts = np.bincount(train.targets, minlength=len(train.classes))
            self.facts["shares"] = (counts / len(train.targets)).tolist()
            return
        if np.isnan(train.targets).all(0).any():
            raise DataError(f"One of the labels {brief_list(records.label)} is given for no training subject.")
        means = np.nanmean(train.targets, 0)
        stds = np.nanstd(train.targets, 0)
        self.facts["target_scales"] = [means.tolist(), np.where(stds, stds, 1).tolist()]

    def _report_findings(self, records: Records, train: Cohort) -> None:
        for remark in findings.describe_reading(records):
            self.say(remark)
        for finding in findings.describe_unused_variables(records, self.facts["variables"]):
            self._add_training_finding(finding)
        leaks = find_leaks(records, train, self.facts["variables"])
        refuse_leaks(leaks, records, self.settings)
        for finding in leaks.findings():
            self._add_training_finding(finding)

    def _add_training_finding(self, text: str) -> None:
        """Add a finding that is made once, when the run starts, and not whenever data is read."""
        self.facts["training_findings"].append(text)
        self.add_finding(text)

    # Training and scoring

    def model(self) -> nn.Module:
        return SeriesNetwork(self.settings, self.facts)

    def load_initial(self, trainer: treadle.Trainer, source: Path) -> None:
        """Load the initial weights, unless they are those of a run with other variables.

        Weights belong to variables by their positions, so those of other variables would fit, and be wrong.
        """
        if source.is_dir() and (source_facts := facts_of_earlier_run(self.settings)):
            variables = self.facts["variables"]
            source_variables = source_facts.get("variables") or {}
            for static in (True, False):
                if channel_names(source_variables, static=static) != channel_names(variables, static=static):
                    raise SettingError(
                        f"{source} has the variables {brief_list(list(source_variables))}, "
                        f"not {brief_list(list(variables))}."
                    )
        super().load_initial(trainer, source)

    def scoring(self) -> dict[str, object]:
        """Return the Trainer's objective and metrics."""
        return {"objective": Objective(self.facts), "metrics": self._metrics()}

    def class_task(self) -> ClassTask | None:
        """Return the classes, or `None` for a regression. Of two, the second is the positive one."""
        classes = self.facts["classes"]
        if not classes:
            return None
        return ClassTask(classes, self.facts["shares"], positive=1 if len(classes) == 2 else None)

    def logits(self, output: Tensor) -> Tensor:
        """The output is the mean of the members' probabilities."""
        return output.clamp(min=_MIN_PROBABILITY).log()

    def headline(self) -> Sequence[str]:
        return "auroc", "auprc", "accuracy", "mse", "mae"

    def explain_scores(self) -> str:
        classes = self.facts["classes"]
        if self.settings.positive:
            return f"The class 1 stands for {self.facts['label'][0]} being {' or '.join(self.settings.positive)}."
        if classes and len(classes) == 2:
            return f"auprc is that of finding {classes[1]}; positive= chooses another."
        return ""

    def callbacks(self, val: SubjectDataset, make_loader: MakeLoader) -> list[Callback]:
        """Return a callback that plots the validation predictions against their targets."""

        def draw(predictions: Tensor) -> dict[str, Image.Image]:
            if classes := self.facts["classes"]:
                return {"curves": pictures.plot_class_curves(predictions.numpy(), val.targets, classes)}
            return {"values": pictures.plot_predictions(predictions.numpy(), val.targets, self.facts["label"])}

        return [Pictures(make_loader(val), Objective(self.facts).predict, draw)]

    def trivial_baseline(self, dataset: SubjectDataset) -> tuple[str, dict[str, float]]:
        """Return the name and the scores of always predicting the training classes' shares, or the labels' means."""
        mean = self.facts["shares"] if self.facts["classes"] else self.facts["target_scales"][0]
        predictions = torch.tensor(mean).expand(len(dataset), -1)
        return "the training mean", self._scores(predictions, dataset, use_rule=False)

    def fitted_baselines(self, datasets: Mapping[str, SubjectDataset], split: str) -> dict[str, dict[str, float]]:
        """Return the scores of gradient-boosted trees. They need no validation, so they may be fitted on `val` too."""
        train = [dataset for name, dataset in datasets.items() if name not in (split, "test")]
        num_classes = len(self.facts["classes"] or ())
        predictions = baseline.boosted_tree_predictions(train, datasets[split], num_classes)
        return {"boosted trees": self._scores(predictions, datasets[split], use_rule=True)}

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

    def _scores(self, predictions: Tensor, dataset: SubjectDataset, *, use_rule: bool) -> dict[str, float]:
        if self.facts["classes"]:
            return self.baseline_scores(predictions, torch.as_tensor(dataset.targets), use_rule=use_rule)
        return {name: metric(predictions, dataset.targets) for name, metric in self._metrics().items()}

    # Export and prediction

    def export_spec(self) -> ExportSpec:
        spec = build_export_spec(self.settings, self.facts)
        return self.with_decisions(spec) if self.facts["classes"] else spec

    def unlabelled(self, inputs: Sequence[Path]) -> SubjectDataset:
        records = self._read_records([str(source) for source in inputs])
        self.predicted_records = records
        observations = Observations(records, self.facts, records.cutoff)
        num_subjects = len(records.subjects)
        return SubjectDataset(observations, np.arange(num_subjects), np.zeros(num_subjects))

    def batch_output(self, model: nn.Module, batch: Series) -> Tensor:
        return Objective(self.facts).predict(model, batch)

    def prediction_writer(self, out: Path) -> SubjectWriter:
        return SubjectWriter(self, out)


def _is_in_split(partition: Partition, split: str) -> np.ndarray:
    return np.array([subject_split == split for subject_split in partition.splits])


def _training_cohort(cohort: Cohort, partition: Partition, data: str) -> Cohort:
    is_train = _is_in_split(partition, "train")
    if not is_train.any():
        raise DataError(f"{data} has no training split.")
    return Cohort(cohort.indices[is_train], cohort.targets[is_train], cohort.classes)
