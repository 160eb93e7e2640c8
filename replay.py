"""A replay buffer that stores each frame once, compressed without loss. Needs NumPy and lz4 alone.

Replay       adds transitions, samples n-step windows and sequences, keeps priorities, and saves
_SumTree     samples in proportion to the priorities
Frames       links each stream's frames into short blocks, and rebuilds stacks from them
ArrayFrames  holds the bytes of small frames, in one array
BlockFrames  holds those of images, in lz4 blocks

Transitions sit in one ring, in order of arrival: number i has index i and slot i % capacity. Each
has a row in every column, the address of its newest frame, and a link to the next transition of
its episode. A stream is a source of consecutive transitions, usually one environment.

In a run, FrugalRL hands the replay a disk and perhaps a GPU. They use only its public names.
"""

import functools
import io
import json
import math
import os
import re
import sys
import zlib
from collections import OrderedDict, deque, namedtuple
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import lz4.block
import lz4.frame
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

__all__ = ["Batch", "Replay", "Sequences"]

FORMAT_VERSION = 2  # of a saved file; format 1 differs only in that it always needs a folder
SPILL_BYTES = 32 * 2**20  # with a disk, full blocks wait in memory until they make such a file

_NONE = -1  # a link that leads nowhere
_MIN_PRIORITY = 1e-6  # keeps a transition with no error drawable
_MAX_DEFERRED_DRAWS = 8  # deferred priorities wait for no more draws than this
_MAX_DEFERRED = 32  # and no more batches of them wait at once
_MAX_QUEUED = 8  # batches that are drawn ahead
_HER_SHARE = 0.8  # of a batch's rows get a new goal: four for each real one, as published
_HER_REACH = 1_000  # a new goal lies at most this many steps ahead
_SUCCESS_WINDOW = 32_768  # successes are drawn among this many of the newest transitions
_SUCCESS_CANDIDATES = 8  # for each success, as ranking all transitions would be slow
_RETURN_TAIL = 0.075  # a return leaves out the rewards whose discount is this or less
_RETURN_REACH = 1_000  # and is unknown if it needs more steps than this
_INFOS = "step infos"  # a column of bytes, for a `hindsight` that reads them
_SMALL_FRAME = 2048  # plain frames below this stay in one array, where NumPy gathers them quickly
_LZ4_REACH = 65_535  # lz4 looks no further back, so larger frames gain nothing from neighbours
_ALIGNMENT = 64  # JAX on a CPU takes an array that starts at a multiple of this without a copy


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


class Chunk(NamedTuple):
    """Transitions that another process has compressed, which a replay takes in as they are."""

    layout: str
    frames: list["ChunkFrames"]  # for each array of the observation
    columns: dict[str, np.ndarray]
    successors: np.ndarray
    ends: list[tuple[int, bool]]  # of each stream, whose first row is its number: last row, ended


class ChunkFrames(NamedTuple):
    """All the frames of a chunk, the first stacks too. Blocks are numbered within the chunk."""

    blocks: list[bytes]
    previous: np.ndarray  # for each block, the one before it
    addresses: np.ndarray  # for each transition
    starts: list[tuple[int, bytes]]  # of each stream: its first block, and the CRC of its first obs
    ends: list[tuple[int, bytes]]  # its last block, and the CRC of its last next_obs


@dataclass(eq=False)
class _LoadedStream:
    """Stands for a stream after `load`. `add` cannot name it, so its episode is cut off."""

    name: int | str | None = None
    had_ended: bool = True


_STEP_FIELDS = {"obs", "actions", "rewards", "next_obs", "terminated", "truncated", "episodes"}
_TAKEN_NAMES = {*_STEP_FIELDS, *Batch._fields, *Sequences._fields, "streams", "add_to", "self"}


class Replay:
    """Holds the newest `capacity` transitions of any number of streams. Use it from one thread.

    `obs_shape` may also be a spec (anything with a shape and a dtype) or a nested dict of specs,
    and `columns` maps the names of further columns to specs. With `stacked`, the first axis of an
    observation is a stack of frames, oldest first. An `alpha` above 0 samples in proportion to
    priority ** alpha (PER). `hindsight(achieved_goals, desired_goals)` gives rewards, and turns on
    hindsight experience replay (HER). A `success_share` of each batch is drawn by its discounted
    return, and batches then have `returns`. The arguments from `batch_size` on are for `batches`.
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
        success_share: float = 0.0,
        batch_size: int = 32,
        n_step: int = 1,
        gamma: float = 0.99,
        updates_per_call: int = 1,
        sequences: bool = False,
    ) -> None:
        self._arguments: Any = {name: value for name, value in locals().items() if name != "self"}
        if not (1 <= capacity < 2**31 and capacity == int(capacity)):
            raise ValueError(f"capacity must be a whole number from 1 to 2**31 - 1, not {capacity}")
        if not 0 <= alpha <= 1:
            raise ValueError(f"alpha must be from 0 to 1, not {alpha}")
        if hindsight and sequences:
            raise ValueError("hindsight works on n-step windows, and not on sequences")
        if not 0 <= success_share < 1:
            raise ValueError(f"success_share must be from 0 to below 1, not {success_share}")
        if success_share and (hindsight or sequences):
            raise ValueError("success_share works with neither hindsight nor sequences")
        if min(batch_size, n_step, updates_per_call) < 1:
            raise ValueError("batch_size, n_step and updates_per_call must be at least 1")
        self.capacity, self.alpha, self.hindsight = int(capacity), alpha, hindsight
        self.success_share = success_share
        self.batch_size, self.updates_per_call = batch_size, updates_per_call
        self.n_step, self.gamma, self.sequences = n_step, gamma, sequences
        self.column_specs = dict(columns or {})
        self.disk: Any = None  # see `keep_in`
        self.timer: Callable[[], AbstractContextManager[Any]] = nullcontext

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
        self._pack_info: Any = getattr(hindsight, "pack_info", None)
        if self._pack_info:  # `hindsight` then takes the steps' infos as a third argument
            self._columns[_INFOS] = np.zeros(0, object)
        returns = ["returns"] if success_share else []
        self._batch_type = _with_columns(Batch, *self.column_specs, *returns)
        self._sequences_type = _with_columns(Sequences, *self.column_specs)
        self._successors = np.zeros(0, np.int32)  # slot of the episode's next transition
        # For each stream, the longest idle first: its newest index, and whether the episode ended.
        self._streams: OrderedDict[Hashable, tuple[int, bool]] = OrderedDict()

        is_spec = isinstance(obs_shape, dict) or hasattr(obs_shape, "dtype")
        specs = obs_shape if is_spec else SimpleNamespace(shape=obs_shape, dtype=obs_dtype)
        self._nested_frames = _map(lambda spec: _frames_for(spec, stacked, compress), specs)
        self.frames: dict[tuple[str, ...], Frames] = _leaves(self._nested_frames)

        self._rng = np.random.default_rng(seed)
        self._draws = 0
        self._tree = _SumTree(0)  # of priority ** alpha
        self._max_priority = 1.0
        self._deferred: list[tuple[int, int, Any, Any]] = []  # _added, _draws, indices, priorities

        self._updates_due = 0.0
        self._has_images = any(frames.is_image for frames in self.frames.values())
        self._queue: deque[Future[Any]] = deque()  # the batches that are drawn ahead
        self._threads = ThreadPoolExecutor(min(4, os.cpu_count() or 1), "replay")  # decompress
        self._unfinished: set[Future[Any]] = set()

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

    def add_steps(self, steps: Any) -> None:
        """Add a named tuple of `add`'s arrays and the columns, or whatever has an `add_to`."""
        with self.timer():
            if hasattr(steps, "add_to"):
                steps.add_to(self)
                return
            fields = steps._asdict()
            self._check_columns(fields.keys() - _STEP_FIELDS)
            fields.pop("episodes", None)
            self.add(**fields)
            if _INFOS in self._columns and (infos := getattr(steps, "infos", None)):
                slots = np.arange(self._added - len(infos), self._added) % self.capacity
                self._columns[_INFOS][slots] = list(map(self._pack_info, infos))

    def add_episode(
        self,
        obs: Any,
        actions: ArrayLike,
        rewards: ArrayLike,
        terminated: ArrayLike,
        **columns: Any,
    ) -> None:
        """Add one recorded episode, with one more observation than actions.

        `terminated` says whether it ended in a terminal state, as one boolean or one for each step.
        """
        obs, steps = _map(np.asarray, obs), len(np.asarray(actions))
        if steps == 0 or {len(array) for array in _leaves(obs).values()} != {steps + 1}:
            raise ValueError("an episode needs an action, and one more observation than actions")
        if steps > self.capacity:
            raise ValueError(f"an episode of {steps} does not fit in a replay of {self.capacity}")
        is_last = np.arange(steps) == steps - 1
        self.add(
            obs=_map(lambda array: array[:-1], obs),
            actions=actions,
            rewards=_checked("rewards", rewards, (steps,)),
            next_obs=_map(lambda array: array[1:], obs),
            terminated=is_last & bool(terminated) if np.ndim(terminated) == 0 else terminated,
            truncated=is_last,
            streams=["recorded episodes"] * steps,
            **columns,
        )

    def _check_columns(self, names: Any) -> None:
        for name in names - self.column_specs.keys():
            advice = f"declare it with Replay(..., columns={{{name!r}: ArraySpec(shape, dtype)}})"
            raise ValueError(f"{name!r} is not a column of the replay: {advice}")
        for name in self.column_specs.keys() - names:
            advice = f"give it with step.with_columns({name}=...) or add(..., {name}=...)"
            raise ValueError(f"the replay's column {name!r} is missing: {advice}")

    def _as_stacks(self, obs: Any, next_obs: Any, count: int) -> dict["Frames", Any]:
        """For each array of the observation, the bytes of each row of obs and of next_obs."""
        obs, next_obs = _leaves(obs), _leaves(next_obs)
        if not obs.keys() == next_obs.keys() == self.frames.keys():
            found = f"obs has keys {[*obs]} and next_obs {[*next_obs]}"
            raise ValueError(f"{found}, but {[*self.frames]} were expected")
        stacks = {}
        for path, frames in self.frames.items():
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
        for frames in self.frames.values():
            frames.addresses = np.zeros(self.capacity, np.int32)
        self._successors = np.zeros(self.capacity, np.int32)
        self._tree = _SumTree(self.capacity if self.alpha else 0)

    def _append_rows(self, rows: dict[str, np.ndarray], addresses: dict["Frames", Any]) -> None:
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
            for frames in self.frames.values():
                frames.drop_stream(stream)
        if self.alpha:
            slots = np.arange(first, first + count) % self.capacity
            self._tree.set(slots, self._max_priority**self.alpha)
        if self.disk and sum(frames.full_bytes for frames in self.frames.values()) >= SPILL_BYTES:
            wait(self._unfinished.copy())  # they may be reading files that are about to go
            self.disk.spill()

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

    def batches(self, updates: float, *, beta: float = 1.0) -> Iterator[Any]:
        """Add `updates` to those due, and yield a batch for each `updates_per_call` of them."""
        if not 0 <= updates < math.inf:
            raise ValueError(f"updates must be finite and not negative, not {updates}")
        self._updates_due += float(updates)
        return self._due_batches(beta)

    def draw_ahead(self, count: int, beta: float = 1.0) -> None:
        """Top the queue of `batches` up to `count`. Only images are worth a thread."""
        while self._has_images and len(self._queue) < min(count, _MAX_QUEUED):
            self._queue.append(self._in_background(self._draw_for_updates(beta)))

    def _due_batches(self, beta: float) -> Iterator[Any]:
        count = int((self._updates_due + 1e-9) / self.updates_per_call)  # 1e-9 is for rounding
        if count == 0 or len(self) == 0:
            return
        for remaining in range(count, 0, -1):
            with self.timer():
                self.draw_ahead(remaining, beta)
                read = self._queue.popleft().result if self._queue else self._draw_for_updates(beta)
                batch = read()
            self._updates_due = max(self._updates_due - self.updates_per_call, 0.0)
            yield batch
        with self.timer():
            self.draw_ahead(count, beta)  # these decompress while the environments step

    def _draw_for_updates(self, beta: float) -> Callable[[], Any]:
        size, updates = self.batch_size, self.updates_per_call
        if self.sequences:
            return self._draw_sequences(size, self.n_step, beta, updates, on_device=True)
        return self._draw_batch(size, self.n_step, self.gamma, beta, updates, on_device=True)

    def _in_background(self, read: Callable[[], Any]) -> Future[Any]:
        future = self._threads.submit(read)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def _draw(self, batch_size: int, beta: float, updates: int) -> tuple[np.ndarray, np.ndarray]:
        """Slots and their importance weights, both [updates * batch_size]."""
        if len(self) == 0:
            raise ValueError("the replay is empty")
        if batch_size < 1:
            raise ValueError(f"cannot draw {batch_size} samples")
        self._apply_deferred()
        self._draws += 1
        rows = updates * batch_size
        if not self.alpha:
            return self._rng.integers(len(self), size=rows), np.ones(rows, np.float32)
        strata = (np.arange(rows) + self._rng.random(rows)) / rows
        slots = self._tree.find(self._rng.permutation(strata))
        shares = self._tree.get(slots).reshape(updates, batch_size)  # priority ** alpha
        weights = (shares.min(axis=1, keepdims=True) / shares) ** beta
        return slots, weights.astype(np.float32).ravel()

    def _windows(self, first: np.ndarray, length: int) -> tuple[np.ndarray, ...]:
        """Slots and mask, both [rows, length], and indices. Padding repeats a slot."""
        if length < 1:
            raise ValueError(f"cannot draw samples of {length} steps")
        slots = np.empty((len(first), length), np.int64)
        slots[:, 0] = first
        mask = np.ones(slots.shape, bool)
        for step in range(1, length):
            successors = self._successors[slots[:, step - 1]]
            mask[:, step] = successors != _NONE
            slots[:, step] = np.where(mask[:, step], successors, slots[:, step - 1])
        newest = self._added - 1
        return slots, mask, newest - (newest - first) % self.capacity

    def _draw_batch(
        self,
        batch_size: int,
        n_step: int,
        gamma: float,
        beta: float,
        updates: int = 1,
        on_device: bool = False,
    ) -> Callable[[], Batch]:
        """Draw now. The function that is returned reads the frames, and may run on any thread."""
        first, weights = self._draw(batch_size, beta, updates)
        fields = {}
        if self.success_share:
            self._put_in_successes(first.reshape(updates, -1), weights.reshape(updates, -1), gamma)
            fields["returns"] = self._returns(first, gamma)
        slots, mask, indices = self._windows(first, n_step)
        last = slots[:, -1]
        fields |= {name: self._columns[name][first] for name in ("actions", *self.column_specs)}
        rewards = self._columns["rewards"][slots]
        new_goals: dict[tuple[str, ...], np.ndarray] = {}
        if self.hindsight:
            rows = np.flatnonzero(self._rng.random(len(slots)) < _HER_SHARE)
            if len(rows):
                new_goals, rewards[rows] = self._goals_in_hindsight(slots[rows], self.hindsight)
        discounted = rewards * gamma ** np.arange(n_step)
        fields["rewards"] = discounted.sum(axis=1, where=mask).astype(np.float32)
        discounts = np.where(self._columns["terminated"][last], 0, gamma ** mask.sum(axis=1))
        fields["discounts"] = discounts.astype(np.float32)
        readers = _map(
            lambda frames: frames.window_reader(first, last, on_device), self._nested_frames
        )

        def finish() -> Batch:
            pairs = _map(lambda read: read(), readers)
            for path, goals in new_goals.items():
                _leaves(pairs["desired_goal"])[path][:, rows] = goals
            fields["obs"] = _map(lambda pair: pair[0], pairs)
            fields["next_obs"] = _map(lambda pair: pair[1], pairs)
            return self._batch_type(weights=weights, indices=indices, **fields)

        return finish

    def _returns(self, first: np.ndarray, gamma: float) -> np.ndarray:
        """The discounted return that followed each transition, or -inf while it is unknown."""
        discounts = _return_discounts(gamma)
        slots = np.empty((len(discounts), len(first)), np.int32)
        slots[0] = first
        # Quicker than `_windows` for so many steps. Past a _NONE it strays, which the mask hides.
        for earlier, later in pairwise(slots):
            self._successors.take(earlier, out=later, mode="wrap")
        mask = np.logical_and.accumulate(slots != _NONE)
        returns = np.einsum("s,sr->r", discounts, self._columns["rewards"].take(slots) * mask)
        steps = mask.sum(axis=0)
        terminated = self._columns["terminated"][slots[steps - 1, np.arange(len(first))]]
        return np.where(terminated | (gamma**steps <= _RETURN_TAIL), returns, -np.inf)

    def _put_in_successes(self, slots: np.ndarray, weights: np.ndarray, gamma: float) -> None:
        """Overwrite the first rows of these [updates, batch_size], if any return beats the mean."""
        updates, count = len(slots), int(self.success_share * slots.shape[1])
        recent = min(len(self), _SUCCESS_WINDOW)
        ages = self._rng.integers(recent, size=_SUCCESS_CANDIDATES * updates * count)
        candidates = (self._added - 1 - ages) % self.capacity
        returns = self._returns(candidates, gamma).astype(np.float64)
        is_known = returns > -np.inf
        if not is_known.any():
            return
        gains = np.maximum(returns - returns.mean(where=is_known), 0)
        if gains.any():
            slots[:, :count] = self._rng.choice(candidates, (updates, count), p=gains / gains.sum())
            weights[:, :count] = weights[:, count:].mean(axis=1, keepdims=True)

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
        for seen in range(2, _HER_REACH + 1):
            slots = self._successors[slots]
            rows, slots = rows[slots != _NONE], slots[slots != _NONE]
            if len(rows) == 0:
                break
            is_taken = self._rng.random(len(rows)) < 1 / seen  # reservoir sampling
            chosen[rows[is_taken]] = slots[is_taken]
        return chosen

    def _draw_sequences(
        self, batch_size: int, length: int, beta: float, updates: int = 1, on_device: bool = False
    ) -> Callable[[], Sequences]:
        first, weights = self._draw(batch_size, beta, updates)
        slots, mask, indices = self._windows(first, length)
        fields = {name: self._columns[name][slots] for name in ("actions", *self.column_specs)}
        fields["rewards"] = np.where(mask, self._columns["rewards"][slots], 0)
        fields["terminated"] = self._columns["terminated"][slots[:, -1]]
        readers = _map(lambda frames: frames.sequence_reader(slots, on_device), self._nested_frames)

        def finish() -> Sequences:
            obs = _map(lambda read: read()[0], readers)
            return self._sequences_type(obs, mask=mask, weights=weights, indices=indices, **fields)

        return finish

    # Prioritized replay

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

    # Sizes, for planning a run

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    @property
    def nbytes(self) -> int:
        """Bytes in use: frames, whether in memory or in files, columns and priorities."""
        # The system gives an array its memory only as it is written to.
        return len(self) * self._row_bytes() + sum(f.nbytes for f in self.frames.values())

    def _row_bytes(self) -> int:
        columns = sum(c.itemsize * math.prod(c.shape[1:]) for c in self._columns.values())
        links = 4 * (1 + len(self.frames))  # the successor, and the addresses
        return columns + links + (8 if self.alpha else 0)

    def forecast(self, transitions: int) -> tuple[int, int]:
        """Bytes of memory and of disk for this many transitions like those held, with a disk."""
        info_bytes = 200 * (_INFOS in self._columns)  # a guess, as no step has given one yet
        resident, spilled = float(transitions * (self._row_bytes() + info_bytes)), 0.0
        for frames in self.frames.values():
            blocks = transitions * frames.blocks_per_transition(len(self))
            resident += blocks * (4 + 3 * 8)  # the block before it, and its place in a file
            if frames.can_spill:
                spilled += blocks * frames.mean_block_bytes()
            else:
                resident += blocks * frames.block_bytes
        return round(resident + min(spilled, SPILL_BYTES)), round(resident + spilled)

    @property
    def batches_in_flight(self) -> int:
        return 1 + (_MAX_QUEUED if self._has_images else 1)

    def alike(self, capacity: int) -> "Replay":
        """An empty replay with the same settings and another capacity."""
        return Replay(**self._arguments | {"capacity": capacity})

    def example_batch(self) -> Any:
        """The shapes and types of what `batches` yields."""
        rows = self.updates_per_call * self.batch_size
        return self.blank_sequences(rows, self.n_step) if self.sequences else self.blank_batch(rows)

    def blank_batch(self, batch_size: int) -> Batch:
        """The shapes and types of a sample. It takes no memory, however large it is."""
        obs = self._blank_obs(batch_size)
        returns = {"returns": _blank(np.float32, batch_size)} if self.success_share else {}
        return self._batch_type(
            obs=obs,
            next_obs=obs,
            discounts=_blank(np.float32, batch_size),
            weights=_blank(np.float32, batch_size),
            indices=_blank(np.int64, batch_size),
            **self._blank_columns(batch_size),
            **returns,
        )

    def blank_sequences(self, batch_size: int, length: int) -> Sequences:
        return self._sequences_type(
            obs=self._blank_obs(batch_size, length + 1),
            mask=_blank(bool, batch_size, length),
            terminated=_blank(bool, batch_size),
            weights=_blank(np.float32, batch_size),
            indices=_blank(np.int64, batch_size),
            **self._blank_columns(batch_size, length),
        )

    def _blank_obs(self, *rows: int) -> Any:
        return _map(lambda frames: _blank(frames.dtype, *rows, *frames.shape), self._nested_frames)

    def _blank_columns(self, *rows: int) -> dict[str, np.ndarray]:
        columns = {name: self._columns[name] for name in ("actions", "rewards", *self.column_specs)}
        return {name: _blank(c.dtype, *rows, *c.shape[1:]) for name, c in columns.items()}

    # Saving and loading. The saved file has a JSON header, the priorities, the queued batches and
    # the tables of blocks. The frames and the rows are in parts that never change, each with a key.
    # With a disk these are files of their own, and else they are inside the saved file.

    def keep_in(self, folder: str | os.PathLike[str]) -> None:
        """Move frames to files, so that the replay can outgrow the memory. It needs FrugalRL."""
        from frugalrl.replay_disk import Disk

        if self.disk is None:
            self.disk = Disk(folder, list(self.frames.values()))
        elif Path(folder).expanduser().resolve() != self.disk.folder:
            raise ValueError(f"this replay is already kept in {self.disk.folder}")

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """With a disk it writes only what is new, and returns the files that `load` will need."""
        path = Path(path).expanduser().resolve()
        wait(self._unfinished.copy())
        header, arrays = self._header(), self._packed_queue()
        if self.disk:
            all_places = self.disk.write_frames()
            header["index_files"] = self.disk.write_rows(self._held(), self._packed_rows)
            header["folder"] = os.path.relpath(self.disk.name, path.parent)
        else:
            parts = [self._packed_rows(self._held())]
            header["index_files"], all_places = [(0, self._added)], []
            for frames in self.frames.values():
                places = np.tile([_NONE, 0, 0], (len(frames.previous), 1))
                contents = list(map(frames.encoded, blocks := frames.used()))
                places[blocks] = frames.places_in(len(parts), contents)
                parts.append(b"".join(contents))
                all_places.append(places)
            arrays |= {f"part.{key}": np.frombuffer(x, np.uint8) for key, x in enumerate(parts)}
        for number, frames in enumerate(self.frames.values()):
            arrays[_numbered("previous", number)] = frames.previous
            arrays[_numbered("places", number)] = all_places[number]
        arrays["shares"] = self._tree.levels[0].reshape(-1)[: len(self)]
        _write_whole(path, header=json.dumps(header).encode(), **arrays)
        return self.disk.keep(all_places) if self.disk else []

    def load(self, path: str | os.PathLike[str]) -> None:
        """Become a saved replay, or that of a run's folder, with all episodes cut off.

        Damage raises an error before anything changes.
        """
        path = _saved_file(Path(path).expanduser().resolve())
        with path.open("rb") as file:
            saved = dict(np.load(file))
        header = json.loads(saved["header"].item())
        if header["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{path} was written by a newer version of the replay")
        if header["layout"] != (layout := self._header_layout()):
            raise ValueError(f"{path} holds {header['layout']}, not {layout}")
        queue = self._unpacked_queue(header, saved)
        all_places = [saved[_numbered("places", number)] for number in range(len(self.frames))]
        folder = (path.parent / header["folder"]).resolve() if "folder" in header else None

        def read_part(key: int) -> memoryview:
            part = (folder / f"{key:016x}.bin").read_bytes() if folder else saved[f"part.{key}"]
            return memoryview(part)

        wait(self._unfinished.copy())
        stays_on_disk = bool(self.disk and folder)
        if stays_on_disk:
            self.disk.take_over(folder, all_places, header["index_files"])
        elif folder:
            keys = {key for places in all_places for key in places[:, 0].tolist()} - {_NONE}
            for key in keys | {key for key, _ in header["index_files"]}:
                if zlib.crc32(read_part(key)) != key % 2**32:
                    raise ValueError(f"{folder / f'{key:016x}.bin'} does not match its checksum")
        elif self.disk:
            self.disk.start_anew()

        self._allocate()
        self._added, self._queue = header["added"], queue
        for number, frames in enumerate(self.frames.values()):
            places = all_places[number]
            frames.clear(saved[_numbered("previous", number)], is_used=places[:, 0] != _NONE)
            if not (stays_on_disk and frames.can_spill):
                frames.read_blocks(places, read_part)
        for key, end in header["index_files"]:
            self._unpack_rows(read_part(key), end)
        self._tree.fill(saved["shares"])
        self._read_header(header)

    def continue_episodes(self) -> None:
        """Right after `load`: streams with numbers or text as names go on where they were."""
        loaded, self._streams = self._streams, OrderedDict()
        for stream, (newest, ended) in loaded.items():
            if isinstance(stream, _LoadedStream) and stream.name is not None:
                for frames in self.frames.values():
                    address, _ = frames.newest.pop(stream)
                    frames.newest[stream.name] = address, frames.stack_at(address)
                    if (address + 1) % frames.block_length:
                        frames.reopen(address // frames.block_length)
                ended, stream = stream.had_ended, stream.name
            self._streams[stream] = newest, ended

    def _header(self) -> dict[str, Any]:
        streams, names = [], []
        for stream, (newest, ended) in self._streams.items():
            address, *others = (frames.newest[stream][0] for frames in self.frames.values())
            name = stream.item() if isinstance(stream, np.generic) else stream
            streams.append([address, newest, *others])
            names.append([name if isinstance(name, int | str) else None, bool(ended)])
        return {
            "format_version": FORMAT_VERSION,
            "layout": self._header_layout(),
            "added": self._added,
            "streams": streams,
            "open_streams": names,
            "max_priority": self._max_priority,
            "deferred": [
                (added, np.asarray(indices).tolist(), np.asarray(priorities).tolist())
                for added, _, indices, priorities in self._deferred
            ],
            "deferred_ages": [self._draws - draws for _, draws, _, _ in self._deferred],
            "rng": self._rng.bit_generator.state,
            "updates_due": self._updates_due,
            "queued": len(self._queue),
            "batch_settings": self._batch_settings(),
        }

    def _read_header(self, header: dict[str, Any]) -> None:
        """The earliest files lack the entries that are read with `get`."""
        self._streams = OrderedDict()
        streams = zip_longest(header["streams"], header.get("open_streams", []))
        for (address, newest, *others), facts in streams:
            self._streams[stream := _LoadedStream(*facts or ())] = newest, True
            for frames, last in zip(self.frames.values(), [address, *others], strict=True):
                frames.newest[stream] = last, b""
        self._max_priority = header["max_priority"]
        deferred = zip_longest(header["deferred"], header.get("deferred_ages", []))
        self._deferred = [
            (added, self._draws - (age or 0), indices, priorities)
            for (added, indices, priorities), age in deferred
        ]
        self._rng.bit_generator.state = header["rng"]
        self._updates_due = header.get("updates_due", 0.0)

    def _layout(self) -> str:
        """Replays with the same text here can exchange blocks and rows."""
        words = []
        for path, frames in self.frames.items():
            name = f"obs{list(path)} " if path else ""
            words.append(f"{name}{frames.dtype} {frames.shape}, stack {frames.stack}")
        for name in ("actions", *sorted(self.column_specs)):
            words.append(f"{name} {self._columns[name].dtype} {self._columns[name].shape[1:]}")
        words += ["compressed" if frames.compress else "plain" for frames in self.frames.values()]
        return ", ".join(words)

    def _header_layout(self) -> str:
        return f"{self.capacity} transitions of {self._layout()}, alpha {float(self.alpha)}"

    def _held(self) -> range:
        return range(self._added - len(self), self._added)

    def _rows(self) -> dict[str, np.ndarray]:
        """The arrays whose rows never change once a transition is added, by their saved names."""
        arrays = {}
        for name, column in self._columns.items():
            arrays[f"columns.{name}" if name in self.column_specs else name] = column
        for number, frames in enumerate(self.frames.values()):
            arrays[_numbered("addresses", number)] = frames.addresses
        return arrays

    def _packed_rows(self, indices: range) -> bytes:
        """A link is stored with the later transition, as the earlier one may be written already."""
        successors = self._successors[: len(self)]
        rows = (successors - np.int64(indices.start)) % self.capacity
        linked = np.flatnonzero((successors != _NONE) & (rows < len(indices)))
        predecessors = np.full(len(indices), _NONE, np.int32)
        predecessors[rows[linked]] = linked
        slots = np.arange(indices.start, indices.stop) % self.capacity
        arrays: dict[str, Any] = {name: array[slots] for name, array in self._rows().items()}
        if _INFOS in arrays:  # bytes of any length, which NumPy would pickle
            arrays[_INFOS] = np.frombuffer(b"\n".join(arrays[_INFOS]), np.uint8)
        np.savez(content := io.BytesIO(), predecessors=predecessors, **arrays)
        return content.getvalue()

    def _unpack_rows(self, content: memoryview, end: int) -> None:
        with np.load(io.BytesIO(content)) as saved:
            predecessors = saved["predecessors"]
            slots = np.arange(end - len(predecessors), end) % self.capacity
            for name, array in self._rows().items():
                if name == _INFOS:
                    array[slots] = saved[name].tobytes().split(b"\n") if name in saved else b""
                else:
                    array[slots] = saved[name].view(array.dtype)  # NumPy saves bfloat16 as bytes
        linked = predecessors != _NONE
        self._successors[slots] = _NONE
        self._successors[predecessors[linked]] = slots[linked]

    def _batch_settings(self) -> list[float]:
        settings = self.batch_size, self.updates_per_call, self.n_step, self.gamma, self.sequences
        successes = [self.success_share] if self.success_share else []  # older files lack it
        return list(map(float, [*settings, *successes]))

    def _packed_queue(self) -> dict[str, Any]:
        """Whole batches, as their transitions may have been overwritten since the draw."""
        arrays = {}
        for number, future in enumerate(self._queue):
            for path, array in _leaves(future.result()._asdict()).items():
                packed = lz4.frame.compress(np.ascontiguousarray(array).view(np.uint8))
                arrays[_queued_name(number, path)] = np.frombuffer(packed, np.uint8)
        return arrays

    def _unpacked_queue(self, header: dict[str, Any], saved: dict[str, Any]) -> deque[Future[Any]]:
        queue: deque[Future[Any]] = deque()
        if header.get("batch_settings") != self._batch_settings():
            return queue  # they were drawn for other updates
        example = self.example_batch()
        for number in range(header["queued"]):
            fields = _map(lambda blank: np.empty(blank.shape, blank.dtype), example._asdict())
            for path, array in _leaves(fields).items():
                content = lz4.frame.decompress(saved[_queued_name(number, path)])
                array[:] = np.frombuffer(content, array.dtype).reshape(array.shape)
            queue.append(Future())
            queue[-1].set_result(type(example)(**fields))
        return queue

    # Actors on other machines

    def packer(self) -> Callable[[Iterable[Any], int], Chunk]:
        """`pack(steps, count)`, which can be pickled, and makes a chunk of `count` rows."""
        # `hindsight` itself holds this process's environment.
        hindsight = SimpleNamespace(pack_info=self._pack_info) if self._pack_info else None
        arguments = self._arguments | {"hindsight": hindsight, "alpha": 0.0}
        return functools.partial(Replay._pack, arguments)

    @staticmethod
    def _pack(arguments: Any, steps: Iterable[Any], count: int) -> Chunk:
        """Each step is what `add_steps` takes, or the first six arguments of `add`."""
        small = Replay(**arguments | {"capacity": count})
        for step in steps:
            if hasattr(step, "next_obs"):
                small.add_steps(step)
            else:
                small.add(*step)
        if small._added != count:
            raise ValueError(f"{small._added} transitions were given for a chunk of {count}")
        return Chunk(
            layout=small._layout(),
            frames=[frames.as_chunk() for frames in small.frames.values()],
            columns=small._columns,
            successors=small._successors,
            ends=[(row, bool(ended)) for _, (row, ended) in sorted(small._streams.items())],
        )

    def add_chunk(self, chunk: Chunk, source: Hashable) -> None:
        """Add a chunk without opening its frames. Episodes go on from the source's last chunk."""
        count = len(chunk.successors)
        if chunk.layout != self._layout():
            raise ValueError(f"the chunk holds {chunk.layout}, not {self._layout()}")
        if count > self.capacity:
            raise ValueError(f"a chunk of {count} does not fit in a replay of {self.capacity}")

        self._prepare_to_add()
        streams = [(Chunk, source, row) for row in range(len(chunk.ends))]
        addresses, gaps = {}, set()
        for frames, given in zip(self.frames.values(), chunk.frames, strict=True):
            addresses[frames], rows_after_a_gap = frames.add_chunk(streams, given)
            gaps.update(rows_after_a_gap)
        slots = np.arange(self._added, self._added + count) % self.capacity
        for row, (last_row, ended) in enumerate(chunk.ends):
            previous, previous_ended = self._streams.pop(streams[row], (_NONE, True))
            if not previous_ended and row not in gaps:
                self._successors[previous % self.capacity] = slots[row]
            self._streams[streams[row]] = self._added + last_row, ended
        self._successors[slots] = np.where(
            chunk.successors == _NONE, _NONE, slots[chunk.successors]
        )
        self._append_rows(chunk.columns, addresses)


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

    def fill(self, values: np.ndarray) -> None:
        """Set the first leaves of a new tree."""
        for level in self.levels:
            level.reshape(-1)[: len(values)] = values
            values = level.sum(axis=1)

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


class Frames:
    """One array of the observation, as frames in linked blocks. Subclasses hold the bytes.

    The address of a frame is block * block_length + offset.
    """

    can_spill: bool  # whether a block that is in a file leaves the memory
    put: Callable[[dict[int, Any]], None]  # stores the bytes of frames, by their addresses
    # Gives a function that reads these frames as bytes, whatever is added before it is called.
    bytes_reader: Callable[[np.ndarray], Callable[[], np.ndarray]]
    encoded: Callable[[int], Any]  # a block that is in memory, as files and chunks hold it
    put_encoded: Callable[[int, Any], None]
    mean_block_bytes: Callable[[], float]

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype, stacked: bool, compress: bool
    ) -> None:
        self.shape, self.dtype, self.compress = shape, dtype, compress
        self.stack = shape[0] if stacked else 1
        self.is_image = len(shape) - stacked > 1
        self.frame_bytes = math.prod(shape) // self.stack * dtype.itemsize
        self.block_length = 12 if self.frame_bytes <= _LZ4_REACH else 1  # short ones open quickly
        self.block_bytes = self.block_length * self.frame_bytes
        self.addresses = np.zeros(0, np.int32)  # for each slot, of the newest frame of next_obs
        self.newest: dict[Hashable, tuple[int, bytes]] = {}  # each stream's address and next_obs
        self.previous = np.zeros(0, np.int32)  # for each block, the one before it in its stream
        self.unused: list[int] = []
        self.full_bytes = 0  # of the blocks that wait to be spilled
        self.on_disk: Any = None  # with a disk, it knows which blocks are in files
        self.on_device: Any = None  # with a GPU, it builds the images of `batches` there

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

    def reader(self, addresses: np.ndarray, on_device: bool = False) -> Callable[[], Any]:
        """Reads stacks of addresses, [parts, rows, ..., stack], as observations."""
        if on_device and self.on_device:
            return self.on_device.reader(self, addresses)
        read = self.bytes_reader(addresses)
        return lambda: read().view(self.dtype).reshape(*addresses.shape[:-1], *self.shape)

    def window_reader(
        self, first: np.ndarray, last: np.ndarray, on_device: bool = False
    ) -> Callable[[], Any]:
        """Reads obs of the first slots and next_obs of the last, as [2, rows, *shape]."""
        starts, ends = self.history(self.addresses[[first, last]], self.stack + 1)
        return self.reader(np.array([starts[:, :-1], ends[:, 1:]]), on_device)

    def sequence_reader(self, slots: np.ndarray, on_device: bool) -> Callable[[], Any]:
        """Reads the first obs and every next_obs, as [1, rows, length + 1, *shape]."""
        first = self.history(self.addresses[slots[:, :1]], self.stack + 1)[..., :-1]
        later = self.history(self.addresses[slots], self.stack)
        return self.reader(np.concatenate([first, later], axis=1)[None], on_device)

    def stack_at(self, address: int) -> bytes:
        """The observation whose newest frame is at this address."""
        return self.bytes_reader(self.history(np.array([address]), self.stack))().tobytes()

    def as_stacks(self, name: str, obs: ArrayLike, count: int) -> list[Any]:
        """Rows of bytes, which compare twice as fast as whole arrays of images do."""
        obs = _checked(name, obs, (count, *self.shape))
        obs = obs.astype(self.dtype, order="C", casting="same_kind", copy=False)
        content, size = obs.reshape(-1).view(np.uint8).data, self.stack * self.frame_bytes
        return [content[row * size : (row + 1) * size] for row in range(count)]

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

    # Whole blocks, for files and chunks

    def used(self) -> list[int]:
        return np.setdiff1d(np.arange(len(self.previous)), self.unused).tolist()

    def filling(self) -> list[int]:
        """The blocks that may still get frames. A loaded stream has no newest obs, and is over."""
        addresses = [address for address, obs in self.newest.values() if obs]
        return [a // self.block_length for a in addresses if (a + 1) % self.block_length]

    def blocks_per_transition(self, transitions: int) -> float:
        return len(self.used()) / transitions if transitions else 1 / self.block_length

    @staticmethod
    def places_in(key: int, contents: list[Any]) -> np.ndarray:
        """The key, the start and the size of each of these blocks, if they are written in a row."""
        sizes = np.array([len(content) for content in contents], np.int64)
        return np.stack([np.full_like(sizes, key), sizes.cumsum() - sizes, sizes], axis=1)

    def clear(self, previous: np.ndarray, is_used: np.ndarray) -> None:
        """Have these links, and empty blocks."""
        self.previous, self.unused, self.newest = previous, np.flatnonzero(~is_used).tolist(), {}

    def read_blocks(self, places: np.ndarray, read_part: Callable[[int], memoryview]) -> None:
        for key in set(places[:, 0].tolist()) - {_NONE}:
            part, blocks = read_part(key), np.flatnonzero(places[:, 0] == key)
            for block, (_, start, size) in zip(
                blocks.tolist(), places[blocks].tolist(), strict=True
            ):
                self.put_encoded(block, part[start : start + size])

    def reopen(self, block: int) -> None:
        """Let a loaded block fill on."""
        if self.on_disk:
            self.on_disk.forget(block)

    def as_chunk(self) -> ChunkFrames:
        """Of a replay that is just full, and whose streams are the numbers of its first rows."""
        length, used = self.block_length, self.used()
        numbers = np.full(len(self.previous) + 1, _NONE, np.int32)  # one more, for _NONE itself
        numbers[used] = np.arange(len(used))
        first_obs = self.history(self.addresses[: len(self.newest)], self.stack + 1)[:, :-1]
        first_blocks = numbers[first_obs[:, 0] // length].tolist()
        first_checksums = map(_checksum, self.bytes_reader(first_obs)())
        blocks, offsets = np.divmod(self.addresses, length)
        return ChunkFrames(
            blocks=[bytes(self.encoded(block)) for block in used],
            previous=numbers[self.previous[used]],
            addresses=numbers[blocks] * length + offsets,
            starts=list(zip(first_blocks, first_checksums, strict=True)),
            ends=[
                (int(numbers[address // length]), _checksum(obs))
                for _, (address, obs) in sorted(self.newest.items())
            ],
        )

    def add_chunk(self, streams: list[Any], chunk: ChunkFrames) -> tuple[np.ndarray, list[int]]:
        """As `add`. Such a stream keeps a checksum in the place of its newest observation."""
        length, gaps = self.block_length, []
        blocks = np.array([self.take_unused() for _ in chunk.blocks])
        self.previous[blocks] = np.where(chunk.previous == _NONE, _NONE, blocks[chunk.previous])
        for block, content in zip(blocks.tolist(), chunk.blocks, strict=True):
            self.put_encoded(block, content)
        for row, stream in enumerate(streams):
            address, checksum = self.newest.get(stream, (_NONE, b""))
            first_block, first_checksum = chunk.starts[row]
            last_block, last_checksum = chunk.ends[row]
            self.previous[blocks[first_block]] = address // length  # to free the older blocks by
            end = (int(blocks[last_block]) + 1) * length - 1  # so that the block counts as full
            self.newest[stream] = end, last_checksum
            if checksum != first_checksum:
                gaps.append(row)
        own_blocks, offsets = np.divmod(chunk.addresses, length)
        return blocks[own_blocks] * length + offsets, gaps


class ArrayFrames(Frames):
    """Small plain frames, all in one array."""

    can_spill = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.array = np.zeros((0, self.block_length, self.frame_bytes), np.uint8)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.array.nbytes

    def put(self, frames: dict[int, Any]) -> None:
        rows = np.frombuffer(b"".join(frames.values()), np.uint8).reshape(-1, self.frame_bytes)
        self.array.reshape(-1, self.frame_bytes)[list(frames)] = rows

    def bytes_reader(self, addresses: np.ndarray) -> Callable[[], np.ndarray]:
        frames = self.array.reshape(-1, self.frame_bytes).take(addresses, axis=0)
        return lambda: frames

    def grow(self, blocks: int) -> None:
        super().grow(blocks)
        # In place, as a copy would need twice the memory.
        self.array.resize((len(self.previous), *self.array.shape[1:]), refcheck=False)

    def encoded(self, block: int) -> memoryview:
        return self.array[block].reshape(-1).data

    def put_encoded(self, block: int, content: Any) -> None:
        self.array[block].reshape(-1).data[:] = content

    def clear(self, previous: np.ndarray, is_used: np.ndarray) -> None:
        super().clear(previous, is_used)
        self.array = np.zeros((len(previous), *self.array.shape[1:]), np.uint8)


class BlockFrames(Frames):
    """Frames in separate blocks, which lz4 compresses as each becomes full."""

    can_spill = True
    GRACE = 12  # the adds that the thread has for a block, so that timing never decides a save

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.blocks: list[Any] = []  # a bytearray while it fills, then bytes; empty if in a file
        self._is_noise = False  # whether the last block would not compress
        self._adds = 0
        self._thread = ThreadPoolExecutor(1, "compress")  # its own, or slow reads would hold it up
        self._jobs: deque[tuple[int, dict[int, bytearray], Future[list[bytes]]]] = deque()

    @property
    def nbytes(self) -> int:
        self.finish_compressing()
        held = sum(map(sys.getsizeof, filter(None, self.blocks)))
        return super().nbytes + sys.getsizeof(self.blocks) + held

    def put(self, frames: dict[int, Any]) -> None:
        full = {}
        for address, frame in frames.items():
            block, offset = divmod(address, self.block_length)
            if offset == 0:
                self.blocks[block] = bytearray(self.block_bytes)
            start = offset * self.frame_bytes
            memoryview(self.blocks[block])[start : start + self.frame_bytes] = frame
            if offset == self.block_length - 1:
                full[block] = self.blocks[block]
        self._adds += 1
        if full and self.compress and self.block_length > 1:
            contents = self._thread.submit(list, map(self.encode, full.values()))
            self._jobs.append((self._adds, full, contents))
        else:  # large frames are not worth holding twice, as their steps are slow anyway
            for block, plain in full.items():
                self._seal(block, self.encode(plain))
        self.finish_compressing(age=self.GRACE)
        if self.on_device:
            self.on_device.put(self, frames)

    def finish_compressing(self, age: int = 0) -> None:
        """Put in place the blocks that were full this many adds ago. Until then they stay plain."""
        while self._jobs and self._jobs[0][0] <= self._adds - age:
            _, full, contents = self._jobs.popleft()
            for (block, plain), content in zip(full.items(), contents.result(), strict=True):
                if self.blocks[block] is plain:  # or else it was freed meanwhile
                    self._seal(block, content)

    def _seal(self, block: int, content: bytes) -> None:
        self.blocks[block] = content
        self.full_bytes += len(content)

    def encode(self, plain: bytearray) -> bytes:
        if not self.compress:
            return bytes(plain)
        mode = "default" if self._is_noise else "high_compression"  # that is slowest on noise
        packed = lz4.block.compress(plain, mode, compression=4)
        self._is_noise = len(packed) > 0.95 * len(plain)
        return packed

    def decode(self, content: Any) -> memoryview:
        is_plain = isinstance(content, bytearray) or not self.compress
        return memoryview(content if is_plain else lz4.block.decompress(content))

    def bytes_reader(self, addresses: np.ndarray) -> Callable[[], np.ndarray]:
        # Frames that follow each other in a block, as most of a stack's do, are copied in one go.
        flat = addresses.ravel()
        follows = (flat[1:] == flat[:-1] + 1) & (flat[1:] % self.block_length > 0)
        firsts = np.flatnonzero(np.append(True, ~follows))
        counts = np.diff(firsts, append=len(flat))
        order = np.argsort(flat[firsts])  # so that each block is opened once
        blocks, offsets = np.divmod(flat[firsts[order]], self.block_length)
        copies = self.frame_bytes * np.stack([firsts[order], offsets, counts[order]], axis=1)
        opens = np.diff(blocks, prepend=_NONE) > 0
        # Taken now, as an add may free these blocks before the read.
        held = [self.blocks[block] for block in blocks[opens].tolist()]
        contents = self.on_disk.contents(blocks[opens], held) if self.on_disk else iter(held)

        def read() -> np.ndarray:
            frames = _aligned_bytes(flat.size * self.frame_bytes)
            target = frames.data
            for is_new, (to, start, size) in zip(opens.tolist(), copies.tolist(), strict=True):
                if is_new:
                    plain = self.decode(next(contents))
                target[to : to + size] = plain[start : start + size]
            next(contents, None)  # so that a disk lets go of its pages now
            return frames.reshape(*addresses.shape, self.frame_bytes)

        return read

    def grow(self, blocks: int) -> None:
        super().grow(blocks)
        self.blocks.extend([b""] * blocks)

    def free(self, block: int) -> None:
        self.release(block)
        super().free(block)

    def release(self, block: int) -> None:
        """Let go of its memory."""
        if isinstance(self.blocks[block], bytes):
            self.full_bytes -= len(self.blocks[block])
        self.blocks[block] = b""

    def encoded(self, block: int) -> bytes:
        self.finish_compressing()
        content = self.blocks[block]
        return self.encode(content) if isinstance(content, bytearray) else content

    def put_encoded(self, block: int, content: Any) -> None:
        self._seal(block, bytes(content))
        if self.on_device:
            self.on_device.put_block(self, block)

    def mean_block_bytes(self) -> float:
        self.finish_compressing()
        full = len(self.used()) - len(self.filling())
        file_bytes = self.on_disk.file_bytes if self.on_disk else 0
        return (self.full_bytes + file_bytes) / full if full else self.block_bytes

    def clear(self, previous: np.ndarray, is_used: np.ndarray) -> None:
        self.finish_compressing()
        super().clear(previous, is_used)
        self.blocks, self.full_bytes = [b""] * len(previous), 0
        if self.on_device:
            self.on_device.forget()

    def reopen(self, block: int) -> None:
        addresses = block * self.block_length + np.arange(self.block_length)
        plain = bytearray(self.bytes_reader(addresses)())
        self.release(block)
        self.blocks[block] = plain
        super().reopen(block)


def _frames_for(spec: Any, stacked: bool, compress: bool | None) -> Frames:
    shape, dtype = tuple(spec.shape), np.dtype(spec.dtype)
    stacked = bool(stacked or getattr(spec, "stacked", False))
    frame_shape = shape[1:] if stacked else shape
    compress = len(frame_shape) > 1 if compress is None else compress
    in_blocks = compress or math.prod(frame_shape) * dtype.itemsize >= _SMALL_FRAME
    return (BlockFrames if in_blocks else ArrayFrames)(shape, dtype, stacked, compress)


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


@functools.cache
def _return_discounts(gamma: float) -> np.ndarray:
    discounts = gamma ** np.arange(_RETURN_REACH)
    return discounts[discounts > _RETURN_TAIL].astype(np.float32)


def _checked(name: str, values: ArrayLike, shape: tuple[int, ...], dtype: Any = None) -> np.ndarray:
    values = np.asarray(values, dtype)
    if values.shape != shape:
        raise ValueError(f"{name} has shape {values.shape}, but {shape} was expected")
    return values


def _blank(dtype: DTypeLike, *shape: int) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtype), shape)


def _aligned_bytes(size: int) -> np.ndarray:
    room = np.empty(size + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][:size]


def _checksum(obs: Any) -> bytes:
    return zlib.crc32(obs).to_bytes(4)


def _numbered(name: str, number: int) -> str:
    """The saved name of something that each array of the observation has."""
    return f"{name}.{number}" if number else name


def _queued_name(number: int, path: tuple[str, ...]) -> str:
    return f"queue.{number}" + "".join(f"[{key!r}]" for key in path)


def _saved_file(path: Path) -> Path:
    """A run's folder stands for the replay of its newest checkpoint."""
    if not path.is_dir():
        return path
    names = (re.fullmatch(r"(\d+)-step-\d+", found.name) for found in path.glob("checkpoints/*"))
    if not (kept := {int(name[1]): name[0] for name in names if name}):
        raise ValueError(f"{path} has no checkpoint, so it holds no replay to load")
    if not (file := path / "checkpoints" / kept[max(kept)] / "replay.npz").is_file():
        raise ValueError(f"{path} holds no replay to load: {file} does not exist")
    return file


def _write_whole(path: Path, **arrays: Any) -> None:
    """Whenever the power goes, this leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{path.name}")
    try:
        with partial.open("wb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        os.fsync(folder)
        os.close(folder)
