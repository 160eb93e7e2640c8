"""Run folders with the returns that a test gives them."""

import csv
import json
import shlex
from pathlib import Path

from tensorboardX import RecordWriter
from tensorboardX.proto.event_pb2 import Event

import report
from frugalrl.report.group import by_task
from frugalrl.report.read import read_all


def write_run(path, returns=(1, 2), finished=True, script="a.py", source="", more=(), **settings):
    """Episodes of 10 steps and 1 second."""
    settings = {"env_id": "Task-v0", "seed": 1, "exp_name": None, "preset": None} | settings
    learning = [name for name in settings if name not in ("exp_name", "preset")]
    described = dict(format_version=1, script=script, settings=settings, learning_flags=learning)
    rows = [
        {"global_step": 10 * n, "wall_time": n, "charts/episodic_return": float(score)}
        for n, score in enumerate(returns, 1)
    ]
    (path := Path(path)).mkdir(parents=True)
    (path / "config.json").write_text(json.dumps(described))
    (path / script).write_text(source)
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in [*rows, *more]))
    if finished:
        seconds = {"updates": len(rows)}
        summary = dict(finished=True, global_step=10 * len(rows), steps_per_second=10)
        (path / "summary.json").write_text(json.dumps(summary | {"seconds": seconds}))
    return path


def write_events(path, returns, tag="rollout/ep_rew_mean"):
    """As Stable-Baselines3 does, with a point every 10 steps. Returns the file."""
    Path(path).mkdir(parents=True)
    writer = RecordWriter(str(file := Path(path, "events.out.tfevents.1")))
    for n, score in enumerate(returns, 1):
        summary = {"value": [{"tag": tag, "simple_value": score}]}
        writer.write(Event(wall_time=n, step=10 * n, summary=summary).SerializeToString())
    writer.close()
    return file


def tasks_in(folder="runs"):
    return by_task(read_all([Path(folder)])[0])[0]


def run_report(line, expect=0):
    assert report.main(shlex.split(line)) == expect
    with Path("report/results.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
