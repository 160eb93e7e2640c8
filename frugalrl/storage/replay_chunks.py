"""Transitions that another process has compressed, whose blocks a replay takes in as they are."""

import zlib
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from frugalrl.storage import replay_layout
from frugalrl.storage.replay_layout import NONE


class ChunkFrames(NamedTuple):
    """One array of the observation. Blocks are numbered within the chunk."""

    blocks: list[bytes]
    previous: np.ndarray  # for each block, the one before it
    addresses: np.ndarray  # for each transition
    starts: list[tuple[int, bytes]]  # of each stream: its first block, and the CRC of its first obs
    ends: list[tuple[int, bytes]]  # its last block, and the CRC of its last next_obs


class Chunk(NamedTuple):
    """A small replay's content. It holds every frame of its transitions, the first stacks too."""

    layout: str
    frames: list[ChunkFrames]
    columns: dict[str, np.ndarray]
    successors: np.ndarray
    ends: list[tuple[int, bool]]  # of each stream, whose first row is its number: last row, ended


def pack(
    make_replay: Callable[..., Any], arguments: dict[str, Any], steps: Iterable[Any], count: int
) -> Chunk:
    """Each step is what `add_steps` takes, or the first six arguments of `add`."""
    small = make_replay(**arguments | {"capacity": count, "alpha": 0.0})
    for frames in small._frames.values():
        frames.compressor = None  # a chunk needs its blocks at once
    for step in steps:
        is_named = hasattr(step, "_fields") and hasattr(step, "next_obs")
        if len(small) == 0:
            obs, rewards, next_obs = (
                (step.obs, step.rewards, step.next_obs) if is_named else (step[0], step[2], step[3])
            )
            stacks = small._as_stacks(obs, next_obs, len(rewards)).values()
            first_checksums = [[_checksum(stack) for stack in first] for first, _ in stacks]
        if is_named:
            small.add_steps(step)
        else:
            small.add(*step)
    if small._added != count:
        raise ValueError(f"{small._added} transitions were given for a chunk of {count}")
    return Chunk(
        layout=replay_layout.of_rows(small),
        frames=list(map(_export, small._frames.values(), first_checksums)),
        columns=small._columns,
        successors=small._successors,
        ends=[(row, bool(ended)) for _, (row, ended) in sorted(small._streams.items())],
    )


def add_chunk(replay: Any, chunk: Chunk, source: Hashable) -> None:
    count = len(chunk.successors)
    if chunk.layout != (layout := replay_layout.of_rows(replay)):
        raise ValueError(f"the chunk holds {chunk.layout}, not {layout}")
    if count > replay.capacity:
        raise ValueError(f"a chunk of {count} does not fit in a replay of {replay.capacity}")

    replay._prepare_to_add()
    streams = [(Chunk, source, row) for row in range(len(chunk.ends))]
    addresses, gaps = {}, set()
    for frames, given in zip(replay._frames.values(), chunk.frames, strict=True):
        addresses[frames], rows_after_a_gap = _adopt(frames, given, streams)
        gaps.update(rows_after_a_gap)
    slots = np.arange(replay._added, replay._added + count) % replay.capacity
    for row, (last_row, ended) in enumerate(chunk.ends):
        previous, previous_ended = replay._streams.pop(streams[row], (NONE, True))
        if not previous_ended and row not in gaps:
            replay._successors[previous % replay.capacity] = slots[row]
        replay._streams[streams[row]] = replay._added + last_row, ended
    replay._successors[slots] = np.where(chunk.successors == NONE, NONE, slots[chunk.successors])
    replay._append_rows(chunk.columns, addresses)


def _export(frames: Any, first_checksums: list[bytes]) -> ChunkFrames:
    length = frames.block_length
    used = np.setdiff1d(np.arange(len(frames.previous)), frames.unused)
    numbers = np.full(len(frames.previous) + 1, NONE, np.int32)  # one more, so NONE stays itself
    numbers[used] = np.arange(len(used))
    first_frames = frames.history(frames.addresses[: len(first_checksums)], frames.stack + 1)[:, 0]
    blocks, offsets = np.divmod(frames.addresses, length)
    return ChunkFrames(
        blocks=[bytes(replay_layout.encoded(frames, block)) for block in used.tolist()],
        previous=numbers[frames.previous[used]],
        addresses=numbers[blocks] * length + offsets,
        starts=list(zip(numbers[first_frames // length].tolist(), first_checksums, strict=True)),
        ends=[
            (int(numbers[address // length]), _checksum(obs))
            for _, (address, obs) in sorted(frames.newest.items())
        ],
    )


def _adopt(frames: Any, given: ChunkFrames, streams: list[Any]) -> tuple[np.ndarray, list[int]]:
    """Store the blocks. Returns each row's address, and the rows that follow a gap."""
    length = frames.block_length
    blocks = np.array([frames.take_unused() for _ in given.blocks])
    frames.previous[blocks] = np.where(given.previous == NONE, NONE, blocks[given.previous])
    for block, content in zip(blocks.tolist(), given.blocks, strict=True):
        replay_layout.put_encoded(frames, block, content)
    gaps = []
    for row, stream in enumerate(streams):
        # The streams of chunks keep a checksum in the place of their newest observation.
        address, checksum = frames.newest.get(stream, (NONE, b""))
        first_block, first_checksum = given.starts[row]
        last_block, last_checksum = given.ends[row]
        frames.previous[blocks[first_block]] = address // length  # to free the older blocks by
        end = (int(blocks[last_block]) + 1) * length - 1  # so that the block counts as full
        frames.newest[stream] = end, last_checksum
        if checksum != first_checksum:
            gaps.append(row)
    own_blocks, offsets = np.divmod(given.addresses, length)
    return blocks[own_blocks] * length + offsets, gaps


def _checksum(obs: Any) -> bytes:
    return zlib.crc32(obs).to_bytes(4)
