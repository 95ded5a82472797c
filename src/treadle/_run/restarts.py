"""Folders for the unnamed runs of a job that may be restarted, by SLURM or by `torchrun`.

The job's runs are `runs/NAME-JOB`, `runs/NAME-JOB-2` and so on. In each, `treadle-job/command.json` says which command
made it, and each start leaves empty files there. Only one process can create a file, so no two take one folder.
"""

import hashlib
import json
import os
import re
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle._run import names
from treadle._run.confinement import require_confined
from treadle._run.files import read_json, write_file
from treadle._run.lock import is_held

_SET_BY_LAUNCHERS = re.compile(
    r"(SLURM|SRUN|SBATCH|TORCHELASTIC|MASTER|PMIX?|OMPI|ROLE|GROUP|LOCAL)_.*|SLURMD_NODENAME|WORLD_SIZE|TREADLE_LAUNCHER|_"
)
_runs_so_far: Counter[tuple[object, ...]] = Counter()


@dataclass(frozen=True)
class _Start:
    """Which start of which job this process belongs to."""

    job: str
    requeues: str
    """How often SLURM has run the job's script before."""
    agent: str
    """Stands for the `torchrun` that started this process, if one did."""
    restarts: str
    """How often that `torchrun` has restarted its processes."""


def new_folder(path: Path) -> Path:
    """Make a folder with this name, or with the first count after it that is free."""
    path.parent.mkdir(parents=True, exist_ok=True)
    choices = names.numbered(path)
    while True:
        with suppress(FileExistsError):
            folder = next(choices)
            folder.mkdir()
            return folder


def folder_in_job(stem: Path) -> Path | None:
    """The folder that this command had before the job was restarted, or else a new one. Outside such a job, none."""
    start = _this_start()
    if start is None:
        return None
    first = Path(f"{stem}-{start.job}")
    series = first.resolve(), start, tuple(sys.argv)
    _runs_so_far[series] += 1  # a script that trains several models does so in the same order each time
    command = _describe_command(_runs_so_far[series])
    for folder, made_by in _candidates(first, command, start):
        if _take_again(folder, start, is_same_environment=made_by.get("environment") == command["environment"]):
            return folder
    folder = new_folder(first)
    (folder / names.JOB).mkdir()
    _leave_mark(folder, start, attempts=0)
    write_file(folder / names.JOB / "command.json", json.dumps(command).encode(), durable=True)
    return folder


def _this_start() -> _Start | None:
    environ = os.environ
    is_interactive = _is_interactive()
    agent = environ.get("TORCHELASTIC_RUN_ID", "none")
    if agent == "none" or is_interactive:
        agent = str(os.getppid())  # the agent outlives the ranks that it restarts
    if "SLURM_JOB_ID" in environ and not is_interactive:
        job = f"slurm-{environ['SLURM_JOB_ID']}"
        if "SLURM_ARRAY_TASK_ID" in environ:
            job = f"slurm-{environ.get('SLURM_ARRAY_JOB_ID', environ['SLURM_JOB_ID'])}_{environ['SLURM_ARRAY_TASK_ID']}"
    elif environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        job = f"torchrun-{agent}"
    else:
        return None
    has_agent = "TORCHELASTIC_MAX_RESTARTS" in environ
    return _Start(
        job=re.sub(r"[^\w-]", "_", job),
        requeues=_plain_count("SLURM_RESTART_COUNT"),
        agent=_digest([agent, environ.get("SLURM_STEP_ID")]) if has_agent else "none",
        restarts=_plain_count("TORCHELASTIC_RESTART_COUNT"),
    )


def _is_interactive() -> bool:
    """Whether a person types the commands. What they start again is a new run, whatever the job is called."""
    if hasattr(sys, "ps1") or sys.flags.interactive or "ipykernel" in sys.modules:
        return True
    if os.environ.keys() & {"JPY_PARENT_PID", "JPY_SESSION_NAME", "JUPYTER_SERVER_ROOT", "SLURM_PTY_PORT"}:
        # `sbatch` hands on the environment that it was called in, so these may be left from an earlier session.
        return os.environ.get("ENVIRONMENT") != "BATCH" or os.isatty(0) or _is_child_of_kernel()
    return os.isatty(0) or os.environ.get("SLURM_JOB_NAME") in ("bash", "zsh", "sh", "interactive")


def _is_child_of_kernel() -> bool:
    """Whether this process descends from the Jupyter that its environment names, as far as Linux tells."""
    process = str(os.getpid())
    with suppress(OSError):
        while process not in ("0", "1", os.environ.get("JPY_PARENT_PID")):
            process = Path("/proc", process, "stat").read_bytes().rpartition(b")")[2].split()[1].decode()
    return process == os.environ.get("JPY_PARENT_PID")


def _describe_command(number: int) -> dict[str, Any]:
    """As short digests, since arguments and variables may hold secrets. `number` counts this process's runs."""
    arguments = sys.orig_argv[1:] if sys.argv[:1] == ["-c"] else sys.argv
    variables = [item for item in os.environ.items() if not _SET_BY_LAUNCHERS.fullmatch(item[0])]
    return {
        "command": _digest([arguments, os.environ.get("SLURM_PROCID", "0"), number]),
        "environment": sorted(_digest(item)[:4] for item in variables),
        "step": os.environ.get("SLURM_STEP_ID"),
    }


def _candidates(first: Path, command: dict[str, Any], start: _Start) -> list[tuple[Path, dict[str, Any]]]:
    """The job's folders that this command made, each with what it recorded. The likeliest to be ours come first."""
    found = []
    for folder in first.parent.glob(f"{first.name}*"):
        if match := re.fullmatch(rf"{re.escape(first.name)}(?:-(\d+))?", folder.name):
            require_confined(folder)
            made_by = read_json(folder / names.JOB / "command.json")
            if made_by.get("command") == command["command"] and isinstance(made_by.get("environment"), list):
                # `FOLD=1 train.py &` and `FOLD=2 train.py &` may come back in either order.
                distance = len(set(map(str, made_by["environment"])) ^ set(command["environment"]))
                count = int(match[1] or 1)
                order = count if start.restarts == "0" else -count  # `torchrun` restarts only the latest command
                found.append(((distance, made_by.get("step") != command["step"], order), folder, made_by))
    return [(folder, made_by) for _, folder, made_by in sorted(found, key=lambda item: item[0])]


def _take_again(folder: Path, start: _Start, *, is_same_environment: bool) -> bool:
    """Take a folder of this command's, unless it belongs to another process of the job's present start."""
    record = read_json(folder / "run.json")  # before the marks: a run leaves its mark before it writes its record
    marks = [path.name for path in (folder / names.JOB).iterdir()]

    def has_mark(*parts: str) -> bool:
        return any(mark.split("-")[: 1 + len(parts)] == ["start", *parts] for mark in marks)

    is_requeued = not has_mark(start.requeues)
    is_same_agent = start.agent != "none" and has_mark(start.requeues, start.agent)
    is_restarted = is_same_agent and start.restarts != "0" and not has_mark(start.requeues, start.agent, start.restarts)
    is_broken_off = record.get("status") in ("running", "interrupted", "failed") and not is_held(folder)
    is_retried = is_broken_off and (is_same_environment or is_same_agent)
    if not (is_requeued or is_restarted or is_retried):
        return False
    attempts = record.get("attempts")
    return _leave_mark(folder, start, len(attempts) if isinstance(attempts, list) else 0)


def _leave_mark(folder: Path, start: _Start, attempts: int) -> bool:
    """Gives whether this process got the folder. The first name is the same for all that could want it just now."""
    try:
        (folder / names.JOB / f"turn-{start.requeues}-{start.restarts}-{attempts}").touch(exist_ok=False)
    except FileExistsError:
        return False
    (folder / names.JOB / f"start-{start.requeues}-{start.agent}-{start.restarts}").touch()
    return True


def _plain_count(variable: str) -> str:
    return re.sub(r"\D", "", os.environ.get(variable, "")) or "0"


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]
