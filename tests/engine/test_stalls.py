"""The watchdog: a stalled run reports where it hangs, and a signal ends it. With real processes."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from support import processes, tiny
from support.tiny import At, noisy_run, result
from torch.utils.data import DataLoader, IterableDataset

import treadle
from treadle._checkpoint.store import CheckpointStore
from treadle._data.fingerprints import content
from treadle._data.workers import pool
from treadle._engine.interrupts import signals

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="it has no such signals")]

HEADLINE = "The run has made no progress"


def _hang_in_python():
    time.sleep(3 * processes.TIMEOUT)


def _hang_in_native_code(library=ctypes.CDLL):
    """A lock that is taken twice. No signal ends that wait, so Python runs no handler."""
    lock = ctypes.create_string_buffer(128)
    for _ in range(2):
        library(None).pthread_mutex_lock(lock)


def _hang_holding_the_gil():
    processes.wait_until(
        Path("second step").exists
    )  # until then a thread may still be sending this worker's last batch
    _hang_in_native_code(ctypes.PyDLL)


def _hang(how=_hang_in_python):
    Path("hung").touch()
    how()


def _impatiently(function, *args, stall_seconds=0.5, sampling_seconds=0.3, **kwargs):
    os.environ["TREADLE_STALL_SECONDS"] = str(stall_seconds)
    signals._SHORT_GRACE_SECONDS = 0.3
    pool._SECONDS_TO_FINISH_A_BATCH = 0.5
    torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 1.0  # how long torch waits for a worker to end
    content._MAX_SECONDS = sampling_seconds
    os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    function(*args, **kwargs)


def _read(path):
    return Path(path).read_text() if Path(path).exists() else ""


def _wait_for_report(*texts):
    processes.wait_until(lambda: all(text in _read(path) for text in texts for path in ("stderr", "run/log.txt")))


def _signal_and_finish(process, number=signal.SIGTERM):
    os.kill(process.pid, number)
    return processes.finish(process)


class Samples(tiny.Noisy):
    def __init__(self, how):
        super().__init__(24)
        self.how = how

    def __getitem__(self, index):
        if self.how and index == 13:
            _hang(self.how)
        return super().__getitem__(index)

    def sample_name(self, index):
        return f"scan-{index}.png"


class Rows(IterableDataset):
    def __init__(self, how):
        self.samples = Samples(how)

    def __iter__(self):
        return (self.samples[index] for index in range(24))


class Batches:
    """A stream with a state of its own."""

    def __init__(self, how):
        self.how = how
        self.position = 0

    def __iter__(self):
        while self.position < 6:
            if self.how and self.position == 4:
                _hang(self.how)
            self.position += 1
            yield tiny.points(4, seed=self.position).tensors
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


LOADERS = {
    "worker": lambda how: DataLoader(Samples(how), 4, num_workers=2),
    "no worker": lambda how: DataLoader(Samples(how), 4),
    "stream": Batches,
    "stream worker": lambda how: DataLoader(Rows(how), 4, num_workers=1),
}


def _fit(folder, dataset_class, how=None):
    at = At(2, lambda _: Path("second step").touch())
    tiny.trainer(tiny.network(), run_dir=folder, checkpoint_every="1h", callbacks=[at]).fit(
        LOADERS[dataset_class](how), epochs=2
    )


@pytest.mark.parametrize(
    ("dataset_class", "how", "expected", "saved_step"),
    [
        ("worker", _hang_in_python, "Worker 1 is loading sample 13 of Samples (scan-13.png)", 3),
        ("worker", _hang_holding_the_gil, "Worker 1 is in native code", 3),
        ("no worker", _hang_in_python, "loading sample 13 of Samples (scan-13.png)", 3),
        ("no worker", _hang_in_native_code, "loading sample 13 of Samples (scan-13.png)", 3),
        ("stream worker", _hang_holding_the_gil, "Worker 0 is in native code", 2),
        ("stream", _hang_in_python, "while it waits for data", 3),
        ("stream worker", _hang_in_python, "Worker 0 is loading sample 13", 2),  # a stream is read one batch ahead
    ],
)
def test_a_stall_in_loading_is_reported_and_a_signal_saves_every_finished_step(
    dataset_class, how, expected, saved_step
):
    process = processes.start(_impatiently, _fit, "run", dataset_class, how)
    _wait_for_report(HEADLINE, expected, f"in {how.__name__}")
    assert _signal_and_finish(process) == 143
    assert CheckpointStore(Path("run")).newest().manifest["step"] == saved_step
    assert (tiny.record()["status"], tiny.record()["reason"]) == ("interrupted", "SIGTERM")
    processes.wait_until(lambda: not processes.living_in_group(process.pid))
    _fit("run", dataset_class)
    _fit("whole", dataset_class)
    assert result("run") == result("whole")


def _fit_that_gives_long_grace():
    signals._GRACE_SECONDS = 3 * processes.TIMEOUT
    _fit("run", "worker", _hang_in_python)


@pytest.mark.skipif(sys.platform != "linux", reason="only there are samples loaded for it")
def test_a_signal_ends_the_sampling_of_the_datas_content_and_nothing_is_trained():
    limits = {"stall_seconds": "inf", "sampling_seconds": 3 * processes.TIMEOUT}
    process = processes.start(_impatiently, _fit_that_gives_long_grace, **limits)
    processes.wait_until(Path("hung").exists)
    assert _signal_and_finish(process) == 143
    assert not tiny.checkpoints("run")


class StuckOrder:
    def __iter__(self):
        _hang()


def _fit_in_a_stuck_order():
    tiny.trainer().fit(tiny.loader(sampler=StuckOrder()), epochs=1)


def test_a_stall_in_a_samplers_first_draw_is_reported():
    process = processes.start(_impatiently, _fit_in_a_stuck_order)
    processes.wait_until(lambda: "while it waits for data" in _read("stderr") and "in _hang" in _read("stderr"))
    assert _signal_and_finish(process) == -signal.SIGTERM


def _hang_in_a_callback(how, trainer):
    _hang(how)


@pytest.mark.parametrize(("hook", "how"), [("on_gradients", _hang_in_python), ("on_eval", _hang_in_native_code)])
def test_a_stall_within_a_step_is_reported_and_a_signal_leaves_the_last_checkpoint(hook, how):
    at = At(4, partial(_hang_in_a_callback, how), hook)
    process = processes.start(_impatiently, noisy_run, "run", at=at, checkpoint_every=3)
    _wait_for_report(HEADLINE, "in _hang_in_a_callback")
    assert _signal_and_finish(process, signal.SIGINT) == 130
    _wait_for_report("It resumes from its last checkpoint")
    assert tiny.checkpoints("run")[-1].name == "step-0000000003"
    assert tiny.record()["reason"] == "SIGINT, without a save, as the run stands still"
    noisy_run("run")
    noisy_run("whole")
    assert result("run") == result("whole")


def test_a_stall_in_an_evaluation_outside_a_fit_is_reported():
    process = processes.start(_impatiently, _evaluate_for_ever)
    processes.wait_until(lambda: "loading sample 13" in _read("stderr"))
    assert _signal_and_finish(process) == -signal.SIGTERM


def _evaluate_for_ever():
    tiny.trainer().evaluate(LOADERS["no worker"](_hang_in_python))


def _train_on_while_the_disk_hangs():
    def hang_from_now_on(trainer):
        os.fsync = lambda descriptor: os.fdatasync(descriptor) if _is_not_the_writer() else _hang()
        trainer.save()

    tiny.trainer(callbacks=[At(2, hang_from_now_on), SleepEachStep(0.05)]).fit(tiny.loader(), epochs=10**6)


def _is_not_the_writer():
    return threading.current_thread().name != "treadle-saver"


class SleepEachStep(treadle.callbacks.Callback):
    def __init__(self, seconds):
        self._seconds = seconds

    def on_step(self, trainer):
        time.sleep(self._seconds)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fdatasync")
def test_a_checkpoint_writer_that_hangs_behind_a_running_loop_is_reported_and_does_not_hold_the_exit():
    process = processes.start(_impatiently, _with_short_limits, _train_on_while_the_disk_hangs)
    _wait_for_report("The checkpoint writer is here", "in _hang_in_python")
    assert _signal_and_finish(process) == 143
    assert "without a save" in _read("stderr")


def _with_short_limits(function):
    signals._GRACE_SECONDS = 0.5
    signals._SECONDS_TO_CLEAN_UP = 0.5
    function()


def _slow_step_with_a_signal(trainer):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGTERM)  # as `timeout` sends it: to the process, and again to its group
    time.sleep(2.5)


def _run_with_a_slow_step():
    signals._ECHO_SECONDS_ALONE = processes.TIMEOUT
    noisy_run("run", at=At(2, _slow_step_with_a_signal, "on_gradients"), checkpoint_every="1h")


def test_a_slow_step_still_reaches_its_save_and_an_echo_is_no_second_signal():
    assert processes.call(_run_with_a_slow_step) == 143
    assert (tiny.checkpoints("run")[-1].name, tiny.record()["reason"]) == ("step-0000000003", "SIGTERM")


def _wait_for_go(trainer):
    processes.wait_until(Path("go").exists)


def test_a_pause_that_ends_changes_nothing():
    process = processes.start(_impatiently, noisy_run, "run", at=At(2, _wait_for_go))
    _wait_for_report("in _wait_for_go")
    Path("go").touch()
    assert processes.finish(process) == 0
    noisy_run("whole")
    assert result("run") == result("whole")


def _run_that_would_wait_for_ever(how):
    signals._GRACE_SECONDS = signals._SHORT_GRACE_SECONDS = 3 * processes.TIMEOUT
    noisy_run("run", at=At(2, partial(_hang_in_a_callback, how)))


@pytest.mark.parametrize(
    ("second", "how"),
    [(signal.SIGTERM, _hang_in_python), (signal.SIGINT, _hang_in_python), (signal.SIGUSR1, _hang_in_native_code)],
)
def test_a_second_signal_of_any_kind_does_not_wait(second, how):
    process = processes.start(_run_that_would_wait_for_ever, how)
    processes.wait_until(Path("hung").exists)
    os.kill(process.pid, signal.SIGTERM)
    time.sleep(1.5)
    assert _signal_and_finish(process, second) == 143
    assert tiny.record()["reason"] == "SIGTERM, without a save, as a second signal came"


def _hang_between_two_steps():
    for values in tiny.trainer().fit_steps(tiny.loader(), epochs=2):
        if values["step"] == 2:
            _hang()


def test_a_signal_while_the_callers_own_loop_hangs_saves():
    process = processes.start(_impatiently, _with_short_limits, _hang_between_two_steps, stall_seconds="inf")
    processes.wait_until(Path("hung").exists)
    assert _signal_and_finish(process) == 143
    assert tiny.checkpoints("run")[-1].name == "step-0000000002"


def _signal_all_ranks_once_both_have_reported():
    _wait_for_report("Rank 1: The run has made no progress", "while it waits for another rank")
    os.kill(os.getpid(), signal.SIGTERM)


def _job_with_a_stuck_rank():
    threading.Thread(target=_signal_all_ranks_once_both_have_reported, daemon=True).start()
    tiny.trainer(callbacks=[At(2, partial(_hang_in_a_callback, _hang_in_python), rank=1)]).fit(tiny.loader(), epochs=2)


def test_a_stuck_rank_and_the_one_that_waits_both_report_and_both_end():
    codes, _ = processes.on_ranks(2, _impatiently, _job_with_a_stuck_rank, stall_seconds=1)
    assert codes == [143, 143]
    assert "in _hang_in_a_callback" in _read("run/log.txt")


def _signal_the_group(number, trainer):
    os.killpg(0, number)


def _run_with(number, disposition, **options):
    signal.signal(number, disposition)
    noisy_run("run", at=At(2, partial(_signal_the_group, number)), workers=1, **options)
    assert signal.getsignal(number) == disposition


@pytest.mark.parametrize(
    ("name", "disposition"), [("SIGHUP", signal.SIG_DFL), ("SIGHUP", signal.SIG_IGN), ("SIGINT", signal.SIG_IGN)]
)
def test_a_run_goes_on_when_its_terminal_closes_and_an_ignored_signal_stays_ignored(name, disposition):
    assert processes.call(_run_with, getattr(signal, name), disposition) == 0
    assert tiny.record()["status"] == "finished"


def test_sighup_saves_under_torchrun_which_kills_soon_after():
    environment = {"TORCHELASTIC_RUN_ID": "job"}
    assert processes.call(_run_with, signal.SIGHUP, signal.SIG_DFL, environment=environment) == 129
    assert (tiny.record()["reason"], tiny.record()["step"]) == ("SIGHUP", 2)


def _end_a_child(trainer):
    child = multiprocessing.Process(target=_hang)
    child.start()
    processes.wait_until(Path("hung").exists)
    child.terminate()
    child.join()
    assert child.exitcode == -signal.SIGTERM


def _exit_code_of_a_terminated_program():
    with subprocess.Popen(["sleep", "5"]) as program:
        program.terminate()
    return program.returncode


class Terminating(tiny.Noisy):
    def __getitem__(self, index):
        assert _exit_code_of_a_terminated_program() == -signal.SIGTERM
        return super().__getitem__(index)


class TerminatingStream(IterableDataset):
    def __iter__(self):
        assert _exit_code_of_a_terminated_program() == -signal.SIGTERM
        return iter(tiny.points(4))


@pytest.mark.parametrize(
    ("dataset", "workers"), [(Terminating(4), 1), (TerminatingStream(), 1), (TerminatingStream(), 0)]
)
def test_a_data_set_can_terminate_a_program_of_its_own(dataset, workers):
    assert tiny.trainer().evaluate(DataLoader(dataset, 4, num_workers=workers))["samples"] == 4


def _run_a_program():
    if multiprocessing.current_process().daemon:  # a worker
        with subprocess.Popen(["sleep", str(3 * processes.TIMEOUT)]) as program:
            Path("started").touch()
        assert not program.returncode


def test_a_signal_that_also_ends_a_data_sets_program_still_saves():
    process = processes.start(_fit, "run", "worker", _run_a_program)
    processes.wait_until(lambda: Path("started").exists() and _read("run/log.txt"))
    os.killpg(process.pid, signal.SIGTERM)
    assert processes.finish(process) == 143
    assert (tiny.record()["status"], tiny.record()["reason"]) == ("interrupted", "SIGTERM")


def test_a_callback_can_terminate_a_process_of_its_own():
    assert processes.call(noisy_run, "run", at=At(2, _end_a_child)) == 0
