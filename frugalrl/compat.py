"""The first release's `Run`, `call_once` and `evaluate_saved`, for the scripts copied from it.

They only translate its calls into those of today's units. No script of today uses them.
"""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import jax
import numpy as np

from frugalrl.compute import jax_settings
from frugalrl.envs import Envs, Episode, Step
from frugalrl.errors import UsageError
from frugalrl.flags import ActorArgs, RunArgs, value_of
from frugalrl.logs import timing
from frugalrl.logs.terminal import say
from frugalrl.run import planning
from frugalrl.run.evaluation import Policy, evaluate_saved
from frugalrl.run.following import StateVariable
from frugalrl.run.lifecycle import Lifecycle, NothingToDo
from frugalrl.run.threads import Threads
from frugalrl.storage import trees
from frugalrl.storage.saving import Saver

__all__ = ["Run", "call_once", "evaluate_saved"]

StateT = TypeVar("StateT")
ResultT = TypeVar("ResultT")
LowerUpdate = Callable[[Any, Envs], jax.stages.Lowered]  # the state is its first traced argument
MakeReplay = Callable[[Any, Envs], Any]
MakeActor = Callable[[Any, Any, Any], Any]  # from args, a stand-in for the run, and a model


def call_once(function: Callable[..., ResultT], *arguments: Any) -> ResultT:
    """Jit a function for one call: the arguments that are not arrays are static."""
    fixed = [i for i, x in enumerate(arguments) if not isinstance(x, np.ndarray | jax.Array)]
    options = jax_settings.quick_compilation()
    return jax.jit(function, static_argnums=fixed, compiler_options=options)(*arguments)


class Round(NamedTuple):
    """What `Run.record` needs to know of steps that are in the replay already."""

    steps: int
    episodes: list[Episode]
    unpaid_steps: int = 0


class Run:
    """Wraps a script's loop. Each round calls `keep_going`, `record` and `evaluate_if_due`.

    A script that calls `restore` before its loop has checkpoints, and continues where it stopped.
    One whose workers have environments of their own gives them all.
    """

    actor_rank = 0.0  # in a Ray actor's stand-in for the run, from 0 for the first to 1

    def __init__(self, args: RunArgs, envs: Envs, *more_envs: Envs) -> None:
        self._args, self._envs = args, envs
        self._life = Lifecycle(args, [envs, *more_envs])
        self._threads: Threads | None = None
        self._fleet: Any = None
        self._variable = StateVariable()
        self._model: Any = None
        self._is_in_round = False

    def __enter__(self) -> Self:
        self._life.__enter__()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        if self._threads:
            self._threads.close()
        if self._is_in_round:  # the script has left its loop
            before = self._life.state
            self._life.state = self._variable.newest(before)
            if self._model is not None and self._model is getattr(before, "model", None):
                self._life.evaluator.model = self._life.state.model
        return self._life.__exit__(kind, error, trace)

    @property
    def step(self) -> int:
        return self._life.progress.step

    @step.setter
    def step(self, step: int) -> None:
        self._life.progress.step = step

    @property
    def updates(self) -> int:
        return self._life.progress.updates

    @property
    def paid_steps(self) -> int:
        """The steps that earn updates: all, but for those by which free actors ran ahead."""
        return self.step - self._life.progress.unpaid_steps

    @property
    def dir(self) -> Path:
        self._need_folder()
        return self._life.find_folder().path

    def timed(self, phase: str) -> AbstractContextManager[None]:
        return timing.timed(phase)

    def plan_memory(self, lower_update: LowerUpdate, make_replay: MakeReplay | None = None) -> None:
        """Refuse a run that cannot fit. Call it before making the state and the replay."""
        planning.plan_memory(
            self._life, _Workload(self._args, self._envs, lower_update, make_replay)
        )
        if self._args.dry_run:
            raise NothingToDo

    def restore(self, state: StateT, **stores: Any) -> StateT:
        """The state to go on from: the checkpoint's, or else this one. Stores load in place.

        A store has `save(path)` and `load(path)`. Of any other object, the attributes that are
        arrays, numbers or NumPy generators are kept. A list holds several stores.
        """
        life = self._life
        if life.is_open:
            raise RuntimeError("call run.restore once, before run.dir and the loop")
        saver, stores = Saver(life.find_folder().path, self._args), dict(_unlisted(stores))
        if self._args.dry_run:
            self._open()
        for name, store in stores.items():
            saver.add_store(name, store if hasattr(store, "save") else _Attributes(store))
        restored = saver.load_state(state)

        def load() -> None:
            nonlocal restored
            restored = saver.load_state(state)
            for name in stores:
                saver.load_store(name, as_saved=True)

        has_checkpoint = life.resume(saver, load)
        if not life.was_finished:
            restored = restored if has_checkpoint else life.first_state(restored)
            self._open()
        elif not has_checkpoint:
            raise NothingToDo
        return restored

    def actors(self, actor: Any, make_actor: MakeActor, replay: Any, model: Any) -> "_Actors":
        """What fills the replay: `actor`, or with --num-actors those of `make_actor`, on Ray."""
        self._need_folder()
        if self._wants_ray():
            from frugalrl.cluster.fleet import Fleet

            progress, player = self._life.progress, partial(_Player, make_actor)
            self._fleet = Fleet(
                self._args, progress, self._envs.num_envs, player, replay.packer(), model
            )
            self._life.metric_sources.append(self._fleet.take_metrics)
        return _Actors(self, actor, replay, self._fleet)

    def keep_going(self, state: Any) -> bool:
        self._need_folder()
        life = self._life
        life.state = state
        self._variable.follow(sys._getframe(1), state)
        self._is_in_round = life.keep_going()
        if self._is_in_round and self._fleet:
            self._is_in_round = self._fleet.wait(life.stopper.is_told)
        return self._is_in_round

    def in_threads(self, jobs: Sequence[Callable[[], ResultT]], steps: int) -> Iterator[ResultT]:
        """Repeat each job, of `steps` steps, until it is time to evaluate, save or stop."""
        if self._threads and self._threads.count != len(jobs):
            self._threads.close()
            self._threads = None
        threads = self._threads = self._threads or Threads(len(jobs), self._life.clock)

        def has_time(running: int) -> bool:
            return self._life.has_time_for(running * steps)

        threads.start(lambda index: jobs[index](), lambda running: not running or has_time(running))
        while threads.running:
            yield threads.next_result()
            threads.start(lambda index: jobs[index](), has_time)

    def record(
        self,
        step: Step | list[Step] | Round,
        losses: Sequence[Mapping[str, Any]] = (),
        gauges: Mapping[str, float] | None = None,
        updates: int | None = None,
    ) -> None:
        """Count a step of all environments, or a list of such steps, and log what is due.

        `losses` has a dict for each update just started. Give `updates` if each stands for several.
        """
        self._need_folder()
        life = self._life
        if isinstance(step, Round):
            life.add_steps(*step)
        else:
            steps = step if isinstance(step, list) else [step]
            episodes = [episode for each in steps for episode in each.episodes]
            life.add_steps(sum(len(each.rewards) for each in steps), episodes)
        for values in losses:
            life.recorder.add_to_means(values)
        life.recorder.set_gauges(gauges or {})
        life.progress.updates += len(losses) if updates is None else updates
        life.end_round(losses, waits=False)

    def evaluate_if_due(self, policy: Policy, model: Any) -> None:
        """Play `policy(model, obs, key)` when it is time to, and keep the best model."""
        self._model = model
        if self._life.is_open:
            self._life.evaluator.evaluate_if_due(policy, model)

    def _wants_ray(self) -> bool:
        has_actors = isinstance(self._args, ActorArgs) and self._args.num_actors > 0
        return has_actors and not self._life.was_finished

    def _need_folder(self) -> None:
        """A script that never calls `restore` gets a new folder at its first use of one."""
        if not (self._life.is_open or self._life.was_finished):
            if self._life.folder:
                raise RuntimeError("after run.plan_memory, call run.restore before anything else")
            if value_of(self._args, "init_from"):
                raise UsageError("--init-from needs a script that calls run.restore")
            self._life.find_folder(resumable=False)
            self._open()

    def _open(self) -> None:
        if self._args.dry_run:
            self._life.show_settings()
            say("This script does not call run.plan_memory, so there is no memory plan.")
            raise NothingToDo
        connection = None
        if self._wants_ray():
            from frugalrl.cluster import fleet

            capacity = vars(self._args).get("buffer_size", math.inf)
            connection = fleet.connected(self._args, self._envs.num_envs, capacity)
        self._life.open(connection)


class _Actors(NamedTuple):
    run: Run
    actor: Any
    replay: Any
    fleet: Any

    def collect(self, model: Any) -> Round:
        """Add one step of `num_envs` environments to the replay. Call it once a round."""
        if self.fleet:
            arrivals = self.fleet.collect(model)
            with timing.timed("replay"):
                arrivals.add_to(self.replay)
            return Round(arrivals.steps, arrivals.episodes, arrivals.unpaid_steps)
        new = self.actor.collect(model, self.run.step)
        with timing.timed("replay"):
            self.replay.add(*new[:6])
        return Round(len(new.rewards), new.episodes)


class _Player:
    """An actor on a Ray node, to which this also stands in for the run."""

    def __init__(self, make_actor: MakeActor, args: Any, rank: float, model: Any) -> None:
        self.actor_rank = rank
        self._actor = make_actor(args, self, model)

    def timed(self, phase: str) -> AbstractContextManager[None]:
        return nullcontext()

    def play(self, model: Any, step: int) -> tuple[Any, int, list[Episode]]:
        new = self._actor.collect(model, step)
        return new[:6], len(new.rewards), new.episodes


class _Workload(planning.Workload):
    """These scripts declare only two functions, so the rest is read from their flags."""

    def __init__(
        self, args: RunArgs, envs: Envs, lower_update: LowerUpdate, make_replay: MakeReplay | None
    ) -> None:
        self.args, self._envs = args, envs
        self._lower_update, self._make_replay = lower_update, make_replay
        self.capacity = vars(args)["buffer_size"] if make_replay else None

    def small_replay(self, capacity: int) -> Any:
        assert self._make_replay
        changes: Any = {"buffer_size": capacity}
        return self._make_replay(dataclasses.replace(self.args, **changes), self._envs)

    def learning(self) -> planning.Learning:
        lowered, flags = self._lower_update(self.args, self._envs), vars(self.args)
        (state, *batch), _ = lowered.args_info
        steps = flags.get("train_frequency", self._envs.num_envs) * flags.get("updates_per_call", 1)
        waiting = 2 * max(1, self._envs.num_envs // steps)
        return planning.Learning(state, batch, lowered, waiting, flags.get("num_workers") or 0)

    def under(self, args: Any) -> tuple[Self, Envs]:
        envs = self._envs
        if (size := vars(args).get("frame_size")) != vars(self.args).get("frame_size"):
            envs = envs.remake(envs.num_envs, 0, frame_size=size)
            envs.close()
        return type(self)(args, envs, self._lower_update, self._make_replay), envs


class _Attributes:
    """Makes a store of an object's arrays, numbers and random generators, and trees of them."""

    SAVED = (np.ndarray, np.generic, jax.Array, int, float, np.random.Generator)

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def save(self, path: Path) -> None:
        trees.save(path, self._values())

    def load(self, path: Path) -> None:
        vars(self._owner).update(trees.load(path, self._values()))

    def _values(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self._owner).items()
            if (leaves := jax.tree.leaves(value)) and all(isinstance(x, self.SAVED) for x in leaves)
        }


def _unlisted(stores: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, store in stores.items():
        if type(store) is list:
            yield from ((f"{name}-{index}", each) for index, each in enumerate(store))
        else:
            yield name, store
