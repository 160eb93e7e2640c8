"""The functions of a script that the library calls without entering `train`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from frugalrl.compute import jax_settings
from frugalrl.compute.updates import Update
from frugalrl.envs import Envs, Spec
from frugalrl.flags import AlgorithmArgs
from frugalrl.run.policies import Policy, PolicyWithMemory

MakeEnvs = Callable[..., Envs]
InitState = Callable[[Any, Spec], Any]


@dataclass(frozen=True)
class Workers:
    """Threads that each play their own environments, and compute a gradient."""

    count: Callable[[Any], int]  # (args)
    gradients: Update  # (args, state, batch), which each of them runs
    example_batch: Callable[[Any, Spec], tuple[Any, int]]  # (args, spec): a row's specs; the rows


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """With these the library plans the memory, evaluates, films, and builds Ray's actors."""

    make_envs: MakeEnvs  # (args, **options)
    init_state: InitState  # (args, spec); its field `model` is what gets evaluated
    update: Update  # (args, state, batch, ...)
    policy: Callable[..., Any]  # (args, model, obs, key), which gives the environment's actions
    make_store: Callable[[Any, Spec], Any] | None = None  # (args, spec): a replay or a rollout
    workers: Workers | None = None
    # (args, num_envs), for a policy with memory. It then takes a carry too, and returns the next.
    init_carry: Callable[[Any, int], Any] | None = None
    acts_ahead: bool = False  # whether the environments can step while an update is running

    def __post_init__(self) -> None:
        if not isinstance(self.update, Update):
            raise TypeError("an Algorithm's update must be decorated with @frugalrl.jit_update")


def policy_of(algorithm: Algorithm, args: Any) -> Policy | PolicyWithMemory:
    policy = functools.partial(algorithm.policy, args)
    if algorithm.init_carry is None:
        return policy
    return PolicyWithMemory(policy, functools.partial(algorithm.init_carry, args))


def build_envs(
    make_envs: MakeEnvs, args: AlgorithmArgs, num_envs: int, seed: Any, **options: Any
) -> Envs:
    """The script's environments. Their `remake` goes through the script too."""
    from_flags = {
        "max_episode_steps": args.max_episode_steps,
        "env_kwargs": args.env_kwargs,
        "env_wrappers": args.env_wrappers,
        "backend": args.env_backend,
        "processes": args.env_processes,
        "log_info": args.log_info,
        "structured": args.structured_obs,
        "channels": args.channels,
        "grids": args.grids,
    }
    envs = make_envs(args, num_envs=num_envs, seed=seed, **from_flags | options)
    # A guess from other first observations might differ.
    envs.remake = functools.partial(build_envs, make_envs, args, grids=envs.grids)
    return envs


@functools.lru_cache(maxsize=1)  # so that the memory plan and the run trace it once between them
def jitted_init(init_state: InitState, args: AlgorithmArgs, spec: Spec) -> Any:
    def init() -> Any:
        return init_state(args, spec)

    return jax.jit(init, compiler_options=jax_settings.quick_compilation())
