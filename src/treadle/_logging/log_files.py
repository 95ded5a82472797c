"""The logs of a run folder.

`steps.jsonl`, `history.csv` and the TensorBoard events are part of the result: a resume cuts them back to its
checkpoint, so each step stands once. `log.txt` and `timing.jsonl` tell what really happened, and only grow.
"""

import io
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from treadle._logging.histograms import Histogram
from treadle._logging.optional_files import OptionalFile
from treadle._logging.pictures import Picture
from treadle._run.files import open_to_append, read_json, to_json, write_file, writing
from treadle._run.guards import checks_for
from treadle._run.inventory import inventory_of
from treadle._run.text import csv_lines, printable
from treadle.errors import RunError, warn

_STEPS = "steps.jsonl"


class _GuardedFile(io.RawIOBase):
    """An open log that takes no more bytes once its folder is another writer's, whenever its buffer is emptied."""

    def __init__(self, path: Path, size: int | None) -> None:
        self._checks = checks_for(path)
        self._file = open_to_append(path, size)

    def write(self, data: Any) -> int:
        for check in self._checks:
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


def _open_log(path: Path, size: int | None = None) -> IO[bytes]:
    return io.BufferedWriter(_GuardedFile(path, size))


class LogFiles:
    def __init__(self, folder: Path, sets: Sequence[str], sizes: Mapping[str, int], history: Sequence[Mapping]) -> None:
        """Open the logs as they were when `sizes` was taken. `sets` names the training and validation sets."""
        from treadle._logging import tensorboard  # protobuf is slow to import, and evaluating needs none of it

        self._folder, self._scalars, self._image, self._bins = (
            folder,
            tensorboard.scalars,
            tensorboard.image,
            tensorboard.histograms,
        )
        self._events = {name: f"tensorboard/{name}/{tensorboard.FILE_NAME}" for name in sets}
        self._cut = [_STEPS, *self._events.values()]
        self._files: dict[str, IO[bytes] | OptionalFile] = {_STEPS: _open_log(folder / _STEPS, sizes.get(_STEPS, 0))}
        for name in self._events.values():
            self._files[name] = OptionalFile(_open_log, folder / name, sizes.get(name, 0))
        for name in ("log.txt", "timing.jsonl"):
            self._files[name] = OptionalFile(_open_log, folder / name, None)
        for name in self._events.values():
            if not self._files[name].tell():
                self._append(name, tensorboard.file_header())
        self._rewrite_table(history)

    def line(self, text: str) -> None:
        self._append("log.txt", f"{datetime.now():%Y-%m-%d %H:%M:%S}  {printable(text)}\n".encode(), flush=True)

    def step(self, step: int, values: Mapping[str, float]) -> None:
        self._append(_STEPS, f"{to_json({'step': step, **values})}\n".encode())
        self._append(self._events["train"], self._scalars(step, values, "step/"))

    def timing(self, values: Mapping[str, float]) -> None:
        self._append("timing.jsonl", f"{to_json(values)}\n".encode())

    def row(self, history: Sequence[Mapping[str, float]]) -> None:
        """Record the history's newest row."""
        row = history[-1]
        for name, file in self._events.items():  # one tag in each set's folder puts them on one chart
            prefix = f"{name}/"
            own = {k.removeprefix(prefix): v for k, v in row.items() if k.startswith(prefix) and not math.isnan(v)}
            own.pop("samples", None)
            if name == "train":  # and what callbacks have added
                usual = {"epoch", "step", "lr", *self._events}
                own |= {k: v for k, v in row.items() if k.partition("/")[0] not in usual and not math.isnan(v)}
            if own:
                self._append(file, self._scalars(int(row["step"]), own))
        if row.keys() <= self._columns.keys():
            with self._unless_in_use(), writing(self._table), open_to_append(self._table) as table:
                table.write(csv_lines([map(row.get, self._columns)]))
        else:
            self._rewrite_table(history)

    def details(self, name: str, entries: Mapping[str, Any]) -> None:
        """Keep the latest of what does not fit in a row, such as each set's confusion matrix."""
        if entries:
            path = self._folder / f"{name}.json"
            inventory_of(self._folder).write_detail(path, to_json(read_json(path) | dict(entries)).encode())

    def histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        """TensorBoard keeps every step's, and `histograms.json` the latest."""
        self._append(self._events["train"], self._bins(step, histograms))
        latest = {name: own._asdict() for name, own in histograms.items()}
        inventory_of(self._folder).write_detail(self._folder / "histograms.json", to_json(latest).encode())

    def picture(self, step: int, picture: Picture) -> None:
        picture.save(self._folder, step)
        self._append(self._events.get("val") or self._events["train"], self._image(step, picture))

    def flush(self) -> dict[str, int]:
        """Hand everything to the system, and give the sizes to cut back to."""
        for name in self._files:
            self._append(name, b"", flush=True)
        return {name: self._files[name].tell() for name in self._cut}

    def sync(self) -> None:
        """Put what was flushed on the disk. The checkpoint's writer calls this, from its own thread."""
        os.fsync(self._files[_STEPS].fileno())
        for name in self._events.values():
            with suppress(OSError, ValueError):  # the run can do without them
                os.fsync(self._files[name].fileno())

    def close(self) -> None:
        for file in self._files.values():
            with suppress(OSError, RunError):  # a full disk or a lost folder has been reported by now
                file.close()

    @property
    def _table(self) -> Path:
        return self._folder / "history.csv"

    def _rewrite_table(self, history: Sequence[Mapping[str, Any]]) -> None:
        self._columns = dict.fromkeys(["epoch", "step", *(key for row in history for key in row)])
        with self._unless_in_use():
            rows = [self._columns, *(map(row.get, self._columns) for row in history)]
            write_file(self._table, csv_lines(rows))

    @contextmanager
    def _unless_in_use(self) -> Iterator[None]:
        """On Windows a spreadsheet keeps writers out of a table that it shows, which must not cost a run."""
        try:
            yield
        except RunError as error:
            if not isinstance(error.__cause__, PermissionError):
                raise
            self._columns = {}
            warn(f"{self._table} cannot be written. Close it, and it catches up at its next row.")

    def _append(self, name: str, data: bytes, *, flush: bool = False) -> None:
        try:
            self._files[name].write(data)
            if flush:
                self._files[name].flush()
        except OSError:
            with writing(self._folder / name):
                raise
