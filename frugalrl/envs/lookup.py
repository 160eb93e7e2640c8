"""From an id to the library that runs it."""

import difflib
import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any, Literal

import gymnasium as gym
from gymnasium.envs import registration

from frugalrl.envs import arguments, atari, families
from frugalrl.envs.base import Envs
from frugalrl.envs.on_envpool import EnvpoolEnvs
from frugalrl.envs.on_gymnasium import GymnasiumEnvs
from frugalrl.envs.request import Request
from frugalrl.errors import UsageError

Backend = Literal["auto", "envpool", "gymnasium"]
Maker = Callable[[Request, list[int]], Envs]  # takes a seed for each environment

_PREFER_ENVPOOL = ("classic_control", "box2d", "mujoco.gym")  # of the ids that both have


def find(request: Request, backend: Backend, sticky: float | None) -> Maker:
    if request.wrappers and backend == "envpool":
        raise UsageError("--env-wrappers are Gymnasium's, and do not go with --env-backend envpool")
    backend = "gymnasium" if request.wrappers else backend
    module, _, name = request.env_id.rpartition(":")
    if module not in ("", "ale_py"):
        if backend == "envpool":
            raise UsageError(f"--env-backend envpool cannot run {request.env_id}, which is Python")
        return _from_module(module, name, request.env_id)
    if backend != "envpool" and _is_users(name):
        return _on_gymnasium(name)
    if game := _atari_ids().get(name):
        if backend == "envpool" and families.likely_family(name, among=["jumanji"]):
            return _on_envpool(name, "jumanji")  # Tetris-v0 is both
        return _atari_game(game, name, request, backend, sticky)

    if name in gym.registry and backend != "envpool":
        is_the_same = name in families.CORRECTIONS or name not in families.DIFFERENCES
        among = _PREFER_ENVPOOL if backend == "auto" and is_the_same else ()
        if family := families.likely_family(name, among):
            return _on_envpool(name, family, **families.CORRECTIONS.get(name, {}))
        return _on_gymnasium(name)
    family = families.likely_family(name) or families.all_ids().get(name)
    if family is None and name in gym.registry:
        raise UsageError(f"--env-backend envpool: only Gymnasium has {name}")
    if family is None:
        raise _unknown(name, [*_atari_ids(), *families.all_ids(), *gym.registry])
    if backend == "gymnasium":
        flag = "--env-wrappers need" if request.wrappers else "--env-backend names"
        raise UsageError(
            f"{flag} Gymnasium, but only envpool has {name}. If a package registers it with "
            f"Gymnasium, write --env-id package:{name}"
        )
    return _on_envpool(name, family)


def is_atari(env_id: str) -> bool:
    module, _, name = env_id.strip().rpartition(":")
    return module in ("", "ale_py") and name in _atari_ids() and not _is_users(name)


def _on_envpool(name: str, family: str, **options: Any) -> Maker:
    return functools.partial(EnvpoolEnvs, name, family, None, **options)


def _on_gymnasium(name: str) -> Maker:
    return functools.partial(
        GymnasiumEnvs, gym.registry[name], name, None, is_users=_is_users(name)
    )


def _from_module(module_name: str, name: str, env_id: str) -> Maker:
    module = arguments.import_module(module_name, "--env-id", env_id)
    if name in gym.registry:
        return _on_gymnasium(name)
    if source := arguments.callable_in(module, name):
        return functools.partial(GymnasiumEnvs, source, env_id, None, is_users=True)
    own = [key for key, value in vars(module).items() if callable(value)]
    raise _unknown(name, gym.registry if "-" in name else [*own, *gym.registry])


@functools.cache
def _atari_ids() -> dict[str, str]:
    """The game of each spelling."""
    games = [task.removesuffix("-v5") for task in families.family_ids("atari")]
    return {spelling: game for game in games for spelling in atari.spellings(game)}


def _atari_game(
    game: str, name: str, request: Request, backend: Backend, sticky: float | None
) -> Maker:
    protocol = atari.spellings(game)[name]._replace(
        frame_size=request.frame_size or atari.FRAME_SIZE, stack=request.frame_stack or atari.STACK
    )
    sticky = request.kwargs.get("repeat_action_probability", sticky)
    if sticky is not None:
        protocol = protocol._replace(sticky=sticky)
    key = "frameskip" if backend == "gymnasium" else "frame_skip"  # as each library spells it
    if protocol.frame_skip is not None and key in request.kwargs:
        if not (type(skip := request.kwargs[key]) is int and skip > 0):
            raise UsageError(f"--env-kwargs {key} must be a whole number, 1 or more, for {name}")
        protocol = protocol._replace(frame_skip=skip)
    if protocol.frame_skip is not None and backend != "gymnasium":
        return functools.partial(EnvpoolEnvs, f"{game}-v5", "atari", protocol)
    if backend == "envpool":
        raise UsageError(f"--env-backend envpool cannot skip frames at random, as {name} does")
    importlib.import_module("ale_py")  # registers its ids
    if protocol.frame_skip is not None:
        name = f"ALE/{game.replace('3d', '3D')}-v5"
    if name not in gym.registry:
        raise _unknown(name, gym.registry)
    return functools.partial(GymnasiumEnvs, gym.registry[name], game, protocol)


def _is_users(name: str) -> bool:
    """Whether it is registered, and not as Gymnasium or ale-py register it."""
    if (spec := gym.registry.get(name)) is None:
        return False
    shipped = _as_shipped(str(spec.entry_point).startswith("ale_py")).get(name)
    return shipped is None or _essence(shipped) != _essence(spec)


@functools.cache
def _as_shipped(of_ale_py: bool) -> dict[str, registration.EnvSpec]:
    """Registers a library's ids again, apart: the user's may have replaced them before we came."""
    shipped: dict[str, registration.EnvSpec] = {}
    actual, registration.registry = registration.registry, shipped
    try:
        if of_ale_py:
            ale_py = importlib.import_module("ale_py.registration")
            ale_py.register_v0_v4_envs()
            ale_py.register_v5_envs()
        else:
            loader: Any = gym.envs.__loader__
            exec(loader.get_code(gym.envs.__name__), {"__name__": gym.envs.__name__})
    finally:
        registration.registry = actual
    return shipped


def _essence(spec: registration.EnvSpec) -> tuple[Any, ...]:
    entry_point = getattr(spec.entry_point, "__qualname__", spec.entry_point)
    return entry_point, repr(spec.kwargs), spec.max_episode_steps, spec.additional_wrappers


def _unknown(name: str, known: Iterable[str]) -> UsageError:
    ids = {other.lower(): other for other in known}
    nearest = [ids[match] for match in difflib.get_close_matches(name.lower(), ids, n=4)]
    own = "For your own, write module:id or module:Class."
    hint = f"Nearest: {', '.join(nearest)}." if nearest else own
    return UsageError(f"--env-id {name} is not a known environment. {hint}")
