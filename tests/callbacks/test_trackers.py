"""The copies of a run in MLflow and Weights & Biases."""

import json
import os
import random
import signal
import socket
import threading
from pathlib import Path

import pytest
from support import processes, tiny

from treadle import callbacks
from treadle.callbacks._trackers import sender as tracker_sender
from treadle.callbacks._trackers import tracker as tracker_base
from treadle.errors import TreadleWarning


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
