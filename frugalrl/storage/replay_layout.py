"""How a replay's content is described and encoded, for both its files and its chunks."""

from typing import Any

import numpy as np

NONE = -1  # a link that leads nowhere, as in replay.py
INFOS = "step infos"  # the column that hindsight may need, likewise


def of_rows(replay: Any) -> str:
    """Replays with the same text here can exchange blocks and rows. Saves hold it too."""
    parts = []
    for path, frames in replay._frames.items():
        name = f"obs{list(path)} " if path else ""
        parts.append(f"{name}{frames.dtype} {frames.shape}, stack {frames.stack}")
    for name in ("actions", *sorted(replay.column_specs)):
        column = replay._columns[name]
        parts.append(f"{name} {column.dtype} {column.shape[1:]}")
    parts += ["compressed" if frames.compress else "plain" for frames in replay._frames.values()]
    return ", ".join(parts)


def of_replay(replay: Any) -> str:
    return f"{replay.capacity} transitions of {of_rows(replay)}, alpha {float(replay.alpha)}"


def in_one_array(frames: Any) -> bool:
    """Such frames always stay in memory, and files only hold a copy."""
    return hasattr(frames, "array")


def filling(frames: Any) -> list[int]:
    """The blocks that may still get frames. A loaded stream has no newest obs, and is over."""
    length = frames.block_length
    addresses = [address for address, obs in frames.newest.values() if obs]
    return [address // length for address in addresses if address % length < length - 1]


def encoded(frames: Any, block: int) -> bytes | memoryview:
    """A block as files and chunks hold it. It may still be filling, but not be in a file."""
    if in_one_array(frames):
        return frames.array[block].reshape(-1).data
    content = frames.blocks[block]
    return frames.encode(content) if isinstance(content, bytearray) else content


def put_encoded(frames: Any, block: int, content: bytes) -> None:
    if in_one_array(frames):
        frames.array[block] = np.frombuffer(content, np.uint8).reshape(frames.array.shape[1:])
    else:
        frames.seal(block, content)
        if frames.on_device:
            frames.on_device.put_block(frames, block)
