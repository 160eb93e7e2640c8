"""Faster ways to read a replay's blocks. The result is the same as that of replay.py's own reader.

`_plan_runs` suits any blocks. `Unpacker` is faster still, for lz4 blocks of several frames.
Many blocks are joined into one, which lz4's C function opens without the GIL into a buffer that
the thread keeps. With a call for each block, threads spend much of their time handing the GIL over.
Joining pays only with the C function, as `lz4.block.decompress` allocates and copies its result.
"""

import ctypes
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import lz4.block
import numpy as np

from frugalrl.storage.replay_layout import NONE

GROUP_BYTES = 8 * 2**20  # about what one call decompresses: a long job that fits in the cache
_ALIGNMENT = 64  # JAX on a CPU takes an array that starts at a multiple of this without a copy


def _find_c_function() -> Any:
    """It is no public part of the lz4 package, and Windows builds do not export it."""
    try:
        return ctypes.CDLL(lz4.block._block.__file__).LZ4_decompress_safe
    except (AttributeError, OSError):
        return None


_decompress = _find_c_function()


class Reader:
    """Stands in for `frames.reader`. It keeps no reference to the frames, which can so be freed."""

    def __init__(self, frames: Any) -> None:
        can_join = _decompress and frames.compress and frames.is_lz4 and frames.block_length > 1
        self.unpacker = Unpacker(frames.frame_bytes, frames.block_length) if can_join else None

    def __call__(self, frames: Any, addresses: np.ndarray) -> Callable[[], np.ndarray]:
        read = self.of_bytes(frames, addresses)
        return lambda: frames.as_obs(read())

    def of_bytes(self, frames: Any, addresses: np.ndarray) -> Callable[[], np.ndarray]:
        """`addresses` is [parts, samples, ...], and the result has one more axis."""
        if self.unpacker:
            blocks, fill = self.unpacker.plan(addresses)
        else:
            blocks, fill = _plan_runs(frames, addresses)
        contents = [frames.blocks[block] for block in blocks.tolist()]  # they outlive being freed
        if frames.on_disk:
            fill = frames.on_disk.reading_files(blocks, fill)

        def read() -> np.ndarray:
            size = addresses.size * frames.frame_bytes
            room = np.empty(size + _ALIGNMENT, np.uint8)
            stacks = room[-room.ctypes.data % _ALIGNMENT :][:size].reshape(*addresses.shape, -1)
            fill(stacks, iter(contents))
            return stacks

        return read


def _plan_runs(frames: Any, addresses: np.ndarray) -> tuple[np.ndarray, Callable[..., None]]:
    """The blocks that hold these frames, and a function that copies the frames out of them."""
    flat = addresses.ravel()
    # Frames that follow each other in a block, as most of a stack's do, are copied in one go.
    follows = (flat[1:] == flat[:-1] + 1) & (flat[1:] % frames.block_length > 0)
    firsts = np.flatnonzero(np.append(True, ~follows))
    counts = np.diff(firsts, append=len(flat))
    order = np.argsort(flat[firsts])  # so that each block is opened once
    blocks, offsets = np.divmod(flat[firsts[order]], frames.block_length)
    copies = frames.frame_bytes * np.stack([firsts[order], offsets, counts[order]], axis=1)
    opens = np.diff(blocks, prepend=NONE) > 0

    def fill(stacks: np.ndarray, contents: Iterator[Any]) -> None:
        target = stacks.reshape(-1).data
        for is_new, (to, start, length) in zip(opens.tolist(), copies.tolist(), strict=True):
            if is_new:
                plain = frames.decode(next(contents))
            target[to : to + length] = plain[start : start + length]

    return blocks[opens], fill


class Unpacker(threading.local):
    def __init__(self, frame_bytes: int, block_length: int) -> None:
        self.frame_bytes, self.block_length = frame_bytes, block_length
        self.rows = np.empty((0, frame_bytes), np.uint8)
        self.gap_rows = math.ceil(23 / frame_bytes)  # the two matches below make at least 23 bytes
        self.stride = block_length + self.gap_rows
        # A block ends with literals, which an offset turns into a sequence with a match of 4 bytes.
        # A second match fills the gap up to whole rows, and the next block can follow.
        offset = frame_bytes.to_bytes(2, "little")
        self.gap = offset + b"\x0f" + offset + _length(self.gap_rows * frame_bytes - 23)
        size = block_length * frame_bytes
        self.literals = b"\xf0" + _length(size - 15) if size >= 15 else bytes([size << 4])

    def plan(self, addresses: np.ndarray) -> tuple[np.ndarray, Callable[..., None]]:
        """The blocks to read, and what copies frames out of them: a few samples at a time.

        `addresses` is [parts, samples, ...], and the parts of a sample tend to share blocks.
        """
        frames_opened = addresses[:, 0].size + len(addresses) * self.block_length  # for a sample
        size = math.ceil(GROUP_BYTES / (frames_opened * self.frame_bytes))
        groups = (np.arange(addresses.shape[1]) // size).reshape(-1, *[1] * (addresses.ndim - 2))
        blocks, offsets = np.divmod(addresses, self.block_length)
        keys, positions = np.unique(groups << 32 | blocks, return_inverse=True)
        counts = np.bincount(keys >> 32)
        rows = (positions - (counts.cumsum() - counts)[groups]) * self.stride + offsets

        def fill(stacks: np.ndarray, contents: Iterator[Any]) -> None:
            for group, count in enumerate(counts.tolist()):
                plain = self.unpack(islice(contents, count))
                samples = slice(group * size, (group + 1) * size)
                for wanted, part in zip(rows[:, samples], stacks[:, samples], strict=True):
                    plain.take(wanted, axis=0, out=part, mode="clip")  # "raise" would copy twice

        return keys % 2**32, fill

    def unpack(self, blocks: Iterable[Any]) -> np.ndarray:
        """The frames of block i start at row i * stride. A bytearray is not compressed."""
        # A stored block starts with its size, in 4 bytes.
        parts = [self.literals + x if isinstance(x, bytearray) else x[4:] for x in blocks]
        packed, count = self.gap.join(parts), len(parts) * self.stride - self.gap_rows
        if count > len(self.rows):
            self.rows = np.empty((count, self.frame_bytes), np.uint8)
        rows = self.rows[:count]
        if _decompress(packed, rows.ctypes, len(packed), rows.size) != rows.size:
            raise lz4.block.LZ4BlockError("a block of the replay is damaged")
        return rows


def _length(length: int) -> bytes:
    return b"\xff" * (length // 255) + bytes([length % 255])
