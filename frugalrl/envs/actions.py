"""The actions that a script chooses among, and the environment's own that they stand for."""

import copy
import functools
import itertools
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from frugalrl import errors
from frugalrl.envs.spec import Request
from frugalrl.errors import explain

MAX_ACTIONS = 65_536  # of combinations, or of the options of all choices together
_CHOICES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Actions:
    """The environment's own actions, as they are."""

    choices: tuple[int, ...] = ()

    def __init__(self, space: Any, own: Any) -> None:
        self.space = space  # as the script sees it
        self.own = own

    def check(self, actions: np.ndarray, num_envs: int) -> None:
        """envpool checks nothing: a bad action there ends the process."""
        shape = (num_envs, *(self.space.shape or ()))
        if actions.shape != shape:
            raise ValueError(f"actions have shape {actions.shape}, but {shape} was expected")
        if not self._are_valid(actions):
            message = f"the actions {actions} are not valid for {self.space}"
            raise explain(ValueError(message), message)

    def decode(self, actions: np.ndarray) -> np.ndarray:
        """It takes JAX's arrays too."""
        return actions

    def sample(self, rng: np.random.Generator, count: int, mask: np.ndarray | None) -> np.ndarray:
        space = copy.deepcopy(self.space)
        space.seed(int(rng.integers(2**31)))
        return np.stack([space.sample() for _ in range(count)])

    def _are_valid(self, actions: np.ndarray) -> bool:
        return bool(np.isfinite(actions).all())


class Continuous(Actions):
    """Flat, and clipped to the bounds."""

    def __init__(self, own: spaces.Box) -> None:
        super().__init__(spaces.flatten_space(own), own)

    def decode(self, actions: np.ndarray) -> np.ndarray:
        own, library = self.own, actions.__array_namespace__()
        actions = actions.astype(own.dtype).reshape(len(actions), *own.shape)
        return library.minimum(library.maximum(actions, own.low), own.high)  # rounding may overstep

    def sample(self, rng: np.random.Generator, count: int, mask: np.ndarray | None) -> np.ndarray:
        shape = (count, *self.space.shape)
        return rng.uniform(self.space.low, self.space.high, shape).astype(np.float32)


class Discrete(Actions):
    """Choices that count from 0: the environment's own, or one among all their combinations."""

    def __init__(self, own: Any, request: Request, mask_size: int | None) -> None:
        self._env_id = request.env_id
        self._starts, self._sizes = _options(own)
        is_single = isinstance(own, spaces.Discrete)
        options = sum(self._sizes.tolist())
        is_countable = is_single or np.log2(self._sizes).sum() < 62
        combinations = math.prod(self._sizes.tolist()) if is_countable else None

        if mask_size not in (None, options, combinations):
            raise errors.environment_fault(
                self._env_id, f"gave a mask of {mask_size} for the actions {own}"
            )
        self._mask_size = mask_size
        # A mask of the combinations cannot be taken apart into one for each choice.
        self._has_joint_mask = mask_size not in (None, options)
        self._combines = request.actions != "choices" or self._has_joint_mask
        count = combinations if self._combines else options
        if not is_single and (count is None or count > MAX_ACTIONS):
            what = "combinations" if self._combines else "options"
            raise request.misfit(f"at most {MAX_ACTIONS:,} actions, but {own} has more {what}")
        assert count is not None

        self.choices = (count,) if self._combines else tuple(self._sizes.tolist())
        if request.actions == "choices":
            super().__init__(spaces.MultiDiscrete(list(self.choices)), own)
        else:
            super().__init__(own if is_single else spaces.Discrete(count), own)
        self._is_as_given = self.space is own and own.start == 0

    def decode(self, actions: np.ndarray) -> np.ndarray:
        if self._is_as_given:
            return actions
        picks = actions.astype(np.int64).reshape(len(actions), -1)
        if self._combines and len(self._sizes) > 1:
            picks = actions.__array_namespace__().asarray(self._combinations)[picks[:, 0]]
        return (picks + self._starts).astype(self.own.dtype).reshape(-1, *self.own.shape)

    def sample(self, rng: np.random.Generator, count: int, mask: np.ndarray | None) -> np.ndarray:
        if mask is None:
            picks = rng.integers(self.choices, size=(count, len(self.choices)))
        else:
            lots = np.where(mask, rng.random(mask.shape), -1)
            picks = np.stack([part.argmax(1) for part in _by_choice(lots, self.choices)], axis=1)
        return picks.reshape(count, *self.space.shape)

    def mask(self, rows: Any, is_last: np.ndarray) -> np.ndarray:
        """Booleans [envs, sum of the choices], from the environments' own masks."""
        mask = np.zeros((len(rows), self._mask_size or 0), bool)
        for index, row in enumerate(rows):
            if row is None and not is_last[index]:
                raise errors.environment_fault(
                    self._env_id, "gave an action_mask at first, but now none"
                )
            if row is not None and row.size != self._mask_size:
                deed = f"gave an action_mask of {row.size}, after one of {self._mask_size}"
                raise errors.environment_fault(self._env_id, deed)
            mask[index] = False if row is None else row.ravel()

        parts = [mask] if self._has_joint_mask else _by_choice(mask, self._sizes)
        is_stuck = ~np.all([part.any(axis=1) for part in parts], axis=0)
        if (is_stuck & ~is_last).any():
            deed = "gave an action_mask with no legal action, though the episode has not ended"
            raise errors.environment_fault(self._env_id, deed)
        mask[is_stuck] = True  # nothing is chosen there, but a maximum over no action is NaN
        return self.offered_mask(mask)

    def offered_mask(self, mask: Any) -> Any:
        """Of the script's actions, from the environment's. It takes JAX's arrays too."""
        if not self._combines or self._has_joint_mask:
            return mask
        combined, *others = _by_choice(mask, self._sizes)
        for part in others:
            combined = (combined[:, :, None] & part[:, None, :]).reshape(len(mask), -1)
        return combined

    @functools.cached_property
    def _combinations(self) -> np.ndarray:
        """The picks of each. The last choice changes fastest."""
        strides = self.choices[0] // self._sizes.cumprod()
        return np.arange(self.choices[0])[:, None] // strides % self._sizes

    def _are_valid(self, actions: np.ndarray) -> bool:
        if actions.dtype.kind not in "iu" or actions.min() < 0:
            return False
        if self._combines:
            return actions.max() < self.choices[0]
        return bool((actions < self._sizes).all())


def wants_mask(space: spaces.Space, request: Request) -> bool:
    return request.structured and _is_offered_as_discrete(space, request)


def offer(space: Any, request: Request, mask_size: int | None) -> Actions:
    """The environment's actions in the form that the script asked for."""
    if _is_offered_as_discrete(space, request):
        return Discrete(space, request, mask_size)
    if request.actions is None:
        return Actions(space, space)
    if request.actions in ("discrete", "choices"):
        other = ". ppo_continuous.py takes these" if isinstance(space, spaces.Box) else ""
        raise request.misfit(f"discrete actions, not {space}{other}")
    if not (isinstance(space, spaces.Box) and space.low.dtype.kind == "f"):
        either = "discrete or " if request.actions == "either" else ""
        other = ". ppo.py takes these" if isinstance(space, _CHOICES) else ""
        raise request.misfit(f"{either}continuous actions, not {space}{other}")
    if not (np.abs([space.low, space.high]) < 1e30).all():  # some write the largest float
        raise request.misfit(f"finite bounds on the actions, not {space}")
    return Continuous(space)


def _is_offered_as_discrete(space: spaces.Space, request: Request) -> bool:
    if request.actions is None:
        return isinstance(space, spaces.Discrete)
    is_whole = isinstance(space, spaces.Box) and space.low.dtype.kind in "iub"  # as in Jumanji
    has_choices = isinstance(space, _CHOICES)
    return request.actions != "continuous" and (has_choices or is_whole)


def _options(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The first option of each choice, and how many it has."""
    if isinstance(space, spaces.Discrete):
        starts, sizes = space.start, space.n
    elif isinstance(space, spaces.MultiDiscrete):
        starts, sizes = space.start, space.nvec
    elif isinstance(space, spaces.MultiBinary):
        starts, sizes = np.zeros(space.shape), np.full(space.shape, 2)
    else:
        starts, sizes = space.low, np.minimum(space.high.astype(float) - space.low + 1, 2**31)
    return np.ravel(starts).astype(np.int64), np.ravel(sizes).astype(np.int64)


def _by_choice(columns: np.ndarray, sizes: Any) -> list[np.ndarray]:
    ends = np.cumsum(sizes).tolist()
    return [columns[:, start:end] for start, end in itertools.pairwise([0, *ends])]
