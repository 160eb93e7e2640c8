"""What a replay will need of memory and disk, going by the transitions that it holds."""

from typing import Any

from frugalrl.storage import replay_spilling
from frugalrl.storage.replay_layout import INFOS, filling, in_one_array

_TABLE_BYTES = 4 + 3 * 8  # for each block: the one before it, and its file, start and size
_INFO_BYTES = 200  # a guess, as no step has given one yet


def forecast(replay: Any, transitions: int) -> tuple[int, int]:
    """Bytes of memory and of disk for this many transitions, if the replay has a folder."""
    resident = float(transitions * replay._row_bytes())
    resident += transitions * _INFO_BYTES * (INFOS in replay._columns)
    spilled = 0.0
    for frames in replay._frames.values():
        blocks = blocks_for(replay, frames, transitions)
        resident += blocks * _TABLE_BYTES
        if in_one_array(frames):
            resident += blocks * frames.block_bytes
        else:
            spilled += blocks * _mean_block_bytes(frames)
    return round(resident + min(spilled, replay_spilling.FILE_BYTES)), round(resident + spilled)


def blocks_for(replay: Any, frames: Any, transitions: int) -> float:
    in_use = len(frames.previous) - len(frames.unused)
    return transitions * (in_use / len(replay) if len(replay) else 1 / frames.block_length)


def _mean_block_bytes(frames: Any) -> float:
    if frames.compressor:
        frames.compressor.finish(frames)
    full = len(frames.previous) - len(frames.unused) - len(filling(frames))
    file_bytes = frames.on_disk.file_bytes if frames.on_disk else 0
    return (frames.full_bytes + file_bytes) / full if full else frames.block_bytes
