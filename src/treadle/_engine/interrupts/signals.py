"""Signal handling: saving a checkpoint and ending the run on Ctrl-C, SIGTERM or SIGUSR1, as at a preemption.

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
from treadle._logging.stacks import frames_of
from treadle._output import set_exit_is_urgent
from treadle._watchdog import Watchdog, call_with_timeout, is_in_engine

_GRACE_SECONDS = 10.0
"""How long a step may stand still after a signal, unless the run has been seen to be slower than that."""
_SHORT_GRACE_SECONDS = 2.0
"""The same where waiting is unlikely to gain anything."""
_SECONDS_TO_RESPOND = 2.0
"""How long the main thread gets to run the handler, before it counts as stuck in native code."""
_SECONDS_TO_CLEAN_UP = 6.0
"""How long it then gets to leave the session, before the process is ended."""
_ECHO_SECONDS_ALONE = 0.5
_ECHO_SECONDS_IN_A_JOB = 2.0
"""The same signal again within this time is no second one: `timeout` and `torchrun` pass on what all have got."""
_POLL_SECONDS = 0.05
_SIGHUP = getattr(signal, "SIGHUP", None)


class _BatchWaitAborted(BaseException):
    """Raised in the wait for a training batch."""


class SignalHandler:
    """Handles the stop signals while it is entered.

    Three threads take part. The main thread runs `_handle`, but only once it is back in Python. The listener's thread
    runs `_on_arrival` at once. That starts the shutdown thread, which runs `_supervise_shutdown`.

    Args:
        watchdog: Knows where the loop is, and for how long it has stood still.
        is_single_process: Whether the job has one process. Only then can it be saved while it waits for a batch.
        save: Writes a checkpoint and waits for it.
        record_end: Puts a reason into `run.json`, just before the process is ended by force.
    """

    def __init__(
        self,
        watchdog: Watchdog,
        *,
        is_single_process: bool,
        save: Callable[[], None],
        record_end: Callable[[str], None],
    ) -> None:
        self.received = 0
        """The number of the first signal, or 0."""
        self.reason: str | None = None
        """Why the run was left, if that was not at its save point."""
        self._watchdog = watchdog
        self._is_single_process = is_single_process
        self._save = save
        self._record_end = record_end
        self._pid = os.getpid()
        self._previous_handlers: dict[int, Any] = {}

        # The first signal, as the main thread and the listener's thread have seen it.
        self._first_handled = 0
        self._first_arrived = 0
        self._first_arrival_time = 0.0
        self._is_repeated = False

        # What the main thread is doing.
        self._is_leaving = False
        self._awaits_batch = False
        self._has_trained = False

        # How the shutdown thread makes the main thread raise: it sets the error, and sends the signal again.
        self._own_signals_in_flight = 0
        self._error_to_raise: BaseException | None = None
        self._raised = threading.Event()

        self._save_lock = threading.Lock()
        self._closed = threading.Event()

    def __enter__(self) -> "SignalHandler":
        if threading.current_thread() is not threading.main_thread():  # Python delivers signals to no other
            return self
        for number in STOP_SIGNALS:
            handler = signal.getsignal(number)
            if handler == signal.SIG_IGN:
                continue
            if number == _SIGHUP and handler != signal.SIG_DFL:  # the user's own handler stays
                continue
            # A run outlasts its terminal. But `torchrun` passes SIGHUP on and then kills, so there it must save.
            is_ignored = number == _SIGHUP and "TORCHELASTIC_RUN_ID" not in os.environ
            self._previous_handlers[number] = signal.signal(number, signal.SIG_IGN if is_ignored else self._handle)
        signal_listener.subscribe(self._on_arrival)
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        set_exit_is_urgent(bool(self.received))
        signal_listener.unsubscribe(self._on_arrival)
        if threading.current_thread() is threading.main_thread():
            for number in self._previous_handlers:
                self._restore_handler(number)

    def next_batch(self, batches: Iterator[Batch]) -> Batch:
        """Return the next batch, or save and exit if a signal ends the wait for it.

        While the loop waits here its state is that of the last save point, so a single process can still be saved.
        """
        self._watchdog.heartbeat("loading")
        try:
            self._awaits_batch = self._is_single_process
            batch = next(batches)
            self._awaits_batch = False
        except (_BatchWaitAborted, Exception):
            # A signal to the process group also ends a program that the data set runs, and so fails its sample.
            if not (self.received and self._is_single_process):
                raise
            self._awaits_batch = False
            self._watchdog.has_reported = False  # or it would say that the run goes on
            self._watchdog.heartbeat("saving")
            self._save_without_batch()
            raise exception_for_signal(self.received) from None
        finally:
            self._awaits_batch = False
        self._has_trained = True
        self._watchdog.heartbeat("step")
        return batch

    def _save_without_batch(self) -> None:
        """Save during the wait for a batch. The main thread and the shutdown thread may both try, and one does it."""
        with self._save_lock:
            if self.reason:
                return
            if self._has_trained:
                self._save()
            self.reason = signal.Signals(self.received).name
            self._watchdog.say(f"Interrupted ({self.reason}) in the wait for a batch. Every finished step is saved.")

    def _restore_handler(self, number: int) -> None:
        handler = self._previous_handlers[number]
        signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        """Note a signal, and raise if it is the second or the shutdown thread asks. It runs in the main thread."""
        is_forked = os.getpid() != self._pid
        # A pool ends its forked processes with SIGTERM. And a second open loop may put back a closed one's handler.
        if self._closed.is_set() or (is_forked and number == signal.SIGTERM):
            self._restore_handler(number)
            signal.raise_signal(number)
            return
        if is_forked:
            return
        self.received = self.received or number
        is_ctrl_c = number == signal.SIGINT and self._is_single_process
        is_second = self._first_handled and (number != self._first_handled or is_ctrl_c)
        self._first_handled = self._first_handled or number
        error = self._error_to_raise
        self._error_to_raise = None
        if isinstance(error, _BatchWaitAborted) and not self._awaits_batch:  # the batch came after all
            return
        if is_second and not error:
            if is_in_engine(frames_of(frame)):
                self._note_unsaved("a second signal came")
            error = exception_for_signal(self.received)
        if error:
            self._is_leaving = not isinstance(error, _BatchWaitAborted)
            self._raised.set()
            dismiss_workers(only_busy=True)  # torch would wait five seconds for each
            raise error

    def _on_arrival(self, number: int) -> None:
        """Start the shutdown thread at the first signal, and note a second. It runs in the listener's thread."""
        if signal.getsignal(number) != self._handle:
            return
        if not self._first_arrived:
            self._first_arrived = number
            self._first_arrival_time = time.monotonic()
            self.received = self.received or number
            threading.Thread(target=self._supervise_shutdown, name="treadle-shutdown", daemon=True).start()
        elif self._own_signals_in_flight and number == self._first_arrived:
            self._own_signals_in_flight -= 1
        else:
            echo_seconds = _ECHO_SECONDS_ALONE if self._is_single_process else _ECHO_SECONDS_IN_A_JOB
            is_echo = number == self._first_arrived and time.monotonic() - self._first_arrival_time <= echo_seconds
            if not is_echo:
                self._is_repeated = True

    def _supervise_shutdown(self) -> None:
        """Wait for the loop to end by itself. Step in if it stands still, or if a second signal comes."""
        while not self._closed.wait(_POLL_SECONDS):
            since_signal = time.monotonic() - self._first_arrival_time
            stalled_seconds = self._watchdog.stalled_seconds
            if self._is_repeated or self._is_leaving:
                self._leave_unsaved("a second signal came")
                return
            if self._awaits_batch:
                if stalled_seconds >= _SHORT_GRACE_SECONDS:
                    self._leave_saved()
                    self._closed.wait(_SECONDS_TO_RESPOND)  # or the next interruption would cut the cleaning up short
                continue
            has_little_to_gain = self._watchdog.has_reported or self._watchdog.is_sampling_content()
            grace = _SHORT_GRACE_SECONDS if has_little_to_gain else _GRACE_SECONDS
            if since_signal >= grace and stalled_seconds >= self._watchdog.stall_threshold(grace):
                if not self._watchdog.has_reported:
                    self._watchdog.report()
                self._leave_unsaved("the run stands still")
                return

    def _leave_saved(self) -> None:
        """Give up the wait for a batch, and end the run with a checkpoint."""
        if not self._watchdog.has_reported and self._watchdog.stalled_seconds >= self._watchdog.stall_threshold(0):
            self._watchdog.report()
        if self._raise_in_main_thread(_BatchWaitAborted()) or not self._awaits_batch or _is_interactive(self.received):
            return
        # The main thread is in native code. Should it wake, its handler raises, and it waits for this save.
        call_with_timeout(self._save_without_batch, seconds=self._watchdog.seconds_to_write + _GRACE_SECONDS)
        if self._save_lock.locked() or not self.reason:
            self._note_unsaved("the run stands still")
        self._exit_now()

    def _leave_unsaved(self, cause: str) -> None:
        """End the run without a checkpoint: by an exception in the main thread if possible, or else by force."""
        # Otherwise it is in the body of the caller's loop, and leaving that saves the run.
        is_in_engine_code = self._watchdog.is_in_engine_code()
        if is_in_engine_code:
            self._note_unsaved(cause)
        is_leaving = self._is_leaving or self._raise_in_main_thread(exception_for_signal(self.received))
        if is_leaving and (not is_in_engine_code or self._closed.wait(_SECONDS_TO_CLEAN_UP)):
            return
        if not self._closed.is_set() and not _is_interactive(self.received):
            self._note_unsaved(cause)
            self._exit_now()

    def _note_unsaved(self, cause: str) -> None:
        if not self.reason:
            name = signal.Signals(self.received).name
            self.reason = f"{name}, without a save, as {cause}"
            self._watchdog.say(f"Interrupted ({name}) without a save, as {cause}. It resumes from its last checkpoint.")

    def _raise_in_main_thread(self, error: BaseException) -> bool:
        """Have the handler raise `error` in the main thread. Return whether it did so in time."""
        if self._closed.is_set():
            return True
        self._raised.clear()
        self._error_to_raise = error
        self._own_signals_in_flight += 1
        if hasattr(signal, "pthread_kill"):  # which also ends a wait in a system call
            signal.pthread_kill(threading.main_thread().ident or 0, self._first_arrived)
        else:
            signal.raise_signal(self._first_arrived)
        return self._raised.wait(_SECONDS_TO_RESPOND)

    def _exit_now(self) -> None:
        call_with_timeout(lambda: self._record_end(self.reason or ""), seconds=_SECONDS_TO_RESPOND)
        os._exit(128 + self.received)


def _is_interactive(number: int) -> bool:
    """Return whether this is Ctrl-C at a prompt or in a notebook, which must not end the user's interpreter."""
    return number == signal.SIGINT and (hasattr(sys, "ps1") or "ipykernel" in sys.modules)


def exception_for_signal(number: int) -> BaseException:
    """Return the exception that ends the program as this signal would have."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def close_at_exit(loop: Generator) -> Callable[[], None]:
    """Save and close a loop that its caller never finishes, at exit while Python can still write.

    Return a function that does so at once, for the next `fit`.
    """
    reference = weakref.ref(loop)

    def close() -> None:
        atexit.unregister(close)
        child_finalizer.cancel()
        if open_loop := reference():
            open_loop.close()

    atexit.register(close)
    # A child process of `multiprocessing` would wait for the loader's workers first.
    child_finalizer = multiprocessing.util.Finalize(None, close, exitpriority=100)
    return close
