"""Keeps a copy of a run's folder that can be resumed, wherever the copying is cut off."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from frugalrl.storage import files, folder
from frugalrl.storage.checkpoints import Checkpoints

PIECE_BYTES = 2**24


class Changes(NamedTuple):
    sizes: dict[str, int]  # of new and changed files, by their places in the folder
    removed: list[str]


def listing(run_dir: Path) -> Iterator[str]:
    for parent, subfolders, names in os.walk(run_dir):
        subfolders[:] = [name for name in subfolders if not name.startswith(files.PARTIAL)]
        for path in [Path(parent, name) for name in names if not name.startswith(files.PARTIAL)]:
            if path.name != folder.LOCK and not path.is_symlink():
                yield str(path.relative_to(run_dir))


class Snapshots:
    """Holds a live run's changed files still, by hard links, until they have been read.

    A run replaces its files whole or only adds to them, so a link and a size fix a file's content.
    """

    def __init__(self, run_dir: Path, held: Path) -> None:
        self._run_dir, self.held = run_dir, held
        self._checkpoints = Checkpoints(run_dir / folder.CHECKPOINTS)
        self._kept = self._checkpoints.kept()
        self._marks = {name: _mark(run_dir / name) for name in listing(run_dir)}

    def has_new_checkpoint(self) -> bool:
        return self._checkpoints.kept() != self._kept

    def take(self) -> Changes | None:
        """Since the last snapshot. None if a save came in between, and files may be missing."""
        shutil.rmtree(self.held, ignore_errors=True)
        kept, marks, sizes = self._checkpoints.kept(), {}, {}
        for name in listing(self._run_dir):
            with suppress(FileNotFoundError):  # no checkpoint needed it
                if (mark := _mark(self._run_dir / name)) != self._marks.get(name):
                    (self.held / name).parent.mkdir(parents=True, exist_ok=True)
                    (self.held / name).hardlink_to(self._run_dir / name)
                    sizes[name] = (self.held / name).stat().st_size
                marks[name] = mark
        if self._checkpoints.kept() != kept:
            return None
        removed = sorted(self._marks.keys() - marks.keys())
        self._kept, self._marks = kept, marks
        return Changes(sizes, removed)


def apply(run_dir: Path, changes: Changes, pieces: Callable[[str], Iterable[bytes]]) -> None:
    """A checkpoint appears after all that it needs, older ones go next, and the summary is last."""

    def fetch(name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(target) as partial, partial.open("wb") as file:
            file.writelines(pieces(name))

    root = run_dir / folder.CHECKPOINTS
    root.mkdir(parents=True, exist_ok=True)
    new: dict[str, list[str]] = {}  # the files of each checkpoint that is not here yet
    for name in changes.sizes:
        if (checkpoint := _checkpoint_of(name)) and not (root / checkpoint).exists():
            new.setdefault(checkpoint, []).append(name)
        elif name != folder.SUMMARY:
            fetch(name, run_dir / name)
    for checkpoint, names in sorted(new.items()):
        partial = root / f"{files.PARTIAL}arriving"
        shutil.rmtree(partial, ignore_errors=True)
        for name in names:
            fetch(name, partial.joinpath(*Path(name).parts[2:]))
        partial.rename(root / checkpoint)
        files.sync(root)
    for checkpoint in filter(None, set(map(_checkpoint_of, changes.removed))):
        shutil.rmtree(root / checkpoint, ignore_errors=True)
    for name in changes.removed:
        (run_dir / name).unlink(missing_ok=True)
    if folder.SUMMARY in changes.sizes:
        fetch(folder.SUMMARY, run_dir / folder.SUMMARY)


def _checkpoint_of(name: str) -> str | None:
    match Path(name).parts:
        case (folder.CHECKPOINTS, checkpoint, _, *_) if Checkpoints.NAME.fullmatch(checkpoint):
            return checkpoint
    return None


def _mark(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
