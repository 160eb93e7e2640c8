"""Signals and --max-seconds. A handler that only sets a flag cannot tear a step or a file."""

import atexit
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

# A closed terminal, and the warnings of Slurm, LSF and Grid Engine. They count as SIGTERM, unless
# nohup ignores them or the program has its own use for them.
_WARNINGS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *_WARNINGS)
PATIENCE_SECONDS = 10  # with an environment, after a signal; Slurm kills after 30

_signalled_at = math.inf
_calls = threading.local()  # `current` is the Abandonable that a thread is in


class Stopper:
    def __init__(self, max_seconds: float | None) -> None:
        self.signal: int | None = None  # SIGINT or SIGTERM
        self.has_progressed = False  # until then there is no deadline, or a run might never end
        self._max_seconds = max_seconds or math.inf
        self._deadline = time.monotonic() + self._max_seconds

    def __enter__(self) -> Self:
        in_main_thread = threading.current_thread() is threading.main_thread()
        self._old_handlers = {
            number: signal.signal(number, self._note)
            for number in (STOP_SIGNALS if in_main_thread else ())
            if number not in _WARNINGS or signal.getsignal(number) == signal.SIG_DFL
        }
        return self

    def __exit__(self, *_: object) -> None:
        global _signalled_at
        if self.signal is not None:
            signal.setitimer(signal.ITIMER_REAL, 0)
            _signalled_at = math.inf
        for number, handler in self._old_handlers.items():
            signal.signal(number, handler)

    def start_training(self) -> None:
        """If the start alone took all the time, training gets that time anew."""
        if time.monotonic() >= self._deadline:
            self._deadline = time.monotonic() + self._max_seconds

    def is_told(self) -> bool:
        is_late = self.has_progressed and time.monotonic() >= self._deadline
        return self.signal is not None or is_late

    def _note(self, number: int, _: object) -> None:
        global _signalled_at
        if number == self.signal == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        if self.signal is None:
            _signalled_at = time.monotonic()
            self._old_handlers[signal.SIGALRM] = signal.signal(signal.SIGALRM, _abandon_if_overdue)
            signal.setitimer(signal.ITIMER_REAL, PATIENCE_SECONDS, 0.5)
        self.signal = signal.SIGTERM if number in _WARNINGS else number


class Abandonable:
    """If the main thread hangs in this block while the run should stop, it gets this error."""

    def __init__(self, error: Callable[[], Exception]) -> None:
        self.error = error

    def __enter__(self) -> None:
        self.since, _calls.current = time.monotonic(), self

    def __exit__(self, *_: object) -> None:
        _calls.current = None


def is_overdue(since: float) -> bool:
    """Whether a call that began then has kept a signal waiting for too long."""
    return time.monotonic() - max(since, _signalled_at) >= PATIENCE_SECONDS


def _abandon_if_overdue(*_: Any) -> None:
    if (call := getattr(_calls, "current", None)) and is_overdue(call.since):
        raise call.error()


# A second Ctrl-C ends the program, where Python alone might hang or crash.

_INTERRUPTED = 128 + signal.SIGINT
_GRACE_SECONDS = 2  # to close what is open, after a Ctrl-C that does not wait


@contextmanager
def prompt_exit() -> Iterator[None]:
    """Ends the program soon after a second Ctrl-C, even if the main thread is stuck in C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    threading.Thread(target=_watch, args=[reading], daemon=True).start()
    before = signal.set_wakeup_fd(writing)
    try:
        yield
    except KeyboardInterrupt:
        # Python's own shutdown would wait for a hung thread, and crash under a compiling one.
        atexit.register(_exit_now)
        threading.Thread(target=_exit_soon, daemon=True).start()
        sys.exit(_INTERRUPTED)
    finally:
        signal.set_wakeup_fd(before)
        os.close(writing)


def _watch(descriptor: int) -> None:
    """Python writes the number of each signal here as it arrives."""
    interrupts = 0
    with open(descriptor, "rb", buffering=0) as signals:
        while number := signals.read(1):
            interrupts += number[0] == signal.SIGINT
            if interrupts == 2:
                _exit_soon()


def _exit_soon() -> None:
    time.sleep(_GRACE_SECONDS)
    _exit_now()


def _exit_now() -> None:
    with suppress(Exception):
        if os.isatty(1):
            os.write(1, b"\x1b[?25h")  # the cursor, which the progress bar hides
        if threading.current_thread() is threading.main_thread():  # another may wait for ever
            sys.stdout.flush()
    os._exit(_INTERRUPTED)
