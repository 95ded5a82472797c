"""A recipe as the commands run it, with a default in the place of each optional part that it lacks."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from treadle._recipes.core.default_splits import DefaultSplits, existing_path
from treadle._recipes.core.default_writer import OutputWriter, WithSampleNames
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
from treadle._recipes.core.recipe import Recipe
from treadle._recipes.core.settings import Settings
from treadle._recipes.core.writer import PredictionWriter
from treadle.errors import SettingError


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
        self._splits: Any
        """What reads and splits the data, and has the facts to store: the recipe, or `DefaultSplits` around it."""
        if issubclass(recipe_class, CustomSplits):
            self.recipe: Recipe = recipe_class(settings, facts, say)
            self._splits = self.recipe
        else:
            self.recipe = recipe_class(settings, facts and facts.get("own", {}), say)
            self._splits = DefaultSplits(self.recipe, facts)
        self.recipe._findings = list(findings)

        self.batching = mixin_or_default(self.recipe, Batching)
        self.fine_tuning = mixin_or_default(self.recipe, FineTuning)
        self.monitoring = mixin_or_default(self.recipe, Monitoring)
        self.reporting = mixin_or_default(self.recipe, Reporting)
        self._predicting = mixin_or_default(self.recipe, Predicting)

    @property
    def facts(self) -> dict[str, Any]:
        """What the run stores of its data."""
        findings = {"findings": list(self.recipe._findings)} if self.recipe._findings else {}
        return {**self._splits.facts, **findings}

    def read(self, data: str) -> dict[str, Any]:
        """Return the data sets `train` and `val`, and `test` if there is one."""
        return dict(self._splits.read(Path(data)))

    def read_to_score(self, data: str, split: str | None) -> tuple[str, Any]:
        """Return one split's name and its data set, without augmentation."""
        split, dataset, self.is_run_data = self._splits.read_to_score(Path(data), split)
        return split, dataset

    def check(self, data: str, out: Path | None) -> None:
        self._splits.check(Path(data), out)

    def model(self, *, pretrained: bool) -> nn.Module:
        model = self.fine_tuning.pretrained_model() if pretrained else None
        return self.recipe.model() if model is None else model

    def scoring(self) -> dict[str, Any]:
        """Return the Trainer's `loss` or `objective`, and its `metrics`."""
        arguments = dict(self.recipe.scoring())
        if unknown := sorted(arguments.keys() - {"loss", "objective", "metrics"}):
            raise SettingError(f"{self.name}.scoring gave {unknown[0]!r}. It gives loss or objective, and metrics.")
        return {"metrics": {}} | arguments

    def headline(self) -> Sequence[str]:
        return self.reporting.headline() or [*self.scoring()["metrics"], "loss"]

    def export_spec(self) -> ExportSpec:
        if isinstance(self.recipe, Exporting):
            return self.recipe.export_spec()
        if not isinstance(self._splits, DefaultSplits):
            raise SettingError(f"For this, {self.name} must subclass recipes.Exporting and define export_spec.")
        return self._splits.export_spec()

    def unlabelled(self, inputs: Sequence[str]) -> tuple[Any, Forward]:
        """Return the data set of new files, and the function that predicts a batch of it."""
        reads_only_files = isinstance(self._splits, DefaultSplits)
        paths = [existing_path(Path(name)) if reads_only_files else Path(name) for name in inputs]
        dataset = self.recipe.unlabelled(paths)
        forward = self._predicting.prediction_forward(dataset)
        return dataset if hasattr(dataset, "sample_name") else WithSampleNames(dataset), forward

    def prediction_writer(self, out: Path) -> PredictionWriter:
        writer = self._predicting.prediction_writer(out)
        return writer or OutputWriter(self.recipe, out, self.unlabelled, self.facts.get("place"))
