"""The interface that scripts see: every step is a real transition, and games are scored whole."""

import functools
import math
from abc import ABC, abstractmethod
from collections import namedtuple
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import gymnasium as gym
import jax
import numpy as np
from numpy.typing import ArrayLike

from frugalrl.envs.spec import ArraySpec, Spec
from frugalrl.errors import blaming, explain, not_finite
from frugalrl.logs.timing import timed


class Episode(NamedTuple):
    env: int
    score: float  # of the whole game, over all lives, unclipped
    length: int


class Step(NamedTuple):
    """One transition of each environment."""

    obs: Any  # an array, or a dict of them
    actions: np.ndarray
    rewards: np.ndarray  # unclipped
    next_obs: Any  # at an episode's end, its true last observation
    terminated: np.ndarray  # with episodic life, a lost life too
    truncated: np.ndarray
    episodes: list[Episode]  # the games that ended on this step

    def with_columns(self, **columns: ArrayLike) -> "Step":
        """This step with more fields, each with a row for each environment, for the replay."""
        fields = self._asdict() | columns
        return _wider_step(tuple(fields))(**fields)


@functools.cache
def _wider_step(fields: tuple[str, ...]) -> Any:
    return type("Step", (namedtuple("Step", fields),), {"with_columns": Step.with_columns})


class Tally:
    """Counts the steps of some environments, whatever a script does with them."""

    def __init__(self) -> None:
        self.steps = 0
        self.episodes: list[Episode] = []

    def take(self) -> tuple[int, list[Episode]]:
        """The steps and the finished games since the last call."""
        taken, self.steps, self.episodes = (self.steps, self.episodes), 0, []
        return taken


class Outcome(NamedTuple):
    """What a backend reports of one step."""

    next_obs: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    game_over: np.ndarray
    obs_after_resets: np.ndarray


class Envs(ABC):
    """Environments that step together and reset themselves. `obs` is what to act on next."""

    remake: Callable[..., "Envs"]  # make_envs with this id and protocol
    are_light = False  # whether hundreds of them cost little

    def __init__(
        self,
        obs: np.ndarray,
        action_space: gym.Space,
        time_limit: int | None,
        protocol: str,
        is_atari: bool,
    ) -> None:
        self.obs: Any = obs
        self.num_envs = len(obs)
        self.action_space = action_space
        self.time_limit = time_limit
        self.protocol = protocol
        self.is_atari = is_atari
        self.stacked = is_atari  # whether an observation's first axis is a sliding frame stack
        self.lost_life = np.zeros(self.num_envs, bool)  # in the last step, on Atari
        self.starts = np.ones(self.num_envs, bool)  # whether `obs` is the first of an episode
        self._obs_maps: list[Callable[[Any], Any]] = []
        self._own_action_space: gym.spaces.Box | None = None  # set by `use_vectors`
        self._tally: Tally | None = None
        self._scores = np.zeros(self.num_envs)
        self._lengths = np.zeros(self.num_envs, int)

    @property
    def is_discrete(self) -> bool:
        return isinstance(self.action_space, gym.spaces.Discrete)

    @property
    def num_actions(self) -> int:
        assert isinstance(self.action_space, gym.spaces.Discrete)
        return int(self.action_space.n)

    @property
    def new_games(self) -> np.ndarray:
        """Whether `obs` is the first of a game. A lost life can start an episode, but no game."""
        return self._lengths == 0

    @property
    def ram(self) -> np.ndarray:
        """The 128 bytes of each Atari console, as they go with `obs`."""
        raise AttributeError("only Atari environments have `ram`")

    @functools.cached_property
    def action_bounds(self) -> np.ndarray:
        """The lowest continuous action and the highest, [2, action_size]."""
        assert isinstance(self.action_space, gym.spaces.Box)
        return np.stack([self.action_space.low, self.action_space.high])

    def describe(self) -> Spec:
        def of(batch: np.ndarray) -> ArraySpec:
            dtype = jax.dtypes.canonicalize_dtype(batch.dtype)  # a network sees 32 bits at most
            return ArraySpec(batch.shape[1:], dtype, self.stacked and batch.ndim > 2)

        obs, first_obs = jax.tree.map(of, self.obs), jax.tree.map(lambda x: x[:1], self.obs)
        if self.is_discrete:
            return Spec(obs, first_obs, ArraySpec((), np.int32), self.num_actions, None)
        shape = self.action_bounds.shape[1:]
        return Spec(obs, first_obs, ArraySpec(shape), math.prod(shape), self.action_bounds)

    def map_obs(self, function: Callable[[Any], Any]) -> Self:
        """From here on observations pass through this function, a batch at a time.

        It may be called twice for one observation, so it should keep no state.
        """
        self._obs_maps.append(function)
        before, self.obs = self.obs, function(self.obs)
        # The replay stores a sliding stack's frames once, which needs the stack's axis as it was.
        stack = jax.tree.leaves(before)[0].shape[1:2]
        pictures = [x for x in jax.tree.leaves(self.obs) if x.ndim > 2]
        self.stacked &= bool(pictures) and all(x.shape[1:2] == stack for x in pictures)
        return self

    def use_vectors(self) -> None:
        """From here on observations are flat float32, and a Box's actions flat and in bounds."""
        if isinstance(self.action_space, gym.spaces.Box):
            self._own_action_space = self.action_space
            self.action_space = gym.spaces.flatten_space(self.action_space)
        self.map_obs(lambda obs: obs.astype(np.float32).reshape(len(obs), -1))

    def start_tally(self) -> Tally:
        self._tally = Tally()
        return self._tally

    def step(self, actions: ArrayLike) -> Step:
        """Discrete actions count from 0, whatever the space starts at."""
        actions = np.array(actions)  # may wait for a device, which is not the environments' time
        with timed("environments"):
            self._check_actions(actions)
            with blaming("the environment"):
                outcome = self._step(self._as_taken_in(actions))
            _check_for_nan(outcome)
            obs, next_obs = self.obs, self._as_given_out(outcome.next_obs)
            has_reset = outcome.obs_after_resets is not outcome.next_obs
            self.obs = self._as_given_out(outcome.obs_after_resets) if has_reset else next_obs
            self.starts = outcome.terminated | outcome.truncated
            return Step(
                obs=obs,
                actions=actions,
                rewards=outcome.rewards.astype(np.float32),
                next_obs=next_obs,
                terminated=outcome.terminated,
                truncated=outcome.truncated,
                episodes=self._keep_score(outcome),
            )

    def snapshot(self) -> Any:
        """What `restart` can use to go on from here, as JSON values."""
        return None

    def restart(self, snapshot: Any, step: int) -> None:
        """Start new episodes for a run that resumes at `step`, not those that it began with."""
        with blaming("the environment"):
            self.obs = self._as_given_out(self._restart(snapshot, step))
        self._scores[:] = self._lengths[:] = 0
        self.starts = np.ones(self.num_envs, bool)
        self.lost_life = np.zeros(self.num_envs, bool)

    def _restart(self, snapshot: Any, step: int) -> np.ndarray:
        return self.obs

    @abstractmethod
    def render(self) -> np.ndarray:
        """An RGB picture of the first environment."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _step(self, actions: np.ndarray) -> Outcome: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _as_given_out(self, obs: Any) -> Any:
        for function in self._obs_maps:
            obs = function(obs)
        return obs

    def _keep_score(self, outcome: Outcome) -> list[Episode]:
        self._scores += outcome.rewards
        self._lengths += 1
        episodes = []
        for env in outcome.game_over.nonzero()[0].tolist():
            episodes.append(Episode(env, float(self._scores[env]), int(self._lengths[env])))
            self._scores[env] = self._lengths[env] = 0
        if self._tally:
            self._tally.steps += self.num_envs
            self._tally.episodes += episodes
        return episodes

    def _as_taken_in(self, actions: np.ndarray) -> np.ndarray:
        if (space := self._own_action_space) is None:
            return actions
        actions = actions.astype(space.dtype).reshape(self.num_envs, *space.shape)
        return np.minimum(np.maximum(actions, space.low), space.high)  # rounding may overstep

    def _check_actions(self, actions: np.ndarray) -> None:
        """envpool checks nothing: a bad action there ends the process."""
        space = self.action_space
        shape = (self.num_envs, *(space.shape or ()))
        if actions.shape != shape:
            raise ValueError(f"actions have shape {actions.shape}, but {shape} was expected")
        if isinstance(space, gym.spaces.Discrete):
            valid = actions.dtype.kind in "iu" and 0 <= actions.min() <= actions.max() < space.n
        else:
            valid = np.isfinite(actions).all()
        if not valid:
            message = f"the actions {actions} are not valid for {space}"
            raise explain(ValueError(message), message)


def hashed_seeds(entropy: int | Sequence[int], count: int) -> list[int]:
    return (np.random.SeedSequence(entropy).generate_state(count) >> 1).tolist()  # int32


def _check_for_nan(outcome: Outcome) -> None:
    if not np.isfinite(outcome.rewards).all():
        raise not_finite("the environment returned a reward that is NaN or infinite")
    last, first = outcome.next_obs, outcome.obs_after_resets
    for obs in (last,) if first is last else (last, first):
        if obs.dtype.kind == "f" and np.isnan(obs).any():
            raise not_finite("the environment returned an observation with NaN in it")
