"""Warnings, and failures that end the program with a message in place of a traceback."""

import errno
import sys
import traceback
from typing import TypeVar

from frugalrl.credentials import hidden

ErrorT = TypeVar("ErrorT", bound=BaseException)
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class UsageError(Exception):
    """Bad input. The message names the flag or file; the program prints it and exits with 2."""


def warn(message: str) -> None:
    print(f"warning: {hidden(message)}", file=sys.stderr, flush=True)


def explain(error: ErrorT, message: str) -> ErrorT:
    """Give `main` a message to print before it exits with 1. Callers still catch the same type."""
    vars(error)["frugalrl_explanation"] = message
    return error


def explanation(error: BaseException) -> str | None:
    return vars(error).get("frugalrl_explanation")


def is_good_exit(error: BaseException | None) -> bool:
    """Whether it is a script's own `sys.exit()`."""
    return isinstance(error, SystemExit) and not error.code


def not_finite(message: str) -> FloatingPointError:
    return explain(FloatingPointError(message), message)


class blaming:
    """Explain whatever the user's code raises in this block, with the line that raised it."""

    def __init__(self, culprit: str) -> None:
        self._culprit = culprit

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if not isinstance(error, Exception) or isinstance(error, UsageError):
            return
        if explanation(error) is None:
            place = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"
            explain(error, f"{self._culprit} raised {cause}")
