"""Makes Ctrl-C end the program where Python alone would lose it, hang or crash."""

import atexit
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

STATUS = 128 + signal.SIGINT
_GRACE_SECONDS = 2  # to close what is open, after a Ctrl-C that does not wait


def guard_imports() -> None:
    """Python drops a KeyboardInterrupt that lands in a collection, and imports are full of them."""
    is_script = hasattr(sys.modules["__main__"], "__file__") and not sys.flags.inspect
    is_free = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if is_script and is_free and _is_importing_for_script(sys._getframe()):
        signal.signal(signal.SIGINT, _on_interrupt)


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
        sys.exit(STATUS)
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
    os._exit(STATUS)


def _on_interrupt(number: int, frame: FrameType | None) -> None:
    if _is_importing_for_script(frame):
        _exit_now()
    signal.default_int_handler(number, frame)


def _is_importing_for_script(frame: FrameType | None) -> bool:
    """Whether this is within an import by the script's top level, which has no work to lose."""
    outermost = [each for each, _ in traceback.walk_stack(frame)][::-1]
    names = [each.f_globals.get("__name__") for each in outermost]
    if "__main__" not in names:
        return False
    return names[names.index("__main__") + 1 :][:1] in (["importlib._bootstrap"], ["frugalrl"])
