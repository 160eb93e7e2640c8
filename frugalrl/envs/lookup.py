"""From an id to the library that runs it."""

import difflib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Literal

import gymnasium as gym
import numpy as np
import psutil

from frugalrl.compute import machine
from frugalrl.envs import atari
from frugalrl.envs.base import Envs, hashed_seeds
from frugalrl.envs.on_envpool import EnvpoolEnvs, family_ids
from frugalrl.envs.on_gymnasium import GymnasiumEnvs
from frugalrl.errors import UsageError, blaming, warn

Backend = Callable[[list[int], int | None, bool], Envs]  # seeds, time limit, whether to render
MAX_FRAME_SIDE, MAX_FRAME_STACK = 4096, 256
_MANY_ENVS = 256


def make_envs(
    env_id: str,
    num_envs: int,
    seed: int | tuple[int, ...],
    *,
    actions: Literal["discrete", "continuous", "either"] | None = None,
    max_episode_steps: int | None = None,
    episodic_life: bool = False,
    render: bool = False,
    frame_size: Sequence[int] | None = None,
    frame_stack: int | None = None,
    sticky_actions: float | None = None,
) -> Envs:
    """Different seeds share no environment.

    `actions` is the kind of action that the caller needs. With "continuous" or "either",
    observations and continuous actions are flat vectors. `episodic_life` concerns Atari only, as
    does `sticky_actions`, which replaces the id's own chance of them.
    `frame_size` is a height and a width, or one number for both. Without it and `frame_stack`,
    Atari has four 84x84 frames, and other environments have their own observations.
    """
    if frame_size is not None and not (
        len(frame_size) in (1, 2) and max(frame_size) <= MAX_FRAME_SIDE
    ):
        raise UsageError(f"--frame-size takes a height and a width, each up to {MAX_FRAME_SIDE}")
    if (frame_stack or 0) > MAX_FRAME_STACK:
        raise UsageError(f"--frame-stack must be {MAX_FRAME_STACK} or less, not {frame_stack}")
    size = (frame_size[0], frame_size[-1]) if frame_size else None
    try:
        with blaming(f"the environment {env_id}"):
            backend = _backend(env_id.strip(), episodic_life, size, frame_stack, sticky_actions)
            if num_envs > _MANY_ENVS:
                _check_room_for(num_envs, backend)
            envs = backend(hashed_seeds(seed, num_envs), max_episode_steps, render)
    except gym.error.Error as error:
        raise UsageError(f"--env-id {env_id}: {error}") from error
    if sticky_actions and not envs.is_atari:
        envs.close()
        raise UsageError(f"--sticky-actions applies to Atari only, not to {env_id}")
    if misfit := _misfit(envs, actions):
        envs.close()
        raise UsageError(f"--env-id {env_id}: this script needs {misfit}")
    if actions in ("continuous", "either"):
        envs.use_vectors()
    envs.remake = functools.partial(
        make_envs,
        env_id,
        actions=actions,
        max_episode_steps=max_episode_steps,
        episodic_life=episodic_life,
        frame_size=frame_size,
        frame_stack=frame_stack,
        sticky_actions=sticky_actions,
    )
    return envs


def _misfit(envs: Envs, actions: str | None) -> str | None:
    space = envs.action_space
    is_discrete = isinstance(space, gym.spaces.Discrete)
    if actions == "discrete" and not is_discrete:
        return f"discrete actions, not {space}"
    if actions == "continuous" or (actions == "either" and not is_discrete):
        if not (isinstance(space, gym.spaces.Box) and space.low.dtype.kind == "f"):
            return f"{'discrete or ' * (actions == 'either')}continuous actions, not {space}"
        if not (np.abs([space.low, space.high]) < 1e30).all():  # some write the largest float
            return f"finite bounds on the actions, not {space}"
    if actions in ("continuous", "either") and envs.obs.ndim > 2 and envs.obs.dtype == np.uint8:
        return "vectors as observations, not pictures"
    return None


def _check_room_for(num_envs: int, backend: Backend) -> None:
    with backend([0], None, False):  # loads the libraries
        before = psutil.Process().memory_info().rss
        with backend(list(range(count := 32)), None, False) as some:
            growth = psutil.Process().memory_info().rss - before
    each = max(growth / count, 4096) + 8 * some.obs[0].nbytes  # a round holds several copies
    free, limit = machine.free_memory()
    if num_envs * each > free:
        raise UsageError(
            f"--num-envs {num_envs} needs about {num_envs * each / 1e9:,.1f} GB of RAM, but there "
            f"is {free / 1e9:.1f} GB ({limit}). About {free / each / 2:.0f} would fit."
        )


def _backend(
    env_id: str,
    episodic_life: bool,
    frame_size: tuple[int, int] | None,
    frame_stack: int | None,
    sticky: float | None,
) -> Backend:
    on_gymnasium = functools.partial(GymnasiumEnvs, frame_size=frame_size, frame_stack=frame_stack)
    module, _, name = env_id.rpartition(":")
    if module not in ("", "ale_py"):
        _import_from_user(module, env_id)
        return functools.partial(on_gymnasium, _registered(name, known=[]))

    games = [task.removesuffix("-v5") for task in family_ids("atari")]
    atari_ids = {spelling: game for game in games for spelling in atari.spellings(game)}
    if game := atari_ids.get(name):
        protocol = atari.spellings(game)[name]._replace(
            frame_size=frame_size or atari.FRAME_SIZE, stack=frame_stack or atari.STACK
        )
        if sticky is not None:
            protocol = protocol._replace(sticky=sticky)
        if protocol.frame_skip is not None:
            return functools.partial(
                EnvpoolEnvs, f"{game}-v5", atari_protocol=protocol, episodic_life=episodic_life
            )
        ale_py = importlib.import_module("ale_py")  # registers its ids
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        return functools.partial(
            GymnasiumEnvs, name, atari_protocol=protocol, episodic_life=episodic_life
        )

    pooled = family_ids("classic_control") + family_ids("box2d")
    # Those of dm_control, such as CheetahRun-v1, are not in Gymnasium's registry.
    is_unknown = name not in pooled and name not in gym.registry
    if is_unknown or (name in gym.registry and "mujoco" in str(gym.registry[name].entry_point)):
        try:
            pooled += family_ids("mujoco.dmc" if is_unknown else "mujoco.gym")
        except (ImportError, OSError) as error:
            advice = (
                "needs the system libraries libEGL and libOpenGL. On Debian or Ubuntu: "
                f"apt-get install libegl1 libopengl0 ({error})"
            )
            if not is_unknown:
                raise UsageError(f"--env-id {name}: MuJoCo {advice}") from error
            warn(f"{name} may be of dm_control, which {advice}")
    if name not in pooled:
        return functools.partial(on_gymnasium, _registered(name, known=[*atari_ids, *pooled]))
    if frame_size or frame_stack:
        raise UsageError(f"--frame-size and --frame-stack do not apply to {name}")
    return functools.partial(EnvpoolEnvs, name)


def _registered(name: str, known: list[str]) -> str:
    if name in gym.registry:
        return name
    ids = {other.lower(): other for other in [*known, *gym.registry]}
    nearest = [ids[match] for match in difflib.get_close_matches(name.lower(), ids, n=4)]
    hint = f"Nearest: {', '.join(nearest)}." if nearest else "For your own, write module:id."
    raise UsageError(f"--env-id {name} is not a known environment. {hint}")


def _import_from_user(module: str, env_id: str) -> None:
    if not all(part.isidentifier() for part in module.split(".")) or module.endswith(".py"):
        raise UsageError(f"--env-id {env_id}: write module:id, with a module as for `import`")
    if os.getcwd() not in sys.path:  # `python folder/script.py` searches only that folder
        sys.path.append(os.getcwd())
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(f"--env-id {env_id}: {error}") from error
