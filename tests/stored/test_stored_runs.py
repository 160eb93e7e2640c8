"""Run folders of earlier versions keep working. Never remake these fixtures."""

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
    summary,
    train,
)

import frugalrl
from frugalrl import TrainingRun, UsageError, serialize

FLAGS = (
    f"{CATCH} --hidden-sizes 8 --buffer-size 300 --prioritized-replay --total-timesteps 480 "
    "--eval-interval 240 --eval-episodes 4"
)


def stored(name):
    return Path(shutil.copytree(ROOT / "tests/fixtures" / name, "run"))


@pytest.mark.parametrize("name", ["format_1", "format_1_without_checkpoints"])
def test_the_best_model_plays(name, capsys):
    evaluate(f"--evaluate {stored(name)} --eval-episodes 30 --trust-code")
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["lengths"] == [4] * 30
    assert frugalrl.load("run", trust_code=True).model


def test_format_1_opens_whole_and_resumes(monkeypatch):
    run, opened = stored("format_1"), {}
    load_state, load_store = TrainingRun.state, TrainingRun.store
    before, history = summary(run), (run / "metrics.jsonl").read_bytes()

    def watched_state(run, init_state):
        opened["digest"] = serialize.digest(state := load_state(run, init_state))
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


def test_format_1_resumes_from_its_older_checkpoint():
    run = stored("format_1")
    train(f"{FLAGS} --resume-from 280")
    assert [checkpoint.step for checkpoint in checkpoints(run)] == [480, 280, 360]
    assert len(rows(run, "charts/episodic_return")) == 8 * (35 // 4 + 25 // 4)


def test_a_run_without_checkpoints_is_left_as_it_is(capsys):
    before = contents(stored("format_1_without_checkpoints"))
    train(FLAGS)
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(UsageError, match="has no checkpoints"):
        train(f"{FLAGS} --total-timesteps 960")
    assert contents("run") == before | {Path("run/.lock"): b""}
