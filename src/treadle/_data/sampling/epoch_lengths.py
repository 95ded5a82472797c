"""How many steps the epochs have: counted for those that were drawn, and forecast on a copy of the sampler."""

import itertools
import math
from collections.abc import Callable

from treadle._data.sampling import samplers
from treadle._data.sampling.order import SampleOrder
from treadle.errors import SettingError

_TRIAL_SAMPLES = 2**20
"""After drawing this many, a trial believes a `__len__` that has been right so far."""


class EpochLengths:
    """Converts epochs to steps, for a sampler whose epochs may differ in length.

    Args:
        first_length: The number of steps in the first epoch, if it is known.
        forecast: Given a number of epochs, returns the lengths of that many or fewer. The last length then goes on.
    """

    def __init__(self, first_length: int | None, forecast: Callable[[int], list[int]] | None) -> None:
        self.by_first_epoch: dict[int, int] = {} if first_length is None else {0: first_length}
        """The length of each drawn epoch that differs from the one before."""
        self._num_drawn = len(self.by_first_epoch)
        self._forecast = forecast
        self._forecast_totals = [0]
        """For each epoch, the forecast number of steps before it."""
        self._num_forecast = 0
        self._future_length: int | None = None
        self._steps_cache: dict[float, float] = {}

    def record(self, epoch: int, length: int) -> None:
        """Record the length of an epoch that was drawn, and forget any later ones."""
        lengths = {start: steps for start, steps in self.by_first_epoch.items() if start < epoch}
        if not lengths or lengths[max(lengths)] != length:
            lengths[epoch] = length
        self.restore(lengths, epoch + 1)

    def restore(self, by_first_epoch: dict[int, int], num_drawn: int) -> None:
        self.by_first_epoch = by_first_epoch
        self._num_drawn = num_drawn if by_first_epoch else 0
        self._steps_cache.clear()

    def steps_in(self, epochs: float, future_length: int | None) -> float:
        """Return the number of steps in the first `epochs` epochs.

        `future_length` is that of the epochs that are not drawn yet, if it is known without a forecast.
        """
        if future_length != self._future_length:
            self._future_length = future_length
            self._steps_cache.clear()
        if epochs not in self._steps_cache:
            whole_epochs = math.floor(epochs)
            steps_at_end = self._steps_before(math.ceil(epochs))
            self._steps_cache[epochs] = steps_at_end
            if whole_epochs != epochs:
                steps_at_start = self._steps_before(whole_epochs)
                self._steps_cache[epochs] = steps_at_start + (epochs - whole_epochs) * (steps_at_end - steps_at_start)
        return self._steps_cache[epochs]

    def _steps_before(self, epoch: int) -> int:
        num_drawn = min(epoch, self._num_drawn)
        starts = [start for start in self.by_first_epoch if start < num_drawn]
        drawn_steps = 0
        for start, stop in itertools.pairwise([*starts, num_drawn]):
            drawn_steps += self.by_first_epoch[start] * (stop - start)
        if epoch == num_drawn:
            return drawn_steps

        latest_length = self._future_length or (self.by_first_epoch[starts[-1]] if starts else None)
        forecast_steps = self._forecast_between(num_drawn, epoch) if self._forecast else 0
        if latest_length is None:
            return forecast_steps
        forecast_was_right = self._forecast and self._forecast_between(num_drawn - 1, num_drawn) == latest_length
        if forecast_was_right:
            return drawn_steps + forecast_steps
        return drawn_steps + latest_length * (epoch - num_drawn)

    def _forecast_between(self, start_epoch: int, stop_epoch: int) -> int:
        return self._forecast_before(stop_epoch) - self._forecast_before(start_epoch)

    def _forecast_before(self, epoch: int) -> int:
        if epoch > self._num_forecast and self._forecast:
            num_epochs = max(epoch, 2 * self._num_forecast)
            self._forecast_totals = [0, *itertools.accumulate(self._forecast(num_epochs))]
            self._num_forecast = num_epochs
        totals = self._forecast_totals
        if epoch < len(totals):
            return totals[epoch]
        if len(totals) == 1:
            return 0
        last_length = totals[-1] - totals[-2]
        return totals[-1] + (epoch - len(totals) + 1) * last_length


def lengths_by_trial(order: SampleOrder, num_epochs: int, *, may_draw: bool) -> list[int]:
    """Return the lengths of the first epochs of an order that is not used for anything else.

    Without `may_draw`, only the sampler's `__len__` is asked.
    """
    lengths: list[int] = []
    sample_budget = _TRIAL_SAMPLES
    len_was_right = True
    try:
        for epoch in range(num_epochs):
            trusts_len = len_was_right and sample_budget < 0 and (len(set(lengths)) == 1 or _has_set_epoch(order))
            if trusts_len or not may_draw:
                samplers.set_epoch(order.loader, epoch)
                length = samplers.declared_length(order.loader)
                if not length:
                    break
            else:
                first_chunk = order.chunk_at(epoch, 0)
                declared_length = samplers.declared_length(order.loader)
                if first_chunk.ends_epoch or declared_length is None:
                    length = max(chunk.stop for chunk in order.finite_chunks(epoch))
                    sample_budget -= length * len(first_chunk.batches[0])
                else:  # too long to count
                    length = declared_length
                    sample_budget = -1
                    order.start_over()
                    order.next_epoch = epoch + 1
                len_was_right &= declared_length == length
            lengths.append(length)
    except Exception as error:  # a later epoch may need what training will tell the sampler
        if not lengths and isinstance(error, SettingError):
            raise
    return lengths


def _has_set_epoch(order: SampleOrder) -> bool:
    return any(hasattr(sampler, "set_epoch") for sampler in samplers.sampler_chain(order.loader))
