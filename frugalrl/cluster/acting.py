"""A Ray actor's side of a run: it builds the script's actor, and plays chunks of steps."""

import dataclasses
import io
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from frugalrl.cluster import hosting, shipping
from frugalrl.cluster.connecting import ray_module
from frugalrl.envs import Episode
from frugalrl.errors import UsageError, explanation
from frugalrl.flags import ActorArgs

# From args and the actor's rank. What it makes has `play(model, step)`, which returns a
# step of the environments, its number of rows, and the games that ended.
MakePlayer = Callable[[Any, float], Any]


class Setup(NamedTuple):
    args: ActorArgs
    make_player: MakePlayer
    pack: Any
    model: Any
    num_envs: int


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


class Collector:
    def __init__(
        self, script: str | None, setup: bytes, rank: float, seed: int, cpus: float
    ) -> None:
        """`script` is its file's name, if it runs as `__main__` in the driver."""
        hosting.keep_to_own_cores(cpus)
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_cpu_enable_async_dispatch", False)  # each result is needed at once
        self._given = script, setup, rank, seed
        self._rested_since: float | None = None
        self._model: Any = None
        self._player: Any = None

    def where(self) -> str:
        return ray_module().util.get_node_ip_address()

    def play(self, weights: list[Any] | None, step: int) -> bytes:
        """A pickled Delivery or Failure. With no weights, the last ones hold."""
        try:
            return pickle.dumps(self._play(weights, step))
        except Exception as error:
            if isinstance(error, UsageError) or explanation(error):
                message = explanation(error) or str(error)
                return pickle.dumps(Failure(message, isinstance(error, UsageError)))
            raise

    def _play(self, weights: list[Any] | None, step: int) -> Delivery:
        if self._rested_since is None:
            self._build(*self._given)
        started, episodes = time.monotonic(), list[tuple[int, Episode]]()
        if weights is not None:
            self._model = jax.device_put(
                jax.tree.unflatten(jax.tree.structure(self._model), weights)
            )
        length, rows = self._setup.args.chunk_steps, self._setup.num_envs

        def steps() -> Iterator[Any]:
            for number in range(length):
                new, _, ended = self._player.play(self._model, step + number * rows)
                episodes.extend((number, episode) for episode in ended)
                yield new

        chunk = self._setup.pack(steps(), length * rows)
        idle, self._rested_since = started - (self._rested_since or started), time.monotonic()
        statistics = self._player.statistics()
        return Delivery(chunk, episodes, self._rested_since - started, idle, statistics)

    def _build(self, script: str | None, setup: bytes, rank: float, seed: int) -> None:
        module = script and shipping.load_script(script)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: str) -> Any:
                return getattr(module, name)

        self._setup: Setup = Unpickler(io.BytesIO(setup)).load()
        self._model = jax.device_put(self._setup.model)
        args = dataclasses.replace(self._setup.args, seed=seed)
        self._player = self._setup.make_player(args, rank)
