"""Tells a run's story, to its logs and to the terminal. Nothing here can change a result."""

import os
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from treadle._logging.histograms import Histogram
from treadle._logging.log_files import LogFiles
from treadle._logging.optional_files import warn_of_lost_file
from treadle._logging.pictures import Picture
from treadle._logging.speed_advice import PHASES
from treadle._logging.terminal import Terminal, class_table
from treadle._run.text import duration, number, printable
from treadle.errors import RunError, is_rank_zero

_REFRESH = 0.2
_SCORES_IN_A_LINE = 3
_TIMING_INTERVAL = 5.0


class RunLogger:
    """Only rank 0 has a `terminal` and `logs`."""

    def __init__(self, terminal: Terminal | None) -> None:
        self.terminal = terminal
        self.logs: LogFiles | None = None
        self.resume_hint = "Run the same command again to resume."
        self._latest: Mapping[str, float] = {}
        self._lost_files: set[str] = set()
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._steps = self._samples = 0
        self._started = self._lapped = self._shown = self._timed = self._row_time = time.perf_counter()

    def say(self, text: str, style: str = "") -> None:
        self.note(text)
        if self.terminal:
            self.terminal.line(text, style)

    def note(self, text: str) -> None:
        """For the text log alone."""
        if self.logs:
            self.logs.line(text)

    def note_from_any_rank(self, folder: Path, text: str) -> None:
        """For what only this rank can know. The other ranks add it to the end of rank 0's log."""
        if self.logs:
            self.logs.line(text)
        elif not is_rank_zero():
            descriptor = os.open(folder / "log.txt", os.O_WRONLY | os.O_APPEND)
            with os.fdopen(descriptor, "wb") as log:
                log.write(f"{datetime.now():%Y-%m-%d %H:%M:%S}  {printable(text)}\n".encode())

    def start_clock(self) -> None:
        self._started = self._lapped = self._row_time = time.perf_counter()

    def add_time(self, phase: str) -> None:
        """Book the time since the last lap to `phase`."""
        now = time.perf_counter()
        self._seconds[phase] += now - self._lapped
        self._lapped = now

    def step(self, step: int, samples: int, values: Mapping[str, float]) -> None:
        self._latest = values
        self._steps += 1
        self._samples += samples
        if self.logs:
            self.logs.step(step, values)

    def progress(self, step: int, total: int | None, epoch: str) -> None:
        """Refresh the progress bar and the logs on the disk, a few times a second."""
        now = self._lapped
        if now - self._shown < _REFRESH or not self._steps:
            return
        self._shown = now
        if self.logs:
            if now - self._timed >= _TIMING_INTERVAL:
                self.record_timing(step)
            self.logs.flush()
        if self.terminal:
            data, compute = self._seconds["data"], self._seconds["compute"]
            fields = [f"{name} {number(self._latest[name])}" for name in ("loss",) if name in self._latest]
            fields += [f"{name} {self._latest[name]:.2g}" for name in ("lr",) if name in self._latest]
            fields += [f"{self._samples / (data + compute):,.0f} samples/s"]
            fields += [f"data {duration(data / self._steps)}", f"step {duration(compute / self._steps)}"]
            if total:
                fields.append(f"{duration((now - self._started) / self._steps * max(total - step, 0))} left")
            title = f"epoch {epoch}  step {step:,}" + (f"/{total:,}" if total else "")
            self.terminal.progress(title, min(step / total, 1) if total else None, fields)

    def spent(self) -> tuple[Mapping[str, float], int]:
        """This attempt's seconds in each phase, and its steps."""
        return self._seconds, self._steps

    def record_timing(self, step: int) -> None:
        """Log this attempt's totals so far."""
        self._timed = self._lapped
        if self.logs and self._steps:
            seconds = {f"{phase}_s": round(spent, 4) for phase, spent in self._seconds.items()}
            self.logs.timing({"step": step, "steps": self._steps, "samples": self._samples, **seconds})

    def row(
        self, history: Sequence[Mapping[str, float]], details: Mapping[str, Any], epoch: str, improved: Sequence[str]
    ) -> None:
        if self.logs:
            self.logs.row(history)
            for name, entries in details.items():
                with self._doing_without(name):
                    self.logs.details(name, entries)
        sets: dict[str, list[str]] = {}
        for key, value in history[-1].items():
            name, _, score = key.partition("/")
            is_overall = score and "/" not in score and score != "samples"
            if key in improved or (is_overall and len(sets.get(name, ())) < _SCORES_IN_A_LINE):
                sets.setdefault(name, []).append(f"{score} {number(value)}{'*' if key in improved else ''}")
        now = time.perf_counter()
        parts = [f"epoch {epoch}  step {history[-1]['step']:,}", *(f"{n}: {'  '.join(s)}" for n, s in sets.items())]
        self.say(" | ".join([*parts, duration(now - self._row_time)]))
        self._row_time = now

    def histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        if self.logs and histograms:
            with self._doing_without("histograms"):
                self.logs.histograms(step, histograms)

    def picture(self, step: int, picture: Picture) -> None:
        if self.logs:
            with self._doing_without("pictures"):
                self.logs.picture(step, picture)

    @contextmanager
    def _doing_without(self, kind: str) -> Iterator[None]:
        """A file that is only for looking at must not end the run. Each kind is warned of once."""
        try:
            yield
        except RunError as error:
            if not isinstance(error.__cause__, OSError):
                raise
            if kind not in self._lost_files:
                self._lost_files.add(kind)
                warn_of_lost_file(error)

    def summary(self, history: Sequence[Mapping[str, float]], best: Mapping[str, Mapping[str, Any]], name: str) -> None:
        """The best values, and the last scores of the set `name` class by class."""
        prefix = f"{name}/"
        scores = {
            key.removeprefix(prefix): v for row in history[-1:] for key, v in row.items() if key.startswith(prefix)
        }
        if table := class_table(scores, f"{name}, last step"):
            self.say(f"\n{table}\n")
        for key, entry in best.items():
            self.say(f"Best {key}: {number(entry['value'])} at epoch {entry['epoch']}, step {entry['step']:,}.")

    @contextmanager
    def keeping_warnings(self) -> Iterator[None]:
        """Copy warnings, torch's too, into the text log. One that comes before the log is open waits for it."""
        show = warnings.showwarning
        waiting: list[str] = []

        def write() -> None:
            while self.logs and waiting:
                with suppress(RunError, ValueError):
                    self.logs.line(waiting.pop(0))

        def keep(message: Warning | str, *args: Any, **kwargs: Any) -> None:
            waiting.append(f"Warning: {message}")
            write()
            show(message, *args, **kwargs)

        warnings.showwarning = keep
        try:
            yield
        finally:
            if warnings.showwarning is keep:
                warnings.showwarning = show
            write()
