"""The samples with the highest loss, which are often those with a wrong label."""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from treadle._step.batch_losses import BatchLosses

_NUM_TRACKED = 100
_NUM_SHOWN = 20


class HardestSamples:
    """Tracks the highest losses by the samples' indices in the data set.

    An epoch counts as much as all before it together, so that one unlucky crop does not put a sample first.
    """

    def __init__(self) -> None:
        self._this_epoch: dict[int, float] = {}
        self._earlier_epochs: dict[int, float] = {}
        self._threshold = -math.inf
        """A loss no higher than this cannot be among this epoch's highest."""

    def add(self, batch_indices: Sequence[Any], batch_losses: BatchLosses) -> None:
        """Add a micro-batch's losses, which are on the host. `batch_indices` are those of its whole batch."""
        losses = batch_losses.per_sample or []
        positions = batch_losses.positions
        if math.isnan(sum(losses)):
            losses = [math.inf if math.isnan(loss) else loss for loss in losses]
        if not losses or max(losses) <= self._threshold:
            return
        if len(positions) != len(losses) or max(positions) >= len(batch_indices):  # the samples cannot be identified
            return
        if not any(weight for _, weight in batch_losses.terms.values()):
            return
        for position, loss in zip(positions, losses, strict=True):
            index = batch_indices[position]
            if loss > self._threshold and hasattr(index, "__index__"):
                self._this_epoch[int(index)] = loss
        if len(self._this_epoch) > 2 * _NUM_TRACKED:
            self._this_epoch = _highest(self._this_epoch)
            self._threshold = min(self._this_epoch.values())

    def top_by_name(self, name_of: Callable[[int], str], *, ends_epoch: bool = False) -> list[dict[str, Any]]:
        """Return the hardest samples' "name", "loss" and "index", highest first. `ends_epoch` starts a new epoch."""
        smoothed = self._smoothed_losses(ends_epoch=ends_epoch)
        if ends_epoch:
            self._earlier_epochs = smoothed
            self._this_epoch = {}
            self._threshold = -math.inf
        samples_by_name: dict[str, dict[str, Any]] = {}
        for index, loss in list(smoothed.items())[: 2 * _NUM_SHOWN]:  # several indices may have one name
            name = name_of(index)
            samples_by_name.setdefault(name, {"name": name, "loss": loss, "index": index})
        return list(samples_by_name.values())[:_NUM_SHOWN]

    def state_dict(self) -> dict[str, Any]:
        return {"now": self._this_epoch, "before": self._earlier_epochs, "floor": self._threshold}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._this_epoch = state["now"]
        self._earlier_epochs = state["before"]
        self._threshold = state["floor"]

    def _smoothed_losses(self, *, ends_epoch: bool) -> dict[int, float]:
        """Return the highest means of a sample's loss in this epoch and in the earlier ones."""
        current = _highest(self._this_epoch)
        earlier = self._earlier_epochs
        if not (current and earlier):
            return current
        # A sample that is not listed had at most the lowest loss that is. Within an epoch it may also be yet to come.
        lowest_current = min(current.values())
        lowest_earlier = min(earlier.values())
        assumed = dict.fromkeys(earlier, lowest_current) if ends_epoch else earlier
        means = {index: (loss + earlier.get(index, lowest_earlier)) / 2 for index, loss in (assumed | current).items()}
        return _highest(means)


def _highest(losses: Mapping[int, float]) -> dict[int, float]:
    """Return the `_NUM_TRACKED` highest losses, highest first."""
    return dict(heapq.nlargest(_NUM_TRACKED, losses.items(), key=itemgetter(1)))
