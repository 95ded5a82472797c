"""Run a job straight through, and again with a stop and a resume, and name the first thing that differs."""

import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

from treadle.errors import MismatchError, SettingError

Start = Callable[[Path, int, Path], None]
"""Runs the job in a folder until a step, and leaves what it saw in a file."""

_REMEDY = (
    "Draw random numbers from torch's, NumPy's or random's global generator, or from treadle.rng(). Keep what changes "
    "in a buffer of the model or in a callback's attribute."
)


def verify(job: Callable[[], Any], *, steps: int = 6) -> None:
    """Check that `job`, a function that builds all it needs and calls `fit`, resumes exactly.

    It is called three times, for `steps` steps at most, and its own run folder is not touched.
    Raises a `MismatchError` that names the first thing that differs.
    """

    def start(folder: Path, until: int, out: Path) -> None:
        watched(job, folder, until, out)

    print(compare(start, steps))


def watched(job: Callable[[], Any], folder: Path, until: int, out: Path) -> None:
    from treadle._run.probe import current_probe
    from treadle._verify.recorder import Seen, StepRecorder

    token = current_probe.set(StepRecorder(folder, until, out))
    try:
        with suppress(Seen):
            job()
    finally:
        current_probe.reset(token)


def compare(start: Start, steps: int) -> str:
    with tempfile.TemporaryDirectory(prefix="treadle-", ignore_cleanup_errors=True) as name:

        def seen(folder: str, until: int) -> dict[str, Any]:
            out = Path(name, f"{folder}-{until}.json")
            start(Path(name, folder), until, out)
            if not out.exists():
                raise SettingError("The job ended without calling a Trainer's fit, so there is nothing to verify.")
            return json.loads(out.read_bytes())

        straight = seen("straight", steps)
        if len(straight) < 2:
            raise SettingError("Verifying takes two steps or more.")
        stop = len(straight) // 2
        broken = seen("broken", stop) | seen("broken", len(straight))
    for step, own in straight.items():
        other = broken.get(step, {"events": [], "state": {}})
        for ours, theirs in zip_longest(own["events"], other["events"]):
            if ours != theirs:
                raise MismatchError(_in_words(int(step), stop, (ours or theirs)[0], own["state"], other["state"]))
    return f"Verified: {len(straight)} steps are the same, bit for bit, with a stop and a resume after step {stop}."


def _in_words(step: int, stop: int, what: str, ours: dict[str, str], theirs: dict[str, str]) -> str:
    if step == 1 and what.endswith("before the step,"):
        return f"Two starts differ: {what} is not the same. Call treadle.seed(0) before you make the model."
    when = f"After a resume from step {stop}" if step > stop else "Between two starts, even with no resume"
    suspects = [path for path, mark in ours.items() if theirs.get(path) != mark]
    if what.endswith("of the batch"):  # a worker's copy of the data set cannot be seen
        suspects += [path for path in ours if path.startswith("the private random generator data")]
    suspects = sorted(dict.fromkeys(suspects), key=lambda path: "generator" not in path)
    found = f" State that a checkpoint does not hold: {'; '.join(suspects[:5])}." if suspects else ""
    return f"{when}, the first thing that differs is {what} at step {step}.{found} {_REMEDY}"
