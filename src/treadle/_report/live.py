"""Keeping a run's own report up to date, at a small share of its time."""

import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from treadle._logging.run_logger import RunLogger
from treadle._report.curves import StepCurves
from treadle._report.page import write_report
from treadle.errors import RunError

_SOONEST, _LATEST, _COST = 3.0, 120.0, 0.005


class LiveReport:
    def __init__(self, folder: Path, logger: RunLogger) -> None:
        self._folder, self._logger = folder, logger
        self._written = time.monotonic()
        self._due, self._pause, self._has_failed = self._written + _SOONEST, 0.0, False

    @cached_property
    def _steps(self) -> StepCurves:
        return StepCurves(self._folder)

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def write(self) -> None:
        start = time.monotonic()
        self._pause = max(self._pause, start - self._written)
        try:
            if self._logger.logs:
                self._logger.logs.flush()
            write_report(self._folder, self._steps, self._pause)
            self._steps.keep()
        except Exception as error:  # a page must not cost a run
            with suppress(RunError):
                if not self._has_failed:
                    self._logger.say(f"The report could not be written: {type(error).__name__}: {error}", "yellow")
            self._has_failed = True
        self._written = time.monotonic()
        self._due = self._written + min(max((self._written - start) / _COST, _SOONEST), _LATEST)
