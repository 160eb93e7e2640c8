"""--init-from: a new run that starts from another's weights and normalisers."""

from pathlib import Path

import numpy as np
import pytest
from helpers import summary, train, train_until
from trained import SMALL, run_of, saved_state, short_run, train_case
from watching import first_state

import ddpg
import ppo_continuous
from frugalrl import UsageError, serialize


def test_on_another_task_it_names_what_does_not_fit(capsys):
    source = saved_state(short_run(ppo_continuous, "Pendulum-v1", "--hidden-sizes 16 16"))
    flags = "--hidden-sizes 16 16 --init-from run"
    with first_state() as first:
        short_run(ppo_continuous, "MountainCarContinuous-v0", flags, "new")
    out = capsys.readouterr().out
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


def test_a_model_file_fills_the_target_network_and_its_pixel_statistics_stay():
    model = serialize.read_arrays(run_of("dqn") / "best_model.npz")
    with first_state() as first:
        flags = "--init-from run/best_model.npz --seed 2 --no-dim-still-pixels"
        last = saved_state(train_case("dqn", flags, "new"))
    target = first["target_params/params/Conv_0/kernel"]
    np.testing.assert_array_equal(target, model["params/params/Conv_0/kernel"])
    np.testing.assert_array_equal(last["model/pixel_mean/camera"], model["pixel_mean/camera"])


def test_still_pixels_are_dimmed_only_if_they_were_in_the_source():
    atari = "--env-id PongNoFrameskip-v4 --preset laptop --total-timesteps 8 --eval-episodes 0"
    source = train(f"{atari} --no-dim-still-pixels")
    new = train(f"{atari} --init-from run", "new")
    assert saved_state(new).keys() == saved_state(source).keys()


def test_a_resume_needs_its_source_no_more():
    short_run(ddpg, "Pendulum-v1")
    flags = f"--env-id Pendulum-v1 {SMALL[ddpg]} --total-timesteps 128 --eval-episodes 0"
    straight = train(f"{flags} --init-from run", "straight", ddpg)
    train_until(96, f"{flags} --init-from run", "stopped", ddpg)
    fresh = summary(Path("run").rename("gone"))["state_digest"]
    resumed = summary(train("", "stopped", ddpg))["state_digest"]
    assert resumed == summary(straight)["state_digest"] != fresh
