"""The table of a cross-validation: each sample's split, fold, truth and prediction."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from treadle import _nest
from treadle._commands.folds import classes
from treadle._commands.folds.members import Member, average
from treadle._commands.folds.parts import sample_names
from treadle._commands.folds.scoring_function import ScoringFunction
from treadle._commands.trainer_setup import make_loader
from treadle._recipes.core.cross_validating import CrossValidating
from treadle._recipes.core.decisions.mixin import as_classifier
from treadle._recipes.core.mixins import mixin_or_default
from treadle._recipes.core.recipe import SizedDataset
from treadle._run.text import csv_lines

Columns = Mapping[str, Sequence[object]]
"""By their headings."""

_MAX_NUMBERS = 256
"""A target or an output with more numbers for each sample, such as a mask, is left out."""


class TablePart(NamedTuple):
    """The rows of one fold's held-out samples, or of the test split, which has no fold."""

    split: str
    fold: int | None
    dataset: SizedDataset
    columns: Columns


def table_bytes(parts: Sequence[TablePart]) -> bytes:
    """Return the CSV file. A part leaves the cells of a column that it lacks empty."""
    headings = list(dict.fromkeys(heading for part in parts for heading in part.columns))
    content = [csv_lines([["sample", "split", "fold", *headings]])]
    content += [csv_lines(_rows(part, headings)) for part in parts]
    return b"".join(content)


def _rows(part: TablePart, headings: Sequence[str]) -> Iterator[list[object]]:
    # If a collate function has dropped or packed samples, it is not known whose the cells are.
    columns = {heading: column for heading, column in part.columns.items() if len(column) == len(part.dataset)}
    for index, name in enumerate(sample_names(part.dataset)):
        cells = [columns[heading][index] if heading in columns else None for heading in headings]
        yield [name, part.split, part.fold, *map(_rounded, cells)]


def _rounded(cell: object) -> object:
    """Keep the digits that float32 has, and write a whole number as one."""
    if not isinstance(cell, float) or not math.isfinite(cell):
        return cell
    return int(cell) if cell.is_integer() else float(f"{cell:.7g}")


def predicted_columns(members: Sequence[Member], datasets: Sequence[SizedDataset]) -> Columns:
    """Return the truth of some samples, and the members' mean prediction. `datasets` has them as each reads them."""
    first = members[0].job
    if as_classifier(first.recipe):
        return classes.columns_of(first, classes.classify(members, datasets))
    hooks = mixin_or_default(first.recipe, CrossValidating)
    has_own_columns = hooks.table_forward(datasets[0]) is not None
    predictions = []
    for member, dataset in zip(members, datasets, strict=True):
        trainer = member.trainer()
        forward = mixin_or_default(member.job.recipe, CrossValidating).table_forward(dataset)
        forward = forward or _Numbers(ScoringFunction(member.job, trainer.device))
        predictions.append(trainer.predict(make_loader(member.job, dataset), forward))
    rows = average(predictions, first)
    return hooks.table_columns(datasets[0], rows) if has_own_columns else _number_columns(rows)


class _Numbers:
    """A `forward` that gives (samples, 2, numbers): the target's and the output's, padded with NaN."""

    def __init__(self, function: ScoringFunction) -> None:
        self._function = function

    def __call__(self, model: nn.Module, batch: Any) -> Tensor:
        result = self._function(model, batch)
        num_samples = _nest.guess_batch_size(batch)
        return torch.stack([_padded(result.target, num_samples), _padded(result.output, num_samples)], 1)


def _padded(value: object, num_samples: int) -> Tensor:
    numbers = torch.empty(num_samples, 0)
    if isinstance(value, Tensor) and value.shape[:1] == (num_samples,) and value[0].numel() <= _MAX_NUMBERS:
        numbers = value.reshape(num_samples, -1).float().cpu()
    return pad(numbers, (0, _MAX_NUMBERS - numbers.shape[1]), value=math.nan)


def _number_columns(rows: Tensor) -> Columns:
    """Name the numbers. If the truth is the index of one of several outputs, the prediction is that of the highest."""
    truth, outputs = (_without_padding(numbers) for numbers in rows.unbind(1))
    columns = _named("truth", truth)
    is_class = truth.shape[1] == 1 < outputs.shape[1] and torch.isin(truth, torch.arange(outputs.shape[1])).all()
    if is_class:
        return columns | {"prediction": outputs.argmax(1).tolist()} | _named("output", outputs)
    return columns | _named("prediction", outputs)


def _without_padding(numbers: Tensor) -> Tensor:
    used = (~numbers.isnan()).any(0).nonzero()
    return numbers[:, : int(used.max()) + 1 if len(used) else 0]


def _named(kind: str, numbers: Tensor) -> dict[str, Sequence[object]]:
    if numbers.shape[1] == 1:
        return {kind: numbers[:, 0].tolist()}
    return {f"{kind}_{index}": column for index, column in enumerate(numbers.T.tolist())}
