"""A run as its folder tells it."""

import csv
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from treadle._logging.speed_advice import PHASES
from treadle._run.lock import is_held
from treadle._run.metadata import chosen_settings, last_seen, not_a_run, read_metadata
from treadle._run.reading import DEEPEST, misfit, read_shaped, whole_lines
from treadle.errors import RunError

Row = dict[str, float]

_FINAL = {"split": str, "weights": str, "headline?": [str], "scores": dict, "caveats?": [str]}


class RunFolder:
    def __init__(self, path: Path, name: str | None = None) -> None:
        record = read_metadata(path)
        if record is None:
            raise not_a_run(path)
        self.path, self.record, self.name = path, record, name or path.resolve().name
        self.attempt: dict[str, Any] = record["attempts"][-1] if record["attempts"] else {}
        self.status, self.reason = str(record.get("status")), str(record.get("reason") or "")
        if self.status in ("running", "slimming") and not is_held(path):
            self.status, self.reason = "killed", "killed without warning"
        self.settings = chosen_settings(record)
        self.faults: dict[Path, str] = {}
        """Why each damaged file was left out."""

    def read(self, name: str, shape: Any) -> dict[str, Any]:
        """One of the files that a report can do without."""
        path = self.path / name
        try:
            return read_shaped(path, shape) if path.exists() else {}
        except RunError as error:
            self.faults[path] = str(error)
            return {}

    @cached_property
    def history(self) -> list[Row]:
        rows: list[Row] = []
        table = csv.reader(line.decode(errors="replace") for line in whole_lines(self.path / "history.csv"))
        with suppress(csv.Error):
            header = next(table, [])
            for cells in table:
                with suppress(ValueError):
                    row = {key: float(cell) for key, cell in zip(header, cells, strict=False) if cell}
                    row = {key: value for key, value in row.items() if math.isfinite(value)}
                    rows += [row] * ({"step", "epoch"} <= row.keys())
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
        return self.read("scores.json", _FINAL) if self.status in ("finished", "stopped") else {}

    @property
    def headline(self) -> list[str]:
        """The final scores that matter most."""
        scores = self.final.get("scores", {})
        plain = [
            name for name, value in scores.items() if isinstance(value, float) and "/" not in name and name != "loss"
        ]
        return self.final.get("headline") or plain[:4]

    @property
    def is_optimistic(self) -> bool:
        """Whether the final scores are on the split that chose the weights."""
        return self.final.get("split") == "val"

    @property
    def findings(self) -> list[str]:
        """What the command found in the data, and what else bears on the final scores."""
        facts = self.record["info"].get("facts")
        found = facts.get("findings") if isinstance(facts, dict) else None
        return [*self.final.get("caveats", ()), *([] if misfit(found, [str]) else found or [])]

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
        with (
            suppress(OSError, ValueError, LookupError, RecursionError),
            (self.path / "timing.jsonl").open("rb") as file,
        ):
            file.seek(max(file.seek(0, os.SEEK_END) - 1000, 0))
            last = json.loads(file.read().splitlines()[-1])
            if not misfit(last, {f"{phase}_s": float for phase in PHASES}):
                return {phase: max(last[f"{phase}_s"], 0) for phase in PHASES}
        return {}


def runs_under(folders: Sequence[Path], complain: Callable[[str], None]) -> list[Path]:
    """Each folder that is a run, and the runs within the others."""
    found = []
    for folder in folders:
        own = sorted(_within(folder, complain))
        if not own:
            raise RunError(f"{folder} {'holds no runs' if folder.exists() else 'does not exist'}.")
        found += own
    return list({path.resolve(): path for path in found}.values())


def named(paths: Sequence[Path], complain: Callable[[str], None]) -> list[RunFolder]:
    """By their paths from the folder that they share. Among several, one that cannot be read is left out."""
    parents = [path.resolve().parent.parts for path in paths]  # on two drives they share nothing
    shared = len(list(takewhile(lambda own: len(set(own)) == 1, zip(*parents, strict=False))))
    runs = []
    for path in paths:
        try:
            runs.append(RunFolder(path, Path(*path.resolve().parts[shared:]).as_posix()))
        except RunError as error:
            if len(paths) == 1:
                raise
            complain(f"Left out: {error}")
    if not runs:
        raise RunError("None of the runs can be read.")
    return runs


def _within(folder: Path, complain: Callable[[str], None]) -> Iterator[Path]:
    for place, inner, files in os.walk(folder):
        if "run.json" in files:
            inner.clear()
            yield Path(place)
        for own in (Path(place, name) for name in inner):
            if own.is_symlink() and (own / "run.json").exists():
                complain(f"Left out: {own} is a link. To include it, name it.")
        is_deep = len(Path(place).parts) - len(folder.parts) >= DEEPEST
        inner[:] = [name for name in inner if not name.startswith(".") and not is_deep]
