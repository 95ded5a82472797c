"""Finding runs in folders, and reading what a report shows of each: its status, history, scores and timing."""

import csv
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NotRequired, TypeVar

from typing_extensions import TypedDict

from treadle._logging.hyperparameters import chosen_settings
from treadle._logging.parent_run import parent_of
from treadle._logging.speed_advice import PHASES
from treadle._logging.throughput import Speed, speed_in
from treadle._run import names
from treadle._run.lock import is_held
from treadle._run.metadata import KILLED_REASON, last_seen, not_a_run_error, read_metadata
from treadle._run.reading import MAX_DEPTH, complete_lines
from treadle._run.validation import FiniteNumber, is_valid, read_validated
from treadle._urls import as_url, url_of
from treadle.errors import RunError

T = TypeVar("T")
Row = dict[str, float]
"""A row of `history.csv`, with its finite values alone. It has a `step` and an `epoch`."""

_MAX_HEADLINE_METRICS = 4
_TIMING_TAIL_BYTES = 1000


class FinalScores(TypedDict):
    """The content of `scores.json`. Any further dict in it holds the scores of a baseline, under its label."""

    split: str
    weights: str
    """The label of the weights that were scored, such as `best`."""
    headline: NotRequired[list[str]]
    scores: dict[str, Any]
    caveats: NotRequired[list[str]]
    explanation: NotRequired[str]
    """The recipe's words on how the scores were taken."""


class RunFolder:
    """A run as a reader sees it. It takes no lock, so the run may be in progress.

    Args:
        name: what to call the run. The default is its folder's name.
    """

    def __init__(self, path: Path, name: str | None = None) -> None:
        metadata = read_metadata(path)
        if metadata is None:
            raise not_a_run_error(path)
        self.path = path
        self.name = name or path.resolve().name
        self.metadata = metadata
        """The content of `run.json`."""
        self.last_attempt: dict[str, Any] = metadata["attempts"][-1] if metadata["attempts"] else {}
        self.status = str(metadata.get("status"))
        self.reason = str(metadata.get("reason") or "")
        if self.status in ("running", "slimming") and not is_held(path):
            self.status = "killed"
            self.reason = KILLED_REASON
        self.settings = chosen_settings(metadata)
        self.parent = parent_of(metadata)
        self.damaged_files: dict[Path, str] = {}
        """Why each damaged file was left out."""

    def read_optional(self, name: str, schema: type[T]) -> T | None:
        """Return a JSON file's content, or None if it is missing or damaged. Damage is noted in `damaged_files`."""
        path = self.path / name
        if not path.exists():
            return None
        try:
            return read_validated(path, schema)
        except RunError as error:
            self.damaged_files[path] = str(error)
            return None

    @cached_property
    def set_names(self) -> list[str]:
        """`train`, then the validation sets, then the same scored with the EMA."""
        validation_sets = self.metadata["settings"].get("validation sets", [])
        return ["train", *validation_sets, *(f"{name}_ema" for name in validation_sets)]

    @cached_property
    def history(self) -> list[Row]:
        """The rows of `history.csv`, without those that are damaged."""
        rows: list[Row] = []
        reader = csv.reader(line.decode(errors="replace") for line in complete_lines(self.path / "history.csv"))
        with suppress(csv.Error):
            header = next(reader, [])
            for cells in reader:
                with suppress(ValueError):
                    row = {key: float(cell) for key, cell in zip(header, cells, strict=False) if cell}
                    row = {key: value for key, value in row.items() if math.isfinite(value)}
                    if "step" in row and "epoch" in row:
                        rows.append(row)
        return rows

    @cached_property
    def best(self) -> dict[str, dict[str, Any]]:
        """The best `value` of each monitored metric, with its `epoch` and `step`."""
        # `run.json` has them once an attempt has ended. Until then the history is ahead of it.
        if self.status not in ("running", "killed") or "higher_is_better" not in self.metadata:
            return self.metadata.get("best", {})
        best = {}
        for metric, higher_is_better in self.metadata["higher_is_better"].items():
            rows = [row for row in self.history if metric in row]
            if rows:
                values = [row[metric] for row in rows]
                best_value = max(values) if higher_is_better else min(values)
                row = rows[values.index(best_value)]
                best[metric] = {"value": row[metric], "epoch": int(row["epoch"]), "step": int(row["step"])}
        return best

    @cached_property
    def final_scores(self) -> FinalScores | None:
        """The scores that the command wrote after training, unless the run has gone on since."""
        if self.status not in ("finished", "stopped"):
            return None
        return self.read_optional("scores.json", FinalScores)

    @property
    def headline_metrics(self) -> list[str]:
        """The names of the final scores that matter most."""
        if not self.final_scores:
            return []
        if headline := self.final_scores.get("headline"):
            return headline
        overall = []
        for metric, value in self.final_scores["scores"].items():
            if isinstance(value, float) and "/" not in metric and metric != "loss":
                overall.append(metric)
        return overall[:_MAX_HEADLINE_METRICS]

    @property
    def optimism_note(self) -> str:
        """What to put after a final score's name if it is from the split that chose the weights."""
        is_optimistic = self.final_scores and self.final_scores["split"] == "val"
        return " (optimistic)" if is_optimistic else ""

    @property
    def data_info(self) -> dict[str, Any]:
        """What a recipe has stored about its data, such as the names of the classes."""
        stored = self.metadata["info"].get("facts")
        return stored if isinstance(stored, dict) else {}

    @property
    def findings(self) -> list[str]:
        """What bears on the final scores, and then what the recipe found in the data."""
        findings = []
        if self.final_scores:
            findings += self.final_scores.get("caveats", [])
        if is_valid(self.data_info.get("findings"), list[str]):
            findings += self.data_info["findings"]
        return findings

    @property
    def total_seconds(self) -> float:
        """The time that all attempts took."""
        total = 0.0
        for attempt in self.metadata["attempts"]:
            end: Any = attempt.get("ended") or attempt.get("last_seen")
            if "ended" not in attempt:  # it is still running, or was killed and has not been resumed
                end = last_seen(self.path)
            with suppress(TypeError, ValueError, KeyError):
                elapsed = datetime.fromisoformat(end) - datetime.fromisoformat(attempt["started"])
                total += max(elapsed.total_seconds(), 0)
        return total

    @property
    def phase_seconds(self) -> dict[str, float]:
        """The last attempt's seconds in each phase, or nothing if `timing.jsonl` does not tell."""
        seconds: dict[str, Any] = {phase: self._last_timing.get(f"{phase}_s") for phase in PHASES}
        if not is_valid(seconds, dict[str, FiniteNumber]):
            return {}
        return {phase: max(value, 0) for phase, value in seconds.items()}

    @property
    def speed(self) -> Speed:
        """The speed of the last attempt that trained: of all of it once it has ended, and until then the latest."""
        for attempt in reversed(self.metadata["attempts"]):
            if speed := speed_in(attempt.get("speed")):
                return speed
            if not attempt.get("ended"):
                break
        return speed_in(self._last_timing)

    @cached_property
    def _last_timing(self) -> dict[str, object]:
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            with (self.path / "timing.jsonl").open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(max(size - _TIMING_TAIL_BYTES, 0))
                tail = file.read()
            return dict(json.loads(tail.splitlines()[-1]))
        return {}


def runs_under(folders: Sequence[Path], warn: Callable[[str], None]) -> list[Path]:
    """Return each folder that is a run, and the runs within the others, each once."""
    runs = []
    for folder in folders:
        runs_in_folder = sorted(_find_runs(folder, warn))
        if not runs_in_folder:
            raise RunError(f"{folder} {'holds no runs' if folder.exists() else 'does not exist'}.")
        runs += runs_in_folder
    return list({url_of(path) or path.resolve(): path for path in runs}.values())


def open_runs(paths: Sequence[Path], warn: Callable[[str], None]) -> list[RunFolder]:
    """Open runs, and name each by its path from the folder that they share.

    Among several, one that cannot be read is left out with a warning.
    """
    places = [Path(url_of(path) or path.resolve()) for path in paths]
    shared_depth = _shared_depth(places)
    runs = []
    for path, place in zip(paths, places, strict=True):
        name = Path(*place.parts[shared_depth:]).as_posix()
        name = as_url(name) or name
        try:
            runs.append(RunFolder(path, name))
        except RunError as error:
            if len(paths) == 1:
                raise
            warn(f"Left out: {error}")
    if not runs:
        raise RunError("None of the runs can be read.")
    return runs


def _shared_depth(paths: Sequence[Path]) -> int:
    """Return how many leading parts the paths' parents share. On two drives they share none."""
    parents = [path.parent.parts for path in paths]
    depth = 0
    for parts in zip(*parents, strict=False):
        if len(set(parts)) > 1:
            break
        depth += 1
    return depth


def _find_runs(folder: Path, warn: Callable[[str], None]) -> Iterator[Path]:
    """Yield the runs in a folder, without entering runs, links or hidden folders."""
    for root, subfolders, files in os.walk(folder):
        if names.METADATA in files:
            subfolders.clear()
            yield Path(root)
        for name in subfolders:
            path = Path(root, name)
            if path.is_symlink() and (path / names.METADATA).exists():
                warn(f"Left out: {path} is a link. To include it, name it.")
        if len(Path(root).parts) - len(folder.parts) >= MAX_DEPTH:
            subfolders.clear()
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
