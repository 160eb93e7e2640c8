"""Follows docs/make-it-yours.md, with its own edits and commands."""

import csv
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from diffs import patched
from helpers import ROOT, column, rows, summary

PAGE = (ROOT / "docs/make-it-yours.md").read_text("utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.S)


def shell(commands, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(["bash", "-ec", commands], cwd=folder, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_the_walk():
    copying, *training = blocks("sh")
    Path("clone").mkdir()
    shutil.copy(ROOT / "ddpg.py", "clone")
    shell(copying, "clone")
    script = Path("mine/my_ddpg.py")
    for diff in blocks("diff"):
        script.write_text(patched(script.read_text(), diff))
    Path("mine/slide.py").write_text(*blocks("python"))
    shell("".join(training), "mine")

    run = "mine/runs/first"
    assert (summary(run)["global_step"], summary(run)["finished"]) == (3000, True)
    assert [row["global_step"] for row in rows(run, "charts/restarts")] == [2000]
    assert 1 not in column(run, "losses/q_scale")
    assert len(column(run, "losses/q_scale")) == 2
    assert summary(run)["best_eval_return"] > -2
    assert 0 < column(run, "charts/action_size")[-1] < column(run, "charts/action_size")[0] < 1
    with Path("mine/sweeps/penalty/report/results.csv").open(encoding="utf-8-sig") as file:
        scores = {float(row["action_penalty"]): float(row["score"]) for row in csv.DictReader(file)}
    assert scores[0.01] > -2 > -5 > scores[100]
