"""Early stopping: end a run when a metric stops improving, or when it misses a target."""

import math
from collections.abc import Mapping, Sequence

from treadle.callbacks._hooks import Callback, Loop
from treadle.errors import SettingError, require_whole_number


class EarlyStop(Callback):
    """Early stopping: end the run once a metric has stopped improving.

    Args:
        monitor: the metric's name in the history.
        patience: the number of validations in a row without an improvement after which the run ends.
        min_delta: an improvement must beat the best value by more than this.
    """

    def __init__(self, monitor: str = "val/loss", patience: int = 5, *, min_delta: float = 0.0) -> None:
        if not (patience >= 0 and min_delta >= 0):
            raise SettingError(f"patience and min_delta must be 0 or more, not {patience} and {min_delta}.")
        self._monitor = monitor
        self._patience = patience
        self._min_delta = min_delta
        # Checkpoints store the public attributes by name.
        self.best = -math.inf
        """The best value so far, negated if lower is better."""
        self.waited = 0
        """The number of validations since the last improvement."""

    def watches(self) -> Sequence[str]:
        return [self._monitor]

    def settings(self) -> Mapping[str, object]:
        return {"monitor": self._monitor, "patience": self._patience, "min_delta": self._min_delta}

    def on_start(self, trainer: Loop) -> None:
        trainer.higher_is_better(self._monitor)  # refuses a metric whose direction is unknown
        if trainer.step == 0:  # this callback may have served another run
            self._forget_scores()
        elif self.waited >= self._patience:  # the user has asked a stopped run for more
            self.waited = 0

    def on_eval(self, trainer: Loop, scores: Mapping[str, float]) -> None:
        if self._monitor not in scores:
            return
        sign = 1 if trainer.higher_is_better(self._monitor) else -1
        value = scores[self._monitor] * sign
        if value > self.best + self._min_delta:  # false for NaN
            self.best = value
            self.waited = 0
            self._improved(trainer)
        else:
            self.waited += 1
            if self.waited >= self._patience:
                self._stalled(trainer)

    def _forget_scores(self) -> None:
        """Count from the next validation. The engine also calls this in a branch."""
        self.best = -math.inf
        self.waited = 0

    def _improved(self, trainer: Loop) -> None:
        """Called at each new best value. The plateau schedule overrides it."""

    def _stalled(self, trainer: Loop) -> None:
        """Called when the patience has run out. The plateau schedule overrides it."""
        trainer.stop(f"{self._monitor} did not improve {self.waited} times in a row")


class StopIfWorse(Callback):
    """Give up on a run whose metric has not reached a target by a given epoch. The metric is checked once.

    Args:
        monitor: the metric's name in the history.
        than: the target. The run ends if the metric is worse than this.
        epoch: when to check. If that epoch has no validation, the first one after it counts.
    """

    def __init__(self, monitor: str, *, than: float, epoch: int) -> None:
        self._monitor = monitor
        self._target = than
        self._epoch = require_whole_number("StopIfWorse's epoch", epoch, 0)
        self.judged = False
        """Whether the metric has been checked. Checkpoints store it by this name."""

    def watches(self) -> Sequence[str]:
        return [self._monitor]

    def settings(self) -> Mapping[str, object]:
        return {"monitor": self._monitor, "than": self._target, "epoch": self._epoch}

    def on_start(self, trainer: Loop) -> None:
        trainer.higher_is_better(self._monitor)  # refuses a metric whose direction is unknown
        if trainer.step == 0:  # this callback may have served another run
            self.judged = False

    def on_eval(self, trainer: Loop, scores: Mapping[str, float]) -> None:
        if self.judged or trainer.epoch < self._epoch or self._monitor not in scores:
            return
        self.judged = True
        value = scores[self._monitor]
        meets_target = value >= self._target if trainer.higher_is_better(self._monitor) else value <= self._target
        if not meets_target:  # NaN meets no target
            trainer.stop(f"{self._monitor} was {value:.4g} at epoch {trainer.epoch}, short of {self._target:g}")
