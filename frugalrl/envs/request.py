"""What was asked of `make_envs`, and what a backend hands over."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from frugalrl.credentials import hidden
from frugalrl.errors import UsageError

ActionKind = Literal["discrete", "choices", "continuous", "either"]
Channels = Literal["auto", "first", "last"]


class Playing(NamedTuple):
    """What environments need to play a trained model."""

    statistics: dict[str, np.ndarray]  # of the wrappers in training, which stay frozen
    step_limit: int | None = None  # for episodes that might never end


@dataclass(frozen=True, kw_only=True)
class Request:
    """The keywords of `make_envs`, checked and parsed."""

    env_id: str
    actions: ActionKind | None
    time_limit: int | None
    episodic_life: bool
    render: bool
    frame_size: tuple[int, int] | None
    frame_stack: int | None
    kwargs: dict[str, Any]
    wrappers: tuple[str, ...]
    processes: int
    log_info: tuple[str, ...]
    structured: bool
    channels: Channels
    grids: tuple[str, ...] | None
    playing: Playing | None

    def misfit(self, need: str) -> UsageError:
        return UsageError(f"--env-id {self.env_id}: this script needs {need}")

    def describe_changes(self) -> str:
        """For the end of a protocol."""
        kwargs = " ".join(hidden(f"{key}={value!r}") for key, value in self.kwargs.items())
        changes = {"with": kwargs, "wrapped in": ", ".join(self.wrappers)}
        return "".join(f"; {words} {change}" for words, change in changes.items() if change)


class RawObs(NamedTuple):
    """An observation of each environment, as its space describes it."""

    arrays: list[np.ndarray]  # a batch for each part of the space
    masks: Any  # a row for each environment, None for one that gave none; or None for no masks


class Outcome(NamedTuple):
    """What a backend reports of one step."""

    last: RawObs
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    game_over: np.ndarray
    after_resets: RawObs  # `last` itself if there was no reset
    # Where a wrapper counts the score: that of each game that ended, or None if it goes on.
    scores: Mapping[int, float | None] = {}
    infos: list[dict[str, Any]] | None = None
