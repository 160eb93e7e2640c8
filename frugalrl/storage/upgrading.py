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
from frugalrl.storage.fingerprints import long_fingerprint

# For a store of today, each store of then that holds a part of it, and how its names change.
_MOVES = {
    "rollout": [("actor", r"rollout/(.+)", r"columns/\1"), ("actor", r"row", r"row")],
    "actor": [("actor", r"(?!rollout/|row$|starts$).+", r"\g<0>")],
    "workers": [
        (r"worker-(\d+)", r".+", r"{}/\g<0>"),
        (r"density-(\d+)", r".+", r"{}/density/\g<0>"),
    ],
}
# The first release's scripts, by their fingerprints.
_FIRST_SCRIPTS = {
    "faab825f38b6d967e39dab34715d209b": "a3c_pseudocount.py",
    "858a699fbb818845f233613192604ffc": "ddpg.py",
    "8de40566af613429f666411a72143f6d": "dqn_atari.py",
    "361e260be0aa58b161e4cae1040d8412": "ppo_continuous.py",
    "34604c11b0a83cb012e46bf0de67c8d7": "sac.py",
    "2f805aa978dd91f4667c73d7e98e47bd": "sbeed.py",
    "27128ca289824f0de95d40fe52beadf3": "td3.py",
    "b10bde2f48e75e48f9d2b6cf63ae0e66": "dqn_atari.py",
    "5e36680994fcb546e85ca54b66a02960": "dqn_atari.py",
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


def is_of_first_release(script: Path) -> bool:
    return script.is_file() and b"evaluate_saved(" in script.read_bytes()


def script_that_runs(script: Path, home: Path) -> Path:
    """This one, or in the place of one of the first release, today's from that folder."""
    if not is_of_first_release(script):
        return script
    if name := _FIRST_SCRIPTS.get(long_fingerprint(script)):
        return home / name
    raise UsageError(
        f"{script} is an edited script of the first release, which no longer runs. Port it as "
        "CHANGELOG.md says, and use the ported one with --evaluate, or as the script= of `load`."
    )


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
def file_of(checkpoint: Checkpoint, store: str) -> Iterator[Path]:
    """The file that this store loads."""
    stores = checkpoint.manifest()["stores"]
    moved = _gather(checkpoint, store) if _has_moved(checkpoint, store) else {}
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
