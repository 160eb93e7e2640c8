"""A run's folder: its name, and the files that describe the run."""

import hashlib
import importlib.metadata
import inspect
import itertools
import json
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax

from frugalrl.errors import UsageError
from frugalrl.flags import RunArgs, learning_settings

FORMAT_VERSION = 1
BEST_MODEL = "best_model.npz"
FINAL_MODEL = "final_model.npz"
_LIBRARIES = ["frugalrl", "jax", "flax", "optax", "numpy", "envpool", "gymnasium", "ale-py", "lz4"]


def script_of(args: RunArgs) -> Path:
    return Path(inspect.getfile(type(args))).resolve()


def experiment_name(args: RunArgs) -> str:
    return args.exp_name or script_of(args).stem


def create(args: RunArgs) -> Path:
    """Make the run's folder. An earlier run is never written over."""
    try:
        if args.run_dir is None:
            return _create_numbered(Path("runs") / _default_name(args))
        path = Path(args.run_dir).expanduser()
        for name in ("config.json", "metrics.jsonl", script_of(args).name):
            if (path / name).exists():
                raise UsageError(f"--run-dir {path} already holds {name}. Choose another folder.")
        path.mkdir(parents=True, exist_ok=True)
        return path
    except OSError as error:
        raise UsageError(f"--run-dir: cannot make the run's folder: {error}") from error


def describe(path: Path, args: RunArgs, protocol: str) -> None:
    """Write config.json and a copy of the script."""
    script = script_of(args)
    shutil.copyfile(script, path / script.name)
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):  # a clone that is not installed
            versions[library] = importlib.metadata.version(library)
    learning = learning_settings(args)
    config = {
        "format_version": FORMAT_VERSION,
        "script": script.name,
        "settings": vars(args),
        "learning_flags": list(learning),
        "protocol": protocol,
        "device": jax.devices()[0].device_kind,
        "versions": versions,
        "git_commit": _git_commit(script.parent),
    }
    write_json(path / "config.json", config)


def locate_model(evaluated: str) -> tuple[Path, Path]:
    """The run folder and the model file that `--evaluate` means."""
    path = Path(evaluated).expanduser()
    return (path.parent, path) if path.is_file() else (path, path / BEST_MODEL)


def read_learning_settings(path: Path) -> dict[str, Any]:
    try:
        config = json.loads((path / "config.json").read_bytes())
        if config["format_version"] > FORMAT_VERSION:
            raise UsageError(f"--evaluate {path}: that run was made by a newer FrugalRL")
        settings = {name: config["settings"][name] for name in config["learning_flags"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"--evaluate {path}: not a run's folder, as it has no readable config.json ({error})"
        ) from error
    return {name: tuple(v) if isinstance(v, list) else v for name, v in settings.items()}


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, moved into place afterwards, so that no reader sees half a file."""
    partial = path.with_name(f".partial-{path.name}")
    yield partial
    partial.replace(path)


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2, default=str) + "\n", encoding="utf-8")


def _default_name(args: RunArgs) -> str:
    settings = json.dumps(learning_settings(args), sort_keys=True, default=str)
    digest = hashlib.sha256(settings.encode() + script_of(args).read_bytes()).hexdigest()[:8]
    name = f"{experiment_name(args)}__{args.env_id}__{args.seed}__{digest}"
    return re.sub(r"[^\w.-]", "-", name)


def _create_numbered(base: Path) -> Path:
    base.parent.mkdir(exist_ok=True)
    path, numbers = base, itertools.count(2)
    while True:
        try:
            path.mkdir()
            return path
        except FileExistsError:
            path = base.with_name(f"{base.name}-{next(numbers)}")


def _git_commit(directory: Path) -> str | None:
    if shutil.which("git") is None:
        return None
    command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    return result.stdout.strip() or None
