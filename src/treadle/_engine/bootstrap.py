"""How far a score could be off by the luck of the samples: 95% intervals, from drawing them again and again."""

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle import _nest, _seeding
from treadle._data.batch import Batch, MicroBatch
from treadle._engine.objective import Outcome
from treadle._engine.tally import flat
from treadle._world import World
from treadle.errors import SettingError, nearest
from treadle.metrics import Collected, Metric, Summed

_GROUPS = 499
"""More samples than this are drawn in groups, each from all over the set, which bounds the memory."""
_DRAWS_OF_SUMS, _DRAWS_OF_ROWS = 1000, 400
_SUMS_AT_ONCE = 2**14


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
        self._own = {
            name: copy.deepcopy(metric)
            for name, metric in self._metrics.items()
            if isinstance(metric, Summed) and not hasattr(metric, "resampled")
        }
        self._sums: dict[str, dict[int, dict[str, Tensor]]] = {name: defaultdict(dict) for name in self._own}

    def take(self, batch: Batch, part: MicroBatch, outcome: Outcome) -> None:
        """Outputs that have no row for each sample count as one."""
        pair, count = (outcome.output, outcome.target), part.samples
        if outcome.output is None or not self._own:
            return
        has_rows = count > 1 and all(_nest.has_rows(own, count) for own in pair)
        pieces = (
            [[_nest.take(own, slice(n, n + 1), count) for own in pair] for n in range(count)] if has_rows else [pair]
        )
        for place, piece in enumerate(pieces, part.offset):
            index = batch.indices[place] if place < len(batch.indices) else None
            group = (index if isinstance(index, int) else batch.number * 101 + place) % _GROUPS
            for name, metric in self._own.items():
                metric.reset()
                metric.merge(self._sums[name][group])
                metric.update(*piece)
                self._sums[name][group] = metric.state_dict()

    def intervals(self, world: World, *, is_a_copy: bool) -> dict[str, float]:
        """`NAME_low` and `NAME_high`. The pass's metrics must have been merged."""
        sums = {name: {} if is_a_copy else dict(own) for name, own in self._sums.items()}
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


def _of_sums(metric: Summed, sums: list[tuple[int, dict[str, Tensor]]], rng: np.random.Generator) -> Iterator[Any]:
    groups, places = np.unique([group for group, _ in sums], return_inverse=True)
    if len(groups) < 2:
        return
    stacks = {
        key: torch.stack([own.get(key, torch.zeros_like(total, device="cpu")) for _, own in sums])
        for key, total in metric.state_dict().items()
    }
    counts = rng.multinomial(len(groups), np.ones(len(groups)) / len(groups), _DRAWS_OF_SUMS)
    at_once = 1 + _SUMS_AT_ONCE // (1 + sum(own[0].numel() for own in stacks.values()))
    for weights in torch.from_numpy(counts[:, places]).split(at_once):
        drawn = {key: torch.tensordot(weights.to(own.dtype), own, 1) for key, own in stacks.items()}
        for number in range(len(weights)):
            yield metric.score({key: own[number] for key, own in drawn.items()})


def _of_rows(metric: Collected, rng: np.random.Generator) -> Iterator[Any]:
    rows, own = metric.rows(), copy.copy(metric)
    count = _nest.num_samples(rows[0])
    if count < 2 or not all(isinstance(leaf, Tensor) and leaf.shape[:1] == (count,) for leaf in _nest.leaves(rows)):
        return
    for _ in range(_DRAWS_OF_ROWS):
        chosen = torch.from_numpy(rng.integers(count, size=count))
        own.reset()
        own.merge({"batches": [_nest.map_tensors(itemgetter(chosen), rows)]})
        try:
            yield own.compute()
        except (ValueError, ArithmeticError, LookupError):  # such as a draw with one class only
            continue
