"""The shape of a run: its length, its history, its folder and what it prints."""

import csv
import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from support import processes, tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import treadle
from treadle import metrics
from treadle._logging import terminal
from treadle._run import metadata
from treadle.errors import RunError, SettingError


def test_the_history_has_a_flat_row_per_epoch_and_no_clock():
    run = tiny.trainer(metrics={"accuracy": metrics.Accuracy(), "confusion": metrics.ConfusionMatrix()})
    history = run.fit(tiny.loader(10), tiny.loader(7), epochs=2)
    scores = run.evaluate(tiny.loader(7))
    assert json.loads(Path("run/matrices.json").read_text())["val/confusion"] == scores.pop("confusion")
    assert list(history[1]) == [
        "epoch",
        "step",
        "lr",
        *(f"{side}/{key}" for side in ("train", "val") for key in scores),
    ]
    assert [(row["epoch"], row["step"], row["train/samples"]) for row in history] == [(1, 3, 10), (2, 6, 10)]
    assert {key: history[1][f"val/{key}"] for key in ("loss", "accuracy", "samples")} == scores


@pytest.mark.parametrize(
    ("options", "rows", "validated"),
    [
        ({"steps": 7}, [3, 6, 7], [3, 6, 7]),
        ({"epochs": 2, "validate_every": 2}, [2, 3, 4, 6], [2, 4, 6]),
        ({"epochs": 3, "validate_every": "2 epochs"}, [3, 6, 9], [6, 9]),
    ],
)
def test_lengths_and_intervals_in_steps_or_epochs(options, rows, validated):
    history = tiny.trainer().fit(tiny.loader(), {"day": tiny.loader(5), "night": tiny.loader(6)}, **options)
    assert [row["step"] for row in history] == rows
    assert [row["step"] for row in history if (row.get("day/samples"), row.get("night/samples")) == (5, 6)] == validated
    assert sum(row["train/samples"] for row in history) == 4 * rows[-1]
    assert list(tiny.record()["best"]) == ["day/loss"]


def test_one_epoch_without_validation_in_a_folder_whose_parent_is_missing():
    run = tiny.trainer(run_dir="a/b c/é")
    run.fit(tiny.loader(), epochs=1)
    run.load("best")
    assert tiny.checkpoints("a/b c/é")[-1].name == "step-0000000003"


def test_a_caller_can_drive_the_loop_leave_it_and_come_back():
    whole = tiny.trainer(tiny.network(), run_dir="whole")
    history = whole.fit(tiny.loader(), tiny.loader(), epochs=3)
    run = tiny.trainer(tiny.network())
    for values in run.fit_steps(tiny.loader(), tiny.loader(), epochs=3):
        run.predict(tiny.loader())
        if values["step"] == 2:
            break
    assert (tiny.record()["status"], values) == ("paused", tiny.logged("whole")[1])
    held = run.fit_epochs(tiny.loader(), tiny.loader(), epochs=3)
    assert next(held) == history[0]
    assert list(run.fit_epochs(tiny.loader(), tiny.loader(), epochs=3)) == history[1:]
    assert tiny.result("run") == tiny.result("whole")


def test_the_folder_records_the_run():
    subprocess.run(
        "git init -q && git -c user.name=a -c user.email=a@b commit -q --allow-empty -m a", shell=True, check=True
    )
    commit = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True).stdout.strip()
    run = tiny.trainer(
        metrics={"f1": metrics.F1(["a", "=1+1", "c,d"])}, run_dir=Path("run").resolve(), info={"note": "x"}
    )
    history = run.fit(tiny.loader(), tiny.loader(), epochs=2)
    record = tiny.record()
    attempt = tiny.record()["attempts"][0]
    assert (record["format"], record["status"], record["info"]) == (2, "finished", {"note": "x"})
    assert (record["settings"]["batch size"], record["settings"]["optimizer lr"], record["settings"]["epochs"]) == (
        4,
        0.1,
        2,
    )
    assert record["model"].pop("latency_s") > 0
    assert record["model"] == {"parameters": 15, "trained": 15, "flops": 24}
    assert (attempt["git"], attempt["versions"]["torch"], attempt["host"]) == (commit, torch.__version__, os.uname()[1])
    with Path("run/history.csv").open() as file:
        assert [{key: float(value) for key, value in row.items()} for row in csv.DictReader(file)] == history
    assert "val/f1/=1+1" in history[0]
    for side in ("train", "val"):
        events = EventAccumulator(f"run/tensorboard/{side}").Reload()
        assert [event.value for event in events.Scalars("loss")] == pytest.approx(
            [row[f"{side}/loss"] for row in history]
        )
    assert json.loads(Path("run/timing.jsonl").read_text().splitlines()[-1])["samples"] == 24
    assert os.getcwd() not in Path("run/run.json").read_text()  # noqa: PTH109


def test_an_error_is_recorded_and_the_logs_are_kept():
    with pytest.raises(tiny.Crashed):
        tiny.trainer(callbacks=[tiny.At(2)]).fit(tiny.loader(), epochs=1)
    assert (tiny.record()["status"], tiny.record()["reason"][:7]) == ("failed", "Crashed")
    assert tiny.logged(key="step") == [1, 2]
    assert "Traceback" in Path("run/log.txt").read_text()


def test_without_a_folder_each_run_gets_a_new_one_and_says_how_to_resume(capsys):
    runs = [tiny.trainer(run_dir=None, quiet=False) for _ in range(2)]
    for run in runs:
        run.fit(tiny.loader(), epochs=1)
        assert re.fullmatch(r"runs/linear-\d{8}-\d{6}(-2)?", run.run_dir.as_posix())
        assert f"pass run_dir='{run.run_dir}'" in capsys.readouterr().out
    assert runs[0].run_dir != runs[1].run_dir


@pytest.mark.parametrize(
    ("environment", "name"),
    [
        ({"SLURM_JOB_ID": "77"}, "slurm-77"),
        ({"TORCHELASTIC_MAX_RESTARTS": "3", "TORCHELASTIC_RUN_ID": "a/b"}, "torchrun-a_b"),
    ],
)
def test_a_job_that_may_restart_names_its_folder(monkeypatch, environment, name):
    for key, value in environment.items():
        monkeypatch.setenv(key, value)
    assert [metadata.default_folder("net").name for _ in range(2)] == [f"net-{name}", f"net-{name}-2"]


def test_someone_elses_run_json_is_left_alone():
    Path("run").mkdir()
    Path("run/run.json").write_text('{"mine": 1}')
    with pytest.raises(RunError, match="not written by Treadle"):
        tiny.trainer().fit(tiny.loader(), epochs=1)
    assert Path("run/run.json").read_text() == '{"mine": 1}'


def loud_run():
    names = ["<script>", "[red]x", "\x1b[2Jy"]
    pause = tiny.At(2, lambda run: threading.Event().wait(0.3))
    tiny.trainer(metrics={"f1": metrics.F1(names)}, quiet=False, callbacks=[pause]).fit(
        tiny.loader(), tiny.loader(), epochs=2
    )


PROGRESS = r"loss [\d.]+  lr 0\.1  [\d,]+ samples/s  data \S+  step \S+  \S+ left"


def test_off_a_terminal_and_in_a_thread_it_prints_plain_lines(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "_PLAIN_INTERVAL", 0)
    thread = threading.Thread(target=loud_run)
    thread.start()
    thread.join()
    out = capsys.readouterr().out
    assert not set(out) & set("\x1b\r")
    assert re.search(PROGRESS, out)
    for text in (
        "15 parameters, 24 FLOPs",
        "epoch 2/2  step 6 | train: loss",
        "<script>",
        "[red]x",
        r"\x1b[2Jy",
        "Finished",
    ):
        assert text in out


def _on_a_terminal():
    import pty

    reader, writer = pty.openpty()
    os.environ["TERM"] = "xterm"
    sys.stdout = open(writer, "w", encoding="utf-8")  # noqa: PTH123, SIM115
    loud_run()
    sys.stdout.flush()
    os.set_blocking(reader, False)
    Path("screen").write_bytes(os.read(reader, 100_000))


@pytest.mark.slow
def test_on_a_terminal_there_is_a_bar():
    assert processes.call(_on_a_terminal) == 0
    screen = Path("screen").read_text()
    assert "━" in screen
    assert re.search(PROGRESS, screen)
    assert "\x1b[2J" not in screen


def test_a_closed_output_does_not_stop_the_run(monkeypatch):
    with Path("out").open("w") as closed:
        monkeypatch.setattr(sys, "stdout", closed)
        run = tiny.trainer(quiet=False)
    assert len(run.fit(tiny.loader(), epochs=2)) == 2


def test_evaluating_needs_no_optimizer_leaves_no_folder_and_keeps_the_mode():
    model = tiny.network()
    model[1].eval()
    before = tiny.weights(model)
    scores = treadle.Trainer(model, loss=torch.nn.functional.cross_entropy).evaluate(tiny.loader(shuffle=True))
    assert (list(scores), model.training, model[1].training) == (["loss", "samples"], True, False)
    assert tiny.same(model, before)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "epochs= or as steps="), ({"epoch": 1}, "Did you mean 'epochs'"), ({"epochs": 1.5}, "whole number")],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(SettingError, match=message):
        tiny.trainer().fit(tiny.loader(), **options)


def test_any_kept_weights_load_without_a_trainer():
    run = tiny.scripted([0.9, 0.1], monitor="val/score")
    run.fit(tiny.loader(), tiny.loader(), epochs=2)
    assert tiny.same(treadle.load("run", tiny.linear(), weights="last"), run.model)
    assert not tiny.same(treadle.load("run", tiny.linear()), run.model)
