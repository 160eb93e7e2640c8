"""Finds the newest state when a script leaves its loop in the middle of a round."""

from types import FrameType
from typing import Any


class StateVariable:
    """The variable that a script passes to `keep_going`.

    After a `break`, the state that the run last saw is a round old, and the update has taken its
    memory. The script has no further call in which to hand the new one over, so it is read here.
    """

    def __init__(self, frame: FrameType, state: Any) -> None:
        names = [name for name, value in frame.f_locals.items() if value is state]
        self._frame = frame
        self._name = "state" if "state" in names else next(iter(names), None)

    def newest(self, last_seen: Any) -> Any:
        value = self._frame.f_locals.get(self._name) if self._name else None
        return value if type(value) is type(last_seen) else last_seen
