"""What `fit` was asked to do: its data, the run's length, when to validate, and how to extend a run."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypedDict

from treadle._data.feeds import Feed
from treadle._data.streams.stream import StreamFeed
from treadle._engine.progress import Length, Progress
from treadle._engine.score_names import is_ema_set_name
from treadle.errors import SettingError, did_you_mean, require_whole_number
from treadle.schedules._schedule import Clock, Schedule

_UNIT_OF_ABBREVIATION = {
    "step": "steps",
    "epoch": "epochs",
    "s": "seconds",
    "sec": "seconds",
    "min": "minutes",
    "h": "hours",
}
_SECONDS_PER_UNIT = {"seconds": 1, "minutes": 60, "hours": 3600}


class FitOptions(TypedDict, total=False):
    """The keyword arguments of `Trainer.fit`, which documents them."""

    epochs: int | None
    steps: int | None
    validate_every: int | str
    validate_first: bool
    extend: Literal["stretch", "keep"] | None
    accept_changes: bool


@dataclass(frozen=True)
class Interval:
    """How often something is done, such as validating or saving a checkpoint."""

    count: float
    unit: Literal["steps", "epochs", "seconds"]

    @classmethod
    def parse(cls, name: str, value: object, *, allow_time: bool) -> "Interval":
        """Read the `value` of the argument `name`: `200`, `"2epochs"`, or with `allow_time` also `"5min"`."""
        match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*)", str(value).strip().lower())
        if match and (count := float(match[1])) > 0:
            unit = _full_unit(match[2] or "steps")
            if unit in _SECONDS_PER_UNIT and allow_time:
                return cls(count * _SECONDS_PER_UNIT[unit], "seconds")
            if unit == "steps" and count.is_integer():
                return cls(int(count), "steps")
            if unit == "epochs" and count.is_integer():
                return cls(int(count), "epochs")
        forms = "steps (200), epochs ('2epochs')"
        if allow_time:
            forms += " or time ('30s', '5min', '1h')"
        raise SettingError(f"{name}={value!r} is no interval. Give {forms}.")

    def is_due(self, progress: Progress, seconds_since_last: float = 0.0) -> bool:
        if self.unit == "epochs":
            return progress.batch == 0 and progress.epoch % self.count == 0
        if self.unit == "steps":
            return progress.step % self.count == 0
        return seconds_since_last >= self.count


class FitPlan:
    """The checked arguments of one `fit`, and what follows from them for a run at a given `Progress`."""

    def __init__(self, train: Feed, val: Mapping[str, Feed], options: FitOptions) -> None:
        _check_option_names(options)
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
        for feed in self.feeds.values():
            if isinstance(feed, StreamFeed):
                feed.accept_changes = self.accept_changes

    @property
    def feeds(self) -> dict[str, Feed]:
        """The training feed and the validation feeds, by the names of their sets."""
        return {"train": self.train, **self.val}

    @property
    def total_steps(self) -> int | None:
        """The run's steps, as far as they can be foreseen. None for epochs of data that has no length."""
        return self.length.amount if self._epochs is None else self._steps_in(self._epochs)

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
        return progress.stopped is not None or self._amount_done(progress) >= self.length.amount

    def is_validation_due(self, progress: Progress) -> bool:
        return self.validate_every.is_due(progress) or self.is_over(progress)

    def validates_before_training(self, progress: Progress) -> bool:
        """Return whether `validate_first` was asked for and is still to be done."""
        return self._validate_first and bool(self.val) and progress.step == 0 and not progress.has_row

    def clock(self, progress: Progress) -> Clock:
        """Return the run's position as the learning-rate schedules read it."""
        epochs = progress.horizon_epochs
        if epochs is None and progress.horizon and self.train.batches_per_epoch:
            epochs = progress.horizon // self.train.batches_per_epoch
        return Clock(progress.step, progress.epoch, progress.horizon, epochs, self.train.steps_in)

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
        affects_schedule = bool(dependent) and progress.horizon != self.total_steps
        if affects_schedule:
            self._check_extend(old_length, folder, dependent)
        if progress.ended:
            progress.finished_lengths.append(old_length)
        progress.length = self.length
        if not affects_schedule or self._extend == "stretch":
            self._set_horizon(progress)
        change = f"length: {old_length} -> {self.length}"
        return f"{change} (schedule: {self._extend})" if affects_schedule else change

    def _refuse_if_past_length(self, progress: Progress, folder: Path) -> None:
        reached = progress.step if self.length.unit == "steps" else progress.current_epoch
        if reached > self.length.amount:
            raise SettingError(
                f"{folder} was set to {progress.length} and is at epoch {progress.current_epoch}, step "
                f"{progress.step}, so it cannot end after {self.length}. Set it back, or name another folder for a "
                "new run."
            )

    def _check_extend(self, old_length: Length, folder: Path, schedules: Sequence[Schedule]) -> None:
        """Raise unless `extend=` makes a choice that these schedules, which depend on the length, can follow."""
        if self._extend is None:
            raise SettingError(
                f"{folder} was set to {old_length}, not {self.length}, and its schedule depends on that. Choose "
                "extend=stretch to lay the schedule over the new length, or extend=keep to leave it, at its last "
                "learning rate past its end."
            )
        if self._extend == "stretch" and not all(schedule.can_stretch for schedule in schedules):
            raise SettingError(
                "To stretch a torch scheduler, build it for the new length and pass accept_changes=True."
            )

    def _amount_done(self, progress: Progress) -> int:
        """Return how much of the run is done, in the unit of this plan's length."""
        return progress.step if self.length.unit == "steps" else progress.epoch

    def _set_horizon(self, progress: Progress) -> None:
        progress.horizon = self.total_steps
        progress.horizon_epochs = self._epochs

    def _steps_in(self, epochs: int) -> int | None:
        steps = self.train.steps_in(epochs)
        return None if steps is None else int(steps)


def _full_unit(word: str) -> str | None:
    """Return the unit that a word stands for: `"minutes"` for `"min"`, `"mins"` and `"minutes"`."""
    if word in _UNIT_OF_ABBREVIATION.values():
        return word
    return _UNIT_OF_ABBREVIATION.get(word) or _UNIT_OF_ABBREVIATION.get(word.removesuffix("s"))


def _check_option_names(options: FitOptions) -> None:
    known = FitOptions.__annotations__
    for name in options:
        if name not in known:
            means_validation_data = name.endswith("data")  # such as Keras's `validation_data`
            advice = " Use val=." if means_validation_data else did_you_mean(name, known)
            raise SettingError(f"fit has no argument {name!r}.{advice}")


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
