"""A PyTorch profiler trace of a few steps."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from treadle._run.files import writing
from treadle._run.inventory import inventory_of
from treadle.callbacks._hooks import Callback, Loop
from treadle.errors import whole_number


class Profile(Callback):
    """Record `steps` steps into the run's `profile.json`, once `skip` have warmed up after a start or a resume."""

    def __init__(self, steps: int = 5, *, skip: int = 3) -> None:
        self._steps, self._skip = whole_number("Profile's steps", steps, 1), whole_number("Profile's skip", skip, 0)
        self._first = 0
        self._profiler: Any = None

    def on_start(self, trainer: Loop) -> None:
        self._first = trainer.step + self._skip
        self._start_if_due(trainer)

    def on_step(self, trainer: Loop) -> None:
        self._start_if_due(trainer)
        if trainer.step == self._first + self._steps:
            self.on_exit(trainer)

    def on_exit(self, trainer: Loop) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler and trainer.run_dir:
            profiler.stop()
            path = trainer.run_dir / "profile.json"
            with writing(path), TemporaryDirectory() as scratch:  # torch would write over whatever has the name
                exported = Path(scratch, path.name)
                profiler.export_chrome_trace(str(exported))
                trace = exported.read_bytes()
            if not inventory_of(trainer.run_dir).write_detail(path, trace):
                return
            trainer.print(f"A trace of steps {self._first + 1} to {trainer.step} is in {path}. Perfetto opens it.")

    def _start_if_due(self, trainer: Loop) -> None:
        if trainer.is_main and trainer.step == self._first:  # not in `on_batch`, which comes after the wait for data
            self._profiler = torch.profiler.profile(record_shapes=True, acc_events=True)
            self._profiler.start()
