"""What the benchmarks share: running a script as a user would, and saying on what machine."""

import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PONG = "PongNoFrameskip-v4"


def print_machine() -> None:
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "envpool")]
    python = f"Python {platform.python_version()}"
    print(f"{os.cpu_count()} {platform.machine()} cores", python, *versions, sep=", ", flush=True)


def start_dqn(run_dir: Path, flags: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, str(ROOT / "dqn_atari.py"), "--run-dir", str(run_dir)]
    return subprocess.Popen([*command, *flags.split()], stdout=subprocess.DEVNULL)


def read_rows(run_dir: Path, having: str) -> list[dict[str, Any]]:
    path = run_dir / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []  # complete lines only
    return [row for row in map(json.loads, lines) if having in row]


def dqn_speed(flags: str) -> float:
    """Steps a second while learning."""
    with tempfile.TemporaryDirectory() as folder:
        if start_dqn(Path(folder), f"{flags} --eval-interval 0").wait():
            sys.exit(f"dqn_atari.py {flags} failed")
        return json.loads((Path(folder) / "summary.json").read_text())["steps_per_second"]
