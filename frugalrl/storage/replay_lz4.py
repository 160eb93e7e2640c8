"""A faster way to read a replay's lz4 blocks. The result is the same as that of replay.py's own.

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

GROUP_BYTES = 8 * 2**20  # about what one call decompresses: a long job that fits in the cache


def _find_c_function() -> Any:
    """It is no public part of the lz4 package, and Windows builds do not export it."""
    try:
        return ctypes.CDLL(lz4.block._block.__file__).LZ4_decompress_safe
    except (AttributeError, OSError):
        return None


_decompress = _find_c_function()


def planner(frames: Any) -> Callable[[np.ndarray], Any] | None:
    """What stands in for `frames.plan`, or None where nothing would be gained."""
    if _decompress is None or not frames.compress or frames.block_length == 1:
        return None
    return Unpacker(frames.frame_bytes, frames.block_length).plan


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
