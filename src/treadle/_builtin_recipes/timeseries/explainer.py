"""Why `timeseries` predicts what it does, how unsure it is, and its hardest samples."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from treadle import metrics
from treadle.errors import SettingError
from treadle.recipes import DecisionRule, Explainer, Forward
from treadle.recipes.explaining import (
    Example,
    ExplainOptions,
    Importance,
    Predict,
    ScoredPart,
    class_uncertainty,
    classes_in_words,
    doubt_in_words,
)
from treadle.recipes.outputs import score_table

from . import pictures
from .dataset import Series, SubjectDataset
from .importance import pooled_importance, shuffle_variables
from .manifest import copies_among, recognise, with_earlier_runs
from .risk import RiskWriter
from .signatures import signatures_of

if TYPE_CHECKING:
    from .recipe import Timeseries  # noqa: F401


_NUM_PRINTED = 12


class TimeseriesExplainer(Explainer["Timeseries"]):
    """Explains the model by its variables' importance, and a subject by its predictions over time."""

    UNCERTAINTY = (
        "for classes 1 on the boundary of the run's decision rule, and for regression the standard deviation of the "
        "ensemble's members over that of the label"
    )
    SAMPLE_COLUMN = "subject"
    HAS_IMPORTANCE = True

    def example(self, dataset: SubjectDataset, index: int, predict: Predict) -> Example:
        (prediction,) = predict([dataset[index]], self.recipe.prediction_forward(dataset))
        classes = self.recipe.facts["classes"]
        target = dataset.targets[index]
        truth = classes[target] if classes else self._in_words(torch.from_numpy(target))
        return Example(truth, self._in_words(prediction))

    def explanation_writer(self, out: Path, options: ExplainOptions) -> RiskWriter:
        if self.recipe.facts["classes"]:
            options.require_only(["--subject", "--class"], "timeseries")
        else:
            options.require_only(["--subject"], "a regression on time series")
        return RiskWriter(self.recipe, out, options)

    def importance(self, parts: Sequence[ScoredPart], split: str) -> Importance:
        score_name, score = ("auroc", metrics.AUROC()) if self.recipe.facts["classes"] else ("mae", metrics.MAE())
        num_pooled = sum(len(part.dataset) for part in parts)
        shuffled = [
            shuffle_variables(part.dataset, part.recipe.facts, _predictor(part), score, num_pooled) for part in parts
        ]
        results = pooled_importance(shuffled)

        headings = ["loss_increase", "low", "high", "shuffle_std", f"{score_name}_change"]
        count = sum(len(part.groups) for part in shuffled)
        rows: list[list[object]] = [["variable", *headings, "split", "subjects"]]
        for name, *numbers in results:
            rows.append([name, *(float(f"{number:.6g}") for number in numbers), split, count])
        printed = {result.name: dict(zip(headings, result[1:], strict=True)) for result in results[:_NUM_PRINTED]}
        title = f"{split}, {count:,} subjects"
        summary = f"{score_table(printed, headings, title)}\n\nlow and high are the 95% interval of loss_increase."
        return Importance(rows, pictures.plot_importance(results, title), summary)

    def uncertainty_forward(self, dataset: SubjectDataset) -> Forward:
        predict = self.recipe.prediction_forward(dataset)
        if self.recipe.facts["classes"]:
            return predict
        if self.recipe.settings.members == 1:
            raise SettingError("A regression's uncertainty is how its members disagree, and this run has members=1.")
        return partial(_with_disagreement, predict)

    def uncertainty(self, prediction: Tensor) -> tuple[float, str]:
        if self.recipe.facts["classes"]:
            return class_uncertainty(self._rule, prediction), doubt_in_words(self._rule, prediction)
        return float(prediction[-1]), self._in_words(prediction[:-1])

    def without_copies(self, dataset: SubjectDataset, ranked: Iterable[int]) -> Iterator[int]:
        """Recognise the run's subjects and copies as `evaluate` does."""
        facts = self.recipe.facts
        mode = "exact" if self.recipe.settings.copies == "ignore" else self.recipe.settings.copies
        records = self.recipe.predicted_records
        known = with_earlier_runs(recognise(records, facts, mode), records, facts, mode)
        firsts = copies_among(signatures_of(records, facts["manifest"]["scales"]), mode)
        labelled = zip(firsts, known.by_name, known.by_copy, strict=True)
        taken = {first for first, split, split_of_copy in labelled if split or split_of_copy}
        for index in ranked:
            if firsts[index] not in taken:
                taken.add(firsts[index])
                yield index

    @cached_property
    def _rule(self) -> DecisionRule:
        return self.recipe.decision_rule()

    def _in_words(self, values: Tensor) -> str:
        facts = self.recipe.facts
        if facts["classes"]:
            return classes_in_words(self._rule, values)
        named = zip(facts["label"], values.tolist(), strict=True)
        return ", ".join(f"{name} {value:.4g}" for name, value in named if not np.isnan(value))


def _predictor(part: ScoredPart) -> Callable[[Sequence[Series]], Tensor]:
    forward = part.recipe.prediction_forward(part.dataset)
    return lambda subjects: part.predict(subjects, forward)


def _with_disagreement(predict: Forward, model: nn.Module, batch: Series) -> Tensor:
    """Return the predicted values, and after them the members' mean standard deviation on the standardised scale."""
    members = model(batch.ages, batch.values, batch.static)  # (N, members, labels)
    return torch.cat([predict(model, batch), members.std(1).mean(1, keepdim=True)], 1)
