"""Opening a run in a store for writing: claim it, bring the working folder up to date, and start the uploader."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from treadle._checkpoint.manifest import PIN_FILE
from treadle._output import print_to_stderr
from treadle._remote.cleaning import clean_idle_homes
from treadle._remote.index import Version, newest_version
from treadle._remote.lease import Lease
from treadle._remote.location import home_of, locate, make_home, working_folder
from treadle._remote.publisher import COPIED_FILES, Publisher
from treadle._remote.store import Store, open_store
from treadle._remote.uploader import Uploader, patience_seconds
from treadle._remote.working_folder import FolderState, bring_up_to_date, descends_from
from treadle._run import names
from treadle._run.files import reporting_write_errors
from treadle._run.lock import RunLock
from treadle._run.text import printable
from treadle.errors import RunError

WAIT_SECONDS = 0.5
"""How long one look at a flush lasts."""

_open_writers: dict[Path, "RunWriter"] = {}


@dataclass(frozen=True)
class RunWriter:
    """A run that this process has claimed."""

    lease: Lease
    uploader: Uploader

    def flush(self, on_wait: Callable[[], None] = lambda: None) -> None:
        """Wait until the store has the folder as it is now. Raise `RunError` if it stays away."""
        self.uploader.begin_flush()
        while not self.uploader.is_flushed(WAIT_SECONDS):
            on_wait()

    def flush_or_complain(self, on_wait: Callable[[], None] = lambda: None) -> None:
        """Flush on the way out with another exception, which a failure here must not hide."""
        if self.lease.lost:
            return
        try:
            self.flush(on_wait)
        except RunError as error:
            print_to_stderr(f"Error: {printable(str(error))}")


def is_open(folder: Path) -> bool:
    """Return whether this process is writing the run whose working folder this is."""
    return folder in _open_writers


@contextmanager
def writing(folder: Path) -> Iterator[RunWriter | None]:
    """Hold the run whose working folder this is. Yield None for any other folder.

    A command may hold the run around a `fit`, which then gets the same writer.
    """
    location = locate(folder)
    if location is None or is_open(folder):
        yield _open_writers.get(folder)
        return
    patience = patience_seconds()
    with ExitStack() as stack:
        store, lease, state, version = stack.enter_context(_claimed(location.run, may_be_new=True))
        index = bring_up_to_date(store, state, version)
        state.is_uploaded = False
        state.write(home_of(store.url))
        publisher = Publisher(store, lease, state, index)
        if version is None:  # from now on, a store without an index means that the run was deleted
            publisher.commit({}, {})
        uploader = Uploader(folder, publisher, lease, patience)
        stack.callback(uploader.close)
        _open_writers[folder] = RunWriter(lease, uploader)
        stack.callback(_open_writers.pop, folder)
        yield _open_writers[folder]
        if uploader.is_up_to_date:
            state.is_uploaded = True
            state.write(home_of(store.url))


def set_pin(path: Path, *, pinned: bool) -> str:
    """Pin or unpin the checkpoint that `path` stands for, or a run's newest one. Return the checkpoint's URL."""
    location = locate(path)
    assert location is not None
    with _claimed(location.run, may_be_new=False) as (store, lease, state, version):
        if version is None or not version.name:
            raise RunError(f"{location.run} was copied into its store. Resume it there once, and then pin it.")
        index = version.content
        candidates = [name for name in index.checkpoints if pinned or index.saves[name].pinned]
        name = index.find_checkpoint(location.inner) if location.inner else next(reversed(candidates), None)
        if name is None or name not in candidates:
            listed = ", ".join(candidates) or "none"
            raise RunError(f"{path} is no checkpoint to {'pin' if pinned else 'unpin'}. The run has {listed}.")
        saves = index.saves | {name: index.saves[name].model_copy(update={"pinned": pinned})}
        if descends_from(state, version):  # the working folder stays in use, since it may be ahead of the store
            _set_local_pin(working_folder(location.run) / name, pinned=pinned)
        else:
            state = FolderState(claim=state.claim)
        Publisher(store, lease, state, index).commit(saves, index.files)
    return f"{location.run}/{name}"


def _set_local_pin(checkpoint: Path, *, pinned: bool) -> None:
    with reporting_write_errors(checkpoint), suppress(FileNotFoundError):
        if pinned:
            (checkpoint / PIN_FILE).touch()
        else:
            (checkpoint / PIN_FILE).unlink()


@contextmanager
def _claimed(url: str, *, may_be_new: bool) -> Iterator[tuple[Store, Lease, FolderState, Version | None]]:
    """Hold the run on this machine and in the store, and only then read its index."""
    with ExitStack() as stack:
        store = stack.enter_context(open_store(url))
        if newest_version(store) is None:
            if not may_be_new:
                raise RunError(f"{url} is not a run: it does not exist.")
            _require_room(store)
        home = make_home(url)
        stack.callback(RunLock(home / "writer", for_run=False, name=url).release)
        clean_idle_homes(home.parent)
        state = FolderState.read(home)
        lease_store = stack.enter_context(open_store(url))  # or a large file's parts would take all the connections
        lease = Lease(lease_store, dead_claim=state.claim)  # the lock on this machine shows that its process is gone
        stack.callback(lease.release)
        state.claim = lease.claim
        state.write(home)
        yield store, lease, state, newest_version(store)


def _require_room(store: Store) -> None:
    """Raise if a new run would write over somebody's objects."""
    present = store.list_folder()
    if names.SWEEP in present:
        raise RunError(f"{store.url} is a sweep. Name another folder for the run.")
    if conflicts := sorted(present.keys() & {*COPIED_FILES, *names.LOGS}):
        raise RunError(
            f"{store.url} holds no run, but files under names that one needs: {', '.join(conflicts)}. Nothing was "
            "changed. Name another folder, or move those files away."
        )
