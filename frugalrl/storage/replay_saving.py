"""Saves and loads a replay. A save writes only the blocks and rows that are new since the last.

The saved file holds a JSON header, the tables of blocks, the priorities and the queued batches. It
names write-once files of two kinds: those of frames, and those of the index (the columns).
"""

import io
import json
import os
from collections import OrderedDict, deque
from concurrent.futures import Future, wait
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import lz4.frame
import numpy as np

from frugalrl.storage import replay_layout
from frugalrl.storage.checkpoints import Checkpoints
from frugalrl.storage.replay_files import Files, verify, write_synced
from frugalrl.storage.replay_layout import INFOS, NONE
from frugalrl.storage.replay_spilling import Folder, after_reads, keep_in, keys_of

FORMAT_VERSION = 1


@dataclass(eq=False)
class _CutOff:
    """A loaded stream. No row can have this as its name, so it only waits to be overwritten."""

    name: int | str | None = None
    had_ended: bool = True


def save(replay: Any, path: str | os.PathLike[str]) -> list[Path]:
    """Returns the files that `load(path)` needs. They are the caller's to remove."""
    path = Path(path).resolve()
    if replay._folder is None:
        keep_in(replay, path.parent)
    folder, all_frames = replay._folder, list(replay._frames.values())
    places = [frames.on_disk.write(frames, with_filling=True) for frames in all_frames]
    _write_index(replay)
    folder.remove_spent(replay, places)
    after_reads(replay, folder.files.mapped.cache_clear).result()
    header = {
        "format_version": FORMAT_VERSION,
        "layout": replay_layout.of_replay(replay),
        "folder": os.path.relpath(replay._folder_link or folder.files.folder, path.parent),
        "added": replay._added,
        "index_files": folder.index_files,
        "streams": [_saved_stream(replay, stream) for stream in replay._streams],
        "open_streams": [_open_stream(replay, stream) for stream in replay._streams],
        "max_priority": replay._max_priority,
        "deferred": [
            (added, np.asarray(indices).tolist(), np.asarray(priorities).tolist())
            for added, _, indices, priorities in replay._deferred
        ],
        "deferred_ages": [replay._draws - draws for _, draws, _, _ in replay._deferred],
        "rng": replay._rng.bit_generator.state,
        "updates_due": replay._updates_due,
        "queued": len(replay._queue),
        "batch_settings": _batch_settings(replay),
    }
    arrays = {"shares": replay._tree.levels[0].reshape(-1)[: len(replay)], **_saved_queue(replay)}
    for number, frames in enumerate(all_frames):
        arrays[_numbered("previous", number)] = frames.previous
        arrays[_numbered("places", number)] = places[number]
    write_synced(path, [_npz(header=json.dumps(header).encode(), **arrays)])
    keys = keys_of(places, folder.index_files)
    folder.files.unsaved -= keys
    return [folder.files.path(key) for key in sorted(keys)]


def load(replay: Any, path: str | os.PathLike[str]) -> None:
    """Damage raises before any change to the replay."""
    path = _saved_file(Path(path).expanduser().resolve())
    with path.open("rb") as file:
        saved = dict(np.load(file))
    header = json.loads(saved["header"].item())
    if header["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} was written by a newer version of the replay")
    if header["layout"] != (layout := replay_layout.of_replay(replay)):
        raise ValueError(f"{path} holds {header['layout']}, not {layout}")
    places = [saved[_numbered("places", number)] for number in range(len(replay._frames))]
    keys = keys_of(places, header["index_files"])
    files = Files((path.parent / header["folder"]).resolve())
    for key in keys:
        verify(files.path(key))
    queue = _loaded_queue(replay, header, saved)
    wait(replay._unfinished.copy())  # one of them may be removing files
    if replay._folder and replay._folder.files.folder != files.folder:
        source, files = files, Files(replay._folder.files.folder)
        for key in keys:
            files.take_from(source, key)

    replay._allocate()
    replay._added = header["added"]
    replay._folder = Folder(replay, files)
    replay._folder.index_files = header["index_files"]
    for number, frames in enumerate(replay._frames.values()):
        frames.on_disk.restore(frames, saved[_numbered("previous", number)], places[number])
    _read_index(replay)
    _load_streams(replay, header["streams"], header.get("open_streams", []))
    _load_priorities(replay, header, saved["shares"])
    replay._rng.bit_generator.state = header["rng"]
    replay._updates_due = header.get("updates_due", 0.0)
    replay._queue = queue


def continue_episodes(replay: Any) -> None:
    """Give the loaded streams their names back, and let their last blocks fill on."""
    loaded, replay._streams = replay._streams, OrderedDict()
    for stream, (newest, ended) in loaded.items():
        if isinstance(stream, _CutOff) and stream.name is not None:
            for frames in replay._frames.values():
                address, _ = frames.newest.pop(stream)
                frames.newest[stream.name] = address, _reopen(frames, address)
            ended, stream = stream.had_ended, stream.name
        replay._streams[stream] = newest, ended


def _reopen(frames: Any, address: int) -> bytes:
    """Returns the observation whose newest frame is at this address."""
    obs = frames.reader(frames.history(np.array([[address]]), frames.stack))().tobytes()
    block, offset = divmod(address, frames.block_length)
    if offset < frames.block_length - 1:
        if not replay_layout.in_one_array(frames):
            frames.blocks[block] = bytearray(frames.decode(frames.on_disk.read(block)))
        frames.on_disk.forget(block)
    return obs


def _saved_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    kept = Checkpoints(path / "checkpoints").kept()
    if not kept:
        raise ValueError(f"{path} has no checkpoint, so it holds no replay to load")
    if not (file := kept[0].path / "replay.npz").is_file():
        raise ValueError(f"{path} holds no replay to load: {file} does not exist")
    return file


def _index(replay: Any) -> dict[str, np.ndarray]:
    """The arrays whose rows never change once a transition is added, by their names in a file."""
    arrays = {}
    for name, column in replay._columns.items():
        arrays[f"columns.{name}" if name in replay.column_specs else name] = column
    for number, frames in enumerate(replay._frames.values()):
        arrays[_numbered("addresses", number)] = frames.addresses
    return arrays


def _write_index(replay: Any) -> None:
    folder, oldest = replay._folder, replay._added - len(replay)
    folder.index_files = [(key, end) for key, end in folder.index_files if end > oldest]
    first = folder.index_files[-1][1] if folder.index_files else oldest
    if count := replay._added - first:
        # A link is stored with the later transition, as the earlier one may be written already.
        successors = replay._successors[: len(replay)]
        rows = (successors - np.int64(first)) % replay.capacity
        linked = np.flatnonzero((successors != NONE) & (rows < count))
        predecessors = np.full(count, NONE, np.int32)
        predecessors[rows[linked]] = linked
        slots = np.arange(first, replay._added) % replay.capacity
        columns = {name: column[slots] for name, column in _index(replay).items()}
        if INFOS in columns:  # bytes of any length, which NumPy would pickle
            columns[INFOS] = np.frombuffer(b"\n".join(columns[INFOS]), np.uint8)
        key = folder.files.write([_npz(predecessors=predecessors, **columns)])
        folder.index_files.append((key, replay._added))


def _read_index(replay: Any) -> None:
    for key, end in replay._folder.index_files:
        with np.load(replay._folder.files.path(key)) as saved:
            predecessors = saved["predecessors"]
            slots = np.arange(end - len(predecessors), end) % replay.capacity
            for name, column in _index(replay).items():
                if name == INFOS:
                    column[slots] = saved[name].tobytes().split(b"\n") if name in saved else b""
                else:
                    column[slots] = saved[name].view(column.dtype)  # NumPy saves bfloat16 as bytes
        linked = predecessors != NONE
        replay._successors[slots] = NONE
        replay._successors[predecessors[linked]] = slots[linked]


def _saved_stream(replay: Any, stream: Any) -> list[int]:
    address, *other_addresses = (frames.newest[stream][0] for frames in replay._frames.values())
    return [address, replay._streams[stream][0], *other_addresses]


def _open_stream(replay: Any, stream: Any) -> tuple[int | str | None, bool]:
    name = stream.item() if isinstance(stream, np.generic) else stream
    return name if isinstance(name, int | str) else None, bool(replay._streams[stream][1])


def _load_streams(replay: Any, streams: list[list[int]], open_streams: list[Any]) -> None:
    replay._streams = OrderedDict()
    for frames in replay._frames.values():
        frames.newest = {}
    for (address, newest, *other_addresses), facts in zip_longest(streams, open_streams):
        stream = _CutOff(*facts or ())
        replay._streams[stream] = newest, True
        for frames, last in zip(replay._frames.values(), [address, *other_addresses], strict=True):
            frames.newest[stream] = last, b""


def _load_priorities(replay: Any, header: dict[str, Any], shares: np.ndarray) -> None:
    for level in replay._tree.levels:  # quicker than `set`, which sums a node for every leaf
        level.reshape(-1)[: len(shares)] = shares
        shares = level.sum(axis=1)
    replay._max_priority = header["max_priority"]
    ages = header.get("deferred_ages", [0] * len(header["deferred"]))
    replay._deferred = [
        (added, replay._draws - age, indices, priorities)
        for (added, indices, priorities), age in zip(header["deferred"], ages, strict=True)
    ]


def _batch_settings(replay: Any) -> list[float]:
    names = ("batch_size", "updates_per_call", "n_step", "gamma", "sequences")
    return [float(getattr(replay, name)) for name in names]


def _saved_queue(replay: Any) -> dict[str, np.ndarray]:
    """Whole batches, as their transitions may have been overwritten since the draw."""
    arrays = {}

    def pack(name: str, array: np.ndarray) -> None:
        content = np.ascontiguousarray(array).view(np.uint8)
        arrays[name] = np.frombuffer(lz4.frame.compress(content), np.uint8)

    for number, future in enumerate(replay._queue):
        _map_arrays(pack, f"queue.{number}", future.result()._asdict())
    return arrays


def _loaded_queue(replay: Any, header: dict[str, Any], saved: dict[str, Any]) -> deque[Future[Any]]:
    queue: deque[Future[Any]] = deque()
    if header.get("batch_settings") != _batch_settings(replay):
        return queue  # they were drawn for other updates
    example = replay.example_batch()

    def unpack(name: str, like: np.ndarray) -> np.ndarray:
        content = lz4.frame.decompress(saved[name], return_bytearray=True)
        return np.frombuffer(content, like.dtype).reshape(like.shape)

    for number in range(header["queued"]):
        fields = _map_arrays(unpack, f"queue.{number}", example._asdict())
        queue.append(Future())
        queue[-1].set_result(type(example)(**fields))
    return queue


def _map_arrays(function: Any, name: str, tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _map_arrays(function, f"{name}[{key!r}]", tree[key]) for key in tree}
    return function(name, tree)


def _numbered(name: str, number: int) -> str:
    """The name of something that each array of the observation has."""
    return f"{name}.{number}" if number else name


def _npz(**arrays: Any) -> memoryview:
    np.savez(content := io.BytesIO(), **arrays)
    return content.getbuffer()
