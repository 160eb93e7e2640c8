"""config.json: what a run was started with, and whether a command asks for the same run."""

import dataclasses
import importlib.metadata
import inspect
import json
import platform
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from frugalrl import flags
from frugalrl.errors import UsageError
from frugalrl.flags import RunArgs, flag, spelled
from frugalrl.storage import files

FORMAT_VERSION = 1
NAME = "config.json"
_LIBRARIES = ["frugalrl", "jax", "flax", "optax", "numpy", "envpool", "gymnasium", "ale-py", "lz4"]

Config = dict[str, Any]


def script_of(args: RunArgs) -> Path:
    return Path(inspect.getfile(type(args))).resolve()


def experiment_name(args: RunArgs) -> str:
    return args.exp_name or script_of(args).stem


def write(run_dir: Path, args: RunArgs, protocol: str, earlier: Config | None) -> Config:
    script = script_of(args)
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):  # a clone that is not installed
            versions[library] = importlib.metadata.version(library)
    config = {
        "format_version": FORMAT_VERSION,
        "script": script.name,
        **origin(script),
        "settings": vars(args),
        "learning_flags": list(flags.learning_settings(args)),
        "protocol": protocol,
        "device": jax.devices()[0].device_kind,
        "versions": versions,
        "wandb_id": (earlier or {}).get("wandb_id"),
    }
    files.write_json(run_dir / NAME, config)
    return config


def origin(script: Path) -> Config:
    return {"script_folder": str(script.parent), "git_commit": _git_commit(script.parent)}


def read(run_dir: Path, named_by: str) -> Config:
    """`named_by` is the flag to blame if this is no run's folder."""
    try:
        config = json.loads((run_dir / NAME).read_bytes())
        if config["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{named_by} {run_dir}: that run was made by a newer FrugalRL")
        learning_settings(config)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{named_by} {run_dir}: not a run's folder, as it has no readable {NAME} of FrugalRL's "
            f"({type(error).__name__}: {error})"
        ) from error
    return config


def learning_settings(config: Config) -> dict[str, Any]:
    settings = {name: config["settings"][name] for name in config["learning_flags"]}
    return {name: tuple(v) if isinstance(v, list) else v for name, v in settings.items()}


def differences(config: Config, args: RunArgs) -> list[str]:
    """What keeps these flags from continuing that run. More steps do not."""
    theirs, ours = _as_stored(learning_settings(config)), _as_stored(flags.learning_settings(args))
    if foreign := theirs.keys() - ours.keys():
        return [f"{config['script']} made it, with {flag(min(foreign))}, which this script lacks"]
    # A flag that the script has gained since counts as having had its default.
    defaults = _as_stored({field.name: field.default for field in dataclasses.fields(args)})
    theirs = defaults | theirs
    theirs["total_timesteps"] = max(theirs["total_timesteps"], ours["total_timesteps"])
    return [
        f"{flag(name)} is {spelled(theirs[name])} there, not {spelled(value)}"
        for name, value in ours.items()
        if value != theirs[name]
    ]


def _as_stored(settings: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(settings, default=str))


def _git_commit(directory: Path) -> str | None:
    if shutil.which("git") is None:
        return None
    command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    return result.stdout.strip() or None
