"""`devices=N`: run this same command under `torchrun`, and end as one process would have."""

import logging
import os
import signal
import sys
from typing import NoReturn

from treadle._commands.config import Config
from treadle.errors import SettingError, is_launched

_SECONDS_TO_SAVE = 3600


def is_needed(config: Config) -> bool:
    return config.settings.devices > 1 and not is_launched()


def relaunch(config: Config) -> NoReturn:
    import torch
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from treadle._distributed.devices import refuse_unjoined_tasks

    refuse_unjoined_tasks()
    count, device = config.settings.devices, config.settings.device
    if device not in ("auto", "cpu", "cuda"):
        raise SettingError(f"devices={count} cannot share device={device}. Choose GPUs with CUDA_VISIBLE_DEVICES.")
    if device != "cpu" and 0 < torch.cuda.device_count() < count:
        raise SettingError(f"devices={count}, but this machine has {torch.cuda.device_count()} GPU(s).")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // count)))
    os.environ["TREADLE_LAUNCHER"] = str(os.getpid())  # a rank still importing when we are killed must notice later
    os.environ["PYTHONSAFEPATH"] = "1"  # `python -m` would import from the working directory, which may be a run
    logging.disable(logging.ERROR)  # the processes say what went wrong themselves
    # `torchrun` would kill a slow save 30 seconds after a signal. A rank that is stuck ends by itself.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SECONDS_TO_SAVE))
    names = [name for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1") if hasattr(signal, name)]
    signals = ",".join(name for name in names if signal.getsignal(getattr(signal, name)) != signal.SIG_IGN)
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}", f"--signals-to-handle={signals}"]
    try:
        run.main([*options, "--module", "--", "treadle", *sys.argv[1:]])
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as error:
        rank, failure = min(error.failures.items(), key=lambda item: (item[1].exitcode > 0, item[1].timestamp))
        if failure.exitcode < 0:
            print(f"Error: process {rank} was ended by {failure.signal_name()}.", file=sys.stderr)
        sys.exit(failure.exitcode if failure.exitcode > 0 else 128 - failure.exitcode)
    sys.exit(0)
