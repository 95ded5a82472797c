"""The schedule that reduces the learning rate when a monitored value reaches a plateau."""

from collections.abc import Mapping
from typing import Any

from treadle.callbacks import EarlyStop, Loop
from treadle.schedules._schedule import Clock, Schedule, argument_error


def plateau(
    monitor: str = "val/loss",
    patience: int = 3,
    *,
    factor: float = 0.1,
    min_delta: float = 0.0,
    restore_best: bool = False,
    max_drops: int | None = None,
) -> Schedule:
    """Multiply the learning rate by `factor` once `monitor` has gone `patience` validations without improving.

    Args:
        monitor: The value of the history to follow, such as "val/loss".
        patience: How many validations in a row must bring no improvement.
        factor: What each drop multiplies the learning rate by, between 0 and 1.
        min_delta: A value must beat the best so far by more than this to count as an improvement.
        restore_best: Whether each drop also goes back to the weights that had the best value.
        max_drops: If given, the next plateau after this many drops stops the run.
    """
    if not 0 < factor < 1:
        raise argument_error("plateau", "a factor between 0 and 1", {"factor": factor})
    return _Plateau(monitor, patience, min_delta, factor, restore_best, max_drops)


class _Plateau(EarlyStop, Schedule):
    """Drops the learning rate where early stopping would stop. Checkpoints store its name and public attributes."""

    def __init__(
        self, monitor: str, patience: int, min_delta: float, factor: float, restore_best: bool, max_drops: int | None
    ) -> None:
        super().__init__(monitor, patience, min_delta=min_delta)
        self._drop_factor = factor
        self._restore_best = restore_best
        self._max_drops = max_drops
        self._best_weights_label = f"plateau:{monitor}"
        self.drops = 0
        self.has_weights = False
        """Whether the best weights have been saved, for `restore_best`."""

    def settings(self) -> Mapping[str, Any]:
        return {
            "kind": "plateau",
            **super().settings(),
            "factor": self._drop_factor,
            "restore_best": self._restore_best,
            "max_drops": self._max_drops,
        }

    def on_start(self, trainer: Loop) -> None:
        super().on_start(trainer)
        if trainer.step == 0:
            self.drops = 0

    def _forget_scores(self) -> None:
        super()._forget_scores()
        self.has_weights = False

    def factor(self, clock: Clock) -> float:
        return self._drop_factor**self.drops

    def _improved(self, trainer: Loop) -> None:
        if self._restore_best:
            trainer.keep_weights(self._best_weights_label)
            self.has_weights = True

    def _stalled(self, trainer: Loop) -> None:
        if self._max_drops is not None and self.drops >= self._max_drops:
            trainer.stop(f"{self._monitor} stalled again after {self.drops} drops of the learning rate")
            return
        self.drops += 1
        self.waited = 0
        if self._restore_best and self.has_weights:
            trainer.load(self._best_weights_label)
            trainer.print(f"{self._monitor} stalled: the learning rate drops, from the best weights.")
        else:
            trainer.print(f"{self._monitor} stalled: the learning rate drops.")
