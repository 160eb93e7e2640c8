"""Environments run by envpool, and its families of tasks."""

from __future__ import annotations

import ctypes
import dataclasses
import difflib
import functools
import importlib
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from operator import itemgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import optree
from gymnasium import spaces
from numpy.typing import ArrayLike

from frugalrl import system
from frugalrl.envs import atari, goals
from frugalrl.envs.actions import wants_mask
from frugalrl.envs.base import Envs, GoalReward, numbered_seeds
from frugalrl.envs.observations import split_space
from frugalrl.envs.spec import MASK_KEY, Outcome, RawObs, Request, leaf_at
from frugalrl.errors import UsageError
from frugalrl.timing import timed

THREADS = ContextVar("threads", default=0)  # of each new pool; --debug sets it
_NO_LIMIT = 2**31 - 1
_INFO_MASK_KEY = "legal_action_mask"  # of pgx
_BOOKKEEPING = ("env_id", "players")  # in every info
_COUNTS = ("step_count", "step", "num_mines")  # envpool calls any bounded integer a Discrete
# Some tasks of the other families play on past `max_episode_steps`.
_KEEP_TIME_LIMITS = ("atari", "classic_control", "box2d", "mujoco.gym", "mujoco.dmc")
# Rounds between new pools, where making one takes as long as hundreds of rounds.
_SEED_PERIODS = {"atari": atari.SEED_PERIOD, "vizdoom": atari.SEED_PERIOD} | dict.fromkeys(
    ["gfootball", "mujoco.dmc", "mujoco.metaworld", "mujoco.myosuite", "mujoco.playground"], 10_000
)
_SET_BY_US = {
    "num_envs": "--num-envs",
    "batch_size": "--num-envs",
    "seed": "--seed",
    "env_seed": "--seed",
    "stack_num": "--frame-stack",
    "img_height": "--frame-size",
    "img_width": "--frame-size",
    "episodic_life": "--episodic-life",
}


class EnvpoolEnvs(Envs):
    backend = "envpool"

    def __init__(
        self,
        task: str,
        family: str,
        atari_protocol: atari.Protocol | None,
        request: Request,
        seeds: list[int],
        **options: Any,
    ) -> None:
        self._task, self._seeds = task, seeds
        threads = {"num_threads": THREADS.get() or _useful_threads(family, len(seeds))}
        self._options = threads | options | _options(family, atari_protocol, request)
        takes_turns = self._options["num_threads"] == 1 < system.core_count()
        self._core = system.SharedCore() if takes_turns and sys.platform == "linux" else None
        if family != "atari" or request.kwargs:  # on Atari a check would load the game once more
            _check(task, family, self._options, request)
        if family.startswith("mujoco") and (request.render or self._options.get("from_pixels")):
            _prepare_to_draw(task)
        usual_period = min(max(100_000 // len(seeds), 1_000), 10_000)
        self._seed_period = _SEED_PERIODS.get(family, usual_period)
        try:
            self._pools = Pools(self._open, len(seeds))
        except RuntimeError as error:
            if "failed to open" not in str(error):
                raise
            message = f"--env-id {task} needs a data file that envpool lacks here: {error}"
            raise UsageError(message) from error

        spec, self._config = self._pools.first_pool.spec, self._pools.first_pool.config
        protocol = f"{task} on envpool"
        if self._options.get("post_constraint") and task in DIFFERENCES:
            protocol += ", with contact forces"
        elif difference := DIFFERENCES.get(task):
            protocol += f"; unlike Gymnasium's, {difference}"
        if atari_protocol is not None:
            game = task.removesuffix("-v5")
            protocol = atari_protocol.describe(game, request.episodic_life, "envpool", self._config)
            request = dataclasses.replace(request, frame_size=None, frame_stack=None)
        elif family == "vizdoom":
            stack = request.frame_stack or atari.STACK
            request = dataclasses.replace(request, frame_size=None, frame_stack=stack)

        with warnings.catch_warnings():  # about the spaces that envpool builds on first use
            warnings.filterwarnings("ignore", ".*(precision lowered|overflow encountered)")
            action_space = spec.action_space
            obs_space = _corrected(spec.observation_space, family)
        is_masked = wants_mask(action_space, request)
        self._parts = split_space(obs_space, request, is_masked)
        self._keys = [part.keys for part in self._parts.arrays]
        self._has_info_mask = is_masked and f"info:{_INFO_MASK_KEY}" in spec._state_keys
        time_limit = spec.config.max_episode_steps
        time_limit = None if time_limit == _NO_LIMIT else time_limit
        self._own_time_limit = None if family in _KEEP_TIME_LIMITS else time_limit

        first = self._reseed(np.zeros(len(seeds), int))
        is_atari = atari_protocol is not None
        super().__init__(
            request,
            self._parts,
            first,
            action_space,
            time_limit=time_limit,
            protocol=protocol,
            is_atari=is_atari,
            comes_stacked=is_atari and bool(self._options.get("gray_scale", True)),
        )
        # Classic control, and the smallest simulations.
        self.are_light = sum(batch[0].size for batch in first.arrays) <= 8
        self._has_numbers = bool(request.log_info or {"success", "is_success"} & self._info.keys())

    @property
    def ram(self) -> np.ndarray:
        return self._console["ram"].copy() if self.is_atari else super().ram

    def send(self, actions: ArrayLike) -> None:
        if getattr(getattr(actions, "device", None), "platform", None) == "cpu":
            return  # JAX has the same cores, and waiting for it here costs 5% on two
        actions = np.array(actions)  # may wait for a device, which is not the environments' time
        with timed("environments"):
            self._actions.check(actions, self.num_envs)
            self._pools.send(self._actions.decode(actions))

    def render(self) -> np.ndarray:
        return self._pools.first_pool.render([0])[0]

    def close(self) -> None:
        self._pools.close()

    def _open(self, seed_number: int) -> Any:
        seeds = numbered_seeds(self._seeds, seed_number)
        options = dict(num_envs=len(seeds), seed=seeds, **self._options)
        make = functools.partial(import_envpool().make_gymnasium, self._task, **options)
        pool = self._core.adopt(make) if self._core else make()
        # With one player these are the same. envpool would build its config at each step to see so.
        pool._infer_players_env_id = itemgetter("env_id")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(precision lowered|overflow encountered)")
            _ = pool.observation_space  # built on first use
        return pool

    def _restart(self, snapshot: Any, step: int) -> RawObs:
        return self._reseed(np.full(self.num_envs, step))

    def _reseed(self, numbers: np.ndarray) -> RawObs:
        obs, self._info = self._pools.start(numbers)
        self._console = self._info
        return self._raw(obs, self._info)

    def _plan_seeds(self, number: int, is_due: np.ndarray) -> None:
        self._pools.plan(number, is_due)

    def _hold(self, is_held: np.ndarray) -> None:
        self._pools.hold(is_held)

    def _step(self, actions: np.ndarray) -> Outcome:
        with self._core or nullcontext():
            obs, rewards, terminated, truncated, info = self._pools.step(actions)
        self._info = info
        game_over = has_ended = terminated | truncated
        after_resets = last = self._raw(obs, info)
        if self.is_atari:
            game_over = (info["terminated"] > 0) | truncated
            self.lost_life = info["lives"] < self._console["lives"]
            self._console = {name: info[name].copy() for name in ("lives", "ram")}
        if len(ended := has_ended.nonzero()[0]):
            with self._core or nullcontext():
                first_obs, reset_info = self._pools.after_ends(ended, actions, game_over)
            after_resets = self._with_resets(last, first_obs, reset_info)
            for name in self._console if self.is_atari else ():
                self._console[name][reset_info["env_id"]] = reset_info[name]
        if self._own_time_limit:
            is_overdue = (self._lengths + 1 >= self._own_time_limit) & ~has_ended
            if len(overdue := is_overdue.nonzero()[0]):
                after_resets = self._with_resets(after_resets, *self._pools.reset(overdue))
                truncated, game_over = truncated | is_overdue, game_over | is_overdue
        return Outcome(last, rewards, terminated, truncated, game_over, after_resets)

    def _raw(self, obs: Any, info: dict[str, Any]) -> RawObs:
        arrays = [leaf_at(obs, keys) for keys in self._keys]
        if self._parts.has_mask:
            return RawObs(arrays, obs[MASK_KEY])
        return RawObs(arrays, info[_INFO_MASK_KEY] if self._has_info_mask else None)

    def _with_resets(self, raw: RawObs, first_obs: Any, reset_info: dict[str, Any]) -> RawObs:
        def merged(batch: np.ndarray, rows: np.ndarray) -> np.ndarray:
            batch = batch.copy()
            batch[reset_info["env_id"]] = rows
            return batch

        first = self._raw(first_obs, reset_info)
        masks = None if raw.masks is None else merged(raw.masks, first.masks)
        return RawObs(list(map(merged, raw.arrays, first.arrays)), masks)

    def _info_of(self, env: int) -> dict[str, Any]:
        columns: Any = {
            key: column for key, column in self._info.items() if key not in _BOOKKEEPING
        }
        return _row(columns, env)

    def _successes(self) -> np.ndarray | None:
        return self._info.get("success")

    def _take_numbers(self, env: int) -> dict[str, float]:
        return super()._take_numbers(env) if self._has_numbers else {}

    def _find_goal_reward(self) -> tuple[GoalReward, bool]:
        return goals.of_envpool(self._task, self._config), False


def _useful_threads(family: str, count: int) -> int:
    """By itself envpool counts all the machine's cores, whatever this process may use."""
    is_quicker_than_a_wake_up = family in ("classic_control", "toy_text") and count <= 64
    return 1 if is_quicker_than_a_wake_up else min(count, system.core_count())


def _options(family: str, protocol: atari.Protocol | None, request: Request) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if protocol is not None:
        assert protocol.frame_skip is not None
        options = {
            "max_episode_steps": atari.MAX_FRAMES // protocol.frame_skip,
            "repeat_action_probability": protocol.sticky,
            "frame_skip": protocol.frame_skip,
            **protocol.start_options(),
            "episodic_life": request.episodic_life,
            "img_height": protocol.frame_size[0],
            "img_width": protocol.frame_size[1],
            "stack_num": protocol.stack,
        }
    elif family == "vizdoom":  # one Discrete for the buttons, and single frames for us to stack
        height, width = request.frame_size or atari.FRAME_SIZE
        options = dict(use_combined_action=True, stack_num=1, img_height=height, img_width=width)
    options |= request.kwargs
    if request.time_limit is not None:
        options["max_episode_steps"] = request.time_limit
    if request.playing and request.playing.step_limit:
        options["max_episode_steps"] = request.playing.step_limit
    if request.render:
        options["render_mode"] = "rgb_array"
    return options


def _check(task: str, family: str, options: dict[str, Any], request: Request) -> None:
    """Finds what it can before a pool exists, as a mistake in one may end the process."""
    if taken := request.kwargs.keys() & _SET_BY_US.keys():
        raise UsageError(f"--env-kwargs {min(taken)}: use {_SET_BY_US[min(taken)]}")
    for key in request.kwargs.keys() & {"noop_max", "frame_skip", "frame_stack"}:
        if not (isinstance(request.kwargs[key], int) and request.kwargs[key] >= 1):
            raise UsageError(f"--env-kwargs {key} must be a whole number, 1 or more")
    if task in MULTIPLAYER_MAPS:
        raise UsageError(f"--env-id {task} is for several players, and a script trains one agent")
    if task == "VizdoomCustom-v1" and not {"cfg_path", "wad_path"} <= request.kwargs.keys():
        raise UsageError(f"--env-id {task} needs --env-kwargs cfg_path=FILE wad_path=FILE")
    make_spec = import_envpool().make_spec
    try:
        spec = make_spec(task, **options)
    except ImportError as error:
        raise missing_library(task, family, error) from error
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        if not request.kwargs:
            raise
        raise _bad_kwargs(task, request.kwargs, error) from error
    if (players := spec.config.max_num_players) > 1:
        raise UsageError(f"--env-id {task} is for {players} players, and a script trains one agent")


@functools.cache
def _prepare_to_draw(task: str) -> None:
    """`render` raises where EGL fails, while `from_pixels` aborts the process from a thread."""
    envpool = import_envpool()
    # MuJoCo cannot find the renamed libEGL that envpool 1.2.5 brings, unless its names are global.
    for library in Path(envpool.__file__).parent.with_name("envpool.libs").glob("libEGL-*"):
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(precision lowered|overflow encountered)")
        pool = envpool.make_gymnasium(task, num_envs=1, render_mode="rgb_array")
        pool.reset()
    try:
        pool.render([0])
    except RuntimeError as error:
        raise UsageError(
            f"--env-id {task}: MuJoCo needs an EGL driver to draw images ({error}). "
            "On Debian or Ubuntu: apt-get install libegl1 libopengl0 libegl-mesa0 libgl1-mesa-dri"
        ) from error
    finally:
        pool.close()


def _bad_kwargs(task: str, kwargs: dict[str, Any], error: Exception) -> UsageError:
    defaults = import_envpool().make_spec(task).config._asdict()
    for key, value in kwargs.items():
        try:
            import_envpool().make_spec(task, **{key: value})
        except (TypeError, ValueError, RuntimeError, AssertionError):
            if key in defaults:
                problem = f"cannot be {value!r} in {task}, where its default is {defaults[key]!r}"
            else:
                known = difflib.get_close_matches(key, defaults) or sorted(defaults)
                problem = f"is not an option of envpool's {task}, which has {', '.join(known)}"
            return UsageError(f"--env-kwargs {key} {problem}")
    return UsageError(f"--env-kwargs: envpool's {task} refuses them: {error}")


def _corrected(space: Any, family: str, name: str = "") -> spaces.Space:
    """The space with its keys in order, and with what envpool's types cannot say."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: _corrected(space[key], family, key) for key in sorted(space)})
    if family == "minigrid" and name == "mission":
        return spaces.Text(space.shape[0])
    if isinstance(space, spaces.Discrete) and name in _COUNTS:
        return spaces.Box(0, int(space.n), (), np.int32)
    return space


class Pools:
    """Environments that are spread over several pools, and step as if they were in one.

    envpool takes seeds only when a pool is made. So an environment gets a new seed by moving to its
    place in a newer pool, and a pool is freed when its last environment has left.
    """

    def __init__(self, open_pool: Callable[[int], Any], count: int) -> None:
        """`open_pool(number)` makes a pool of `count` environments with that number's seeds."""
        self._open_pool, self._all = open_pool, np.arange(count)
        self._pools = {0: open_pool(0)}
        self._numbers = np.zeros(count, int)  # of each environment's pool
        self._next_numbers = self._numbers.copy()  # for its next game
        self._is_held = np.zeros(count, bool)
        self._first: Any = None  # the observations and infos of `start`
        self._sent: np.ndarray | None = None  # the actions of a step that has begun
        self._groups: list[tuple[Any, np.ndarray]] = []  # each pool, with its environments
        self._regroup()

    @property
    def first_pool(self) -> Any:
        """That of the first environment."""
        return self._pools[self._numbers[0]]

    def start(self, numbers: np.ndarray) -> tuple[Any, Any]:
        """The first observations and infos. Those with number 0 must not have taken a step."""
        moving = np.flatnonzero(numbers)
        self._pools = {0: self._pools[0]} if len(moving) < len(numbers) else {}
        self._groups = []  # so that the old pools' memory is free for the new ones
        self._is_held[:], self._sent = False, None
        self._next_numbers = numbers.copy()
        self._first = self._first or self._pools[0].reset()
        if len(moving):
            first = _joined([_rows(self._first, np.flatnonzero(numbers == 0)), self.reset(moving)])
            self._first = _rows(first, np.argsort(first[1]["env_id"]))
        self._regroup()
        return self._first

    def plan(self, number: int, is_due: np.ndarray) -> None:
        """These environments play their next game in the pool of that number."""
        self._next_numbers[is_due] = number
        self._regroup()

    def hold(self, is_held: np.ndarray) -> None:
        """These stay as `start` left them, whatever their actions."""
        self._is_held = is_held
        self._regroup()

    def send(self, actions: np.ndarray) -> None:
        """Begin a step, unless it has begun."""
        if self._sent is not None:
            if not np.array_equal(actions, self._sent):
                raise UsageError("envs.step must be given the actions that envs.send was given")
        elif self._is_whole:
            self._groups[0][0].send(actions)
        else:
            for pool, envs in self._groups:
                pool.send(actions[envs], envs)
        self._sent = actions

    def step(self, actions: np.ndarray) -> Any:
        self.send(actions)
        results, self._sent = [pool.recv() for pool, _ in self._groups], None
        if self._is_whole:
            return results[0]
        if len(self._held):
            obs, info = _rows(self._first, self._held)
            no = np.zeros(len(self._held), bool)
            results.append((obs, no.astype(np.float32), no, no, info))
        return _joined(results, self._order)

    def after_ends(self, envs: np.ndarray, actions: np.ndarray, game_over: np.ndarray) -> Any:
        """What follows these episodes' ends, as observations and infos in any order.

        The step after an end only resets. `reset` would restart the whole game after a lost life.
        """
        if self._is_settled:
            return self._groups[0][0].step(actions[envs], envs)[::4]
        moves = game_over[envs] & (self._next_numbers[envs] != self._numbers[envs])
        results = [pool.step(actions[own], own)[::4] for pool, own in self._by_pool(envs[~moves])]
        return _joined([*results, self.reset(envs[moves])] if moves.any() else results)

    def reset(self, envs: np.ndarray) -> Any:
        """Start new games. Returns observations and infos in any order."""
        self._numbers[envs] = self._next_numbers[envs]
        self._pools = {
            number: self._pools[number] if number in self._pools else self._open_pool(number)
            for number in set(self._numbers.tolist())
        }
        self._regroup()
        return _joined([pool.reset(own) for pool, own in self._by_pool(envs)])

    def close(self) -> None:
        """A pool ends its threads only when it is freed."""
        self._pools, self._groups = {}, []

    def _by_pool(self, envs: np.ndarray) -> list[tuple[Any, np.ndarray]]:
        shares = [(pool, envs[self._numbers[envs] == n]) for n, pool in self._pools.items()]
        return [(pool, own) for pool, own in shares if len(own)]

    def _regroup(self) -> None:
        self._groups = self._by_pool(self._all[~self._is_held])
        self._held = self._all[self._is_held]
        self._order = np.argsort(np.concatenate([*(own for _, own in self._groups), self._held]))
        self._is_whole = len(self._groups) == 1 and not len(self._held)
        self._is_settled = self._is_whole and (self._numbers == self._next_numbers).all()


def _joined(trees: list[Any], order: np.ndarray | None = None) -> Any:
    joined = optree.tree_map(lambda *rows: np.concatenate(rows), *trees) if trees[1:] else trees[0]
    return joined if order is None else _rows(joined, order)


def _row(tree: Any, row: int) -> Any:
    return optree.tree_map(lambda batch: np.asarray(batch)[row], tree)


def _rows(tree: Any, rows: np.ndarray) -> Any:
    return optree.tree_map(lambda batch: batch.take(rows, axis=0), tree)


# The families. Each is loaded only when an id asks for it.

# How the ids of each family begin. An id that fits none is looked for in all.
FAMILIES = {
    "atari": r"[A-Za-z0-9]+-v5",
    "classic_control": r"(phys2d/)?(CartPole|Pendulum|MountainCar(Continuous)?|Acrobot)-",
    "box2d": r"CarRacing|BipedalWalker|LunarLander",
    "toy_text": r"(tabular/)?(Catch|FrozenLake|Taxi|NChain|CliffWalking|Blackjack)",
    "mujoco.gym": r"(Ant|HalfCheetah|Hopper|Humanoid(Standup)?|Inverted\w+|Pusher|Reacher|Swimmer"
    r"|Walker2d)-",
    "mujoco.dmc": r"(Acrobot|BallInCup|Cartpole|Cheetah|Dog|Finger|Fish|Hopper|Humanoid|Lqr"
    r"|Manipulator|Pendulum|PointMass|Quadruped|Reacher|Stacker|Swimmer|Walker)[A-Z]\w*-v1",
    "mujoco.robotics": r"Fetch|Hand|Adroit|PointMaze|FrankaKitchen",
    "mujoco.metaworld": r"MetaWorld/",
    "mujoco.myosuite": r"[mM]yo|motor",
    "mujoco.playground": r"MuJoCoPlayground/|Aero|Aloha|Apollo|Barkour|Berkeley|G1|Go1[A-Z]"
    r"|H1|Leap[A-Z]|Op3|Panda|Spot|T1",
    "minigrid": r"MiniGrid-|BabyAI-",
    "gfootball": r"gfootball/",
    "highway": r"(?i:exit|highway|intersection|lane-?keeping|merge|parking|racetrack|roundabout"
    r"|two-?way|u-?turn)",
    "jumanji": r"Jumanji/|(BinPack|(Multi)?CVRP|Cleaner|Connector|FlatPack|Game2048|GraphColoring"
    r"|JobShop|Knapsack|LevelBasedForaging|MMST|Maze|Minesweeper|PacMan|RobotWarehouse|RubiksCube"
    r"|SearchAndRescue|SlidingTilePuzzle|Snake|Sokoban|Sudoku|TSP|Tetris)-",
    "procgen": r"[A-Z][a-z]+(Easy|Hard|Extreme|Memory|Exploration)-v0",
    "vizdoom": r"D\d[A-Z]|Basic|Cig|Deadly|Deathmatch|DefendThe|HealthGathering|MultiDuel|MyWayHome"
    r"|PredictPosition|RocketBasic|SimplerBasic|TakeCover|Vizdoom",
    "pgx": r"(Chinese)?Go\d+x|(TicTacToe|ConnectFour|Hex|Othello|\w+Poker|\w+Holdem|Play2048"
    r"|\w*Shogi|Backgammon|\w*Chess|\w+Mahjong)-v1",
}

# Where envpool's task is not the one of that name in Gymnasium.
DIFFERENCES = {
    "Humanoid-v4": "it observes zero contact forces",
    "HumanoidStandup-v4": "it observes zero contact forces, and rewards differ by up to 2",
    "Pendulum-v1": "it integrates the unclipped speed, as v0 does",
}

# The options that make it the same, where there are any.
CORRECTIONS = {task: {"post_constraint": True} for task in ("Humanoid-v4", "HumanoidStandup-v4")}

# Doom's maps for several players. envpool declares one player for them, and then crashes.
MULTIPLAYER_MAPS = ("Cig-v1", "MultiDuel-v1")

_DEBIAN_PACKAGES = {
    "libEGL": "libegl1 libopengl0",
    "libOpenGL": "libegl1 libopengl0",
    "libQt5": "libqt5gui5",
}


@functools.cache
def import_envpool() -> Any:
    """With no family loaded. A plain import loads all, which needs libEGL and takes 3 s: about as
    long as all the rest of a run's start. The name `envpool.entry` is private.
    """
    if "envpool" not in sys.modules:
        sys.modules["envpool.entry"] = ModuleType("envpool.entry")
        try:
            importlib.import_module("envpool")
        finally:
            del sys.modules["envpool.entry"]  # `import envpool.entry` still loads the rest
    return sys.modules["envpool"]


def family_ids(family: str) -> list[str]:
    """Load one family of environments, such as "atari" or "mujoco.gym", and list its ids."""
    specs = import_envpool().registration.registry.specs
    importlib.import_module(f"envpool.{family}.registration")
    return [task for task, (module, *_) in specs.items() if module == f"envpool.{family}"]


def likely_family(task: str, among: Iterable[str] = FAMILIES) -> str | None:
    """Loads only the families whose ids look like this one."""
    for family in among:
        try:
            if re.match(FAMILIES[family], task) and task in family_ids(family):
                return family
        except (ImportError, OSError) as error:
            raise missing_library(task, family, error) from error
    return None


def all_ids() -> dict[str, str]:
    """The family of each id, among the families that this machine can load."""
    ids: dict[str, str] = {}
    for family in FAMILIES:
        with suppress(ImportError, OSError):
            ids |= dict.fromkeys(family_ids(family), family)
    return ids


def missing_library(task: str, family: str, error: BaseException) -> UsageError:
    cause = str(error.__cause__ or error)
    message = f"--env-id {task}: envpool's {family} lacks a system library ({cause})"
    for library, packages in _DEBIAN_PACKAGES.items():
        if library in cause:
            return UsageError(f"{message}. On Debian or Ubuntu: apt-get install {packages}")
    return UsageError(message)
