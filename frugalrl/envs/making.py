"""`make_envs`: its keywords, their checks, and the room that many environments need."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, get_args

import gymnasium as gym

from frugalrl import credentials
from frugalrl.compute import machine
from frugalrl.envs import arguments, faults, lookup
from frugalrl.envs.base import Envs, hashed_seeds
from frugalrl.envs.request import ActionKind, Channels, Playing, Request
from frugalrl.envs.spec import leaves_of
from frugalrl.errors import UsageError

MAX_FRAME_SIDE, MAX_FRAME_STACK, MAX_PROCESSES = 4096, 256, 256
_MANY_ENVS = 256


def make_envs(
    env_id: str,
    num_envs: int,
    seed: int | tuple[int, ...],
    *,
    actions: ActionKind | None = None,
    max_episode_steps: int | None = None,
    episodic_life: bool = False,
    render: bool = False,
    frame_size: Sequence[int] | None = None,
    frame_stack: int | None = None,
    sticky_actions: float | None = None,
    env_kwargs: Sequence[str] = (),
    env_wrappers: Sequence[str] = (),
    backend: lookup.Backend = "auto",
    processes: int = 0,
    log_info: Sequence[str] = (),
    structured: bool = False,
    channels: Channels = "auto",
    grids: Sequence[str] | None = None,
    playing: Playing | None = None,
) -> Envs:
    """`env_id` is an id, `module:id`, `module:Class` or `module:function`.

    Different seeds share no environment.

    actions: the kind that the caller needs. "discrete" is one integer, for a combination if there
        are several choices, and "choices" is an integer for each. With "continuous" or "either",
        continuous actions are flat vectors, and so are observations unless `structured` is set.
    episodic_life, sticky_actions: for Atari only. The second replaces the id's own chance.
    frame_size, frame_stack: for each picture. The size is a height and a width, or one number for
        both. Without them Atari has four 84x84 frames, and others have their own observations.
    env_kwargs: words such as "size=8", for the environment's constructor or for envpool.
    env_wrappers: words such as "module:Name", innermost first. They imply Gymnasium.
    backend: who runs an id that both libraries have.
    processes: more than 1 steps Gymnasium's environments in that many, with the same results.
    log_info: keys of the info at an episode's end, for `Episode.numbers`.
    structured: keep dicts and tuples as dicts of arrays, and add a mask of legal actions if the
        environment has one. Otherwise all but a lone Box is joined into one vector.
    channels: where the environment's pictures have theirs.
    grids: the names of the leaves whose whole numbers name things. By default this is guessed.
    playing: what an evaluation adds, such as the frozen statistics of the model's wrappers.
    """
    _check_choice("actions", actions, (*get_args(ActionKind), None))
    _check_choice("--env-backend", backend, get_args(lookup.Backend))
    _check_choice("channels", channels, get_args(Channels))
    if frame_size is not None and not (
        len(frame_size) in (1, 2) and max(frame_size) <= MAX_FRAME_SIDE
    ):
        raise UsageError(f"--frame-size takes a height and a width, each up to {MAX_FRAME_SIDE}")
    if (frame_stack or 0) > MAX_FRAME_STACK:
        raise UsageError(f"--frame-stack must be {MAX_FRAME_STACK} or less, not {frame_stack}")
    if not 0 <= processes <= MAX_PROCESSES:
        raise UsageError(f"--env-processes must be from 0 to {MAX_PROCESSES}, not {processes}")
    credentials.remember({"env_kwargs": tuple(env_kwargs)})
    request = Request(
        env_id=env_id.strip(),
        actions=actions,
        time_limit=max_episode_steps,
        episodic_life=episodic_life,
        render=render,
        frame_size=(frame_size[0], frame_size[-1]) if frame_size else None,
        frame_stack=frame_stack,
        kwargs=arguments.parse_kwargs(env_kwargs),
        wrappers=tuple(env_wrappers),
        processes=processes,
        log_info=tuple(log_info),
        structured=structured,
        channels=channels,
        grids=None if grids is None else tuple(grids),
        playing=playing,
    )
    try:
        with faults.blaming_environment(request.env_id):
            make = lookup.find(request, backend, sticky_actions)
            plain = dataclasses.replace(request, processes=0, render=False)
            check_room_for(
                num_envs, lambda n: make(plain, list(range(n))), f"--num-envs {num_envs}"
            )
            envs = make(request, hashed_seeds(seed, num_envs))
    except gym.error.Error as error:
        raise UsageError(f"--env-id {env_id}: {error}") from error
    if sticky_actions and not envs.is_atari:
        envs.close()
        raise UsageError(f"--sticky-actions applies to Atari only, not to {env_id}")
    if processes > 1 and envs.backend == "envpool":
        faults.warn_once(f"--env-processes does nothing for {env_id}: envpool has its own threads")
    envs.remake = functools.partial(
        make_envs,
        env_id,
        actions=actions,
        max_episode_steps=max_episode_steps,
        episodic_life=episodic_life,
        frame_size=frame_size,
        frame_stack=frame_stack,
        sticky_actions=sticky_actions,
        env_kwargs=env_kwargs,
        env_wrappers=env_wrappers,
        backend=backend,
        processes=processes,
        log_info=log_info,
        structured=structured,
        channels=channels,
        grids=envs.grids,  # a guess from other first observations might differ
    )
    return envs


def _check_choice(name: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if value not in allowed:
        raise UsageError(f"{name} must be one of {', '.join(map(str, allowed))}, not {value!r}")


def check_room_for(num_envs: int, make: Callable[[int], Envs], flags: str) -> None:
    """Refuse many environments before they are made, from what a few take."""
    if num_envs <= _MANY_ENVS:
        return
    with make(1):  # loads the libraries
        before = machine.resident_memory()
        with make(count := 32) as some:
            growth = machine.resident_memory() - before
    obs_bytes = sum(batch[0].nbytes for _, batch in leaves_of(some.obs))
    each = max(growth / count, 4096) + 8 * obs_bytes  # a round holds several copies
    free, limit = machine.free_memory()
    if num_envs * each > free:
        raise UsageError(
            f"{flags} needs about {num_envs * each / 1e9:,.1f} GB of RAM, but there is "
            f"{free / 1e9:.1f} GB ({limit}). About {free / each / 2:.0f} environments would fit."
        )
