"""The benchmark reaches into the scripts, so an edit to them can break it. No speed is asserted."""

import json
from pathlib import Path

import against_release
import pytest
import speed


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


def test_every_case_of_a_released_script_is_measured_against_the_release_too():
    released = {name for name, case in speed.CASES.items() if case.script != "ppo"}
    assert against_release.STEPS.keys() == released


def test_a_ratio_to_the_release_is_the_median_of_the_pairs_ratios():
    def pair(*speeds):
        return against_release.Pair(*(against_release.Result(x, 1, 1, "", []) for x in speeds))

    measured = {"sac": [pair(100, 200), pair(300, 100), pair(440, 400)]}
    table = against_release.figure_table(measured, "steps_per_second")
    row = [cell for column in table.columns for cell in column.cells]
    assert row == ["sac", "300", "200", "1.10", "0.50", "3.00"]
