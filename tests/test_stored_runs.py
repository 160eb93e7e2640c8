"""Run folders and copied scripts of earlier versions keep working. Never remake these fixtures."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import CATCH, ROOT, checkpoints, column, contents, parse, rows, summary, train

import dqn_atari
from frugalrl import Run, UsageError
from frugalrl.storage import trees

FLAGS = (
    f"{CATCH} --hidden-sizes 8 --buffer-size 300 --prioritized-replay --total-timesteps 480 "
    "--eval-interval 240 --eval-episodes 4"
)


def stored(name):
    return Path(shutil.copytree(ROOT / "tests/fixtures" / name, "run"))


def run_script(path, flags, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(path), *flags.split()])
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("name", ["format_1", "format_1_without_checkpoints"])
def test_the_best_model_plays_alike_in_todays_script_and_the_runs_own(name, capsys, monkeypatch):
    run, flags = stored(name), "--evaluate run --eval-episodes 30"
    dqn_atari.evaluate(parse(flags))
    today = json.loads(capsys.readouterr().out.splitlines()[-1])
    run_script(run / "dqn_atari.py", flags, monkeypatch)
    assert today == json.loads(capsys.readouterr().out.splitlines()[-1])
    assert today["lengths"] == [4] * 30


def test_format_1_opens_whole_and_resumes(monkeypatch):
    run, restore, opened = stored("format_1"), Run.restore, {}
    before, history = summary(run), (run / "metrics.jsonl").read_bytes()

    def watched_restore(run, state, **stores):
        state = restore(run, state, **stores)
        opened.update(digest=trees.digest(state), batch=stores["replay"].sample(20_000, beta=1))
        return state

    monkeypatch.setattr(Run, "restore", watched_restore)
    train(FLAGS)
    assert opened["digest"] == before["state_digest"]
    assert set(opened["batch"].indices) <= set(range(60, 360))
    assert len(set(opened["batch"].indices)) > 280
    assert np.ptp(opened["batch"].weights) > 0.5
    assert set(opened["batch"].obs.sum(axis=(1, 2, 3))) == {2 * 16 * 255}  # a ball and a paddle
    assert (summary(run)["updates"], summary(run)["finished"]) == (35, True)
    assert (run / "metrics.jsonl").read_bytes().startswith(history)
    assert len(column(run, "eval/episodic_return")) == 2


def test_format_1_resumes_in_its_own_script_from_its_older_checkpoint(monkeypatch):
    run = stored("format_1")
    run_script(run / "dqn_atari.py", f"{FLAGS} --run-dir run --resume-from 280", monkeypatch)
    assert [checkpoint.step for checkpoint in checkpoints(run)] == [480, 280, 360]
    assert len(rows(run, "charts/episodic_return")) == 8 * (35 // 4 + 25 // 4)


def test_a_run_without_checkpoints_is_left_as_it_is(capsys):
    before = contents(stored("format_1_without_checkpoints"))
    train(FLAGS)
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(UsageError, match="has no checkpoints"):
        train(f"{FLAGS} --total-timesteps 960")
    assert contents("run") == before | {Path("run/.lock"): b""}


def test_a_script_that_never_calls_restore_gets_a_new_folder_each_time(monkeypatch, capsys):
    script = stored("format_1_without_checkpoints") / "dqn_atari.py"
    run_script(script, f"{FLAGS} --dry-run", monkeypatch)
    assert not Path("runs").exists()
    for _ in range(2):
        run_script(script, FLAGS, monkeypatch)
    first, second = sorted(Path("runs").iterdir())
    assert second.name == f"{first.name}-2"
    assert summary(first)["state_digest"] == summary(second)["state_digest"]
    assert summary(first)["state_digest"] == summary(train(FLAGS, "today"))["state_digest"]
    with pytest.raises(SystemExit, match="2"):
        run_script(script, f"{FLAGS} --run-dir {first}", monkeypatch)
    assert "already holds" in capsys.readouterr().err
