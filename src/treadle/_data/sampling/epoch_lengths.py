"""How many steps the epochs have: those that were drawn, and by a trial on a copy of the sampler, those to come."""

import itertools
import math
from collections.abc import Callable

from treadle._data.sampling import samplers
from treadle._data.sampling.order import Order
from treadle.errors import SettingError

_TRIAL_SAMPLES = 2**20
"""After drawing this many, a trial believes a `__len__` that has been right so far."""


class EpochLengths:
    """`forecast(count)` gives the lengths of that many epochs or fewer. Past those, the last length goes on."""

    def __init__(self, first: int | None, forecast: Callable[[int], list[int]] | None) -> None:
        self.seen: dict[int, int] = {} if first is None else {0: first}
        """The length of each drawn epoch that differs from the one before."""
        self._drawn = len(self.seen)
        self._forecast = forecast
        self._forecast_ends = [0]
        self._asked = 0
        self._upcoming: int | None = None
        self._answers: dict[float, float] = {}

    def note(self, epoch: int, length: int) -> None:
        """An epoch was drawn."""
        earlier = {start: steps for start, steps in self.seen.items() if start < epoch}
        is_as_before = bool(earlier) and earlier[max(earlier)] == length
        self.restore(earlier if is_as_before else earlier | {epoch: length}, epoch + 1)

    def restore(self, seen: dict[int, int], drawn: int) -> None:
        self.seen = seen
        self._drawn = drawn if seen else 0
        self._answers.clear()

    def steps_in(self, epochs: float, upcoming: int | None) -> float:
        """`upcoming` is the length of the epochs that are not drawn yet, if that is known without a forecast."""
        if upcoming != self._upcoming:
            self._upcoming = upcoming
            self._answers.clear()
        if epochs not in self._answers:
            whole = math.floor(epochs)
            steps = self._steps_before(math.ceil(epochs))
            self._answers[epochs] = steps
            if whole != epochs:
                before = self._steps_before(whole)
                self._answers[epochs] = before + (epochs - whole) * (steps - before)
        return self._answers[epochs]

    def _steps_before(self, epoch: int) -> int:
        drawn = min(epoch, self._drawn)
        starts = [start for start in self.seen if start < drawn]
        steps = sum(self.seen[start] * (stop - start) for start, stop in itertools.pairwise([*starts, drawn]))
        if epoch == drawn:
            return steps
        latest = self._upcoming or (self.seen[starts[-1]] if starts else None)
        foreseen = self._foreseen_before(epoch) - self._foreseen_before(drawn) if self._forecast else 0
        if latest is None:
            return foreseen
        was_foreseen = self._forecast and self._foreseen_before(drawn) - self._foreseen_before(drawn - 1) == latest
        return steps + (foreseen if was_foreseen else latest * (epoch - drawn))

    def _foreseen_before(self, epoch: int) -> int:
        if epoch > self._asked and self._forecast:
            count = max(epoch, 2 * self._asked)
            self._forecast_ends = [0, *itertools.accumulate(self._forecast(count))]
            self._asked = count
        ends = self._forecast_ends
        if epoch < len(ends):
            return ends[epoch]
        return ends[-1] + (epoch - len(ends) + 1) * (ends[-1] - ends[-2]) if len(ends) > 1 else 0


def lengths_by_trial(order: Order, count: int, *, may_draw: bool) -> list[int]:
    """The lengths of the first epochs of an order that is not used for anything else."""
    lengths: list[int] = []
    room = _TRIAL_SAMPLES
    is_len_right = True
    try:
        for epoch in range(count):
            is_len_enough = is_len_right and room < 0 and (len(set(lengths)) == 1 or _has_set_epoch(order))
            if is_len_enough or not may_draw:
                samplers.set_epoch(order.loader, epoch)
                length = samplers.declared_length(order.loader)
                if not length:
                    break
            else:
                first = order.stretch_at(epoch, 0)
                declared = samplers.declared_length(order.loader)
                if first.ends_epoch or declared is None:
                    length = max(stretch.stop for stretch in order.finite_stretches(epoch))
                    room -= length * len(first.batches[0])
                else:  # too long to count
                    length = declared
                    room = -1
                    order.start_over()
                    order.next_epoch = epoch + 1
                is_len_right &= declared == length
            lengths.append(length)
    except Exception as error:  # a later epoch may need what training will tell the sampler
        if not lengths and isinstance(error, SettingError):
            raise
    return lengths


def _has_set_epoch(order: Order) -> bool:
    return any(hasattr(sampler, "set_epoch") for sampler in samplers.chain_of(order.loader))
