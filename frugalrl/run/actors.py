"""What a script's loop collects from: its actor in this process, or many of them on Ray."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from frugalrl import flags
from frugalrl.envs import Envs, Episode
from frugalrl.envs.wrappers import Statistics
from frugalrl.logs.timing import timed
from frugalrl.run.algorithm import MakeEnvs, build_envs

InitActor = Callable[[Any, Envs], Any]  # (args, envs)
Collect = Callable[[Any, Envs, Any, Any, int], Any]  # (args, envs, model, actor, step)
CountSteps = Callable[[int, list[Episode], int], None]  # steps, games, steps that earn no updates


class Player:
    """One actor with its environments."""

    def __init__(self, args: Any, envs: Envs, init_actor: InitActor, collect: Collect) -> None:
        self._args, self._envs, self._collect = args, envs, collect
        self.actor = init_actor(args, envs)
        self._tally = envs.start_tally()

    def statistics(self) -> Statistics:
        return self._envs.statistics()

    def play(self, model: Any, step: int) -> tuple[Any, int, list[Episode]]:
        """What the script's `collect` returns, the steps that it took, and the games that ended."""
        with timed("acting"):
            steps = self._collect(self._args, self._envs, model, self.actor, step)
        return steps, *self._tally.take()


@dataclasses.dataclass(frozen=True)
class PlayerRecipe:
    """Builds a `Player` on a Ray node."""

    make_envs: MakeEnvs
    init_actor: InitActor
    collect: Collect
    spread: Mapping[str, float]
    statistics: Statistics  # that the wrappers start from

    def __call__(self, args: Any, rank: float) -> Player:
        """`rank` goes from 0 for the first actor to 1 for the last."""
        own = {
            name: min(getattr(args, name) * factor**rank, flags.highest_value(args, name))
            for name, factor in self.spread.items()
        }
        args = dataclasses.replace(args, **own)
        envs = build_envs(self.make_envs, args, args.num_envs, args.seed)
        envs.set_statistics(self.statistics)
        return Player(args, envs, self.init_actor, self.collect)


class LocalActors:
    def __init__(self, player: Player, step: Callable[[], int], count: CountSteps) -> None:
        self._player, self._step, self._count = player, step, count

    def collect(self, model: Any) -> Any:
        steps, count, episodes = self._player.play(model, self._step())
        self._count(count, episodes, 0)
        return steps


class RayActors:
    def __init__(
        self, start_fleet: Callable[[Any], Any], is_told: Callable[[], bool], count: CountSteps
    ) -> None:
        self._start_fleet, self._is_told, self._count = start_fleet, is_told, count
        self._fleet: Any = None

    def collect(self, model: Any) -> Any:
        """Compressed steps, which only a replay can open. None arrive once the run must stop."""
        self._fleet = self._fleet or self._start_fleet(model)
        arrivals = self._fleet.collect(model, self._is_told)
        self._count(arrivals.steps, arrivals.episodes, arrivals.unpaid_steps)
        return arrivals
