"""Finds a store in a checkpoint, also where the first release's scripts kept it elsewhere.

Those scripts saved each object as a flat list of arrays. PPO's rollout was a part of its actor,
and A3C's density models were apart from their workers. The checkpoint itself is never changed.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from frugalrl.errors import UsageError
from frugalrl.storage.checkpoints import Checkpoint

# For a store of today, each store of then that holds a part of it, and how its names change.
_MOVES = {
    "rollout": [("actor", r"rollout/(.+)", r"columns/\1"), ("actor", r"row", r"row")],
    "actor": [("actor", r"(?!rollout/|row$|starts$).+", r"\g<0>")],
    "workers": [
        (r"worker-(\d+)", r".+", r"{}/\g<0>"),
        (r"density-(\d+)", r".+", r"{}/density/\g<0>"),
    ],
}


@contextmanager
def file_of(checkpoint: Checkpoint, store: str, as_saved: bool = False) -> Iterator[Path]:
    """The file that this store loads."""
    stores = checkpoint.manifest()["stores"]
    moved = {} if as_saved or not _has_moved(checkpoint, store) else _gather(checkpoint, store)
    if moved:
        with TemporaryDirectory(prefix="frugalrl-") as folder:
            np.savez(path := Path(folder) / f"{store}.npz", **moved)
            yield path
    elif store in stores:
        yield checkpoint.path / f"{store}.npz"
    else:
        raise UsageError(
            f"{checkpoint.path} has no `{store}`, which this script restores. "
            "Use the copy of the script in the run's folder."
        )


def _has_moved(checkpoint: Checkpoint, store: str) -> bool:
    stores = checkpoint.manifest()["stores"]
    if store == "actor" and store in stores:
        with np.load(checkpoint.path / "actor.npz") as saved:
            return "rollout/obs" in saved
    return store in _MOVES and store not in stores


def _gather(checkpoint: Checkpoint, store: str) -> dict[str, Any]:
    arrays = {}
    for old_store, old_name, new_name in _MOVES[store]:
        matches = [re.fullmatch(old_store, name) for name in checkpoint.manifest()["stores"]]
        for source in filter(None, matches):
            with np.load(checkpoint.path / f"{source[0]}.npz") as saved:
                for name in saved:
                    if found := re.fullmatch(old_name, name):
                        arrays[found.expand(new_name.format(*source.groups()))] = saved[name]
    return arrays
