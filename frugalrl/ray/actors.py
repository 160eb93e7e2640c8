"""A run's Ray actors, which collect and compress chunks of steps while the learner trains.

Each actor has one chunk in hand at a time, and gets its next task when the learner takes that one.
So the faster side waits, and nothing queues up. The script's loop sees a chunk a step at a time.
"""

from __future__ import annotations

import dataclasses
import io
import itertools
import pickle
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from frugalrl import config, devices
from frugalrl.algorithm import build_envs
from frugalrl.args import highest_value
from frugalrl.checkpoint import Progress
from frugalrl.envs.base import Envs, hashed_seeds
from frugalrl.envs.spec import Episode
from frugalrl.envs.wrappers import Statistics
from frugalrl.errors import UsageError, explain, explanation, warn
from frugalrl.ray import connect
from frugalrl.ray.connect import keep_to_own_cores, ray_module
from frugalrl.signals import Stopper
from frugalrl.terminal import say
from frugalrl.timing import timed
from frugalrl.workers import Collect, Collector, CountSteps, InitActor

_POLL_SECONDS = 0.1
_START_SECONDS = 120  # on top of --actor-timeout, for imports, environments and compilation
_MOST_FALSE_STARTS = 5


def connection_for_actors(args: Any, capacity: float) -> AbstractContextManager[None]:
    """The connection that an `ActorPool` needs."""
    rows = args.chunk_steps * args.num_envs
    if rows > capacity:
        raise UsageError(f"--chunk-steps times --num-envs is {rows}, more than --buffer-size")
    connect.check_local_cpus(args.ray_address, args.num_actors, args.actor_cpus)
    code = connect.own_code(config.script_of(args)) | connect.named_files(args.ray_files)
    return connect.connected(args.ray_address, args.ray_timeout, code)


@dataclass
class Arrivals:
    """What an iteration brings from the actors. A chunk comes whole, with its first step."""

    steps: int = 0
    episodes: list[Episode] = field(default_factory=list)
    unpaid_steps: int = 0  # those of `steps` for which no updates are made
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


class ActorPool:
    """What `run.actors` returns with --num-actors. The actors start at the first `collect`."""

    def __init__(
        self,
        args: Any,
        progress: Progress,
        envs: Envs,
        recipe: Recipe,
        new_replay: Callable[[], Any],
        stopper: Stopper,
        count: CountSteps,
    ) -> None:
        """`envs` are never stepped. Their wrappers' statistics stand in for those of the actors."""
        self._args, self._progress, self._envs = args, progress, envs
        self._recipe, self._new_replay = recipe, new_replay
        self._stopper, self._count_steps = stopper, count
        self._num_envs: int = args.num_envs
        self._version = self._weight_bytes = -1
        self._calls: dict[Any, _Member] = {}  # that have not been answered
        self._arrived: deque[tuple[_Member, Delivery]] = deque()
        self._iterations_in = self._iterations_out = 0  # added to the replay; given to the script
        self._episodes: deque[tuple[int, Episode]] = deque()  # each with its iteration
        self._sums: Counter[str] = Counter()
        self._replaced, self._numbers = 0, itertools.count()
        self._members: list[_Member] = []

    def collect(self, model: Any) -> Arrivals:
        """Compressed steps, which only a replay can open. None arrive once the run must stop."""
        if not self._members:
            self._start(model)
        arrivals = self._next_arrivals(model) if self._wait() else Arrivals()
        self._count_steps(arrivals.steps, arrivals.episodes, arrivals.unpaid_steps)
        return arrivals

    def _start(self, model: Any) -> None:
        args, pack = self._args, self._new_replay().packer()
        self._ray = connect.ray_module()
        setup = Setup(args, self._recipe, self._envs.statistics(), pack, model)
        self._setup = self._ray.put(serialized(setup))
        self._remote_actor = self._ray.remote(RemoteActor).options(
            num_cpus=args.actor_cpus, scheduling_strategy="SPREAD"
        )
        self._publish(model)
        self._members = [self._launch(index, 0) for index in range(args.num_actors)]
        self._placing_ends: float | None = time.monotonic() + args.ray_timeout

    def _wait(self) -> bool:
        """Until there is an iteration's steps to give. False if the run is to stop first."""
        with timed("actors"):
            while self._placing_ends or not (
                self._arrived or self._iterations_in > self._iterations_out
            ):
                if self._stopper.is_told():
                    return False
                self._listen(_POLL_SECONDS)
        return True

    def _next_arrivals(self, model: Any) -> Arrivals:
        args, iterations, chunks = self._args, 1, []
        if args.free_actors or self._iterations_in == self._iterations_out:
            with timed("transfer"):
                self._listen(0)
                for _ in range(len(self._arrived) if args.free_actors else 1):
                    member, delivery = self._arrived.popleft()
                    self._take(member, delivery, model)
                    chunks.append((delivery.chunk, member.number))
        if args.free_actors:  # the learner may lag by a chunk of each actor, and skips the rest
            ahead = self._iterations_in - self._iterations_out - args.num_actors * args.chunk_steps
            left = (args.total_timesteps - self._progress.step) // self._num_envs
            iterations = max(min(ahead, left), 1)
        self._iterations_out += iterations
        episodes = []
        while self._episodes and self._episodes[0][0] < self._iterations_out:
            episodes.append(self._episodes.popleft()[1])
        return Arrivals(
            iterations * self._num_envs, episodes, (iterations - 1) * self._num_envs, chunks
        )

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

    def _take(self, member: _Member, delivery: Delivery, model: Any) -> None:
        assert member.version is not None
        lag = self._progress.updates - member.version
        self._count(chunks=1, lag=lag, busy=delivery.busy_seconds, idle=delivery.idle_seconds)
        self._episodes.extend(
            (self._iterations_in + at, episode) for at, episode in delivery.episodes
        )
        self._iterations_in += self._args.chunk_steps
        self._envs.set_statistics(delivery.statistics)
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
        iterations = self._iterations_in - self._iterations_out + others * self._args.chunk_steps
        call = member.handle.collect.remote(
            weights, self._progress.step + iterations * self._num_envs
        )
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
        if isinstance(delivery := pickle.loads(answer), Failure):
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
        handle = self._remote_actor.remote(script, self._setup, rank, seed, args.actor_cpus)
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
                f"{connect.describe_cluster()}. If nodes are still to come, raise --ray-timeout."
            )

    def _count(self, **amounts: Any) -> None:
        self._sums.update(amounts)


# An actor's side


class Recipe(NamedTuple):
    """The script's functions."""

    make_envs: Any
    init_actor: InitActor
    collect: Collect
    spread: Mapping[str, float]


class Setup(NamedTuple):
    args: Any
    recipe: Recipe
    statistics: Statistics  # that the wrappers start from
    pack: Any
    model: Any

    def collector(self, rank: float, seed: int) -> Collector:
        """`rank` goes from 0 for the first actor to 1 for the last."""
        own = {
            name: min(getattr(self.args, name) * factor**rank, highest_value(self.args, name))
            for name, factor in self.recipe.spread.items()
        }
        args = dataclasses.replace(self.args, **own, seed=seed)
        envs = build_envs(self.recipe.make_envs, args, args.num_envs, seed)
        envs.set_statistics(self.statistics)
        return Collector(args, envs, self.recipe.init_actor, self.recipe.collect)


class Delivery(NamedTuple):
    chunk: Any
    episodes: list[tuple[int, Episode]]  # each with the step of the chunk that ended it
    busy_seconds: float
    idle_seconds: float  # since the chunk before
    statistics: dict[str, Any]  # of its environments' wrappers


class Failure(NamedTuple):
    """An error with a known cause, which the driver reports as a local run would."""

    message: str
    is_bad_input: bool


def serialized(setup: Setup) -> bytes:
    """The script's own objects go by name. By value, its pytree classes would lose fields."""
    import __main__

    names = {
        id(value): name
        for name, value in vars(__main__).items()
        if callable(value)
        and hasattr(value, "__qualname__")
        and type(setup.args).__module__ == getattr(value, "__module__", None) == "__main__"
    }
    pickler = ray_module().cloudpickle.CloudPickler(content := io.BytesIO())
    pickler.persistent_id = lambda value: names.get(id(value))
    pickler.dump(setup._replace(model=jax.device_get(setup.model)))
    return content.getvalue()


class RemoteActor:
    def __init__(
        self, script: str | None, setup: bytes, rank: float, seed: int, cpus: float
    ) -> None:
        """`script` is its file's name, if it runs as `__main__` in the driver."""
        keep_to_own_cores(cpus)
        jax.config.update("jax_platforms", "cpu")
        devices.set_xla_flags()
        devices.compute_in_calling_thread()
        self._given = script, setup, rank, seed
        self._rested_since: float | None = None
        self._model: Any = None
        self._collector: Any = None

    def where(self) -> str:
        return ray_module().util.get_node_ip_address()

    def collect(self, weights: list[Any] | None, step: int) -> bytes:
        """A pickled Delivery or Failure. With no weights, the last ones hold."""
        try:
            return pickle.dumps(self._collect(weights, step))
        except Exception as error:
            if isinstance(error, UsageError) or explanation(error):
                message = explanation(error) or str(error)
                return pickle.dumps(Failure(message, isinstance(error, UsageError)))
            raise

    def _collect(self, weights: list[Any] | None, step: int) -> Delivery:
        if self._rested_since is None:
            self._build(*self._given)
        started, episodes = time.monotonic(), list[tuple[int, Episode]]()
        if weights is not None:
            self._model = jax.device_put(
                jax.tree.unflatten(jax.tree.structure(self._model), weights)
            )
        length, rows = self._setup.args.chunk_steps, self._setup.args.num_envs

        def steps() -> Iterator[Any]:
            for number in range(length):
                new, _, ended = self._collector.collect(self._model, step + number * rows)
                episodes.extend((number, episode) for episode in ended)
                yield new

        chunk = self._setup.pack(steps(), length * rows)
        idle, self._rested_since = started - (self._rested_since or started), time.monotonic()
        statistics = self._collector.envs.statistics()
        return Delivery(chunk, episodes, self._rested_since - started, idle, statistics)

    def _build(self, script: str | None, setup: bytes, rank: float, seed: int) -> None:
        module = script and connect.load_script(script)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: str) -> Any:
                return getattr(module, name)

        self._setup: Setup = Unpickler(io.BytesIO(setup)).load()
        self._model = jax.device_put(self._setup.model)
        self._collector = self._setup.collector(rank, seed)
