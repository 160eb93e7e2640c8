"""Reads what earlier releases stored: their config.json, and the stores of their checkpoints.

The first release's scripts saved each object as a flat list of arrays. PPO's rollout was a part of
its actor, and A3C's density models were apart from their workers. No file is ever changed.
"""

import ast
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from frugalrl import credentials
from frugalrl.errors import UsageError
from frugalrl.flags import PLAIN_NUMBER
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
_VARIANT = re.compile(r"(Pendulum-v1|Humanoid(Standup)?-v4) on envpool;")
_NUMBER = re.compile(r"(?<=[=\[(,\s])[-+]?[\d.][\w.]*(?=$|[\])\s,])")


def upgrade_config(config: dict[str, Any]) -> None:
    """In place, so that today's flags mean the task that the run began on."""
    settings, protocol = config["settings"], config.get("protocol", "")
    if _VARIANT.match(protocol) and settings.get("env_backend", "auto") == "auto":
        settings["env_backend"] = "envpool"  # whose own form of these tasks was the default
        config["later_flags"] = [*config.get("later_flags", []), "env_backend"]
        config["learning_flags"] = list(dict.fromkeys([*config["learning_flags"], "env_backend"]))
    if config["format_version"] > 1:
        return
    settings["rebuild_envs"] = False  # it was on without being asked for
    if words := settings.get("env_kwargs"):
        was_ignored = "on ale-py" in protocol and "max-pooled" in protocol
        words = [word for word in words if not (was_ignored and word.startswith("frameskip="))]
        settings["env_kwargs"] = list(map(_with_plain_numbers, words))
    config["settings"] = credentials.hidden_settings(settings)
    config["protocol"] = credentials.hidden(protocol)


def _with_plain_numbers(word: str) -> str:
    """Such as 0.5 for 0.50, which was read as a number and is now asked about."""

    def plain(number: re.Match[str]) -> str:
        with suppress(ValueError, SyntaxError):
            if not PLAIN_NUMBER.fullmatch(number[0]):
                return repr(ast.literal_eval(number[0]))
        return number[0]

    is_text = word.partition("=")[2].startswith(("'", '"', "{"))
    return word if is_text else _NUMBER.sub(plain, word)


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
