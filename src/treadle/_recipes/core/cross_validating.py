"""The optional part of a recipe that says how the folds of a cross-validation are joined and listed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from treadle._recipes.core.mixins import Forward


class CrossValidating:
    """How the folds' models and scores are joined, and what the table of samples shows.

    A recipe with `CustomSplits` of its own must subclass it to take `folds`, and must split with `split_items`.
    """

    def ensemble(self, models: Sequence[nn.Module]) -> nn.Module | None:
        """Return one model made of the folds' models, or `None` to average what each of them predicts.

        Define it if predictions cannot be averaged, as masks cannot. The model is used with the first fold's facts.

        Args:
            models: the folds' models, in evaluation mode.
        """
        return None

    def pooled_metrics(self, folds: Sequence[Self]) -> Mapping[str, Any] | None:
        """Return the metrics that score all held-out samples in one pass, or `None` for the first fold's.

        Args:
            folds: each fold's recipe, which has read its held-out samples.
        """
        return None

    def pooled_target(self, target: Any, fold: int) -> Any:
        """Return a batch's target as those metrics are to get it. It is asked of the recipe of the batch's fold.

        Args:
            target: what the objective gave.
            fold: the number of the fold that holds the batch out, from 1.
        """
        return target

    def table_forward(self, dataset: Any) -> Forward | None:
        """Return the `forward(model, batch)` that gives `table_columns` a tensor, with a row for each sample.

        With `None`, the table has the numbers of the objective's target and output.

        Args:
            dataset: labelled samples, without augmentation.
        """
        return None

    def table_columns(self, dataset: Any, rows: Tensor) -> Mapping[str, Sequence[object]]:
        """Return the columns of the samples' truth and prediction, by their headings.

        Args:
            dataset: the one that `table_forward` was given.
            rows: what that function gave for all of its samples.
        """
        return {f"output_{index}": column for index, column in enumerate(rows.reshape(len(rows), -1).T.tolist())}


def _mean(outputs: Sequence[Tensor]) -> Tensor:
    return torch.stack([output.float() for output in outputs]).mean(0)


class Ensemble(nn.Module):
    """Gives its inputs to several models, and merges their outputs.

    Args:
        models: models that take the same inputs.
        merge: from a list of their outputs to the ensemble's. By default it is the mean.
    """

    def __init__(self, models: Sequence[nn.Module], merge: Callable[[Sequence[Any]], Any] | None = None) -> None:
        super().__init__()
        self.models = nn.ModuleList(models)
        self._merge = merge or _mean

    def forward(self, *inputs: Any) -> Any:
        """Return the merged output.

        Args:
            inputs: those of each model.
        """
        return self._merge([model(*inputs) for model in self.models])
