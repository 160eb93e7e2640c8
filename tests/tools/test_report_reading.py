"""What a report makes of damaged logs, short runs and other libraries' folders."""

from pathlib import Path

import pytest
from made_up_runs import run_report, tasks_in, write_events, write_run

from frugalrl import UsageError
from frugalrl.report import stats
from frugalrl.report.read import read_all

pytestmark = pytest.mark.usefixtures("without_figures")

ROW = b'{"global_step": 15, "wall_time": 1, "charts/episodic_return": %s}'


@pytest.mark.parametrize(
    "line",
    [b'{"global_st', b"\0\0\xff", b"[1]", b"7", b'{"charts/episodic_return": 9}']
    + [ROW % value for value in (b"null", b"NaN", b'"9"', b"[9]")],
)
def test_a_bad_line_of_metrics_is_left_out_and_named(line):
    null = {"global_step": 30, "wall_time": 3, "losses/entropy": None}
    log = write_run("runs/a", [1, 2, 3], more=[null]) / "metrics.jsonl"
    log.write_bytes(log.read_bytes().replace(b"\n", b"\n" + line + b"\n", 1))
    (run,), problems, (note,) = read_all([Path("runs")])
    assert (run.curve[:, 0].tolist(), problems) == ([10, 20, 30], [])
    assert note.endswith("runs/a/metrics.jsonl: line 2")


@pytest.mark.parametrize("place", [0, 5, 9, -5, -1], ids=["length", "huge", "sum", "value", "end"])
def test_a_damaged_tensorboard_record_is_left_out_and_named(place):
    file = write_events("runs/CartPole-v1/PPO_1", [1, 2, 3])
    size = len(content := bytearray(file.read_bytes())) // 3
    content[size + place % size] ^= 0x10
    file.write_bytes(content + content[:20])  # and a last one that is being written
    (run,), _, notes = read_all([Path("runs")])
    assert run.curve[:, [0, 2]].tolist() == [[10, 1], [30, 3]]
    assert notes[0].endswith(f"tfevents.1: the record at byte {size}")


@pytest.mark.parametrize("tail", [lambda record: record[:-1] + b"?", lambda _: bytes(40)])
def test_damage_at_the_end_of_tensorboards_file_is_named_too(tail):
    file = write_events("runs/CartPole-v1/PPO_1", [1, 2, 3])
    size = 2 * len(content := file.read_bytes()) // 3
    file.write_bytes(content[:size] + tail(content[size:]))
    (run,), _, notes = read_all([Path("runs")])
    assert run.curve[:, 0].tolist() == [10, 20]
    assert notes[0].endswith(f"the record at byte {size}")


@pytest.mark.parametrize("place", ["tb", "results-v2", "Task-v0_after_Acrobot-v1", "MyTask-v0"])
def test_the_task_of_a_baseline_is_asked_for_and_never_guessed(place):
    write_run("runs/ours")
    write_events(f"runs/{place}/PPO_1", [5])
    runs, (problem,), _ = read_all([Path("runs")])
    assert len(runs) == 1
    assert f"Add --baseline-task runs/{place}/PPO_1 ENV_ID" in problem


def test_the_task_of_a_baseline_is_the_users_or_its_monitors_or_its_folders():
    for name in ("told/A_1", "Acrobot-v1/B_1", "Acrobot-v1/C_1"):
        write_events(f"runs/{name}", [5])
    Path("runs/Acrobot-v1/B_1/0.monitor.csv").write_text('#{"env_id": "Maze-v0"}\nr,l,t\n')
    runs, _, notes = read_all([Path("runs")], {Path("runs/told").resolve(): "Mine"})
    tasks = {run.config["script"]: run.config["settings"]["env_id"] for run in runs}
    assert tasks == {"SB3 A": "Mine", "SB3 B": "Maze-v0", "SB3 C": "Acrobot-v1"}
    assert notes == ["runs/Acrobot-v1/C_1 counts as a run on Acrobot-v1, which its path names."]
    assert run_report("runs/told --baseline-task runs Mine")[0]["env_id"] == "Mine"
    with pytest.raises(UsageError, match=r"--baseline-task: .*Mine is not a folder"):
        run_report("runs --baseline-task Mine runs")


def test_the_curve_of_a_short_run_ends_where_its_policy_is():
    write_run("runs/pendulum", [-1200] * 50 + [-168] * 25, env_id="A")
    # Short episodes at first and long ones at last, so most are of the first few steps.
    steps = [*range(10, 3010, 10), *range(3500, 10_001, 500)]
    rows = [
        {"global_step": step, "wall_time": 1, "charts/episodic_return": 500 if step > 3000 else 10}
        for step in steps
    ]
    write_run("runs/cartpole", [], more=rows, env_id="B")
    assert [stats.rank(task).standings[0].scores for task in tasks_in()] == [[-168], [500]]


def test_beside_a_curve_that_came_smoothed_ours_get_the_same_window():
    write_run("runs/ours", [0] * 30 + [8] * 10)
    write_events("runs/Task-v0/PPO_1", [3])
    ranked = stats.rank(tasks_in()[0])
    assert [standing.scores for standing in ranked.standings] == [[3], [2]]
    assert ranked.basis.endswith("last 100 training episodes")
