"""Two writers of one run in a store, and one job on machines that share no disk."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from support import processes, stores, tiny
from support.stores import ROOT, URL, before_requests, on_machine, result_on_new_machine, stored_index, stored_steps
from support.tiny import At, Crashed, noisy_run

from treadle._remote import lease
from treadle._remote.index import STATE_FOLDER
from treadle._remote.location import local_path
from treadle._remote.store import open_store
from treadle.errors import RunError

pytestmark = pytest.mark.slow


def waiting_run():
    stores.hurry()
    on_machine("other")

    def wait(trainer):
        stores.wait_for_step(3)
        Path("waiting").touch()
        processes.wait_until(Path("go").exists)

    noisy_run(URL, at=At(4, wait))


def test_a_second_start_is_refused_while_the_first_lives(monkeypatch, run, unbroken):
    monkeypatch.setattr(lease, "_BEATS_UNTIL_DEAD", 1000)
    monkeypatch.setattr(lease, "_BEATS_UNTIL_SHOWN_AS_KILLED", 1000)
    first = processes.start(waiting_run)
    processes.wait_until(Path("waiting").exists)
    for machine in ("second", "other"):
        on_machine(machine)
        with pytest.raises(RunError, match="faulty://bucket/run is in use"):
            noisy_run(URL)
    assert "running" in run("runs", URL)
    Path("go").touch()
    assert processes.finish(first) == 0
    assert result_on_new_machine() == unbroken


def run_that_freezes(operation, part):
    """It has other settings than its successor, and freezes when it is about to send one request."""
    stores.hurry()
    on_machine("other")

    def freeze(current, path):
        if current == operation and part in path and not Path("frozen").exists():
            Path("frozen").touch()
            os.kill(os.getpid(), signal.SIGSTOP)

    def arm(trainer):
        stores.wait_for_step(1)
        before_requests(freeze)

    try:
        tiny.trainer(run_dir=URL, checkpoint_every=1, callbacks=[At(2, arm)]).fit(tiny.loader(), steps=10**6)
    except RunError as error:
        Path("error").write_text(str(error))


@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize(
    "request_", [("write", "model.safetensors"), ("write", ".index"), ("delete", "/checkpoints/"), ("write", ".beat")]
)
def test_a_writer_that_wakes_up_stops_and_cannot_damage_its_successor(request_, is_restarted):
    def successor(url):
        steps = 3 if is_restarted else last_step + 3
        trainer = tiny.trainer(run_dir=url, clip=0.01)
        trainer.fit(tiny.loader(), steps=steps, accept_changes=True)

    first = processes.start(run_that_freezes, *request_)
    try:
        processes.wait_until(Path("frozen").exists)
        processes.wait_until(lambda: Path(f"/proc/{first.pid}/stat").read_text().rpartition(")")[2].split()[0] == "T")
        last_step = stored_steps()[-1]
        if is_restarted:
            shutil.rmtree(ROOT)
        successor(URL)
        expected = tiny.result(local_path(URL))
        stored = stored_index()
    finally:
        os.kill(first.pid, signal.SIGCONT)
    assert processes.finish(first) == 0
    assert "has been taken over" in Path("error").read_text()
    assert stored_index() == stored
    assert result_on_new_machine(job=successor) == expected


def test_of_two_claims_at_one_moment_one_stands():
    rivals = []

    def start_rival(operation, path):
        if operation == "write" and path.endswith(".claim"):
            before_requests(None)
            rivals.append(lease.Lease(store, None))

    with open_store(URL) as store:
        before_requests(start_rival)
        try:
            rivals.append(lease.Lease(store, None))
        except RunError:
            assert rivals[0].check()
        else:
            assert rivals[1].check()
            with pytest.raises(lease.LostRunError):
                rivals[0].check()
        for rival in rivals:
            rival.release()
    assert len(list((ROOT / STATE_FOLDER).glob("0000000001-*.claim"))) == 2


def test_a_live_run_stops_when_it_is_deleted():
    def delete(trainer):
        stores.wait_for_step(1)
        ROOT.rename("deleted")

    with pytest.raises(RunError, match="was deleted from its store"):
        tiny.trainer(run_dir=URL, checkpoint_every=1, callbacks=[At(2, delete)]).fit(tiny.loader(), steps=10**6)
    assert not stored_steps()


def rank_job(url, disks, crash_step=None, from_checkpoint=None, **options):
    stores.hurry()
    on_machine(disks.format(rank=os.environ.get("RANK")))
    callbacks = [At(crash_step), At(9, lambda trainer: trainer.load("best"), "on_end")]
    trainer = tiny.trainer(tiny.network(), run_dir=url, checkpoint_every=1, callbacks=callbacks, **options)
    history = trainer.fit(tiny.loader(shuffle=True), tiny.loader(), epochs=3, from_checkpoint=from_checkpoint)
    trainer.load("last")
    return history, {name: value.tolist() for name, value in trainer.model.state_dict().items()}


def test_ranks_resume_with_and_without_a_shared_disk():
    expected = processes.results_on(2, rank_job, "local", "none")
    for disks, step in (("a{rank}", 3), ("shared", 6)):
        _, errors = processes.on_ranks(2, rank_job, URL, disks, step)
        assert isinstance(errors[0], Crashed)
    assert processes.results_on(2, rank_job, URL, "b{rank}") == expected


def test_an_invariant_run_moves_to_more_machines_and_branches_there():
    options = {"invariant": True, "micro_batch": 2}
    expected = rank_job("local", "none", **options)
    with pytest.raises(Crashed):
        rank_job(URL, "alone", 5, **options)
    start = f"{URL}/checkpoints/step-0000000004"
    branch = processes.results_on(2, rank_job, "faulty://bucket/branch", "a{rank}", None, start, **options)
    assert branch == processes.results_on(2, rank_job, URL, "b{rank}", **options) == [expected] * 2
