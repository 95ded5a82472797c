"""A recipe as the commands run it, with a default in the place of each optional part that it lacks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from treadle._formats.tables import text_encoding
from treadle._recipes.core.data_reader import CustomSplitsReader, DataReader
from treadle._recipes.core.decisions.mixin import as_classifier
from treadle._recipes.core.decisions.writer import ClassWriter
from treadle._recipes.core.default_splits import DefaultSplitsReader
from treadle._recipes.core.default_writer import NamedDataset, OutputWriter, with_sample_names
from treadle._recipes.core.export_spec import ExportSpec
from treadle._recipes.core.mixins import (
    Batching,
    CustomSplits,
    Exporting,
    FineTuning,
    Forward,
    Monitoring,
    Predicting,
    Reporting,
    mixin_or_default,
)
from treadle._recipes.core.recipe import Recipe, SizedDataset, findings_of, restore_findings, take_findings
from treadle._recipes.core.settings import Settings, monitored_score
from treadle._recipes.core.split_names import reading_split_names
from treadle._recipes.core.writer import PredictionWriter
from treadle._recipes.image.samples import SampleDataset
from treadle._recipes.image.settings import ImageSettings, fitted_to
from treadle.errors import SettingError

_SCORING_KEYS = {"loss", "objective", "val_objective", "metrics"}


class Job:
    """One recipe, with its settings and, for a stored run, the facts that were stored."""

    def __init__(
        self,
        recipe_class: type[Recipe],
        settings: Settings,
        stored_facts: Mapping[str, Any] | None,
        say: Callable[[str], None],
    ) -> None:
        self.name = recipe_class.__name__
        if missing := sorted(recipe_class.__abstractmethods__):
            raise SettingError(f"The recipe {self.name} lacks the method(s) {', '.join(missing)}.")
        self.settings = settings
        self.is_run_data = True
        """Whether the data that was last read is that of the run."""

        facts = None if stored_facts is None else dict(stored_facts)
        findings = facts.pop("findings", []) if facts else []
        reader_class = CustomSplitsReader if issubclass(recipe_class, CustomSplits) else DefaultSplitsReader
        self._reader: DataReader = reader_class(recipe_class, settings, facts, say)
        self.recipe = self._reader.recipe
        restore_findings(self.recipe, findings)

        self.batching = mixin_or_default(self.recipe, Batching)
        self.fine_tuning = mixin_or_default(self.recipe, FineTuning)
        self.monitoring = mixin_or_default(self.recipe, Monitoring)
        self.reporting = mixin_or_default(self.recipe, Reporting)
        self._predicting = mixin_or_default(self.recipe, Predicting)

    @property
    def facts(self) -> dict[str, Any]:
        """What the run stores of its data."""
        facts = dict(self._reader.facts)
        if findings := findings_of(self.recipe):
            facts["findings"] = findings
        return facts

    def read(self, data: str) -> dict[str, SizedDataset]:
        """Return the data sets `train` and `val`, and `test` if there is one."""
        with self._reading_files():
            return self._with_settings_fitted(self._reader.read(Path(data)))

    def read_for_branch(self, data: str) -> dict[str, SizedDataset]:
        """Return those of a branch of the stored run, on other data than that run had."""
        take_findings(self.recipe)
        with self._reading_files():
            return self._with_settings_fitted(self._reader.read_for_branch(Path(data)))

    def settle(self, settings: Settings) -> None:
        """Give the job and its recipe these settings, which have a value in the place of an `auto`."""
        self.settings = settings
        self.recipe.settings = settings

    @contextmanager
    def _reading_files(self) -> Iterator[None]:
        """Apply the settings that every reader of files follows."""
        with text_encoding(self.settings.encoding), reading_split_names(self.settings.split_names):
            yield

    def _with_settings_fitted(self, datasets: Mapping[str, SizedDataset]) -> dict[str, SizedDataset]:
        """Settle the settings that depend on the data, and give the training set its fixed views."""
        train = datasets["train"]
        settings = self.settings
        if settings.monitor == "auto":
            settings = settings.model_copy(update={"monitor": self._score_to_monitor(datasets["val"])})
        if isinstance(settings, ImageSettings):
            settings = fitted_to(settings, len(train))
            if isinstance(train, SampleDataset) and isinstance(settings.views, int):
                train._fix_views(settings.views, settings.seed)
        self.settle(settings)
        return dict(datasets)

    def _score_to_monitor(self, val: SizedDataset) -> str:
        """A validation split with one class gives a classifier nothing to rank."""
        if as_classifier(self.recipe) and isinstance(val, SampleDataset):
            strata = {sample.stratum for sample in val.samples}
            if len(strata) == 1 and None not in strata:
                return "loss"
        return self.headline()[0]

    def read_to_score(self, data: str, split: str | None) -> tuple[str, SizedDataset]:
        """Return one split's name and its data set, without augmentation."""
        with self._reading_files():
            split, dataset, self.is_run_data = self._reader.read_to_score(Path(data), split)
        return split, dataset

    def check(self, data: str, out: Path | None) -> None:
        with self._reading_files():
            self._reader.check(Path(data), out)

    def model(self, *, pretrained: bool) -> nn.Module:
        model = self.fine_tuning.pretrained_model() if pretrained else None
        return self.recipe.model() if model is None else model

    def scoring(self) -> dict[str, Any]:
        """Return the Trainer's `loss` or `objective`, its `metrics`, and any `val_objective`."""
        arguments = dict(self.recipe.scoring())
        arguments.pop("higher_is_better", None)
        if unknown := sorted(arguments.keys() - _SCORING_KEYS):
            raise SettingError(
                f"{self.name}.scoring gave {unknown[0]!r}. It gives loss or objective, and metrics. It may add "
                "val_objective and higher_is_better."
            )
        return {"metrics": {}} | arguments

    def monitor(self) -> str | dict[str, str]:
        """Return the Trainer's `monitor`, with its direction if the recipe states one."""
        name = monitored_score(self.settings)
        is_higher_better = self._directions().get(name.partition("/")[2])
        if is_higher_better is None:
            return name
        return {name: "max" if is_higher_better else "min"}

    def _directions(self) -> Mapping[str, bool]:
        return self.recipe.scoring().get("higher_is_better", {})

    def headline(self) -> Sequence[str]:
        return self.reporting.headline() or list(
            dict.fromkeys([*self.scoring()["metrics"], *self._directions(), "loss"])
        )

    def export_spec(self) -> ExportSpec:
        if isinstance(self.recipe, Exporting):
            return self.recipe.export_spec()
        spec = self._reader.default_export_spec()
        classifier = as_classifier(self.recipe)
        return classifier.with_decisions(spec) if classifier else spec

    def unlabelled(self, inputs: Sequence[str]) -> tuple[NamedDataset, Forward]:
        """Return the data set of new files, and the function that predicts a batch of it."""
        with self._reading_files():
            dataset = self.recipe.unlabelled([self._reader.input_path(name) for name in inputs])
        forward = self._predicting.prediction_forward(dataset)
        return with_sample_names(dataset), forward

    def prediction_writer(self, out: Path) -> PredictionWriter:
        writer = self._predicting.prediction_writer(out)
        default_class = ClassWriter if as_classifier(self.recipe) else OutputWriter
        return writer or default_class(self.recipe, out, self.unlabelled, self.facts.get("place"))
