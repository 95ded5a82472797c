"""The real `torchrun`, but each rank is a fork of its agent, where a new Python would spend seconds on imports.

`python -m support.forking_torchrun` takes `torchrun`'s arguments. The ranks' program must be a module.
"""

import importlib
import logging
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler


class _ForkedRank:
    """As much of a `subprocess.Popen` as the agent uses."""

    def __init__(self, command, environment):
        self._command = command
        self._process = multiprocessing.get_context("fork").Process(target=_run_rank, args=(command, environment))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self._process.is_alive():
            raise subprocess.TimeoutExpired(self._command, timeout)
        return self._process.exitcode


def _run_rank(command, environment):
    """Undo what the agent has set up for itself, and run `python -m MODULE ARGUMENTS` in a session of its own."""
    os.setsid()
    os.environ.update(environment)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    logging.disable(logging.NOTSET)
    sys.stdout = sys.__stdout__
    sys.stderr = sys.__stderr__
    sys.argv = list(command[command.index("-m") + 1 :])
    sys.modules.pop(f"{sys.argv[0]}.__main__", None)  # or `runpy` would warn
    runpy.run_module(sys.argv[0], run_name="__main__")


def fork_ranks():
    """Have every agent in this process fork its ranks."""
    SubprocessHandler._popen = lambda self, command, environment: _ForkedRank(command, environment)


def torchrun(*arguments):
    fork_ranks()
    run.main(arguments)


if __name__ == "__main__":
    for name in ("torch._dynamo", "support.tiny"):  # each rank would import them
        importlib.import_module(name)
    torchrun(*sys.argv[1:])
