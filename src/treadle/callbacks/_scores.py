"""Callbacks that act on each new row of the history."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.callbacks._hooks import Callback, Loop
from treadle.errors import SettingError, whole_number


class EarlyStop(Callback):
    """Stop once `monitor` has gone `patience` validations without beating its best by more than `min_delta`."""

    def __init__(self, monitor: str = "val/loss", patience: int = 5, *, min_delta: float = 0.0) -> None:
        if not (patience >= 0 and min_delta >= 0):
            raise SettingError(f"patience and min_delta must be 0 or more, not {patience} and {min_delta}.")
        self._monitor, self._patience, self._min_delta = monitor, patience, min_delta
        self.best = -math.inf  # negated, where lower is better
        self.waited = 0

    def watches(self) -> Sequence[str]:
        return [self._monitor]

    def settings(self) -> Mapping[str, Any]:
        return {"monitor": self._monitor, "patience": self._patience, "min_delta": self._min_delta}

    def on_start(self, trainer: Loop) -> None:
        trainer.higher_is_better(self._monitor)  # refuses a value whose direction is unknown
        if trainer.step == 0:  # it may have served another run
            self.best, self.waited = -math.inf, 0
        elif self.waited >= self._patience:  # the user has asked a stopped run for more
            self.waited = 0

    def on_eval(self, trainer: Loop, scores: Mapping[str, float]) -> None:
        if self._monitor not in scores:
            return
        value = scores[self._monitor] * (1 if trainer.higher_is_better(self._monitor) else -1)
        if value > self.best + self._min_delta:  # false for NaN
            self.best, self.waited = value, 0
            self._improved(trainer)
        else:
            self.waited += 1
            if self.waited >= self._patience:
                self._stalled(trainer)

    def _improved(self, trainer: Loop) -> None:
        pass

    def _stalled(self, trainer: Loop) -> None:
        trainer.stop(f"{self._monitor} did not improve {self.waited} times in a row")


class StopIfWorse(Callback):
    """Give up on a run whose `monitor` is worse `than` a value at `epoch`, or at the first validation after it."""

    def __init__(self, monitor: str, *, than: float, epoch: int) -> None:
        self._monitor, self._limit, self._epoch = monitor, than, whole_number("StopIfWorse's epoch", epoch, 0)
        self.judged = False

    def watches(self) -> Sequence[str]:
        return [self._monitor]

    def settings(self) -> Mapping[str, Any]:
        return {"monitor": self._monitor, "than": self._limit, "epoch": self._epoch}

    def on_start(self, trainer: Loop) -> None:
        trainer.higher_is_better(self._monitor)
        self.judged &= trainer.step > 0

    def on_eval(self, trainer: Loop, scores: Mapping[str, float]) -> None:
        if self.judged or trainer.epoch < self._epoch or self._monitor not in scores:
            return
        self.judged, value = True, scores[self._monitor]
        if not (value >= self._limit if trainer.higher_is_better(self._monitor) else value <= self._limit):
            trainer.stop(f"{self._monitor} was {value:.4g} at epoch {trainer.epoch}, short of {self._limit:g}")


class KeepWeights(Callback):
    """Keep the weights of `every` Nth epoch, of the `last` N and of the `best` N, for `trainer.load("epoch-10")`."""

    def __init__(self, *, every: int | None = None, last: int = 0, best: int = 0, monitor: str = "val/loss") -> None:
        if every is None and not last and not best:
            raise SettingError("KeepWeights needs every=, last= or best=, or it would keep nothing.")
        self._every = None if every is None else whole_number("KeepWeights' every", every, 1)
        self._last, self._best = whole_number("KeepWeights' last", last, 0), whole_number("KeepWeights' best", best, 0)
        self._monitor = monitor
        self.ranked: list[tuple[float, int]] = []

    def watches(self) -> Sequence[str]:
        return [self._monitor] if self._best else []

    def on_start(self, trainer: Loop) -> None:
        if trainer.step == 0:
            self.ranked = []

    def on_eval(self, trainer: Loop, scores: Mapping[str, float]) -> None:
        if scores["epoch"] != (now := trainer.epoch):  # a row within an epoch
            return
        doubtful = {now - self._last, *(epoch for _, epoch in self.ranked)}
        if self._best and not math.isnan(value := scores.get(self._monitor, math.nan)):
            cost = -value if trainer.higher_is_better(self._monitor) else value
            self.ranked = sorted([*self.ranked, (cost, now)])[: self._best]
        if self._is_wanted(now, now):
            trainer.keep_weights(f"epoch-{now}")
        for epoch in doubtful:
            if not self._is_wanted(epoch, now):
                trainer.drop_weights(f"epoch-{epoch}")

    def _is_wanted(self, epoch: int, now: int) -> bool:
        is_nth = self._every is not None and epoch % self._every == 0
        return is_nth or epoch > now - self._last or any(epoch == own for _, own in self.ranked)
