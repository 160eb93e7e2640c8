"""From an id to the library that runs it."""

import difflib
import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Literal

import gymnasium as gym
import numpy as np

from frugalrl.envs import atari
from frugalrl.envs.base import Envs
from frugalrl.envs.on_envpool import EnvpoolEnvs, family_ids
from frugalrl.envs.on_gymnasium import GymnasiumEnvs
from frugalrl.errors import UsageError


def make_envs(
    env_id: str,
    num_envs: int,
    seed: int | tuple[int, ...],
    *,
    actions: Literal["discrete"] | None = None,
    max_episode_steps: int | None = None,
    episodic_life: bool = False,
    render: bool = False,
) -> Envs:
    """Different seeds share no environment.

    `actions` is the kind of action that the caller needs. `episodic_life` concerns Atari only.
    """
    seeds = (np.random.SeedSequence(seed).generate_state(num_envs) >> 1).tolist()  # int32
    try:
        envs = _backend(env_id.strip(), episodic_life)(seeds, max_episode_steps, render)
    except gym.error.Error as error:
        raise UsageError(f"--env-id {env_id}: {error}") from error
    if actions == "discrete" and not isinstance(envs.action_space, gym.spaces.Discrete):
        envs.close()
        raise UsageError(
            f"--env-id {env_id}: this script needs discrete actions, not {envs.action_space}"
        )
    envs.remake = functools.partial(
        make_envs, env_id, max_episode_steps=max_episode_steps, episodic_life=episodic_life
    )
    return envs


def _backend(env_id: str, episodic_life: bool) -> Callable[[list[int], int | None, bool], Envs]:
    module, _, name = env_id.rpartition(":")
    if module not in ("", "ale_py"):
        _import_from_user(module, env_id)
        return _on_gymnasium(name, known=[])

    games = [task.removesuffix("-v5") for task in family_ids("atari")]
    atari_ids = {spelling: game for game in games for spelling in atari.spellings(game)}
    if game := atari_ids.get(name):
        protocol = atari.spellings(game)[name]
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
    if name in gym.registry and "mujoco" in str(gym.registry[name].entry_point):
        try:
            pooled += family_ids("mujoco.gym")
        except (ImportError, OSError) as error:
            raise UsageError(
                f"--env-id {name}: MuJoCo needs the system libraries libEGL and libOpenGL. On "
                f"Debian or Ubuntu: apt-get install libegl1 libopengl0 ({error})"
            ) from error
    if name in pooled:
        return functools.partial(EnvpoolEnvs, name)
    return _on_gymnasium(name, known=[*atari_ids, *pooled])


def _on_gymnasium(name: str, known: list[str]) -> Callable[[list[int], int | None, bool], Envs]:
    if name in gym.registry:
        return functools.partial(GymnasiumEnvs, name)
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
