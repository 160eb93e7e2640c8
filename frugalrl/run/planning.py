"""The plan of a run's memory and disk, made from shapes alone before anything is allocated."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, Self, cast

import jax
import numpy as np

from frugalrl.compute import memory
from frugalrl.compute.memory import Item, Room, bytes_of, total
from frugalrl.envs import Envs, Spec
from frugalrl.errors import UsageError, warn
from frugalrl.flags import OffPolicyArgs, RunArgs
from frugalrl.logs.terminal import say
from frugalrl.run import evaluation, shrinking
from frugalrl.run.algorithm import Algorithm, build_envs, jitted_init
from frugalrl.run.lifecycle import Lifecycle
from frugalrl.storage import folder, replay_device
from frugalrl.storage.checkpoints import Checkpoints

_LIBRARY_BYTES = 250e6  # compilers, envpool's environments and logs, beyond what is loaded already
_TRIAL_STEPS, _TRIAL_SECONDS, _TRIAL_BYTES = 480, 2, 50e6
_SHARE_OF_DEVICE = 0.8  # that a run may fill by choice; kernels and evaluations need the rest


class Learning(NamedTuple):
    state: Any  # this and the batch are trees of shapes
    batch: Any
    lowered: jax.stages.Lowered | None  # the update
    batches_waiting: int = 2
    workers: int = 0
    drawing_bytes: int = 0


class Workload:
    """What a script would allocate under some flags."""

    def __init__(self, algorithm: Algorithm, args: Any, spec: Spec) -> None:
        self._algorithm, self.args, self._spec = algorithm, args, spec
        self._store: Any = algorithm.make_store(args, spec) if algorithm.make_store else None
        self.capacity = getattr(self._store, "capacity", None)

    def small_replay(self, capacity: int) -> Any:
        return self._store.alike(capacity)

    def learning(self) -> Learning:
        algorithm, args, spec = self._algorithm, self.args, self._spec
        state = jitted_init(algorithm.init_state, args, spec).eval_shape()
        if workers := algorithm.workers:
            row, size = workers.example_batch(args, spec)
            batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), row)
            lowered = workers.gradients.lower(args, state, batch)
            return Learning(state, batch, lowered, workers=workers.count(args))
        if self._store is None:
            return Learning(state, batch=None, lowered=None)
        batch = self._store.example_batch()
        waiting = getattr(self._store, "batches_in_flight", 2)
        lowered = algorithm.update.lower(args, state, batch)
        drawing = getattr(self._store, "drawing_bytes", 0)
        return Learning(state, batch, lowered, waiting, drawing_bytes=drawing)

    def prepare(self) -> None:
        """Do what the run will need anyway, while its update compiles."""
        jitted_init(self._algorithm.init_state, self.args, self._spec).lower().compile()

    def under(self, args: Any) -> tuple[Self, Envs]:
        """The same script with other flags, and environments like theirs, which are closed."""
        with build_envs(self._algorithm.make_envs, args, 1, args.seed) as envs:
            return type(self)(self._algorithm, args, envs.describe()), envs


def plan_memory(life: Lifecycle, workload: Workload) -> replay_device.Sizes | None:
    """Refuse a run that cannot fit. A dry run also prints its settings and its plan.

    Returns the frames that the device keeps, or None if the host builds the batches.
    """
    args, envs, run_folder = life.args, life.all_envs[0], life.folder
    if run_folder.is_finished() and not args.dry_run:
        return None
    count = sum(each.num_envs for each in life.all_envs)
    room = Room(run_folder.path, ram_in_use=count * envs.bytes_each)
    planner = Planner(room, envs, count)
    items = memory.newest_plan[:] = planner.plan(workload, envs, is_to_run=not args.dry_run)
    if args.dry_run:
        life.show_settings()
        say(room.table(items))

    def replan(smaller: Any) -> tuple[list[Item], Envs]:
        smaller_workload, its_envs = workload.under(smaller)
        return planner.plan(smaller_workload, its_envs), its_envs

    if place := room.shortage(items):
        advise = shrinking.advice
        if Checkpoints(run_folder.path / folder.CHECKPOINTS).kept():
            advise = shrinking.advice_under_way
        advice = advise(args, envs, items, room, replan)
        raise UsageError(f"{room.describe_shortage(items, place)}\n{advice}")
    _warn_of_older_saves(workload, items, room)
    return planner.kept_frames


class Planner:
    def __init__(self, room: Room, envs: Envs, count: int) -> None:
        self._room, self._envs, self._count = room, envs, count
        self._device = "device" if "device" in room.limits else "RAM"
        self.kept_frames: replay_device.Sizes | None = None  # in the last plan
        self._trials: dict[str, Any] = {}  # by the shapes of the observations

    def plan(self, workload: Workload, envs: Envs, is_to_run: bool = False) -> list[Item]:
        items = [Item("RAM", "libraries", _LIBRARY_BYTES), *self._of_training(workload.args)]
        if workload.capacity:
            count = min(workload.capacity, workload.args.total_timesteps)
            ram, disk = self._trial(workload, envs).forecast(count)
            name = f"replay of {count:,} at {disk / count:,.0f} bytes each"
            items += [Item("RAM", "replay", ram, "replay"), Item("disk", name, disk, "replay")]
        if not self._room.shortage(items):
            meanwhile = workload.prepare if is_to_run else lambda: None
            self._add_learning(items, workload.learning(), workload.args, meanwhile)
        if workload.capacity and isinstance(workload.args, OffPolicyArgs):
            self._add_frames(items, self._trial(workload, envs), count, workload.args)
        return items + self._of_evaluation(workload.args, items)

    def _of_training(self, args: Any) -> list[Item]:
        envs, count = cast(Any, self._envs), self._count
        items = [Item("RAM", f"environments in training ({count})", count * envs.bytes_each)]
        is_saved = envs.is_users and not args.rebuild_envs
        if is_saved and not isinstance(envs.saved_size, str):
            size = (args.keep_checkpoints + 1) * count * envs.saved_size
            items.append(Item("disk", "the environments in the checkpoints", size))
        return items

    def _of_evaluation(self, args: RunArgs, others: list[Item]) -> list[Item]:
        episodes = 0 if args.eval_interval == 0 else args.eval_episodes
        free = self._room.free("RAM") - total(others, "RAM")
        count = evaluation.envs_at_once(self._envs, episodes, free)
        name = f"environments in an evaluation ({count})"
        return [Item("RAM", name, count * self._envs.bytes_each)]

    def _add_frames(self, items: list[Item], trial: Any, count: int, args: OffPolicyArgs) -> None:
        is_optional = args.frames_on == "auto"
        if (is_optional and self._device == "RAM") or not hasattr(trial, "_for_the_device"):
            return  # a CPU gains nothing, and a user's copy of replay.py may be older
        sizes = replay_device.sizes_for(trial, count, args.num_envs * max(args.num_actors, 1))
        item = Item(self._device, "the replay's plain frames", sum(sizes.values()), "replay")
        room = _SHARE_OF_DEVICE * self._room.free(self._device) - total(items, self._device)
        is_kept = item.size <= room if is_optional else args.frames_on == "device"
        self.kept_frames = sizes if is_kept else {}
        if is_kept:
            items.append(item)

    def _add_learning(
        self, items: list[Item], learning: Learning, args: RunArgs, meanwhile: Callable[[], None]
    ) -> None:
        state = learning.state
        fields = dataclasses.fields(state) if dataclasses.is_dataclass(state) else ()
        names = [field.name for field in fields if field.metadata.get("pytree_node", True)]
        parts = {name: getattr(state, name) for name in names} or {"state": state}
        state_bytes, batch_bytes = bytes_of(state), bytes_of(learning.batch)
        device = self._device
        saves = args.keep_checkpoints + 1  # the oldest goes only when the newest is whole
        items += [Item(device, name, bytes_of(part), "network") for name, part in parts.items()]
        items += [
            Item(device, "batch", batch_bytes, "batch"),
            Item("RAM", "batches on their way", learning.batches_waiting * batch_bytes, "batch"),
            Item("RAM", "drawing a batch's n-step windows", learning.drawing_bytes, "batch"),
            Item("RAM", "the state's copy in a save", state_bytes, "network"),
            Item("disk", f"{saves} checkpoints and models", 1.25 * saves * state_bytes, "network"),
        ]
        if self._room.shortage(items):  # compiling for a GPU tries kernels on real buffers
            return
        with ThreadPoolExecutor(1) as thread:
            compiling = learning.lowered and thread.submit(learning.lowered.compile)
            meanwhile()
        analysis = compiling and compiling.result().memory_analysis()
        work = getattr(analysis, "temp_size_in_bytes", 0)
        cause = "batch" if work > state_bytes else "network"
        name = "gradients and activations" if learning.lowered else "gradients, but no activations"
        # A restart holds a second state for a moment, before the first update.
        items.append(Item(device, name, max(work, state_bytes), cause))
        if learning.workers:  # each has weights and a gradient too
            each = 3 * state_bytes + work + batch_bytes
            items.append(Item(device, "the workers' copies", learning.workers * each, cause))

    def _trial(self, workload: Workload, envs: Envs) -> Any:
        """A small replay, filled without a step of training's environments or of the user's."""
        specs = jax.tree.leaves(envs.describe().obs)
        if (shapes := str(specs)) not in self._trials:
            replay = self._trials[shapes] = workload.small_replay(_TRIAL_STEPS)
            has_pictures = any(len(spec.shape) > 1 for spec in specs)
            steps = _made_up_steps(envs) if envs.is_users else _random_steps(envs)
            with closing(steps):
                _fill(replay, steps, _TRIAL_STEPS if has_pictures else _TRIAL_STEPS // 10)
        return self._trials[shapes]


def _fill(replay: Any, steps: Iterator[tuple[Any, ...]], count: int) -> None:
    specs = getattr(replay, "column_specs", {})  # a user's copy of replay.py may be older
    columns = {name: np.zeros((1, *spec.shape), spec.dtype) for name, spec in specs.items()}
    replay.add(*next(steps), **columns)
    deadline = time.monotonic() + _TRIAL_SECONDS
    while len(replay) < count and replay.nbytes < _TRIAL_BYTES and time.monotonic() < deadline:
        replay.add(*next(steps), **columns)


def _random_steps(like: Envs) -> Generator[tuple[Any, ...], None, None]:
    with like.remake(1, 0) as envs:
        rng = np.random.default_rng(0)
        while True:
            yield envs.step(envs.random_actions(rng))[:6]


def _made_up_steps(envs: Envs) -> Generator[tuple[Any, ...], None, None]:
    """Frames that each compress as the first does, and have nothing in common."""
    spec, no = envs.describe(), np.zeros(1, bool)

    def after(leaf: Any, first: np.ndarray, last: np.ndarray, number: int) -> np.ndarray:
        other = (np.ascontiguousarray(first).view(np.uint8) ^ np.uint8(number)).view(first.dtype)
        return np.concatenate([last[:, 1:], other[:, -1:]], axis=1) if leaf.stacked else other

    obs = first = jax.tree.map(lambda leaf, x: x.astype(leaf.dtype), spec.obs, spec.first_obs)
    for number in itertools.cycle(range(1, 256)):
        next_obs = jax.tree.map(partial(after, number=number), spec.obs, first, obs)
        yield obs, spec.action.zeros(1), np.zeros(1), next_obs, no, no
        obs = next_obs


def _warn_of_older_saves(workload: Workload, items: list[Item], room: Room) -> None:
    """Older checkpoints need frames that are overwritten since. How many depends on speed."""
    args = workload.args
    wraps = args.total_timesteps / (workload.capacity or args.total_timesteps) - 1
    older = total(items, "disk", "replay") * min(max(wraps, 0), args.keep_checkpoints)
    if (most := total(items, "disk") + older) > room.free("disk"):
        warn(
            f"with the replays of older checkpoints, this run may need up to "
            f"{memory.in_words(most)} of disk, which is more than is free. A smaller "
            "--keep-checkpoints or --checkpoint-seconds needs less."
        )
