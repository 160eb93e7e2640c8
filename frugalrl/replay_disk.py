"""The disk that a replay is handed: it moves frames to files, and makes saves incremental.

A file never changes. Its name is its key, which is a random number and then the file's CRC.
"""

import functools
import mmap
import os
import re
import secrets
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from frugalrl import files

FILE_NAME = re.compile(r"[0-9a-f]{16}\.bin")
RESIDENT_BYTES = 512 * 2**20  # of mapped files; a larger replay lets go of what it has read
_NOWHERE = (-1, 0, 0)  # the place of a block that is in no file
_CLOCK_TICK = 0.011  # seconds; a file's times can be this coarse

RowFiles = list[tuple[int, int]]  # the key of each, and the index that it ends before
_verified: dict[Path, tuple[int, ...]] = {}


class Disk:
    def __init__(self, folder: str | os.PathLike[str], all_frames: Sequence[Any]) -> None:
        """`all_frames` has the replay's `Frames` for each array of the observation."""
        given = Path(folder).expanduser().absolute()
        self.folder = given.resolve()
        # Saves name a link itself, so that its target can move.
        self.name = given.parent.resolve() / given.name if given.is_symlink() else self.folder
        self._all_frames = all_frames
        self._unsaved: set[int] = set()  # no save needs these files, so they go with their frames
        descriptors = os.sysconf("SC_OPEN_MAX")  # each map holds one
        cache = functools.lru_cache(min(256, max(descriptors // 4, 1)))
        self._mapped = cache(functools.partial(_map_file, self.folder))
        self.start_anew()

    def start_anew(self) -> None:
        self._row_files: RowFiles = []
        for frames in self._all_frames:
            frames.on_disk = BlocksOnDisk(self._mapped, is_a_copy=not frames.can_spill)

    def spill(self) -> None:
        """Move the full blocks from memory to files."""
        for frames in self._all_frames:
            if frames.can_spill:
                self._write_blocks(frames, with_filling=False)
        self._remove_all_but(self._keys([frames.on_disk.places for frames in self._all_frames]))

    def write_frames(self) -> list[np.ndarray]:
        """For a save. Returns the places of all blocks, those that are still filling too."""
        return [self._write_blocks(frames, with_filling=True) for frames in self._all_frames]

    def write_rows(self, held: range, pack: Callable[[range], bytes]) -> RowFiles:
        """For a save. Returns the files that have the transitions of these indices."""
        self._row_files = [(key, end) for key, end in self._row_files if end > held.start]
        first = self._row_files[-1][1] if self._row_files else held.start
        if new := range(first, held.stop):
            self._row_files.append((self._write([pack(new)]), held.stop))
        return self._row_files

    def keep(self, all_places: list[np.ndarray]) -> list[Path]:
        """The files of a save that is now whole. They are the caller's to remove."""
        needed = self._keys(all_places)
        self._remove_all_but(needed)
        self._unsaved -= needed
        return [_path(self.folder, key) for key in sorted(needed)]

    def take_over(self, source: Path, all_places: list[np.ndarray], row_files: RowFiles) -> None:
        """For a load: check a save's files, and link them into this folder if need be."""
        keys = self._keys(all_places, row_files)
        for key in keys:
            verify(_path(source, key))
        for key in keys if source != self.folder else ():
            self._link(source, key)
        self._row_files = list(row_files)
        for frames, places in zip(self._all_frames, all_places, strict=True):
            frames.on_disk.places, frames.on_disk.file_bytes = places, int(places[:, 2].sum())

    def _write_blocks(self, frames: Any, with_filling: bool) -> np.ndarray:
        """Put the unwritten blocks in a new file. Returns all places, with those of any copies."""
        on_disk, filling = frames.on_disk, frames.filling()
        on_disk.cover(len(frames.previous))
        is_unwritten = on_disk.places[:, 2] == 0
        is_unwritten[[*frames.unused, *filling]] = False
        full = np.flatnonzero(is_unwritten).tolist()
        places = on_disk.places.copy()
        if blocks := full + (filling if with_filling else []):
            contents = list(map(frames.encoded, blocks))
            places[blocks] = frames.places_in(self._write(contents), contents)
            on_disk.places[full] = places[full]
            on_disk.file_bytes += int(places[full, 2].sum())
        for block in full if frames.can_spill else ():
            frames.release(block)
        return places

    def _write(self, contents: Sequence[Any]) -> int:
        checksum = functools.reduce(lambda so_far, part: zlib.crc32(part, so_far), contents, 0)
        key = secrets.randbits(31) << 32 | checksum
        self.folder.mkdir(parents=True, exist_ok=True)
        with files.replacing(_path(self.folder, key)) as partial, partial.open("wb") as file:
            file.writelines(contents)
        self._unsaved.add(key)
        return key

    def _link(self, source: Path, key: int) -> None:
        target = _path(self.folder, key)
        with suppress(FileNotFoundError, ValueError):
            return verify(target)  # it is here already
        if not target.exists():  # a damaged one may belong to a save
            self._unsaved.add(key)
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            os.link(_path(source, key), target)
        except OSError:  # another disk, one without links, or a damaged file in the way
            files.copy(_path(source, key), target)

    def _keys(self, all_places: list[np.ndarray], row_files: RowFiles | None = None) -> set[int]:
        keys = {key for places in all_places for key in np.unique(places[:, 0]).tolist()}
        row_files = self._row_files if row_files is None else row_files
        return keys - {_NOWHERE[0]} | {key for key, _ in row_files}

    def _remove_all_but(self, needed: set[int]) -> None:
        for key in self._unsaved - needed:
            _path(self.folder, key).unlink(missing_ok=True)
        self._unsaved &= needed
        self._mapped.cache_clear()  # a file keeps its disk space while it is mapped


class BlocksOnDisk:
    """Where the blocks of one array of the observation are."""

    def __init__(self, mapped: Callable[[int], mmap.mmap], is_a_copy: bool) -> None:
        self._mapped, self._is_a_copy = mapped, is_a_copy
        self.places = np.zeros((0, 3), np.int64)  # for each block: its file's key, start and size
        self.file_bytes = 0

    @property
    def nbytes(self) -> int:
        return self.places.nbytes + (0 if self._is_a_copy else self.file_bytes)

    def cover(self, blocks: int) -> None:
        if (missing := blocks - len(self.places)) > 0:
            self.places = np.concatenate([self.places, np.tile(_NOWHERE, (missing, 1))])

    def forget(self, block: int) -> None:
        if block < len(self.places):
            self.file_bytes -= int(self.places[block, 2])
            self.places[block] = _NOWHERE

    def contents(self, blocks: np.ndarray, held: list[Any]) -> Iterator[Any]:
        """`held`, with each empty one read from where its block is now, but only when asked for."""
        if self.file_bytes == 0:
            return iter(held)
        self.cover(blocks.max() + 1)
        return self._read(self.places[blocks], held, is_large=self.file_bytes > RESIDENT_BYTES)

    def _read(self, places: np.ndarray, held: list[Any], is_large: bool) -> Iterator[Any]:
        mapped = self._mapped
        cold = places[places[:, 2] > 0].tolist() if is_large else []
        for key, start, size in cold:  # the disk then fetches them side by side
            slack = start % mmap.PAGESIZE
            mapped(key).madvise(mmap.MADV_WILLNEED, start - slack, size + slack)
        for content, (key, start, size) in zip(held, places.tolist(), strict=True):
            yield content or mapped(key)[start : start + size]  # a view would keep the file open
        for key in {key for key, _, _ in cold}:  # the system may still cache the pages
            mapped(key).madvise(mmap.MADV_DONTNEED)


def verify(path: str | os.PathLike[str]) -> None:
    """Check a file against the CRC in its name. Raises OSError or ValueError if it is damaged.

    A file that has passed is not read again until it changes.
    """
    path = Path(path).resolve()
    status = path.stat()
    signature = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if _verified.get(path) == signature:
        return
    # A second change in the same tick as the last one would leave the signature as it is.
    if 0 <= (age := time.time() - status.st_ctime) < _CLOCK_TICK:
        time.sleep(_CLOCK_TICK - age)
    if not path.stem.endswith(f"{_checksum(path):08x}"):
        raise ValueError(f"{path} does not match its checksum")
    _verified[path] = signature


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while part := file.read(2**20):
            checksum = zlib.crc32(part, checksum)
    return checksum


def _path(folder: Path, key: int) -> Path:
    return folder / f"{key:016x}.bin"


def _map_file(folder: Path, key: int) -> mmap.mmap:
    with _path(folder, key).open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapped.madvise(mmap.MADV_RANDOM)  # reading ahead would only crowd out other blocks
    return mapped
