"""What goes into a checkpoint, when one is due, and which one a restart loads."""

import time
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from frugalrl.errors import UsageError, not_finite, warn
from frugalrl.flags import RunArgs
from frugalrl.storage import files, folder, history, trees
from frugalrl.storage.checkpoints import Checkpoint, Checkpoints

DEFAULT_SECONDS = 120
DEFAULT_SHARE = 0.005  # of the wall time; slower saves come less often
_STATE = "state.npz"
_SAVED = (np.ndarray, np.generic, jax.Array, int, float, np.random.Generator)


class Saver:
    """Saves a state and its stores. A store with no `save` and `load` has its arrays saved."""

    def __init__(self, run_dir: Path, args: RunArgs, state: Any, stores: Mapping[str, Any]) -> None:
        self._run_dir, self._args = run_dir, args
        self._checkpoints = Checkpoints(run_dir / folder.CHECKPOINTS)
        stores = dict(_unlisted(stores))
        self._stores = {
            name: store if hasattr(store, "save") else _Attributes(store)
            for name, store in stores.items()
        }
        self._shared = [name for name, store in stores.items() if hasattr(store, "keep_in")]
        for name in self._shared:
            stores[name].keep_in(self._checkpoints.root / name)
        self._never_finite = trees.not_finite(state)  # such as a best score that starts at -inf
        self._loaded: Checkpoint | None = None
        self._last_save, self._save_seconds = time.monotonic(), 0.0

    def load(self, state: Any) -> tuple[Any, dict[str, Any] | None]:
        """The state and progress of the checkpoint to go on from, if any. Writes nothing."""
        candidates = self._checkpoints.candidates(self._args.resume_from)
        for checkpoint in candidates:
            try:
                checkpoint.verify()
                loaded = trees.load(checkpoint.path / _STATE, state)
                for name, store in self._stores.items():
                    store.load(self._store_path(checkpoint, name))
            except (OSError, ValueError, zipfile.BadZipFile) as error:
                warn(f"the checkpoint {checkpoint.path} is damaged, and is passed over: {error}")
                continue
            self._loaded = checkpoint
            return loaded, checkpoint.manifest()["progress"]
        if candidates:
            raise UsageError(
                f"no checkpoint in {self._checkpoints.root} that was tried is whole. Nothing was "
                "changed. To start anew, choose another --run-dir or --exp-name."
            )
        return state, None

    def go_on(self) -> None:
        """Make the folder agree with what was loaded."""
        for outdated in (folder.SUMMARY, folder.ERROR):
            (self._run_dir / outdated).unlink(missing_ok=True)
        target = self._loaded and self._checkpoints.make_newest(self._loaded)
        self._checkpoints.prune(None, self._shared)  # first, as the disk may be full
        history.rewind(self._run_dir, self._checkpoints, target)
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

    def save(self, state: Any, step: int, progress: dict[str, Any]) -> None:
        def fill(target: Path) -> list[Path]:
            trees.save(target / _STATE, state)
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

    def _store_path(self, checkpoint: Checkpoint, name: str) -> Path:
        if name not in checkpoint.manifest()["stores"]:
            raise UsageError(
                f"{checkpoint.path} has no `{name}`, which this script restores. "
                "Use the copy of the script in the run's folder."
            )
        return checkpoint.path / f"{name}.npz"


def _unlisted(stores: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, store in stores.items():
        if type(store) is list:
            yield from ((f"{name}-{index}", each) for index, each in enumerate(store))
        else:
            yield name, store


class _Attributes:
    """Makes a store of an object's arrays, numbers and random generators, and trees of them."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def save(self, path: Path) -> None:
        trees.save(path, self._values())

    def load(self, path: Path) -> None:
        vars(self._owner).update(trees.load(path, self._values()))

    def _values(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self._owner).items()
            if (leaves := jax.tree.leaves(value)) and all(isinstance(x, _SAVED) for x in leaves)
        }
