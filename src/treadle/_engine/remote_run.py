"""A session's side of a run in object storage: rank 0 holds the run and uploads it, and the other ranks follow."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from treadle._checkpoint.store import Checkpoint
from treadle._distributed.world import World
from treadle._engine.run_record import FolderContents
from treadle._logging.run_logger import RunLogger
from treadle._remote import reading
from treadle._remote.location import home_of, local_path, locate, make_home
from treadle._remote.working_folder import FolderState
from treadle._remote.writer import WAIT_SECONDS, RunWriter, writing
from treadle._run.files import make_folder
from treadle._urls import url_of
from treadle.errors import RunError, TreadleError


class RemoteRun:
    """For a run in a local folder, its methods do nothing. Every rank calls them, unless one says otherwise.

    Args:
        folder: The run's folder, or its working folder on this rank's machine.
        on_wait: Called now and then while an upload is waited for, which is no stall.
    """

    def __init__(self, folder: Path, world: World, logger: RunLogger, on_wait: Callable[[], None]) -> None:
        self._folder = folder
        self._location = locate(folder)
        self._world = world
        self._logger = logger
        self._on_wait = on_wait
        self._writer: RunWriter | None = None
        self._has_started = False
        self.sees_main = True
        """Whether this rank sees rank 0's folder."""
        self.is_on_one_disk = True
        """Whether every rank sees rank 0's folder."""

    def open(self, stack: ExitStack) -> None:
        """Claim the run until `stack` closes, and bring rank 0's working folder up to date."""
        if self._location is None:
            return
        url = self._location.run

        def claim() -> tuple[Path, str]:
            self._writer = stack.enter_context(writing(self._folder))
            assert self._writer is not None
            return home_of(url), self._writer.lease.claim

        self.sees_main = self._world.on_main(claim) == (home_of(url), FolderState.read(home_of(url)).claim)
        self.is_on_one_disk = all(self._world.gather(self.sees_main))
        if not self.sees_main:
            make_home(url)
            make_folder(self._folder)

    def on_this_machine(self, contents: FolderContents, stack: ExitStack) -> FolderContents:
        """Return what rank 0 has found, with its checkpoint where this rank can read it until `stack` closes."""
        checkpoint = contents.parent.checkpoint if contents.parent else contents.checkpoint
        if checkpoint is None or self._world.size == 1:
            return contents
        url = self._world.on_main(partial(url_of, checkpoint.path))
        if url is None or (not contents.parent and self.is_on_one_disk):
            return contents
        if not contents.parent:
            self.flush()  # rank 0's folder may be ahead of the store
        failure = None
        if not self._world.is_main:
            try:
                path = stack.enter_context(reading.fetched(local_path(url), reading.CHECKPOINT))
                own = Checkpoint.verified(path)
                if own.manifest != checkpoint.manifest:
                    raise RunError(f"{url} was replaced while the job was starting. Start it again.")
                checkpoint = own
            except TreadleError as error:
                failure = f"Rank {self._world.rank}: {error}"
        if failure := next(filter(None, self._world.gather(failure)), None):
            raise RunError(failure)
        if contents.parent:
            return contents._replace(parent=replace(contents.parent, checkpoint=checkpoint))
        return contents._replace(checkpoint=checkpoint)

    def start_uploading(self) -> None:
        if self._writer:
            self._writer.uploader.start()
            self._has_started = True

    def raise_if_lost(self) -> None:
        """Stop if another process has the run now, and show the uploader's notices. It runs at every step."""
        if writer := self._writer:
            while writer.uploader.notices:
                self._logger.log_message(writer.uploader.notices.popleft(), "yellow")
            if writer.lease.lost:
                raise writer.lease.lost

    def flush(self) -> None:
        """Wait until the store has all that is saved. Raise `RunError` if it stays away."""
        if self._location is None:
            return
        if self._writer:
            self._writer.uploader.begin_flush()
        # In short turns, so that no rank takes the wait for a stall.
        while not self._world.on_main(self._is_flushed):
            self._on_wait()

    def flush_alone(self) -> None:
        """Flush on the way out with an exception, when the other ranks may be gone. A failure is only printed."""
        if self._writer and self._has_started:
            self._writer.flush_or_complain(self._on_wait)

    def _is_flushed(self) -> bool:
        assert self._writer is not None
        is_flushed = self._writer.uploader.is_flushed(WAIT_SECONDS)
        self.raise_if_lost()
        return is_flushed
