"""The folders of unnamed runs under SLURM and a restarting `torchrun`, with a real process for each command."""

import os
import signal
import sys
from pathlib import Path
from types import ModuleType

import pytest
from support import processes, tiny

pytestmark = pytest.mark.slow

JOB = {"SLURM_JOB_ID": "42", "SLURM_JOB_NAME": "job.sh"}
REQUEUED = JOB | {"SLURM_RESTART_COUNT": "1"}


def _script(arguments, runs, dies_in, is_notebook, out):
    sys.argv = ["train.py", *arguments]
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if is_notebook:
        sys.modules["ipykernel"] = ModuleType("ipykernel")
    for number in range(runs):
        trainer = tiny.trainer(run_dir=None, callbacks=[tiny.At(2 if number == dies_in else None, signal.SIGKILL)])
        trainer.fit(tiny.loader(), epochs=1)
        with Path(out).open("a") as file:
            print(trainer.run_dir.name.removeprefix("linear-"), file=file)


def start(*arguments, environment=JOB, runs=1, dies_in=None, is_notebook=False, out="folders"):
    Path(out).write_text("")
    return processes.start(_script, arguments, runs, dies_in, is_notebook, out, environment=environment)


def folders(*arguments, **options):
    """Run a command to its end, and give the folders of the runs that it finished."""
    assert processes.finish(start(*arguments, **options)) in (0, -signal.SIGKILL)
    return Path("folders").read_text().split()


def test_each_run_of_a_job_has_a_folder_and_finds_it_after_a_requeue():
    assert folders("a", runs=2) == ["slurm-42", "slurm-42-2"]
    assert folders("b") == ["slurm-42-3"]
    assert folders("a", runs=2, dies_in=1) == ["slurm-42-4"]
    assert folders("b", environment=REQUEUED) == ["slurm-42-3"]
    assert folders("a", runs=2, environment=REQUEUED) == ["slurm-42", "slurm-42-2"]
    assert folders("a", runs=2, environment=REQUEUED) == ["slurm-42-4", "slurm-42-5"]
    assert folders("a", environment=REQUEUED) == ["slurm-42-6"]


def test_commands_at_the_same_time_that_differ_in_a_variable_keep_their_folders():
    def by_fold(environment, folds):
        started = [start(environment=environment | {"FOLD": fold}, out=fold) for fold in folds]
        assert [processes.finish(process) for process in started] == [0, 0, 0]
        return {fold: Path(fold).read_text() for fold in folds}

    first = by_fold(JOB, "abc")
    assert len(set(first.values())) == 3
    assert by_fold(REQUEUED, "cab") == first


def test_a_run_that_died_is_resumed_by_the_same_command_alone():
    folders(dies_in=0)
    assert folders("other") == ["slurm-42-2"]
    assert folders(environment=JOB | {"FOLD": "2"}) == ["slurm-42-3"]
    assert folders(environment=JOB | {"SLURM_STEP_ID": "3"}) == ["slurm-42"]


def test_the_tasks_of_an_array_have_a_folder_each():
    for task in "01":
        environment = JOB | {"SLURM_ARRAY_JOB_ID": "40", "SLURM_ARRAY_TASK_ID": task}
        assert folders(environment=environment) == [f"slurm-40_{task}"]


def test_a_restart_by_torchrun_finds_its_own_runs_and_no_earlier_commands():
    def agent(name, restarts):
        counts = {"TORCHELASTIC_MAX_RESTARTS": "3", "TORCHELASTIC_RESTART_COUNT": restarts}
        return JOB | counts | {"TORCHELASTIC_RUN_ID": name}

    assert folders(environment=agent("first", "0")) == ["slurm-42"]
    assert folders(environment=agent("second", "0"), runs=2, dies_in=1) == ["slurm-42-2"]
    assert folders(environment=agent("second", "1"), runs=2) == ["slurm-42-2", "slurm-42-3"]


def test_a_notebook_never_resumes_an_unnamed_run():
    folders(is_notebook=True, dies_in=0)
    folders(is_notebook=True)
    folders(environment=JOB | {"JPY_PARENT_PID": "1"})
    runs = list(Path("runs").iterdir())
    assert [("slurm" in run.name, len(tiny.record(run)["attempts"])) for run in runs] == [(False, 1)] * 3
