"""--init-from: a new run that starts from another's weights and normalisers."""

from pathlib import Path

import numpy as np
import pytest
from helpers import checkpoints, summary, train, train_until
from trained import CASES, SMALL, each_case, run_of, short_run

import dqn_atari
import ppo_continuous
import sac
from frugalrl import TrainingRun, UsageError, serialize


def saved(run):
    return serialize.read_arrays(checkpoints(run)[0].path / "state.npz")


@pytest.fixture
def first_states(monkeypatch):
    """Of each run, as its loop first sees it."""
    states, at_an_iteration = {}, TrainingRun._evaluate_if_due

    def watched(training):
        states.setdefault(training._folder.path.name, dict(serialize.named_arrays(training._state)))
        return at_an_iteration(training)

    monkeypatch.setattr(TrainingRun, "_evaluate_if_due", watched)
    return states


@each_case
def test_weights_and_normalisers_are_taken_and_the_rest_starts_anew(case, first_states, capsys):
    source, (script, env, flags) = saved(run_of(case)), CASES[case]
    short_run(script, f"user_envs:{env}", f"{flags} --init-from run/ --seed 2", "new")
    assert "did not fit" not in capsys.readouterr().out
    first = first_states["new"]
    learned = [name for name in first if "params" in name and "opt_state" not in name]
    for name in learned + [name for name in first if name.startswith("model/")]:
        np.testing.assert_array_equal(first[name], source[name], name)
    assert any(not np.array_equal(first_states["run"][name], source[name]) for name in learned)
    for name in first:
        if "opt_state" in name or name == "updates":
            np.testing.assert_array_equal(first[name], first_states["run"][name], name)


def test_on_another_task_it_names_what_does_not_fit(first_states, capsys):
    source = saved(short_run(ppo_continuous, "Pendulum-v1", "--hidden-sizes 16 16"))
    flags = "--hidden-sizes 16 16 --init-from run"
    short_run(ppo_continuous, "MountainCarContinuous-v0", flags, "new")
    out, first = capsys.readouterr().out, first_states["new"]
    layer = "model/params/params/Dense_{}/kernel".format
    assert f"{layer(0)}: (3, 16) there, (2, 16) here" in out
    assert "model/obs_moments/count: goes with model/obs_moments/mean" in out
    np.testing.assert_array_equal(first[layer(1)], source[layer(1)])
    assert first["model/obs_moments/count"] == 0 < source["model/obs_moments/count"]
    assert first["model/bounds"].tolist() == [[-1], [1]]

    for flags, message in {
        "--init-from run --hidden-sizes 7": "none of its weights fit",
        "--init-from run --hidden-sizes 7 --dry-run": "none of its weights fit",
        "--init-from nowhere": "--init-from nowhere: not a run's folder",
        "--init-from run/config.json": "cannot read run/config.json",
    }.items():
        with pytest.raises(UsageError, match=message):
            short_run(ppo_continuous, "Pendulum-v1", flags, "refused")
    assert not Path("refused").exists()


def test_a_model_file_fills_the_target_network_and_its_pixel_statistics_stay(first_states):
    model = serialize.read_arrays(run_of("dqn") / "best_model.npz")
    flags = f"{CASES['dqn'][2]} --init-from run/best_model.npz --seed 2"
    last = saved(short_run(dqn_atari, "user_envs:MaskedPicture", flags, "new"))
    target = first_states["new"]["target_params/params/Conv_0/kernel"]
    np.testing.assert_array_equal(target, model["params/params/Conv_0/kernel"])
    np.testing.assert_array_equal(last["model/pixel_mean/camera"], model["pixel_mean/camera"])


def test_a_resume_needs_its_source_no_more():
    short_run(sac, "Pendulum-v1")
    flags = f"--env-id Pendulum-v1 {SMALL[sac]} --total-timesteps 128 --eval-episodes 0"
    straight = train(f"{flags} --init-from run", "straight", sac)
    train_until(96, f"{flags} --init-from run", "stopped", sac)
    fresh = summary(Path("run").rename("gone"))["state_digest"]
    resumed = summary(train("", "stopped", sac))["state_digest"]
    assert resumed == summary(straight)["state_digest"] != fresh
