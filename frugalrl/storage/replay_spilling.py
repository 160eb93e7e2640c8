"""Moves a replay's full blocks from memory to files, and reads them through memory maps."""

import functools
import mmap
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import numpy as np

from frugalrl.storage.replay_files import Files
from frugalrl.storage.replay_layout import NONE, encoded, filling, in_one_array

FILE_BYTES = 32 * 2**20  # full blocks wait in memory until they make a file of this size
RESIDENT_BYTES = 512 * 2**20  # of mapped files; a larger replay lets go of what it has read

Fill = Callable[[np.ndarray, Iterator[Any]], None]  # writes frames, from the blocks' contents


def keep_in(replay: Any, folder: str | os.PathLike[str]) -> None:
    named, folder = Path(folder).absolute(), Path(folder).resolve()
    if replay._folder is None:
        replay._folder = Folder(replay, Files(folder))
        replay._folder_link = named.parent.resolve() / named.name if named.is_symlink() else None
    elif folder != replay._folder.files.folder:
        raise ValueError(f"this replay is already kept in {replay._folder.files.folder}")


class Folder:
    """The files of one replay. It keeps no reference to the replay, which can so be freed."""

    def __init__(self, replay: Any, files: Files) -> None:
        self.files = files
        self.index_files: list[tuple[int, int]] = []  # key, and the index that it ends before
        self.in_blocks = [frames for frames in replay._frames.values() if not in_one_array(frames)]
        for frames in replay._frames.values():
            frames.on_disk = BlocksOnDisk(files, only_a_copy=in_one_array(frames))

    def spill(self, replay: Any) -> None:
        if self.in_blocks and sum(frames.full_bytes for frames in self.in_blocks) >= FILE_BYTES:
            for frames in self.in_blocks:
                frames.on_disk.write(frames, with_filling=False)
            self.remove_spent(replay, [frames.on_disk.places for frames in replay._frames.values()])

    def remove_spent(self, replay: Any, places: list[np.ndarray]) -> None:
        """Remove the files that neither a save nor a block at these places needs."""
        spent = self.files.unsaved - keys_of(places, self.index_files)
        self.files.unsaved -= spent
        after_reads(replay, functools.partial(self.files.remove, spent))


class BlocksOnDisk:
    """Where the blocks of one array of the observation are."""

    def __init__(self, files: Files, only_a_copy: bool) -> None:
        self.files = files
        self.only_a_copy = only_a_copy
        self.places = np.zeros((0, 3), np.int64)  # for each block, its file, start and size
        self.file_bytes = 0

    @property
    def nbytes(self) -> int:
        return self.places.nbytes + (0 if self.only_a_copy else self.file_bytes)

    def forget(self, block: int) -> None:
        if block < len(self.places):
            self.file_bytes -= int(self.places[block, 2])
            self.places[block] = NONE, 0, 0

    def read(self, block: int) -> bytes:
        key, start, length = self.places[block].tolist()
        return self.files.mapped(key)[start : start + length]

    def write(self, frames: Any, with_filling: bool) -> np.ndarray:
        """Put the unwritten blocks in a new file. Returns `places`, with those of any copies."""
        if not self.only_a_copy and frames.compressor:
            frames.compressor.finish(frames)
        self._cover(len(frames.previous))
        unwritten = self.places[:, 0] == NONE
        unwritten[[*frames.unused, *filling(frames)]] = False
        full = np.flatnonzero(unwritten).tolist()
        copied = filling(frames) if with_filling else []
        places = self.places.copy()
        if blocks := full + copied:
            parts = [encoded(frames, block) for block in blocks]
            sizes = np.array([len(part) for part in parts])
            keys = np.full_like(sizes, self.files.write(parts))
            places[blocks] = np.stack([keys, sizes.cumsum() - sizes, sizes], axis=1)
            self.places[full] = places[full]
            self.file_bytes += int(places[full, 2].sum())
        if not self.only_a_copy:
            for block in full:
                frames.blocks[block] = b""
            frames.full_bytes = 0
        return places

    def restore(self, frames: Any, previous: np.ndarray, places: np.ndarray) -> None:
        """Make `frames` hold the saved blocks and no others."""
        self.places, self.file_bytes = places, int(places[:, 2].sum())
        frames.previous = previous
        frames.unused = np.flatnonzero(places[:, 0] == NONE).tolist()
        if not self.only_a_copy:
            frames.blocks, frames.full_bytes = [b""] * len(places), 0
            if frames.on_device:
                frames.on_device.forget()
            return
        block_shape = frames.array.shape[1:]
        frames.array = np.zeros((len(places), *block_shape), np.uint8)
        for key in keys_of([places], []):
            saved = np.fromfile(self.files.path(key), np.uint8).reshape(-1, *block_shape)
            blocks = np.flatnonzero(places[:, 0] == key)
            frames.array[blocks] = saved[places[blocks, 1] // frames.block_bytes]

    def reading_files(self, blocks: np.ndarray, fill: Fill) -> Fill:
        """`fill`, but with the contents that are empty read from where these blocks are now."""
        if self.file_bytes == 0:
            return fill
        self._cover(blocks.max() + 1)
        places, mapped = self.places[blocks], self.files.mapped
        is_large = self.file_bytes > RESIDENT_BYTES
        cold = places[places[:, 0] != NONE].tolist() if is_large else []

        def fill_from_files(stacks: np.ndarray, held: Iterator[Any]) -> None:
            for key, start, length in cold:  # the disk then fetches them side by side
                slack = start % mmap.PAGESIZE
                mapped(key).madvise(mmap.MADV_WILLNEED, start - slack, length + slack)
            contents = (
                content or mapped(key)[start : start + length]  # a view would keep the file open
                for content, key, start, length in zip(held, *places.T.tolist(), strict=True)
            )
            fill(stacks, contents)
            for key in {key for key, _, _ in cold}:  # the system may still cache the pages
                mapped(key).madvise(mmap.MADV_DONTNEED)

        return fill_from_files

    def _cover(self, blocks: int) -> None:
        if (missing := blocks - len(self.places)) > 0:
            self.places = np.concatenate([self.places, np.tile([NONE, 0, 0], (missing, 1))])


def keys_of(places: list[np.ndarray], index_files: list[tuple[int, int]]) -> set[int]:
    frame_keys = {key for table in places for key in np.unique(table[:, 0]).tolist()}
    return (frame_keys - {NONE}) | {key for key, _ in index_files}


def after_reads(replay: Any, job: Callable[[], object]) -> Future[Any]:
    earlier = replay._unfinished.copy()  # jobs start in order, so these never wait for this one
    return replay._in_background(lambda: (wait(earlier), job()))
