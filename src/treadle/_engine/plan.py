"""What `fit` was asked to do: its data, the run's length, when to validate, and how to extend a run."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Literal, TypedDict

from treadle._data.feeds import Feed
from treadle._data.streams.stream import StreamFeed
from treadle._engine.intervals import Interval, parse_duration
from treadle._engine.progress import Length, Progress
from treadle._engine.score_names import is_ema_set_name
from treadle._engine.usage_checks import check_fit_options
from treadle._remote.location import local_path
from treadle.errors import SettingError, require_whole_number
from treadle.schedules._schedule import Clock, Schedule


class FitOptions(TypedDict, total=False):
    """The keyword arguments of `Trainer.fit`, which documents them."""

    epochs: int | None
    steps: int | None
    validate_every: int | str
    validate_first: bool
    extend: Literal["stretch", "keep"] | None
    accept_changes: bool
    from_checkpoint: str | Path | None
    max_time: str | timedelta | None
    steps_per_epoch: int | None
    validation_steps: int | None
    check_validation: bool


class FitPlan:
    """The checked arguments of one `fit`, and what follows from them for a run at a given `Progress`.

    `started_at` is when `fit` was called, by `time.monotonic`. The time limit counts from then.
    """

    def __init__(self, train: Feed, val: Mapping[str, Feed], options: FitOptions, started_at: float) -> None:
        check_fit_options(options, FitOptions.__annotations__)
        for name, feed in val.items():
            _check_validation_set(name, feed)
        self.train = train
        self.val = val
        self.length = _parse_length(options.get("epochs"), options.get("steps"))
        validate_every = options.get("validate_every", "1epoch")
        self.validate_every = Interval.parse("validate_every", validate_every, allow_time=False)
        self.accept_changes = options.get("accept_changes", False)
        self._validate_first = options.get("validate_first", False)
        self._extend = options.get("extend")
        if self._extend not in (None, "stretch", "keep"):
            raise SettingError(f"extend={self._extend!r} must be 'stretch' or 'keep'.")
        self._epochs = self.length.amount if self.length.unit == "epochs" else None
        self.from_checkpoint = checkpoint_to_branch_from(options)
        self.check_validation = options.get("check_validation", True)
        self.steps_per_epoch = _optional_count(options, "steps_per_epoch")
        self.validation_steps = _optional_count(options, "validation_steps")
        max_time = options.get("max_time")
        self.deadline = None if max_time is None else started_at + parse_duration("max_time", max_time)
        for feed in val.values():
            feed.max_batches = self.validation_steps
        for feed in self.feeds.values():
            if isinstance(feed, StreamFeed):
                feed.accept_changes = self.accept_changes

    @property
    def feeds(self) -> dict[str, Feed]:
        """The training feed and the validation feeds, by the names of their sets."""
        return {"train": self.train, **self.val}

    def total_steps(self, progress: Progress) -> int | None:
        """Return the run's steps, as far as they can be foreseen. None for epochs of data that has no length."""
        horizon = self._horizon
        if horizon is None or self._epochs is None:
            return horizon
        return horizon + progress.schedule_offset

    def steps_in(self, epochs: float) -> float | None:
        """Return the number of steps in the first `epochs` epochs of this data, if it is known."""
        return epochs * self.steps_per_epoch if self.steps_per_epoch else self.train.steps_in(epochs)

    def is_out_of_time(self) -> bool:
        return self.deadline is not None and time.monotonic() >= self.deadline

    def follow_epoch_lengths(self, progress: Progress) -> None:
        """Make the schedules end where the run does. Call this when an epoch's length has become known."""
        if progress.horizon_epochs is not None:
            progress.horizon = self._steps_in(progress.horizon_epochs)

    def is_earlier_stage(self, progress: Progress) -> bool:
        """Return whether the run has finished this `fit` before, and has been extended since.

        A script that trains in stages, with several calls of `fit`, repeats the earlier calls when it resumes.
        """
        return self.length != progress.length and self.length in progress.finished_lengths

    def extends_run(self, progress: Progress) -> bool:
        """Return whether this asks for more than the run was set to."""
        old_length = progress.length or self.length
        if old_length.unit == self.length.unit:
            return self.length.amount > old_length.amount
        return self.length.amount > self._amount_done(progress)

    def is_over(self, progress: Progress) -> bool:
        """Return whether the run was stopped or has reached its length."""
        return progress.stopped is not None or self.is_reached(progress)

    def is_reached(self, progress: Progress) -> bool:
        return self._amount_done(progress) >= self.length.amount

    def is_validation_due(self, progress: Progress) -> bool:
        return self.validate_every.is_due(progress) or self.is_over(progress)

    def validates_before_training(self, progress: Progress) -> bool:
        """Return whether `validate_first` was asked for and is still to be done."""
        return self._validate_first and bool(self.val) and progress.step == 0 and not progress.has_row

    def clock(self, progress: Progress) -> Clock:
        """Return the run's position as the learning-rate schedules read it."""
        epochs = progress.horizon_epochs
        is_in_epochs = epochs is not None
        if not is_in_epochs and progress.horizon and (length := self.steps_per_epoch or self.train.batches_per_epoch):
            epochs = (progress.horizon - progress.schedule_offset) // length
        offset = progress.schedule_offset
        return Clock(progress.step, progress.epoch, progress.horizon, epochs, self.steps_in, offset, is_in_epochs)

    def epoch_label(self, progress: Progress) -> str:
        """Return the epoch as the progress bar shows it, such as `3/10`."""
        if self._epochs is None:
            return str(progress.current_epoch)
        return f"{progress.current_epoch}/{self._epochs}"

    def apply_length(self, progress: Progress, folder: Path, schedules: Sequence[Schedule]) -> str | None:
        """Give the run this plan's length. Return the change in words, if the run had another length before."""
        old_length = progress.length
        if old_length is None:
            progress.length = self.length
            self._set_horizon(progress)
            return None
        if old_length == self.length:
            return None
        self._refuse_if_past_length(progress, folder)
        dependent = [schedule for schedule in schedules if schedule.depends_on_length(self.clock(progress))]
        affects_schedule = bool(dependent) and progress.horizon != self._horizon
        if affects_schedule:
            self._check_extend(old_length, folder, dependent)
        if progress.ended:
            progress.finished_lengths.append(old_length)
        progress.length = self.length
        if not affects_schedule or self._extend == "stretch":
            self._set_horizon(progress)
        change = f"length: {old_length} -> {self.length}"
        return f"{change} (schedule: {self._extend})" if affects_schedule else change

    def apply_length_to_branch(
        self, progress: Progress, parent: Path, schedules: Sequence[Schedule], *, has_other_schedule: bool
    ) -> None:
        """Give a branch this plan's length, and lay the schedules over it unless `extend="keep"` says otherwise."""
        if self._has_passed_length(progress):
            raise SettingError(
                f"{parent} is at epoch {progress.current_epoch}, step {progress.step}, so a branch of it cannot end "
                f"after {self.length}. A branch's length counts from its parent's start."
            )
        old_length = progress.length
        progress.finished_lengths = []
        progress.length = self.length
        if old_length == self.length and not has_other_schedule and self._extend != "stretch":
            return
        clock = self.clock(progress)
        rigid = [schedule for schedule in schedules if schedule.depends_on_length(clock) and not schedule.can_stretch]
        if rigid and self._extend != "keep" and progress.horizon != self._horizon:
            raise SettingError(
                f"The torch scheduler ends after {old_length}, and the branch after {self.length}. Build it for the "
                "branch's length, or pass extend='keep' to stay at its last learning rate past its end."
            )
        if self._extend != "keep":
            self._set_horizon(progress)

    def _has_passed_length(self, progress: Progress) -> bool:
        reached = progress.step if self.length.unit == "steps" else progress.current_epoch
        return reached > self.length.amount

    def _refuse_if_past_length(self, progress: Progress, folder: Path) -> None:
        if self._has_passed_length(progress):
            raise SettingError(
                f"{folder} was set to {progress.length} and is at epoch {progress.current_epoch}, step "
                f"{progress.step}, so it cannot end after {self.length}. Set it back, or name another folder for a "
                "new run, which can branch from an earlier checkpoint with from_checkpoint=."
            )

    def _check_extend(self, old_length: Length, folder: Path, schedules: Sequence[Schedule]) -> None:
        """Raise unless `extend=` makes a choice that these schedules, which depend on the length, can follow."""
        if self._extend is None:
            raise SettingError(
                f"{folder} was set to {old_length}, not {self.length}, and its schedule depends on that. Choose "
                "extend=stretch to lay the schedule over the new length, or extend=keep to leave it, at its last "
                "learning rate past its end. To leave this run as it is, branch into another folder with "
                f"from_checkpoint={folder}."
            )
        if self._extend == "stretch" and not all(schedule.can_stretch for schedule in schedules):
            raise SettingError(
                "To stretch a torch scheduler, build it for the new length and pass accept_changes=True."
            )

    def _amount_done(self, progress: Progress) -> int:
        """Return how much of the run is done, in the unit of this plan's length."""
        return progress.step if self.length.unit == "steps" else progress.epoch

    @property
    def _horizon(self) -> int | None:
        """The total steps of schedules that end where this plan does."""
        return self.length.amount if self._epochs is None else self._steps_in(self._epochs)

    def _set_horizon(self, progress: Progress) -> None:
        progress.horizon = self._horizon
        progress.horizon_epochs = self._epochs

    def _steps_in(self, epochs: int) -> int | None:
        steps = self.steps_in(epochs)
        return None if steps is None else int(steps)


def checkpoint_to_branch_from(options: FitOptions) -> Path | None:
    source = options.get("from_checkpoint")
    if source is None:
        return None
    if not isinstance(source, (str, Path)) or not str(source):
        raise SettingError(f"from_checkpoint= is the path of a run or of one of its checkpoints, not {source!r}.")
    return local_path(source)


def _optional_count(options: FitOptions, name: Literal["steps_per_epoch", "validation_steps"]) -> int | None:
    count = options.get(name)
    return None if count is None else require_whole_number(name, count, 1)


def _check_validation_set(name: object, feed: Feed) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name) or name == "train" or is_ema_set_name(name):
        raise SettingError(f"A validation set cannot be called {name!r}. Use a word such as 'val' or 'night'.")
    if isinstance(feed.loader, Iterator):
        raise SettingError(f"The validation set {name!r} can be read only once. Pass a list or a data set.")


def _parse_length(epochs: int | None, steps: int | None) -> Length:
    if (epochs is None) == (steps is None):
        raise SettingError("Give fit the run's length, either as epochs= or as steps=.")
    if epochs is None:
        return Length(require_whole_number("steps", steps, 1), "steps")
    return Length(require_whole_number("epochs", epochs, 1), "epochs")
