"""The actions that a script chooses among, and the environment's own that they stand for."""

import copy
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from frugalrl import errors
from frugalrl.envs.observations import leaves_of_space
from frugalrl.envs.spec import Request
from frugalrl.errors import explain

MAX_ACTIONS = 65_536  # of combinations, or of the options of all choices together
_CHOICES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_INFINITE = 1e30  # some write the largest float
_PLACEHOLDER = 1e5  # as far as this in both directions stands for no bounds


class Actions:
    """The environment's own actions, as they are."""

    choices: tuple[int, ...] = ()
    is_limited = False  # whether --action-limit narrows any of them

    def __init__(self, space: Any, own: Any) -> None:
        self.space = space  # as the script sees it
        self.own = own
        self._parts = _parts_of(own)

    def describe(self) -> str:
        """For the end of a protocol."""
        return ""

    def check(self, actions: np.ndarray, num_envs: int) -> None:
        """envpool checks nothing: a bad action there ends the process."""
        shape = (num_envs, *(self.space.shape or ()))
        if actions.shape != shape:
            raise ValueError(f"actions have shape {actions.shape}, but {shape} was expected")
        if not self._are_valid(actions):
            message = f"the actions {actions} are not valid for {self.space}"
            raise explain(ValueError(message), message)

    def decode(self, actions: np.ndarray) -> Any:
        """In the form that a vector environment takes. It takes JAX's arrays too."""
        return actions

    def sample(self, rng: np.random.Generator, count: int, mask: np.ndarray | None) -> np.ndarray:
        space = copy.deepcopy(self.space)
        space.seed(int(rng.integers(2**31)))
        return np.stack([space.sample() for _ in range(count)])

    def _are_valid(self, actions: np.ndarray) -> bool:
        return bool(np.isfinite(actions).all())


class Continuous(Actions):
    """One flat Box, clipped to its bounds. A discrete part has a column for each option."""

    def __init__(self, own: Any, request: Request) -> None:
        parts = _parts_of(own)
        options = sum(sum(_options(part)[1].tolist()) for part in parts if _is_discrete(part))
        if options > MAX_ACTIONS:
            raise request.misfit(f"at most {MAX_ACTIONS:,} actions, but {own} has more options")
        self._limit = request.action_limit
        self._boxes = [_offered_box(part, request) for part in parts]
        self._widths = [box.low.size for box in self._boxes]
        self.is_limited = any(
            _is_continuous(part) and ((box.low > part.low) | (box.high < part.high)).any()
            for part, box in zip(parts, self._boxes, strict=True)
        )
        super().__init__(spaces.flatten_space(spaces.Tuple(self._boxes)), own)

    def describe(self) -> str:
        words = ""
        if not isinstance(self.own, spaces.Box):
            words += f"; the actions {self.own} as a vector of {sum(self._widths)}"
        if self.is_limited:
            words += f"; actions with no bounds are held to --action-limit {self._limit:g}"
        return words

    def decode(self, actions: np.ndarray) -> Any:
        shares = _by_choice(actions, self._widths)
        return nested(self.own, map(_decoded, self._parts, self._boxes, shares))

    def sample(self, rng: np.random.Generator, count: int, mask: np.ndarray | None) -> np.ndarray:
        shape = (count, *self.space.shape)
        return rng.uniform(self.space.low, self.space.high, shape).astype(np.float32)


class Discrete(Actions):
    """Choices that count from 0: the environment's own, or one among all their combinations."""

    def __init__(self, own: Any, request: Request, mask_size: int | None) -> None:
        self._env_id = request.env_id
        starts, sizes = zip(*map(_options, _parts_of(own)), strict=True)
        self._starts, self._sizes = np.concatenate(starts), np.concatenate(sizes)
        self._widths = [len(each) for each in sizes]  # how many choices each part has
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

    def describe(self) -> str:
        if isinstance(self.own, spaces.Discrete):
            return ""
        form = "choices" if self.choices[1:] else f"{self.choices[0]:,} combinations"
        return f"; the actions {self.own} as {form}"

    def decode(self, actions: np.ndarray) -> Any:
        if self._is_as_given:
            return actions
        picks = actions.astype(np.int64).reshape(len(actions), -1)
        if self._combines and len(self._sizes) > 1:
            picks = actions.__array_namespace__().asarray(self._combinations)[picks[:, 0]]
        shares = _by_choice(picks + self._starts, self._widths)
        return nested(self.own, map(_as_batch_of, self._parts, shares))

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
    parts = _parts_of(space)
    is_known = all(_is_continuous(part) or _is_discrete(part) for part in parts)
    has_floats, has_choices = any(map(_is_continuous, parts)), any(map(_is_discrete, parts))
    takes_floats = request.actions not in ("discrete", "choices")
    if is_known and has_floats and takes_floats and (request.actions == "mixed" or not has_choices):
        return Continuous(space, request)

    need = "continuous" if takes_floats else "discrete"
    if request.actions == "either":
        need = "only discrete or only continuous"
    script = "ppo_continuous.py" if has_floats else "ppo.py"
    advice = f". {script} takes these" if parts and is_known else ""
    raise request.misfit(f"{need} actions, not {space}{advice}")


def nested(space: spaces.Space, batches: Iterator[Any]) -> Any:
    """A batch for each part of the space, in its dicts and tuples."""
    if isinstance(space, spaces.Dict):
        return {key: nested(branch, batches) for key, branch in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nested(branch, batches) for branch in space)
    return next(batches)


def _parts_of(space: spaces.Space) -> list[Any]:
    return [part for _, part in leaves_of_space(space)]


def _is_offered_as_discrete(space: spaces.Space, request: Request) -> bool:
    if request.actions is None:
        return isinstance(space, spaces.Discrete)
    parts = _parts_of(space)
    takes_choices = request.actions not in ("continuous", "mixed")
    return takes_choices and bool(parts) and all(map(_is_discrete, parts))


def _is_discrete(part: spaces.Space) -> bool:
    is_whole = isinstance(part, spaces.Box) and part.low.dtype.kind in "iub"  # as in Jumanji
    return is_whole or isinstance(part, _CHOICES)


def _is_continuous(part: spaces.Space) -> bool:
    return isinstance(part, spaces.Box) and part.low.dtype.kind == "f"


def _offered_box(part: Any, request: Request) -> spaces.Box:
    if _is_discrete(part):
        return spaces.Box(-1, 1, (int(_options(part)[1].sum()),), np.float32)
    bounds = np.array([part.low, part.high], np.float64)
    if request.action_limit is not None:
        bounds = _limited(bounds, request.action_limit)
    if not (np.abs(bounds) < _INFINITE).all():
        raise request.misfit(
            f"finite bounds on the actions, not {part}. Set them with --action-limit, below 1e30"
        )
    largest = np.finfo(part.dtype).max  # a limit may not fit in 16 bits
    bounds = bounds.clip(-largest, largest).astype(part.dtype)
    return spaces.Box(bounds[0, ...], bounds[1, ...], dtype=part.dtype)


def _limited(bounds: np.ndarray, limit: float) -> np.ndarray:
    """An open side ends `limit` beyond 0, or beyond the other bound if that is on its side of 0."""
    low, high = bounds
    is_open = (low <= -_PLACEHOLDER) & (high >= _PLACEHOLDER)
    lowest = np.where(is_open | (low <= -_INFINITE), np.minimum(high, 0) - limit, low)
    highest = np.where(is_open | (high >= _INFINITE), np.maximum(low, 0) + limit, high)
    return np.clip([lowest, highest], low, high)


def _decoded(part: Any, box: spaces.Box, columns: np.ndarray) -> np.ndarray:
    """One part's own actions, from the columns that `box` offered for it."""
    library = columns.__array_namespace__()
    if _is_discrete(part):
        starts, sizes = _options(part)
        picks = [options.argmax(axis=1) for options in _by_choice(columns, sizes)]
        return _as_batch_of(part, library.stack(picks, axis=1) + starts[None])
    batch = _as_batch_of(part, columns)
    return library.minimum(library.maximum(batch, box.low), box.high)  # rounding may overstep


def _as_batch_of(part: Any, columns: np.ndarray) -> np.ndarray:
    return columns.astype(part.dtype).reshape(len(columns), *part.shape)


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
    ends = itertools.accumulate(map(int, sizes))
    return [columns[:, start:end] for start, end in itertools.pairwise([0, *ends])]
