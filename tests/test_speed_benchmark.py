"""The benchmark reaches into the scripts, so an edit to them can break it. No speed is asserted."""

import json
import sys
from pathlib import Path

import against_release
import pytest
import speed
import time_to_score


def test_costs_add_up_on_a_cpu_and_overlap_elsewhere():
    assert speed.bound(600, 300, "cpu") == pytest.approx(200)
    assert speed.bound(600, 300, "gpu") == 300


def test_it_prints_a_row_and_writes_every_round(monkeypatch, capsys):
    flags = "--env-id Pendulum-v1 --hidden-sizes 4 --batch-size 4 --learning-starts 20"
    monkeypatch.setitem(speed.CASES, "tiny", speed.Case("ddpg", flags))
    pipeline = speed.Case("dqn_atari", "--env-id CartPole-v1 --mlp-sizes 4 --learning-starts 20")
    monkeypatch.setattr(speed, "PIPELINE", pipeline)
    speed.main(
        ["--cases", "tiny", "pipeline", "--rounds", "2", "--seconds", "0.2", "--out", "speed.json"]
    )
    report = json.loads(Path("speed.json").read_text())
    case = report["cases"]["tiny"]
    assert [len(case[key]) for key in ("script", "environments", "update", "bound")] == [2] * 4
    assert len(report["pipeline"]) == 2
    assert {"python", "jax", "envpool"} <= report["versions"].keys()
    assert {"processor", "cores", "device"} <= report["hardware"].keys()
    assert f"{sum(case['script']) / 2:,.0f}" in capsys.readouterr().out


def test_every_script_of_the_benchmark_is_measured_against_the_release_too():
    scripts = {speed.CASES[name].script for name in against_release.STEPS}
    assert scripts == {case.script for case in speed.CASES.values()}


def test_a_ratio_to_the_release_is_the_median_of_the_pairs_ratios():
    def pair(*speeds):
        return against_release.Pair(*(against_release.Result(x, 1, 1, "") for x in speeds))

    measured = {"sac": [pair(100, 200), pair(300, 100), pair(440, 400)]}
    table = against_release.figure_table(measured, "steps_per_second")
    row = [cell for column in table.columns for cell in column.cells]
    assert row == ["sac", "300", "200", "1.10", "0.50", "3.00"]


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
    ("cutoff", "cells"), [(10, "fast | 50 | 2.5x"), (2, "over 40 | over 2.0x")]
)
def test_the_time_to_a_score_is_set_against_the_faster_peers_median(
    cutoff, cells, monkeypatch, capsys
):
    seconds = {"ours": [10, 20, 90], "slow": [70, 1, 1], "fast": [50, 45, 500]}

    class Known:
        def results(self, task, who, seed, limit):
            needed = seconds[who][seed]
            return [time_to_score.Result(min(needed, limit), needed <= limit, 1, -needed)]

    task = time_to_score.Task("Task-v0", 1, "ours", ("slow", "fast"))
    monkeypatch.setitem(time_to_score.TASKS, "task", task)
    time_to_score.measure(Known(), "task", [0, 1, 2], cutoff, peer_seeds=3)
    assert cells in capsys.readouterr().out
