"""Checkpoints: what goes into one, how it lies on disk, and which one a restart loads.

    checkpoints/000007-step-84000/   manifest.json, and the files that it lists with checksums
    checkpoints/replay/              write-once files, which several checkpoints share

Each folder appears whole or not at all. The first number counts saves, so after a --resume-from
the newest is not the furthest. run.py decides when to save.

`checkpoints` or `replay` may be a link to a folder that other runs use too. So a manifest names the
run's folder, and behind a link a run removes only what it has saved from where it is now.
"""

from __future__ import annotations

import filecmp
import hashlib
import json
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from frugalrl import files, migrate, replay_disk, serialize
from frugalrl.args import RunArgs
from frugalrl.errors import UsageError, not_finite, warn

FORMAT_VERSION = 2  # migrate.py reads format 1
_MANIFEST = "manifest.json"
_ABANDONED_SECONDS = 600  # a partial file that is younger may be one that another run is writing
STATE = "state.npz"
OBJECTS = "environment-objects"  # the store of the user's own environments
_TAKEN_NAMES = ("state", "best_model")


@dataclass
class Progress:
    """The run's own part of a checkpoint."""

    step: int = 0  # agent steps, summed over all environments
    updates: int = 0
    restarts: int = 0
    unpaid_steps: int = 0  # by which free actors ran ahead; no updates are made for them
    ended_early_of: int | None = None  # the --total-timesteps under which the script left its loop
    recent_returns: list[float] = field(default_factory=list)
    first_returns: list[float] = field(default_factory=list)  # this and the next, for diagnosis.py
    settled_causes: list[str] = field(default_factory=list)  # said, or ruled out
    loss_sums: dict[str, list[float]] = field(default_factory=dict)  # and counts, for the next row
    gauges: dict[str, Any] = field(default_factory=dict)  # latest values, for the next row
    longest_episode: int = 0
    best_score: float | None = None
    evaluated_at: int = 0
    evaluation_steps: int = 0  # that the last one took
    seconds: dict[str, float] = field(default_factory=dict)  # the time table, up to this process
    learning_steps: int = 0  # outside warm-ups, up to this process
    envs: Any = None  # what new episodes start from, if the old ones cannot go on

    def has_reached(self, total_timesteps: int) -> bool:
        return max(self.step, self.ended_early_of or 0) >= total_timesteps

    def position(self) -> tuple[Any, ...]:
        """Where these are equal, there is nothing new to save."""
        return self.step, self.updates, self.evaluated_at, self.ended_early_of


class Store(Protocol):
    """One with `keep_in(folder)` may write files there, and returns those that a save needs."""

    def save(self, path: Path) -> list[Path] | None: ...

    def load(self, path: Path) -> None: ...


class Saver:
    """Saves a state and its stores. It changes no checkpoint before `rewind_folder`."""

    def __init__(self, run_dir: Path, args: RunArgs) -> None:
        self._run_dir, self._args = run_dir, args
        self._checkpoints = Checkpoints(run_dir / files.CHECKPOINTS)
        self._stores: dict[str, Store] = {}
        self._shared: list[str] = []  # the stores with folders of their own
        self._untidied: list[str] = []  # those of them that may hold what a killed run left
        self._first_shapes: serialize.Shapes = {}
        self._never_finite: set[str] = set()  # such as a best score that starts at -inf
        self.chosen: Checkpoint | None = None

    def choose(self) -> Progress | None:
        """Find the newest whole checkpoint, and return its progress."""
        candidates = self._checkpoints.candidates(self._args.resume_from)
        for checkpoint in candidates:
            self.chosen = checkpoint
            try:
                checkpoint.verify()
            except (OSError, ValueError) as error:
                warn(f"the checkpoint {checkpoint.path} is damaged, and is passed over: {error}")
                continue
            return Progress(**checkpoint.manifest()["progress"])
        if candidates:
            raise UsageError(
                f"no checkpoint in {self._checkpoints.root} that was tried is whole. Nothing was "
                "changed. To start anew, choose another --run-dir or --exp-name."
            )
        return None

    def load_state(self, new_state: Any) -> Any:
        """The chosen checkpoint's state, or else the new one."""
        self._first_shapes = serialize.shapes(new_state)
        self._never_finite = serialize.not_finite(new_state)
        return (
            serialize.load_tree(self.chosen.path / STATE, new_state) if self.chosen else new_state
        )

    def add_store(self, name: str, store: Store) -> None:
        if name in self._stores or name in _TAKEN_NAMES or name != files.safe_name(name):
            raise UsageError(f"a store needs a plain name of its own, and {name!r} is not one")
        self._stores[name] = store
        if hasattr(store, "keep_in"):
            store.keep_in(self._checkpoints.root / name)
            self._shared.append(name)
            self._untidied.append(name)

    def has_saved(self, name: str) -> bool:
        return self.chosen is not None and name in self.chosen.manifest()["stores"]

    def load_store(self, name: str) -> None:
        if self.chosen:
            with migrate.file_of_store(self.chosen, name) as path:
                self._stores[name].load(path)

    def remove_leftovers(self) -> None:
        """Free the disk of what killed saves left. Call it before a store can write new files."""
        if self._checkpoints.root.exists() and self._untidied:
            self._checkpoints.prune(None, self._untidied)
        self._untidied = []

    def rewind_folder(self) -> None:
        """Make the logs and the best model agree with the chosen checkpoint."""
        for outdated in (files.SUMMARY, files.ERROR):
            (self._run_dir / outdated).unlink(missing_ok=True)
        self.chosen = self.chosen and self._checkpoints.make_newest(self.chosen)
        self._checkpoints.prune(None, self._untidied)  # first, as the disk may be full
        rewind_logs(self._run_dir, self._checkpoints, self.chosen)

    def broken_in(self, tree: Any) -> str | None:
        """A leaf of the state, or of a part of it such as the model, that is no longer finite."""
        for name in sorted(serialize.not_finite(tree)):
            if not any(allowed.endswith(name) for allowed in self._never_finite):
                return name
        return None

    def check_that_it_would_load(self, state: Any) -> None:
        if misfit := serialize.first_misfit(serialize.shapes(state), self._first_shapes):
            name, now, at_first = misfit
            raise UsageError(
                f"the state's {name} was {at_first} at the start and is {now} now, so no run could "
                "resume from it. Give it its shape in init_state, or keep it in a run.store."
            )

    def save(self, state: Any, progress: Progress) -> None:
        def fill(target: Path) -> list[Path]:
            serialize.save_tree(target / STATE, state)
            if (best := self._run_dir / files.BEST_MODEL).exists():
                files.copy(best, target / best.name)
            needs = [store.save(target / f"{name}.npz") for name, store in self._stores.items()]
            return [path for shared in needs for path in shared or []]

        step = progress.step
        if broken := self.broken_in(state):
            raise not_finite(f"the state's {broken} is not finite at step {step:,}")
        logs = mark_logs(self._run_dir)
        notes = {"progress": asdict(progress), "logs": logs, "stores": list(self._stores)}
        self._checkpoints.save(step, notes, fill)
        self._checkpoints.prune(self._args.keep_checkpoints, self._shared)


# On disk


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
            # A store of the user's checks its own.
            if replay_disk.FILE_NAME.fullmatch(Path(name).name):
                replay_disk.verify(self.path.parent / name)

    def holds_only_its_own(self) -> bool:
        """Whether its manifest accounts for all that removing the folder would remove."""
        try:
            manifest = self.manifest()
        except (OSError, ValueError):
            return False
        own = {_MANIFEST, *manifest["files"], *manifest.get("logs", ())}  # see `rewind_logs`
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
    return {path for path, name in names.items() if replay_disk.FILE_NAME.fullmatch(name)}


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


# Logs only grow, so a checkpoint notes just their lengths. Before a log is cut, each checkpoint
# that would lose rows gets its own copy, so that --resume-from can still reach it.


def mark_logs(run_dir: Path) -> dict[str, int]:
    """Sync the logs, and return their lengths."""
    for log in (logs := _logs(run_dir)):
        files.sync(log)
    return {log.name: log.stat().st_size for log in logs}


def rewind_logs(run_dir: Path, checkpoints: Checkpoints, target: Checkpoint | None) -> None:
    """With no target, go back to the start. Being killed halfway does no harm."""
    lengths = target.manifest()["logs"] if target else {}
    others = [pair for pair in checkpoints.readable() if pair[0] != target]
    for name in {Path(name).name for name in lengths} | {log.name for log in _logs(run_dir)}:
        log = run_dir / name
        present = log.read_bytes() if log.exists() else b""
        wanted = present[: lengths.get(name, 0)]
        if target and (target.path / name).exists():
            wanted = (target.path / name).read_bytes()
        if name == files.METRICS:
            wanted = wanted[: wanted.rfind(b"\n") + 1]  # or the next row would be glued on
            if len(wanted) < lengths.get(name, 0):
                warn(f"{log} has lost rows since the checkpoint. Training is not affected.")
            if present and not target:
                files.set_aside(log, "abandoned")
                continue
        if wanted == present:
            continue
        for other, manifest in others:
            theirs = present[: manifest["logs"].get(name, 0)]
            if not wanted.startswith(theirs) and not (other.path / name).exists():
                files.write(other.path / name, theirs)
        files.write(log, wanted) if wanted else log.unlink()
    _rewind_best_model(run_dir, target.path / files.BEST_MODEL if target else None)


def _rewind_best_model(run_dir: Path, saved: Path | None) -> None:
    best = run_dir / files.BEST_MODEL
    saved = saved if saved and saved.exists() else None
    if best.exists() and not (saved and filecmp.cmp(best, saved, shallow=False)):
        # It may be the best that the user has, and no checkpoint need hold it.
        files.set_aside(best, "abandoned")
    if saved and not best.exists():
        files.copy(saved, best)


def _logs(run_dir: Path) -> list[Path]:
    """Other writers of events add their host to the name."""
    events = run_dir.glob(f"{files.EVENTS}*")
    ours = [log for log in events if re.fullmatch(r"\d+\.\d+", log.name.removeprefix(files.EVENTS))]
    return [*run_dir.glob(files.METRICS), *ours]
