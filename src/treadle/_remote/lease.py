"""One writer for a run in a store. The newest claim has the run, and a writer stops once it sees a newer one.

Safety rests on that order alone, and on no clock. The heartbeat only keeps a second start from displacing a live run.
"""

import json
import secrets
import threading
import time
from contextlib import suppress

from treadle._isolated_thread import start_isolated_thread
from treadle._remote.index import STATE_FOLDER, claims_among
from treadle._remote.store import MissingObjectError, Store, StoreError
from treadle.errors import RunError

BEAT_SECONDS = 4.0
_BEATS_UNTIL_DEAD = 3
_BEATS_UNTIL_DELETED = 2
_BEATS_UNTIL_SHOWN_AS_KILLED = 15
_SECONDS_TO_RELEASE = 5.0


class LostRunError(RunError):
    """Another writer has the run now, or it was deleted."""


class Lease:
    """Claims a run, until `release`. Raises `RunError` if a live process has it.

    Args:
        dead_claim: a claim whose process is known to have ended, and so needs no waiting for.
    """

    def __init__(self, store: Store, dead_claim: str | None) -> None:
        self._store = store
        self.lost: LostRunError | None = None
        self.last_contact = time.monotonic()
        self._missing_since: float | None = None
        self._released = threading.Event()
        claims = claims_among(store.list_folder(STATE_FOLDER))
        if claims and claims[-1] != dead_claim:
            self._wait_until_dead(claims[-1])
        term = int(claims[-1].partition("-")[0]) + 1 if claims else 1
        self.claim = f"{term:010d}-{secrets.token_hex(16)}"
        store.write(f"{STATE_FOLDER}/{self.claim}.claim", b"{}\n")
        try:
            self.check()
        except LostRunError:  # another process has started at the same moment
            raise self._busy_error() from None
        self._write_beat(is_released=False)
        self._thread = start_isolated_thread(self._beat_until_released, "treadle-lease")

    def check(self) -> list[str]:
        """Ask the store, and raise `LostRunError` unless this claim is the newest. Return the names in its state."""
        if self.lost:
            raise self.lost
        state_names = list(self._store.list_folder(STATE_FOLDER))
        claims = claims_among(state_names)
        now = time.monotonic()
        if claims[-1:] == [self.claim]:
            self.last_contact = now
            self._missing_since = None
            return state_names
        if not claims:  # a store that is starting up, or a disk that is not mounted, may look empty for a moment
            self._missing_since = missing_since = self._missing_since or now
            if now - missing_since < _BEATS_UNTIL_DELETED * BEAT_SECONDS:
                raise StoreError(f"{self._store.url} does not list what was written to it.")
        cause = "has been taken over by another process" if claims else "was deleted from its store"
        self.lost = LostRunError(f"{self._store.url} {cause}. This process has stopped, and writes nothing more there.")
        raise self.lost

    def release(self) -> None:
        """Let the next writer begin at once, if the store answers soon."""
        self._released.set()
        self._thread.join(_SECONDS_TO_RELEASE)

    def _beat_until_released(self) -> None:
        is_released = False
        while not is_released and not self.lost:
            is_released = self._released.wait(BEAT_SECONDS)
            with suppress(RunError):
                self.check()
                self._write_beat(is_released=is_released)

    def _write_beat(self, *, is_released: bool) -> None:
        """The beat is apart from the claim, so that a late one cannot bring back a claim that was deleted."""
        beat = {"time": 0 if is_released else time.time()}
        self._store.write(f"{STATE_FOLDER}/{self.claim}.beat", json.dumps(beat).encode())

    def _wait_until_dead(self, claim: str) -> None:
        """Return when a few beats have failed to come. Raise if one comes."""
        first_beat = _last_beat(self._store, claim)
        age = 0.0 if first_beat is None else max(time.time() - first_beat, 0)
        deadline = time.monotonic() + _BEATS_UNTIL_DEAD * BEAT_SECONDS - age
        while time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 8)
            beat = _last_beat(self._store, claim)
            if beat == 0:
                return
            if beat not in (None, first_beat):
                raise self._busy_error()
        if claims_among(self._store.list_folder(STATE_FOLDER))[-1:] not in ([claim], []):
            raise self._busy_error()

    def _busy_error(self) -> RunError:
        return RunError(
            f"{self._store.url} is in use by a run that is still going. Wait for it, or name another folder."
        )


def has_live_writer(store: Store) -> bool:
    """Return whether the run's writer has been heard of lately."""
    claims = claims_among(store.list_folder(STATE_FOLDER))
    beat = _last_beat(store, claims[-1]) if claims else None
    return beat is not None and time.time() - beat < _BEATS_UNTIL_SHOWN_AS_KILLED * BEAT_SECONDS


def _last_beat(store: Store, claim: str) -> float | None:
    """Return the time of a writer's last beat, 0 if it has released the run, or None if there is no telling."""
    with suppress(MissingObjectError, ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return float(json.loads(store.read(f"{STATE_FOLDER}/{claim}.beat"))["time"])
    return None
