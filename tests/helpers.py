import json
import os
import runpy
import shlex
import signal
import struct
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest

import dqn_atari
import frugalrl
from frugalrl import TrainingRun
from frugalrl.algorithm import Policy
from frugalrl.checkpoint import Checkpoints
from frugalrl.command_line import read_args
from frugalrl.evaluate import evaluate_saved_model, run_episodes
from frugalrl.model_file import Notes

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
PACE = "--batch-size 32 --train-frequency 8"
TINY = f"--mlp-sizes 16 --learning-starts 64 --eval-episodes 2 {PACE}"
CATCH = (
    "--env-id tiny_envs:Catch-v0 --conv-channels 8 --conv-kernels 4 --conv-strides 4 "
    f"--hidden-sizes 64 --learning-starts 200 {PACE}"
)


def parse(flags="", script=dqn_atari):
    return read_args(script.Args, script.PRESETS, shlex.split(flags))


def train(flags, run_dir="run", script=dqn_atari):
    script.train(parse(f"{flags} --run-dir {run_dir}", script))
    return Path(run_dir)


def evaluate(flags, script=dqn_atari):
    evaluate_saved_model(script.ALGORITHM, parse(flags, script))


def play_episodes(envs, act, model, count, seed):
    """As an evaluation does, with `act(model, obs, key)` for a policy."""
    algorithm = SimpleNamespace(policy=lambda args, *given: act(*given), init_carry=None)
    return run_episodes(envs, Policy(algorithm, None), model, Notes({}), count, seed)


@contextmanager
def stopped_at(step):
    """What trains in this block gets a SIGTERM in the round that reaches `step`."""
    add_steps = TrainingRun._add_steps

    def add_then_signal(training, *steps):
        add_steps(training, *steps)
        if training.step >= step:
            signal.raise_signal(signal.SIGTERM)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(TrainingRun, "_add_steps", add_then_signal)
        yield


def train_until(step, flags, run_dir="run", script=dqn_atari):
    with stopped_at(step):
        train(flags, run_dir, script)
    return Path(run_dir)


def run_script(path, flags):
    """As its command would, but in this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [str(path), *shlex.split(flags)])
        runpy.run_path(str(path), run_name="__main__")


def run_main(script, flags):
    """Like `run_script`, for an imported script, whose traces this process may already have."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [script.__file__, *shlex.split(flags)])
        frugalrl.main(script.Args, script.PRESETS, script.train, algorithm=script.ALGORITHM)


def edited_copy(source, *edits, name="mine.py"):
    """A copy of a script, in which the first text of each pair has become the second."""
    text = Path(source).read_text()
    for before, after in edits:
        assert text.count(before) == 1, before
        text = text.replace(before, after)
    Path(name).write_text(text)
    return Path(name).resolve()


def without_sample(script):
    """A copy whose policy acts only as in an evaluation."""
    plain = (
        "_policy = policy\npolicy = lambda args, model, obs, key: _policy(args, model, obs, key)\n"
    )
    return edited_copy(script, ("ALGORITHM = ", f"{plain}ALGORITHM = "), name="plain.py")


def spy_on_update(monkeypatch, spy, script=dqn_atari):
    """Call `spy(batch, result)` at each update."""
    update = script.update

    def spying(args, state, batch, *rest):
        result = update(args, state, batch, *rest)
        spy(batch, result)
        return result

    monkeypatch.setattr(script, "update", spying)


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def start(flags, program=(str(ROOT / "dqn_atari.py"),), **options):
    """The script in a process of its own."""
    env = os.environ | ENVIRONMENT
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


def checkpoints(run_dir):
    """Newest first."""
    return Checkpoints(Path(run_dir) / "checkpoints").kept()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def wandb_records(path):
    """An offline run's log: a 7-byte header, then LevelDB blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pending = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (room := -position % 32768) < 7:
            position += room
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(pending)
            pending = b""


def wandb_rows(log):
    history = [record.history.item for record in wandb_records(log) if record.HasField("history")]
    sent = [{i.key or "/".join(i.nested_key): json.loads(i.value_json) for i in h} for h in history]
    return [{k: v for k, v in row.items() if k[0] != "_"} for row in sent if "wall_time" in row]
