"""The run's logger, which sends metrics, messages and timings to the log files and the terminal.

Nothing here can change a result.
"""

import os
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from treadle._logging.histograms import Histogram
from treadle._logging.log_files import TEXT_LOG, History, LogFiles, text_log_line
from treadle._logging.optional_files import warn_of_lost_file
from treadle._logging.pictures import Picture
from treadle._logging.speed_advice import PHASES
from treadle._logging.terminal import Terminal, class_table
from treadle._logging.throughput import Speed, Totals, Workload, speed_between, speed_phrases
from treadle._run.text import format_duration, format_number
from treadle.errors import RunError, is_rank_zero

_REFRESH_SECONDS = 0.2
_TIMING_INTERVAL_SECONDS = 5.0
_MIN_SECONDS_FOR_A_SPEED = 1.0
_METRICS_PER_SET_IN_A_LINE = 3


class RunLogger:
    """Logs a run, and times its phases. Every rank has one, but only rank 0's has a `terminal` and `logs`."""

    def __init__(self, terminal: Terminal | None) -> None:
        self.terminal = terminal
        self.logs: LogFiles | None = None
        self.resume_hint = "Run the same command again to resume."
        self._latest_values: Mapping[str, float] = {}
        self._lost_files: set[str] = set()
        self._phase_seconds = dict.fromkeys(PHASES, 0.0)
        self._num_steps = 0
        self._num_samples = 0
        self._workload: Workload | None = None
        self._counted_seconds = 0.0
        """The time that the counted steps took. A GPU's steps are counted in bursts, once it has done them."""
        self._warm_up: Totals | None = None
        """The totals at the first refresh. The first steps compile, tune kernels and start workers."""
        self._recent_start = Totals()
        self._recent_speed: Speed = {}
        self._last_row_step: int | None = None
        now = time.perf_counter()
        self._started_at = now
        self._phase_ended_at = now
        self._refreshed_at = now
        self._timing_logged_at = now
        self._row_logged_at = now

    def log_message(self, text: str, style: str = "") -> None:
        """Write a message to `log.txt`, and to the terminal in a style of rich's, such as `bold yellow`."""
        self.log_to_file(text)
        if self.terminal:
            self.terminal.line(text, style)

    def log_to_file(self, text: str) -> None:
        """Write a message to `log.txt` alone."""
        if self.logs:
            self.logs.write_text(text)

    def log_to_file_from_any_rank(self, folder: Path, text: str) -> None:
        """Write what only this rank can know to `log.txt`. The other ranks append to rank 0's file."""
        if self.logs:
            self.logs.write_text(text)
        elif not is_rank_zero():
            descriptor = os.open(folder / TEXT_LOG, os.O_WRONLY | os.O_APPEND)
            with os.fdopen(descriptor, "wb") as log:
                log.write(text_log_line(text))

    def start_clock(self, workload: Workload | None = None) -> None:
        """Start timing. Without a `workload`, the only speed that is known is samples a second."""
        self._workload = workload
        now = time.perf_counter()
        self._started_at = now
        self._phase_ended_at = now
        self._row_logged_at = now

    def add_time(self, phase: str) -> None:
        """Add the time since the last call to `phase`, which is one of `PHASES`."""
        now = time.perf_counter()
        self._phase_seconds[phase] += now - self._phase_ended_at
        self._phase_ended_at = now

    def training_seconds(self) -> float:
        """Return the time that has gone into data and compute so far."""
        seconds = self._phase_seconds
        return seconds["data"] + seconds["compute"] + time.perf_counter() - self._phase_ended_at

    def count_step(self, samples: int, values: Mapping[str, float], training_seconds: float) -> None:
        """Count one training step of the whole job, and keep its loss and learning rate for the progress bar.

        `training_seconds` are those of the moment at which it was done, with the steps that are counted with it.
        """
        if not self._num_steps:  # a validation before the first step says nothing of the time that is left
            self._started_at = time.perf_counter() - training_seconds
        self._latest_values = values
        self._num_steps += 1
        self._num_samples += samples
        self._counted_seconds = training_seconds

    def write_steps(self, values_by_step: Mapping[int, Mapping[str, float]]) -> None:
        """Write steps' values to `steps.jsonl` and TensorBoard. Give each step once, and in the steps' order."""
        if self.logs and values_by_step:
            self.logs.write_steps(values_by_step)
            if self._last_row_step in values_by_step:  # trackers send a row together with its step's line
                self.logs.flush()

    def flush_quietly(self) -> None:
        """Let readers of the logs, such as trackers, see all that has been written. This hides no other error."""
        if self.logs:
            with suppress(RunError):
                self.logs.flush()

    def is_refresh_due(self) -> bool:
        """Return whether to call `refresh_progress`, which is so a few times a second."""
        return self._phase_ended_at - self._refreshed_at >= _REFRESH_SECONDS and self._num_steps > 0

    def refresh_progress(self, step: int, total_steps: int | None, epoch: str) -> None:
        """Refresh the progress bar and flush the logs."""
        now = self._phase_ended_at
        self._refreshed_at = now
        if self._warm_up is None:
            self._warm_up = self._recent_start = self._totals()
        if self.logs:
            if now - self._timing_logged_at >= _TIMING_INTERVAL_SECONDS:
                self.record_timing(step)
            self.logs.flush()
        if self.terminal:
            title = f"epoch {epoch}  step {step:,}"
            fraction = None
            seconds_left = None
            if total_steps:
                title += f"/{total_steps:,}"
                fraction = min(step / total_steps, 1)
                seconds_per_step = (now - self._started_at) / self._num_steps
                seconds_left = seconds_per_step * max(total_steps - step, 0)
            self.terminal.progress(title, fraction, self._progress_fields(seconds_left))

    def _progress_fields(self, seconds_left: float | None) -> list[str]:
        fields = []
        if "loss" in self._latest_values:
            fields.append(f"loss {format_number(self._latest_values['loss'])}")
        if "lr" in self._latest_values:
            fields.append(f"lr {self._latest_values['lr']:.2g}")
        speed = self.speed()
        memory = {"peak_memory_bytes": speed.pop("peak_memory_bytes")} if "peak_memory_bytes" in speed else {}
        fields += speed_phrases(speed)
        fields.append(f"data {format_duration(self._phase_seconds['data'] / self._num_steps)}")
        fields.append(f"step {format_duration(self._phase_seconds['compute'] / self._num_steps)}")
        if seconds_left is not None:
            fields.append(f"{format_duration(seconds_left)} left")
        return fields + speed_phrases(memory)

    def time_and_steps(self) -> tuple[Mapping[str, float], int]:
        """Return this attempt's seconds in each phase, and its number of steps."""
        return self._phase_seconds, self._num_steps

    def speed(self) -> Speed:
        """Return this attempt's speed, without its first steps if it has others. It is empty before any step."""
        return self._speed_since(self._warm_up or Totals())

    def speed_sentence(self) -> str:
        """Return a sentence such as ` 1,204 samples/s, 2.1GB peak memory.` to append to another, or nothing."""
        phrases = speed_phrases(self.speed())
        return f" {', '.join(phrases)}." if phrases else ""

    def record_timing(self, step: int) -> None:
        """Write this attempt's totals so far to `timing.jsonl`, with the speed of the last few seconds."""
        self._timing_logged_at = self._phase_ended_at
        if not self.logs or not self._num_steps:
            return
        entry: dict[str, float] = {"step": step, "steps": self._num_steps, "samples": self._num_samples}
        for phase, seconds in self._phase_seconds.items():
            entry[f"{phase}_s"] = round(seconds, 4)
        if self._counted_seconds - self._recent_start.seconds >= _MIN_SECONDS_FOR_A_SPEED:
            self._recent_speed = self._speed_since(self._recent_start)
            self._recent_start = self._totals()
        self.logs.write_timing(entry | (self._recent_speed or self.speed()))

    def _totals(self) -> Totals:
        totals = Totals(self._counted_seconds, self._num_samples)
        if workload := self._workload:
            return totals._replace(local_tokens=workload.local_tokens, local_samples=workload.local_samples)
        return totals

    def _speed_since(self, start: Totals) -> Speed:
        totals = self._totals()
        return speed_between(start, totals, self._workload) or speed_between(Totals(), totals, self._workload)

    def log_row(self, history: History, details: Mapping[str, Any], epoch: str, improved: Sequence[str]) -> None:
        """Log the history's last row, and print a line with its main metrics.

        Args:
            details: what does not fit in a row, by the name of its JSON file.
            epoch: the epoch as it is shown, such as `2/10`.
            improved: the metrics that are at their best so far. They are marked with a star.
        """
        row = history[-1]
        if self.logs:
            self.logs.write_newest_row(history)
            if not self._last_row_step:  # so that a short run's trackers get a speed too
                self.record_timing(int(row["step"]))
            self._last_row_step = int(row["step"])
            self.logs.flush()
            for name, entries in details.items():
                with self._tolerating_write_failure(name):
                    self.logs.write_details(name, entries)
        parts = [f"epoch {epoch}  step {row['step']:,}"]
        for set_name, metrics in _main_metrics_by_set(row, improved).items():
            parts.append(f"{set_name}: {'  '.join(metrics)}")
        now = time.perf_counter()
        parts.append(format_duration(now - self._row_logged_at))
        self.log_message(" | ".join(parts))
        self._row_logged_at = now

    def log_histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        if self.logs and histograms:
            with self._tolerating_write_failure("histograms"):
                self.logs.write_histograms(step, histograms)

    def log_picture(self, step: int, picture: Picture) -> None:
        if self.logs:
            with self._tolerating_write_failure("pictures"):
                self.logs.write_picture(step, picture)

    @contextmanager
    def _tolerating_write_failure(self, name: str) -> Iterator[None]:
        """A file that is only for looking at must not end the run. Warn once for each `name`."""
        try:
            yield
        except RunError as error:
            if not isinstance(error.__cause__, OSError):
                raise
            if name not in self._lost_files:
                self._lost_files.add(name)
                warn_of_lost_file(error)

    def log_summary(self, history: History, best: Mapping[str, Mapping[str, Any]], set_name: str) -> None:
        """Log one set's last metrics class by class, and the best value of each monitored metric."""
        prefix = f"{set_name}/"
        last_row = history[-1] if history else {}
        scores = {key.removeprefix(prefix): value for key, value in last_row.items() if key.startswith(prefix)}
        if table := class_table(scores, f"{set_name}, last step"):
            self.log_message(f"\n{table}\n")
        for key, entry in best.items():
            self.log_message(
                f"Best {key}: {format_number(entry['value'])} at epoch {entry['epoch']}, step {entry['step']:,}."
            )

    @contextmanager
    def logging_warnings(self) -> Iterator[None]:
        """Copy warnings, torch's too, into `log.txt`. One that comes before the log is open waits for it."""
        original_show = warnings.showwarning
        pending: list[str] = []

        def write_pending() -> None:
            while self.logs and pending:
                with suppress(RunError, ValueError):
                    self.logs.write_text(pending.pop(0))

        def log_and_show(message: Warning | str, *args: Any, **kwargs: Any) -> None:
            pending.append(f"Warning: {message}")
            write_pending()
            original_show(message, *args, **kwargs)

        warnings.showwarning = log_and_show
        try:
            yield
        finally:
            if warnings.showwarning is log_and_show:
                warnings.showwarning = original_show
            write_pending()


def _main_metrics_by_set(row: Mapping[str, float], improved: Sequence[str]) -> dict[str, list[str]]:
    """Return each set's first few overall metrics, and all that improved, as texts such as `loss 0.1234*`."""
    texts: dict[str, list[str]] = {}
    for key, value in row.items():
        set_name, _, metric = key.partition("/")
        is_overall = metric and "/" not in metric and metric != "samples"
        has_room = len(texts.get(set_name, ())) < _METRICS_PER_SET_IN_A_LINE
        if key in improved or (is_overall and has_room):
            star = "*" if key in improved else ""
            texts.setdefault(set_name, []).append(f"{metric} {format_number(value)}{star}")
    return texts
