"""When a run saves a checkpoint, and which of its checkpoints are pinned."""

from treadle._engine.intervals import Interval
from treadle._engine.plan import FitPlan
from treadle._engine.progress import Progress
from treadle.errors import SettingError


class SavePolicy:
    """The Trainer's `checkpoint_every` and `pin_every`. Without the first, the run has no checkpoints."""

    def __init__(self, checkpoint_every: int | str | None, pin_every: int | str | None) -> None:
        self._save_every = None
        self._pin_every = None
        if checkpoint_every is not None:
            self._save_every = Interval.parse("checkpoint_every", checkpoint_every, allow_time=True)
        if pin_every is not None:
            self._pin_every = Interval.parse("pin_every", pin_every, allow_time=False)
            self._require_checkpoints("pin_every")

    @property
    def saves_checkpoints(self) -> bool:
        return self._save_every is not None

    def check_plan(self, plan: FitPlan) -> None:
        if plan.deadline is not None:
            self._require_checkpoints("max_time")

    def is_save_due(self, progress: Progress, seconds_since_last: float) -> bool:
        if self._save_every is None:
            return progress.has_row  # the best weights may be new, and their index is all that is saved
        return self._save_every.is_due(progress, seconds_since_last) or self.is_pin_due(progress)

    def is_pin_due(self, progress: Progress) -> bool:
        return self._pin_every is not None and progress.step > 0 and self._pin_every.is_due(progress)

    def _require_checkpoints(self, argument: str) -> None:
        if not self.saves_checkpoints:
            raise SettingError(f"{argument} needs checkpoints, and checkpoint_every=None saves none.")
