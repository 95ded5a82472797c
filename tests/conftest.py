"""Fixtures for all tests, each of which runs in an empty folder on one thread."""

import gc
import os
import signal
import sys

import pytest
import torch
from hypothesis import settings
from support import speedups
from support.paths import TESTS
from support.photos import command

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)
speedups.skip_disk_flushes()
speedups.keep_huge_pages()
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with Ctrl-C ignored
os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")  # as the command does
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
_PATHS = [str(TESTS), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))  # the processes that tests start import `support`

# These files have the longest tests. Begun last, they would leave a core idle.
_RUN_FIRST = {"test_custom_update.py", "test_torchrun.py"}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)  # or an earlier test makes this look like a notebook
    for name in ("SLURM_JOB_ID", "TORCHELASTIC_MAX_RESTARTS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def run(capsys):
    """A function that runs the `treadle` command, requires success, and returns its stdout."""

    def succeed(*arguments):
        outcome = command(capsys, *arguments)
        assert outcome.code == 0, outcome.err
        return outcome.out

    return succeed


@pytest.fixture
def refused(capsys):
    """A function that runs the `treadle` command, requires exit code 2, and returns its stderr."""

    def fail(*arguments):
        outcome = command(capsys, *arguments)
        assert outcome.code == 2
        return outcome.err

    return fail


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector away from the libraries' millions of objects, while they are imported and after."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in _RUN_FIRST)
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
