"""What a step of the environments gives back."""

import functools
from collections import namedtuple
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike


class _Game(NamedTuple):
    env: int
    score: float  # of the whole game, over all lives, unclipped
    length: int


class Episode(_Game):
    """Unpacks and compares as (env, score, length)."""

    numbers: dict[str, float]  # "success" and the keys of `log_info`, where the info has them

    def __new__(
        cls, env: int, score: float, length: int, numbers: dict[str, float] | None = None
    ) -> Self:
        episode = super().__new__(cls, env, score, length)
        episode.numbers = numbers or {}
        return episode

    def _replace(self, **changes: Any) -> Self:
        fields: dict[str, Any] = self._asdict() | {"numbers": self.numbers} | changes
        return type(self)(**fields)


class _Transitions(NamedTuple):
    obs: Any  # an array, or a dict of them
    actions: np.ndarray
    rewards: np.ndarray  # unclipped
    next_obs: Any  # at an episode's end, its true last observation
    terminated: np.ndarray  # with episodic life, a lost life too
    truncated: np.ndarray
    episodes: list[Episode]  # the games that ended on this step


class Step(_Transitions):
    """One transition of each environment."""

    infos: list[dict[str, Any]] | None = None  # for hindsight replay; it is no field

    def _replace(self, **changes: Any) -> Self:
        return self._with_infos(type(self)(**self._asdict() | changes))

    def _with_infos(self, step: Any) -> Any:
        step.infos = self.infos
        return step

    def with_columns(self, **columns: ArrayLike) -> "Step":
        """This step with more fields, each with a row for each environment, for the replay."""
        fields = self._asdict() | columns
        return self._with_infos(_wider_step(tuple(fields))(**fields))


@functools.cache
def _wider_step(fields: tuple[str, ...]) -> Any:
    shared = {name: vars(Step)[name] for name in ("_replace", "_with_infos", "with_columns")}
    return type("Step", (namedtuple("Step", fields),), {"infos": None, **shared})


class Tally:
    """Counts the steps of some environments, whatever a script does with them."""

    def __init__(self) -> None:
        self.steps = 0
        self.episodes: list[Episode] = []

    def take(self) -> tuple[int, list[Episode]]:
        """The steps and the finished games since the last call."""
        taken, self.steps, self.episodes = (self.steps, self.episodes), 0, []
        return taken
