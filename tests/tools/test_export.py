"""--export, by the real converter and ONNX Runtime. test_each_script.py exports each script."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import ROOT, edited_copy, run_script, without_sample
from trained import short_run
from user_envs import Lopsided

import ddpg
import frugalrl
from frugalrl import export


def test_a_flattened_observation_goes_in_as_its_parts():
    run = short_run(ddpg, "user_envs:Lopsided", "--no-structured-obs --total-timesteps 8")
    run_script(ddpg.__file__, "--evaluate run --export policy.onnx")
    obs, _ = Lopsided().reset(seed=5)
    parts = {
        "cells": obs["cells"],
        "pair.0": obs["pair"][0],
        "pair.1": obs["pair"][1],
        "switches": obs["switches"],
    }
    inputs = {name: np.array([part]) for name, part in parts.items()}
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, inputs)
    np.testing.assert_allclose(actions, frugalrl.load(run).act([obs]), atol=1e-4, rtol=0)


def test_what_cannot_be_exported_is_refused_and_writes_nothing(capsys, monkeypatch):
    def refusal(script, flags):
        with pytest.raises(SystemExit, match="2"):
            run_script(script, flags)
        assert not list(Path().glob("*.onnx"))
        return capsys.readouterr().err

    (stored,) = (ROOT / "tests/fixtures/release_1/runs").glob("dqn_atari__*")
    shutil.copytree(stored, "run")
    today, flags = ROOT / "dqn_atari.py", "--evaluate run --export a.onnx --trust-code"
    assert "needs --evaluate" in refusal(today, "--export a.onnx --total-timesteps 1")
    assert "ends in .onnx" in refusal(today, f"{flags} --export run/best_model.npz")
    assert "draws random numbers" in refusal(without_sample(today), flags)
    on_host = edited_copy(today, ("q_values)(model, obs)", "q_values)(model, np.array(obs))"))
    assert "no NumPy function" in refusal(on_host, flags)

    call = export.Greedy.__call__
    monkeypatch.setattr(export.Greedy, "__call__", lambda *given: [call(*given)[0] + 1])
    assert "actions differ from the script's by up to 1" in refusal(today, flags)
