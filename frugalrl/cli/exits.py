"""From an error to a message and an exit status."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from frugalrl.errors import UsageError, explanation


@contextmanager
def exit_statuses() -> Iterator[None]:
    """End the program with a message, in place of a traceback, where the cause is known."""
    try:
        yield
    except UsageError as error:
        print(f"error: {error}", *getattr(error, "__notes__", []), sep="\n", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if explanation(error) is None:
            raise
        notes = getattr(error, "__notes__", [])
        print(f"error: {explanation(error)}", *notes, sep="\n", file=sys.stderr)
        sys.exit(1)
