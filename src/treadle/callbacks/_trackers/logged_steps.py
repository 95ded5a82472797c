"""Reading what a tracker lacks from `steps.jsonl` and `timing.jsonl`, thinned to what a service can take.

The sender's thread reads the files, so a training step does nothing for a tracker.
"""

import json
import sys
import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import count, groupby, islice, takewhile
from pathlib import Path
from typing import Any

from treadle._logging.throughput import speed_in
from treadle._run.reading import complete_lines
from treadle._run.text import printable
from treadle.callbacks._trackers.receipt import NO_STEP

Row = dict[str, float]
"""A `step`, and values at that step."""

STEP_PREFIX = "step/"
"""Sets a step's values apart from the history's, as in TensorBoard."""

_STEPS_PER_SECOND = 10
_MAX_STEPS_IN_A_ROUND = 1000
_MAX_VALUES_IN_A_ROUND = 3000


class Allowance:
    """How many steps may be sent now: a token bucket, which starts full."""

    def __init__(self) -> None:
        self._steps = float(_MAX_STEPS_IN_A_ROUND)
        self._filled_at = time.monotonic()

    def available(self) -> int:
        now = time.monotonic()
        self._steps = min(self._steps + (now - self._filled_at) * _STEPS_PER_SECOND, _MAX_STEPS_IN_A_ROUND)
        self._filled_at = now
        return max(int(self._steps), 1)

    def spend(self, steps: int) -> None:
        self._steps = max(self._steps - steps, 0)


class UnsentSteps:
    """The lines that `steps.jsonl` has at this moment, after `sent_step`. Damaged lines are left out."""

    def __init__(self, folder: Path, sent_step: int) -> None:
        self._path = folder / "steps.jsonl"
        self._offset = _offset_after(self._path, sent_step)
        self._num_lines = 0
        last_line = b""
        for line in complete_lines(self._path, self._offset):
            self._num_lines += 1
            last_line = line
        last_values = next(_parsed([last_line]), {"step": NO_STEP})
        self.last_step: int = last_values["step"]
        self._values_per_line = max(len(last_values) - 1, 1)

    def rows(self, last_step: int, max_steps: int) -> list[Row]:
        """Return the steps up to `last_step`. If they are too many, return each name's last value in every stretch.

        So a value that is logged only now and then is kept, at its own step.
        """
        max_steps = max(min(max_steps, _MAX_VALUES_IN_A_ROUND // self._values_per_line), 1)
        stride = _round_number_from(self._num_lines / max_steps)
        lines = _parsed(islice(complete_lines(self._path, self._offset), self._num_lines))
        lines = takewhile(lambda line: line["step"] <= last_step, lines)
        rows = []
        for _, stretch in groupby(lines, lambda line: (line["step"] - 1) // stride):
            rows += _last_values(stretch)
        return rows


class NewSpeed:
    """Reads the lines that `timing.jsonl` gets from now on."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "timing.jsonl"
        self._offset = self._path.stat().st_size if self._path.is_file() else 0

    def take(self) -> dict[str, float]:
        """Return the newest speed, as `speed/samples_per_s` and so on, or nothing if it has been taken."""
        lines = list(complete_lines(self._path, self._offset))
        self._offset += sum(map(len, lines))
        speed = speed_in(next(_parsed(reversed(lines)), None))
        return {f"speed/{name}": value for name, value in speed.items()}


def _last_values(stretch: Iterable[dict[str, Any]]) -> list[Row]:
    last_line_by_names = {}
    for line in stretch:
        if line.get("skipped") == 0:  # fp16 logs this at every step, and it would hide the few that were skipped
            del line["skipped"]
        last_line_by_names[tuple(line)] = line
    seen_names = {"step"}
    rows = []
    for line in sorted(last_line_by_names.values(), key=lambda line: -line["step"]):
        values = {name: value for name, value in line.items() if name not in seen_names and type(value) in (int, float)}
        seen_names.update(values)
        if values:
            rows.append(
                {STEP_PREFIX + printable(name): value for name, value in values.items()} | {"step": line["step"]}
            )
    return rows[::-1]


def _parsed(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        try:
            values = json.loads(line.decode())
        except (ValueError, RecursionError):
            continue
        if isinstance(values, dict) and type(values.get("step")) is int:
            yield values


def _offset_after(path: Path, step: int) -> int:
    """Return the byte at which the lines of later steps start. It bisects, as a log may have gigabytes."""

    def step_from(offset: int) -> int:
        """The rest of a line is no JSON object, so this is the step of the first line that starts here or later."""
        return next(_parsed(complete_lines(path, offset)), {"step": sys.maxsize})["step"]

    size = path.stat().st_size if path.is_file() else 0
    offset = bisect_right(range(size), step, key=step_from)
    return offset and offset + len(next(complete_lines(path, offset), b""))


def _round_number_from(minimum: float) -> int:
    """Return the first of 1, 2, 5, 10, 20 and so on that is at least `minimum`."""
    round_numbers = (digit * 10**exponent for exponent in count() for digit in (1, 2, 5))
    return next(number for number in round_numbers if number >= minimum)
