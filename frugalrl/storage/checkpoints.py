"""Checkpoints on disk: each a folder that appears whole or not at all, with a manifest.

    checkpoints/000007-step-84000/   manifest.json, and the files that it lists with checksums
    checkpoints/replay/              write-once files, which several checkpoints share

The first number counts saves. After a --resume-from, the newest is not the furthest.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from frugalrl.errors import UsageError
from frugalrl.storage import files, replay_files

FORMAT_VERSION = 2  # upgrading.py reads format 1
_MANIFEST = "manifest.json"
_REPLAY_FILE = re.compile(r"[0-9a-f]{16}\.bin")


class Checkpoint(NamedTuple):
    number: int
    step: int
    path: Path

    def manifest(self) -> dict[str, Any]:
        """Raises OSError or ValueError if it is damaged."""
        match json.loads((self.path / _MANIFEST).read_bytes()):
            case {"format_version": int(version)} if version > FORMAT_VERSION:
                raise UsageError(
                    f"{self.path} has format version {version}, and this FrugalRL reads up to "
                    f"{FORMAT_VERSION}. Install a newer FrugalRL to continue the run."
                )
            case {"checksum": checksum, **manifest} if checksum == _checksum_of_json(manifest):
                return {str(key): value for key, value in manifest.items()}
        raise ValueError(f"{_MANIFEST} does not match its checksum")

    def verify(self) -> None:
        for name, checksum in self.manifest()["files"].items():
            if _checksum_of_file(self.path / name) != checksum:
                raise ValueError(f"{name} does not match its checksum")
        for name in self.manifest()["shared_files"]:
            if _REPLAY_FILE.fullmatch(Path(name).name):  # a store of the user's checks its own
                replay_files.verify(self.path.parent / name)


class Checkpoints:
    NAME = re.compile(r"(\d+)-step-(\d+)")

    def __init__(self, root: Path) -> None:
        self.root = root

    def kept(self) -> list[Checkpoint]:
        """Newest first."""
        names = {path: self.NAME.fullmatch(path.name) for path in self.root.glob("*")}
        found = [Checkpoint(int(m[1]), int(m[2]), path) for path, m in names.items() if m]
        return sorted(found, reverse=True)

    def candidates(self, step: int | None) -> list[Checkpoint]:
        """What to try in turn: those of this step, or else the newest and then earlier steps."""
        kept = self.kept()
        chosen: list[Checkpoint] = []
        if step is None:
            for checkpoint in kept:
                if not chosen or checkpoint.step <= chosen[-1].step:
                    chosen.append(checkpoint)
        elif not (chosen := [checkpoint for checkpoint in kept if checkpoint.step == step]):
            steps = ", ".join(map(str, sorted({checkpoint.step for checkpoint in kept})))
            raise UsageError(f"--resume-from {step}: the kept steps are {steps or 'none'}")
        return chosen

    def readable(self) -> Iterator[tuple[Checkpoint, dict[str, Any]]]:
        for checkpoint in self.kept():
            with suppress(FileNotFoundError, ValueError):
                yield checkpoint, checkpoint.manifest()

    def save(self, step: int, notes: dict[str, Any], fill: Callable[[Path], list[Path]]) -> None:
        """`fill` writes into the folder that it is given, and returns the shared files it needs."""
        path = self._next_path(step)
        partial = path.with_name(files.PARTIAL + path.name)
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            shared, own = fill(partial), _files_under(partial)
            manifest = {
                "format_version": FORMAT_VERSION,
                "files": {str(p.relative_to(partial)): _checksum_of_file(p) for p in own},
                "shared_files": self._names_of(shared),
                **json.loads(json.dumps(notes)),
            }
            for written in {*own, *(p.parent for p in [*own, *shared])}:
                files.sync(written)
            checksum = _checksum_of_json(manifest)
            files.write_json(partial / _MANIFEST, {**manifest, "checksum": checksum})
            partial.rename(path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        files.sync(self.root)

    def make_newest(self, checkpoint: Checkpoint) -> Checkpoint:
        """So that the next restart goes on from here too, and pruning takes the others first."""
        if checkpoint != self.kept()[0]:
            checkpoint.path.rename(self._next_path(checkpoint.step))
            files.sync(self.root)
        return self.kept()[0]

    def prune(self, keep: int | None, shared_folders: Iterable[str]) -> None:
        """Remove all but the newest `keep`, what killed saves left, and files that none needs."""
        for checkpoint in self.kept()[keep:] if keep else []:
            checkpoint.path.rename(self.root / f"{files.PARTIAL}{checkpoint.path.name}")
        files.sync(self.root)
        for partial in list(self.root.glob(f"{files.PARTIAL}*")):
            shutil.rmtree(partial)
        needed = {self.root / name for _, m in self.readable() for name in m["shared_files"]}
        for name in shared_folders:
            for path in set(_own_files(self.root / name)) - needed:
                path.unlink()

    def _names_of(self, shared: list[Path]) -> list[str]:
        """Their places under the root, where a folder may be a link to another disk."""
        homes = {
            path.resolve(): Path(path.name) for path in self.root.iterdir() if path.is_symlink()
        }
        homes[self.root.resolve()] = Path()
        names = []
        for path in shared:
            home = next(parent for parent in path.parents if parent in homes)
            names.append(str(homes[home] / path.relative_to(home)))
        return names

    def _next_path(self, step: int) -> Path:
        number = max((checkpoint.number for checkpoint in self.kept()), default=0) + 1
        return self.root / f"{number:06}-step-{step}"


def _files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _own_files(folder: Path) -> list[Path]:
    """The folder that a link leads to may hold the user's other files too."""
    if not folder.is_symlink():
        return _files_under(folder)
    return [
        p for p in folder.glob("*") if _REPLAY_FILE.fullmatch(p.name.removeprefix(files.PARTIAL))
    ]


def _checksum_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum_of_json(content: dict[Any, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
