"""How to make one Gymnasium environment, in this process or in another."""

import importlib
import inspect
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from frugalrl.envs import atari
from frugalrl.envs.request import Request
from frugalrl.envs.wrappers import Frozen
from frugalrl.errors import UsageError


@dataclass(frozen=True)
class Recipe:
    source: EnvSpec | Callable[..., Any]  # a registered id's entry, a class or a function
    wrappers: tuple[Callable[..., Any], ...]
    request: Request
    atari_protocol: atari.Protocol | None = None

    def make(self) -> tuple[gym.Env, int | None]:
        """The environment and its time limit, which counts steps inside the user's wrappers."""
        env, time_limit = self._unwrapped()
        try:
            for word, wrapper in zip(self.request.wrappers, self.wrappers, strict=True):
                env = _wrapped(env, word, wrapper)
        except BaseException:
            env.close()
            raise
        playing = self.request.playing
        if playing and playing.step_limit:
            env = gym.wrappers.TimeLimit(env, playing.step_limit)
        if playing and playing.statistics:
            env = Frozen(env, playing.statistics)
        return env, time_limit

    def _unwrapped(self) -> tuple[gym.Env, int | None]:
        request, source = self.request, self.source
        kwargs, time_limit = dict(request.kwargs), request.time_limit
        if request.render and (isinstance(source, EnvSpec) or _takes(source, "render_mode")):
            kwargs["render_mode"] = "rgb_array"
        if isinstance(source, EnvSpec):
            given_limit = kwargs.pop("max_episode_steps", None)
            time_limit = time_limit or given_limit

        try:
            if self.atari_protocol is not None:
                assert isinstance(source, EnvSpec)
                return _atari_game(source, self.atari_protocol, time_limit, kwargs)
            if isinstance(source, EnvSpec):
                # Our own checks see every step, and let a bare number pass for an array of one.
                env = gym.make(source, time_limit, disable_env_checker=True, **kwargs)
            else:
                env = source(**kwargs)
        except TypeError as error:
            if _is_about_arguments(error, request):
                raise UsageError(f"--env-kwargs do not fit {request.env_id}: {error}") from error
            raise
        if not isinstance(env, gym.Env):
            raise UsageError(
                f"--env-id {request.env_id} gave a {type(env).__name__}, not a gymnasium.Env. "
                "One written for the old Gym needs shimmy's GymV21CompatibilityV0 around it."
            )
        if time_limit and not isinstance(source, EnvSpec):
            env = gym.wrappers.TimeLimit(env, time_limit)
        return env, time_limit or _time_limit_of(env)


def _is_about_arguments(error: TypeError, request: Request) -> bool:
    """Whether the call itself failed, and not something deeper in the user's code."""
    signs = [f"keyword argument '{key}'" for key in request.kwargs]
    signs += ["takes no arguments"] if request.kwargs else []
    is_from_the_call = len(traceback.extract_tb((error.__cause__ or error).__traceback__)) == 1
    lacks_one = is_from_the_call and "missing" in str(error)
    return lacks_one or any(sign in str(error) for sign in signs)


def _wrapped(env: gym.Env, word: str, wrapper: Callable[..., Any]) -> gym.Env:
    try:
        inspect.signature(wrapper).bind(env)
    except TypeError as error:
        raise UsageError(
            f"--env-wrappers {word}: {error}. Name a function that takes only the environment, "
            "and gives the wrapper its arguments."
        ) from error
    wrapped = wrapper(env)
    if not isinstance(wrapped, gym.Env):
        raise UsageError(
            f"--env-wrappers {word} gave a {type(wrapped).__name__}, not an environment"
        )
    return wrapped


def _atari_game(
    source: EnvSpec, protocol: atari.Protocol, time_limit: int | None, kwargs: dict[str, Any]
) -> tuple[gym.Env, int]:
    ale_py = importlib.import_module("ale_py")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    options: dict[str, Any] = dict(obs_type="grayscale", repeat_action_probability=protocol.sticky)
    options |= kwargs
    if protocol.frame_skip is None:
        time_limit = time_limit or atari.MAX_FRAMES // 3  # 3 frames a step on average
        return gym.make(source, time_limit, **options), time_limit
    options["frameskip"] = 1  # the skip comes below, where two frames are pooled
    env = gym.make(source, **options)
    env = _RandomStart(env) if protocol.random_start else env
    if protocol.frame_skip > 1:
        env = gym.wrappers.MaxAndSkipObservation(env, protocol.frame_skip)
    time_limit = time_limit or atari.MAX_FRAMES // protocol.frame_skip
    return gym.wrappers.TimeLimit(env, time_limit), time_limit


class _RandomStart(gym.Wrapper):
    """Up to 30 no-ops, then FIRE. Gymnasium's AtariPreprocessing would need OpenCV."""

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**arguments)
        can_fire = self.get_wrapper_attr("get_action_meanings")()[1] == "FIRE"
        for action in [0] * self.np_random.integers(1, 31) + [1] * can_fire:
            obs, *_, info = self.env.step(action)
        return obs, info


def _takes(function: Callable[..., Any], keyword: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{keyword: None})
    except TypeError:
        return False
    return True


def _time_limit_of(env: gym.Env) -> int | None:
    if env.spec is not None and env.spec.max_episode_steps:
        return env.spec.max_episode_steps
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            return env._max_episode_steps
        env = env.env
    return None
