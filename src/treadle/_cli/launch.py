"""Multi-GPU runs with `devices=N`: run this same command under `torchrun`, and end as one process would have."""

import logging
import os
import signal
import sys
from typing import TYPE_CHECKING, NoReturn

from treadle._commands import command_clock
from treadle.errors import SettingError, is_launched

if TYPE_CHECKING:
    from treadle._commands.config import Config

_SECONDS_TO_SAVE = 3600
_FORWARDED_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1")


def relaunch_if_distributed(config: "Config") -> None:
    """Return if this process is to do the work. For several devices, run the command under `torchrun`, and exit."""
    if config.settings.devices > 1 and not is_launched():
        _relaunch(config.settings.devices, config.settings.device)


def _signals_to_forward() -> list[str]:
    """Return the names of the signals that this system has, and that the user's shell does not have us ignore."""
    available = [name for name in _FORWARDED_SIGNALS if hasattr(signal, name)]
    return [name for name in available if signal.getsignal(getattr(signal, name)) != signal.SIG_IGN]


def _relaunch(count: int, device: str) -> NoReturn:
    import torch
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from treadle._distributed.devices import refuse_unjoined_tasks

    refuse_unjoined_tasks()
    if device not in ("auto", "cpu", "cuda"):
        raise SettingError(f"devices={count} cannot share device={device}. Choose GPUs with CUDA_VISIBLE_DEVICES.")
    if device != "cpu" and 0 < torch.cuda.device_count() < count:
        raise SettingError(f"devices={count}, but this machine has {torch.cuda.device_count()} GPU(s).")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // count)))
    os.environ["TREADLE_LAUNCHER"] = str(os.getpid())  # a rank still importing when we are killed must notice later
    command_clock.share_with_ranks()
    os.environ["PYTHONSAFEPATH"] = "1"  # `python -m` would import from the working directory, which may be a run
    logging.disable(logging.ERROR)  # the processes say what went wrong themselves
    # `torchrun` would kill a slow save 30 seconds after a signal. A rank that is stuck ends by itself.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SECONDS_TO_SAVE))
    signals = ",".join(_signals_to_forward())
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}", f"--signals-to-handle={signals}"]
    try:
        run.main([*options, "--module", "--", "treadle", *sys.argv[1:]])
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as error:
        # The cause is a process that a signal ended, or else the first that failed.
        rank, failure = min(error.failures.items(), key=lambda item: (item[1].exitcode > 0, item[1].timestamp))
        if failure.exitcode < 0:
            print(f"Error: process {rank} was ended by {failure.signal_name()}.", file=sys.stderr)
        sys.exit(failure.exitcode if failure.exitcode > 0 else 128 - failure.exitcode)
    sys.exit(0)
