"""Follows docs/make-it-yours.md, with its own edits and commands."""

import csv
import shlex
import shutil
import subprocess
from pathlib import Path

from diffs import patched
from helpers import ROOT, column, rows, run_script, summary
from pages import blocks, commands, section

import sweep

PAGE = section("docs/make-it-yours.md", "Copy a script and change it")


def test_the_walk(monkeypatch):
    copying, *training = blocks(PAGE, "sh")
    Path("clone").mkdir()
    shutil.copy(ROOT / "ddpg.py", "clone")
    subprocess.run(["bash", "-ec", copying], cwd="clone", check=True)
    monkeypatch.chdir("mine")
    script = Path("my_ddpg.py")
    for diff in blocks(PAGE, "diff"):
        script.write_text(patched(script.read_text(), diff))
    Path("slide.py").write_text(*blocks(PAGE, "python"))

    # The shell only expands the commands. They run in this process, which has imported JAX already.
    echoing = 'python() { echo python "$@"; }\n' + "".join(training)
    *runs, (_, sweeping) = commands(subprocess.check_output(["bash", "-ec", echoing], text=True))
    for name, flags in runs:
        run_script(name, flags)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    assert sweep.main(["--eval-episodes=0", *shlex.split(sweeping)]) == 0  # it ranks by the curves

    run = "runs/first"
    assert (summary(run)["global_step"], summary(run)["finished"]) == (3000, True)
    assert [row["global_step"] for row in rows(run, "charts/restarts")] == [2000]
    assert 1 not in column(run, "losses/q_scale")
    assert len(column(run, "losses/q_scale")) == 2
    assert summary(run)["best_eval_return"] > -2
    assert 0 < column(run, "charts/action_size")[-1] < column(run, "charts/action_size")[0] < 1
    with Path("sweeps/penalty/report/results.csv").open(encoding="utf-8-sig") as file:
        scores = {float(row["action_penalty"]): float(row["score"]) for row in csv.DictReader(file)}
    assert scores[0.01] > -2 > -5 > scores[100]
