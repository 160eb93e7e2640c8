"""A run with no host environments, and one whose evaluation is the script's own."""

import json
from dataclasses import replace

import compiled_script
import numpy as np
import pytest
import tiny_script
from helpers import column, parse, run_script, summary, train, train_until

import frugalrl
from frugalrl import UsageError

FLAGS = "--eval-interval 20 --eval-episodes 3"


def test_a_compiled_loop_is_counted_logged_evaluated_and_resumed_exactly(capsys):
    whole = train(FLAGS, "whole", compiled_script)
    assert (summary(whole)["global_step"], summary(whole)["updates"]) == (60, 60)
    assert len(column(whole, "charts/episodic_return")) == 60
    errors = 3 * 0.9 ** np.array([20, 40, 60])
    assert column(whole, "eval/episodic_return") == pytest.approx(-(errors**2), abs=0.005)

    train_until(30, FLAGS, "stopped", compiled_script)
    assert (
        summary(train(FLAGS, "stopped", compiled_script))["state_digest"]
        == summary(whole)["state_digest"]
    )
    assert summary("stopped")["updates"] == 60

    run_script(compiled_script.__file__, "--evaluate whole --eval-episodes 2")
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert result["returns"] == pytest.approx([summary(whole)["best_eval_return"]] * 2)
    agent = frugalrl.load("whole")
    for obs in (np.array([[0.0], [1.0]]), [np.zeros(1), np.ones(1)]):
        assert agent.act(obs) == pytest.approx([3, 4], abs=0.02)


def test_what_needs_environments_says_so_and_a_dry_run_does_not(capsys):
    with pytest.raises(UsageError, match="--capture-video"):
        train("--capture-video", script=compiled_script)
    args = parse("--run-dir run", compiled_script)
    with (
        pytest.raises(UsageError, match="make_envs"),
        frugalrl.open_run(args, compiled_script.ALGORITHM) as run,
    ):
        run.actors(lambda *_: {}, lambda *_: None)
    train("--dry-run", script=compiled_script)
    assert "Memory plan" in capsys.readouterr().out


def test_a_script_with_environments_may_evaluate_by_itself_or_not_at_all(monkeypatch):
    own = replace(tiny_script.ALGORITHM, evaluate=lambda args, model, key: [model["steps"], 0])
    monkeypatch.setattr(tiny_script, "ALGORITHM", own)
    assert column(train(FLAGS, "own", tiny_script), "eval/episodic_return") == [10, 15]
    monkeypatch.setattr(tiny_script, "ALGORITHM", replace(own, evaluate=None, policy=None))
    assert column(run := train(FLAGS, "none", tiny_script), "eval/episodic_return") == []
    assert (run / "best_model.npz").exists()
