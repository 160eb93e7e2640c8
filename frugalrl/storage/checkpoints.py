"""Checkpoints on disk: each a folder that appears whole or not at all, with a manifest.

    checkpoints/000007-step-84000/   manifest.json, and the files that it lists with checksums
    checkpoints/replay/              write-once files, which several checkpoints share

The first number counts saves. After a --resume-from, the newest is not the furthest.

`checkpoints` or `replay` may be a link to a folder that other runs use too. So a manifest names the
run's folder, and behind a link a run removes only what it has saved from where it is now.
"""

import hashlib
import json
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from frugalrl.errors import UsageError
from frugalrl.storage import files, replay_files

FORMAT_VERSION = 2  # upgrading.py reads format 1
_MANIFEST = "manifest.json"
_REPLAY_FILE = re.compile(r"[0-9a-f]{16}\.bin")
_ABANDONED_SECONDS = 600  # a partial file that is younger may be one that another run is writing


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

    def holds_only_its_own(self) -> bool:
        """Whether its manifest accounts for all that removing the folder would remove."""
        try:
            manifest = self.manifest()
        except (OSError, ValueError):
            return False
        own = {_MANIFEST, *manifest["files"], *manifest.get("logs", ())}  # history.py copies logs
        held = {str(path.relative_to(self.path)) for path in _files_under(self.path)}
        others = {name.removeprefix(files.PARTIAL) for name in held} - own
        return not others and not self.path.is_symlink()


class Checkpoints:
    NAME = re.compile(r"(\d+)-step-(\d+)")
    _PARTIAL_NAME = re.compile(rf"{re.escape(files.PARTIAL)}({NAME.pattern}|arriving)")

    def __init__(self, root: Path) -> None:
        self.root = root

    def kept(self) -> list[Checkpoint]:
        """Newest first."""
        names = {path: self.NAME.fullmatch(path.name) for path in self.root.glob("*")}
        found = [Checkpoint(int(m[1]), int(m[2]), path) for path, m in names.items() if m]
        return sorted(found, reverse=True)

    def candidates(self, step: int | None) -> list[Checkpoint]:
        """What to try in turn: those of this step, or else the newest and then earlier steps."""
        self._refuse_to_share()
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
            shared_names = self._names_of(shared)
            manifest = {
                "format_version": FORMAT_VERSION,
                "run_dir": str(self.root.parent.resolve()),
                "files": {str(p.relative_to(partial)): _checksum_of_file(p) for p in own},
                "shared_files": shared_names,
                "inherited_files": sorted(self._inherited_files().intersection(shared_names)),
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
        for checkpoint in self._own_checkpoints()[keep:] if keep else []:
            if checkpoint.holds_only_its_own():
                checkpoint.path.rename(self.root / f"{files.PARTIAL}{checkpoint.path.name}")
            else:
                files.set_aside(checkpoint.path, "kept")
        files.sync(self.root)

        partials = [path for path in self.root.iterdir() if self._PARTIAL_NAME.fullmatch(path.name)]
        retired = list(_manifests_in(partials))
        needed = {self.root / name for _, m in self.readable() for name in m["shared_files"]}
        for name in shared_folders:
            for path in self._removable_files(self.root / name, retired) - needed:
                path.unlink(missing_ok=True)
        for partial in partials:  # last, so that after a kill its manifest still names its files
            shutil.rmtree(partial)

    def _own_checkpoints(self) -> list[Checkpoint]:
        if not self.root.is_symlink():
            return self.kept()
        return [checkpoint for checkpoint, m in self.readable() if self._was_saved_here(m)]

    def _removable_files(self, folder: Path, retired: list[dict[str, Any]]) -> set[Path]:
        """Those of a store's folder that may go, unless a checkpoint needs them."""
        if not folder.is_symlink():
            named = {self.root / name for m in retired for name in m["shared_files"]}
            return _replay_files_in(folder) | named.intersection(_files_under(folder))
        own = {self.root / name for m in retired for name in self._written_files(m)}
        return {path for path in _replay_files_in(folder) if path in own or _is_abandoned(path)}

    def _was_saved_here(self, manifest: dict[str, Any]) -> bool:
        return "run_dir" in manifest and _is_same(Path(manifest["run_dir"]), self.root.parent)

    def _written_files(self, manifest: dict[str, Any]) -> set[str]:
        """The shared files of a checkpoint that this run wrote from its present folder."""
        if not self._was_saved_here(manifest):
            return set()
        return set(manifest["shared_files"]) - set(manifest["inherited_files"])

    def _inherited_files(self) -> set[str]:
        """Those from before the run was moved or copied, which another copy may need."""
        inherited: set[str] = set()
        for _, manifest in self.readable():
            inherited |= set(manifest["shared_files"]) - self._written_files(manifest)
        return inherited

    def _refuse_to_share(self) -> None:
        """Refuse a folder where another run would remove what this one needs."""
        for _, manifest in self.readable():
            stores = {Path(name).parts[0] for name in manifest["shared_files"]}
            for store in stores:
                around = (self.root / store).resolve().parent
                if not _is_same(around, self.root) and Checkpoints(around).kept():
                    raise _in_use(self.root / store, by=around.parent)
            if "run_dir" in manifest and not self._was_saved_here(manifest):
                other = Path(manifest["run_dir"])
                for name in ("", *stores):
                    if _is_same(self.root / name, other / self.root.name / name):
                        raise _in_use(self.root / name, by=other)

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


def _replay_files_in(folder: Path) -> set[Path]:
    names = {path: path.name.removeprefix(files.PARTIAL) for path in folder.glob("*")}
    return {path for path, name in names.items() if _REPLAY_FILE.fullmatch(name)}


def _manifests_in(folders: list[Path]) -> Iterator[dict[str, Any]]:
    for folder in folders:
        with suppress(OSError, ValueError):
            yield Checkpoint(0, 0, folder).manifest()


def _is_abandoned(path: Path) -> bool:
    if not path.name.startswith(files.PARTIAL):
        return False
    with suppress(FileNotFoundError):  # its writer has just finished it
        return time.time() - path.stat().st_mtime > _ABANDONED_SECONDS
    return False


def _is_same(path: Path, other: Path) -> bool:
    with suppress(OSError):
        return path.samefile(other)
    return False


def _in_use(folder: Path, by: Path) -> UsageError:
    return UsageError(
        f"{folder} is also the folder of the run in {by}, and each would remove files that the "
        f"other needs. Nothing was changed. Give this run its own copy of {folder.resolve()}."
    )


def _checksum_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum_of_json(content: dict[Any, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
