"""How far a score could be off by the luck of the samples: 95% intervals, from drawing them again and again."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle import _nest, _seeding
from treadle._data.batch import Batch, MicroBatch
from treadle._engine.objective import Outcome
from treadle._engine.tally import flat
from treadle._world import World
from treadle.errors import DataError, SettingError, nearest
from treadle.metrics import AUROC, AveragePrecision, Collected, Metric, Summed

_GROUPS = 499
"""More samples than this are drawn in groups, each from all over the set, which bounds the memory."""
_DRAWS_OF_SUMS, _DRAWS_OF_ROWS = 1000, 400
_SUMS_AT_ONCE = 2**20


class Bootstrap:
    def __init__(self, metrics: Mapping[str, Metric], wanted: Collection[str] | None) -> None:
        """`metrics` are those of the pass. `wanted` names scores; by default all that are numbers."""
        self._wanted = wanted
        owners = {
            asked: [name for name in metrics if f"{asked}/".startswith(f"{name}/")] for asked in wanted or metrics
        }
        if (unknown := [asked for asked, own in owners.items() if not own]) and "" not in metrics:
            raise SettingError(f"There is no metric {unknown[0]!r} to give an interval.{nearest(unknown[0], metrics)}")
        self._metrics = {
            name: own for name, own in metrics.items() if not name or any(name in o for o in owners.values())
        }
        self._summed = {
            name: copy.deepcopy(metric)
            for name, metric in self._metrics.items()
            if isinstance(metric, Summed) and not hasattr(metric, "resampled")
        }
        self._sums: dict[str, dict[int, dict[str, Tensor]]] = {name: {} for name in self._summed}

    def take(self, batch: Batch, part: MicroBatch, outcome: Outcome) -> None:
        """Add each sample's sums to those of its group. Outputs that have no row for each sample count as one."""
        if outcome.output is None or not self._summed:
            return
        pair = (outcome.output, outcome.target)
        by_sample = _by_sample(pair, part.samples)
        places = part.places() or range(part.offset, part.offset + part.samples)
        for name, metric in list(self._summed.items()):
            whole = _sums_of(metric, pair)
            if not self._sums[name] and _gives_a_matrix(metric):  # it gets no interval, and its sums may be vast
                del self._summed[name]
                continue
            for place, sums in zip(places, _sums_by_sample(metric, by_sample, whole), strict=False):
                index = batch.indices[place] if place < len(batch.indices) else None
                group = (index if isinstance(index, int) else batch.number * 101 + place) % _GROUPS
                metric.reset()
                metric.merge(self._sums[name].get(group, {}))
                metric.merge(sums)
                self._sums[name][group] = metric.state_dict()

    def intervals(self, world: World, *, is_a_copy: bool) -> dict[str, float]:
        """`NAME_low` and `NAME_high`. The pass's metrics must have been merged."""
        sums = {name: {} if is_a_copy else by_group for name, by_group in self._sums.items()}
        by_rank = world.gather(_nest.map_tensors(Tensor.cpu, sums))
        drawn: dict[str, list[float]] = defaultdict(list)
        for name, metric in self._metrics.items():
            rng = np.random.default_rng(_seeding.derive((0, "bootstrap")))
            if hasattr(metric, "resampled"):
                scores = metric.resampled(rng)
            elif isinstance(metric, Summed):
                scores = _of_sums(metric, [item for own in by_rank for item in own[name].items()], rng)
            else:
                scores = _of_rows(metric, rng) if isinstance(metric, Collected) else ()
            for score in scores:
                numbers = {key: value for key, value in flat(name, score).items() if not isinstance(value, list)}
                if not numbers:  # a matrix
                    break
                for key, value in numbers.items():
                    drawn[key] += [value] * (math.isfinite(value) and (not self._wanted or key in self._wanted))
        return {
            f"{key}_{side}": float(f"{np.quantile(values, share):.6g}")
            for key, values in drawn.items()
            for side, share in (("low", 0.025), ("high", 0.975))
            if len(values) > _DRAWS_OF_ROWS / 2
        }


def _by_sample(pair: tuple[Any, Any], samples: int) -> list[tuple[Any, Any]]:
    """Each sample's output and target, if both have a row for each."""
    if samples > 1 and all(_nest.has_rows(column, samples) for column in pair):
        with suppress(DataError):
            return [_nest.take(pair, slice(row, row + 1), samples) for row in range(samples)]
    return []


def _sums_of(metric: Summed, pair: tuple[Any, Any]) -> dict[str, Tensor]:
    metric.reset()
    metric.update(*pair)
    return metric.state_dict()


def _sums_by_sample(metric: Summed, pairs: list[tuple[Any, Any]], whole: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Each sample's sums if they add up to the batch's, and else the batch's alone.

    An output may have as many rows as the batch has samples by chance, as a confusion matrix may.
    """
    with suppress(Exception):
        by_sample = [_sums_of(metric, pair) for pair in pairs]
        totals = {key: sum(sums[key] for sums in by_sample if key in sums) for key in whole}
        if by_sample and all(_are_close(totals[key], whole[key]) for key in whole):
            return by_sample
    return [whole]


def _are_close(total: Any, expected: Tensor) -> bool:
    """The tolerance allows for a metric that sums in half precision."""
    error = (total - expected).abs().nan_to_num(0).sum()
    return total.shape == expected.shape and bool(error <= 1e-6 + 0.02 * expected.abs().nan_to_num(0).sum())


def _gives_a_matrix(metric: Summed) -> bool:
    with suppress(Exception):  # one batch may be too little to score
        return getattr(metric.compute(), "ndim", 0) > 1
    return False


def _of_sums(metric: Summed, sums: list[tuple[int, dict[str, Tensor]]], rng: np.random.Generator) -> Iterator[Any]:
    groups, places = np.unique([group for group, _ in sums], return_inverse=True)
    if len(groups) < 2:
        return
    totals = metric.state_dict()
    # Sparse, since a group has seen few of many classes. Counts are exact in float64.
    matrices = {
        key: _sparse_columns([of_group.get(key) for _, of_group in sums], totals[key].numel()) for key in totals
    }
    counts = rng.multinomial(len(groups), np.ones(len(groups)) / len(groups), _DRAWS_OF_SUMS)
    at_once = 1 + _SUMS_AT_ONCE // (1 + sum(total.numel() for total in totals.values()))
    for weights in torch.from_numpy(counts[:, places]).double().split(at_once):
        drawn = {key: torch.sparse.mm(matrix, weights.T).T.to(totals[key].dtype) for key, matrix in matrices.items()}
        drawn = {key: values.contiguous().view(-1, *totals[key].shape) for key, values in drawn.items()}
        for number in range(len(weights)):
            yield metric.score({key: values[number] for key, values in drawn.items()})


def _sparse_columns(columns: list[Tensor | None], length: int) -> Tensor:
    """A sparse matrix with each of these tensors, flattened, as a column."""
    zeros = torch.zeros(length)
    sparse = [(zeros if column is None else column).flatten().double().to_sparse() for column in columns]
    return torch.stack(sparse, 1).coalesce()


def _sample_taker(rows: Any, samples: int) -> tuple[int, Callable[[np.ndarray], Any]]:
    """How many there are to draw from, which is 0 if the fields share no rows, and a function that takes a draw."""
    if samples and all(isinstance(leaf, Tensor) and samples in leaf.shape for leaf in _nest.leaves(rows)):

        def take(draw: np.ndarray) -> Any:  # in whichever dimension they were joined
            chosen = torch.from_numpy(draw)
            return _nest.map_tensors(lambda tensor: tensor.index_select(tensor.shape.index(samples), chosen), rows)

        return samples, take
    try:
        count = _nest.num_samples(rows)  # of packed rows, such as tokens, each is drawn by itself
        _nest.take(rows, slice(1), count)
    except DataError:
        count = 0
    return count, lambda draw: _nest.take(rows, draw, count)


def _of_rows(metric: Collected, rng: np.random.Generator) -> Iterator[Any]:
    try:
        rows = metric._joined()
    except DataError:  # another library's metric, which is given its batches one by one
        return
    count, take = _sample_taker(rows, sum(size or 0 for size in metric._sizes))
    draws = (rng.integers(count, size=count) for _ in range(_DRAWS_OF_ROWS * (count > 1)))
    if type(metric) is AUROC or type(metric) is AveragePrecision:  # a subclass may compute something else
        yield from metric._resampled(draws)
        return
    resampled = copy.copy(metric)
    for draw in draws:
        resampled.reset()
        resampled.merge({"batches": [tuple(take(draw))]})
        try:
            yield resampled.compute()
        except (ValueError, ArithmeticError, LookupError):  # such as a draw with one class only
            continue
