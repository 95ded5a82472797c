"""A failing terminal or log file can neither end nor block a run."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import processes, tiny
from support.photos import QUICK, class_folders, command_in_child
from support.tiny import At, noisy_run, result
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from treadle import _output
from treadle._run.names import EVENTS
from treadle.errors import RunError, TreadleWarning, is_rank_zero, warn

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")


def _full():
    return os.open("/dev/full", os.O_WRONLY)


def _broken_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return writer


def _pipe_that_nobody_reads():
    return os.pipe()[1]


def _closed_terminal():
    master, terminal = os.openpty()
    os.close(master)
    return terminal


def _paused_terminal():
    import termios

    terminal = os.openpty()[1]
    termios.tcflow(terminal, termios.TCOOFF)  # what Ctrl-S does
    return terminal


def _with_output(make, names, function, *args, **kwargs):
    os.environ["TERM"] = "xterm"
    for name in names:
        setattr(sys, name, make and open(make(), "w", encoding="utf-8"))  # noqa: PTH123, SIM115
    function(*args, **kwargs)
    if make:
        for name in names:
            getattr(sys, name).flush()  # as Python does at exit, where a failure makes the code 120


def _chatter(trainer):
    for _ in range(100):
        trainer.print("a" * 1000)
        print("b" * 1000)
        print("c" * 1000, file=sys.stderr)
    warn("A warning.")


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [_full, _broken_pipe, _pipe_that_nobody_reads, _closed_terminal, _paused_terminal, None]
)
def test_a_run_finishes_whatever_becomes_of_its_output(make):
    options = {"at": At(2, _chatter), "quiet": False, "workers": 1}
    assert processes.call(_with_output, make, ["stdout", "stderr"], _run_with_a_short_wait_at_exit, **options) == 0
    assert "Finished at step 12" in Path("run/log.txt").read_text()


def _run_with_a_short_wait_at_exit(**options):
    _output._EXIT_TIMEOUT_SECONDS = 0.1
    noisy_run("run", **options)


def _chatter_and_signal(trainer):
    _chatter(trainer)
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.slow
def test_after_a_signal_the_process_does_not_wait_for_a_paused_reader():
    at = At(2, _chatter_and_signal)
    assert processes.call(_with_output, _pipe_that_nobody_reads, ["stdout"], noisy_run, "run", at=at) == 143


@pytest.mark.slow
def test_a_reader_that_pauses_gets_every_line_in_order_afterwards():
    script = "\n".join(
        [
            "import importlib.util, pathlib, sys",
            "spec = importlib.util.spec_from_file_location('output', sys.argv[1])",  # without importing torch
            "spec.loader.exec_module(output := importlib.util.module_from_spec(spec))",
            "output._WRITE_TIMEOUT_SECONDS = 0.01",
            "with output.guarded_streams():",
            "    for number in range(30_000): print(number, 'x' * 20)",
            "print(30_000, end='')",
            "pathlib.Path('printed').touch()",
        ]
    )
    command = [sys.executable, "-c", script, sys.modules["treadle._output"].__file__]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        processes.wait_until(Path("printed").exists)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.3)
        assert [int(line.split()[0]) for line in process.stdout] == list(range(30_001))


def _command_with_stdout(make, *arguments):
    os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    _with_output(make, ["stdout"], command_in_child, *arguments)


@pytest.mark.slow
def test_the_command_trains_without_standard_output_and_does_not_lose_a_result_in_silence():
    class_folders("data")
    assert processes.call(_command_with_stdout, _full, "train", "classify", "data", "--out", "runs/a", *QUICK) == 0
    assert (tiny.record("runs/a")["status"], Path("stderr").read_text()) == ("finished", "")
    for make, arguments, cause in [
        (_full, ["evaluate", "runs/a", "--json"], "No space left on device"),
        (_broken_pipe, ["runs"], "Broken pipe"),
        (_full, ["--help"], "No space left on device"),
        (None, ["runs", "--csv"], "is closed"),
    ]:
        assert processes.call(_command_with_stdout, make, *arguments) == 2
        errors = Path("stderr").read_text()
        assert cause in errors.splitlines()[-1]
        assert "Traceback" not in errors


def _fill_the_disk_of(trainer, *names):
    """From now on the open files of these names are on a full disk."""
    trainer._session.checkpoint_writer.wait()  # its thread opens, syncs and closes files
    for link in Path("/proc/self/fd").iterdir():
        if link.resolve().name in names and link.resolve().is_relative_to(Path.cwd()):
            os.dup2(full := _full(), int(link.name))
            os.close(full)


def _lose_the_side_files(trainer):
    _fill_the_disk_of(trainer, "log.txt", "timing.jsonl", EVENTS)
    Path("run/pictures").touch()
    trainer.add_picture("masks", np.zeros((4, 4), np.uint8))


@pytest.mark.slow
def test_a_run_goes_on_without_the_files_that_are_only_for_looking_at():
    with pytest.warns(TreadleWarning, match="goes on without this file") as warned:
        noisy_run("run", at=At(2, _lose_the_side_files))
    for name in ("log.txt", "timing.jsonl", EVENTS, "pictures"):
        assert any(name in str(warning.message) for warning in warned)
    noisy_run("whole")
    for name in ("model.safetensors", "state.safetensors", "steps.jsonl", "history.csv"):
        assert result("run")[name] == result("whole")[name]
    Path("run/pictures").unlink()
    noisy_run("run")
    assert list(LegacyEventFileLoader(f"run/tensorboard/train/{EVENTS}").Load())


def test_the_log_of_steps_is_part_of_the_result_and_must_be_written():
    with pytest.raises(RunError, match=f"steps.jsonl: {os.strerror(errno.ENOSPC)}"):
        noisy_run("run", at=At(2, lambda trainer: _fill_the_disk_of(trainer, "steps.jsonl")))


def test_a_rank_variable_without_a_job_silences_nothing(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    with pytest.warns(TreadleWarning):
        warn("A warning.")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert not is_rank_zero()
