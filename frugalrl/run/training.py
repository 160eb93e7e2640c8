"""The run as a script's `train` sees it."""

import dataclasses
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from frugalrl import errors
from frugalrl.compute import devices, updates
from frugalrl.envs import Envs, Episode
from frugalrl.envs.making import check_room_for
from frugalrl.errors import UsageError
from frugalrl.flags import ActorArgs, AlgorithmArgs
from frugalrl.logs import speed, timing
from frugalrl.run import planning
from frugalrl.run.actors import Collect, InitActor, LocalActors, Player, PlayerRecipe, RayActors
from frugalrl.run.algorithm import Algorithm, build_envs, jitted_init, policy_of
from frugalrl.run.following import StateVariable
from frugalrl.run.lifecycle import Lifecycle, NothingToDo
from frugalrl.run.threads import Threads, WorkerThreads
from frugalrl.storage import replay_device
from frugalrl.storage.objects import ObjectStore

StateT = TypeVar("StateT")
StoreT = TypeVar("StoreT")


@contextmanager
def open_run(args: AlgorithmArgs, algorithm: Algorithm) -> Iterator["TrainingRun"]:
    """Make the environments, plan the memory, and find the checkpoint to go on from.

    However the block ends, short of an error, the run then evaluates, saves and sums up.
    """
    if args.env_processes > args.num_envs:
        errors.warn(f"--env-processes {args.env_processes} is more than --num-envs can use")
    with ExitStack() as at_last, ExitStack() as stack:
        count = algorithm.workers.count(args) if algorithm.workers else 1
        if count > 1:
            check_room_for(
                count * args.num_envs,
                make=partial(build_envs, algorithm.make_envs, args, seed=0, processes=0),
                flags=f"--num-envs {args.num_envs} in each of {count} workers (--num-workers)",
            )
        seeds = [args.seed, *((args.seed, 0, worker) for worker in range(1, count))]
        all_envs = [
            stack.enter_context(build_envs(algorithm.make_envs, args, args.num_envs, seed))
            for seed in seeds
        ]
        run = TrainingRun(algorithm, stack.enter_context(Lifecycle(args, all_envs)), stack)
        at_last.callback(run._life.folder.forget_outputs)  # an environment may write as it closes
        try:
            yield run
        except SystemExit as exit_request:
            if errors.is_good_exit(exit_request):
                run._end()
            raise
        except Exception:
            run._rest()  # the run may still be able to save
            raise
        run._end()


class TrainingRun:
    """Call `state`, `store` and `actors` in any order, and `keep_going` before each round."""

    def __init__(self, algorithm: Algorithm, life: Lifecycle, closing: ExitStack) -> None:
        self._algorithm, self._life, self._closing = algorithm, life, closing
        self._args = cast(Any, life.args)
        self._policy = policy_of(algorithm, life.args)
        self.spec = life.all_envs[0].describe()

        workload = planning.Workload(algorithm, life.args, self.spec)
        self._kept_frames = planning.plan_memory(life, workload)
        self._saver = life.saver
        life.keep_environments(are_stepped_here=not self._wants_ray())
        has_checkpoint = not self._args.dry_run and life.resume()
        self._is_new = not has_checkpoint
        if self._args.dry_run and self._args.init_from and not life.folder.earlier:
            life.first_state(jitted_init(algorithm.init_state, self._args, self.spec)())
        self._has_nothing_to_do = self._args.dry_run or (life.was_finished and not has_checkpoint)

        self._progress = life.progress
        self._uncounted_updates = life.progress.updates - algorithm.update.count
        self._round_began_at = self._paid_steps
        self._new_returns: list[float] = []
        self._is_in_round = self._is_checked = False
        self._variable = StateVariable()
        self._objects: list[ObjectStore] = []
        self._threads: Threads | None = None

    @property
    def step(self) -> int:
        """Agent steps so far, summed over all environments."""
        return self._progress.step

    @property
    def new_steps(self) -> range:
        """The numbers of the steps collected in this round. The run's first step is 1."""
        return range(self._round_began_at + 1, self._paid_steps + 1)

    @property
    def new_returns(self) -> list[float]:
        """The scores of the training games that ended in this round."""
        return list(self._new_returns)

    @property
    def updates(self) -> int:
        return self._uncounted_updates + self._algorithm.update.count

    @property
    def recent_returns(self) -> list[float]:
        """The scores of the last 100 training games, oldest first."""
        return list(self._progress.recent_returns)

    @property
    def best_eval_return(self) -> float | None:
        return self._progress.best_score

    @property
    def dir(self) -> Path:
        """The run's folder."""
        self._open()
        return self._life.folder.path

    def state(self, init_state: Callable[[Any, Any], StateT]) -> StateT:
        """The checkpoint's state, or else that of `init_state(args, spec)`, which is jitted."""
        self._leave_if_idle()
        state = self._saver.load_state(jitted_init(init_state, self._args, self.spec)())
        return self._life.first_state(state) if self._is_new else state

    def store(self, name: str, store: StoreT) -> StoreT:
        """Keep this in the checkpoints too, and load it in place if the run is resuming.

        It is a replay, a rollout, anything else with `save(path)` and `load(path)`, or an object,
        list, deque or dict that holds arrays, numbers and the like.
        """
        self._leave_if_idle()
        saved: Any = store
        if not hasattr(store, "save"):
            self._objects.append(saved := ObjectStore(name, store))
        if hasattr(store, "timer"):
            store.timer = partial(timing.timed, "replay")
            self._life.metric_sources.append(partial(_metrics_of, name, store))
        if hasattr(store, "defer_priorities"):
            saved.update_priorities = speed.after_the_update(saved.update_priorities)
        if self._kept_frames is not None and hasattr(store, "_for_the_device"):
            replay_device.attach(store, self._kept_frames, devices.free_device_memory)
            self._kept_frames = {}  # the plan has room for one replay
        self._saver.add_store(name, saved)
        try:
            self._saver.load_store(name)
        except (ValueError, zipfile.BadZipFile) as error:
            raise UsageError(
                f"the checkpoint's `{name}` does not fit this script: {error}. "
                "Use the copy of the script in the run's folder."
            ) from error
        if self._life.episodes_go_on and hasattr(store, "continue_episodes"):
            store.continue_episodes()
        self._saver.remove_leftovers()
        return store

    def actors(
        self,
        init_actor: InitActor,
        collect: Collect,
        spread: Mapping[str, float] | None = None,
    ) -> LocalActors | RayActors:
        """What the loop calls `collect(model)` on: one actor here, or --num-actors on Ray.

        `spread` names flags, each with its value in the last Ray actor as a multiple of that in
        the first. The others are on a geometric ladder between.
        """
        player = Player(self._args, self._life.all_envs[0], init_actor, collect)
        self.store("actor", player.actor)
        if not self._wants_ray():
            return LocalActors(player, lambda: self.step, self._add_steps)
        recipe = PlayerRecipe(self._algorithm.make_envs, init_actor, collect, spread or {}, {})
        start_fleet = partial(self._start_fleet, recipe)
        return RayActors(start_fleet, self._life.stopper.is_told, self._add_steps)

    def workers(
        self, init_worker: Callable[[Any, Envs, int], Any], work: Callable[..., Any]
    ) -> WorkerThreads:
        """Threads that each repeat `work(args, envs, state, worker)` on their own environments."""
        life, args = self._life, self._args
        workers = [init_worker(args, envs, index) for index, envs in enumerate(life.all_envs)]
        self.store("workers", workers)
        self._threads = Threads(len(workers), life.clock)
        self._closing.callback(self._threads.close)
        return WorkerThreads(
            workers,
            life.all_envs,
            work=partial(work, args),
            threads=self._threads,
            has_time_for=life.has_time_for,
            count=self._add_steps,
        )

    def keep_going(self, state: Any) -> bool:
        """Logs, evaluates and saves when it is time to. False at the end, or on a signal."""
        self._open()
        if self._life.was_finished:
            return False
        self._variable.follow(sys._getframe(1), state)
        self._end_round(state)
        if self._threads and self._threads.running:  # all comes due once they are at rest
            self._is_in_round = True
        else:
            self._life.evaluator.evaluate_if_due(self._policy, state.model)
            self._is_in_round = self._life.keep_going()
        return self._is_in_round

    def log(self, values: Mapping[str, Any], average: bool = True) -> None:
        """Log numbers as means over each log interval, or else as their latest values."""
        self._open()
        if self._life.is_open:
            values = {name: updates.lasting(value) for name, value in values.items()}
            recorder = self._life.recorder
            recorder.add_to_means(values) if average else recorder.set_gauges(values)

    def count_steps(self, steps: int) -> None:
        """Move the run on without collecting, as in training from a stored replay."""
        self._add_steps(steps, [], 0)

    @property
    def _paid_steps(self) -> int:
        return self._progress.step - self._progress.unpaid_steps

    def _wants_ray(self) -> bool:
        return isinstance(self._args, ActorArgs) and self._args.num_actors > 0

    def _leave_if_idle(self) -> None:
        if self._has_nothing_to_do:
            raise NothingToDo

    def _open(self) -> None:
        if self._life.is_open:
            return
        self._leave_if_idle()
        if self._life.was_finished:
            return
        if self._wants_ray():
            from frugalrl.cluster import fleet

            capacity = self._new_replay().capacity
            self._life.open(fleet.connected(self._args, self._args.num_envs, capacity))
        else:
            self._life.open()

    def _open_to_collect(self) -> None:
        self._open()
        if self._life.was_finished:  # a script may collect before its loop
            raise NothingToDo

    def _new_replay(self) -> Any:
        if self._algorithm.make_store is None:
            raise UsageError("--num-actors needs a replay, as the Algorithm's make_store")
        return self._algorithm.make_store(self._args, self.spec)

    def _start_fleet(self, recipe: PlayerRecipe, model: Any) -> Any:
        from frugalrl.cluster import fleet

        self._open_to_collect()
        pack = self._new_replay().packer()
        envs = self._life.all_envs[0]  # whose wrappers stand in for those of the actors
        recipe = dataclasses.replace(recipe, statistics=envs.statistics())
        started = fleet.Fleet(self._args, self._progress, self._args.num_envs, recipe, pack, model)
        started.on_statistics = envs.set_statistics
        self._life.metric_sources.append(started.take_metrics)
        return started

    def _add_steps(self, steps: int, episodes: list[Episode], unpaid_steps: int) -> None:
        self._open_to_collect()
        self._new_returns += [episode.score for episode in episodes]
        self._life.add_steps(steps, episodes, unpaid_steps)

    def _end_round(self, state: Any) -> None:
        self._life.state = state
        has_updated = self.updates > self._progress.updates
        self._progress.updates = self.updates
        if self._is_in_round:
            self._life.end_round(state, waits=not self._algorithm.acts_ahead)
        if has_updated and not self._is_checked and not (self._threads and self._threads.running):
            # Fields that begin as None have values by now, and little work is lost yet.
            self._saver.check_that_it_would_load(state)
            for store in self._objects:
                store.check()
            self._is_checked = True
        self._new_returns.clear()
        self._round_began_at = self._paid_steps

    def _end(self) -> None:
        """If the script has left its loop in mid-round, it has decided that the run is done."""
        if not self._is_in_round:
            return
        self._rest()
        state = self._life.state
        if not self._life.is_at_end:
            self._progress.ended_early_of = self._args.total_timesteps
        self._end_round(state)
        self._life.evaluator.evaluate_if_due(self._policy, state.model)

    def _rest(self) -> None:
        """Wait for the workers, and take the script's newest state."""
        if self._threads:
            self._threads.close()
        self._life.state = self._variable.newest(self._life.state)
        self._progress.updates = self.updates


def _metrics_of(name: str, replay: Any) -> dict[str, float]:
    return {f"{name}/size": len(replay), f"{name}/bytes": replay.nbytes}
