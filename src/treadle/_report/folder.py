"""A run as its folder tells it."""

import csv
import io
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from treadle._run.files import read_json
from treadle._run.lock import is_held
from treadle._run.record import chosen_settings, last_seen, not_a_run, read_record
from treadle._run.verdict import PHASES
from treadle.errors import RunError

Row = dict[str, float]


class RunFolder:
    def __init__(self, path: Path, name: str | None = None) -> None:
        record = read_record(path)
        if record is None:
            raise not_a_run(path)
        self.path, self.record, self.name = path, record, name or path.resolve().name
        self.attempt: dict[str, Any] = record["attempts"][-1] if record["attempts"] else {}
        self.status, self.reason = str(record.get("status")), str(record.get("reason") or "")
        if self.status in ("running", "slimming") and not is_held(path / "slimming" if not self.attempt else path):
            self.status, self.reason = "killed", "killed without warning"
        self.settings = chosen_settings(record)

    @cached_property
    def history(self) -> list[Row]:
        rows: list[Row] = []
        with suppress(OSError, csv.Error):
            text = (self.path / "history.csv").read_text("utf-8", "replace")
            for cells in csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1], newline="")):
                with suppress(ValueError, TypeError):
                    row = {key: float(cell) for key, cell in cells.items() if cell}
                    rows += [{k: v for k, v in row.items() if math.isfinite(v)}] * ({"step", "epoch"} <= row.keys())
        return rows

    @cached_property
    def best(self) -> dict[str, dict[str, Any]]:
        """The record has them once an attempt has ended. Until then the history is ahead of it."""
        if self.status not in ("running", "killed") or "higher_is_better" not in self.record:
            return self.record.get("best", {})
        found = {}
        for name, is_higher in self.record["higher_is_better"].items():
            if rows := [row for row in self.history if name in row]:
                row = rows[[own[name] for own in rows].index((max if is_higher else min)(own[name] for own in rows))]
                found[name] = {"value": row[name], "epoch": int(row["epoch"]), "step": int(row["step"])}
        return found

    @cached_property
    def final(self) -> dict[str, Any]:
        """The command's scores, unless the run has gone on since."""
        final = read_json(self.path / "scores.json") if self.status in ("finished", "stopped") else {}
        return final if isinstance(final.get("scores"), dict) else {}

    @property
    def headline(self) -> list[str]:
        """The final scores that matter most."""
        scores = self.final.get("scores", {})
        plain = [
            name for name, value in scores.items() if isinstance(value, float) and "/" not in name and name != "loss"
        ]
        return self.final.get("headline") or plain[:4]

    @property
    def seconds(self) -> float:
        """Of all attempts."""
        total = 0.0
        for attempt in self.record["attempts"]:
            end: Any = (attempt["ended"] or attempt.get("last_seen")) if "ended" in attempt else last_seen(self.path)
            with suppress(TypeError, ValueError, KeyError):
                total += max(
                    (datetime.fromisoformat(end) - datetime.fromisoformat(attempt["started"])).total_seconds(), 0
                )
        return total

    @property
    def phases(self) -> dict[str, float]:
        """The latest attempt's seconds in each phase."""
        with suppress(OSError, ValueError, LookupError, TypeError), (self.path / "timing.jsonl").open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1000, 0))
            last = json.loads(file.read().splitlines()[-1])
            return {phase: float(last[f"{phase}_s"]) for phase in PHASES}
        return {}


def runs_under(folders: Sequence[Path]) -> list[Path]:
    """Each folder that is a run, and the runs within the others."""
    found = []
    for folder in folders:
        own = sorted(_within(folder))
        if not own:
            raise RunError(f"{folder} {'holds no runs' if folder.exists() else 'does not exist'}.")
        found += own
    return list({path.resolve(): path for path in found}.values())


def named(paths: Sequence[Path], complain: Callable[[str], None]) -> list[RunFolder]:
    """By their paths from the folder that they share. Among several, one that cannot be read is left out."""
    shared = Path(os.path.commonpath([path.resolve().parent for path in paths]))
    runs = []
    for path in paths:
        try:
            runs.append(RunFolder(path, path.resolve().relative_to(shared).as_posix()))
        except RunError as error:
            if len(paths) == 1:
                raise
            complain(f"Left out: {error}")
    if not runs:
        raise RunError("None of the runs can be read.")
    return runs


def _within(folder: Path) -> Iterator[Path]:
    for place, inner, files in os.walk(folder):
        if "run.json" in files:
            inner.clear()
            yield Path(place)
        yield from (own for name in inner if (own := Path(place, name)).is_symlink() and (own / "run.json").exists())
        inner[:] = [name for name in inner if not name.startswith(".")]
