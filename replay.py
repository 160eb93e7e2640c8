"""A replay buffer that stores each frame once, compressed without loss. Needs NumPy and lz4.

    replay = Replay(1_000_000, obs_shape=(4, 84, 84), obs_dtype=np.uint8, stacked=True)
    replay.add(obs, actions, rewards, next_obs, terminated, truncated)  # a row for each stream
    batch = replay.sample(32, n_step=3, gamma=0.99)

Transitions sit in one ring, in order of arrival. Each holds the address of its newest frame and a
link to the next transition of its episode. Frames sit in short blocks, each from one stream.
"""

import math
import sys
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import lz4.block
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

__all__ = ["Batch", "Pieces", "Replay"]

_NONE = -1  # a link that leads nowhere
_MIN_PRIORITY = 1e-6  # keeps a transition with no error drawable


class Batch(NamedTuple):
    """n-step windows. The target of Q(obs, actions) is rewards + discounts * V(next_obs)."""

    obs: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray  # discounted sum over the window
    discounts: np.ndarray  # gamma ** (steps in the window), or 0 if it ends in termination
    next_obs: np.ndarray  # the observation at the window's end
    weights: np.ndarray  # importance weights in (0, 1]
    indices: np.ndarray  # for update_priorities


class Pieces(NamedTuple):
    """Pieces of trajectories. One that stops early is padded with its last observation."""

    obs: np.ndarray  # [batch, length + 1, *obs_shape]
    actions: np.ndarray  # [batch, length, *action_shape]
    rewards: np.ndarray  # [batch, length], 0 in the padding
    mask: np.ndarray  # [batch, length], False in the padding
    terminated: np.ndarray  # [batch], whether the last real step was terminal
    weights: np.ndarray
    indices: np.ndarray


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


class _PlainFrames:
    """Frames as rows of bytes, in linked blocks. An address is block * block_length + offset."""

    def __init__(self, frame_bytes: int, block_length: int = 12) -> None:
        self.frame_bytes = frame_bytes
        self.block_length = block_length
        self.previous = np.zeros(0, np.int32)  # for each block, the one before it in its stream
        self.unused: list[int] = []
        self.rows = np.zeros((0, frame_bytes), np.uint8)

    @property
    def nbytes(self) -> int:
        return self.previous.nbytes + self.rows.nbytes

    def append(self, last: int, frame: np.ndarray) -> int:
        """Store a frame after the one at address `last`, and return its address."""
        address = last + 1
        if address % self.block_length == 0:
            if not self.unused:
                self._grow(len(self.previous) // 16 + 4)
            block = self.unused.pop()
            self.previous[block] = last // self.block_length
            address = block * self.block_length
        self._write(address, frame)
        return address

    def history(self, addresses: np.ndarray, length: int) -> np.ndarray:
        """The `length` addresses that end with each of these, oldest first, on a new last axis."""
        columns = [addresses]
        for _ in range(length - 1):
            blocks, offsets = np.divmod(columns[-1], self.block_length)
            end_of_previous = (self.previous[blocks] + 1) * self.block_length - 1
            columns.append(np.where(offsets > 0, columns[-1] - 1, end_of_previous))
        return np.stack(columns[::-1], axis=-1)

    def drop_before(self, addresses: np.ndarray) -> None:
        """Free all blocks that come before these addresses in their streams."""
        blocks = addresses // self.block_length
        for block in blocks[self.previous[blocks] != _NONE].tolist():
            while (older := int(self.previous[block])) != _NONE:
                self.previous[block] = _NONE
                self._free(older)
                block = older

    def reader(self, addresses: np.ndarray) -> Callable[[], np.ndarray]:
        """A function that returns these frames, on any thread, whatever is added meanwhile."""
        frames = self.rows[addresses]
        return lambda: frames

    def _grow(self, blocks: int) -> None:
        self.unused.extend(range(len(self.previous), len(self.previous) + blocks))
        self.previous = np.concatenate([self.previous, np.full(blocks, _NONE, np.int32)])

    def _write(self, address: int, frame: np.ndarray) -> None:
        if address >= len(self.rows):  # in place: a copy would need twice the memory
            shape = (len(self.previous) * self.block_length, self.frame_bytes)
            self.rows.resize(shape, refcheck=False)
        self.rows[address] = frame

    def _free(self, block: int) -> None:
        self.unused.append(block)


class _CompressedFrames(_PlainFrames):
    """Compresses each block as it fills. Short blocks get most of the gain and open quickly."""

    LZ4_REACH = 65_535  # lz4 looks no further back, so larger frames gain nothing from neighbours

    def __init__(self, frame_bytes: int) -> None:
        super().__init__(frame_bytes, block_length=12 if frame_bytes <= self.LZ4_REACH else 1)
        self.blocks: list[bytes | bytearray] = []  # a bytearray is still being filled
        self.block_bytes = 0

    @property
    def nbytes(self) -> int:
        return super().nbytes + sys.getsizeof(self.blocks) + self.block_bytes

    def reader(self, addresses: np.ndarray) -> Callable[[], np.ndarray]:
        order = np.argsort(addresses, axis=None)  # so that each block is opened once
        blocks, offsets = np.divmod(addresses.take(order), self.block_length)
        contents = [self.blocks[block] for block in blocks.tolist()]
        size = self.frame_bytes

        def read() -> np.ndarray:
            frames = np.empty(len(order) * size, np.uint8)
            target, opened = frames.data, None
            for to, start, block in zip(
                (order * size).tolist(), (offsets * size).tolist(), contents, strict=True
            ):
                if block is not opened:
                    opened = block
                    plain = lz4.block.decompress(block) if isinstance(block, bytes) else block
                    source = memoryview(plain)
                target[to : to + size] = source[start : start + size]
            return frames.reshape(*addresses.shape, size)

        return read

    def _grow(self, blocks: int) -> None:
        super()._grow(blocks)
        self.blocks.extend([b""] * blocks)

    def _write(self, address: int, frame: np.ndarray) -> None:
        block, offset = divmod(address, self.block_length)
        if offset == 0:
            self._replace(block, bytearray(self.block_length * self.frame_bytes))
        plain = memoryview(self.blocks[block])
        plain[offset * self.frame_bytes : (offset + 1) * self.frame_bytes] = frame.data
        if offset == self.block_length - 1:
            self._replace(block, lz4.block.compress(plain, "high_compression", compression=4))

    def _free(self, block: int) -> None:
        super()._free(block)
        self._replace(block, b"")

    def _replace(self, block: int, content: bytes | bytearray) -> None:
        self.block_bytes += sys.getsizeof(content) - sys.getsizeof(self.blocks[block])
        self.blocks[block] = content


@dataclass
class _Stream:
    address: int = _NONE  # of its newest frame
    obs: bytes = b""  # its newest observation
    unfinished: int = _NONE  # index of its newest transition, if that episode goes on


class Replay:
    """Holds the newest `capacity` transitions of any number of streams.

    With `stacked`, the first axis of an observation is a stack of frames, oldest first. Frames
    with two or more axes are compressed, unless `compress` says otherwise. An `alpha` above 0
    samples in proportion to priority ** alpha. Call all methods from one thread.
    """

    def __init__(
        self,
        capacity: int,
        obs_shape: Sequence[int],
        obs_dtype: DTypeLike = np.float32,
        *,
        action_shape: Sequence[int] = (),
        action_dtype: DTypeLike = np.int32,
        stacked: bool = False,
        compress: bool | None = None,
        alpha: float = 0.0,
        seed: int | None = None,
    ) -> None:
        if not (1 <= capacity < 2**31 and capacity == int(capacity)):
            raise ValueError(f"capacity must be a whole number from 1 to 2**31 - 1, not {capacity}")
        if not 0 <= alpha <= 1:
            raise ValueError(f"alpha must be from 0 to 1, not {alpha}")
        self.capacity = capacity = int(capacity)
        self._obs_shape, self._obs_dtype = tuple(obs_shape), np.dtype(obs_dtype)
        self._stack = obs_shape[0] if stacked else 1
        frame_shape = obs_shape[1:] if stacked else obs_shape
        frame_bytes = math.prod(frame_shape) * self._obs_dtype.itemsize
        compress = len(frame_shape) > 1 if compress is None else compress
        self._frames = (_CompressedFrames if compress else _PlainFrames)(frame_bytes)
        self._streams: dict[Hashable, _Stream] = {}

        self._added = 0  # transition number i has index i, and sits in slot i % capacity
        self._actions = np.zeros((capacity, *action_shape), action_dtype)
        self._rewards = np.zeros(capacity, np.float32)
        self._terminated = np.zeros(capacity, bool)
        self._addresses = np.zeros(capacity, np.int32)  # of the newest frame of next_obs
        self._successors = np.zeros(capacity, np.int32)  # slot of the episode's next transition

        self._alpha = alpha
        self._tree = _SumTree(capacity) if alpha > 0 else None
        self._max_priority = 1.0
        self._rng = np.random.default_rng(seed)
        self._background = ThreadPoolExecutor(1, "replay")  # starts at the first prefetch

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    @property
    def nbytes(self) -> int:
        """Memory in use: frames, index and priorities."""
        arrays = [self._actions, self._rewards, self._terminated, self._addresses, self._successors]
        arrays += self._tree.levels if self._tree else []
        # The system gives an array its memory only as it is written to.
        index = sum(array.nbytes for array in arrays) * len(self) // self.capacity
        newest_obs = len(self._streams) * self._stack * self._frames.frame_bytes
        return self._frames.nbytes + index + newest_obs

    def add(
        self,
        obs: ArrayLike,
        actions: ArrayLike,
        rewards: ArrayLike,
        next_obs: ArrayLike,
        terminated: ArrayLike,
        truncated: ArrayLike,
        streams: Sequence[Hashable] | None = None,
    ) -> None:
        """Add one transition a row. Row i belongs to stream `streams[i]`, by default to stream i.

        At an episode's end, `next_obs` is its true last observation. A row whose `obs` is not its
        stream's previous `next_obs` starts a new episode, as if the old one had been truncated.
        """
        count = np.size(rewards)
        actions = _checked("actions", actions, (count, *self._actions.shape[1:]))
        actions = actions.astype(self._actions.dtype, casting="same_kind")
        rewards = _checked("rewards", rewards, (count,)).astype(np.float32)
        terminated = _checked("terminated", terminated, (count,)).astype(bool)
        ended = terminated | _checked("truncated", truncated, (count,)).astype(bool)
        obs, next_obs = (
            self._as_frames("obs", obs, count),
            self._as_frames("next_obs", next_obs, count),
        )
        streams = range(count) if streams is None else streams
        if len(streams) != count:
            raise ValueError(f"{len(streams)} streams were named for {count} transitions")
        if not np.array_equal(obs[:, 1:], next_obs[:, :-1]):
            raise ValueError("next_obs must be obs without its first frame, then one new frame")

        first, overwritten = self._added, []
        for row, name in enumerate(streams):
            stream = self._streams.get(name) or self._streams.setdefault(name, _Stream())
            continues = self._store_frames(stream, obs[row], next_obs[row])
            slot = self._added % self.capacity
            if self._added >= self.capacity:
                overwritten.append(self._addresses[slot])
            if continues and stream.unfinished >= max(0, self._added - self.capacity):
                self._successors[stream.unfinished % self.capacity] = slot
            self._successors[slot] = _NONE
            self._addresses[slot] = stream.address
            self._actions[slot] = actions[row]
            self._rewards[slot] = rewards[row]
            self._terminated[slot] = terminated[row]
            stream.unfinished = _NONE if ended[row] else self._added
            self._added += 1

        if overwritten:  # later transitions of a stream need nothing older than this next_obs
            self._frames.drop_before(self._frames.history(np.array(overwritten), self._stack)[:, 0])
        if self._tree:
            slots = np.arange(first, self._added) % self.capacity
            self._tree.set(slots, self._max_priority**self._alpha)

    def sample(
        self, batch_size: int, *, n_step: int = 1, gamma: float = 0.99, beta: float = 1.0
    ) -> Batch:
        """Draw windows of `n_step` steps; fewer at an episode's end or a stream's newest step."""
        return self._draw_batch(batch_size, n_step, gamma, beta)()

    def prefetch(
        self, batch_size: int, *, n_step: int = 1, gamma: float = 0.99, beta: float = 1.0
    ) -> Future[Batch]:
        """Draw now, as `sample` does, and decompress in the background. Timing cannot change it."""
        return self._background.submit(self._draw_batch(batch_size, n_step, gamma, beta))

    def sample_pieces(self, batch_size: int, length: int, *, beta: float = 1.0) -> Pieces:
        """Draw `length` steps in a row, with every observation. They stop where windows do."""
        slots, mask, weights, indices = self._draw(batch_size, length, beta)
        first = self._frames.history(self._addresses[slots[:, :1]], self._stack + 1)[..., :-1]
        later = self._frames.history(self._addresses[slots], self._stack)
        obs = self._as_obs(self._frames.reader(np.concatenate([first, later], axis=1))())
        rewards = np.where(mask, self._rewards[slots], 0)
        terminated = self._terminated[slots[:, -1]]
        return Pieces(obs, self._actions[slots], rewards, mask, terminated, weights, indices)

    def update_priorities(self, indices: ArrayLike, priorities: ArrayLike) -> None:
        """Set priorities, usually to |TD error|. Transitions overwritten since are passed over."""
        if not self._tree:
            raise ValueError("this replay is uniform: give it an alpha above 0 to use priorities")
        indices = np.asarray(indices)
        priorities = _checked("priorities", priorities, indices.shape).astype(np.float64)
        if not (np.isfinite(priorities) & (priorities >= 0)).all():
            raise ValueError("priorities must be finite and not negative")
        if ((indices < 0) | (indices >= self._added)).any():
            raise ValueError("indices must come from a batch of this replay")
        held = indices >= self._added - self.capacity
        priorities = np.maximum(priorities[held], _MIN_PRIORITY)
        self._max_priority = float(priorities.max(initial=self._max_priority))
        self._tree.set(indices[held] % self.capacity, priorities**self._alpha)

    def _as_frames(self, name: str, obs: ArrayLike, count: int) -> np.ndarray:
        obs = _checked(name, obs, (count, *self._obs_shape))
        obs = obs.astype(self._obs_dtype, order="C", casting="same_kind", copy=False)
        return obs.view(np.uint8).reshape(count, self._stack, self._frames.frame_bytes)

    def _as_obs(self, frames: np.ndarray) -> np.ndarray:
        return frames.view(self._obs_dtype).reshape(*frames.shape[:-2], *self._obs_shape)

    def _store_frames(self, stream: _Stream, obs: np.ndarray, next_obs: np.ndarray) -> bool:
        """Append the frames that the stream lacks. Returns whether it already ended with `obs`."""
        # It has all of obs in mid-episode, all but one frame after a lost life, none after a reset.
        known = self._stack
        while not stream.obs.endswith(obs[:known].tobytes()):
            known -= 1
        for frame in (*obs[known:], next_obs[-1]):
            stream.address = self._frames.append(stream.address, frame)
        stream.obs = next_obs.tobytes()
        return known == self._stack

    def _draw(self, batch_size: int, length: int, beta: float) -> tuple[np.ndarray, ...]:
        """Slots and mask, both [batch, length], weights and indices. Padding repeats a slot."""
        if len(self) == 0:
            raise ValueError("the replay is empty")
        if batch_size < 1 or length < 1:
            raise ValueError(f"cannot draw {batch_size} samples of {length} steps")
        slots = np.empty((batch_size, length), np.int64)
        if self._tree:
            strata = (np.arange(batch_size) + self._rng.random(batch_size)) / batch_size
            slots[:, 0] = self._tree.find(self._rng.permutation(strata))
            shares = self._tree.get(slots[:, 0])
            weights = ((shares.min() / shares) ** beta).astype(np.float32)
        else:
            slots[:, 0] = self._rng.integers(len(self), size=batch_size)
            weights = np.ones(batch_size, np.float32)
        mask = np.ones((batch_size, length), bool)
        for step in range(1, length):
            successors = self._successors[slots[:, step - 1]]
            mask[:, step] = successors != _NONE
            slots[:, step] = np.where(mask[:, step], successors, slots[:, step - 1])
        newest = self._added - 1
        return slots, mask, weights, newest - (newest - slots[:, 0]) % self.capacity

    def _draw_batch(
        self, batch_size: int, n_step: int, gamma: float, beta: float
    ) -> Callable[[], Batch]:
        slots, mask, weights, indices = self._draw(batch_size, n_step, beta)
        actions = self._actions[slots[:, 0]]
        rewards = np.sum(self._rewards[slots] * gamma ** np.arange(n_step), axis=1, where=mask)
        discounts = np.where(self._terminated[slots[:, -1]], 0, gamma ** mask.sum(axis=1))
        rewards, discounts = rewards.astype(np.float32), discounts.astype(np.float32)
        first, last = self._frames.history(self._addresses[slots.T[[0, -1]]], self._stack + 1)
        read = self._frames.reader(np.stack([first[:, :-1], last[:, 1:]]))

        def finish() -> Batch:
            obs, next_obs = self._as_obs(read())
            return Batch(obs, actions, rewards, discounts, next_obs, weights, indices)

        return finish


def _checked(name: str, values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    values = np.asarray(values)
    if values.shape != shape:
        raise ValueError(f"{name} has shape {values.shape}, but {shape} was expected")
    return values
