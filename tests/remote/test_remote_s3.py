"""Runs on a real S3 server on loopback. They are skipped without SeaweedFS's `weed`, or without s3fs."""

import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import processes, stores, tiny
from support.stores import result_on_new_machine, stored_steps
from support.tiny import At, noisy_run

from treadle._remote import lease
from treadle._remote.index import newest_version
from treadle._remote.location import local_path
from treadle._remote.store import Store, open_store
from treadle._remote.writer import writing
from treadle.errors import RunError

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (stores.WEED and find_spec("s3fs")), reason="needs an S3 server"),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = stores.S3Server(tmp_path_factory.mktemp("s3"))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in server.environment.items():
            patch.setenv(name, value)
        try:
            server.start()
            yield server
        finally:
            server.stop()


@pytest.fixture(autouse=True)
def few_beats(working_store, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.5)


def wait_for_step(url, step):
    with open_store(url) as store:

        def has_step():
            time.sleep(0.1)
            return f"checkpoints/step-{step:010d}" in newest_version(store).content.saves

        processes.wait_until(has_step)


def killed_during_upload(url):
    upload = Store.upload

    def upload_and_die(store, source, key):
        upload(store, source, key)
        if key.startswith("checkpoints/step-0000000007"):
            os.kill(os.getpid(), signal.SIGKILL)

    class InStep(At):
        def on_step(self, trainer):
            if trainer.step in (5, 8):
                wait_for_step(url, trainer.step - 1)

    Store.upload = upload_and_die
    noisy_run(url, at=InStep())


def test_a_kill_during_an_upload_and_a_resume_with_the_local_folder_deleted(server, unbroken):
    url = "s3://runs/killed"
    machine = {**server.environment, "TREADLE_WORK_DIR": os.environ["TREADLE_WORK_DIR"]}
    assert processes.call(killed_during_upload, url, environment=machine) == -signal.SIGKILL
    with open_store(url) as store:
        assert len([key for key in store.list_all("checkpoints") if "step-0000000007" in key]) == 1
    assert 4 <= stored_steps(url)[-1] < 7
    shutil.rmtree("disks")
    assert result_on_new_machine(url) == unbroken
    assert tiny.record(local_path(url))["attempts"][-1]["from_step"] >= 4


def test_a_wrong_key_is_refused_at_once(server, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    with pytest.raises(RunError, match="Cannot list s3://runs/denied: PermissionError") as failure:
        noisy_run("s3://runs/denied")
    assert "a-wrong-secret" not in str(failure.value)


def test_the_heartbeat_does_not_wait_for_the_connections_of_a_transfer(server):
    with ThreadPoolExecutor(1) as pool, writing(local_path("s3://runs/busy")) as writer, ExitStack() as transfers:
        client = writer.uploader._publisher._store._filesystem
        client.pipe_file("runs/large", bytes(4 << 20))
        for _ in range(client.s3.meta.config.max_pool_connections):
            unread = client.call_s3("get_object", Bucket="runs", Key="large")["Body"]
            transfers.callback(client.loop.call_soon_threadsafe, unread.close)
        assert pool.submit(writer.lease.check).result(timeout=processes.TIMEOUT)


def test_a_save_is_uploaded_while_python_exits(server, monkeypatch):
    """By then no thread pool takes work, and the client needs one to look up a host's name."""
    with monkeypatch.context() as patch:
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "NO_PROXY", "no_proxy"):
            patch.setenv(name, server.environment[name].replace("127.0.0.1", "localhost"))
        patch.setattr("concurrent.futures.thread._shutdown", True)
        tiny.trainer(run_dir="s3://runs/left").fit(tiny.loader(), steps=1)
    assert stored_steps("s3://runs/left")[-1] == 1


def test_the_server_stops_mid_run(server, unbroken, monkeypatch, run):
    def stop_server(trainer):
        wait_for_step(url, 3)
        server.stop()

    url = "s3://runs/stopped"
    monkeypatch.setenv("TREADLE_STORE_SECONDS", "0.5")
    with pytest.raises(RunError, match="s3://runs/stopped is NOT up to date"):
        noisy_run(url, at=At(4, stop_server))
    assert tiny.result(local_path(url)) == unbroken
    monkeypatch.delenv("TREADLE_STORE_SECONDS")
    server.start()
    noisy_run(url)
    assert stored_steps(url)[-1] == 12
    shutil.rmtree("disks")
    assert result_on_new_machine(url) == unbroken
    assert "finished" in run("runs", "s3://runs")
    files = [path for path in Path("disks").rglob("*") if path.is_file()]
    assert not any(
        key.encode() in path.read_bytes() for path in files for key in (stores.ACCESS_KEY, stores.SECRET_KEY)
    )
