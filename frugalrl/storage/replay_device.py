"""Builds the pictures of a replay's `batches` on the device, so that few bytes cross to it.

Either the device keeps a plain copy of every frame, at the address that it has in the replay, or
each batch sends its distinct frames. The replay stays the record, and the batches are the same.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from frugalrl.errors import warn
from frugalrl.storage import replay_forecast
from frugalrl.storage.replay_layout import in_one_array

Sizes = dict[tuple[str, ...], int]  # for each picture of the observation, bytes on the device

_ROOM_TO_GROW = 1.125  # a replay takes blocks a sixteenth at a time
_COPIED_BYTES = 4 * 2**20  # at a time, when a whole replay is copied


def sizes_for(trial: Any, transitions: int, streams: int) -> Sizes:
    """Going by the transitions that `trial` holds. Each stream has a block open at both ends."""
    sizes = {}
    for path, frames in _pictures(trial).items():
        blocks = replay_forecast.blocks_for(trial, frames, transitions) + 2 * streams + 4
        sizes[path] = math.ceil(_ROOM_TO_GROW * blocks) * frames.block_bytes
    return sizes


def attach(replay: Any, kept: Sizes, free_memory: Callable[[], int | None]) -> None:
    """The pictures that are not `kept` are sent for each batch."""
    pictures = _pictures(replay)
    for path, frames in pictures.items():
        if path in kept:
            count = kept[path] // frames.frame_bytes
            frames.on_device = KeptFrames(frames.faster_reader, count, free_memory)

    @contextmanager
    def for_the_device() -> Iterator[None]:
        usual = {frames: frames.faster_reader for frames in pictures.values()}
        for frames, reader in usual.items():
            frames.faster_reader = partial(_reader, reader, length)
        try:
            yield
        finally:
            for frames, reader in usual.items():
                frames.faster_reader = reader

    length = replay.n_step
    replay._for_the_device = for_the_device


class KeptFrames:
    """The copy is made at the first read, and follows each new frame from then on."""

    def __init__(self, host_reader: Any, count: int, free_memory: Callable[[], int | None]) -> None:
        self._host_reader, self._count, self._free_memory = host_reader, count, free_memory
        self._array: jax.Array | None = None  # [count, the numbers of a frame]
        self._streams = 0  # the fewest frames that have come together

    def forget(self) -> None:
        self._array = None

    def put(self, frames: Any, contents: dict[int, Any]) -> None:
        """Two shapes are compiled: a frame of each stream, and one of an episode's first stack."""
        addresses, rows = list(contents), list(contents.values())
        if addresses:
            self._streams = min(self._streams or len(addresses), len(addresses))
            for start, end in pairwise([0, *range(self._streams, len(addresses) + 1)]):
                self._send(frames, np.array(addresses[start:end]), b"".join(rows[start:end]))

    def put_block(self, frames: Any, block: int) -> None:
        if self._array is not None:
            self._copy(frames, np.array([block]))

    def array(self, frames: Any) -> jax.Array | None:
        """None if the frames have outgrown the device."""
        if self._array is None:
            needed = len(frames.previous) * frames.block_length
            if needed > self._count:  # episodes are shorter than they were in the plan
                self._count = math.ceil(_ROOM_TO_GROW * needed)
                free = self._free_memory()
                if free is not None and self._count * frames.frame_bytes > free:
                    return None
            shape = self._count, frames.frame_bytes // frames.dtype.itemsize
            self._array = jnp.zeros(shape, frames.dtype)
            in_use = np.setdiff1d(np.arange(len(frames.previous)), frames.unused)
            size = min(math.ceil(_COPIED_BYTES / frames.block_bytes), len(in_use))
            for start in range(0, len(in_use), size):  # all of one size, which is compiled once
                self._copy(frames, np.resize(in_use[start : start + size], size))
        return self._array

    def _copy(self, frames: Any, blocks: np.ndarray) -> None:
        addresses = blocks[:, None] * frames.block_length + np.arange(frames.block_length)
        content = self._host_reader.of_bytes(frames, addresses[None])()
        self._send(frames, addresses.ravel(), content)

    def _send(self, frames: Any, addresses: np.ndarray, content: Any) -> None:
        if addresses.max() >= self._count:
            self.forget()  # the next read makes a larger copy
        if self._array is not None:
            rows = np.frombuffer(content, frames.dtype).reshape(len(addresses), -1)
            self._array = _scatter(self._array, addresses.astype(np.int32), rows)


def _pictures(replay: Any) -> dict[tuple[str, ...], Any]:
    if replay.hindsight:  # it writes new goals into the batch
        return {}
    all_frames = replay._frames.items()
    return {path: x for path, x in all_frames if x.is_picture and not in_one_array(x)}


def _reader(host_reader: Any, length: int, frames: Any, addresses: np.ndarray) -> Callable[[], Any]:
    """As `frames.reader`, for samples of `length` steps."""
    if frames.on_device:
        if (kept := frames.on_device.array(frames)) is not None:
            stacks = _gather(kept, addresses.astype(np.int32), frames.shape)  # before any overwrite
            return lambda: stacks
        warn("the replay's frames have outgrown the device, so each batch now sends its own.")
        frames.on_device = None

    distinct, positions = np.unique(addresses, return_inverse=True)
    most = addresses.shape[1] * (frames.stack + length)  # always sent, so that it compiles once
    if not len(distinct) <= most < addresses.size:  # Ray's chunks repeat their first frames
        return host_reader(frames, addresses)
    read = host_reader.of_bytes(frames, np.pad(distinct, (0, most - len(distinct)), "edge")[None])
    positions = positions.reshape(addresses.shape).astype(np.int32)
    return lambda: _gather(read()[0].view(frames.dtype), positions, frames.shape)


@partial(jax.jit, donate_argnums=0)
def _scatter(array: jax.Array, addresses: Any, content: Any) -> jax.Array:
    return array.at[addresses].set(content)


@partial(jax.jit, static_argnums=2)
def _gather(array: Any, addresses: Any, shape: tuple[int, ...]) -> list[jax.Array]:
    """`addresses` is [parts, ..., stack], and each part becomes an array of observations."""
    return [array[part].reshape(*part.shape[:-1], *shape) for part in addresses]
