"""What the benchmarks share: running a script as a user would, and saying on what machine."""

import argparse
import hashlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PONG = "PongNoFrameskip-v4"
RETURN = "charts/episodic_return"


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """Its help keeps the lines of a docstring, which lists commands."""
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def print_machine() -> None:
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "envpool")]
    python = f"Python {platform.python_version()}"
    print(f"{os.cpu_count()} {platform.machine()} cores", python, *versions, sep=", ", flush=True)


def folder_of_this_code(out: Path) -> Path:
    """For runs that a repeated command goes on with. After an edit, it measures again."""
    files = [*ROOT.glob("*.py"), *ROOT.glob("frugalrl/**/*.py"), *ROOT.glob("benchmarks/*.py")]
    code = b"".join(file.read_bytes() for file in sorted(files))
    return out / hashlib.sha256(code).hexdigest()[:8]


def hash_of(commit: str) -> str:
    """A branch or HEAD may move between two runs, and a hash does not."""
    command = ["git", "rev-parse", "--verify", "--short", f"{commit}^{{commit}}"]
    found = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if found.returncode:
        sys.exit(f"git cannot read commit {commit} here.")
    return found.stdout.strip()


def copy_commit(commit: str, target: Path) -> None:
    command = ["git", "archive", hash_of(commit), "frugalrl", ":(glob)*.py"]
    archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True)
    target.mkdir()
    subprocess.run(["tar", "-x", "-C", target], input=archive.stdout, check=True)


def start_script(name: str, run_dir: Path, flags: str, **options: Any) -> subprocess.Popen[bytes]:
    """It runs in this folder, where it finds `synthetic_envs`."""
    command = [sys.executable, str(ROOT / f"{name}.py"), "--run-dir", str(run_dir.resolve())]
    options.setdefault("stdout", subprocess.DEVNULL)
    return subprocess.Popen([*command, *flags.split()], cwd=ROOT / "benchmarks", **options)


def wait_for(condition: Callable[..., object], process: subprocess.Popen[bytes]) -> None:
    while not condition():
        if process.poll() is not None:
            sys.exit(f"the run ended early, with status {process.returncode}")
        time.sleep(0.02)


def read_summary(run_dir: Path) -> dict[str, Any]:
    return json.loads((run_dir / "summary.json").read_text())


def new_rows(path: Path, position: int) -> tuple[list[dict[str, Any]], int]:
    """The whole lines after this position, and the position after them."""
    if not path.exists():
        return [], position
    with path.open("rb") as file:
        file.seek(position)
        lines = file.read().split(b"\n")[:-1]
    return list(map(json.loads, lines)), position + sum(len(line) + 1 for line in lines)


def read_rows(run_dir: Path, having: str) -> list[dict[str, Any]]:
    rows, _ = new_rows(run_dir / "metrics.jsonl", 0)
    return [row for row in rows if having in row]


def run_script(name: str, run_dir: Path, flags: str, **options: Any) -> dict[str, Any]:
    """Returns the run's summary."""
    if status := start_script(name, run_dir, flags, **options).wait():
        sys.exit(f"{name}.py {flags} ended with status {status}")
    return read_summary(run_dir)
