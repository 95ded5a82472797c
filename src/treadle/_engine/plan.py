"""What `fit` was asked to do, and how far it has come."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from treadle._data.batch import Batch
from treadle._data.feeds import Feed
from treadle._data.streams.stream import StreamFeed
from treadle.errors import SettingError, nearest, whole_number
from treadle.schedules._schedule import Clock, Schedule

_UNITS = {"step": "steps", "epoch": "epochs", "s": "seconds", "sec": "seconds", "min": "minutes", "h": "hours"}
_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600}


class FitOptions(TypedDict, total=False):
    epochs: int | None
    """The length of the whole run. Give this or `steps`."""
    steps: int | None
    validate_every: int | str
    """Steps, or epochs as in `"2epochs"`. By default every epoch; always at the end."""
    validate_first: bool
    """Validate before the first step too, so that the starting weights compete for best."""
    extend: Literal["stretch", "keep"] | None
    """What becomes of a schedule that depends on the run's length, when the length has changed."""
    accept_changes: bool
    """Go on although the rate, the schedule or other such settings differ from the checkpoint's, and record it."""


@dataclass
class Progress:
    step: int = 0
    epoch: int = 0
    batch: int = 0
    """These three count what is done; `batch` counts within the epoch."""
    length: tuple[int, str] | None = None
    """The length that was asked for, such as `(30, "epochs")`."""
    finished_lengths: list[tuple[int, str]] = field(default_factory=list)
    """Those at which it had finished before it was extended."""
    horizon: int | None = None
    """The steps that the schedules are laid over."""
    horizon_epochs: int | None = None
    """The same in epochs, if it was given so. `horizon` then follows the lengths that the epochs turn out to have."""
    stopped: str | None = None
    """Why a callback stopped the run."""
    stopped_by: str | None = None
    """That callback's name."""
    ended: bool = False
    halved_to: int | None = None
    """The micro-batch size that was found to fit in memory."""
    history: list[dict[str, float]] = field(default_factory=list)

    def advance(self, batch: Batch) -> None:
        self.step += 1
        self.epoch, self.batch = (self.epoch + 1, 0) if batch.ends_epoch else (self.epoch, self.batch + 1)

    @property
    def current_epoch(self) -> int:
        """The epoch of the last step, from 1."""
        return self.epoch + (self.batch > 0)

    @property
    def has_row(self) -> bool:
        return bool(self.history) and self.history[-1]["step"] == self.step


@dataclass(frozen=True)
class Interval:
    count: float
    unit: str
    """`steps`, `epochs` or `seconds`."""

    @classmethod
    def parse(cls, name: str, value: Any, *, timed: bool) -> "Interval":
        match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*)", str(value).strip().lower())
        word = (match[2] or "step") if match else ""
        unit = word if word in _UNITS.values() else _UNITS.get(word) or _UNITS.get(word.removesuffix("s"))
        count = float(match[1]) if match else 0.0
        if count > 0 and unit in _SECONDS and timed:
            return cls(count * _SECONDS[unit], "seconds")
        if count > 0 and unit in ("steps", "epochs") and count.is_integer():
            return cls(int(count), unit)
        forms = "steps (200), epochs ('2epochs')" + (" or time ('30s', '5min', '1h')" if timed else "")
        raise SettingError(f"{name}={value!r} is no interval. Give {forms}.")

    def is_due(self, progress: Progress, seconds: float = 0.0) -> bool:
        if self.unit == "epochs":
            return progress.batch == 0 and progress.epoch % self.count == 0
        return progress.step % self.count == 0 if self.unit == "steps" else seconds >= self.count


class FitPlan:
    def __init__(self, train: Feed, val: Mapping[str, Feed], options: FitOptions) -> None:
        for name in options.keys() - FitOptions.__annotations__.keys():
            advice = " Use val=." if name.endswith("data") else nearest(name, FitOptions.__annotations__)
            raise SettingError(f"fit has no argument {name!r}.{advice}")
        for name in val:
            if (
                not isinstance(name, str)
                or not re.fullmatch(r"\w[\w-]*", name)
                or name == "train"
                or name.endswith("_ema")
            ):
                raise SettingError(f"A validation set cannot be called {name!r}. Use a word such as 'val' or 'night'.")
            if isinstance(val[name].loader, Iterator):
                raise SettingError(f"The validation set {name!r} can be read only once. Pass a list or a data set.")
        self.train, self.val = train, val
        self.length = _length(options.get("epochs"), options.get("steps"))
        self.validate_every = Interval.parse("validate_every", options.get("validate_every", "1epoch"), timed=False)
        self._validate_first = options.get("validate_first", False)
        self.extend, self.accept_changes = options.get("extend"), options.get("accept_changes", False)
        if self.extend not in (None, "stretch", "keep"):
            raise SettingError(f"extend={self.extend!r} must be 'stretch' or 'keep'.")
        self._epochs = self.length[0] if self.length[1] == "epochs" else None
        for feed in self.feeds.values():
            if isinstance(feed, StreamFeed):
                feed.accept_changes = self.accept_changes

    @property
    def feeds(self) -> dict[str, Feed]:
        return {"train": self.train, **self.val}

    @property
    def total_steps(self) -> int | None:
        """As far as it can be foreseen. None for epochs of data that has no length."""
        return self.length[0] if self._epochs is None else self._steps_in(self._epochs)

    def follow_epoch_lengths(self, progress: Progress) -> None:
        """Call this when an epoch's length has come to light, so that the schedules end where the run does."""
        if progress.horizon_epochs is not None:
            progress.horizon = self._steps_in(progress.horizon_epochs)

    def note_script_is_behind(self) -> None:
        for feed in self.feeds.values():
            feed.note_script_is_behind()

    def done(self, progress: Progress) -> int:
        """How much of the run is done, in the unit of its length."""
        return progress.step if self.length[1] == "steps" else progress.epoch

    def is_behind(self, progress: Progress) -> bool:
        """A script that fits in stages comes by its earlier `fit` calls again when it resumes."""
        return self.length != progress.length and self.length in progress.finished_lengths

    def is_longer(self, progress: Progress) -> bool:
        """Whether this asks for more than the run was set to."""
        count, unit = progress.length or self.length
        return self.length[0] > (count if unit == self.length[1] else self.done(progress))

    def is_over(self, progress: Progress) -> bool:
        return progress.stopped is not None or self.done(progress) >= self.length[0]

    def validates(self, progress: Progress) -> bool:
        return self.validate_every.is_due(progress) or self.is_over(progress)

    def validates_start(self, progress: Progress) -> bool:
        return self._validate_first and bool(self.val) and progress.step == 0 and not progress.has_row

    def clock(self, progress: Progress) -> Clock:
        epochs = progress.horizon_epochs
        if epochs is None and progress.horizon and self.train.batches_per_epoch:
            epochs = progress.horizon // self.train.batches_per_epoch
        return Clock(progress.step, progress.epoch, progress.horizon, epochs, self.train.steps_in)

    def epoch_label(self, progress: Progress) -> str:
        return (
            f"{progress.current_epoch}/{self.length[0]}" if self.length[1] == "epochs" else str(progress.current_epoch)
        )

    def adopt(self, progress: Progress, run: object, schedules: Sequence[Schedule]) -> list[str]:
        """Lay this plan over a run's progress, and say what that changes."""
        before, now = (f"{count} {unit}" for count, unit in (progress.length or self.length, self.length))
        if progress.length is None:
            progress.length = self.length
            self._set_horizon(progress)
        if before == now:
            return []
        if (progress.step if self.length[1] == "steps" else progress.current_epoch) > self.length[0]:
            raise SettingError(
                f"{run} was set to {before} and is at epoch {progress.current_epoch}, step {progress.step}, so it "
                f"cannot end after {now}. Set it back, or name another folder for a new run."
            )
        bound = [schedule for schedule in schedules if schedule.depends_on_length(self.clock(progress))]
        is_choice = bool(bound) and progress.horizon != self.total_steps
        if is_choice and self.extend is None:
            raise SettingError(
                f"{run} was set to {before}, not {now}, and its schedule depends on that. Choose extend=stretch to "
                "lay the schedule over the new length, or extend=keep to leave it, at its last rate past its end."
            )
        if is_choice and self.extend == "stretch" and not all(schedule.can_stretch for schedule in bound):
            raise SettingError(
                "To stretch a torch scheduler, build it for the new length and pass accept_changes=True."
            )
        if progress.ended:
            progress.finished_lengths.append(progress.length)
        progress.length = self.length
        if not is_choice or self.extend == "stretch":
            self._set_horizon(progress)
        return [f"length: {before} -> {now}" + (f" (schedule: {self.extend})" if is_choice else "")]

    def _set_horizon(self, progress: Progress) -> None:
        progress.horizon = self.total_steps
        progress.horizon_epochs = self._epochs

    def _steps_in(self, epochs: int) -> int | None:
        steps = self.train.steps_in(epochs)
        return None if steps is None else int(steps)


def _length(epochs: int | None, steps: int | None) -> tuple[int, str]:
    if (epochs is None) == (steps is None):
        raise SettingError("Give fit the run's length, either as epochs= or as steps=.")
    return (
        (whole_number("steps", steps, 1), "steps") if epochs is None else (whole_number("epochs", epochs, 1), "epochs")
    )
