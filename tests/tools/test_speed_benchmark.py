"""The benchmark reaches into the scripts, so an edit to them can break it. No speed is asserted."""

import json
import subprocess
import sys
from pathlib import Path

import against_commit
import gpu
import harness
import psutil
import pytest
import steps_per_second
import time_to_score
from harness import ROOT


def test_costs_add_up_on_a_cpu_and_overlap_elsewhere():
    assert steps_per_second.bound(600, 300, "cpu") == pytest.approx(200)
    assert steps_per_second.bound(600, 300, "gpu") == 300


@pytest.mark.slow
def test_it_prints_a_row_and_writes_every_trial(monkeypatch, capsys):
    flags = "--env-id Pendulum-v1 --hidden-sizes 4 --batch-size 4 --learning-starts 20"
    monkeypatch.setitem(steps_per_second.CASES, "tiny", steps_per_second.Case("ddpg", flags))
    steps_per_second.main(
        ["--cases", "tiny", "--trials", "2", "--seconds", "0.2", "--out", "speed.json"]
    )
    report = json.loads(Path("speed.json").read_text())
    case = report["cases"]["tiny"]
    assert [len(case[key]) for key in ("script", "environments", "update", "bound")] == [2] * 4
    assert {"python", "jax", "envpool"} <= report["versions"].keys()
    assert {"processor", "cores", "device"} <= report["hardware"].keys()
    assert f"{sum(case['script']) / 2:,.0f}" in capsys.readouterr().out


@pytest.mark.parametrize("benchmark", [steps_per_second, against_commit])
def test_every_script_has_a_case(benchmark):
    """But for the compiled loop, which has many_seeds.py."""
    scripts = {path.stem for path in ROOT.glob("*.py") if "frugalrl.open_run(" in path.read_text()}
    assert {case.script for case in benchmark.CASES.values()} == scripts


def test_runs_in_turns_keep_their_ratio_while_the_machine_slows_down():
    turns = []

    class Run:
        def __init__(self, start_up, steps_a_turn):
            self.start_up, self.steps_a_turn = start_up, steps_a_turn
            self.step, self.seconds, self.losses_at, self.has_ended = 0, 0, {}, False

        def take_turn(self):
            turns.append(self)
            self.seconds += 1
            if self.seconds > self.start_up:
                self.step += self.steps_a_turn / (1 + len(turns) / 100)
                self.losses_at[self.step] = self.seconds
            self.has_ended = self.step >= 10_000

    runs = [Run(start_up=5, steps_a_turn=300), Run(start_up=40, steps_a_turn=200)]
    against_commit.run_in_turns(runs)
    fast, slow = map(against_commit.speed, runs)
    assert fast / slow == pytest.approx(1.5, rel=0.02)
    assert turns[:10] == runs * 5


def test_a_run_that_fails_leaves_no_stopped_process_behind():
    programs = {
        "today": "import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(60)",
        "other": "import os, sys, time\n"
        "while not (os.path.exists('../today/pid') and os.path.getsize('../today/pid')):\n"
        "    time.sleep(0.01)\n"
        "sys.exit('no luck')",
    }
    for name, program in programs.items():
        Path(name).mkdir()
        Path(name, "script.py").write_text(program)
    codes, case = (
        [Path(name).resolve() for name in programs],
        against_commit.Case("script", "", 1, 1),
    )
    with pytest.raises(SystemExit, match="no luck"), against_commit.new_runs(codes, case) as runs:
        against_commit.run_in_turns(runs)
    assert not psutil.pid_exists(int(Path("today/pid").read_text()))


def test_a_goal_is_reached_by_the_mean_of_20_episodes_and_a_slow_run_is_cut_off():
    program = (
        "import json, time; file = open('run/metrics.jsonl', 'w', buffering=1)\n"
        "for n in range(40): print(json.dumps({'global_step': n, 'charts/episodic_return': n}), "
        "file=file)\ntime.sleep(60)"
    )
    results = time_to_score.watch([sys.executable, "-c", program], Path(), [0, 20, 30], limit=2)
    assert [result[1:] for result in results] == [
        (True, 19, 9.5),
        (True, 30, 20.5),
        (False, 39, 29.5),
    ]


@pytest.mark.parametrize(
    ("cutoff", "cells"), [(10, "fast | 50.0 | 2.5x"), (2, "over 40.0 | over 2.0x")]
)
def test_the_time_to_a_score_is_set_against_the_faster_peers_median(cutoff, cells, capsys):
    seconds = {"ours": [10, 20, 90], "slow": [70, 1, 1], "fast": [50, 45, 500]}

    class Known:
        def results(self, task, who, seed, limit):
            needed = seconds[who][seed]
            return [time_to_score.Result(min(needed, limit), needed <= limit, 1, -needed)]

    task = time_to_score.Task("Task-v0", 1, "ours", ("slow", "fast"))
    time_to_score.measure(Known(), "task", task, [0, 1, 2], cutoff, peer_seeds=3)
    assert cells in capsys.readouterr().out


def test_a_commit_is_compared_by_its_median_and_its_slowest_seed(capsys):
    seconds = {"ours": [10, 20, 90], "abc": [60, 135, 30]}

    class Known:
        def results(self, task, who, seed, limit):
            needed = seconds[who][seed]
            return [None, time_to_score.Result(needed, needed < 100, 1_000, 0)]

    time_to_score.compare(Known(), "task", time_to_score.Task("", 1, "ours", ()), [0, 1, 2], "abc")
    shown = capsys.readouterr().out
    assert "| 1 | 1,000 | 20 | 1,000 | over 135 |" in shown
    assert "Median: 3.00x. Slowest: 1.50x." in shown


@pytest.mark.parametrize("edited", ["ppo.py", "frugalrl/envs/make.py", "benchmarks/peers.py"])
def test_a_finished_run_counts_again_until_the_code_changes(edited, monkeypatch):
    monkeypatch.setattr(harness, "ROOT", Path("code"))
    source = Path("code", edited)
    source.parent.mkdir(parents=True)
    source.write_text("gamma = 0.97")
    times = iter([10, 20])
    monkeypatch.setattr(
        time_to_score, "watch", lambda *_: [time_to_score.Result(next(times), True, 1, 0)]
    )

    def seconds():
        runs = time_to_score.Runs(Path("out"), sys.executable, are_warm=False)
        task = time_to_score.TASKS["CartPole"]
        return runs.results(task, task.command, seed=1, limit=60)[0].seconds

    assert [seconds(), seconds()] == [10, 10]
    source.write_text("gamma = 0.99")
    assert seconds() == 20


def test_a_race_against_a_branch_is_run_again_when_the_branch_moves(monkeypatch):
    monkeypatch.setattr(harness, "ROOT", Path.cwd())
    rivals = []
    monkeypatch.setattr(time_to_score, "compare", lambda *given: rivals.append(given[-1]))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init"], check=True)
    race = ["--tasks", "Pong", "--commit", "HEAD"]
    for message in ("first", "second"):
        subprocess.run(
            [*git, "commit", "--allow-empty", "--no-gpg-sign", "-m", message], check=True
        )
        time_to_score.main(race)
        time_to_score.main(race)
    assert rivals[0] == rivals[1] != rivals[2] == rivals[3]
    with pytest.raises(SystemExit, match="git cannot read commit mian"):
        time_to_score.main(["--commit", "mian"])


def test_the_check_of_a_gpu_has_every_script():
    scripts = {path.stem for path in ROOT.glob("*.py") if "frugalrl.main(" in path.read_text()}
    assert gpu.SCRIPTS.keys() == scripts


def test_that_check_goes_on_past_a_failure_and_a_hang_and_keeps_their_output(monkeypatch):
    monkeypatch.setattr(gpu, "COMMAND_SECONDS", 2)

    def running(program):
        return lambda host: host.python("-uc", program) or "fine"

    checks = {
        "fails": running("1 / 0"),
        "hangs": running("print(6 * 7); __import__('time').sleep(60)"),
        "works": running("pass"),
    }
    assert not gpu.run_checks(checks, gpu.Host(Path(), None), Path("gpu.txt"))
    text = Path("gpu.txt").read_text()
    assert [line.split()[0] for line in text.splitlines()[:3]] == ["FAILED", "FAILED", "ok"]
    assert "ZeroDivisionError" in text and "\n42\n" in text
