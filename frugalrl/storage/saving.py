"""What goes into a checkpoint, when one is due, and which one a restart loads."""

import time
from pathlib import Path
from typing import Any, Protocol

from frugalrl.errors import UsageError, not_finite, warn
from frugalrl.flags import RunArgs
from frugalrl.storage import files, folder, history, trees, upgrading
from frugalrl.storage.checkpoints import Checkpoint, Checkpoints

DEFAULT_SECONDS = 120
DEFAULT_SHARE = 0.005  # of the wall time; slower saves come less often
STATE = "state.npz"
OBJECTS = "environment-objects"  # the store of the user's own environments
_TAKEN_NAMES = ("state", "best_model")


class Store(Protocol):
    """One with `keep_in(folder)` may write files there, and returns those that a save needs."""

    def save(self, path: Path) -> list[Path] | None: ...

    def load(self, path: Path) -> None: ...


class Saver:
    """Saves a state and its stores. It changes no checkpoint before `go_on`."""

    def __init__(self, run_dir: Path, args: RunArgs) -> None:
        self._run_dir, self._args = run_dir, args
        self._checkpoints = Checkpoints(run_dir / folder.CHECKPOINTS)
        self._stores: dict[str, Store] = {}
        self._shared: list[str] = []  # the stores with folders of their own
        self._untidied: list[str] = []  # those of them that may hold what a killed run left
        self._first_shapes: trees.Shapes = {}
        self._never_finite: set[str] = set()  # such as a best score that starts at -inf
        self._chosen: Checkpoint | None = None
        self._last_save, self._save_seconds = time.monotonic(), 0.0

    def choose(self) -> dict[str, Any] | None:
        """Find the newest whole checkpoint, and return its progress."""
        candidates = self._checkpoints.candidates(self._args.resume_from)
        for checkpoint in candidates:
            self._chosen = checkpoint
            try:
                checkpoint.verify()
            except (OSError, ValueError) as error:
                warn(f"the checkpoint {checkpoint.path} is damaged, and is passed over: {error}")
                continue
            return checkpoint.manifest()["progress"]
        if candidates:
            raise UsageError(
                f"no checkpoint in {self._checkpoints.root} that was tried is whole. Nothing was "
                "changed. To start anew, choose another --run-dir or --exp-name."
            )
        return None

    def load_state(self, new_state: Any) -> Any:
        """The chosen checkpoint's state, or else the new one."""
        self._first_shapes = trees.shapes(new_state)
        self._never_finite = trees.not_finite(new_state)
        return trees.load(self._chosen.path / STATE, new_state) if self._chosen else new_state

    def add_store(self, name: str, store: Store) -> None:
        if name in self._stores or name in _TAKEN_NAMES or name != files.safe_name(name):
            raise UsageError(f"a store needs a plain name of its own, and {name!r} is not one")
        self._stores[name] = store
        if hasattr(store, "keep_in"):
            store.keep_in(self._checkpoints.root / name)
            self._shared.append(name)
            self._untidied.append(name)

    def has_saved(self, name: str) -> bool:
        return self._chosen is not None and name in self._chosen.manifest()["stores"]

    def load_store(self, name: str) -> None:
        if self._chosen:
            with upgrading.file_of(self._chosen, name) as path:
                self._stores[name].load(path)

    def remove_leftovers(self) -> None:
        """Of killed saves, as the disk may be full. Call it before a store can write new files."""
        if self._checkpoints.root.exists() and self._untidied:
            self._checkpoints.prune(None, self._untidied)
        self._untidied = []

    def go_on(self) -> None:
        """Make the folder agree with the chosen checkpoint."""
        for outdated in (folder.SUMMARY, folder.ERROR):
            (self._run_dir / outdated).unlink(missing_ok=True)
        self._chosen = self._chosen and self._checkpoints.make_newest(self._chosen)
        self._checkpoints.prune(None, self._untidied)  # first, as the disk may be full
        history.rewind(self._run_dir, self._checkpoints, self._chosen)
        self._last_save = time.monotonic()

    def is_due(self) -> bool:
        interval = self._args.checkpoint_seconds
        if interval is None:
            interval = max(DEFAULT_SECONDS, self._save_seconds / DEFAULT_SHARE)
        return time.monotonic() - self._last_save >= interval

    def broken_in(self, tree: Any) -> str | None:
        """A leaf of the state, or of a part of it such as the model, that is no longer finite."""
        for name in sorted(trees.not_finite(tree)):
            if not any(allowed.endswith(name) for allowed in self._never_finite):
                return name
        return None

    def check_that_it_would_load(self, state: Any) -> None:
        if misfit := trees.first_misfit(trees.shapes(state), self._first_shapes):
            name, now, at_first = misfit
            raise UsageError(
                f"the state's {name} was {at_first} at the start and is {now} now, so no run could "
                "resume from it. Give it its shape in init_state, or keep it in a run.store."
            )

    def save(self, state: Any, step: int, progress: dict[str, Any]) -> None:
        def fill(target: Path) -> list[Path]:
            trees.save(target / STATE, state)
            if (best := self._run_dir / folder.BEST_MODEL).exists():
                files.copy(best, target / best.name)
            needs = [store.save(target / f"{name}.npz") for name, store in self._stores.items()]
            return [path for shared in needs for path in shared or []]

        started = time.monotonic()
        if broken := self.broken_in(state):
            raise not_finite(f"the state's {broken} is not finite at step {step:,}")
        logs = history.mark(self._run_dir)
        notes = {"progress": progress, "logs": logs, "stores": list(self._stores)}
        self._checkpoints.save(step, notes, fill)
        self._checkpoints.prune(self._args.keep_checkpoints, self._shared)
        self._last_save = time.monotonic()
        self._save_seconds = self._last_save - started
