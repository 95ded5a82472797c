"""Treadle replaces and deletes only what it wrote, and a process that has lost its run folder stops."""

import errno
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from support import processes, tiny
from support.paths import STORED
from torch import nn

import treadle
from treadle import callbacks
from treadle._report.chart_images import save_chart
from treadle._run import inventory, lock
from treadle.errors import RunError

DIGITS = ["classify", "digits", "image_size=8", "batch_size=512", "device=cpu"]


class Draw(callbacks.Callback):
    def on_eval(self, trainer, scores):
        trainer.add_picture("a", np.zeros((2, 2), np.uint8))


def fit(folder="run", epochs=1, at=None, **options):
    """Three steps an epoch, each with a checkpoint."""
    trainer = tiny.trainer(run_dir=folder, callbacks=[Draw(), at or tiny.At()], checkpoint_every=1, **options)
    return trainer.fit(tiny.loader(), tiny.loader(), epochs=epochs)


def slim(folder="run"):
    treadle.seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
    options = {"epochs": 1, "channels": 0.7, "loss": nn.CrossEntropyLoss(), "device": "cpu", "quiet": True}
    return treadle.slim(model, tiny.sgd, tiny.loader(), tiny.loader(), run_dir=folder, **options)


def put(*names, folder="run"):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text("mine")
    return {Path(folder, name): b"mine" for name in names}


def files(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name",
    [
        "history.csv",
        "log.txt",
        "report.html",
        "hardest.json",
        "treadle-owner.txt",
        "weights",
        "weights/step-0000001000.safetensors",
        "checkpoints/step-0000000007/model.safetensors",
        "pictures/a/step-0000000003.jpg",
    ],
)
def test_a_folder_with_a_users_file_under_one_of_our_names_is_refused_untouched(name):
    user_files = put(name)
    with pytest.raises(RunError, match=f"did not write.*{name.removesuffix('/model.safetensors')}"):
        fit()
    assert files() == user_files


def test_every_command_refuses_such_a_folder(refused):
    shutil.copytree(STORED / "classify", "trained")
    sweep = ["sweep", *DIGITS, "--over", "lr=0.1,0.2"]
    for number, (name, command) in enumerate(
        [
            ("scores.json", ["train", *DIGITS]),
            ("slim.json", ["slim", "trained", "--flops", "0.5"]),
            ("report.html", sweep),
            ("002/history.csv", sweep),
        ]
    ):
        user_files = put(name, folder=f"out{number}")
        assert Path(name).name in refused(*command, "--out", f"out{number}")
        assert files(f"out{number}") == user_files


def test_slim_refuses_such_a_folder_and_resumes_without_its_record():
    user_files = put("slimming/wide.safetensors", folder="taken")
    with pytest.raises(RunError, match=r"slimming/wide\.safetensors"):
        slim("taken")
    assert files("taken") == user_files
    narrow = slim()
    Path("run/run.json").unlink()
    user_files = put("slimming/sparse/weights/note.txt")
    assert tiny.same(slim(), narrow)
    assert user_files.items() <= files().items()


def test_a_single_output_replaces_only_treadles_own(run, refused):
    shutil.copytree(STORED / "classify", "run")
    user_files = put("a.onnx", "a.png", folder="mine")
    assert "did not write" in refused("export", "run", "--out", "mine/a.onnx")
    assert "did not write" in refused("rate", *DIGITS, "--out", "mine/a.png")
    assert "did not write" in refused("replay", "run", "1", "--out", "mine/a.png")
    assert "did not write" in refused("check", *DIGITS, "--out", "mine/a.png")
    for name in ("a.png", "a.jpg") * 2:
        run("replay", "run", "1", "--out", name)
    for name in ("b.png", "b.pdf", "b.svg") * 2:
        save_chart({"across": "step", "title": "loss", "series": []}, Path(name))
    user_files |= put("loss-by-epoch.svg", folder="mine/charts")
    assert "did not write" in refused("report", "run", "--curves", "mine/charts", "--format", "svg")
    assert files("mine") == user_files


def test_other_files_may_lie_in_the_folder_and_stay():
    user_files = put(".hydra/config.yaml", "train.log", "scores.json", "weights/best.pt", "checkpoints/.mine.partial")
    fit()
    assert len(fit(epochs=2)) == 2
    assert user_files.items() <= files().items()


@pytest.mark.filterwarnings("ignore:.*is not Treadle's")
def test_a_users_files_within_a_run_are_never_pruned_replaced_or_resumed_from():
    whole = fit("whole", epochs=3)
    fit("other", epochs=2, seed=1, optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.5))
    fit()
    shutil.copytree("other/checkpoints", "run/checkpoints", dirs_exist_ok=True)
    user_files = {path: content for path, content in files().items() if path.parent.name[-2:] in ("05", "06")}
    user_files |= put(
        "weights/step-0000001000.safetensors",
        "pictures/a/step-0000000006.jpg",
        "checkpoints/step-0000000003/note.txt",
        "curves.json",
        "report.html",
    )
    assert fit(epochs=3) == whole
    assert tiny.record()["attempts"][-1]["from_step"] == 3
    assert user_files.items() <= files().items()
    assert [path.name[-1] for path in tiny.checkpoints("run")] == ["3", "5", "6", "8", "9"]
    assert Path("run/pictures/a/step-0000000006-2.jpg").exists()


def test_a_start_that_was_killed_after_leaving_its_token_is_not_in_the_way():
    fit("other")
    Path("run").mkdir()
    shutil.copy("other/treadle-owner.txt", "run")
    assert len(fit()) == 1


def test_a_damaged_table_or_detail_is_written_again():
    fit("whole", epochs=2)
    fit()
    for name in ("history.csv", "hardest.json"):
        Path("run", name).write_bytes(b"\0\0")
    fit(epochs=2)
    for name in ("history.csv", "hardest.json"):
        assert Path("run", name).read_bytes() == Path("whole", name).read_bytes()


def test_kept_weights_take_another_name_if_the_user_has_theirs():
    fit("whole", epochs=2)
    fit()
    user_files = put("weights/step-0000000006.safetensors")
    fit(epochs=2)
    assert user_files.items() <= files().items()
    assert tiny.same(treadle.load("run", tiny.linear()), treadle.load("whole", tiny.linear()))


def test_what_the_user_has_put_in_place_of_the_runs_own_stays():
    fit()
    fit("other", optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.5))
    shutil.copytree("run/checkpoints", "backup")
    shutil.copytree("other/checkpoints", "run/checkpoints", dirs_exist_ok=True)
    before = files()
    with pytest.raises(RunError, match="step-0000000003 was not written by a run in run"):
        fit(epochs=2)
    assert files() == before
    shutil.copytree("backup", "run/checkpoints", dirs_exist_ok=True)
    user_files = put("weights/step-0000000003.safetensors")
    fit(epochs=3)
    assert user_files.items() <= files().items()


def test_a_backup_of_the_runs_own_checkpoint_is_resumed_from_and_kept():
    fit()
    shutil.copytree("run/checkpoints", "backup")
    whole = fit(epochs=3)
    shutil.rmtree("run/checkpoints")
    shutil.copytree("backup", "run/checkpoints")
    assert fit(epochs=3) == whole
    assert tiny.record()["attempts"][-1]["from_step"] == 3
    assert [path.name[-1] for path in tiny.checkpoints("run")] == ["2", "3", "8", "9"]


@pytest.mark.filterwarnings("ignore:.*Falling back")
def test_a_damaged_checkpoint_is_set_aside_beside_an_older_one():
    fit()
    user_files = put("checkpoints/damaged-step-0000000003/note.txt")
    Path("run/checkpoints/step-0000000003/model.safetensors").write_text("damaged")
    fit()
    assert user_files.items() <= files().items()
    assert Path("run/checkpoints/damaged-step-0000000003-2/model.safetensors").read_text() == "damaged"


def test_a_run_whose_record_was_moved_away_resumes():
    fit()
    Path("run/run.json").unlink()
    assert fit(epochs=2) == fit("whole", epochs=2)
    assert tiny.record()["attempts"][0]["from_step"] == 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no longer bit for bit")
@pytest.mark.parametrize("has_record", [True, False])
def test_a_run_of_format_1_is_taken_over_without_the_users_files(run, has_record):
    shutil.copytree(STORED / "classify", "run")
    user_files = put("weights/step-0000001000.safetensors")
    if not has_record:
        Path("run/run.json").unlink()
    settings = ["image_size=8", "epochs=3", "batch_size=128", "optimizer=sgd", "lr=0.1", "device=cpu"]
    assert "Resuming run at step 15" in run("train", "classify", "digits", *settings, "--out", "run")
    assert tiny.record()["format"] == 2
    assert user_files.items() <= files().items()
    assert [path.name[-2:] for path in tiny.checkpoints("run")] == ["15", "33"]


def _die_at_file_operation(count):
    def counting(function, *args, **kwargs):
        nonlocal count
        count -= 1
        if count == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **kwargs)

    for name in ("mkdir", "open", "replace"):
        setattr(os, name, partial(counting, getattr(os, name)))
    fit()


@pytest.mark.slow
def test_a_run_that_was_killed_early_in_its_first_start_starts_again():
    fit("whole")
    for count in range(1, 25, 2):
        assert processes.call(_die_at_file_operation, count) == -signal.SIGKILL
        fit()
        assert tiny.result("run") == tiny.result("whole")
        shutil.rmtree("run")


@pytest.mark.slow
def test_scores_do_not_outlive_a_run_that_goes_on(run, monkeypatch):
    run("train", *DIGITS, "epochs=1", "--out", "run")
    assert Path("run/scores.json").exists()
    monkeypatch.setattr("treadle._commands.final_scores.save_scores", lambda *_, **__: None)
    run("resume", "run", "epochs=2", "extend=stretch")
    assert not Path("run/scores.json").exists()


def no_locks(descriptor):
    raise OSError(errno.ENOLCK, "No locks available")


def _fit_without_locks(epochs):
    lock.lock_file = no_locks
    fit(epochs=epochs)


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["on_step", "on_eval", "on_end"])
@pytest.mark.parametrize("then_fails", [False, True])
def test_a_run_whose_folder_was_moved_leaves_its_successor_alone(hook, then_fails):
    def replace_the_folder(trainer):
        Path("run").rename("moved")
        shutil.copytree("successor", "run")
        before.update(files())
        if then_fails:
            raise tiny.Crashed

    before = {}
    fit("successor", epochs=3, seed=1)
    with pytest.raises(tiny.Crashed if then_fails else RunError, match=None if then_fails else "run was moved"):
        fit(epochs=2, at=tiny.At(6 if hook == "on_end" else 3, replace_the_folder, hook))
    assert files() == before
    assert fit("moved", epochs=2) == fit("whole", epochs=2)


def test_a_folder_that_is_replaced_as_the_inventory_is_opened_gets_no_line(monkeypatch):
    def replace_and_open(path, open_to_append=inventory.open_to_append):
        if not before:
            Path("run").rename("moved")
            shutil.copytree("successor", "run")
            before.update(files())
        return open_to_append(path)

    def from_now_on(trainer):
        monkeypatch.setattr(inventory, "open_to_append", replace_and_open)

    before = {}
    fit("successor", seed=1)
    with pytest.raises(RunError, match="run was moved"):
        fit(epochs=2, at=tiny.At(2, from_now_on))
    name = Path("run/treadle-files.txt")
    assert name.read_bytes() == before[name]


def test_a_run_whose_folder_was_removed_does_not_make_it_again():
    def remove_the_folder(trainer):
        Path("run").rename("trash")

    with pytest.raises(RunError, match="run was moved or removed"):
        fit(epochs=2, at=tiny.At(2, remove_the_folder))
    assert not Path("run").exists()


@pytest.mark.slow
def test_the_commands_scores_do_not_go_into_a_successor(refused, monkeypatch):
    def replace_the_folder(*_):
        Path("run").rename("moved")
        Path("run").mkdir()

    monkeypatch.setattr("treadle._commands.final_scores.print_scores", replace_the_folder)
    assert "run was moved or removed" in refused("train", *DIGITS, "epochs=1", "--out", "run")
    assert not files()


@pytest.mark.slow
def test_without_locks_the_newest_start_wins_and_the_older_stops(monkeypatch):
    def start_again(trainer):
        processes.wait_until(lambda: tiny.checkpoints("run")[-1].name.endswith("3"))
        assert processes.call(_fit_without_locks, 3) == 0
        before.update(files())

    before = {}
    fit("whole", epochs=3)
    monkeypatch.setattr(lock, "lock_file", no_locks)
    with pytest.raises(RunError, match="another process has started a run there"):
        fit(epochs=3, at=tiny.At(4, start_again))
    assert files() == before
    assert tiny.result("run") == tiny.result("whole")
