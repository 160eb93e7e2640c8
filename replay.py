"""A replay buffer that stores each frame once, compressed without loss. Needs NumPy and lz4.

    replay = Replay(1_000_000, obs_shape=(4, 84, 84), obs_dtype=np.uint8, stacked=True)
    replay.add(obs, actions, rewards, next_obs, terminated, truncated)  # a row for each stream
    batch = replay.sample(32, n_step=3, gamma=0.99)

Transitions sit in one ring, in order of arrival. Each holds the address of its newest frame and a
link to the next transition of its episode. Frames sit in short blocks, each from one stream.
Given a folder, full blocks move to files that are written once and mapped. Another process can
compress transitions into a chunk, whose blocks a replay takes in as they are.
"""

import ctypes
import functools
import io
import json
import math
import mmap
import os
import secrets
import sys
import threading
import zlib
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import lz4.block
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

__all__ = ["Batch", "Pieces", "Replay"]

_NONE = -1  # a link that leads nowhere
_MIN_PRIORITY = 1e-6  # keeps a transition with no error drawable
_FORMAT_VERSION = 1
_FILE_BYTES = 32 * 2**20  # full blocks wait in memory until they make a file of this size
_RESIDENT_BYTES = 512 * 2**20  # of mapped files; a larger replay lets go of what it has read
_ALIGNMENT = 64  # JAX on a CPU takes an array that starts at a multiple of this without a copy
_THREADS = min(4, os.cpu_count() or 1)  # that decompress
_GROUP_BYTES = 8 * 2**20  # about what one call decompresses: a long job that fits in the cache
_SMALL_FRAME = 2048  # plain frames below this stay in one array, where NumPy gathers them quickly

_Fill = Callable[[np.ndarray, Iterator[Any]], None]  # writes frames, from the blocks' contents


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


class _Chunk(NamedTuple):
    """A small replay's content. It holds every frame of its transitions, the first stacks too."""

    layout: str
    blocks: list[bytes]
    previous: np.ndarray  # for each block, the one before it in this chunk
    columns: dict[str, np.ndarray]
    successors: np.ndarray
    ends: list[tuple[int, int, int, bool]]  # of each stream: last row and block, CRC, ended
    starts: list[tuple[int, int]]  # of each stream, whose first row is its number: block, CRC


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
        """Set the first leaves to these values, and all others to 0."""
        for level in self.levels:
            level.fill(0)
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


class _Files:
    """Files that never change. Each goes by a key: a random number, then its CRC-32."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.unsaved: set[int] = set()  # no save refers to these, so they go when their frames do
        self.mapped = functools.lru_cache(maxsize=256)(self._map)  # each holds a file descriptor

    def path(self, key: int) -> Path:
        return self.folder / f"{key:016x}.bin"

    def write(self, parts: Sequence[Any]) -> int:
        checksum = functools.reduce(lambda so_far, part: zlib.crc32(part, so_far), parts, 0)
        key = secrets.randbits(31) << 32 | checksum
        self.folder.mkdir(parents=True, exist_ok=True)
        _write_synced(self.path(key), parts)
        self.unsaved.add(key)
        return key

    def verify(self, key: int) -> None:
        checksum = 0
        with self.path(key).open("rb") as file:
            while part := file.read(2**20):
                checksum = zlib.crc32(part, checksum)
        if checksum != key % 2**32:
            raise ValueError(f"{self.path(key)} does not match its checksum")

    def remove(self, keys: Iterable[int]) -> None:
        for key in keys:
            self.path(key).unlink()
            self.mapped.cache_clear()  # a file keeps its disk space while it is mapped

    def _map(self, key: int) -> mmap.mmap:
        with self.path(key).open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.madvise(mmap.MADV_RANDOM)  # reading ahead would only crowd out other blocks
        return mapped


class _Unpacker(threading.local):
    """Decompresses many blocks in one call, without the GIL, into a buffer that the thread keeps.

    With a call for each block, threads spend longer handing the GIL over than decompressing.
    """

    # The C function, as `lz4.block.decompress` copies its result. Windows builds do not export it.
    decompress = getattr(ctypes.CDLL(lz4.block._block.__file__), "LZ4_decompress_safe", None)

    def __init__(self, frame_bytes: int, block_length: int) -> None:
        self.rows = np.empty((0, frame_bytes), np.uint8)
        self.gap_rows = math.ceil(23 / frame_bytes)  # the two matches below make at least 23 bytes
        self.stride = block_length + self.gap_rows
        # A block ends with literals, which an offset turns into a sequence with a match of 4 bytes.
        # A second match fills the gap up to whole rows, and the next block can follow.
        offset = frame_bytes.to_bytes(2, "little")
        self.gap = offset + b"\x0f" + offset + self._length(self.gap_rows * frame_bytes - 23)
        size = block_length * frame_bytes
        self.literals = b"\xf0" + self._length(size - 15) if size >= 15 else bytes([size << 4])

    def unpack(self, blocks: Iterable[Any]) -> np.ndarray:
        """The frames of block i start at row i * stride. A bytearray is not compressed."""
        # A stored block starts with its size, in 4 bytes.
        parts = [self.literals + x if isinstance(x, bytearray) else x[4:] for x in blocks]
        packed, count = self.gap.join(parts), len(parts) * self.stride - self.gap_rows
        if count > len(self.rows):
            self.rows = np.empty((count, self.rows.shape[1]), np.uint8)
        rows = self.rows[:count]
        if self.decompress is None:
            rows.reshape(-1).data[:] = lz4.block.decompress(packed, rows.size)
        elif self.decompress(packed, rows.ctypes, len(packed), rows.size) != rows.size:
            raise lz4.block.LZ4BlockError("a block of the replay is damaged")
        return rows

    @staticmethod
    def _length(length: int) -> bytes:
        return b"\xff" * (length // 255) + bytes([length % 255])


class _Frames(ABC):
    """Frames as rows of bytes, in linked blocks. An address is block * block_length + offset."""

    def __init__(self, frame_bytes: int, block_length: int = 12) -> None:
        self.frame_bytes = frame_bytes
        self.block_length = block_length
        self.previous = np.zeros(0, np.int32)  # for each block, the one before it in its stream
        self.places = np.zeros((0, 3), np.int64)  # for each block, its file, start and size
        self.unused: list[int] = []
        self.filling: set[int] = set()

    @property
    def nbytes(self) -> int:
        return self.previous.nbytes + self.places.nbytes

    def append(self, last: int, frame: np.ndarray) -> int:
        """Store a frame after the one at address `last`, and return its address."""
        block, offset = divmod(last + 1, self.block_length)
        if offset == 0:
            block = self._take_unused()
            self.previous[block] = last // self.block_length
            self.filling.add(block)
        self._put(block, offset, frame)
        if offset == self.block_length - 1:
            self.filling.remove(block)
        return block * self.block_length + offset

    def export(self) -> tuple[np.ndarray, list[bytes]]:
        """The blocks in use, and their bytes. None may be in a file."""
        used = np.setdiff1d(np.arange(len(self.previous)), self.unused)
        return used, [bytes(self._encoded(block)) for block in used.tolist()]

    def adopt(self, contents: Sequence[bytes], previous: np.ndarray) -> np.ndarray:
        """Store exported blocks, which `previous` links among themselves. Returns their numbers."""
        blocks = np.array([self._take_unused() for _ in contents])
        self.previous[blocks] = np.where(previous == _NONE, _NONE, blocks[previous])
        for block, content in zip(blocks.tolist(), contents, strict=True):
            self._put_encoded(block, content)
        return blocks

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

    def drop_stream(self, last: int) -> None:
        self.drop_before(np.array([last]))
        self._free(last // self.block_length)

    def write(self, files: _Files, with_filling: bool) -> np.ndarray:
        """Put the unwritten blocks in a new file. Returns `places`, with those of any copies."""
        unwritten = self.places[:, 0] == _NONE
        unwritten[[*self.unused, *self.filling]] = False
        full, copied = np.flatnonzero(unwritten).tolist(), [*self.filling] if with_filling else []
        places = self.places.copy()
        if blocks := full + copied:
            parts = [self._encoded(block) for block in blocks]
            sizes = np.array([len(part) for part in parts])
            keys = np.full_like(sizes, files.write(parts))
            places[blocks] = np.stack([keys, sizes.cumsum() - sizes, sizes], axis=1)
            self.places[full] = places[full]
        return places

    def load(self, files: _Files, previous: np.ndarray, places: np.ndarray) -> None:
        self.previous, self.places = previous, places
        self.unused = np.flatnonzero(places[:, 0] == _NONE).tolist()
        self.filling = set()

    @abstractmethod
    def reader(self, addresses: np.ndarray, files: _Files) -> Callable[[], np.ndarray]:
        """A function that returns these frames, on any thread, whatever is added meanwhile.

        `addresses` is [parts, samples, ...], and the parts of a sample tend to share blocks.
        """

    @abstractmethod
    def mean_block_bytes(self) -> float: ...

    @abstractmethod
    def _put(self, block: int, offset: int, frame: np.ndarray) -> None: ...

    @abstractmethod
    def _put_encoded(self, block: int, content: bytes) -> None: ...

    @abstractmethod
    def _encoded(self, block: int) -> bytes | memoryview: ...

    def _take_unused(self) -> int:
        if not self.unused:
            self._grow(len(self.previous) // 16 + 4)
        return self.unused.pop()

    def _grow(self, blocks: int) -> None:
        self.unused.extend(range(len(self.previous), len(self.previous) + blocks))
        self.previous = np.concatenate([self.previous, np.full(blocks, _NONE, np.int32)])
        self.places = np.concatenate([self.places, np.tile([_NONE, 0, 0], (blocks, 1))])

    def _free(self, block: int) -> None:
        self.unused.append(block)
        self.filling.discard(block)
        self.places[block] = _NONE, 0, 0


class _ArrayFrames(_Frames):
    """Small frames, all in memory. Files only hold a copy."""

    def __init__(self, frame_bytes: int) -> None:
        super().__init__(frame_bytes)
        self.rows = np.zeros((0, self.block_length, frame_bytes), np.uint8)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.rows.nbytes

    def load(self, files: _Files, previous: np.ndarray, places: np.ndarray) -> None:
        super().load(files, previous, places)
        self.rows = np.zeros((len(places), *self.rows.shape[1:]), np.uint8)
        for key in _files_of(places):
            saved = np.fromfile(files.path(key), np.uint8).reshape(-1, *self.rows.shape[1:])
            blocks = np.flatnonzero(places[:, 0] == key)
            self.rows[blocks] = saved[places[blocks, 1] // saved[0].size]

    def reader(self, addresses: np.ndarray, files: _Files) -> Callable[[], np.ndarray]:
        frames = self.rows.reshape(-1, self.frame_bytes)[addresses]
        return lambda: frames

    def mean_block_bytes(self) -> float:
        return self.block_length * self.frame_bytes

    def _put(self, block: int, offset: int, frame: np.ndarray) -> None:
        self.rows[block, offset] = frame

    def _put_encoded(self, block: int, content: bytes) -> None:
        self.rows[block] = np.frombuffer(content, np.uint8).reshape(self.rows.shape[1:])

    def _grow(self, blocks: int) -> None:
        super()._grow(blocks)
        # In place: a copy would need twice the memory.
        self.rows.resize((len(self.previous), *self.rows.shape[1:]), refcheck=False)

    def _encoded(self, block: int) -> memoryview:
        return self.rows[block].reshape(-1).data


class _BlockFrames(_Frames):
    """Blocks that are read from memory or a file. Short ones open quickly."""

    LZ4_REACH = 65_535  # lz4 looks no further back, so larger frames gain nothing from neighbours

    def __init__(self, frame_bytes: int, compress: bool) -> None:
        super().__init__(frame_bytes, block_length=12 if frame_bytes <= self.LZ4_REACH else 1)
        self.compress = compress
        is_packed = compress and self.block_length > 1
        self.unpacker = _Unpacker(frame_bytes, self.block_length) if is_packed else None
        self.is_noise = False  # whether the last block would not compress
        self.held: list[bytes | bytearray] = []  # empty if in a file; a bytearray is being filled
        self.unwritten_blocks = self.unwritten_bytes = self.file_bytes = 0

    @property
    def nbytes(self) -> int:
        filling = len(self.filling) * self.block_length * self.frame_bytes
        headers = sys.getsizeof(self.held) + self.unwritten_blocks * sys.getsizeof(b"")
        return super().nbytes + filling + headers + self.unwritten_bytes + self.file_bytes

    def write(self, files: _Files, with_filling: bool) -> np.ndarray:
        places = super().write(files, with_filling)
        filling, self.held = [(b, self.held[b]) for b in self.filling], [b""] * len(self.held)
        for block, content in filling:
            self.held[block] = content
        self.file_bytes += self.unwritten_bytes
        self.unwritten_blocks = self.unwritten_bytes = 0
        return places

    def load(self, files: _Files, previous: np.ndarray, places: np.ndarray) -> None:
        super().load(files, previous, places)
        self.held, self.file_bytes = [b""] * len(places), int(places[:, 2].sum())
        self.unwritten_blocks = self.unwritten_bytes = 0

    def reader(self, addresses: np.ndarray, files: _Files) -> Callable[[], np.ndarray]:
        if self.unpacker:
            blocks, fill = self._in_groups(addresses, self.unpacker)
        else:
            blocks, fill = self._one_by_one(addresses)
        held, places = [self.held[block] for block in blocks.tolist()], self.places[blocks]
        is_large = self.file_bytes > _RESIDENT_BYTES
        cold = places[places[:, 0] != _NONE].tolist() if is_large else []
        size, mapped = addresses.size * self.frame_bytes, files.mapped

        def read() -> np.ndarray:
            for key, start, length in cold:  # the disk then fetches them side by side
                slack = start % mmap.PAGESIZE
                mapped(key).madvise(mmap.MADV_WILLNEED, start - slack, length + slack)
            sources = (
                content or memoryview(mapped(key))[start : start + length]
                for content, key, start, length in zip(held, *places.T.tolist(), strict=True)
            )
            room = np.empty(size + _ALIGNMENT, np.uint8)
            frames = room[-room.ctypes.data % _ALIGNMENT :][:size].reshape(*addresses.shape, -1)
            fill(frames, sources)
            for key in {key for key, _, _ in cold}:  # the system may still cache the pages
                mapped(key).madvise(mmap.MADV_DONTNEED)
            return frames

        return read

    def mean_block_bytes(self) -> float:
        full = len(self.previous) - len(self.unused) - len(self.filling)
        plain = self.block_length * self.frame_bytes
        return (self.unwritten_bytes + self.file_bytes) / full if full else plain

    def _put(self, block: int, offset: int, frame: np.ndarray) -> None:
        if offset == 0:
            self.held[block] = bytearray(self.block_length * self.frame_bytes)
        plain = memoryview(self.held[block])
        plain[offset * self.frame_bytes : (offset + 1) * self.frame_bytes] = frame.data
        if offset == self.block_length - 1:
            self._put_encoded(block, self._encoded(block))

    def _put_encoded(self, block: int, content: bytes) -> None:
        self.held[block] = content
        self.unwritten_blocks += 1
        self.unwritten_bytes += len(content)

    def _encoded(self, block: int) -> bytes:
        content = self.held[block]
        if not (self.compress and isinstance(content, bytearray)):
            return bytes(content)
        mode = "default" if self.is_noise else "high_compression"  # that is slowest on noise
        packed = lz4.block.compress(content, mode, compression=4)
        self.is_noise = len(packed) > 0.95 * len(content)
        return packed

    def _in_groups(self, addresses: np.ndarray, unpacker: _Unpacker) -> tuple[np.ndarray, _Fill]:
        """The blocks to read, and what copies frames out of them: a few samples at a time."""
        frames_opened = addresses[:, 0].size + len(addresses) * self.block_length  # for a sample
        size = math.ceil(_GROUP_BYTES / (frames_opened * self.frame_bytes))
        groups = (np.arange(addresses.shape[1]) // size).reshape(-1, *[1] * (addresses.ndim - 2))
        blocks, offsets = np.divmod(addresses, self.block_length)
        keys, positions = np.unique(groups << 32 | blocks, return_inverse=True)
        counts = np.bincount(keys >> 32)
        rows = (positions - (counts.cumsum() - counts)[groups]) * unpacker.stride + offsets

        def fill(frames: np.ndarray, sources: Iterator[Any]) -> None:
            for group, count in enumerate(counts.tolist()):
                plain = unpacker.unpack(islice(sources, count))
                samples = slice(group * size, (group + 1) * size)
                for wanted, part in zip(rows[:, samples], frames[:, samples], strict=True):
                    plain.take(wanted, axis=0, out=part, mode="clip")  # "raise" would copy twice

        return keys % 2**32, fill

    def _one_by_one(self, addresses: np.ndarray) -> tuple[np.ndarray, _Fill]:
        """The same for blocks that are plain, or that hold one large frame."""
        flat = addresses.ravel()
        # Frames that follow each other in a block, as most of a stack's do, are copied in one go.
        follows = (flat[1:] == flat[:-1] + 1) & (flat[1:] % self.block_length > 0)
        firsts = np.flatnonzero(np.append(True, ~follows))
        counts = np.diff(firsts, append=len(flat))
        order = np.argsort(flat[firsts])  # so that each block is opened once
        blocks, offsets = np.divmod(flat[firsts[order]], self.block_length)
        copies = self.frame_bytes * np.stack([firsts[order], offsets, counts[order]], axis=1)
        opens = np.diff(blocks, prepend=_NONE) > 0

        def fill(frames: np.ndarray, sources: Iterator[Any]) -> None:
            target = frames.reshape(-1).data
            for is_new, (to, start, length) in zip(opens.tolist(), copies.tolist(), strict=True):
                if is_new:
                    source = next(sources)
                    plain = memoryview(lz4.block.decompress(source) if self.compress else source)
                target[to : to + length] = plain[start : start + length]

        return blocks[opens], fill

    def _grow(self, blocks: int) -> None:
        super()._grow(blocks)
        self.held.extend([b""] * blocks)

    def _free(self, block: int) -> None:
        content, self.held[block] = self.held[block], b""
        if content and isinstance(content, bytes):
            self.unwritten_blocks -= 1
            self.unwritten_bytes -= len(content)
        self.file_bytes -= int(self.places[block, 2])
        super()._free(block)


@dataclass
class _Stream:
    address: int = _NONE  # of its newest frame
    newest: int = _NONE  # index of its newest transition
    obs: bytes = b""  # its newest observation
    checksum: int = _NONE  # of that observation, in its place, where it came in a chunk
    ended: bool = True  # whether that transition ended its episode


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
        in_blocks = compress or frame_bytes >= _SMALL_FRAME
        self._frames = (
            _BlockFrames(frame_bytes, compress) if in_blocks else _ArrayFrames(frame_bytes)
        )
        self._streams: OrderedDict[Hashable, _Stream] = OrderedDict()  # the longest idle first

        self._added = 0  # transition number i has index i, and sits in slot i % capacity
        self._actions = np.zeros((capacity, *action_shape), action_dtype)
        self._rewards = np.zeros(capacity, np.float32)
        self._terminated = np.zeros(capacity, bool)
        self._addresses = np.zeros(capacity, np.int32)  # of the newest frame of next_obs
        self._successors = np.zeros(capacity, np.int32)  # slot of the episode's next transition

        self._alpha = alpha
        self._tree = _SumTree(capacity) if alpha > 0 else None
        self._max_priority = 1.0
        self._deferred: list[tuple[int, Any, Any]] = []  # _added then, indices, priorities
        self._rng = np.random.default_rng(seed)
        self._background = ThreadPoolExecutor(_THREADS, "replay")  # they start as they are needed
        self._unfinished: set[Future[Any]] = set()

        self._files, self._has_folder = _Files(Path()), False
        self._index_files: list[tuple[int, int]] = []  # key, and the index that it ends before
        self._row_layout = (
            f"{self._obs_dtype} {self._obs_shape}, stack {self._stack}, "
            f"actions {self._actions.dtype} {self._actions.shape[1:]}, "
            f"{'compressed' if compress else 'plain'}"
        )
        self._layout = f"{capacity} transitions of {self._row_layout}, alpha {float(alpha)}"
        self._make_alike = functools.partial(
            Replay,
            obs_shape=obs_shape,
            obs_dtype=obs_dtype,
            action_shape=action_shape,
            action_dtype=action_dtype,
            stacked=stacked,
            compress=compress,
        )

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    @property
    def nbytes(self) -> int:
        """Bytes in use: frames, whether in memory or in files, index and priorities."""
        # The system gives an array its memory only as it is written to.
        index = self._index_bytes() * len(self) // self.capacity
        return self._frames.nbytes + index + sum(len(s.obs) for s in self._streams.values())

    def forecast(self, transitions: int) -> tuple[int, int]:
        """Bytes of memory and of disk for this many transitions like those held, with a folder."""
        frames = self._frames
        in_use = len(frames.previous) - len(frames.unused)
        blocks = transitions * (in_use / len(self) if len(self) else 1 / frames.block_length)
        index = self._index_bytes() * transitions / self.capacity + blocks * (4 + 3 * 8)
        frame_bytes = blocks * frames.mean_block_bytes()
        held = min(frame_bytes, _FILE_BYTES) if isinstance(frames, _BlockFrames) else frame_bytes
        return round(index + held), round(index + frame_bytes)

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

        self._settle_priorities()
        first, overwritten = self._added, []
        for row, name in enumerate(streams):
            stream = self._streams.get(name) or self._streams.setdefault(name, _Stream())
            self._streams.move_to_end(name)
            continues = self._store_frames(stream, obs[row], next_obs[row])
            slot = self._added % self.capacity
            if self._added >= self.capacity:
                overwritten.append(self._addresses[slot])
            if continues and not stream.ended and stream.newest >= self._added - self.capacity:
                self._successors[stream.newest % self.capacity] = slot
            self._successors[slot] = _NONE
            self._addresses[slot] = stream.address
            self._actions[slot] = actions[row]
            self._rewards[slot] = rewards[row]
            self._terminated[slot] = terminated[row]
            stream.newest, stream.ended = self._added, ended[row]
            self._added += 1

        self._after_adding(first, np.array(overwritten))

    def packer(self) -> Callable[[Iterable[Sequence[Any]], int], Any]:
        """`pack(steps, count)`, which can be pickled, and makes a chunk for `add_chunk`.

        Each step is the first six arguments of `add`, and `count` is their number of rows in all.
        """
        return functools.partial(Replay._pack, self._make_alike)

    def add_chunk(self, chunk: Any, source: Hashable) -> None:
        """Add a chunk without opening its frames. Episodes go on from the source's last chunk."""
        count, length = len(chunk.successors), self._frames.block_length
        if chunk.layout != self._row_layout:
            raise ValueError(f"the chunk holds {chunk.layout}, not {self._row_layout}")
        if count > self.capacity:
            raise ValueError(f"a chunk of {count} does not fit in a replay of {self.capacity}")

        self._settle_priorities()
        first, blocks = self._added, self._frames.adopt(chunk.blocks, chunk.previous)
        slots = np.arange(first, first + count) % self.capacity
        overwritten = self._addresses[slots[max(self.capacity - first, 0) :]]
        for row, (start, end) in enumerate(zip(chunk.starts, chunk.ends, strict=True)):
            old = self._streams.pop((_Chunk, source, row), None) or _Stream()
            self._frames.previous[blocks[start[0]]] = old.address // length  # to free it by
            if old.checksum == start[1] and not old.ended:
                self._successors[old.newest % self.capacity] = slots[row]
            last_row, last_block, checksum, ended = end
            self._streams[_Chunk, source, row] = _Stream(
                int(blocks[last_block]) * length, first + last_row, b"", checksum, ended
            )
        own_blocks, offsets = np.divmod(chunk.columns["addresses"], length)
        columns = chunk.columns | {"addresses": blocks[own_blocks] * length + offsets}
        for name, column in self._columns().items():
            column[slots] = columns[name]
        links = chunk.successors
        self._successors[slots] = np.where(links == _NONE, _NONE, slots[links])
        self._added += count
        self._after_adding(first, overwritten)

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

    def sample_pieces(self, batch_size: int, length: int, *, beta: float = 1.0) -> Pieces:
        """Draw `length` steps in a row, with every observation. They stop where windows do."""
        slots, mask, weights, indices = self._draw(batch_size, length, beta)
        first = self._frames.history(self._addresses[slots[:, :1]], self._stack + 1)[..., :-1]
        later = self._frames.history(self._addresses[slots], self._stack)
        read = self._frames.reader(np.concatenate([first, later], axis=1)[None], self._files)
        obs = self._as_obs(read()[0])
        rewards = np.where(mask, self._rewards[slots], 0)
        terminated = self._terminated[slots[:, -1]]
        return Pieces(obs, self._actions[slots], rewards, mask, terminated, weights, indices)

    def blank_batch(self, batch_size: int) -> Batch:
        """The shapes and types of a sample. It takes no memory, however large it is."""

        def zeros(dtype: DTypeLike, *shape: int) -> np.ndarray:
            return np.broadcast_to(np.zeros((), dtype), (batch_size, *shape))

        obs, numbers = zeros(self._obs_dtype, *self._obs_shape), zeros(np.float32)
        actions = zeros(self._actions.dtype, *self._actions.shape[1:])
        return Batch(obs, actions, numbers, numbers, obs, numbers, zeros(np.int64))

    def blank_pieces(self, batch_size: int, length: int) -> Pieces:
        """As `blank_batch`, for `sample_pieces`."""
        blank = self.blank_batch(batch_size)

        def steps(column: np.ndarray, count: int = length) -> np.ndarray:
            return np.broadcast_to(column[:, None], (batch_size, count, *column.shape[1:]))

        flags = np.broadcast_to(False, batch_size)
        columns = steps(blank.obs, length + 1), steps(blank.actions), steps(blank.rewards)
        return Pieces(*columns, steps(flags), flags, blank.weights, blank.indices)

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

    def defer_priorities(self, indices: ArrayLike, priorities: ArrayLike) -> None:
        """As `update_priorities`, but only after the next `add`. A uniform replay ignores this.

        The priorities are not read before that, so a device can still be computing them.
        """
        if self._tree:
            self._deferred.append((self._added, indices, priorities))

    def keep_in(self, folder: str | os.PathLike[str]) -> None:
        """Let frames move to files in this folder, so that the replay can outgrow the memory."""
        folder = Path(folder).resolve()
        if self._has_folder and folder != self._files.folder:
            raise ValueError(f"this replay is already kept in {self._files.folder}")
        self._files.folder, self._has_folder = folder, True

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Write what is new to the replay's folder (by default the one of `path`), then `path`.

        Returns the files in that folder that `load(path)` needs. They are the caller's to remove.
        """
        path = Path(path).resolve()
        if not self._has_folder:
            self.keep_in(path.parent)
        places = self._write_frames(with_filling=True)
        self._write_index()
        self._after_reads(self._files.mapped.cache_clear).result()
        header = {
            "format_version": _FORMAT_VERSION,
            "layout": self._layout,
            "folder": os.path.relpath(self._files.folder, path.parent),
            "added": self._added,
            "index_files": self._index_files,
            "streams": [(int(stream.address), stream.newest) for stream in self._streams.values()],
            "max_priority": self._max_priority,
            "deferred": [(at, *(np.asarray(x).tolist() for x in xs)) for at, *xs in self._deferred],
            "rng": self._rng.bit_generator.state,
        }
        shares = self._tree.levels[0].reshape(-1)[: len(self)] if self._tree else np.zeros(0)
        arrays = dict(previous=self._frames.previous, places=places, shares=shares)
        path.parent.mkdir(parents=True, exist_ok=True)
        _write_synced(path, [_packed(header=json.dumps(header).encode(), **arrays)])
        keys = _files_of(places) | {key for key, _ in self._index_files}
        self._files.unsaved -= keys
        return [self._files.path(key) for key in sorted(keys)]

    def load(self, path: str | os.PathLike[str]) -> None:
        """Become the saved replay, with all episodes cut off. Damage raises before any change."""
        path = Path(path).resolve()
        with path.open("rb") as file:
            saved = dict(np.load(file))
        header = json.loads(saved["header"].item())
        if header["format_version"] > _FORMAT_VERSION:
            raise ValueError(f"{path} was written by a newer version of the replay")
        if header["layout"] != self._layout:
            raise ValueError(f"{path} holds {header['layout']}, not {self._layout}")
        files = _Files((path.parent / header["folder"]).resolve())
        for key in _files_of(saved["places"]) | {key for key, _ in header["index_files"]}:
            files.verify(key)

        self._files, self._has_folder = files, True
        self._frames.load(files, saved["previous"], saved["places"])
        self._added, self._index_files = header["added"], header["index_files"]
        self._read_index()
        # Under names that no row can have, the streams only wait to be overwritten.
        self._streams = OrderedDict((object(), _Stream(*stream)) for stream in header["streams"])
        self._max_priority, self._deferred = header["max_priority"], header["deferred"]
        self._rng.bit_generator.state = header["rng"]
        if self._tree:
            self._tree.fill(saved["shares"])

    @staticmethod
    def _pack(
        make: Callable[[int], "Replay"], steps: Iterable[Sequence[Any]], count: int
    ) -> _Chunk:
        small = make(count)
        length = small._frames.block_length
        for step in steps:
            if len(small) == 0:
                checksums = [zlib.crc32(x) for x in small._as_frames("obs", step[0], len(step[0]))]
            small.add(*step)
        if small._added != count:
            raise ValueError(f"{small._added} transitions were given for a chunk of {count}")
        used, contents = small._frames.export()
        numbers = np.full(len(small._frames.previous) + 1, _NONE, np.int32)  # _NONE stays itself
        numbers[used] = np.arange(len(used))
        first_frames = small._frames.history(small._addresses[: len(checksums)], small._stack + 1)
        starts = list(zip(numbers[first_frames[:, 0] // length].tolist(), checksums, strict=True))
        ends = [
            (s.newest, int(numbers[s.address // length]), zlib.crc32(s.obs), bool(s.ended))
            for _, s in sorted(small._streams.items())
        ]
        blocks, offsets = np.divmod(small._addresses, length)
        columns = small._columns() | {"addresses": numbers[blocks] * length + offsets}
        previous = numbers[small._frames.previous[used]]
        return _Chunk(
            small._row_layout, contents, previous, columns, small._successors, ends, starts
        )

    def _in_background(self, job: Callable[[], Any]) -> Future[Any]:
        future = self._background.submit(job)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def _after_reads(self, job: Callable[[], object]) -> Future[Any]:
        earlier = self._unfinished.copy()  # jobs start in order, so these never wait for this one
        return self._in_background(lambda: (wait(earlier), job()))

    def _after_adding(self, first: int, overwritten: np.ndarray) -> None:
        """`overwritten` are the addresses of the transitions that made room."""
        if len(overwritten):  # later transitions of a stream need nothing older than this next_obs
            self._frames.drop_before(self._frames.history(overwritten, self._stack)[:, 0])
            while next(iter(self._streams.values())).newest < self._added - self.capacity:
                self._frames.drop_stream(self._streams.popitem(last=False)[1].address)
        if self._tree:
            slots = np.arange(first, self._added) % self.capacity
            self._tree.set(slots, self._max_priority**self._alpha)
        if self._has_folder and getattr(self._frames, "unwritten_bytes", 0) >= _FILE_BYTES:
            self._write_frames(with_filling=False)

    def _columns(self) -> dict[str, np.ndarray]:
        """The parts of the index that never change once a transition is added."""
        names = ("actions", "rewards", "terminated", "addresses")
        return {name: getattr(self, f"_{name}") for name in names}

    def _index_bytes(self) -> int:
        arrays = [*self._columns().values(), self._successors]
        return sum(array.nbytes for array in arrays + (self._tree.levels if self._tree else []))

    def _write_frames(self, with_filling: bool) -> np.ndarray:
        places = self._frames.write(self._files, with_filling)
        spent = self._files.unsaved - _files_of(places) - {key for key, _ in self._index_files}
        self._files.unsaved -= spent
        self._after_reads(functools.partial(self._files.remove, spent))
        return places

    def _write_index(self) -> None:
        oldest = self._added - len(self)
        self._index_files = [(key, end) for key, end in self._index_files if end > oldest]
        first = self._index_files[-1][1] if self._index_files else oldest
        if count := self._added - first:
            # A link is stored with the later transition, as the earlier one may be written already.
            successors = self._successors[: len(self)]
            rows = (successors - np.int64(first)) % self.capacity
            linked = np.flatnonzero((successors != _NONE) & (rows < count))
            predecessors = np.full(count, _NONE, np.int32)
            predecessors[rows[linked]] = linked
            slots = np.arange(first, self._added) % self.capacity
            columns = {name: column[slots] for name, column in self._columns().items()}
            key = self._files.write([_packed(predecessors=predecessors, **columns)])
            self._index_files.append((key, self._added))

    def _read_index(self) -> None:
        for key, end in self._index_files:
            with np.load(self._files.path(key)) as saved:
                predecessors = saved["predecessors"]
                slots = np.arange(end - len(predecessors), end) % self.capacity
                for name, column in self._columns().items():
                    column[slots] = saved[name]
            self._successors[slots] = _NONE
            self._successors[predecessors[predecessors != _NONE]] = slots[predecessors != _NONE]

    def _settle_priorities(self) -> None:
        while self._deferred and self._deferred[0][0] < self._added:
            self.update_priorities(*self._deferred.pop(0)[1:])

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
        self._settle_priorities()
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
        read = self._frames.reader(np.stack([first[:, :-1], last[:, 1:]]), self._files)

        def finish() -> Batch:
            obs, next_obs = self._as_obs(read())
            return Batch(obs, actions, rewards, discounts, next_obs, weights, indices)

        return finish


def _checked(name: str, values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    values = np.asarray(values)
    if values.shape != shape:
        raise ValueError(f"{name} has shape {values.shape}, but {shape} was expected")
    return values


def _files_of(places: np.ndarray) -> set[int]:
    return set(np.unique(places[:, 0]).tolist()) - {_NONE}


def _packed(**arrays: Any) -> memoryview:
    np.savez(content := io.BytesIO(), **arrays)
    return content.getbuffer()


def _write_synced(path: Path, parts: Iterable[Any]) -> None:
    partial = path.with_name(f".partial-{path.name}")
    with partial.open("wb") as file:
        file.writelines(parts)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
