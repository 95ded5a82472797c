"""Folders for the unnamed runs of a job that may be restarted, by SLURM or by `torchrun`.

The job's runs are `runs/NAME-JOB`, `runs/NAME-JOB-2` and so on. In each, `treadle-job/command.json` says which command
made it, and each start leaves empty marker files there. Only one process can create a file, so no two take one folder.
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
from treadle._run.files import read_optional_json, write_atomically
from treadle._run.lock import is_held

_SET_BY_LAUNCHERS = re.compile(
    r"(SLURM|SRUN|SBATCH|TORCHELASTIC|MASTER|PMIX?|OMPI|ROLE|GROUP|LOCAL)_.*|SLURMD_NODENAME|WORLD_SIZE|TREADLE_LAUNCHER|_"
)
_runs_so_far: Counter[tuple[object, ...]] = Counter()


@dataclass(frozen=True)
class _JobStart:
    """Which start of which job this process belongs to."""

    job: str
    requeues: str
    """How often SLURM has run the job's script before."""
    agent: str
    """Stands for the `torchrun` that started this process, if one did."""
    restarts: str
    """How often that `torchrun` has restarted its processes."""


def make_numbered_folder(path: Path) -> Path:
    """Make a folder with this name, or with the first count after it that is free."""
    path.parent.mkdir(parents=True, exist_ok=True)
    candidates = names.numbered(path)
    while True:
        with suppress(FileExistsError):
            folder = next(candidates)
            folder.mkdir()
            return folder


def folder_in_job(stem: Path) -> Path | None:
    """Return the folder that this command had before the job was restarted, or a new one. Outside a job, None."""
    start = _current_start()
    if start is None:
        return None
    first_folder = Path(f"{stem}-{start.job}")
    series = (first_folder.resolve(), start, tuple(sys.argv))
    _runs_so_far[series] += 1  # a script that trains several models does so in the same order each time
    command = _describe_command(_runs_so_far[series])
    for folder, stored_command in _candidates(first_folder, command, start):
        is_same_environment = stored_command.get("environment") == command["environment"]
        if _reclaim(folder, start, is_same_environment=is_same_environment):
            return folder
    folder = make_numbered_folder(first_folder)
    (folder / names.JOB).mkdir()
    _claim(folder, start, attempts=0)
    write_atomically(folder / names.JOB / "command.json", json.dumps(command).encode(), durable=True)
    return folder


def _current_start() -> _JobStart | None:
    """Return this start of the job, or None outside a job that may be restarted."""
    environ = os.environ
    is_interactive = _is_interactive()
    agent = environ.get("TORCHELASTIC_RUN_ID", "none")
    if agent == "none" or is_interactive:
        agent = str(os.getppid())  # the agent outlives the ranks that it restarts
    if "SLURM_JOB_ID" in environ and not is_interactive:
        job = f"slurm-{environ['SLURM_JOB_ID']}"
        if "SLURM_ARRAY_TASK_ID" in environ:
            array_id = environ.get("SLURM_ARRAY_JOB_ID", environ["SLURM_JOB_ID"])
            job = f"slurm-{array_id}_{environ['SLURM_ARRAY_TASK_ID']}"
    elif environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        job = f"torchrun-{agent}"
    else:
        return None
    has_agent = "TORCHELASTIC_MAX_RESTARTS" in environ
    return _JobStart(
        job=re.sub(r"[^\w-]", "_", job),
        requeues=_count_from_environment("SLURM_RESTART_COUNT"),
        agent=_digest([agent, environ.get("SLURM_STEP_ID")]) if has_agent else "none",
        restarts=_count_from_environment("TORCHELASTIC_RESTART_COUNT"),
    )


def _is_interactive() -> bool:
    """Return whether a person types the commands. What they start again is a new run, whatever the job is called."""
    if hasattr(sys, "ps1") or sys.flags.interactive or "ipykernel" in sys.modules:
        return True
    if os.environ.keys() & {"JPY_PARENT_PID", "JPY_SESSION_NAME", "JUPYTER_SERVER_ROOT", "SLURM_PTY_PORT"}:
        # `sbatch` hands on the environment that it was called in, so these may be left from an earlier session.
        return os.environ.get("ENVIRONMENT") != "BATCH" or os.isatty(0) or _is_child_of_kernel()
    return os.isatty(0) or os.environ.get("SLURM_JOB_NAME") in ("bash", "zsh", "sh", "interactive")


def _is_child_of_kernel() -> bool:
    """Return whether this process descends from the Jupyter that its environment names, as far as Linux tells."""
    jupyter_pid = os.environ.get("JPY_PARENT_PID")
    pid = str(os.getpid())
    with suppress(OSError):
        while pid not in ("0", "1", jupyter_pid):
            pid = _parent_pid(pid)
    return pid == jupyter_pid


def _parent_pid(pid: str) -> str:
    status = Path("/proc", pid, "stat").read_bytes()  # "PID (NAME) STATE PARENT ...", with any text as the name
    return status.rpartition(b")")[2].split()[1].decode()


def _describe_command(run_number: int) -> dict[str, Any]:
    """Return the content of `command.json`. It holds only short digests, as arguments and variables may be secret.

    `run_number` counts the runs that this process has started.
    """
    arguments = sys.orig_argv[1:] if sys.argv[:1] == ["-c"] else sys.argv
    variables = [item for item in os.environ.items() if not _SET_BY_LAUNCHERS.fullmatch(item[0])]
    return {
        "command": _digest([arguments, os.environ.get("SLURM_PROCID", "0"), run_number]),
        "environment": sorted(_digest(item)[:4] for item in variables),
        "step": os.environ.get("SLURM_STEP_ID"),
    }


def _candidates(first_folder: Path, command: dict[str, Any], start: _JobStart) -> list[tuple[Path, dict[str, Any]]]:
    """Return the job's folders that this command made, each with its `command.json`, the likeliest to be ours first."""
    candidates = []
    for folder in first_folder.parent.glob(f"{first_folder.name}*"):
        match = re.fullmatch(rf"{re.escape(first_folder.name)}(?:-(\d+))?", folder.name)
        if not match:
            continue
        require_confined(folder)
        stored_command = read_optional_json(folder / names.JOB / "command.json")
        environment = stored_command.get("environment")
        if stored_command.get("command") != command["command"] or not isinstance(environment, list):
            continue
        # `FOLD=1 train.py &` and `FOLD=2 train.py &` may come back in either order.
        differing_variables = len(set(map(str, environment)) ^ set(command["environment"]))
        is_other_step = stored_command.get("step") != command["step"]
        count = int(match[1] or 1)
        order = count if start.restarts == "0" else -count  # `torchrun` restarts only the latest command
        rank = (differing_variables, is_other_step, order)
        candidates.append((rank, folder, stored_command))
    candidates.sort(key=lambda candidate: candidate[0])
    return [(folder, stored_command) for _, folder, stored_command in candidates]


def _reclaim(folder: Path, start: _JobStart, *, is_same_environment: bool) -> bool:
    """Take a folder of this command's, unless another process of this start has it. Return whether it was taken."""
    metadata = read_optional_json(
        folder / names.METADATA
    )  # before the markers: a run leaves its marker, then writes this
    markers = [path.name for path in (folder / names.JOB).iterdir()]

    def has_start_marker(*parts: str) -> bool:
        return any(marker.split("-")[: 1 + len(parts)] == ["start", *parts] for marker in markers)

    is_requeued = not has_start_marker(start.requeues)
    is_same_agent = start.agent != "none" and has_start_marker(start.requeues, start.agent)
    is_new_restart = start.restarts != "0" and not has_start_marker(start.requeues, start.agent, start.restarts)
    is_restarted = is_same_agent and is_new_restart
    is_abandoned = metadata.get("status") in ("running", "interrupted", "failed") and not is_held(folder)
    is_retried = is_abandoned and (is_same_environment or is_same_agent)
    if not (is_requeued or is_restarted or is_retried):
        return False
    attempts = metadata.get("attempts")
    return _claim(folder, start, len(attempts) if isinstance(attempts, list) else 0)


def _claim(folder: Path, start: _JobStart, attempts: int) -> bool:
    """Leave this start's markers, and return whether this process got the folder.

    The `turn-` marker has the same name for all processes that could want the folder just now, so one of them wins.
    """
    try:
        (folder / names.JOB / f"turn-{start.requeues}-{start.restarts}-{attempts}").touch(exist_ok=False)
    except FileExistsError:
        return False
    (folder / names.JOB / f"start-{start.requeues}-{start.agent}-{start.restarts}").touch()
    return True


def _count_from_environment(variable: str) -> str:
    return re.sub(r"\D", "", os.environ.get(variable, "")) or "0"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]
