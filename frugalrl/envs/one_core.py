"""Keeps the thread of a lone environment on the core of the thread that waits for it.

The two only ever take turns. Left to the scheduler each gets a core that idles half of the time,
and waking an idle core takes longer than a MuJoCo step, above all in a virtual machine.
"""

import ctypes
import os
import threading
from contextlib import suppress


def native_threads() -> set[int]:
    """The ids of this process's threads that Python did not start."""
    own = {thread.native_id for thread in threading.enumerate()}
    return {int(name) for name in os.listdir("/proc/self/task") if int(name) not in own}


class SharedCore:
    """For Linux. The caller is held only for a step, so runs side by side still spread out."""

    def __init__(self, workers: set[int]) -> None:
        self._workers, self._core = workers, -1
        self._current_core = ctypes.PyDLL(None).sched_getcpu

    def __enter__(self) -> None:
        self._allowed, core = os.sched_getaffinity(0), self._current_core()
        with suppress(OSError):  # a sandbox may forbid it, which only costs time
            if core != self._core:
                for worker in self._workers:
                    os.sched_setaffinity(worker, [core])
                self._core = core
            os.sched_setaffinity(0, [core])

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            os.sched_setaffinity(0, self._allowed)
