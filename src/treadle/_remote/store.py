"""The few calls to fsspec that a run needs, with retries, and with errors that hold no credential."""

import copy
import os
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from treadle._isolated_thread import private_random
from treadle._urls import without_credentials
from treadle.errors import RunError, SettingError

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

P = ParamSpec("P")
T = TypeVar("T")

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_RETRY_SECONDS = (0.2, 1.0)
_SECRET_VARIABLE = re.compile(r"SECRET|TOKEN|PASSWORD|KEY|CONNECTION_STRING", re.IGNORECASE)
_SECRET_FIELD = re.compile(
    r"(?i)\b(credential|signature|bearer|\w*token|\w*secret\w*|\w*key_?id)(['\"]?[=:] ?| (?=\S{20}))\S+"
)
_MIN_SECRET_LENGTH = 6
_MAX_CAUSE_LENGTH = 300


class StoreError(RunError):
    """The store did not do what was asked. It may later."""


class MissingObjectError(StoreError):
    """The store has no such object."""


class Store:
    """The objects under one URL. A key is a path from there, with `/` between its parts."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._filesystem, root = _connect(url)
        self._root = root.rstrip("/")
        self._has_folders = not self._filesystem.async_impl

    def within(self, key: str) -> "Store":
        """Return the store of a folder in this one, on the same connection."""
        inner = copy.copy(self)
        inner.url = f"{self.url}/{key}".removesuffix("/")
        inner._root = self._path(key)
        return inner

    def list_folder(self, key: str = "") -> dict[str, bool]:
        """Return whether each name in a folder is itself a folder. A missing folder is empty."""
        folder = self._path(key)
        self._filesystem.invalidate_cache()
        try:
            entries = self._call("list", lambda: self._filesystem.ls(folder, detail=True))
        except MissingObjectError:
            return {}
        is_folder = {_key_within(folder, entry["name"]): entry["type"] == "directory" for entry in entries}
        return {name: value for name, value in is_folder.items() if name}

    def list_all(self, key: str = "") -> dict[str, int]:
        """Return the size of each object in a folder and in those below it, by its key."""
        try:
            entries = self._call("list", lambda: self._filesystem.find(self._path(key), detail=True))
        except MissingObjectError:
            return {}
        files = [entry for entry in entries.values() if entry["type"] == "file" and not entry.get("islink")]
        return {_key_within(self._root, entry["name"]): entry["size"] for entry in files if entry["name"][-1] != "/"}

    def read(self, key: str) -> bytes:
        return self._call("read", lambda: self._filesystem.cat_file(self._path(key)))

    def download(self, key: str, target: Path) -> None:
        self._call("read", lambda: self._filesystem.get_file(self._path(key), str(target)))

    def write(self, key: str, content: bytes) -> None:
        self._make_folder_for(key)
        try:
            self._call("write to", lambda: self._filesystem.pipe_file(self._path(key), content))
        except MissingObjectError as error:
            raise MissingObjectError(f"{error} Does its bucket exist?") from None

    def upload(self, source: Path, key: str) -> None:
        self._make_folder_for(key)
        self._call("write to", lambda: self._filesystem.put_file(str(source), self._path(key)))

    def delete(self, key: str) -> None:
        with suppress(MissingObjectError):
            self._call("delete from", lambda: self._filesystem.rm_file(self._path(key)))
        if self._has_folders and key.startswith("checkpoints/"):
            with suppress(OSError):  # it is not empty yet
                self._filesystem.rmdir(self._path(key.rpartition("/")[0]))

    def _make_folder_for(self, key: str) -> None:
        if self._has_folders:
            folder = self._path(key.rpartition("/")[0])
            self._call("write to", lambda: self._filesystem.makedirs(folder, exist_ok=True))

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}" if key else self._root

    def _call(self, verb: str, function: Callable[[], T]) -> T:
        pauses = list(_RETRY_SECONDS)
        while True:
            try:
                return function()
            except Exception as error:  # each store's package has exceptions of its own
                is_missing = isinstance(error, (FileNotFoundError, NotADirectoryError))
                if is_missing or isinstance(error, PermissionError) or not pauses:
                    kind = MissingObjectError if is_missing else StoreError
                    failure = kind(f"Cannot {verb} {self.url}: {_describe(error)}")
                    break
            time.sleep(pauses.pop(0))
        raise failure  # outside the handler, so that it does not carry the original's text


class _ExecutorThatOutlastsExit(ThreadPoolExecutor):
    """A loop that its caller has left open is saved in `atexit`, when Python's thread pools take no more work."""

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        with suppress(RuntimeError):
            return super().submit(function, *args, **kwargs)
        future: Future[T] = Future()
        future.set_result(function(*args, **kwargs))
        return future


@cache
def _keep_working_at_exit(loop: "AbstractEventLoop") -> None:
    """Requests look up host names in their event loop's thread pool."""
    loop.set_default_executor(_ExecutorThatOutlastsExit())


@contextmanager
def open_store(url: str) -> Iterator[Store]:
    """Yield the store. Meanwhile fsspec's thread for requests leaves training's random numbers alone."""
    store = Store(url)
    from fsspec import asyn

    with ExitStack() as stack:
        if thread := asyn.iothread[0]:
            stack.enter_context(private_random(thread.ident))
            _keep_working_at_exit(asyn.get_loop())
        yield store


def _connect(url: str) -> tuple[Any, str]:
    """Return the file system of a URL, and the URL's path in it."""
    import fsspec

    scheme = url.partition("://")[0]
    try:
        fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise SettingError(f"fsspec knows no store at {scheme}://. Name one such as s3:// or gs://.") from None
    except ImportError as error:
        remedy = f"pip install 'treadle[{_EXTRAS[scheme]}]'" if scheme in _EXTRAS else str(error)
        raise SettingError(f"{url} needs a package that is not installed: {remedy}") from None
    options: dict[str, object] = {"use_listings_cache": False, "skip_instance_cache": True}
    if _EXTRAS.get(scheme) == "s3":
        # botocore's own retries draw from the global random generator, by a reference that cannot be redirected.
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {**configured, "retries": {"mode": "legacy", "total_max_attempts": 1}}
    try:
        return fsspec.core.url_to_fs(url, **options)
    except Exception as error:
        cause = _describe(error)
    raise StoreError(f"Cannot connect to {url}: {cause}")


def _key_within(folder: str, path: str) -> str:
    return path.strip("/").removeprefix(folder.strip("/")).lstrip("/")


def _describe(error: Exception) -> str:
    """Return an error's text without signed queries, and without the secrets that the environment holds."""
    text = without_credentials(str(error))
    for name, value in list(os.environ.items()):
        if _SECRET_VARIABLE.search(name) and len(value) >= _MIN_SECRET_LENGTH:
            text = text.replace(value, "***")
    text = _SECRET_FIELD.sub(r"\1\2***", text)
    return f"{type(error).__name__}: {text[:_MAX_CAUSE_LENGTH].rstrip('.')}."
