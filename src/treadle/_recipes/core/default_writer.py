"""The CSV file that `treadle predict` writes for a recipe that has no writer of its own."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol, cast

from torch import Tensor
from torch.utils.data import Dataset, Subset

from treadle._recipes.core.mixins import Forward
from treadle._recipes.core.recipe import USER_RECIPES, Recipe, SizedDataset
from treadle._recipes.core.writer import PredictionWriter
from treadle._run.names import is_run
from treadle._run.text import csv_lines
from treadle.errors import DataError, SettingError


class NamedDataset(SizedDataset, Protocol):
    """A data set that names its samples."""

    def sample_name(self, index: int) -> str: ...


def with_sample_names(dataset: SizedDataset) -> NamedDataset:
    """Return the data set if it names its samples, and else one that names them by their indices."""
    if hasattr(dataset, "sample_name"):
        return cast(NamedDataset, dataset)
    return _NamedByIndex(cast(Dataset, dataset), range(len(dataset)))


class _NamedByIndex(Subset):
    def sample_name(self, index: int) -> str:
        return str(index)


class OutputWriter(PredictionWriter[Recipe]):
    """Writes a row of the model's outputs for each sample.

    Args:
        unlabelled: gives the data set of the inputs, and the function that predicts a batch.
        training_data: the path of the run's data, if it is known.
    """

    def __init__(
        self,
        recipe: Recipe,
        out: Path,
        unlabelled: Callable[[Sequence[str]], tuple[NamedDataset, Forward]],
        training_data: str | None,
    ) -> None:
        super().__init__(recipe, out, [".csv"])
        self._name = type(recipe).__name__
        self._unlabelled = unlabelled
        self._training_data = [training_data] if training_data else []

    def read(self, inputs: Sequence[str], staged: Path) -> None:
        self._require_apart_from([*inputs, *self._training_data])
        self.dataset, self.forward = self._unlabelled(inputs)
        self.inputs = inputs
        self._staged = staged
        if not len(self.dataset):
            raise DataError(f"{self._name}.unlabelled found no samples in {', '.join(inputs)}.")

    def sources(self) -> Iterator[object]:
        """Yield every file of the inputs, since it is not known which the recipe reads, and the recipe's code."""
        yield from super().sources()
        for recipe_class in USER_RECIPES.values():
            yield from _source_files(recipe_class)
        yield from map(self.dataset.sample_name, range(len(self.dataset)))

    def rows(self, part: range, predictions: object) -> dict[str, bytes]:
        if not isinstance(predictions, Tensor) or len(predictions) != len(part):
            raise SettingError(f"predict writes a row for each sample, so {self._name} must give one tensor.")
        header = ["sample", *(f"output_{number}" for number in range(predictions[0].numel()))]
        if part.start and self._columns_so_far() != len(header):
            raise SettingError(f"predict writes a table, so {self._name} must give outputs of one size.")
        rows: list[Sequence[object]] = [header] if part.start == 0 else []
        for index, output in zip(part, predictions, strict=True):
            rows.append([self.dataset.sample_name(index), *output.flatten().tolist()])
        return {self.main_file: csv_lines(rows)}

    def summary(self) -> str:
        return f"{len(self.dataset):,} prediction(s) in {self.destination.folder / self.main_file}"

    def _require_apart_from(self, sources: Sequence[str]) -> None:
        """Raise if the predictions would lie within data. A run's own folder has been checked for that already."""
        folder = self.destination.folder
        if is_run(folder.parent):
            return
        for source in sources:
            if folder.resolve().is_relative_to(Path(source).resolve()):
                raise SettingError(
                    f"The predictions would lie within {source}, where {self._name} could take them for data. "
                    "Name an --out outside it."
                )

    def _columns_so_far(self) -> int:
        with (self._staged / self.main_file).open("rb") as file:
            return file.readline().count(b",") + 1


def _source_files(recipe_class: type[Recipe]) -> list[Path]:
    """Return the file that defines a recipe, or all Python files of its folder if that is a package."""
    module = inspect.getmodule(recipe_class)
    file = Path(getattr(module, "__file__", None) or "?")
    if getattr(module, "__package__", None):
        return sorted(file.parent.rglob("*.py"))
    return [file]
