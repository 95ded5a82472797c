"""Run a job straight through, and again with a stop and a resume, and name the first thing that differs."""

import json
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Literal, TypedDict

from treadle.errors import MismatchError, SettingError

JobStarter = Callable[[Path, int, Path], None]
"""Takes a run folder, a last step and a file. It runs the job until that step, and writes its records to the file."""

EventKind = Literal["weights before", "batch", "computed"]

_MAX_SUSPECTS = 5
_REMEDY = (
    "Draw random numbers from torch's, NumPy's or random's global generator, or from treadle.rng(). Keep what changes "
    "in a buffer of the model or in a callback's attribute."
)


class StepRecord(TypedDict):
    """The digests of one step."""

    events: list[tuple[EventKind, str, str]]
    """The kind, the description and the digest of each value that the step read or computed, in order."""
    state: dict[str, str]
    """The digests of the numbers and generators in the user's objects before the step, by path."""


def verify(job: Callable[[], object], *, steps: int = 6) -> None:
    """Check that a training job is reproducible, and that it resumes bit for bit.

    Args:
        job: a function that builds all it needs and calls `fit`. It is called three times: once straight through, once
            until halfway, and once to resume from there. Its own run folder is not touched.
        steps: the most steps to run and compare.

    Raises:
        MismatchError: the runs differ. The message names the first thing that does.
    """

    def start_job(folder: Path, last_step: int, record_file: Path) -> None:
        run_recorded(job, folder, last_step, record_file)

    print(compare_runs(start_job, steps))


def run_recorded(job: Callable[[], object], folder: Path, last_step: int, record_file: Path) -> None:
    """Call `job`, with its `fit` redirected to `folder`, recorded, and ended after `last_step`."""
    # The recorder imports torch, which a process that only compares the records does not need.
    from treadle._run.probe import current_probe
    from treadle._verify.recorder import RecordingDone, StepRecorder

    token = current_probe.set(StepRecorder(folder, last_step, record_file))
    try:
        with suppress(RecordingDone):
            job()
    finally:
        current_probe.reset(token)


def compare_runs(start_job: JobStarter, steps: int) -> str:
    """Return a line that says that the straight and the resumed run agree, or raise a `MismatchError`."""
    with tempfile.TemporaryDirectory(prefix="treadle-", ignore_cleanup_errors=True) as scratch:

        def record_run(run_name: str, last_step: int) -> dict[str, StepRecord]:
            record_file = Path(scratch, f"{run_name}-{last_step}.json")
            start_job(Path(scratch, run_name), last_step, record_file)
            if not record_file.exists():
                raise SettingError("The job ended without calling a Trainer's fit, so there is nothing to verify.")
            return json.loads(record_file.read_bytes())

        straight = record_run("straight", steps)
        num_steps = len(straight)
        if num_steps < 2:
            raise SettingError("Verifying takes two steps or more.")
        stop_step = num_steps // 2
        resumed = record_run("resumed", stop_step)
        resumed |= record_run("resumed", num_steps)
    for step, expected in straight.items():
        actual = resumed.get(step, StepRecord(events=[], state={}))
        for expected_event, actual_event in zip_longest(expected["events"], actual["events"]):
            if expected_event != actual_event:
                kind, event, _ = expected_event or actual_event
                message = _mismatch_message(int(step), stop_step, kind, event, expected["state"], actual["state"])
                raise MismatchError(message)
    return f"Verified: {num_steps} steps are the same, bit for bit, with a stop and a resume after step {stop_step}."


def _mismatch_message(
    step: int,
    stop_step: int,
    kind: EventKind,
    event: str,
    expected_state: Mapping[str, str],
    actual_state: Mapping[str, str],
) -> str:
    if step == 1 and kind == "weights before":
        return f"Two starts differ: {event} is not the same. Call treadle.seed(0) before you make the model."
    when = f"After a resume from step {stop_step}" if step > stop_step else "Between two starts, even with no resume"
    message = f"{when}, the first thing that differs is {event} at step {step}."
    suspects = [path for path, digest in expected_state.items() if actual_state.get(path) != digest]
    if kind == "batch":  # a worker's copy of the data set cannot be seen
        suspects += [path for path in expected_state if path.startswith("the private random generator data")]
    suspects = sorted(dict.fromkeys(suspects), key=lambda path: "generator" not in path)  # generators first
    if suspects:
        message += f" State that a checkpoint does not hold: {'; '.join(suspects[:_MAX_SUSPECTS])}."
    return f"{message} {_REMEDY}"
