"""The log files of a run: `steps.jsonl`, `history.csv`, TensorBoard's events, `log.txt` and `timing.jsonl`.

The first three are part of the result: a resume cuts them back to its checkpoint, so each step stands once.
`log.txt` and `timing.jsonl` tell what really happened, and only grow.
"""

import io
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from treadle._logging import tensorboard
from treadle._logging.histograms import Histogram
from treadle._logging.optional_files import OptionalFile
from treadle._logging.pictures import Picture
from treadle._run import names
from treadle._run.files import open_to_append, read_optional_json, reporting_write_errors, to_json, write_atomically
from treadle._run.guards import checks_for
from treadle._run.inventory import inventory_of
from treadle._run.text import csv_lines, printable
from treadle.errors import RunError, warn

History = Sequence[Mapping[str, float]]
"""A row of metrics for each validation or epoch, the oldest first."""

TEXT_LOG = "log.txt"
_STEPS_LOG = "steps.jsonl"
_TIMING_LOG = "timing.jsonl"


def text_log_line(text: str) -> bytes:
    """Return a line of `log.txt`, with the time in front."""
    return f"{datetime.now():%Y-%m-%d %H:%M:%S}  {printable(text)}\n".encode()


class LogFiles:
    """The open logs of a run.

    Args:
        set_names: the names of the training and validation sets. Each gets a TensorBoard folder.
        sizes: what `flush` returned at the checkpoint that the run resumes from. The logs are cut back to these.
        history: the rows up to that checkpoint.
    """

    def __init__(self, folder: Path, set_names: Sequence[str], sizes: Mapping[str, int], history: History) -> None:
        self._folder = folder
        self._history_path = folder / "history.csv"
        self._event_files = {set_name: f"tensorboard/{set_name}/{names.EVENTS}" for set_name in set_names}
        self._columns: dict[str, None] = {}
        """The header of `history.csv`, as an ordered set."""

        self._files: dict[str, IO[bytes] | OptionalFile] = {}
        self._files[_STEPS_LOG] = _open_log(folder / _STEPS_LOG, sizes.get(_STEPS_LOG, 0))
        for name in self._event_files.values():
            self._files[name] = OptionalFile(_open_log, folder / name, sizes.get(name, 0))
        for name in (TEXT_LOG, _TIMING_LOG):
            self._files[name] = OptionalFile(_open_log, folder / name, None)
        for name in self._event_files.values():
            if not self._files[name].tell():
                self._append(name, tensorboard.file_header())
        self._rewrite_history(history)

    def write_text(self, text: str) -> None:
        self._append(TEXT_LOG, text_log_line(text), flush=True)

    def write_steps(self, values_by_step: Mapping[int, Mapping[str, float]]) -> None:
        lines = [f"{to_json({'step': step, **values})}\n" for step, values in values_by_step.items()]
        self._append(_STEPS_LOG, "".join(lines).encode())
        events = [tensorboard.scalars_event(step, values, "step/") for step, values in values_by_step.items()]
        self._append(self._event_files["train"], b"".join(events))

    def write_timing(self, values: Mapping[str, float]) -> None:
        self._append(_TIMING_LOG, f"{to_json(values)}\n".encode())

    def write_newest_row(self, history: History) -> None:
        """Write the history's last row to TensorBoard and to `history.csv`."""
        row = history[-1]
        for set_name, event_file in self._event_files.items():
            if scalars := self._scalars_of_set(row, set_name):
                self._append(event_file, tensorboard.scalars_event(int(row["step"]), scalars))
        if row.keys() <= self._columns.keys():
            path = self._history_path
            with self._tolerating_locked_history(), reporting_write_errors(path), open_to_append(path) as file:
                file.write(csv_lines([map(row.get, self._columns)]))
        else:
            self._rewrite_history(history)

    def write_details(self, name: str, entries: Mapping[str, object]) -> None:
        """Update `NAME.json` with what does not fit in a row, such as each set's latest confusion matrix."""
        if entries:
            path = self._folder / f"{name}.json"
            inventory_of(self._folder).write_detail(path, to_json(read_optional_json(path) | dict(entries)).encode())

    def write_histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        """TensorBoard keeps every step's, and `histograms.json` the latest."""
        self._append(self._event_files["train"], tensorboard.histograms_event(step, histograms))
        latest = {name: histogram._asdict() for name, histogram in histograms.items()}
        inventory_of(self._folder).write_detail(self._folder / "histograms.json", to_json(latest).encode())

    def write_picture(self, step: int, picture: Picture) -> None:
        picture.save(self._folder, step)
        event_file = self._event_files.get("val") or self._event_files["train"]
        self._append(event_file, tensorboard.image_event(step, picture))

    def flush(self) -> dict[str, int]:
        """Hand everything to the operating system, and return the sizes that a resume cuts the logs back to."""
        for name in self._files:
            self._append(name, b"", flush=True)
        return {name: self._files[name].tell() for name in (_STEPS_LOG, *self._event_files.values())}

    def sync(self) -> None:
        """Put what was flushed on the disk. The checkpoint writer calls this, from its own thread."""
        os.fsync(self._files[_STEPS_LOG].fileno())
        for name in self._event_files.values():
            with suppress(OSError, ValueError):  # the run can do without them
                os.fsync(self._files[name].fileno())

    def close(self) -> None:
        for file in self._files.values():
            with suppress(OSError, RunError):  # a full disk or a lost folder has been reported by now
                file.close()

    def _scalars_of_set(self, row: Mapping[str, float], set_name: str) -> dict[str, float]:
        """Return a set's metrics without its name: one tag in each set's folder puts them all on one chart."""
        prefix = f"{set_name}/"
        scalars = {}
        for key, value in row.items():
            if key.startswith(prefix) and not math.isnan(value):
                scalars[key.removeprefix(prefix)] = value
        scalars.pop("samples", None)
        if set_name == "train":  # it also gets what callbacks have added
            built_in = {"epoch", "step", "lr", *self._event_files}
            for key, value in row.items():
                if key.partition("/")[0] not in built_in and not math.isnan(value):
                    scalars[key] = value
        return scalars

    def _rewrite_history(self, history: History) -> None:
        self._columns = dict.fromkeys(["epoch", "step"])
        for row in history:
            self._columns |= dict.fromkeys(row)
        with self._tolerating_locked_history():
            rows = [map(row.get, self._columns) for row in history]
            write_atomically(self._history_path, csv_lines([self._columns, *rows]))

    @contextmanager
    def _tolerating_locked_history(self) -> Iterator[None]:
        """On Windows a spreadsheet keeps writers out of a table that it shows, which must not cost a run."""
        try:
            yield
        except RunError as error:
            if not isinstance(error.__cause__, PermissionError):
                raise
            self._columns = {}  # so that the next row rewrites the whole file
            warn(f"{self._history_path} cannot be written. Close it, and it catches up at its next row.")

    def _append(self, name: str, data: bytes, *, flush: bool = False) -> None:
        try:
            self._files[name].write(data)
            if flush:
                self._files[name].flush()
        except OSError:
            with reporting_write_errors(self._folder / name):  # entered only now, as that is slow
                raise


def _open_log(path: Path, size: int | None = None) -> IO[bytes]:
    return io.BufferedWriter(_GuardedFile(path, size))


class _GuardedFile(io.RawIOBase):
    """An open log that takes no more bytes once its folder is another writer's, whenever its buffer is emptied."""

    def __init__(self, path: Path, size: int | None) -> None:
        self._ownership_checks = checks_for(path)
        self._file = open_to_append(path, size)

    def write(self, data: Any) -> int:
        for check in self._ownership_checks:
            check()
        return os.write(self.fileno(), data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._file.fileno()

    def tell(self) -> int:
        return os.lseek(self.fileno(), 0, os.SEEK_CUR)

    def close(self) -> None:
        super().close()
        if hasattr(self, "_file"):  # it is also called when the file could not be opened
            self._file.close()
