"""Run folders and copied scripts of earlier versions keep working. Never remake these fixtures."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CATCH,
    ROOT,
    checkpoints,
    column,
    contents,
    evaluate,
    rows,
    run_script,
    summary,
    train,
)

from frugalrl import TrainingRun, UsageError
from frugalrl.storage import trees

FLAGS = (
    f"{CATCH} --hidden-sizes 8 --buffer-size 300 --prioritized-replay --total-timesteps 480 "
    "--eval-interval 240 --eval-episodes 4"
)


def stored(name):
    return Path(shutil.copytree(ROOT / "tests/fixtures" / name, "run"))


@pytest.mark.parametrize("name", ["format_1", "format_1_without_checkpoints"])
def test_the_best_model_plays_alike_in_todays_script_and_the_runs_own(name, capsys):
    run, flags = stored(name), "--evaluate run --eval-episodes 30 --trust-code"
    evaluate(flags)
    today = json.loads(capsys.readouterr().out.splitlines()[-1])
    run_script(run / "dqn_atari.py", flags)
    assert today == json.loads(capsys.readouterr().out.splitlines()[-1])
    assert today["lengths"] == [4] * 30


def test_format_1_opens_whole_and_resumes(monkeypatch):
    run, opened = stored("format_1"), {}
    load_state, load_store = TrainingRun.state, TrainingRun.store
    before, history = summary(run), (run / "metrics.jsonl").read_bytes()

    def watched_state(run, init_state):
        opened["digest"] = trees.digest(state := load_state(run, init_state))
        return state

    def watched_store(run, name, store):
        load_store(run, name, store)
        if name == "replay":
            opened["batch"] = store.sample(20_000, beta=1)
        return store

    monkeypatch.setattr(TrainingRun, "state", watched_state)
    monkeypatch.setattr(TrainingRun, "store", watched_store)
    train(FLAGS)
    assert opened["digest"] == before["state_digest"]
    assert set(opened["batch"].indices) <= set(range(60, 360))
    assert len(set(opened["batch"].indices)) > 280
    assert np.ptp(opened["batch"].weights) > 0.5
    assert set(opened["batch"].obs.sum(axis=(1, 2, 3))) == {2 * 16 * 255}  # a ball and a paddle
    assert (summary(run)["updates"], summary(run)["finished"]) == (35, True)
    assert (run / "metrics.jsonl").read_bytes().startswith(history)
    assert len(column(run, "eval/episodic_return")) == 2


def test_format_1_resumes_in_its_own_script_from_its_older_checkpoint():
    run = stored("format_1")
    run_script(run / "dqn_atari.py", f"{FLAGS} --run-dir run --resume-from 280")
    assert [checkpoint.step for checkpoint in checkpoints(run)] == [480, 280, 360]
    assert len(rows(run, "charts/episodic_return")) == 8 * (35 // 4 + 25 // 4)


def test_a_run_without_checkpoints_is_left_as_it_is(capsys):
    before = contents(stored("format_1_without_checkpoints"))
    train(FLAGS)
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(UsageError, match="has no checkpoints"):
        train(f"{FLAGS} --total-timesteps 960")
    assert contents("run") == before | {Path("run/.lock"): b""}


def test_a_script_that_never_calls_restore_gets_a_new_folder_each_time(capsys):
    script = stored("format_1_without_checkpoints") / "dqn_atari.py"
    run_script(script, f"{FLAGS} --dry-run")
    assert not Path("runs").exists()
    for _ in range(2):
        run_script(script, FLAGS)
    first, second = sorted(Path("runs").iterdir())
    assert second.name == f"{first.name}-2"
    assert summary(first)["state_digest"] == summary(second)["state_digest"]
    # Today's DQN first samples a round later; test_release.py holds it to the released one.
    run_script(
        ROOT / "tests/fixtures/release_1/scripts/dqn_atari.py", f"{FLAGS} --run-dir released"
    )
    assert summary(first)["state_digest"] == summary("released")["state_digest"]
    with pytest.raises(SystemExit, match="2"):
        run_script(script, f"{FLAGS} --run-dir {first}")
    assert "already holds" in capsys.readouterr().err
