"""Real `torchrun` agents, on loopback. Most fork their ranks; the command's resume starts new Pythons."""

import json
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import uuid
from functools import cache
from pathlib import Path

import pytest
from support import elastic_script, processes, tiny
from support.forking_torchrun import fork_ranks, torchrun
from support.paths import EXAMPLES
from support.photos import QUICK, class_folders, command, command_in_child
from support.tiny import noisy_run, result

LOCAL = "--local-addr=127.0.0.1"
ON_CPU = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", **processes.LOOPBACK}
SCRIPT = ["-m", "support.torchrun_script"]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


class Fork:
    """A function in a forked process, with as much of `subprocess.Popen` as these tests use."""

    def __init__(self, function, *arguments):
        self._files = [Path(f"{uuid.uuid4()}.{stream}") for stream in ("out", "err")]
        self._reader, writer = multiprocessing.Pipe(duplex=False)
        with writer:
            self._process = processes.start(_redirected, self._files, writer, function, arguments, environment=ON_CPU)
        self.pid = self._process.pid
        self.kill = self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def communicate(self, timeout):
        assert self._reader.poll(timeout), "a process is left"
        processes.finish(self._process)
        return [file.read_text() for file in self._files]


def _redirected(files, inherited_pipe, function, arguments):
    for descriptor, file in enumerate(files, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    function(*arguments)


def _command_with_forked_ranks(*arguments):
    fork_ranks()
    command_in_child(*arguments)


@pytest.fixture
def launch():
    """Starts programs or functions on the CPU, and ends any that a failed test leaves."""
    started = []

    def start(program, *arguments, **environment):
        if callable(program):
            started.append(Fork(program, *arguments))
        else:
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            environment = os.environ | environment | ON_CPU
            started.append(subprocess.Popen([program, *arguments], env=environment, start_new_session=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def ended(process, code=0):
    """The pipes close only once every rank and worker has gone too."""
    out, err = process.communicate(timeout=2 * processes.TIMEOUT)
    assert process.returncode == code, err
    return out, err


@cache
def unbroken():
    processes.results_on(3, noisy_run, "whole", samples=34, batch_size=9)
    return result("whole")


def test_two_agents_as_two_nodes(launch):
    meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={processes.free_port()}"]
    agents = [
        launch(torchrun, LOCAL, *meeting, f"--node-rank={node}", f"--nproc-per-node={count}", *SCRIPT, "run")
        for node, count in enumerate((2, 1))
    ]
    for agent in agents:
        ended(agent)
    assert result("run") == unbroken()


def _elastic_agent(name, port):
    os.environ["NODE_NAME"] = name
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or an agent that joins later never learns its address
    meeting = ["--nnodes=1:3", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job"]
    waits = f"--rdzv-conf=last_call_timeout=6,keep_alive_interval=2,keep_alive_max_attempt=5,is_host={name == 'first'}"
    torchrun(LOCAL, *meeting, waits, "--max-restarts=3", "-m", "support.elastic_script")


@pytest.mark.skipif("TREADLE_ELASTIC" not in os.environ, reason="torchrun's elastic rendezvous goes by the clock")
def test_an_invariant_run_grows_to_three_nodes_loses_one_and_ends_on_one_processes_bits(launch):
    port = processes.free_port()
    first = launch(_elastic_agent, "first", port)
    processes.wait_until(lambda: len(tiny.checkpoints("run")) > 1)
    second = launch(_elastic_agent, "second", port)
    launch(_elastic_agent, "last", port)
    ended(second)
    ended(first)
    sizes = [attempt["processes"] for attempt in tiny.record()["attempts"]]
    assert sizes[0] == 1 and 3 in sizes and sizes[-1] < 3
    elastic_script.train("whole")
    for name in ("model.safetensors", "ema.safetensors", "history.csv", "steps.jsonl"):
        assert result("run")[name] == result("whole")[name]


def test_torchrun_restarts_a_killed_rank_and_the_run_finds_its_folder(launch):
    ended(launch(torchrun, LOCAL, "--standalone", "--nproc-per-node=3", "--max-restarts=1", *SCRIPT, "-", "6", "die"))
    (folder,) = Path("runs").iterdir()
    assert [attempt["from_step"] >= 4 for attempt in tiny.record(folder)["attempts"]] == [False, True]
    assert result(folder) == unbroken()


def test_the_slurm_script_saves_requeues_and_resumes(launch):
    """`srun` and `scontrol` are stand-ins: this holds the script's own logic, not SLURM's."""
    programs = {
        "srun": 'exec "$@"',
        "torchrun": f'exec {shlex.quote(sys.executable)} -m support.forking_torchrun {LOCAL} "$@"',
        "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" > requeued; fi',
    }
    Path("bin").mkdir()
    for name, text in programs.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{text}\n")
        Path("bin", name).chmod(0o755)

    def submit():
        slurm = {
            "SLURM_JOB_ID": "42",
            "SLURM_NNODES": "1",
            "SLURM_GPUS_ON_NODE": "3",
            "MASTER_PORT": str(processes.free_port()),
        }
        script = ["bash", EXAMPLES / "slurm.sh", *SCRIPT, "-", "6", "wait"]
        return launch(*script, PATH=f"{Path('bin').resolve()}:{os.environ['PATH']}", **slurm)

    job = submit()
    folder = "runs/sequential-slurm-42"
    processes.wait_until(Path("acted").exists)
    job.send_signal(signal.SIGUSR1)
    ended(job)
    assert (Path("requeued").read_text(), tiny.record(folder)["reason"], tiny.record(folder)["step"]) == (
        "requeue 42\n",
        "SIGUSR1",
        6,
    )
    ended(submit())
    assert result(folder) == unbroken()


def test_the_command_starts_its_own_processes_and_ends_as_one_would(launch, capsys):
    def start(*arguments):
        return launch(_command_with_forked_ranks, *arguments)

    class_folders("data")
    first = start(
        "train", "classify", "data", "--out", "run", *QUICK[:2], "epochs=4000", "checkpoint_every=5", "devices=3"
    )
    processes.wait_until(lambda: len(tiny.checkpoints("run")) > 1)
    first.kill()
    assert ended(first, -9)[1] == ""
    second = launch(sys.executable, "-m", "treadle", "resume", "run", "checkpoint_every=1")
    processes.wait_until(lambda: len(tiny.record()["attempts"]) == 2)
    second.terminate()
    out, err = ended(second, 143)
    assert (out.count("Resuming"), err, tiny.record()["status"]) == (1, "", "interrupted")
    assert [attempt["processes"] for attempt in tiny.record()["attempts"]] == [3, 3]
    out, _ = ended(start("evaluate", "run", "--json", "--split", "train", "batch_size=4", "devices=3"))
    alone = command(capsys, "evaluate", "run", "--json", "--split", "train", "batch_size=4")
    assert json.loads(out) == json.loads(alone.out)
    _, err = ended(start("train", "classify", "missing", "devices=2"), 2)
    assert (err.count("missing does not exist"), "Traceback" in err) == (1, False)
