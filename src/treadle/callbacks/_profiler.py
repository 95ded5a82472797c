"""Profiling: record a PyTorch profiler trace of a few training steps."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from treadle._run.files import reporting_write_errors
from treadle._run.inventory import inventory_of
from treadle.callbacks._hooks import Callback, Loop
from treadle.errors import require_whole_number


class Profile(Callback):
    """Record a profiler trace into the run's `profile.json`, after each start or resume.

    Args:
        steps: the number of steps to record.
        skip: the number of warm-up steps before the recording begins.
    """

    def __init__(self, steps: int = 5, *, skip: int = 3) -> None:
        self._num_steps = require_whole_number("Profile's steps", steps, 1)
        self._num_skipped = require_whole_number("Profile's skip", skip, 0)
        self._start_step = 0
        self._profiler: torch.profiler.profile | None = None

    def on_start(self, trainer: Loop) -> None:
        self._start_step = trainer.step + self._num_skipped
        self._start_if_due(trainer)

    def on_step(self, trainer: Loop) -> None:
        self._start_if_due(trainer)
        if trainer.step == self._start_step + self._num_steps:
            self.on_exit(trainer)

    def on_exit(self, trainer: Loop) -> None:
        profiler = self._profiler
        self._profiler = None
        if not profiler or not trainer.run_dir:
            return
        profiler.stop()
        path = trainer.run_dir / "profile.json"
        with (
            reporting_write_errors(path),
            TemporaryDirectory() as scratch,
        ):  # torch would write over whatever has the name
            exported = Path(scratch, path.name)
            profiler.export_chrome_trace(str(exported))
            trace = exported.read_bytes()
        if inventory_of(trainer.run_dir).write_detail(path, trace):
            trainer.print(f"A trace of steps {self._start_step + 1} to {trainer.step} is in {path}. Perfetto opens it.")

    def _start_if_due(self, trainer: Loop) -> None:
        """Start recording at the end of the step before, since `on_batch` comes after the wait for data."""
        if trainer.is_main and trainer.step == self._start_step:
            self._profiler = torch.profiler.profile(record_shapes=True, acc_events=True)
            self._profiler.start()
