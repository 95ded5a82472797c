"""Keeping the weights of chosen epochs: every Nth, the last N, or the best N (top-k checkpoints)."""

import math
from collections.abc import Mapping, Sequence

from treadle.callbacks._hooks import Callback, Loop
from treadle.errors import SettingError, require_whole_number


class KeepWeights(Callback):
    """Keep the weights of chosen epochs, for `trainer.load("epoch-10")`. An epoch that any rule chooses is kept.

    Args:
        every: keep each epoch whose number is a multiple of this.
        last: keep this many of the latest epochs.
        best: keep this many of the best epochs.
        monitor: the metric that ranks the epochs for `best`.
    """

    def __init__(self, *, every: int | None = None, last: int = 0, best: int = 0, monitor: str = "val/loss") -> None:
        if every is None and not last and not best:
            raise SettingError("KeepWeights needs every=, last= or best=, or it would keep nothing.")
        self._every = None if every is None else require_whole_number("KeepWeights' every", every, 1)
        self._num_last = require_whole_number("KeepWeights' last", last, 0)
        self._num_best = require_whole_number("KeepWeights' best", best, 0)
        self._monitor = monitor
        self.ranked: list[tuple[float, int]] = []
        """The (cost, epoch) of the best epochs, with the lowest cost first. Checkpoints store it by this name."""

    def watches(self) -> Sequence[str]:
        return [self._monitor] if self._num_best else []

    def on_start(self, trainer: Loop) -> None:
        if trainer.step == 0:  # this callback may have served another run
            self._forget_scores()

    def _forget_scores(self) -> None:
        """The engine also calls this in a branch."""
        self.ranked = []

    def on_eval(self, trainer: Loop, scores: Mapping[str, float]) -> None:
        current_epoch = trainer.epoch
        if scores["epoch"] != current_epoch:  # a row within an epoch
            return
        may_expire = {current_epoch - self._num_last, *self._best_epochs()}
        value = scores.get(self._monitor, math.nan)
        if self._num_best and not math.isnan(value):
            cost = -value if trainer.higher_is_better(self._monitor) else value
            self.ranked = sorted([*self.ranked, (cost, current_epoch)])[: self._num_best]
        if self._should_keep(current_epoch, current_epoch):
            trainer.keep_weights(f"epoch-{current_epoch}")
        for epoch in may_expire:
            if not self._should_keep(epoch, current_epoch):
                trainer.drop_weights(f"epoch-{epoch}")

    def _best_epochs(self) -> list[int]:
        return [epoch for _, epoch in self.ranked]

    def _should_keep(self, epoch: int, current_epoch: int) -> bool:
        is_nth = self._every is not None and epoch % self._every == 0
        is_recent = epoch > current_epoch - self._num_last
        return is_nth or is_recent or epoch in self._best_epochs()
