"""The replay's files, which never change. Each is named by a key: a random number, then its CRC."""

import functools
import mmap
import os
import secrets
import time
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from frugalrl.storage import files

_CLOCK_TICK = 0.011  # seconds; a file's times can be this coarse
_verified: dict[Path, tuple[int, ...]] = {}


class Files:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.unsaved: set[int] = set()  # no save refers to these, so they go when their frames do
        descriptors = os.sysconf("SC_OPEN_MAX")  # each map holds one
        self.mapped = functools.lru_cache(min(256, max(descriptors // 4, 1)))(self._map)

    def path(self, key: int) -> Path:
        return self.folder / f"{key:016x}.bin"

    def write(self, parts: Sequence[Any]) -> int:
        checksum = functools.reduce(lambda so_far, part: zlib.crc32(part, so_far), parts, 0)
        key = secrets.randbits(31) << 32 | checksum
        write_synced(self.path(key), parts)
        self.unsaved.add(key)
        return key

    def take_from(self, other: "Files", key: int) -> None:
        """Link or copy a file of another folder into this one, unless it is here already."""
        source, target = other.path(key), self.path(key)
        with suppress(FileNotFoundError, ValueError):
            return verify(target)
        if not target.exists():  # a damaged one may belong to a save
            self.unsaved.add(key)
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, target)
        except OSError:  # another disk, one without links, or a damaged file in the way
            files.copy(source, target)

    def remove(self, keys: Iterable[int]) -> None:
        for key in keys:
            self.path(key).unlink(missing_ok=True)
            self.mapped.cache_clear()  # a file keeps its disk space while it is mapped

    def _map(self, key: int) -> mmap.mmap:
        with self.path(key).open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.madvise(mmap.MADV_RANDOM)  # reading ahead would only crowd out other blocks
        return mapped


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


def write_synced(path: Path, parts: Iterable[Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(path) as partial, partial.open("wb") as file:
        file.writelines(parts)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while part := file.read(2**20):
            checksum = zlib.crc32(part, checksum)
    return checksum
