"""The copies of a run in MLflow and Weights & Biases."""

import json
import os
import random
import signal
import socket
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import processes, tiny
from support.photos import QUICK, class_folders

from treadle import Result, callbacks
from treadle.callbacks._trackers import logged_steps
from treadle.callbacks._trackers import sender as tracker_sender
from treadle.callbacks._trackers import tracker as tracker_base
from treadle.errors import SettingError, TreadleWarning


@pytest.fixture(autouse=True)
def patient_and_private(monkeypatch, tmp_path):
    monkeypatch.setattr(tracker_base, "_SECONDS_AT_THE_END", processes.TIMEOUT)
    monkeypatch.setattr(tracker_sender, "_FIRST_RETRY_SECONDS", 0.01)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow') / 'store.db'}"


@pytest.fixture
def client(store, monkeypatch, request):
    """Each test has an experiment of its own in one database, which is slow to make."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)
    return pytest.importorskip("mlflow").MlflowClient(store)


@pytest.fixture
def wandb():
    package = pytest.importorskip("wandb")
    yield package
    package.teardown()


def tracked(tracker, crash_at=None, folder="run", action=None, **options):
    trainer = tiny.trainer(run_dir=folder, callbacks=[tracker, tiny.At(crash_at, action)], checkpoint_every=4)
    return trainer.fit(tiny.loader(), tiny.loader(), epochs=4, **options)


def runs_in(client, experiment=None):
    stored_experiment = client.get_experiment_by_name(experiment or os.environ["MLFLOW_EXPERIMENT_NAME"])
    return client.search_runs([stored_experiment.experiment_id])


def losses_in(client, run):
    return [(metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, "val/loss")]


def losses_of(history):
    return [(row["step"], row["val/loss"]) for row in history]


def steps_in(client, run, name="step/loss"):
    return sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, name))


def logged_losses(folder="run"):
    return [(line["step"], line["loss"]) for line in tiny.logged(folder)]


def receipt(package, folder="run"):
    return json.loads(Path(folder, f"{package}.json").read_text())


@pytest.mark.slow
def test_mlflow_gets_each_row_once_in_one_run(client):
    with pytest.raises(tiny.Crashed):
        tracked(callbacks.MLflow("pets"), 7)  # after the row of step 6, and the checkpoint of 4
    assert client.get_run(receipt("mlflow")["id"]).info.status == "FAILED"
    history = tracked(callbacks.MLflow("pets"))
    (run,) = runs_in(client, "pets")
    assert (run.info.status, run.data.params["optimizer lr"]) == ("FINISHED", "0.1")
    assert losses_in(client, run) == losses_of(history)
    assert steps_in(client, run) == logged_losses()
    assert run.data.metrics["speed/samples_per_s"] > 0


@pytest.mark.slow
def test_a_finished_run_catches_up_when_its_script_is_run_again(client, monkeypatch):
    def log_batch(self, run_id, metrics=(), **more):
        if any(metric.step == 12 for metric in metrics):
            raise ConnectionError("the server is down")
        return usual(self, run_id, metrics, **more)

    usual = type(client).log_batch
    with monkeypatch.context() as patch:
        patch.setattr(type(client), "log_batch", log_batch)
        with pytest.warns(TreadleWarning, match="the server is down. It lacks"):
            tracked(callbacks.MLflow())
    assert [run.info.status for run in runs_in(client)] == ["KILLED"]
    history = tracked(callbacks.MLflow())
    (run,) = runs_in(client)
    assert (run.info.status, losses_in(client, run)) == ("FINISHED", losses_of(history))


def _die_before_the_answer(method):
    from mlflow import MlflowClient

    def call_and_die(self, *args, **kwargs):
        answer = usual(self, *args, **kwargs)
        if "params" not in kwargs:
            os.kill(os.getpid(), signal.SIGKILL)
        return answer

    usual = getattr(MlflowClient, method)
    setattr(MlflowClient, method, call_and_die)
    tracker_base._SECONDS_AT_THE_END = processes.TIMEOUT
    tracked(callbacks.MLflow())


@pytest.mark.slow
def test_a_kill_between_a_call_and_its_answer_doubles_no_run_and_no_row(client):
    environment = {name: value for name, value in os.environ.items() if name.startswith("MLFLOW_")}
    for method in ("create_run", "log_batch"):
        assert processes.call(_die_before_the_answer, method, environment=environment) == -signal.SIGKILL
    history = tracked(callbacks.MLflow())
    (run,) = runs_in(client)
    assert (run.info.status, losses_in(client, run)) == ("FINISHED", losses_of(history))
    assert steps_in(client, run) == logged_losses()


@pytest.mark.slow
@pytest.mark.parametrize("is_uploaded", [True, False])
def test_a_run_whose_receipt_is_old_or_lost_doubles_no_run_and_no_row(client, is_uploaded):
    """A run in object storage resumes with the files of its last upload."""
    path = Path("run/mlflow.json")
    with pytest.raises(tiny.Crashed):
        tracked(callbacks.MLflow(), 3)
    uploaded = path.read_bytes()
    with pytest.raises(tiny.Crashed):
        tracked(callbacks.MLflow(), 11)
    path.unlink()
    if is_uploaded:
        path.write_bytes(uploaded)
    history = tracked(callbacks.MLflow())
    (run,) = runs_in(client)
    assert losses_in(client, run) == losses_of(history)
    assert steps_in(client, run) == logged_losses()


@pytest.mark.slow
def test_a_given_mlflow_run_takes_one_history_and_the_others_are_nested_in_it(client, monkeypatch):
    existing_id = client.create_run(client.create_experiment("given")).info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", existing_id)
    monkeypatch.setenv("MLFLOW_RUN_CONTEXT", '{"team": "vision"}')
    for folder in ("first", "second"):
        tracked(callbacks.MLflow(), folder=folder)
    assert receipt("mlflow", "first")["id"] == existing_id
    tags = client.get_run(receipt("mlflow", "second")["id"]).data.tags
    assert (tags["mlflow.parentRunId"], tags["team"]) == (existing_id, "vision")
    assert [len(losses_in(client, run)) for run in runs_in(client, "given")] == [4, 4]


def test_a_tracker_that_fails_costs_the_run_nothing():
    pytest.importorskip("mlflow")
    with pytest.warns(TreadleWarning, match="MLflow failed"):
        assert len(tracked(callbacks.MLflow(tracking_uri="nonsense://nowhere"))) == 4


@pytest.mark.slow
def test_a_server_that_never_answers_does_not_hold_the_run(monkeypatch):
    pytest.importorskip("mlflow")
    monkeypatch.setattr(tracker_base, "_SECONDS_AT_THE_END", 0.1)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.create_server(("127.0.0.1", 0)) as server:
        with pytest.warns(TreadleWarning, match="did not answer in time. It lacks 4 row"):
            assert len(tracked(callbacks.MLflow(tracking_uri=f"http://127.0.0.1:{server.getsockname()[1]}"))) == 4
        (sender,) = [thread for thread in threading.enumerate() if thread.name == "treadle-mlflow"]
        server.settimeout(processes.TIMEOUT)
        server.accept()[0].close()
        sender.join(processes.TIMEOUT)


@pytest.mark.slow
def test_a_clients_random_draws_change_no_bit_of_a_run_with_workers(client, monkeypatch):
    class DrawingInTurn(callbacks.Callback):
        """It lets the sender draw between the seeding of a step and the step's own draw."""

        def on_batch(self, trainer):
            if trainer.step == 2 and self._is_tracked:
                may_draw.set()
                assert has_drawn.wait(processes.TIMEOUT)
            trainer.model[-1].bias.data += random.random()

    def update_run(self, *args):
        may_draw.wait(processes.TIMEOUT)
        random.random()
        has_drawn.set()
        return usual(self, *args)

    may_draw = threading.Event()
    has_drawn = threading.Event()
    usual = type(client).update_run
    usual_random = random.random
    monkeypatch.setattr(type(client), "update_run", update_run)
    histories = []
    for trackers in ([], [callbacks.MLflow()]):
        drawing = DrawingInTurn()
        drawing._is_tracked = bool(trackers)
        histories.append(tiny.noisy_run(f"run{len(trackers)}", workers=1, epochs=1, callbacks=[*trackers, drawing])[1])
    assert histories[0] == histories[1]
    assert random.random is usual_random


def copies_of_each_row(history, folder="run"):
    files = [file.read_bytes() for file in Path(folder, "wandb").glob("offline-run-*/run-*.wandb")]
    return [sum(repr(row["val/loss"]).encode() in content for content in files) for row in history]


def copies_of_each_step(folder="run"):
    files = [file.read_bytes() for file in Path(folder, "wandb").glob("offline-run-*/run-*.wandb")]
    return [sum(repr(loss).encode() in content for content in files) for _, loss in logged_losses(folder)]


@pytest.mark.slow
def test_wandb_gets_each_row_once_under_one_id(wandb):
    with pytest.raises(tiny.Crashed):
        tracked(callbacks.WandB("pets"), 7)
    history = tracked(callbacks.WandB("pets"))
    tracked(callbacks.WandB("pets"))
    wandb.teardown()
    names = [file.name for file in Path("run/wandb").glob("offline-run-*/run-*.wandb")]
    assert set(names) == {f"run-{receipt('wandb')['id']}.wandb"}
    assert copies_of_each_row(history) == [1] * 4
    assert copies_of_each_step() == [1] * 12


@pytest.mark.slow
def test_both_trackers_get_a_row_of_step_0_once(client, wandb):
    history = tracked(callbacks.MLflow(), folder="mlflow", validate_first=True)
    assert losses_in(client, *runs_in(client)) == losses_of(history)
    with pytest.raises(tiny.Crashed):
        tracked(callbacks.WandB("pets"), 1, validate_first=True)
    history = tracked(callbacks.WandB("pets"), validate_first=True)
    wandb.teardown()
    assert copies_of_each_row(history) == [1] * 5


def _die_after_two_rows(are_on_disk):
    def die(trainer):
        processes.wait_until(lambda: not tracker._sender.missing_rows)
        if are_on_disk:
            tracker._run.config.update({"padding": "x" * 200_000})
            processes.wait_until(lambda: copies_of_each_row(trainer.history) == [1, 1])
        os.kill(os.getpid(), signal.SIGKILL)

    tracker = callbacks.WandB()
    tracked(tracker, 7, action=die)


@pytest.mark.slow
@pytest.mark.parametrize("are_on_disk", [False, True])
def test_wandb_gets_each_row_once_after_a_kill(wandb, are_on_disk):
    environment = {name: value for name, value in os.environ.items() if name.startswith("WANDB_")}
    assert processes.call(_die_after_two_rows, are_on_disk, environment=environment) == -signal.SIGKILL
    history = tracked(callbacks.WandB())
    wandb.teardown()
    assert copies_of_each_row(history) == [1] * 4
    assert copies_of_each_step() == [1] * 12


@pytest.mark.slow
def test_wandb_heeds_its_variables_and_gives_an_id_to_one_run_only(wandb, monkeypatch, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    variables = {"RUN_ID": "mine", "NAME": "my name", "PROJECT": "ours", "DIR": "elsewhere", "TAGS": "a,b"}
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    tracked(tracker := callbacks.WandB(), folder="first")
    run = tracker._run
    assert (run.id, run.name, run.project, run.tags) == ("mine", "my name", "ours", ("a", "b"))
    tracked(tracker := callbacks.WandB("pets"), folder="second")
    assert (tracker._run.id.startswith("mine-"), tracker._run.project) == (True, "pets")
    assert len(list(Path("elsewhere/wandb").glob("offline-run-*"))) == 2


@pytest.mark.slow
def test_both_trackers_tag_a_branch_with_its_parent(client, wandb, monkeypatch):
    monkeypatch.setenv("WANDB_TAGS", "mine")
    with pytest.raises(tiny.Crashed):
        tracked(callbacks.Callback(), 5)
    parent = {"run": "https://me:secret@store/runs/base?key=secret", "checkpoint": "step-0000000004", "step": 4}
    Path("run/run.json").write_text(json.dumps(tiny.record() | {"parent": parent}))
    tracker = callbacks.WandB()
    tiny.trainer(callbacks=[callbacks.MLflow(), tracker]).fit(tiny.loader(), tiny.loader(), epochs=4)
    (run,) = runs_in(client)
    assert (run.data.tags["treadle.parent"], run.data.tags["treadle.parent_step"]) == ("https://store/runs/base", "4")
    assert tracker._run.tags == ("mine", "parent:base")


@pytest.mark.slow
def test_mlflow_keeps_apart_the_names_that_it_cannot_spell(client):
    names = ["a/b", "a.b", "top@1", "top#1", "../x"]

    def objective(model, batch):
        return Result(model(batch[0]).square().mean(), logs={name: float(index) for index, name in enumerate(names)})

    tiny.trainer(objective=objective, callbacks=[callbacks.MLflow()]).fit(tiny.loader(), epochs=1)
    (run,) = runs_in(client)
    sent = [run.data.metrics[f"step/{name}"] for name in ("a.b", "a.b 2", "top_1", "top_1 2", "_..x")]
    assert sent == [0, 1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "option", "members"),
    [("train", ["folds=2"], ["fold-1", "fold-2"]), ("sweep", ["--over", "lr=0.1,0.01"], ["001", "002"])],
)
def test_finished_folds_and_trials_catch_up_under_their_wholes_name(run, client, command, option, members):
    class_folders("data")
    arguments = command, "classify", "data", *QUICK, "steps_per_epoch=1", *option, "--out", "pets"
    run(*arguments)
    scores = [Path("pets", member, "scores.json").read_text() for member in members]
    run(*arguments, f"mlflow={command}")
    runs = sorted(runs_in(client, command), key=lambda tracked_run: tracked_run.info.run_name)
    assert [tracked_run.info.run_name for tracked_run in runs] == [f"pets/{member}" for member in members]
    assert [steps_in(client, each) for each in runs] == [logged_losses(f"pets/{member}") for member in members]
    assert [Path("pets", member, "scores.json").read_text() for member in members] == scores
    assert "Found 3 classes" not in run(*arguments, f"mlflow={command}")


def test_a_missing_package_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(SettingError, match=r"pip install 'treadle\[wandb\]'"):
        callbacks.WandB()


class InOrder(tracker_base._Tracker):
    """A tracker and its service, which like Weights & Biases takes only steps that it is not yet past."""

    is_local = False

    def __init__(self):
        super().__init__("json")
        self._requests = []

    @property
    def _rows(self):
        return [row for request in self._requests for row in request]

    def _connect(self, *_):
        return self

    def open(self):
        return self._rows[-1]["step"] if self._rows else -1

    def send(self, rows):
        assert rows[0]["step"] > self.open()
        self._requests.append(rows)

    def prepare(self, *_):
        pass

    send_settings = close = prepare


def test_the_last_step_before_a_pause_or_an_error_waits_for_its_row():
    tracker = InOrder()
    steps = tiny.trainer(callbacks=[tracker]).fit_steps(tiny.loader(), tiny.loader(), epochs=2)
    assert [next(steps)["step"], next(steps)["step"]] == [1, 2]
    steps.close()
    assert [row["step"] for row in tracker._rows] == [1]
    with pytest.raises(tiny.Crashed):
        tiny.trainer(callbacks=[tracker, tiny.At(3)]).fit(tiny.loader(), tiny.loader(), epochs=2)
    history = tiny.trainer(callbacks=[tracker]).fit(tiny.loader(), tiny.loader(), epochs=2)
    assert [(row["step"], row["step/loss"]) for row in tracker._rows] == logged_losses()
    assert losses_of(row for row in tracker._rows if "val/loss" in row) == losses_of(history)


def test_steps_are_sent_within_an_epoch_and_after_the_row_of_step_0(monkeypatch):
    def wait_for_steps(trainer):
        trainer._logger.flush_quietly()
        processes.wait_until(lambda: len(tracker._rows) >= 50)  # the log is never more than 50 steps behind

    monkeypatch.setattr(tracker_sender, "_SECONDS_BETWEEN_ROUNDS", 0.01)
    tracker = InOrder()
    trainer = tiny.trainer(callbacks=[tracker, tiny.At(55, wait_for_steps)])
    history = trainer.fit(tiny.loader(60, 1), tiny.loader(), epochs=1, validate_first=True)
    assert [row["step"] for row in tracker._rows] == list(range(61))
    assert tracker._rows[0]["val/loss"] == history[0]["val/loss"]


def write_steps(count):
    lines = [{"step": step, "loss": 1 / step, "skipped": int(step == 777)} for step in range(1, count + 1)]
    for line in lines[36::100]:
        line["now/and then"] = line["step"]
    Path("steps.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines) + '{"step": 99999, "lo')


def test_a_fast_runs_steps_are_thinned_and_its_rare_values_kept():
    write_steps(15_000)
    steps = logged_steps.UnsentSteps(Path(), 500)
    rows = steps.rows(steps.last_step, 1000)
    sent = {name: [(row["step"], row[name]) for row in rows if name in row] for row in rows[:50] for name in row}
    assert sent["step/loss"] == [(step, 1 / step) for step in range(520, 15_001, 20)]
    assert sent["step/now/and then"] == [(step, step) for step in range(537, 15_000, 100)]
    assert sent["step/skipped"] == [(777, 1)]


def test_the_unsent_steps_are_found_from_any_step():
    write_steps(12)
    for sent_step in range(-1, 14):
        rows = logged_steps.UnsentSteps(Path(), sent_step).rows(11, 1000)
        assert [row["step"] for row in rows] == list(range(max(sent_step, 0) + 1, 12))


def test_after_a_burst_a_tracker_gets_ten_steps_a_second(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(logged_steps, "time", clock)
    allowance = logged_steps.Allowance()
    granted = []
    for seconds in (0, 5, 10, 10_000):
        clock.monotonic = lambda seconds=seconds: seconds
        granted.append(allowance.available())
        allowance.spend(granted[-1])
    assert granted == [1000, 50, 50, 1000]
