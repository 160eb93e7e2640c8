"""The driver's side of a run's Ray actors: their chunks, their weights and their replacement.

Each actor has one chunk in hand at a time, and gets its next task when the learner takes that one.
So the faster side waits, and nothing queues up. The script's loop sees a chunk a step at a time.
"""

import itertools
import pickle
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import jax

from frugalrl.cluster import acting, connecting, shipping
from frugalrl.envs import Episode
from frugalrl.envs.base import hashed_seeds
from frugalrl.errors import UsageError, explain, warn
from frugalrl.flags import ActorArgs
from frugalrl.logs.terminal import say
from frugalrl.logs.timing import timed
from frugalrl.storage import config
from frugalrl.storage.progress import Progress

_POLL_SECONDS = 0.1
_START_SECONDS = 120  # on top of --actor-timeout, for imports, environments and compilation
_MOST_FALSE_STARTS = 5


def connected(args: Any, num_envs: int, capacity: float) -> AbstractContextManager[None]:
    """The connection that a `Fleet` needs."""
    rows = args.chunk_steps * num_envs
    if rows > capacity:
        raise UsageError(f"--chunk-steps times --num-envs is {rows}, more than --buffer-size")
    connecting.check_local_cpus(args.ray_address, args.num_actors, args.actor_cpus)
    code = shipping.own_code(config.script_of(args)) | shipping.named_files(args.ray_files)
    return connecting.connected(args.ray_address, args.ray_timeout, code)


@dataclass
class Arrivals:
    """What a round brings from the actors. A chunk comes whole, in the first of its rounds."""

    steps: int = 0
    episodes: list[Episode] = field(default_factory=list)
    unpaid_steps: int = 0  # those of `steps` that earn no updates
    chunks: list[tuple[Any, int]] = field(default_factory=list)  # each with its source

    def add_to(self, replay: Any) -> None:
        for chunk, source in self.chunks:
            replay.add_chunk(chunk, source)

    def __getattr__(self, name: str) -> Any:
        message = f"steps from Ray's actors arrive compressed, and have no `{name}`. "
        message += "Read or change them in `collect`, or once they are sampled."
        raise explain(AttributeError(message), message)


@dataclass(eq=False)
class _Member:
    """One process. Its replacement has new streams in the replay, so no window spans the two."""

    index: int
    number: int
    handle: Any
    false_starts: int  # processes in a row before this one that delivered nothing
    node: str | None = None  # once Ray has found it a CPU
    deadline: float = float("inf")
    version: int | None = None  # of its weights, in updates
    has_delivered: bool = False


class Fleet:
    def __init__(
        self,
        args: Any,
        progress: Progress,
        num_envs: int,
        make_player: acting.MakePlayer,
        pack: Any,
        model: Any,
    ) -> None:
        self._args: ActorArgs = args
        self._ray, self._progress = connecting.ray_module(), progress
        self._num_envs = num_envs
        self.on_statistics: Callable[[Any], None] = lambda statistics: None
        setup = acting.Setup(args, make_player, pack, model, num_envs)
        self._setup = self._ray.put(acting.serialized(setup))
        self._collector = self._ray.remote(acting.Collector).options(
            num_cpus=args.actor_cpus, scheduling_strategy="SPREAD"
        )
        self._version = self._weight_bytes = -1
        self._publish(model)

        self._calls: dict[Any, _Member] = {}  # that have not been answered
        self._arrived: deque[tuple[_Member, acting.Delivery]] = deque()
        self._rounds_in = self._rounds_out = 0  # added to the replay; given to the script
        self._episodes: deque[tuple[int, Episode]] = deque()  # each with its round
        self._sums: Counter[str] = Counter()
        self._replaced, self._numbers = 0, itertools.count()
        self._members = [self._launch(index, 0) for index in range(args.num_actors)]
        self._placing_ends: float | None = time.monotonic() + args.ray_timeout

    def _wait(self, is_told_to_stop: Callable[[], bool]) -> bool:
        """Until `collect` has a round to give. False if the run is to stop first."""
        with timed("actors"):
            while self._placing_ends or not (self._arrived or self._rounds_in > self._rounds_out):
                if is_told_to_stop():
                    return False
                self._listen(_POLL_SECONDS)
        return True

    def collect(self, model: Any, is_told_to_stop: Callable[[], bool]) -> Arrivals:
        if not self._wait(is_told_to_stop):
            return Arrivals()
        args, rounds, chunks = self._args, 1, []
        if args.free_actors or self._rounds_in == self._rounds_out:
            with timed("transfer"):
                self._listen(0)
                for _ in range(len(self._arrived) if args.free_actors else 1):
                    member, delivery = self._arrived.popleft()
                    self._take(member, delivery, model)
                    chunks.append((delivery.chunk, member.number))
        if args.free_actors:  # the learner may lag by a chunk of each actor, and skips the rest
            ahead = self._rounds_in - self._rounds_out - args.num_actors * args.chunk_steps
            left = (args.total_timesteps - self._progress.step) // self._num_envs
            rounds = max(min(ahead, left), 1)
        self._rounds_out += rounds
        episodes = []
        while self._episodes and self._episodes[0][0] < self._rounds_out:
            episodes.append(self._episodes.popleft()[1])
        return Arrivals(rounds * self._num_envs, episodes, (rounds - 1) * self._num_envs, chunks)

    def take_metrics(self) -> dict[str, float]:
        """Means since the last call."""
        running = sum(member.has_delivered for member in self._members)
        row: dict[str, float] = {"actors/running": running, "actors/replaced": self._replaced}
        if chunks := self._sums["chunks"]:
            sums, self._sums = self._sums, Counter()
            steps = chunks * self._args.chunk_steps * self._num_envs
            row |= {
                "actors/policy_lag": sums["lag"] / chunks,
                "actors/waiting": sums["idle"] / (sums["idle"] + sums["busy"]),
                "actors/chunk_bytes_per_step": sums["chunk_bytes"] / steps,
                "actors/weight_bytes_per_step": sums["weight_bytes"] / steps,
            }
        return row

    def _take(self, member: _Member, delivery: acting.Delivery, model: Any) -> None:
        assert member.version is not None
        lag = self._progress.updates - member.version
        self._count(chunks=1, lag=lag, busy=delivery.busy_seconds, idle=delivery.idle_seconds)
        self._episodes.extend((self._rounds_in + at, episode) for at, episode in delivery.episodes)
        self._rounds_in += self._args.chunk_steps
        self.on_statistics(delivery.statistics)
        self._publish(model)
        self._ask(member)

    def _publish(self, model: Any) -> None:
        if self._version != self._progress.updates:
            leaves = jax.device_get(jax.tree.leaves(model))
            self._version, self._weights = self._progress.updates, self._ray.put(leaves)
            self._weight_bytes = sum(getattr(leaf, "nbytes", 8) for leaf in leaves)

    def _ask(self, member: _Member) -> None:
        weights = None if member.version == self._version else self._weights
        self._count(weight_bytes=0 if weights is None else self._weight_bytes)
        # For the script's schedules, the step at which the learner will come to this chunk.
        others = len(self._calls) + len(self._arrived)
        rounds = self._rounds_in - self._rounds_out + others * self._args.chunk_steps
        call = member.handle.play.remote(weights, self._progress.step + rounds * self._num_envs)
        allowed = self._args.actor_timeout + _START_SECONDS * (not member.has_delivered)
        member.version, member.deadline = self._version, time.monotonic() + allowed
        self._calls[call] = member

    def _listen(self, seconds: float) -> None:
        now, calls = time.monotonic(), list(self._calls)
        if seconds:
            self._ray.wait(calls, timeout=seconds) if calls else time.sleep(seconds)
        answered, silent = self._ray.wait(calls, num_returns=len(calls), timeout=0)
        for call in answered:
            self._receive(self._calls.pop(call), call)
        for call in [call for call in silent if now > self._calls[call].deadline]:
            self._replace(self._calls.pop(call), "did not answer in time (--actor-timeout)")
        if self._placing_ends:
            self._check_placing(now > self._placing_ends)

    def _receive(self, member: _Member, call: Any) -> None:
        errors = self._ray.exceptions
        try:
            answer = self._ray.get(call, timeout=self._args.actor_timeout)
        except errors.RayTaskError as error:
            if not isinstance(error.cause, errors.RayError):  # the script's own
                raise explain(error, f"actor {member.index} failed:\n{error}") from None
            return self._replace(member, f"was lost ({type(error.cause).__name__})")
        except errors.RayError as error:
            return self._replace(member, f"was lost ({type(error).__name__})", str(error))
        if member.node is None:
            member.node = answer
            say(f"Actor {member.index} starts on {member.node}.")
            return self._ask(member)
        self._count(chunk_bytes=len(answer))
        if isinstance(delivery := pickle.loads(answer), acting.Failure):
            message = f"actor {member.index} on {member.node}: {delivery.message}"
            raise (
                UsageError(message)
                if delivery.is_bad_input
                else explain(RuntimeError(message), message)
            )
        member.has_delivered = True
        self._arrived.append((member, delivery))

    def _launch(self, index: int, false_starts: int) -> _Member:
        args, number = self._args, next(self._numbers)
        script = config.script_of(args).name if type(args).__module__ == "__main__" else None
        rank = index / max(args.num_actors - 1, 1)
        [seed] = hashed_seeds([args.seed, self._progress.step, number, args.num_actors], 1)
        handle = self._collector.remote(script, self._setup, rank, seed, args.actor_cpus)
        member = self._calls[handle.where.remote()] = _Member(index, number, handle, false_starts)
        return member

    def _replace(self, member: _Member, what: str, details: str = "") -> None:
        self._ray.kill(member.handle)
        false_starts = 0 if member.has_delivered else member.false_starts + 1
        message = f"actor {member.index}{f' on {member.node}' * bool(member.node)} {what}"
        if false_starts >= _MOST_FALSE_STARTS:
            message += f", and {false_starts} in a row have delivered nothing. {details}"
            raise explain(RuntimeError(message), message)
        warn(f"{message} at step {self._progress.step:,}. Another starts when a CPU is free.")
        self._replaced += 1
        self._members[member.index] = self._launch(member.index, false_starts)

    def _check_placing(self, is_late: bool) -> None:
        args, placed = self._args, sum(member.node is not None for member in self._members)
        if placed == args.num_actors:
            self._placing_ends = None
        elif is_late:
            raise UsageError(
                f"--num-actors {args.num_actors} needs {args.num_actors * args.actor_cpus:g} "
                f"CPUs, and only {placed} had started after {args.ray_timeout:g} s: "
                f"{connecting.describe_cluster()}. If nodes are still to come, raise --ray-timeout."
            )

    def _count(self, **amounts: Any) -> None:
        self._sums.update(amounts)
