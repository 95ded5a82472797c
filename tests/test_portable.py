"""What macOS and Windows lack, or do otherwise."""

import os
import signal
import subprocess
import sys
from multiprocessing import resource_tracker

import pytest
from support.paths import TESTS
from torch.utils.data import DataLoader

from treadle._data.workers.pool import STOP_SIGNALS, stop_signals_blocked

pytestmark = pytest.mark.slow

BARE_SYSTEM = """
import os, signal, sys, warnings

class WithoutDistributed:
    def find_spec(self, name, *_):
        if name == "torch.distributed":  # which tells by these names whether it was built
            for mark in ("_c10d_init", "_rpc_init", "_dist_autograd_init"):
                vars(sys.modules["torch._C"]).pop(mark, None)

sys.meta_path.insert(0, WithoutDistributed())
import torch

assert not torch.distributed.is_available()
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
for name in "SIGUSR1 SIGUSR2 SIGKILL SIGHUP SIGQUIT SIGPIPE SIGALRM alarm pthread_sigmask pthread_kill".split():
    delattr(signal, name)
for name in "fork killpg setsid getpgid sched_getaffinity lockf O_NOFOLLOW O_DIRECTORY".split():
    vars(os).pop(name, None)
warnings.filterwarnings("error", category=EncodingWarning, module="treadle")

signal.signal(signal.SIGINT, signal.default_int_handler)

import importlib, pkgutil, types, treadle

for module in pkgutil.walk_packages(treadle.__path__, "treadle."):
    if module.name != "treadle.__main__" and "._step.fsdp" not in module.name:  # those are for several processes
        importlib.import_module(module.name)

from support import tiny
from treadle._run import lock

lock.sys = types.SimpleNamespace(platform="win32")
sys.modules["msvcrt"] = types.SimpleNamespace(locking=lambda *_: None, LK_NBLCK=2)
options = {"epochs": 2, "quiet": False, "metrics": {"f1": treadle.metrics.F1(["\\u732b", "\\xe9", "c"])}}
tiny.noisy_run("whole", **options)
try:
    tiny.noisy_run("run", at=tiny.At(3, lambda _: signal.raise_signal(signal.SIGINT)), **options)
except KeyboardInterrupt:
    tiny.noisy_run("run", **options)
assert tiny.result("run") == tiny.result("whole")
"""


def test_all_imports_and_a_run_resumes_without_posix_names_torch_distributed_or_utf_8():
    narrow = {"PYTHONWARNDEFAULTENCODING": "1"}
    if f"{TESTS}{sys.prefix}".isascii():  # in this locale Python itself cannot import from a folder with an accent
        narrow |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    script = f"import sys; sys.path.append({str(TESTS)!a})\n{BARE_SYSTEM}"
    ended = subprocess.run([sys.executable, "-c", script], env=os.environ | narrow, capture_output=True, text=True)
    assert (ended.returncode, "Resuming run at step 3" in ended.stdout) == (0, True), ended.stderr[-3000:]


@pytest.mark.skipif(sys.platform == "win32", reason="it has no signal masks")
def test_spawned_workers_are_deaf_to_stop_signals_while_they_start(monkeypatch):
    tracker = resource_tracker.ResourceTracker()  # as in a process that has spawned nothing yet
    monkeypatch.setattr(resource_tracker, "ensure_running", tracker.ensure_running)
    with stop_signals_blocked(DataLoader([0], num_workers=1, multiprocessing_context="spawn")):
        tracker.ensure_running()
        held = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    tracker._stop()
    assert held >= set(STOP_SIGNALS)
