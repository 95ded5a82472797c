"""Runs are killed and interrupted by real signals, and resume on the same bytes."""

import os
import random
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from support import processes, tiny
from support.tiny import At, noisy_run, result
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch.utils.data import DataLoader, get_worker_info

from treadle._checkpoint import store
from treadle.errors import RunError

pytestmark = pytest.mark.slow

KILLED = -signal.SIGKILL


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    noisy_run(folder)
    return result(folder)


def test_kills_in_steps_and_in_validation_with_changing_workers(unbroken):
    for step, hook, workers in [(2, "on_step", 2), (4, "on_eval", 0), (6, "on_gradients", 3), (12, "on_end", 1)]:
        assert processes.call(noisy_run, "run", at=At(step, signal.SIGKILL, hook), workers=workers) == KILLED
    assert processes.call(noisy_run, "run") == 0
    assert result("run") == unbroken
    assert [attempt["status"] for attempt in tiny.record()["attempts"]] == ["killed"] * 4 + ["finished"]


def _die_at_file_operation(count):
    """Kill this process at the nth time that it syncs, renames or removes anything."""

    def counting(function, *args, **kwargs):
        nonlocal count
        count -= 1
        if count == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **kwargs)

    for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
        setattr(os, name, partial(counting, getattr(os, name)))
    noisy_run("run", checkpoint_every=4)


@pytest.mark.parametrize("first", range(1, 91, 10))
def test_a_kill_at_each_stage_of_a_save(unbroken, first, tmp_path, monkeypatch):
    for count in range(first, first + 10):
        (tmp_path / str(count)).mkdir()
        monkeypatch.chdir(tmp_path / str(count))
        assert processes.call(_die_at_file_operation, count) == KILLED
        noisy_run("run", checkpoint_every=4)
        assert result("run") == unbroken
        assert not list(Path("run").rglob("*.partial"))


def test_kills_from_outside_at_random_moments():
    long = {"epochs": 30, "checkpoint_every": 3, "dataset": tiny.Noisy}
    noisy_run("whole", **long)
    moments = random.Random(0)
    for _ in range(8):
        before = tiny.checkpoints("run")[-1:]
        process = processes.start(noisy_run, "run", workers=moments.choice([0, 2]), **long)
        processes.wait_until(lambda: tiny.checkpoints("run")[-1:] != before or not process.is_alive())  # noqa: B023
        time.sleep(moments.uniform(0, 0.1))
        process.kill()
        assert processes.finish(process) in (KILLED, 0)
    noisy_run("run", **long)
    assert result("run") == result("whole")
    assert tiny.record()["attempts"][0]["status"] == "killed"


def _half_a_line_then_die(trainer):
    processes.wait_until(lambda: tiny.checkpoints("run")[-1].name.endswith("200"))
    trainer._logger.logs.flush()
    for path in [Path("run/steps.jsonl"), *Path("run/tensorboard/train").iterdir()]:
        os.truncate(path, path.stat().st_size - 7)
    os.kill(os.getpid(), signal.SIGKILL)


def test_each_step_stands_once_in_the_log_and_in_tensorboard():
    options = {"epochs": 55, "checkpoint_every": 200}
    assert processes.call(noisy_run, "run", at=At(212, _half_a_line_then_die), **options) == KILLED
    noisy_run("run", **options)
    assert tiny.record()["attempts"][1]["from_step"] == 200
    assert tiny.logged(key="step") == list(range(1, 221))
    for name, tag, steps in [("train", "step/loss", range(1, 221)), ("val", "loss", range(4, 221, 4))]:
        events = [
            e for path in Path("run/tensorboard", name).iterdir() for e in LegacyEventFileLoader(str(path)).Load()
        ]
        assert [event.step for event in events for value in event.summary.value if value.tag == tag] == list(steps)


def _signal_the_group(number, trainer):
    os.killpg(0, number)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_the_whole_group_saves_at_that_step_and_exits(unbroken, number):
    at = At(5, partial(_signal_the_group, number), "on_gradients")
    assert processes.call(noisy_run, "run", at=at, workers=2, checkpoint_every="1h") == 128 + number
    assert tiny.checkpoints("run")[-1].name == "step-0000000006"
    assert (tiny.record()["status"], tiny.record()["reason"]) == ("interrupted", number.name)
    noisy_run("run")
    assert result("run") == unbroken


def test_ctrl_c_is_a_keyboard_interrupt_and_a_second_one_does_not_wait():
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        noisy_run("once", at=At(2, signal.SIGINT), checkpoint_every="1h")
    twice = At(2, lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        noisy_run("twice", at=twice, checkpoint_every="1h")
    assert [tiny.checkpoints(run)[-1].name[-1] for run in ("once", "twice")] == ["2", "0"]
    assert signal.getsignal(signal.SIGINT) is handler


def _wait_for_go(trainer):
    Path("waiting").touch()
    processes.wait_until(Path("go").exists)


class Stuck(tiny.Noisy):
    def __getitem__(self, index):
        if get_worker_info():
            Path("waiting").touch()
            time.sleep(3 * processes.TIMEOUT)
        return super().__getitem__(index)


def _load_for_ever():
    tiny.trainer().fit(DataLoader(Stuck(8), num_workers=1), epochs=1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_die_with_a_killed_run_even_in_the_middle_of_a_load():
    process = processes.start(_load_for_ever)
    processes.wait_until(Path("waiting").exists)
    assert len(processes.living_in_group(process.pid)) == 2
    process.kill()
    processes.wait_until(lambda: not processes.living_in_group(process.pid))


def test_a_second_start_is_refused_and_the_first_is_unharmed(unbroken):
    process = processes.start(noisy_run, "run", at=At(5, _wait_for_go))
    processes.wait_until(Path("waiting").exists)
    with pytest.raises(RunError, match="run is in use"):
        noisy_run("run")
    Path("go").touch()
    assert processes.finish(process) == 0
    assert result("run") == unbroken


def test_a_second_start_within_one_process_is_refused_too(unbroken):
    def start_again(trainer):
        with pytest.raises(RunError, match="is in use"):
            noisy_run(Path("run").resolve())
        assert processes.call(noisy_run, "run") == 1

    noisy_run("run", at=At(5, start_again))
    assert result("run") == unbroken


def _fill_the_disk():
    import resource

    def limit(trainer):
        processes.wait_until(lambda: tiny.checkpoints("run")[-1].name.endswith("4"))
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (7000, 7000))

    with pytest.raises(RunError, match=r"Cannot write run/checkpoints/step-0000000006: File too large"):
        noisy_run("run", at=At(5, limit), checkpoint_every=2)


def test_a_full_disk_names_the_path_and_leaves_the_earlier_checkpoint(unbroken):
    assert processes.call(_fill_the_disk) == 0
    assert not list(Path("run").rglob("*.partial"))
    assert store.CheckpointStore(Path("run")).newest().manifest["step"] == 4
    assert tiny.record()["status"] == "failed"
    noisy_run("run")
    assert result("run") == unbroken


def _leave_the_loop_open():
    import subprocess

    script = (
        "from support import tiny\nsteps = tiny.trainer().fit_steps(tiny.loader(num_workers=1), epochs=9)\nnext(steps)"
    )
    return subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=processes.TIMEOUT)


def test_a_script_that_ends_within_its_loop_is_saved():
    outcome = _leave_the_loop_open()
    assert (outcome.returncode, outcome.stderr) == (0, b"")
    assert (tiny.record()["status"], tiny.checkpoints("run")[-1].name) == ("paused", "step-0000000001")


_LEFT_OPEN = []


def _leave_a_loop_open():
    _LEFT_OPEN.append(tiny.trainer().fit_steps(tiny.loader(num_workers=1), epochs=2))
    next(_LEFT_OPEN[0])


def test_a_child_process_that_leaves_its_loop_open_saves_and_ends():
    assert processes.call(_leave_a_loop_open) == 0
    assert (tiny.record()["status"], tiny.record()["step"]) == ("paused", 1)
