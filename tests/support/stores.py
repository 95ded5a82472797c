"""Stores for tests: a folder with faults on demand, and a real S3 server on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from support import processes, tiny
from treadle._remote import index, lease, store
from treadle._remote.location import local_path

URL = "faulty://bucket/run"
ROOT = Path("store/bucket/run")
WEED = shutil.which("weed", path=os.pathsep.join([str(Path(sys.prefix, "seaweedfs/bin")), os.environ["PATH"]]))
ACCESS_KEY = "test-access-key"
SECRET_KEY = "test-secret-key-0123456789"


class FaultyFileSystem(LocalFileSystem):
    """`faulty://` is the folder `store`. `before(operation, path)` is called ahead of each request."""

    protocol = "faulty"
    before = staticmethod(lambda operation, path: None)

    @classmethod
    def _strip_protocol(cls, path):
        return os.path.abspath(str(path).replace("faulty://", "store/"))  # noqa: PTH100

    def ls(self, path, **options):
        FaultyFileSystem.before("list", path)
        return super().ls(path, **options)

    def cat_file(self, path):
        FaultyFileSystem.before("read", path)
        return Path(path).read_bytes()

    def get_file(self, path, target):
        FaultyFileSystem.before("read", path)
        shutil.copyfile(path, target)

    def pipe_file(self, path, content):
        FaultyFileSystem.before("write", path)
        Path(path).write_bytes(content)

    def put_file(self, source, path):
        FaultyFileSystem.before("write", path)
        shutil.copyfile(source, path)

    def rm_file(self, path):
        FaultyFileSystem.before("delete", path)
        Path(path).unlink()


fsspec.register_implementation("faulty", FaultyFileSystem, clobber=True)


def before_requests(function):
    FaultyFileSystem.before = staticmethod(function or (lambda operation, path: None))


def hurry(patch=setattr):
    """Shorten the waits for a dead writer and for a retry."""
    patch(lease, "BEAT_SECONDS", 0.1)
    patch(store, "_RETRY_SECONDS", (0.001,))


def on_machine(name):
    """Go on with another machine's disk."""
    os.environ["TREADLE_WORK_DIR"] = str(Path("disks", name).absolute())


def stored_index(url=URL):
    with store.open_store(url) as opened:
        version = index.newest_version(opened)
    return version.content if version else index.Index()


def stored_steps(url=URL):
    return [index.position(name)[0] for name in stored_index(url).checkpoints]


def wait_for_step(step):
    def has_step():
        time.sleep(0.03)
        return step in stored_steps()

    processes.wait_until(has_step)


def result_on_new_machine(url=URL, job=tiny.noisy_run, **options):
    """Run the job on an empty disk, and return the bytes that it must reproduce."""
    on_machine("new")
    shutil.rmtree("disks/new", ignore_errors=True)
    job(url, **options)
    return tiny.result(local_path(url))


class S3Server:
    """SeaweedFS, with every port on 127.0.0.1, no telemetry, and the bucket `runs`."""

    def __init__(self, folder):
        self._folder = folder
        names = [f"{part}.port{grpc}" for part in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc")]
        with ExitStack() as stack:
            probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names]
            self._ports = {name: probe.getsockname()[1] for name, probe in zip(names, probes, strict=True)}
        self.endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def start(self):
        options = [
            *("-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-master.telemetry=false"),
            *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.max=32"),
            *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-volume.minFreeSpace=0"),
            *("-master.raftHashicorp", "-master.electionTimeout=200ms", "-master.heartbeatInterval=100ms"),
            *(f"-{name}={port}" for name, port in self._ports.items()),
        ]
        with (self._folder / "log.txt").open("ab") as log:
            self._process = subprocess.Popen(
                [WEED, "-logdir=.", "server", *options], cwd=self._folder, stdout=log, stderr=log, env=self.environment
            )
        processes.wait_until(self._answers)
        processes.wait_until(self._keeps_objects)

    def stop(self):
        self._process.send_signal(signal.SIGKILL)
        self._process.wait()

    def _keeps_objects(self):
        """Its parts find each other only some time after it answers. The environment must be `self.environment`."""
        assert os.environ["AWS_ENDPOINT_URL"] == self.endpoint
        client = fsspec.filesystem("s3", skip_instance_cache=True)
        with suppress(OSError):
            if not client.exists("runs"):
                client.mkdir("runs")
            client.pipe_file("runs/probe", b"probe")
            return client.cat_file("runs/probe") == b"probe"
        return False

    def _answers(self):
        assert self._process.poll() is None, (self._folder / "log.txt").read_text()[-3000:]
        with suppress(OSError):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{self.endpoint}/status", timeout=5)
            return True
        return False
