"""The watchdog: a thread that notices when training hangs or stalls, and prints where. It never interrupts the loop.

The loop sends it a heartbeat whenever it moves on. `TREADLE_STALL_SECONDS` is how long a pause may last.
"""

import math
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from types import FrameType

from torch import nn

from treadle._data.workers.link import describe_busy_workers
from treadle._distributed.world import World
from treadle._logging import stacks
from treadle._output import print_to_stderr
from treadle._run.environment import seconds_from_environment
from treadle._run.text import format_duration, printable

_TICK_SECONDS = 0.2
_TIMES_THE_USUAL_PAUSE = 3
_SECONDS_TO_COMPILE = 600
_SAVED_BYTES_PER_PARAMETER = 16  # the weights, Adam's two moments and the EMA
_SLOW_DISK_BYTES_PER_SECOND = 20e6
_WRITER_THREAD = "treadle-saver"
_ENGINE_MODULES = ("treadle._trainer", "treadle._engine")

_current: ContextVar["Watchdog | None"] = ContextVar("watchdog", default=None)


def heartbeat(activity: str) -> None:
    """Tell this thread's watchdog, if it has one, that the work has moved on."""
    if watchdog := _current.get():
        watchdog.heartbeat(activity)


def is_in_engine(frames: list[FrameType]) -> bool:
    """Return whether a stack is within the Trainer or its loop, and not just in the caller's own code."""
    return stacks.runs_in(frames, *_ENGINE_MODULES)


class Watchdog:
    """Watches the thread that enters it, and the checkpoint writer.

    Args:
        world: The processes, so that a report can name its rank.
        model: Its size tells how long writing a checkpoint may take.
        log: Keeps a line in the run's text log.
    """

    def __init__(self, world: World, model: nn.Module, log: Callable[[str], None]) -> None:
        self.has_reported = False
        """Whether the present stall has been reported."""
        self._world = world
        self._log = log
        self._limit_seconds = seconds_from_environment("TREADLE_STALL_SECONDS", 30.0)
        num_params = sum(param.numel() for param in model.parameters() if not nn.parameter.is_lazy(param))
        self.seconds_to_write = num_params * _SAVED_BYTES_PER_PARAMETER / _SLOW_DISK_BYTES_PER_SECOND
        """What a slow disk needs for a checkpoint of this model."""
        self._outer: Watchdog | None = None
        """The watchdog that was current when this one was entered: a fit's, for an evaluation within it."""
        self._beats = 0
        self._beats_seen = 0
        self._pause = 0.0
        """The seconds since the watching thread last saw a new beat."""
        self._activity = "starting"
        self._longest_pause = 0.0
        self._latest_pause_by_activity: dict[str, float] = {}
        self._report_again_at = 0.0
        self._seconds_by_writer: dict[threading.Thread, float] = {}
        self._closed = threading.Event()

    def __enter__(self) -> "Watchdog":
        self._thread_id = threading.get_ident()
        self._outer = _current.get()
        _current.set(self)
        with suppress(RuntimeError):  # no thread starts while the interpreter exits
            threading.Thread(target=self._watch, name="treadle-watchdog", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        if _current.get() is self:
            _current.set(self._outer)

    @property
    def stalled_seconds(self) -> float:
        """The seconds since the last beat."""
        return self._pause if self._beats == self._beats_seen else 0.0

    def heartbeat(self, activity: str) -> None:
        """Note that the work has moved on, and now is at `activity`, such as "loading" or "step"."""
        self._activity = activity
        self._beats += 1
        if self._outer and not self._outer._closed.is_set():  # an evaluation within a fit
            self._outer.heartbeat(activity)

    def is_in_engine_code(self) -> bool:
        """Return False if the thread is in the caller's own code, between two steps of `fit_steps`."""
        return is_in_engine(self._frames())

    def is_sampling_content(self) -> bool:
        """Return whether it waits for the samples by which the data is recognised. Nothing has been trained yet."""
        return stacks.runs_in(self._frames(), "treadle._data.workers.fork")

    def stall_threshold(self, min_seconds: float) -> float:
        """Return the seconds that make a pause a stall, given where the thread is and its earlier pauses."""
        frames = self._frames()
        if stacks.runs_in(frames, "bdb", "pydevd", "_pydevd_bundle"):  # a debugger
            return math.inf
        if _waits_for_another_rank(frames):  # the rank that is waited for speaks first, and may be writing
            min_seconds = 1.5 * min_seconds + self.seconds_to_write
        elif stacks.runs_in(frames, "treadle._checkpoint"):
            min_seconds += self.seconds_to_write
        usual = max(self._longest_pause, self._latest_pause_by_activity.get(self._activity, 0))
        return max(min_seconds, _TIMES_THE_USUAL_PAUSE * usual)

    def report(self) -> None:
        """Say where the watched thread is, and the workers or the writer that it may be waiting for."""
        self.has_reported = True
        frames = self._frames()
        other_stacks = []
        if _waits_for_another_rank(frames):
            situation = " while it waits for another rank"
        elif stacks.runs_in(frames, "treadle._checkpoint"):
            situation = " while it reads or writes a checkpoint"
            other_stacks = [
                stacks.describe("The checkpoint writer", _frames_of(thread.ident)) for thread in _writer_threads()
            ]
        elif stacks.runs_in(frames, "treadle._data"):
            situation = " while it waits for data"
            other_stacks = describe_busy_workers()
        else:
            situation = ""
        headline = f"The run has made no progress for {format_duration(self.stalled_seconds)}{situation}."
        self.say("\n".join([headline, stacks.describe("The main process", frames), *other_stacks]))

    def say(self, text: str) -> None:
        """Write to standard error and to the log, from any rank and any thread."""
        text = f"Rank {self._world.rank}: {text}" if self._world.size > 1 else text
        print_to_stderr(printable(text))
        call_with_timeout(lambda: self._log(text), seconds=1)

    def _frames(self) -> list[FrameType]:
        return _frames_of(self._thread_id)

    def _watch(self) -> None:
        """Measure the pauses between beats, and report stalls. It runs in the watchdog's own thread."""
        activity = self._activity
        last_tick = time.monotonic()
        while not self._closed.wait(_TICK_SECONDS):
            now = time.monotonic()
            elapsed = min(now - last_tick, 10 * _TICK_SECONDS)  # time that the process spent suspended does not count
            last_tick = now
            if self._beats != self._beats_seen:
                self._end_pause(activity)
                self._beats_seen = self._beats
                activity = self._activity
            else:
                self._pause += elapsed
            if self._outer and not self._outer._closed.is_set():  # that one reports
                continue
            if self.stalled_seconds >= self._limit_seconds:
                self._report_if_due()
            self._watch_writers(elapsed)

    def _end_pause(self, activity: str) -> None:
        """Remember how long the pause in `activity` was, so that a run with slow steps is not taken for stalled."""
        pause = self._pause
        self._pause = 0.0
        if activity in self._latest_pause_by_activity:  # the first of its kind may have compiled, or filled a cache
            self._longest_pause = max(self._longest_pause, pause)
        self._latest_pause_by_activity[activity] = pause
        if self.has_reported:
            self.has_reported = False
            self.say(f"The run goes on after {format_duration(pause)}.")
        self._report_again_at = 0.0

    def _report_if_due(self) -> None:
        """Report a stall, and again each time that it has grown four times as long."""
        if not self.is_in_engine_code():
            return
        is_compiling = stacks.runs_in(self._frames(), "torch._dynamo.convert_frame", "torch._inductor.compile_fx")
        limit = max(self._limit_seconds, _SECONDS_TO_COMPILE) if is_compiling else self._limit_seconds
        if self.stalled_seconds >= max(self.stall_threshold(limit), self._report_again_at):
            self._report_again_at = 4 * self.stalled_seconds
            self.report()

    def _watch_writers(self, elapsed: float) -> None:
        """Report a checkpoint write that hangs. The loop trains on meanwhile, and would never be saved again."""
        self._seconds_by_writer = {
            thread: self._seconds_by_writer.get(thread, 0) + elapsed for thread in _writer_threads()
        }
        for thread, seconds in self._seconds_by_writer.items():
            has_just_passed_limit = seconds - elapsed < self._limit_seconds + self.seconds_to_write <= seconds
            if has_just_passed_limit and not self.has_reported:
                where = stacks.describe("The checkpoint writer", _frames_of(thread.ident))
                self.say(f"A checkpoint is still not written after {format_duration(seconds)}.\n{where}")


def call_with_timeout(function: Callable[[], object], *, seconds: float) -> None:
    """Call something that may fail or hang, as a write to a dead disk does, and go on after `seconds` at most."""

    def call() -> None:
        with suppress(Exception):
            function()

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(seconds)


def _frames_of(thread_id: int | None) -> list[FrameType]:
    return stacks.frames_of(sys._current_frames().get(thread_id or 0))


def _writer_threads() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if thread.name == _WRITER_THREAD]


def _waits_for_another_rank(frames: list[FrameType]) -> bool:
    return stacks.runs_in(frames[-1:], "torch.distributed", "torch.nn.parallel")
