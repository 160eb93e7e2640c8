"""Finds the newest state when a script leaves its loop in the middle of a round."""

import inspect
from types import FrameType
from typing import Any


class StateVariable:
    """The variable that a script last passed to `keep_going`.

    After a `break`, the state that the run last saw is a round old, and the update has taken its
    memory. The script has no further call in which to hand the new one over, so it is read here.
    """

    def __init__(self) -> None:
        self._frame: FrameType | None = None
        self._name: str | None = None

    def follow(self, frame: FrameType, state: Any) -> None:
        if frame is self._frame:
            return
        variables = frame.f_locals
        names = [name for name, value in variables.items() if value is state]
        self._frame = frame
        self._name = "state" if "state" in names else next(iter(names), None)
        if isinstance(variables, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            variables.clear()  # before Python 3.13 a copy, which would keep this state in memory

    def newest(self, last_seen: Any) -> Any:
        value = self._frame.f_locals.get(self._name) if self._frame and self._name else None
        return value if type(value) is type(last_seen) else last_seen
