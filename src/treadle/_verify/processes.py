"""Verifying a script, or the command, with a new process for each start."""

import runpy
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from treadle._verify.comparison import compare, watched
from treadle.errors import RunError


def verify_program(arguments: Sequence[str], steps: int) -> str:
    """`arguments` begin with a script, or with `train`."""

    def start(folder: Path, until: int, out: Path) -> None:
        own = [*arguments, "--out", str(folder)] if arguments[0] == "train" else arguments
        command = [sys.executable, "-m", __spec__.name, str(folder), str(until), str(out), *own]
        ended = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, errors="replace")
        if ended.returncode:
            raise RunError(f"The job failed before it could be verified:\n{ended.stderr.strip()[-3000:]}")

    return compare(start, steps)


if __name__ == "__main__":
    _, folder, until, out, *sys.argv = sys.argv
    if sys.argv[0] == "train":
        sys.argv.insert(0, "treadle")
        job = partial(runpy.run_module, "treadle", run_name="__main__")
    else:
        sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
        job = partial(runpy.run_path, sys.argv[0], run_name="__main__")
    watched(job, Path(folder), int(until), Path(out))
