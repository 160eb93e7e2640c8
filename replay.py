"""A replay buffer that stores each frame once, compressed without loss. Needs NumPy and lz4.

Replay        adds transitions, draws n-step windows and sequences, sets goals and priorities
_SumTree      draws in proportion to the priorities
_Frames       links each stream's frames into short blocks, and rebuilds stacks from them
_ArrayFrames  holds the bytes of small frames, in one array
_BlockFrames  holds those of pictures, in lz4 blocks

Transitions sit in one ring, in order of arrival: number i has index i and slot i % capacity. Each
has a row in every column, the address of its newest frame, and a link to the next transition of
its episode. A stream is a source of consecutive transitions, usually one environment.

What serves a run (`add_steps`, `batches`, `save`, `load` and more) is inherited from FrugalRL. Its
frugalrl/storage/replay_*.py read this file's attributes, so search them before you rename one.
"""

import functools
import math
import sys
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, NamedTuple

import lz4.block
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

try:
    from frugalrl.storage.replay_plumbing import Plumbing
except ImportError:

    class Plumbing:  # type: ignore[no-redef]
        def __init__(self, *_: Any) -> None:
            self._folder = None
            self._in_background = ThreadPoolExecutor(4, "replay").submit

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(f"replay.py alone has no {name!r}: FrugalRL is needed")


__all__ = ["Batch", "Pieces", "Replay", "Sequences"]

_NONE = -1  # a link that leads nowhere
_MIN_PRIORITY = 1e-6  # keeps a transition with no error drawable
_MAX_DEFERRED_DRAWS = 8  # deferred priorities wait for no more draws than this
_MAX_DEFERRED = 32  # and no more batches of them wait at once
_HINDSIGHT_SHARE = 0.8  # of a batch's rows get a new goal: four for each real one, as published
_HINDSIGHT_REACH = 1_000  # a new goal lies at most this many steps ahead
_INFOS = "step infos"  # a column of bytes, for a `hindsight` that reads them
_SMALL_FRAME = 2048  # plain frames below this stay in one array, where NumPy gathers them quickly
_LZ4_REACH = 65_535  # lz4 looks no further back, so larger frames gain nothing from neighbours


class Batch(NamedTuple):
    """n-step windows. The target of Q(obs, actions) is rewards + discounts * V(next_obs)."""

    obs: Any  # an array, or a dict of them
    actions: np.ndarray
    rewards: np.ndarray  # discounted sum over the window
    discounts: np.ndarray  # gamma ** (steps in the window), or 0 if it ends in termination
    next_obs: Any  # the observation at the window's end
    weights: np.ndarray  # importance weights in (0, 1]
    indices: np.ndarray  # for update_priorities


class Sequences(NamedTuple):
    """Consecutive steps. A sequence that stops early is padded with its last observation."""

    obs: Any  # [batch, length + 1, *obs_shape]
    actions: np.ndarray  # [batch, length, *action_shape]
    rewards: np.ndarray  # [batch, length], 0 in the padding
    mask: np.ndarray  # [batch, length], False in the padding
    terminated: np.ndarray  # [batch], whether the last real step was terminal
    weights: np.ndarray
    indices: np.ndarray


Pieces = Sequences
_STEP_FIELDS = {"obs", "actions", "rewards", "next_obs", "terminated", "truncated", "episodes"}
_TAKEN_NAMES = {*_STEP_FIELDS, *Batch._fields, *Sequences._fields, "streams", "add_to", "self"}


class Replay(Plumbing):
    """Holds the newest `capacity` transitions of any number of streams. Use it from one thread.

    `obs_shape` may also be a spec (anything with a shape and a dtype) or a nested dict of specs,
    and `columns` maps the names of further columns to specs. With `stacked`, the first axis of an
    observation is a stack of frames, oldest first. An `alpha` above 0 samples in proportion to
    priority ** alpha. `hindsight(achieved_goals, desired_goals)` gives rewards, and turns on
    hindsight replay. The arguments from `batch_size` on say what `batches` yields.
    """

    def __init__(
        self,
        capacity: int,
        obs_shape: Any,
        obs_dtype: DTypeLike = np.float32,
        *,
        action_shape: Sequence[int] = (),
        action_dtype: DTypeLike = np.int32,
        stacked: bool = False,
        compress: bool | None = None,
        alpha: float = 0.0,
        seed: int | None = None,
        columns: dict[str, Any] | None = None,
        hindsight: Callable[[Any, Any], np.ndarray] | None = None,
        batch_size: int = 32,
        n_step: int = 1,
        gamma: float = 0.99,
        updates_per_call: int = 1,
        sequences: bool = False,
    ) -> None:
        if not (1 <= capacity < 2**31 and capacity == int(capacity)):
            raise ValueError(f"capacity must be a whole number from 1 to 2**31 - 1, not {capacity}")
        if not 0 <= alpha <= 1:
            raise ValueError(f"alpha must be from 0 to 1, not {alpha}")
        if hindsight and sequences:
            raise ValueError("hindsight works on n-step windows, and not on sequences")
        self.capacity, self.alpha, self.hindsight = int(capacity), alpha, hindsight
        self.column_specs = dict(columns or {})

        # Every array has no rows until the first add, so that planning a run takes no memory.
        self._added = 0
        self._columns = {
            "actions": np.zeros((0, *action_shape), action_dtype),
            "rewards": np.zeros(0, np.float32),
            "terminated": np.zeros(0, bool),
        }
        for name, spec in self.column_specs.items():
            if name in _TAKEN_NAMES:
                raise ValueError(f"a column cannot be called {name!r}, as that name is taken")
            self._columns[name] = np.zeros((0, *spec.shape), spec.dtype)
        if getattr(hindsight, "pack_info", None):  # it takes the steps' infos as a third argument
            self._columns[_INFOS] = np.zeros(0, object)
        self._batch_type = _with_columns(Batch, *self.column_specs)
        self._sequences_type = _with_columns(Sequences, *self.column_specs)
        self._successors = np.zeros(0, np.int32)  # slot of the episode's next transition
        # For each stream, the longest idle first: its newest index, and whether the episode ended.
        self._streams: OrderedDict[Hashable, tuple[int, bool]] = OrderedDict()

        is_spec = isinstance(obs_shape, dict) or hasattr(obs_shape, "dtype")
        specs = obs_shape if is_spec else SimpleNamespace(shape=obs_shape, dtype=obs_dtype)
        self._nested_frames = _map(lambda spec: _frames_for(spec, stacked, compress), specs)
        self._frames: dict[tuple[str, ...], _Frames] = _leaves(self._nested_frames)

        self._rng = np.random.default_rng(seed)
        self._draws = 0
        self._tree = _SumTree(0)  # of priority ** alpha
        self._max_priority = 1.0
        self._deferred: list[tuple[int, int, Any, Any]] = []  # _added, _draws, indices, priorities
        super().__init__(Replay, locals())  # it keeps the arguments, to make others like this one

    # Storing

    def add(
        self,
        obs: Any,
        actions: ArrayLike,
        rewards: ArrayLike,
        next_obs: Any,
        terminated: ArrayLike,
        truncated: ArrayLike,
        streams: Sequence[Hashable] | None = None,
        **columns: ArrayLike,
    ) -> None:
        """Add one transition a row. Row i belongs to stream `streams[i]`, by default to stream i.

        At an episode's end, `next_obs` is its true last observation. A row whose `obs` is not its
        stream's previous `next_obs` starts a new episode, as if the old one had been truncated.
        """
        rewards = np.asarray(rewards, np.float32)
        count = rewards.size
        self._check_columns(columns.keys())
        rows = {
            "rewards": _checked("rewards", rewards, (count,)),
            "terminated": _checked("terminated", terminated, (count,), bool),
        }
        for name, values in {"actions": actions, **columns}.items():
            column = self._columns[name]
            values = _checked(name, values, (count, *column.shape[1:]))
            rows[name] = values.astype(column.dtype, casting="same_kind", copy=False)
        if _INFOS in self._columns:  # `add_steps` fills them in
            rows[_INFOS] = np.full(count, b"", object)
        truncated = _checked("truncated", truncated, (count,), bool)
        stacks = self._as_stacks(obs, next_obs, count)
        streams = range(count) if streams is None else streams
        if len(streams) != count:
            raise ValueError(f"{len(streams)} streams were named for {count} transitions")

        self._prepare_to_add()
        addresses, gaps = {}, set()
        for frames, (old, new) in stacks.items():
            addresses[frames], rows_after_a_gap = frames.add(streams, old, new)
            gaps.update(rows_after_a_gap)
        ends, capacity = (rows["terminated"] | truncated).tolist(), self.capacity
        successors = self._successors.data  # quicker than NumPy for single numbers
        for row, stream in enumerate(streams):
            index = self._added + row
            previous, previous_ended = self._streams.pop(stream, (_NONE, True))
            if not previous_ended and row not in gaps and previous >= index - capacity:
                successors[previous % capacity] = index % capacity
            successors[index % capacity] = _NONE
            self._streams[stream] = index, ends[row]
        self._append_rows(rows, addresses)

    def _check_columns(self, names: Any) -> None:
        for name in names - self.column_specs.keys():
            advice = f"declare it with Replay(..., columns={{{name!r}: ArraySpec(shape, dtype)}})"
            raise ValueError(f"{name!r} is not a column of the replay: {advice}")
        for name in self.column_specs.keys() - names:
            advice = f"give it with step.with_columns({name}=...) or add(..., {name}=...)"
            raise ValueError(f"the replay's column {name!r} is missing: {advice}")

    def _as_stacks(self, obs: Any, next_obs: Any, count: int) -> dict["_Frames", Any]:
        """For each array of the observation, the bytes of each row of obs and of next_obs."""
        obs, next_obs = _leaves(obs), _leaves(next_obs)
        if not obs.keys() == next_obs.keys() == self._frames.keys():
            found = f"obs has keys {[*obs]} and next_obs {[*next_obs]}"
            raise ValueError(f"{found}, but {[*self._frames]} were expected")
        stacks = {}
        for path, frames in self._frames.items():
            keys = str(list(path)) if path else ""
            old = frames.as_stacks("obs" + keys, obs[path], count)
            new = frames.as_stacks("next_obs" + keys, next_obs[path], count)
            new = list(map(bytes, new))  # copies, as the caller may change its own
            shared = (stack[frames.frame_bytes :] for stack in old)
            if frames.stack > 1 and not all(map(bytes.startswith, new, shared)):
                raise ValueError("next_obs must be obs without its first frame, then one new frame")
            stacks[frames] = old, new
        return stacks

    def _prepare_to_add(self) -> None:
        if len(self._successors) == 0:
            self._allocate()
        self._apply_deferred()

    def _allocate(self) -> None:
        for name, column in self._columns.items():
            self._columns[name] = np.zeros((self.capacity, *column.shape[1:]), column.dtype)
        for frames in self._frames.values():
            frames.addresses = np.zeros(self.capacity, np.int32)
        self._successors = np.zeros(self.capacity, np.int32)
        self._tree = _SumTree(self.capacity if self.alpha else 0)

    def _append_rows(self, rows: dict[str, np.ndarray], addresses: dict["_Frames", Any]) -> None:
        """Write transitions whose frames are stored, and free what only the oldest ones needed."""
        first, count = self._added, len(rows["rewards"])
        start = first % self.capacity
        slots: Any = slice(start, start + count)  # quicker than an array, but it cannot wrap
        if slots.stop > self.capacity:
            slots = np.arange(first, first + count) % self.capacity
        self._added += count
        for name, column in self._columns.items():
            column[slots] = rows[name]
        for frames, new_addresses in addresses.items():
            if first >= self.capacity:  # no transition needs frames before an overwritten next_obs
                frames.drop_before(frames.history(frames.addresses[slots], frames.stack))
            frames.addresses[slots] = new_addresses
        oldest = self._added - self.capacity
        while oldest > 0 and next(iter(self._streams.values()))[0] < oldest:
            stream, _ = self._streams.popitem(last=False)
            for frames in self._frames.values():
                frames.drop_stream(stream)
        if self.alpha:
            slots = np.arange(first, first + count) % self.capacity
            self._tree.set(slots, self._max_priority**self.alpha)
        if self._folder:
            self._folder.spill(self)

    # Sampling

    def sample(
        self, batch_size: int, *, n_step: int = 1, gamma: float = 0.99, beta: float = 1.0
    ) -> Batch:
        """Draw windows of `n_step` steps; fewer at an episode's end or a stream's newest step."""
        return self._draw_batch(batch_size, n_step, gamma, beta)()

    def prefetch(
        self, batch_size: int, *, n_step: int = 1, gamma: float = 0.99, beta: float = 1.0
    ) -> Future[Batch]:
        """Draw now, as `sample` does, and decompress in the background. Timing cannot change it."""
        return self._in_background(self._draw_batch(batch_size, n_step, gamma, beta))

    def sample_sequences(self, batch_size: int, length: int, *, beta: float = 1.0) -> Sequences:
        """Draw `length` steps in a row, with every observation. They stop where windows do."""
        return self._draw_sequences(batch_size, length, beta)()

    sample_pieces = sample_sequences

    def _draw(self, batch_size: int, length: int, beta: float, updates: int) -> tuple[Any, ...]:
        """Slots and mask, both [rows, length], weights and indices. Padding repeats a slot."""
        if len(self) == 0:
            raise ValueError("the replay is empty")
        if batch_size < 1 or length < 1:
            raise ValueError(f"cannot draw {batch_size} samples of {length} steps")
        self._apply_deferred()
        self._draws += 1
        rows = updates * batch_size
        slots = np.empty((rows, length), np.int64)
        if self.alpha:
            strata = (np.arange(rows) + self._rng.random(rows)) / rows
            slots[:, 0] = self._tree.find(self._rng.permutation(strata))
            shares = self._tree.get(slots[:, 0]).reshape(updates, batch_size)
            weights = (shares.min(axis=1, keepdims=True) / shares) ** beta
            weights = weights.astype(np.float32).ravel()
        else:
            slots[:, 0] = self._rng.integers(len(self), size=rows)
            weights = np.ones(rows, np.float32)
        mask = np.ones((rows, length), bool)
        for step in range(1, length):
            successors = self._successors[slots[:, step - 1]]
            mask[:, step] = successors != _NONE
            slots[:, step] = np.where(mask[:, step], successors, slots[:, step - 1])
        newest = self._added - 1
        indices = newest - (newest - slots[:, 0]) % self.capacity
        return slots, mask, weights, indices

    def _draw_batch(
        self, batch_size: int, n_step: int, gamma: float, beta: float, updates: int = 1
    ) -> Callable[[], Batch]:
        """Draw now. The function that is returned reads the frames, and may run on any thread."""
        slots, mask, weights, indices = self._draw(batch_size, n_step, beta, updates)
        first, last = slots[:, 0], slots[:, -1]
        fields = {name: self._columns[name][first] for name in ("actions", *self.column_specs)}
        rewards = self._columns["rewards"][slots]
        new_goals: dict[tuple[str, ...], np.ndarray] = {}
        if self.hindsight:
            rows = np.flatnonzero(self._rng.random(len(slots)) < _HINDSIGHT_SHARE)
            if len(rows):
                new_goals, rewards[rows] = self._goals_in_hindsight(slots[rows], self.hindsight)
        discounted = rewards * gamma ** np.arange(n_step)
        fields["rewards"] = discounted.sum(axis=1, where=mask).astype(np.float32)
        discounts = np.where(self._columns["terminated"][last], 0, gamma ** mask.sum(axis=1))
        fields["discounts"] = discounts.astype(np.float32)
        readers = _map(lambda frames: frames.window_reader(first, last), self._nested_frames)

        def finish() -> Batch:
            pairs = _map(lambda read: read(), readers)
            for path, goals in new_goals.items():
                _leaves(pairs["desired_goal"])[path][:, rows] = goals
            fields["obs"] = _map(lambda pair: pair[0], pairs)
            fields["next_obs"] = _map(lambda pair: pair[1], pairs)
            return self._batch_type(weights=weights, indices=indices, **fields)

        return finish

    def _goals_in_hindsight(self, slots: np.ndarray, compute_reward: Any) -> tuple[Any, np.ndarray]:
        """Goals that these windows' episodes went on to reach, and each step's reward for them."""

        def achieved(slots: np.ndarray) -> Any:
            frames = self._nested_frames["achieved_goal"]
            return _map(lambda leaf: leaf.window_reader(slots, slots)()[1], frames)

        goals = achieved(self._future_slots(slots[:, 0]))
        rewards = []
        for step in slots.T:
            infos = [self._columns[_INFOS][step]] if _INFOS in self._columns else []
            rewards.append(compute_reward(achieved(step), goals, *infos))
        return _leaves(goals), np.stack(rewards, axis=1)

    def _future_slots(self, slots: np.ndarray) -> np.ndarray:
        """For each of these transitions, itself or a later one of its episode, all as likely."""
        chosen, rows = slots.copy(), np.arange(len(slots))
        for seen in range(2, _HINDSIGHT_REACH + 1):
            slots = self._successors[slots]
            rows, slots = rows[slots != _NONE], slots[slots != _NONE]
            if len(rows) == 0:
                break
            is_taken = self._rng.random(len(rows)) < 1 / seen  # reservoir sampling
            chosen[rows[is_taken]] = slots[is_taken]
        return chosen

    def _draw_sequences(
        self, batch_size: int, length: int, beta: float, updates: int = 1
    ) -> Callable[[], Sequences]:
        slots, mask, weights, indices = self._draw(batch_size, length, beta, updates)
        fields = {name: self._columns[name][slots] for name in ("actions", *self.column_specs)}
        fields["rewards"] = np.where(mask, self._columns["rewards"][slots], 0)
        fields["terminated"] = self._columns["terminated"][slots[:, -1]]
        readers = _map(lambda frames: frames.sequence_reader(slots), self._nested_frames)

        def finish() -> Sequences:
            obs = _map(lambda read: read()[0], readers)
            return self._sequences_type(obs, mask=mask, weights=weights, indices=indices, **fields)

        return finish

    # Priorities

    def update_priorities(self, indices: ArrayLike, priorities: ArrayLike) -> None:
        """Set priorities, usually to |TD error|. Transitions overwritten since are passed over."""
        if not self.alpha:
            raise ValueError("this replay is uniform: give it an alpha above 0 to use priorities")
        indices = np.asarray(indices)
        priorities = _checked("priorities", priorities, indices.shape, np.float64)
        if not (np.isfinite(priorities) & (priorities >= 0)).all():
            raise ValueError("priorities must be finite and not negative")
        if ((indices < 0) | (indices >= self._added)).any():
            raise ValueError("indices must come from a batch of this replay")
        held = indices >= self._added - self.capacity
        priorities = np.maximum(priorities[held], _MIN_PRIORITY)
        self._max_priority = float(priorities.max(initial=self._max_priority))
        self._tree.set(indices[held] % self.capacity, priorities**self.alpha)

    def defer_priorities(self, indices: ArrayLike, priorities: ArrayLike) -> None:
        """As `update_priorities`, after the next add or 8 draws. A uniform replay ignores this.

        The priorities are not read before that, so a device can still be computing them.
        """
        if self.alpha:
            self._deferred.append((self._added, self._draws, indices, priorities))
        if len(self._deferred) > _MAX_DEFERRED:
            _, _, indices, priorities = self._deferred.pop(0)
            self.update_priorities(indices, priorities)

    def reset_max_priority(self) -> None:
        """Give new transitions the highest priority now held, and no longer the highest ever."""
        if self.alpha and len(self):
            self._max_priority = float(self._tree.levels[0].max() ** (1 / self.alpha))

    def _apply_deferred(self) -> None:
        while self._deferred:
            added, draws, indices, priorities = self._deferred[0]
            if added == self._added and self._draws - draws < _MAX_DEFERRED_DRAWS:
                break
            del self._deferred[0]
            self.update_priorities(indices, priorities)

    # Sizes

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    @property
    def nbytes(self) -> int:
        """Bytes in use: frames, whether in memory or in files, columns and priorities."""
        # The system gives an array its memory only as it is written to.
        return len(self) * self._row_bytes() + sum(f.nbytes for f in self._frames.values())

    def _row_bytes(self) -> int:
        columns = sum(c.itemsize * math.prod(c.shape[1:]) for c in self._columns.values())
        links = 4 * (1 + len(self._frames))  # the successor, and the addresses
        return columns + links + (8 if self.alpha else 0)


class _SumTree:
    """Finds leaves by cumulative weight. Wide, so that a million leaves take four NumPy passes."""

    WIDTH = 32

    def __init__(self, size: int) -> None:
        self.levels: list[np.ndarray] = []  # leaves first, each [nodes above, WIDTH]
        while not self.levels or size > 1:
            size = math.ceil(size / self.WIDTH)
            self.levels.append(np.zeros((size, self.WIDTH)))

    def get(self, leaves: np.ndarray) -> np.ndarray:
        return self.levels[0].take(leaves)

    def set(self, nodes: np.ndarray, values: np.ndarray | float) -> None:
        for level in self.levels:
            level.put(nodes, values)
            nodes = nodes // self.WIDTH
            values = level[nodes].sum(axis=1)  # summed afresh, so rounding cannot build up

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The leaves that lie at these fractions of the total weight."""
        targets = fractions * self.levels[-1].sum()
        rows = np.arange(len(targets))
        nodes = np.zeros_like(rows)
        for level in reversed(self.levels):
            ends = level[nodes].cumsum(axis=1)
            # Held below the last end, a target cannot be rounded into an empty child.
            targets = np.minimum(targets, np.nextafter(ends[:, -1], 0))
            children = (ends > targets[:, None]).argmax(axis=1)
            targets -= np.where(children > 0, ends[rows, children - 1], 0)
            nodes = nodes * self.WIDTH + children
        return nodes


class _Frames:
    """One array of the observation, as frames in linked blocks. Subclasses hold the bytes.

    The address of a frame is block * block_length + offset.
    """

    put: Callable[[dict[int, Any]], None]  # stores the bytes of frames, by their addresses
    reader: Callable[[np.ndarray], Callable[[], np.ndarray]]  # whatever is added before the read

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype, stacked: bool, compress: bool
    ) -> None:
        self.shape, self.dtype, self.compress = shape, dtype, compress
        self.stack = shape[0] if stacked else 1
        self.is_picture = len(shape) - stacked > 1
        self.frame_bytes = math.prod(shape) // self.stack * dtype.itemsize
        self.block_length = 12 if self.frame_bytes <= _LZ4_REACH else 1  # short ones open quickly
        self.block_bytes = self.block_length * self.frame_bytes
        self.addresses = np.zeros(0, np.int32)  # for each slot, of the newest frame of next_obs
        self.newest: dict[Hashable, tuple[int, bytes]] = {}  # each stream's address and next_obs
        self.previous = np.zeros(0, np.int32)  # for each block, the one before it in its stream
        self.unused: list[int] = []
        self.on_disk: Any = None  # knows which blocks are in files, once there is a folder

    @property
    def nbytes(self) -> int:
        newest = sum(len(obs) for _, obs in self.newest.values())
        return self.previous.nbytes + newest + (self.on_disk.nbytes if self.on_disk else 0)

    def add(
        self, streams: Sequence[Hashable], obs: list[memoryview], next_obs: list[bytes]
    ) -> tuple[list[int], list[int]]:
        """Store the new frames. Returns each row's address, and the rows that follow a gap."""
        addresses, gaps, size = [], [], self.frame_bytes
        new_frames: dict[int, Any] = {}
        for row, stream in enumerate(streams):
            address, last_obs = self.newest.get(stream, (_NONE, b""))
            if not last_obs.endswith(obs[row]):
                gaps.append(row)
                known = self.stack - 1  # all frames but one after a lost life, and none at first
                while not last_obs.endswith(obs[row][: known * size]):
                    known -= 1
                for frame in range(known, self.stack):
                    address = self.address_after(address)
                    new_frames[address] = obs[row][frame * size : (frame + 1) * size]
            address = self.address_after(address)
            new_frames[address] = next_obs[row][-size:]
            self.newest[stream] = address, next_obs[row]
            addresses.append(address)
        self.put(new_frames)
        return addresses, gaps

    def address_after(self, last: int) -> int:
        if (last + 1) % self.block_length:
            return last + 1
        block = self.take_unused()
        self.previous[block] = last // self.block_length
        return block * self.block_length

    def history(self, addresses: np.ndarray, length: int) -> np.ndarray:
        """The `length` addresses that end with each of these, oldest first, on a new last axis."""
        history = np.empty((*addresses.shape, length), np.int32)
        history[..., -1] = addresses
        for age in range(1, length):
            blocks, offsets = np.divmod(addresses, self.block_length)
            end_of_previous = (self.previous[blocks] + 1) * self.block_length - 1
            addresses = np.where(offsets > 0, addresses - 1, end_of_previous)
            history[..., -1 - age] = addresses
        return history

    def window_reader(self, first: np.ndarray, last: np.ndarray) -> Callable[[], np.ndarray]:
        """Reads obs of the first slots and next_obs of the last, as [2, rows, *shape]."""
        starts, ends = self.history(self.addresses[[first, last]], self.stack + 1)
        return self.reader(np.array([starts[:, :-1], ends[:, 1:]]))

    def sequence_reader(self, slots: np.ndarray) -> Callable[[], np.ndarray]:
        """Reads the first obs and every next_obs, as [1, rows, length + 1, *shape]."""
        first = self.history(self.addresses[slots[:, :1]], self.stack + 1)[..., :-1]
        later = self.history(self.addresses[slots], self.stack)
        return self.reader(np.concatenate([first, later], axis=1)[None])

    def as_stacks(self, name: str, obs: ArrayLike, count: int) -> list[Any]:
        """Rows of bytes, which compare twice as fast as whole arrays of pictures do."""
        obs = _checked(name, obs, (count, *self.shape))
        obs = obs.astype(self.dtype, order="C", casting="same_kind", copy=False)
        content, size = obs.reshape(-1).view(np.uint8).data, self.stack * self.frame_bytes
        return [content[row * size : (row + 1) * size] for row in range(count)]

    def as_obs(self, stacks: np.ndarray) -> np.ndarray:
        return stacks.view(self.dtype).reshape(*stacks.shape[:-2], *self.shape)

    def drop_before(self, stacks: np.ndarray) -> None:
        """Free all blocks that come before these stacks of addresses in their streams."""
        blocks = stacks[:, 0] // self.block_length
        for block in blocks[self.previous[blocks] != _NONE].tolist():
            while (older := int(self.previous[block])) != _NONE:
                self.previous[block] = _NONE
                self.free(older)
                block = older

    def drop_stream(self, stream: Hashable) -> None:
        address, _ = self.newest.pop(stream)
        self.drop_before(np.array([[address]]))
        self.free(address // self.block_length)

    def take_unused(self) -> int:
        if not self.unused:
            self.grow(len(self.previous) // 16 + 4)
        return self.unused.pop()

    def grow(self, blocks: int) -> None:
        self.unused.extend(range(len(self.previous), len(self.previous) + blocks))
        self.previous = np.concatenate([self.previous, np.full(blocks, _NONE, np.int32)])

    def free(self, block: int) -> None:
        self.unused.append(block)
        if self.on_disk:
            self.on_disk.forget(block)


class _ArrayFrames(_Frames):
    """Small plain frames, all in one array."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.array = np.zeros((0, self.block_length, self.frame_bytes), np.uint8)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.array.nbytes

    def put(self, frames: dict[int, Any]) -> None:
        rows = np.frombuffer(b"".join(frames.values()), np.uint8).reshape(-1, self.frame_bytes)
        self.array.reshape(-1, self.frame_bytes)[list(frames)] = rows

    def reader(self, addresses: np.ndarray) -> Callable[[], np.ndarray]:
        obs = self.as_obs(self.array.reshape(-1, self.frame_bytes).take(addresses, axis=0))
        return lambda: obs

    def grow(self, blocks: int) -> None:
        super().grow(blocks)
        # In place, as a copy would need twice the memory.
        self.array.resize((len(self.previous), *self.array.shape[1:]), refcheck=False)


class _BlockFrames(_Frames):
    """Frames in separate blocks, which lz4 compresses as each becomes full."""

    is_lz4 = True  # make this False if you change `encode` and `decode`
    faster_reader: Any = None  # FrugalRL's, which gives what `reader` does and also reads files
    compressor: Any = None  # FrugalRL's, which calls `encode` on another thread
    on_device: Any = None  # FrugalRL's, which has a copy of the frames on a GPU

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.blocks: list[Any] = []  # a bytearray while it fills, then bytes; empty if in a file
        self.full_bytes = 0  # of the full blocks in memory
        self.is_noise = False  # whether the last block would not compress

    @property
    def nbytes(self) -> int:
        if self.compressor:
            self.compressor.finish(self)
        held = sum(map(sys.getsizeof, filter(None, self.blocks)))
        return super().nbytes + sys.getsizeof(self.blocks) + held

    def put(self, frames: dict[int, Any]) -> None:
        full = []
        for address, frame in frames.items():
            block, offset = divmod(address, self.block_length)
            if offset == 0:
                self.blocks[block] = bytearray(self.block_bytes)
            start = offset * self.frame_bytes
            memoryview(self.blocks[block])[start : start + self.frame_bytes] = frame
            if offset == self.block_length - 1:
                full.append(block)
        if self.compressor:
            self.compressor.take(self, full)
        else:
            for block in full:
                self.seal(block, self.encode(self.blocks[block]))
        if self.on_device:
            self.on_device.put(self, frames)

    def seal(self, block: int, content: bytes) -> None:
        self.blocks[block] = content
        self.full_bytes += len(content)

    def encode(self, plain: bytearray) -> bytes:
        if not self.compress:
            return bytes(plain)
        mode = "default" if self.is_noise else "high_compression"  # that is slowest on noise
        packed = lz4.block.compress(plain, mode, compression=4)
        self.is_noise = len(packed) > 0.95 * len(plain)
        return packed

    def decode(self, content: Any) -> memoryview:
        is_plain = isinstance(content, bytearray) or not self.compress
        return memoryview(content if is_plain else lz4.block.decompress(content))

    def reader(self, addresses: np.ndarray) -> Callable[[], np.ndarray]:
        if self.faster_reader:
            return self.faster_reader(self, addresses)
        blocks, offsets = np.divmod(addresses, self.block_length)
        # Taken now, as an add may free these blocks before the read.
        contents = {block: self.blocks[block] for block in np.unique(blocks).tolist()}

        def read() -> np.ndarray:
            stacks = np.empty((*addresses.shape, self.frame_bytes), np.uint8)
            for block, content in contents.items():
                frames = np.asarray(self.decode(content)).reshape(self.block_length, -1)
                wanted = blocks == block
                stacks[wanted] = frames[offsets[wanted]]
            return self.as_obs(stacks)

        return read

    def grow(self, blocks: int) -> None:
        super().grow(blocks)
        self.blocks.extend([b""] * blocks)

    def free(self, block: int) -> None:
        if isinstance(self.blocks[block], bytes):
            self.full_bytes -= len(self.blocks[block])
        self.blocks[block] = b""
        super().free(block)


def _frames_for(spec: Any, stacked: bool, compress: bool | None) -> _Frames:
    shape, dtype = tuple(spec.shape), np.dtype(spec.dtype)
    stacked = bool(stacked or getattr(spec, "stacked", False))
    frame_shape = shape[1:] if stacked else shape
    compress = len(frame_shape) > 1 if compress is None else compress
    in_blocks = compress or math.prod(frame_shape) * dtype.itemsize >= _SMALL_FRAME
    return (_BlockFrames if in_blocks else _ArrayFrames)(shape, dtype, stacked, compress)


def _leaves(tree: Any, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    """The leaves of nested dicts, by their paths of keys. A lone array has the empty path."""
    if not isinstance(tree, dict):
        return {path: tree}
    leaves = {}
    for key in sorted(tree):
        leaves.update(_leaves(tree[key], (*path, key)))
    return leaves


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same nested dicts, with the function's result in the place of each leaf."""
    if not isinstance(tree, dict):
        return function(tree)
    return {key: _map(function, tree[key]) for key in sorted(tree)}


@functools.cache  # one class for each set of names, or JAX would compile again
def _with_columns(base: Any, *names: str) -> Any:
    return namedtuple(base.__name__, (*base._fields, *names)) if names else base


def _checked(name: str, values: ArrayLike, shape: tuple[int, ...], dtype: Any = None) -> np.ndarray:
    values = np.asarray(values, dtype)
    if values.shape != shape:
        raise ValueError(f"{name} has shape {values.shape}, but {shape} was expected")
    return values
