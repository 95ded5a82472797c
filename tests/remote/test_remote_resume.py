"""A run in a store resumes to the unbroken run's bits, whatever the store and the local disk have been through."""

import json
import os
import random
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch
from support import processes, stores, tiny
from support.stores import (
    ROOT,
    URL,
    before_requests,
    on_machine,
    result_on_new_machine,
    stored_index,
    stored_steps,
    wait_for_step,
)
from support.tiny import At, Crashed, noisy_run

from treadle._remote import index, log_pieces, uploader
from treadle._remote.location import home_of, local_path
from treadle.errors import RunError, TreadleWarning

pytestmark = pytest.mark.slow


def crash_at(step, url=URL, **options):
    with pytest.raises(Crashed):
        noisy_run(url, at=At(step), **options)


def fail(operation, path):
    raise ConnectionError("the store is away")


@pytest.mark.parametrize("url", [URL, "file://store/run", "memory://bucket/resumes"])
def test_a_new_machine_resumes(url, unbroken):
    crash_at(6, url)
    assert result_on_new_machine(url) == unbroken
    assert [attempt["from_step"] for attempt in tiny.record(local_path(url))["attempts"]] == [0, 5]
    assert not list(Path().glob("*:"))


def test_the_store_has_each_file_before_what_names_it_and_nothing_else_in_the_end():
    writes = []

    def check(operation, path):
        if operation == "write":
            writes.append(path)
        if operation == "delete":
            assert not any(path.endswith(key) for key in stored_index().object_keys())

    before_requests(check)
    noisy_run(URL, at=At(6, lambda _: wait_for_step(5)))
    stored = stored_index()
    for save in stored.saves.values():
        places = {name: writes.index(str(ROOT.absolute() / file.pieces[0].key)) for name, file in save.files.items()}
        assert max(places, key=places.get).endswith("manifest.json")
    keys = {path.relative_to(ROOT).as_posix() for path in ROOT.rglob("*") if path.is_file()}
    assert set(filter(index.is_tagged, keys)) == stored.object_keys()
    assert len(stored.checkpoints) == len(list(ROOT.glob("checkpoints/*"))) == 2
    for name in ("run.json", "history.csv", "steps.jsonl", "report.html"):
        assert (ROOT / name).read_bytes() == (local_path(URL) / name).read_bytes()
    assert home_of(URL).stat().st_mode & 0o077 == 0


def killed_at_request(number):
    stores.hurry()
    changes = iter(range(1, 10**6))

    def count(operation, path):
        if operation in ("write", "delete") and not path.endswith(".beat") and next(changes) == number:
            if operation == "write":
                Path(path).write_bytes(b'{"half')
            os.kill(os.getpid(), signal.SIGKILL)

    before_requests(count)
    noisy_run(URL, at=At(7, lambda _: wait_for_step(6)))


def test_a_kill_at_any_request_loses_nothing(unbroken):
    for turn, number in enumerate([2, 5, 14, 19, 3, 25]):
        machine = {"TREADLE_WORK_DIR": str(Path("disks", str(turn // 2)).absolute())}
        assert processes.call(killed_at_request, number, environment=machine) in (-signal.SIGKILL, 0)
    assert result_on_new_machine() == unbroken
    keys = {path.relative_to(ROOT).as_posix() for path in ROOT.rglob("*") if path.is_file()}
    assert set(filter(index.is_tagged, keys)) == stored_index().object_keys()


def test_a_stale_folder_gives_way_to_the_store(unbroken):
    crash_at(3)
    on_machine("second")
    crash_at(9)
    on_machine("first")
    noisy_run(URL)
    assert tiny.result(local_path(URL)) == unbroken
    assert [attempt["from_step"] for attempt in tiny.record(local_path(URL))["attempts"]] == [0, 2, 8]


def test_an_absent_store_stalls_no_step_and_the_same_command_completes_the_upload(unbroken, monkeypatch):
    monkeypatch.setenv("TREADLE_STORE_SECONDS", "0.2")
    with pytest.raises(RunError, match=r"faulty://bucket/run is NOT up to date"):
        noisy_run(URL, at=At(2, lambda _: before_requests(fail)), pin_every=5)
    assert tiny.result(local_path(URL)) == unbroken
    monkeypatch.delenv("TREADLE_STORE_SECONDS")
    before_requests(None)
    noisy_run(URL, pin_every=5)
    assert tiny.record(local_path(URL))["attempts"][-1]["from_step"] == 12
    assert {5, 10, 12} <= set(stored_steps())
    assert result_on_new_machine() == unbroken


def test_a_hanging_upload_keeps_its_files_and_pins_get_there_and_the_disk_stays_small(unbroken):
    is_hanging = threading.Event()
    may_go_on = threading.Event()

    def hang(operation, path):
        if operation == "write" and "/checkpoints/" in path:
            is_hanging.set()
            may_go_on.wait()

    def look(trainer):
        assert is_hanging.wait(processes.TIMEOUT)
        assert len(list(home_of(URL).glob("outbox/*"))) == 1
        may_go_on.set()

    before_requests(hang)
    trainer = tiny.trainer(
        run_dir=URL, checkpoint_every=1, pin_every=4, callbacks=[At(1, lambda _: is_hanging.wait()), At(20, look)]
    )
    trainer.fit(tiny.loader(), steps=21)
    assert {4, 8, 12, 16, 20, 21} <= set(stored_steps())
    assert len(tiny.checkpoints(trainer.run_dir)) <= 3
    assert "failed" not in (trainer.run_dir / "log.txt").read_text()
    local = tiny.trainer()
    local.fit(tiny.loader(), steps=4)
    trainer.load(f"{URL}/checkpoints/step-0000000004")
    assert tiny.same(trainer.model, local.model)


def test_a_store_that_comes_back_catches_up_and_its_client_leaves_the_random_numbers_alone(unbroken):
    failures = []

    def fail_with_jitter(operation, path):
        failures.append(random.random())
        fail(operation, path)

    class Outage(At):
        def on_step(self, trainer):
            if trainer.step == 3:
                before_requests(fail_with_jitter)
            if trainer.step == 5:
                state = random.getstate()
                count = len(failures)
                processes.wait_until(lambda: len(failures) > count + 8)
                assert random.getstate() == state
                before_requests(None)
                wait_for_step(4)

    noisy_run(URL, at=Outage())
    assert result_on_new_machine(at=Outage()).keys() == unbroken.keys()
    assert (local_path(URL) / "steps.jsonl").read_bytes() == unbroken["steps.jsonl"]


def signalled(is_store_away):
    stores.hurry()

    def stop(trainer):
        before_requests(fail if is_store_away else None)
        os.kill(os.getpid(), signal.SIGTERM)

    noisy_run(URL, at=At(5, stop), checkpoint_every=100)


@pytest.mark.parametrize("is_store_away", [False, True])
def test_a_signal_waits_for_its_upload(is_store_away, unbroken):
    machine = {"TREADLE_WORK_DIR": os.environ["TREADLE_WORK_DIR"], "TREADLE_STORE_SECONDS": "0.2" * is_store_away}
    assert processes.call(signalled, is_store_away, environment=machine) == 128 + signal.SIGTERM
    assert (5 in stored_steps()) != is_store_away
    assert ("NOT up to date" in (local_path(URL) / "log.txt").read_text()) == is_store_away
    assert result_on_new_machine() == unbroken


def test_a_pause_waits_for_its_upload():
    trainer = tiny.trainer(run_dir=URL)
    trainer.fit(tiny.loader(), steps=100, max_time="0.001s")
    assert stored_steps()[-1] == trainer.step < 100
    assert json.loads((ROOT / "run.json").read_text())["status"] == "paused"


def test_a_run_that_was_deleted_or_restarted_does_not_come_back_from_the_local_folder():
    tiny.trainer(run_dir=URL, seed=1).fit(tiny.loader(), steps=5)
    shutil.rmtree(ROOT)
    tiny.trainer(run_dir=URL, seed=2).fit(tiny.loader(), steps=4)
    assert len(tiny.record(local_path(URL))["attempts"]) == 1
    assert not (home_of(URL) / "not-uploaded").exists()
    shutil.rmtree(ROOT)
    on_machine("second")
    tiny.trainer(run_dir=URL, seed=3).fit(tiny.loader(), steps=2)
    on_machine("first")
    tiny.trainer(run_dir=URL).fit(tiny.loader(), steps=3)
    assert tiny.record(local_path(URL))["settings"]["seed"] == 3
    assert stored_steps() == [2, 3]


@pytest.mark.parametrize("lost", ["checkpoints", "steps.jsonl", "weights"])
def test_a_partly_cleaned_cache_is_fetched_again(lost, unbroken):
    crash_at(7)
    (local_path(URL) / lost).rename("cleaned")
    noisy_run(URL)
    assert tiny.result(local_path(URL)) == unbroken


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"other")])
def test_a_damaged_checkpoint_in_the_store_gives_way_to_the_one_before(damage, unbroken):
    crash_at(3)
    crash_at(7)
    damage(next(ROOT.glob("checkpoints/step-0000000006-*/model.safetensors")))
    with pytest.warns(TreadleWarning, match="Falling back"):
        on_machine("reader")
        tiny.trainer(tiny.network(), run_dir=URL).load("last")
    with pytest.warns(TreadleWarning, match="Falling back"):
        assert result_on_new_machine() == unbroken


def test_objects_that_were_deleted_are_uploaded_again(unbroken):
    noisy_run(URL)
    for name in ("checkpoints", "weights", "treadle-store/files"):
        shutil.rmtree(ROOT / name)
    noisy_run(URL)
    assert result_on_new_machine() == unbroken
    assert tiny.record(local_path(URL))["attempts"][-1]["from_step"] == 12


def test_a_pinned_checkpoint_that_the_store_has_lost_is_uploaded_again_before_it_leaves_the_disk():
    for steps in (2, 3):
        tiny.trainer(run_dir=URL, pin_every=2).fit(tiny.loader(), steps=steps)
    shutil.rmtree(ROOT / "checkpoints")
    tiny.trainer(run_dir=URL, pin_every=2).fit(tiny.loader(), steps=3)
    assert 2 in stored_steps()
    assert all((ROOT / key).is_file() for key in stored_index().object_keys())


def test_checkpoints_that_were_never_uploaded_outlast_a_store_that_looks_empty(unbroken, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(RunError, match="NOT up to date"):
        patch.setenv("TREADLE_STORE_SECONDS", "0.05")
        noisy_run(URL, at=At(2, lambda _: before_requests(fail)))
    before_requests(None)
    ROOT.rename("unmounted")
    crash_at(1)
    kept = home_of(URL) / "not-uploaded"
    assert str(kept) in capsys.readouterr().err
    assert tiny.result(kept) == unbroken


def test_the_users_files_are_uploaded_or_rescued():
    note = At(2, lambda trainer: (trainer.run_dir / "during.txt").write_text("during"))
    tiny.trainer(run_dir=URL, callbacks=[note]).fit(tiny.loader(), tiny.loader(), steps=3)
    (local_path(URL) / "after.txt").write_text("after")
    (local_path(URL) / "wandb/offline-run-1").mkdir(parents=True)
    (local_path(URL) / "wandb/offline-run-1/run.wandb").write_text("not synced")
    for machine, steps in (("second", 4), ("first", 5)):
        on_machine(machine)
        tiny.trainer(run_dir=URL, callbacks=[note]).fit(tiny.loader(), tiny.loader(), steps=steps)
        assert (local_path(URL) / "during.txt").read_text() == "during"
    assert sorted(path.read_text() for path in home_of(URL).glob("your-files/**/*.*")) == ["after", "not synced"]


def test_an_idle_run_leaves_the_disk_only_if_the_store_has_it(monkeypatch):
    urls = [f"faulty://bucket/{name}" for name in ("uploaded", "behind")]
    tiny.trainer(run_dir=urls[0]).fit(tiny.loader(), steps=2)
    with monkeypatch.context() as patch, pytest.raises(RunError, match="NOT up to date"):
        patch.setenv("TREADLE_STORE_SECONDS", "0.05")
        tiny.trainer(run_dir=urls[1], callbacks=[At(1, lambda _: before_requests(fail))]).fit(tiny.loader(), steps=2)
    before_requests(None)
    for url in urls:
        os.utime(home_of(url), (0, 0))
    tiny.trainer(run_dir=URL).fit(tiny.loader(), steps=1)
    assert [len(tiny.checkpoints(local_path(url))) for url in urls] == [0, 2]
    tiny.trainer(run_dir=urls[0]).fit(tiny.loader(), steps=3)
    assert tiny.record(local_path(urls[0]))["attempts"][-1]["from_step"] == 2


def test_a_local_run_that_was_copied_into_a_store_resumes(unbroken):
    crash_at(7, ROOT)
    crash_at(9)
    assert result_on_new_machine() == unbroken
    with pytest.raises(RunError, match="Name it as file://"):
        noisy_run(ROOT)


def frozen_run(url, steps, **options):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(4, 1024), torch.nn.Linear(1024, 1024).requires_grad_(False), torch.nn.Linear(1024, 3)]
    tiny.trainer(torch.nn.Sequential(*layers), run_dir=url, **options).fit(tiny.loader(), tiny.loader(), steps=steps)


def test_missing_frozen_tensors_do_not_start_the_run_afresh():
    frozen_run(URL, 3, callbacks=[At(1, lambda _: wait_for_step(0))])
    (ROOT / "frozen").rename("away")
    with pytest.raises(RunError, match=r"missing from the store\. Put it back"):
        result_on_new_machine(job=frozen_run, steps=3, callbacks=[At()])
    Path("away").rename(ROOT / "frozen")
    result_on_new_machine(job=frozen_run, steps=3, callbacks=[At()])
    assert tiny.record(local_path(URL))["attempts"][-1]["from_step"] == 3


def test_frozen_tensors_are_uploaded_once():
    writes = []
    before_requests(lambda operation, path: writes.append(path) if operation == "write" else None)
    for folder in ("local", URL):
        frozen_run(folder, 3)
    frozen_run("local", 6)
    assert result_on_new_machine(job=frozen_run, steps=6) == tiny.result("local")
    assert sum("/frozen/" in path for path in writes) == len(list(Path("local/frozen").iterdir())) > 0


def test_a_run_without_checkpoints_keeps_its_weights_in_the_store():
    trainer = tiny.trainer(run_dir=URL, checkpoint_every=None)
    trainer.fit(tiny.loader(), tiny.loader(), epochs=2)
    on_machine("second")
    reader = tiny.trainer(run_dir=URL)
    reader.load("best")
    assert tiny.same(reader.model, trainer.model)


def test_a_growing_log_is_sent_a_few_times_in_few_pieces(monkeypatch):
    monkeypatch.setattr(log_pieces, "_MAX_PIECE_BYTES", 1000)
    objects = []

    def write(content):
        objects.append(content)
        return index.Piece(key=str(len(objects) - 1), size=len(content), sha256=None)

    path = Path("log")
    path.write_bytes(random.Random(0).randbytes(10_000))
    pieces = []
    for size in range(10, 10_001, 10):
        log_pieces.extend_pieces(path, size, pieces, write)
    assert b"".join(objects[int(piece.key)] for piece in pieces) == path.read_bytes()
    assert sum(map(len, objects)) < 5 * 10_000
    assert len(pieces) < 25


def test_a_wrong_patience_is_refused(monkeypatch):
    monkeypatch.setenv("TREADLE_STORE_SECONDS", "soon")
    with pytest.raises(ValueError, match="TREADLE_STORE_SECONDS='soon'"):
        uploader.patience_seconds()


@pytest.mark.gpu
def test_a_new_machine_resumes_on_a_gpu():
    noisy_run("local", device="cuda")
    crash_at(6, device="cuda")
    assert result_on_new_machine(device="cuda") == tiny.result("local")
