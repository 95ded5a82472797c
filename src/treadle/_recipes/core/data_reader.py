"""`DataReader`, through which a `Job` gets a recipe's data, and the one for a recipe with `CustomSplits`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from treadle._recipes.core.export_spec import ExportSpec
from treadle._recipes.core.mixins import CustomSplits, DataToScore
from treadle._recipes.core.recipe import Recipe, SizedDataset, restore_findings, take_findings
from treadle._recipes.core.settings import Settings
from treadle.errors import SettingError


class DataReader(ABC):
    """Reads and splits a recipe's data. It builds the recipe, since it knows which of a run's facts are the recipe's.

    `CustomSplitsReader` leaves the splitting to the recipe, and `DefaultSplitsReader` does it for the recipe.
    """

    recipe: Recipe

    @property
    @abstractmethod
    def facts(self) -> Mapping[str, Any]:
        """What the run stores of its data, apart from the findings."""

    @abstractmethod
    def read(self, data: Path) -> Mapping[str, SizedDataset]:
        """Return the data sets `train` and `val`, and `test` if there is one."""

    @abstractmethod
    def read_for_branch(self, data: Path) -> Mapping[str, SizedDataset]:
        """Split other data than the stored run's, for a branch of that run. The facts become the branch's."""

    @abstractmethod
    def read_to_score(self, data: Path, split: str | None) -> DataToScore:
        """Return one split for `treadle evaluate`, without augmentation or training samples."""

    @abstractmethod
    def check(self, data: Path, out: Path | None) -> None:
        """Describe the data for `treadle check`."""

    @abstractmethod
    def input_path(self, name: str) -> Path:
        """Return the path of one of the inputs of `treadle predict`."""

    @abstractmethod
    def default_export_spec(self) -> ExportSpec:
        """Describe the model of a recipe without `Exporting`, by what is known of its samples."""


class CustomSplitsReader(DataReader):
    """Passes each call on to a recipe with `CustomSplits`. All of the run's facts are the recipe's."""

    def __init__(
        self,
        recipe_class: type[Recipe],
        settings: Settings,
        stored_facts: Mapping[str, Any] | None,
        say: Callable[[str], None],
    ) -> None:
        self.recipe = recipe_class(settings, stored_facts, say)
        assert isinstance(self.recipe, CustomSplits)
        self._splits: CustomSplits = self.recipe

    @property
    def facts(self) -> Mapping[str, Any]:
        return self.recipe.facts

    def read(self, data: Path) -> Mapping[str, SizedDataset]:
        return self.recipe.read(data)

    def read_for_branch(self, data: Path) -> Mapping[str, SizedDataset]:
        return self._splits.read_for_branch(data)

    def read_to_score(self, data: Path, split: str | None) -> DataToScore:
        stored_findings = take_findings(self.recipe)
        to_score = DataToScore(*self._splits.read_to_score(data, split))
        if to_score.is_run_data and not self._splits.REPEATS_FINDINGS:
            restore_findings(self.recipe, stored_findings)
        return to_score

    def check(self, data: Path, out: Path | None) -> None:
        self._splits.check(data, out)

    def input_path(self, name: str) -> Path:
        """It need not exist: the recipe may have data sets of its own, such as `digits`."""
        return Path(name)

    def default_export_spec(self) -> ExportSpec:
        name = type(self.recipe).__name__
        raise SettingError(f"For this, {name} must subclass recipes.Exporting and define export_spec.")
