"""From an error to a message and an exit status."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from frugalrl.compute.interrupts import prompt_exit
from frugalrl.credentials import hidden
from frugalrl.errors import UsageError, explanation

_OF_THE_DISK = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT)


@contextmanager
def exit_statuses() -> Iterator[None]:
    """End the program with a message, in place of a traceback, where the cause is known."""
    try:
        with prompt_exit():
            yield
    except UsageError as error:
        _end(str(error), error, status=2)
    except Exception as error:
        if message := explanation(error):
            _end(message, error, status=1)
        if isinstance(error, OSError) and error.errno in _OF_THE_DISK and error.filename:
            _end(f"cannot use {error.filename}: {error.strerror}", error, status=1)
        raise


def _end(message: str, error: Exception, status: int) -> None:
    lines = [f"error: {message}", *getattr(error, "__notes__", [])]
    print(hidden("\n".join(lines)), file=sys.stderr)
    sys.exit(status)
