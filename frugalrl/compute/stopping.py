"""Signals and --max-seconds. A handler that only sets a flag cannot tear a step or a file."""

import math
import signal
import threading
import time
from typing import Self

# A closed terminal, and the warnings of Slurm, LSF and Grid Engine. They count as SIGTERM, unless
# nohup ignores them or the program has its own use for them.
_WARNINGS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *_WARNINGS)


class Stopper:
    def __init__(self, max_seconds: float | None) -> None:
        self.signal: int | None = None  # SIGINT or SIGTERM
        self._deadline = time.monotonic() + (max_seconds or math.inf)

    def __enter__(self) -> Self:
        in_main_thread = threading.current_thread() is threading.main_thread()
        self._old_handlers = {
            number: signal.signal(number, self._note)
            for number in (STOP_SIGNALS if in_main_thread else ())
            if number not in _WARNINGS or signal.getsignal(number) == signal.SIG_DFL
        }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._old_handlers.items():
            signal.signal(number, handler)

    def is_told(self) -> bool:
        return self.signal is not None or time.monotonic() >= self._deadline

    def _note(self, number: int, _: object) -> None:
        if number == self.signal == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.signal = signal.SIGTERM if number in _WARNINGS else number
