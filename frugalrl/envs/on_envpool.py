"""Environments run by envpool."""

import ctypes
import dataclasses
import difflib
import functools
import sys
import warnings
from contextlib import AbstractContextManager, nullcontext
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from frugalrl.compute import machine
from frugalrl.envs import atari, families, goals, infos, one_core, parts
from frugalrl.envs.actions import wants_mask
from frugalrl.envs.base import Envs, GoalReward, numbered_seeds
from frugalrl.envs.pools import Pools
from frugalrl.envs.request import Outcome, RawObs, Request
from frugalrl.envs.spec import MASK_KEY, leaf_at
from frugalrl.errors import UsageError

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
        # By itself envpool counts all the machine's cores, whatever this process may use.
        threads = {"num_threads": min(len(seeds), machine.core_count())}
        self._options = threads | options | _options(family, atari_protocol, request)
        if family != "atari" or request.kwargs:  # on Atari a check would load the game once more
            _check(task, family, self._options, request)
        if family.startswith("mujoco") and (request.render or self._options.get("from_pixels")):
            _prepare_to_draw(task)
        # Atari steps are long, and overlap with updates. Doom's run in processes of its own.
        is_short = family not in ("atari", "vizdoom")
        self._shares_core = len(seeds) == 1 and is_short and sys.platform == "linux"
        self._stepping: AbstractContextManager[None] = nullcontext()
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
        if self._options.get("post_constraint") and task in families.DIFFERENCES:
            protocol += ", with contact forces"
        elif difference := families.DIFFERENCES.get(task):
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
        self._parts = parts.split(obs_space, request, is_masked)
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

    def render(self) -> np.ndarray:
        return self._pools.first_pool.render([0])[0]

    def close(self) -> None:
        self._pools.close()

    def _open(self, seed_number: int) -> Any:
        seeds = numbered_seeds(self._seeds, seed_number)
        before = one_core.native_threads() if self._shares_core else set()
        make = families.envpool().make_gymnasium
        pool = make(self._task, num_envs=len(seeds), seed=seeds, **self._options)
        # With one player these are the same. envpool would build its config at each step to see so.
        pool._infer_players_env_id = itemgetter("env_id")
        if self._shares_core:
            self._stepping = one_core.SharedCore(one_core.native_threads() - before)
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
        with self._stepping:
            obs, rewards, terminated, truncated, info = self._pools.step(actions)
        self._info = info
        game_over = has_ended = terminated | truncated
        after_resets = last = self._raw(obs, info)
        if self.is_atari:
            game_over = (info["terminated"] > 0) | truncated
            self.lost_life = info["lives"] < self._console["lives"]
            self._console = {name: info[name].copy() for name in ("lives", "ram")}
        if len(ended := has_ended.nonzero()[0]):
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
        return infos.row_of({k: v for k, v in self._info.items() if k not in _BOOKKEEPING}, env)

    def _successes(self) -> np.ndarray | None:
        return self._info.get("success")

    def _take_numbers(self, env: int) -> dict[str, float]:
        return super()._take_numbers(env) if self._has_numbers else {}

    def _find_goal_reward(self) -> tuple[GoalReward, bool]:
        return goals.of_envpool(self._task, self._config), False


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
    if task in families.MULTIPLAYER_MAPS:
        raise UsageError(f"--env-id {task} is for several players, and a script trains one agent")
    if task == "VizdoomCustom-v1" and not {"cfg_path", "wad_path"} <= request.kwargs.keys():
        raise UsageError(f"--env-id {task} needs --env-kwargs cfg_path=FILE wad_path=FILE")
    make_spec = families.envpool().make_spec
    try:
        spec = make_spec(task, **options)
    except ImportError as error:
        raise families.missing_library(task, family, error) from error
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        if not request.kwargs:
            raise
        raise _bad_kwargs(task, request.kwargs, error) from error
    if (players := spec.config.max_num_players) > 1:
        raise UsageError(f"--env-id {task} is for {players} players, and a script trains one agent")


@functools.cache
def _prepare_to_draw(task: str) -> None:
    """`render` raises where EGL fails, while `from_pixels` aborts the process from a thread."""
    envpool = families.envpool()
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
            f"--env-id {task}: MuJoCo needs an EGL driver to draw pictures ({error}). "
            "On Debian or Ubuntu: apt-get install libegl1 libopengl0 libegl-mesa0 libgl1-mesa-dri"
        ) from error
    finally:
        pool.close()


def _bad_kwargs(task: str, kwargs: dict[str, Any], error: Exception) -> UsageError:
    defaults = families.envpool().make_spec(task).config._asdict()
    for key, value in kwargs.items():
        try:
            families.envpool().make_spec(task, **{key: value})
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
