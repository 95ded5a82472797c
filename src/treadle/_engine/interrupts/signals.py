"""Ending a run on Ctrl-C, SIGTERM or SIGUSR1.

The first signal only sets a flag, which the loop reads at its next save point. If the loop stands still instead, or a
second signal comes, a thread has the handler raise in the loop. If even that fails, the thread ends the process.
"""

import atexit
import multiprocessing.util
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from types import FrameType
from typing import Any

from treadle._data.batch import Batch
from treadle._data.workers.link import dismiss_workers
from treadle._data.workers.pool import STOP_SIGNALS
from treadle._engine.interrupts import signal_listener
from treadle._logging.stacks import frames_of, runs_in
from treadle._output import set_exit_is_urgent
from treadle._watchdog import Watchdog, call_briefly

_GRACE_SECONDS = 10.0
"""How long a step may stand still after a signal, unless the run has been seen to be slower than that."""
_SHORT_GRACE_SECONDS = 2.0
"""The same where waiting is unlikely to gain anything."""
_SECONDS_TO_RESPOND = 2.0
_SECONDS_TO_CLEAN_UP = 6.0
_ECHO_SECONDS_ALONE = 0.5
_ECHO_SECONDS_IN_A_JOB = 2.0
"""The same signal again within this time is no second one: `timeout` and `torchrun` pass on what all have got."""
_POLL_SECONDS = 0.05
_SIGHUP = getattr(signal, "SIGHUP", None)


class _BatchGivenUp(BaseException):
    """Raised in the wait for a training batch."""


class SignalHandler:
    """`save` writes a checkpoint and waits for it. `record_end` puts a reason into the run's record."""

    def __init__(
        self,
        watchdog: Watchdog,
        *,
        alone: bool,
        save: Callable[[], None],
        record_end: Callable[[str], None],
    ) -> None:
        self.received = 0
        self.reason: str | None = None
        """Why the run was left, if that was not at its save point."""
        self._watchdog = watchdog
        self._alone = alone
        self._save = save
        self._record_end = record_end
        self._process = os.getpid()
        self._previous: dict[int, Any] = {}
        self._first_handled = 0
        self._first_heard = 0
        self._first_heard_at = 0.0
        self._unheard_nudges = 0
        self._is_repeated = False
        self._is_leaving = False
        self._awaits_batch = False
        self._has_trained = False
        self._to_raise: BaseException | None = None
        self._raised = threading.Event()
        self._saving = threading.Lock()
        self._closed = threading.Event()

    def __enter__(self) -> "SignalHandler":
        if threading.current_thread() is not threading.main_thread():  # Python delivers signals to no other
            return self
        for number in STOP_SIGNALS:
            handler = signal.getsignal(number)
            if handler == signal.SIG_IGN or (number == _SIGHUP and handler != signal.SIG_DFL):
                continue
            # A run outlasts its terminal. But `torchrun` passes SIGHUP on and then kills, so there it must save.
            goes_on = number == _SIGHUP and "TORCHELASTIC_RUN_ID" not in os.environ
            self._previous[number] = signal.signal(number, signal.SIG_IGN if goes_on else self._handle)
        signal_listener.subscribe(self._hear)
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        set_exit_is_urgent(bool(self.received))
        signal_listener.unsubscribe(self._hear)
        if threading.current_thread() is threading.main_thread():
            for number in self._previous:
                self._restore(number)

    def next_batch(self, batches: Iterator[Batch]) -> Batch:
        """While the loop waits here its state is that of the last save point, so one process can still be saved."""
        self._watchdog.beat("loading")
        try:
            self._awaits_batch = self._alone
            batch = next(batches)
            self._awaits_batch = False
        except (_BatchGivenUp, Exception):
            # A signal to the process group also ends a program that the data set runs, and so fails its sample.
            if not (self.received and self._alone):
                raise
            self._awaits_batch = False
            self._watchdog.has_reported = False  # or it would say that the run goes on
            self._watchdog.beat("saving")
            self._save_without_batch()
            raise exit_for(self.received) from None
        finally:
            self._awaits_batch = False
        self._has_trained = True
        self._watchdog.beat("step")
        return batch

    def _save_without_batch(self) -> None:
        with self._saving:
            if self.reason:
                return
            if self._has_trained:
                self._save()
            self.reason = signal.Signals(self.received).name
            self._watchdog.say(f"Interrupted ({self.reason}) in the wait for a batch. Every finished step is saved.")

    def _restore(self, number: int) -> None:
        handler = self._previous[number]
        signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        """In the main thread, once that is back in Python."""
        is_forked = os.getpid() != self._process
        # A pool ends its forked processes with SIGTERM. And a second open loop may put back a closed one's handler.
        if self._closed.is_set() or (is_forked and number == signal.SIGTERM):
            self._restore(number)
            signal.raise_signal(number)
            return
        if is_forked:
            return
        self.received = self.received or number
        is_second = self._first_handled and (number != self._first_handled or (number == signal.SIGINT and self._alone))
        self._first_handled = self._first_handled or number
        error = self._to_raise
        self._to_raise = None
        if isinstance(error, _BatchGivenUp) and not self._awaits_batch:  # the batch came after all
            return
        if is_second and not error:
            if runs_in(frames_of(frame), "treadle._engine"):
                self._note_unsaved("a second signal came")
            error = exit_for(self.received)
        if error:
            self._is_leaving = not isinstance(error, _BatchGivenUp)
            self._raised.set()
            dismiss_workers(only_busy=True)  # torch would wait five seconds for each
            raise error

    def _hear(self, number: int) -> None:
        """In the listener's thread, at once."""
        if signal.getsignal(number) != self._handle:
            return
        if not self._first_heard:
            self._first_heard = number
            self._first_heard_at = time.monotonic()
            self.received = self.received or number
            threading.Thread(target=self._see_to_the_end, name="treadle-shutdown", daemon=True).start()
        elif self._unheard_nudges and number == self._first_heard:
            self._unheard_nudges -= 1
        else:
            echo_seconds = _ECHO_SECONDS_ALONE if self._alone else _ECHO_SECONDS_IN_A_JOB
            self._is_repeated |= number != self._first_heard or time.monotonic() - self._first_heard_at > echo_seconds

    def _see_to_the_end(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            since_signal = time.monotonic() - self._first_heard_at
            still_for = self._watchdog.still_for
            if self._is_repeated or self._is_leaving:
                self._leave_unsaved("a second signal came")
                return
            if self._awaits_batch:
                if still_for >= _SHORT_GRACE_SECONDS:
                    self._leave_saved()
                    self._closed.wait(_SECONDS_TO_RESPOND)  # or the next interruption would cut the cleaning up short
                continue
            has_little_to_gain = self._watchdog.has_reported or self._watchdog.is_sampling_content()
            grace = _SHORT_GRACE_SECONDS if has_little_to_gain else _GRACE_SECONDS
            if since_signal >= grace and still_for >= self._watchdog.patience(grace):
                if not self._watchdog.has_reported:
                    self._watchdog.report()
                self._leave_unsaved("the run stands still")
                return

    def _leave_saved(self) -> None:
        if not self._watchdog.has_reported and self._watchdog.still_for >= self._watchdog.patience(0):
            self._watchdog.report()
        if self._interrupt(_BatchGivenUp()) or not self._awaits_batch or _is_interactive(self.received):
            return
        # The main thread is in native code. Should it wake, its handler raises, and it waits for this save.
        call_briefly(self._save_without_batch, seconds=self._watchdog.seconds_to_write + _GRACE_SECONDS)
        if self._saving.locked() or not self.reason:
            self._note_unsaved("the run stands still")
        self._exit_now()

    def _leave_unsaved(self, cause: str) -> None:
        is_in_treadle = self._watchdog.is_in_treadle()  # or else in the caller's loop, whose leaving saves the run
        if is_in_treadle:
            self._note_unsaved(cause)
        is_leaving = self._is_leaving or self._interrupt(exit_for(self.received))
        if is_leaving and (not is_in_treadle or self._closed.wait(_SECONDS_TO_CLEAN_UP)):
            return
        if not self._closed.is_set() and not _is_interactive(self.received):
            self._note_unsaved(cause)
            self._exit_now()

    def _note_unsaved(self, cause: str) -> None:
        if not self.reason:
            name = signal.Signals(self.received).name
            self.reason = f"{name}, without a save, as {cause}"
            self._watchdog.say(f"Interrupted ({name}) without a save, as {cause}. It resumes from its last checkpoint.")

    def _interrupt(self, error: BaseException) -> bool:
        """Have the handler raise `error` in the main thread. Gives whether it did so in time."""
        if self._closed.is_set():
            return True
        self._raised.clear()
        self._to_raise = error
        self._unheard_nudges += 1
        if hasattr(signal, "pthread_kill"):  # which also ends a wait in a system call
            signal.pthread_kill(threading.main_thread().ident or 0, self._first_heard)
        else:
            signal.raise_signal(self._first_heard)
        return self._raised.wait(_SECONDS_TO_RESPOND)

    def _exit_now(self) -> None:
        call_briefly(lambda: self._record_end(self.reason or ""), seconds=_SECONDS_TO_RESPOND)
        os._exit(128 + self.received)


def _is_interactive(number: int) -> bool:
    """Ctrl-C at a prompt or in a notebook must not cost the user the whole session."""
    return number == signal.SIGINT and (hasattr(sys, "ps1") or "ipykernel" in sys.modules)


def exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def closing_at_exit(loop: Generator) -> Callable[[], Any]:
    """A loop that its caller never finishes is saved and closed by the next `fit`, or while Python can still write."""
    reference = weakref.ref(loop)

    def close() -> None:
        atexit.unregister(close)
        in_child.cancel()
        if open_loop := reference():
            open_loop.close()

    atexit.register(close)
    in_child = multiprocessing.util.Finalize(None, close, exitpriority=100)  # it would wait for the workers first
    return close
