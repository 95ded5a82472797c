"""The samples with the highest loss, which are often those with a wrong label."""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from treadle._scoring.accumulator import BatchLosses

_KEPT, _SHOWN = 100, 20


class HardestSamples:
    """An epoch counts as much as all before it, so that one unlucky crop does not put a sample first."""

    def __init__(self) -> None:
        self._now: dict[int, float] = {}
        self._before: dict[int, float] = {}
        self._floor = -math.inf

    def add(self, indices: Sequence[Any], entry: BatchLosses) -> None:
        losses = entry.per_sample or []
        if math.isnan(sum(losses)):
            losses = [math.inf if math.isnan(loss) else loss for loss in losses]
        if not losses or max(losses) <= self._floor:
            return
        if len(entry.places) != len(losses) or max(entry.places) >= len(indices):
            return
        if not any(weight for _, weight in entry.terms.values()):
            return
        for place, loss in zip(entry.places, losses, strict=True):
            index = indices[place]
            if loss > self._floor and hasattr(index, "__index__"):
                self._now[int(index)] = loss
        if len(self._now) > 2 * _KEPT:
            self._now = _highest(self._now)
            self._floor = min(self._now.values())

    def named(self, name_of: Callable[[int], str], *, ends_epoch: bool = False) -> list[dict[str, Any]]:
        now, before = _highest(self._now), self._before
        if before and now:  # one that is not listed had at most the lowest that is
            lows = min(now.values()), min(before.values())
            later = {index: lows[0] if ends_epoch else loss for index, loss in before.items()} | now
            now = _highest({index: (loss + before.get(index, lows[1])) / 2 for index, loss in later.items()})
        if ends_epoch:
            self._now, self._before, self._floor = {}, now, -math.inf
        losses: dict[str, float] = {}
        for index, loss in list(now.items())[: 2 * _SHOWN]:
            losses.setdefault(name_of(index), loss)
        return [{"name": name, "loss": loss} for name, loss in list(losses.items())[:_SHOWN]]

    def state_dict(self) -> dict[str, Any]:
        return {"now": self._now, "before": self._before, "floor": self._floor}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._now, self._before, self._floor = state["now"], state["before"], state["floor"]


def _highest(losses: Mapping[int, float]) -> dict[int, float]:
    return dict(heapq.nlargest(_KEPT, losses.items(), key=itemgetter(1)))
