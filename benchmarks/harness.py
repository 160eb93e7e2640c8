"""What the benchmarks share: running a script as a user would, and saying on what machine."""

import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PONG = "PongNoFrameskip-v4"


def print_machine() -> None:
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "envpool")]
    python = f"Python {platform.python_version()}"
    print(f"{os.cpu_count()} {platform.machine()} cores", python, *versions, sep=", ", flush=True)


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


def read_rows(run_dir: Path, having: str) -> list[dict[str, Any]]:
    path = run_dir / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []  # complete lines only
    return [row for row in map(json.loads, lines) if having in row]


def run_script(name: str, run_dir: Path, flags: str) -> dict[str, Any]:
    """Returns the run's summary."""
    if start_script(name, run_dir, flags).wait():
        sys.exit(f"{name}.py {flags} failed")
    return read_summary(run_dir)


def script_speed(name: str, flags: str) -> float:
    """Steps a second while learning."""
    with tempfile.TemporaryDirectory() as folder:
        return run_script(name, Path(folder), f"{flags} --eval-interval 0")["steps_per_second"]


start_dqn = partial(start_script, "dqn_atari")
dqn_speed = partial(script_speed, "dqn_atari")
