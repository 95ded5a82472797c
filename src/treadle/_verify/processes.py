"""`treadle verify`: verifying a script or a `train` command, with a new process for each start."""

import runpy
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from treadle._verify.comparison import compare_runs, run_recorded
from treadle.errors import RunError


def verify_program(arguments: Sequence[str], steps: int) -> str:
    """Verify the program that `arguments` name, which begin with a script or with `train`. Return the verdict."""

    def start_job(folder: Path, last_step: int, record_file: Path) -> None:
        job_arguments = [*arguments, "--out", str(folder)] if arguments[0] == "train" else arguments
        command = [sys.executable, "-m", __spec__.name, str(folder), str(last_step), str(record_file), *job_arguments]
        child = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, errors="replace")
        if child.returncode:
            raise RunError(f"The job failed before it could be verified:\n{child.stderr.strip()[-3000:]}")

    return compare_runs(start_job, steps)


def _run_in_child() -> None:
    """Run the job that follows this module's three arguments, as if it were the main program."""
    folder, last_step, record_file = sys.argv[1:4]
    sys.argv = sys.argv[4:]
    if sys.argv[0] == "train":
        sys.argv.insert(0, "treadle")
        job = partial(runpy.run_module, "treadle", run_name="__main__")
    else:
        sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
        job = partial(runpy.run_path, sys.argv[0], run_name="__main__")
    run_recorded(job, Path(folder), int(last_step), Path(record_file))


if __name__ == "__main__":
    _run_in_child()
