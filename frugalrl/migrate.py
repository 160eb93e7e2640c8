"""All that knows of earlier releases: their config.json, their scripts and their checkpoints.

What they stored is brought to today's form as it is opened, and no file is ever changed. Only
replay.py reads its own older files, as it must work alone. A new flag says with `Formerly` what
value older runs had in effect.
"""

from __future__ import annotations

import ast
import functools
import inspect
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

from frugalrl import credentials
from frugalrl.args import PLAIN_NUMBER
from frugalrl.errors import UsageError
from frugalrl.fingerprint import fingerprint, long_fingerprint

if TYPE_CHECKING:
    from frugalrl.checkpoint import Checkpoint

# For each of today's stores, the old stores that hold its parts, and how their names change.
_MOVES = {
    "rollout": [("actor", r"rollout/(.+)", r"columns/\1"), ("actor", r"row", r"row")],
    "actor": [("actor", r"(?!rollout/|row$|starts$).+", r"\g<0>")],
    "workers": [
        (r"worker-(\d+)", r".+", r"{}/\g<0>"),
        (r"density-(\d+)", r".+", r"{}/density/\g<0>"),
    ],
}
# The scripts of the first release, aec0ea7, by their fingerprints.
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
# Those of the last release, 19cf89a.
RELEASED_SCRIPTS = {
    "482e9f76874fe31a2fc3c72b93c2eebd",  # a3c_pseudocount.py
    "993f123e31ae569fb4385dba0be4936c",  # ddpg.py
    "76dbcd65d9e187ca59b095e45b474731",  # dqn_atari.py
    "61e08ca70742801a100e69ed480fafb7",  # ppo.py
    "569eb3e99aec237130a12513007d9add",  # ppo_continuous.py
    "7aae6e51e2cfd9d159e0eccf4f27fe12",  # rainbow_atari.py
    "fffa97aec1649bfa563df3e890219336",  # sac.py
    "eb7ff49f3a3de9dc71b65d7c61eb4fcd",  # sbeed.py
    "20a9d8bb633776babbda9bf1425707c5",  # td3.py
    "0f0afb37b6e3b40ba0390bdea958e85f",  # td7.py
}
_VARIANT = re.compile(r"(Pendulum-v1|Humanoid(Standup)?-v4) on envpool;")
_NUMBER = re.compile(r"(?<=[=\[(,\s])[-+]?[\d.][\w.]*(?=$|[\])\s,])")


# config.json


def upgrade_config(config: dict[str, Any], run_dir: Path) -> None:
    """In place, so that today's flags mean the task that the run began on."""
    settings, protocol = config["settings"], config.get("protocol", "")
    if _VARIANT.match(protocol) and settings.get("env_backend", "auto") == "auto":
        settings["env_backend"] = "envpool"  # whose own form of these tasks was the default
        config["later_flags"] = [*config.get("later_flags", []), "env_backend"]
        config["learning_flags"] = list(dict.fromkeys([*config["learning_flags"], "env_backend"]))
    if config["format_version"] > 1:
        return
    modules = {place: run_dir / "imported_code" / place for place in config.get("modules", [])}
    code = {"": run_dir / config["script"], **modules}
    config["first_code"] = {name: fingerprint(file) for name, file in code.items()}
    settings["rebuild_envs"] = False  # it was on without being asked for
    if words := settings.get("env_kwargs"):
        was_ignored = "on ale-py" in protocol and "max-pooled" in protocol
        words = [word for word in words if not (was_ignored and word.startswith("frameskip="))]
        settings["env_kwargs"] = list(map(_with_plain_numbers, words))
    config["settings"] = credentials.hidden_settings(settings)
    config["protocol"] = credentials.hidden(protocol)


def _with_plain_numbers(word: str) -> str:
    """Such as 0.5 for 0.50, which was read as a number and is now refused as ambiguous."""

    def plain(number: re.Match[str]) -> str:
        with suppress(ValueError, SyntaxError):
            if not PLAIN_NUMBER.fullmatch(number[0]):
                return repr(ast.literal_eval(number[0]))
        return number[0]

    is_text = word.partition("=")[2].startswith(("'", '"', "{"))
    return word if is_text else _NUMBER.sub(plain, word)


def lasting_entries(config: dict[str, Any]) -> dict[str, Any]:
    """For the config.json of a run that goes on. Its models of format 1 do not note their code."""
    return {"first_code": config["first_code"]} if "first_code" in config else {}


def code_of_format_1_models(config: dict[str, Any]) -> dict[str, str] | None:
    return config.get("first_code")


def lists_modules(config: dict[str, Any]) -> bool:
    """The first release kept only the script."""
    return "modules" in config


def is_another_task(other_values: dict[str, Any]) -> bool:
    """Whether a run with these values began on envpool's variant of the task of that name."""
    return "env_backend" in other_values


def is_from_before_signing(config: dict[str, Any]) -> bool:
    return config["format_version"] == 1


def was_written_here(run_dir: Path, config: dict[str, Any], paths: list[Path]) -> bool:
    """Whether this user's files last changed as the run last started, which its log's name tells.

    The system sets that time of a file when it is copied or unpacked, and nobody can choose it.
    The first of the paths is config.json.
    """
    with suppress(OSError, ValueError):
        names = (re.fullmatch(r"events\.out\.tfevents\.(\d+\.\d+)", x) for x in os.listdir(run_dir))
        started = max(float(name[1]) for name in names if name)
        found = [path.stat() for path in paths]
        latest = started + (60 if config.get("wandb_id") else 0.1)  # wandb's id comes later
        are_as_left = all(x.st_uid == os.getuid() and x.st_ctime <= latest for x in found)
        return are_as_left and found[0].st_ctime > started - 60
    return False


# Scripts


def refuse_old_replay_py(store: Any) -> None:
    """The `Replay` of 19cf89a inherited half of its methods from modules that are gone."""
    if [kind.__name__ for kind in type(store).__mro__[-3:-1]] == ["Replay", "Plumbing"]:
        raise UsageError(
            f"{inspect.getfile(type(store).__mro__[-3])} is a copy of the last release's "
            "replay.py, which no longer works in a run. Delete it, or repeat your edits in a copy "
            "of today's. Stored replays load as before."
        )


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


# Checkpoints. In format 1, each object was a flat list of arrays. PPO's rollout was a part of its
# actor, and A3C's density models were apart from their workers.


def load_flat_object(name: str, owner: Any, saved: Any, like: Callable[[Any, Any], Any]) -> None:
    """`like(present, array)` gives an array as the kind of value that is there now."""

    def child(parent: Any, key: str) -> Any:
        return parent[int(key)] if isinstance(parent, list) else getattr(parent, key)

    for place in saved:
        *parents, field = place.split("/")
        try:
            parent = functools.reduce(child, parents, owner)
            present = getattr(parent, field)
        except (AttributeError, IndexError) as error:
            raise ValueError(f"{name} has no place for the saved {place}") from error
        setattr(parent, field, saved[place] if present is None else like(present, saved[place]))


@contextmanager
def file_of_store(checkpoint: Checkpoint, store: str) -> Iterator[Path]:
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
