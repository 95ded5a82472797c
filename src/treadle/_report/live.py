"""Rewriting a run's `report.html` during training, at a small share of its time."""

import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from treadle._logging.run_logger import RunLogger
from treadle._report import run_page
from treadle._report.curves import StepCurves
from treadle._report.folder import RunFolder
from treadle._report.page import REPORT_FILE, write_page
from treadle.errors import RunError

_MIN_INTERVAL_SECONDS = 3.0
_MAX_INTERVAL_SECONDS = 120.0
_SHARE_OF_TIME = 0.005


class LiveReport:
    """The report of a run in progress. The longer it takes to write, the less often it is due."""

    def __init__(self, folder: Path, logger: RunLogger) -> None:
        self._folder = folder
        self._logger = logger
        self._written_at = time.monotonic()
        self._due_at = self._written_at + _MIN_INTERVAL_SECONDS
        self._longest_pause = 0.0
        self._has_failed = False

    @cached_property
    def _step_curves(self) -> StepCurves:
        return StepCurves(self._folder)

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def write(self) -> None:
        """Write the report. This never raises, and only the first failure is logged."""
        started_at = time.monotonic()
        self._longest_pause = max(self._longest_pause, started_at - self._written_at)
        try:
            if self._logger.logs:
                self._logger.logs.flush()
            page = run_page.page_of(RunFolder(self._folder), self._step_curves.read())
            write_page(self._folder / REPORT_FILE, page, follows=True, pause=self._longest_pause)
            self._step_curves.write_cache()
        except Exception as error:  # a page must not cost a run
            with suppress(RunError):
                if not self._has_failed:
                    self._logger.log_message(
                        f"The report could not be written: {type(error).__name__}: {error}", "yellow"
                    )
            self._has_failed = True
        self._written_at = time.monotonic()
        interval = (self._written_at - started_at) / _SHARE_OF_TIME
        self._due_at = self._written_at + min(max(interval, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)
