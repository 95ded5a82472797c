"""A script for `torchrun`: `python -m support.torchrun_script FOLDER [STEP ACTION]`.

With `-` for FOLDER, the run chooses its folder.
"""

import os
import signal
import sys
import time
from pathlib import Path

from support import tiny


def act(trainer):
    if Path("acted").exists():
        return
    Path("acted").touch()
    if sys.argv[3] == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    while not trainer._session._signals.received:
        time.sleep(0.01)


if __name__ == "__main__":
    at = tiny.At(int(sys.argv[2]), act, rank=1) if sys.argv[2:] else None
    tiny.noisy_run(None if sys.argv[1] == "-" else sys.argv[1], at=at, samples=34, batch_size=9)
