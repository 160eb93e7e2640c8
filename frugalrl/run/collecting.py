"""Rounds of collection, as a script's loop sees them whether they are played here or on Ray."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from frugalrl.envs import Episode, Step

MakeActor = Callable[[Any, Any, Any], Any]  # from args, a stand-in for the run, and a model


class Round(NamedTuple):
    """What `Run.record` needs to know of steps that are in the replay already."""

    steps: int
    episodes: list[Episode]
    unpaid_steps: int = 0  # those of `steps` that earn no updates

    @classmethod
    def of(cls, taken: Step | list[Step]) -> "Round":
        if not isinstance(taken, list):
            return cls(len(taken.rewards), taken.episodes)
        episodes = [episode for step in taken for episode in step.episodes]
        return cls(sum(len(step.rewards) for step in taken), episodes)


class Actors(Protocol):
    def collect(self, model: Any) -> Round:
        """Add one step of `num_envs` environments to the replay. Call it once a round."""


class LocalActor:
    def __init__(self, actor: Any, replay: Any, run: Any) -> None:
        self._actor, self._replay, self._run = actor, replay, run

    def collect(self, model: Any) -> Round:
        new = self._actor.collect(model, self._run.step)
        with self._run.timed("replay"):
            self._replay.add(*new[:6])
        return Round(len(new.rewards), new.episodes)
