import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import av
import numpy as np

import dqn_atari
from frugalrl.cli import read_args

ROOT = Path(__file__).resolve().parent.parent
TINY = "--mlp-sizes 16 --learning-starts 64 --eval-episodes 2"
CATCH = (
    "--env-id tiny_envs:Catch-v0 --conv-channels 8 --conv-kernels 4 --conv-strides 4 "
    "--hidden-sizes 64 --learning-starts 200"
)


def parse(flags=""):
    return read_args(dqn_atari.Args, dqn_atari.PRESETS, shlex.split(flags))


def train(flags, run_dir="run"):
    dqn_atari.train(parse(f"{flags} --run-dir {run_dir}"))
    return Path(run_dir)


def start(flags, program=(str(ROOT / "dqn_atari.py"),), **options):
    """The script in a process of its own."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": env} | options
    return subprocess.Popen([sys.executable, *program, *shlex.split(flags)], text=True, **options)


def command(flags, expect=0, **options):
    process = start(flags, **options)
    stdout, stderr = process.communicate(timeout=300)
    assert process.returncode == expect, stderr
    return stdout, stderr


def rows(run_dir, having):
    lines = (Path(run_dir) / "metrics.jsonl").read_text().splitlines()
    return [row for row in map(json.loads, lines) if having in row]


def column(run_dir, name):
    return [row[name] for row in rows(run_dir, name)]


def summary(run_dir):
    return json.loads((Path(run_dir) / "summary.json").read_text())


def video_frames(path):
    with av.open(str(path)) as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
