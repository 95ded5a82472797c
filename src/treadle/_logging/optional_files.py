"""The logs that a run can do without: TensorBoard's events, `log.txt` and `timing.jsonl`."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from treadle._run.files import reporting_write_errors
from treadle.errors import RunError, warn


class OptionalFile:
    """A log that is given up, with one warning, when the system fails to write it. A resume tries it again.

    `open_log(path, size)` opens it for appending, cut back to `size` bytes.
    """

    def __init__(self, open_log: Callable[[Path, int | None], IO[bytes]], path: Path, size: int | None) -> None:
        self._path = path
        self._file: IO[bytes] | None = None
        self._flushed_size = size or 0
        try:
            self._file = open_log(path, size)
            self._flushed_size = self._file.tell()
        except RunError as error:
            if not isinstance(error.__cause__, OSError):
                raise
            warn_of_lost_file(error)

    def write(self, data: bytes) -> None:
        try:
            if self._file:
                self._file.write(data)
        except OSError as error:
            self._give_up(error)

    def flush(self) -> None:
        try:
            if self._file:
                self._file.flush()
                self._flushed_size = self._file.tell()
        except OSError as error:
            self._give_up(error)

    def tell(self) -> int:
        """Return the size at the last flush that succeeded. A resume cuts off the broken record that may follow."""
        return self._flushed_size

    def fileno(self) -> int:
        if not self._file:
            raise ValueError(f"{self._path} was given up")
        return self._file.fileno()

    def close(self) -> None:
        file = self._file
        self._file = None
        if file:
            with suppress(OSError):
                file.close()

    def _give_up(self, cause: OSError) -> None:
        self.close()
        try:
            with reporting_write_errors(self._path):
                raise cause
        except RunError as error:
            warn_of_lost_file(error)


def warn_of_lost_file(error: RunError) -> None:
    warn(f"{error} The run goes on without this file.")
