"""The CSV file that `treadle predict` writes for a recipe with `Classifying` that has no writer of its own."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from treadle._recipes.core.decisions.mixin import Classifying
from treadle._recipes.core.default_writer import OutputWriter
from treadle._run.text import csv_lines


class ClassWriter(OutputWriter):
    """Writes each sample's predicted class, and all its probabilities."""

    @property
    def _classifier(self) -> Classifying:
        assert isinstance(self.recipe, Classifying)
        return self.recipe

    def sources(self) -> Iterator[object]:
        yield from super().sources()
        yield self._classifier.calibration

    def rows(self, part: range, predictions: object) -> dict[str, bytes]:
        assert isinstance(predictions, Tensor)
        rule = self._classifier.decision_rule()
        rows: list[Sequence[object]] = []
        if part.start == 0:
            rows.append(["sample", "predicted", *(f"p_{name}" for name in rule.task.classes)])
        for index, name, probabilities in zip(part, rule.names(predictions), predictions.tolist(), strict=True):
            rows.append([self.dataset.sample_name(index), name, *(float(f"{value:.7g}") for value in probabilities)])
        return {self.main_file: csv_lines(rows)}

    def summary(self) -> str:
        rule = self._classifier.decision_rule()
        return "\n".join([rule.description, *rule.caveats, super().summary()])
