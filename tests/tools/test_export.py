"""--export, by the real converter and ONNX Runtime."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import ROOT, edited_copy, run_script, without_sample
from trained import CASES, each_case, env_of, masks_of, run_of

import frugalrl
from frugalrl import export


def value_of(name, obs, info, agent):
    if name == "action_mask":
        return np.hstack(info[name])
    if name == "camera" and agent.obs[name].ndim == 5:
        return agent.obs[name][-1]  # the file takes frames that are resized and stacked
    for key in name.split(".") if name != "observation" else []:
        obs = obs[int(key) if key.isdecimal() else key]
    return obs


@each_case
def test_the_file_acts_as_the_loaded_agent(case, capsys):
    run = run_of(case)
    run_script(CASES[case][0].__file__, "--evaluate run --export out/policy.onnx")
    assert "Wrote out/policy.onnx" in capsys.readouterr().out
    session, agent = onnxruntime.InferenceSession("out/policy.onnx"), frugalrl.load(run)
    names = {each.name for each in session.get_inputs()}
    assert ("carry" in names) == (case == "ppo")
    memory = {"carry": np.full((3, 2, 8), 9, np.float32)} if case == "ppo" else {}

    env, all_actions = env_of(case), []
    obs, info = env.reset(seed=5)
    for step in range(25):
        (wanted,) = agent.act([obs], masks_of(info), sample=False)
        inputs = {
            name: np.array([value_of(name, obs, info, agent)] * 3)
            for name in names - {"carry", "episode_start"}
        }
        starts = {"episode_start": np.full(3, step % 10 == 0)} if memory else {}
        actions, *carries = session.run(None, inputs | memory | starts)
        assert (actions.dtype, actions.shape[1:]) == (wanted.dtype, wanted.shape)
        np.testing.assert_allclose(actions, [wanted] * 3, atol=1e-4, rtol=0)
        if memory:
            (memory["carry"],) = carries
            np.testing.assert_allclose(memory["carry"][:1], agent.carry, atol=1e-4, rtol=0)
        all_actions.append(wanted)
        obs, _, is_over, _, info = env.step(wanted)
        if is_over:
            obs, info = env.reset()
            agent.reset()
    assert len(np.unique(all_actions, axis=0)) > 1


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
