"""Whole runs on environments as users write them. Chance scores 5 on most, and the best play 10."""

import json
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from helpers import (
    checkpoints,
    column,
    evaluate,
    parse,
    spy_on_update,
    summary,
    train,
    train_until,
)
from made_to_order import make

import a3c_pseudocount as a3c
import ddpg
import dqn_atari as dqn
import sac
import td3
from frugalrl import UsageError
from frugalrl.errors import explanation

SMALL = {
    dqn: (
        "--mlp-sizes 32 --hidden-sizes 32 --conv-channels 4 8 --conv-kernels 4 3 "
        "--conv-strides 4 2 --learning-starts 200 --exploration-steps 1000 --learning-rate 3e-3 "
        "--gamma 0 --n-step 1 --batch-size 32 --train-frequency 8 --end-e 0.005"
    ),
    a3c: (
        "--hidden-sizes 32 --bonus-beta 0 --gamma 0 --learning-rate 5e-3 --num-workers 1 "
        "--num-envs 8 --num-steps 5"
    ),
    **dict.fromkeys(
        [ddpg, td3, sac], "--hidden-sizes --num-envs 8 --batch-size 8 --learning-starts 64"
    ),
}
ENOUGH = {dqn: "--total-timesteps 2000", a3c: "--total-timesteps 6000"}  # to learn
LINEAR = "--mlp-sizes --no-dueling"  # for DQN, where it need not learn


def each(*scripts):
    return pytest.mark.parametrize("script", scripts, ids=lambda script: script.__name__)


def flags_for(script, env, more=""):
    return f"--env-id user_envs:{env} {SMALL[script]} --total-timesteps 320 {more}"


def score(run):
    return column(run, "eval/episodic_return")[-1]


@pytest.mark.parametrize(
    ("script", "env"), [(dqn, "LastRow"), (dqn, "TwoChoices"), (a3c, "TwoChoices")]
)
def test_learns(script, env):
    assert score(train(flags_for(script, env, ENOUGH[script]), script=script)) >= 9


@each(dqn, a3c)
def test_masks_hold_from_the_warm_up_to_a_resume_and_an_evaluation(script, capsys):
    """The environment raises on an illegal action. The stop is in mid-episode."""
    flags = flags_for(script, "Masked", ENOUGH[script])
    train_until(1000, flags, script=script)
    assert score(train(flags, script=script)) >= 9
    evaluate("--evaluate run", script)
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["mean"] >= 9


def test_a_picture_and_a_vector_are_learned_together_and_the_picture_stays_small(monkeypatch):
    types = set()
    spy_on_update(monkeypatch, lambda batch, _: types.add(batch.obs["camera"].dtype))
    run = train(flags_for(dqn, "PictureAndVector", "--total-timesteps 2000 --frame-size 32"))
    assert score(run) >= 9
    assert types == {np.dtype(np.uint8)}
    assert column(run, "replay/bytes")[-1] / column(run, "replay/size")[-1] < 200  # of 3,072


def test_a3c_pays_its_bonus_for_the_picture_of_a_dict_and_resumes_with_its_histories():
    flags = flags_for(a3c, "PictureAndVector", "--bonus-beta 0.1 --log-interval 80")
    train_until(120, flags, script=a3c)
    assert min(column(train(flags, script=a3c), "charts/bonus")) > 0


@pytest.mark.parametrize("shape", [(30, 16), (85, 45, 3), (7, 7, 20)])
@pytest.mark.parametrize(
    ("script", "preset"), [(dqn, "cleanrl"), (dqn, "laptop"), (a3c, "itsukara")]
)
def test_every_input_reaches_the_output(script, preset, shape):
    """With positive weights and inputs, no ReLU hides a path."""
    flags = "--bonus-beta 0" if script is a3c else "--no-layer-norm"
    args = parse(f"--preset {preset} {flags}", script)
    with make(spaces.Box(0, 1, shape), structured=True) as envs:
        spec = envs.describe()
    shapes = jax.eval_shape(lambda: script.init_state(args, spec).model)
    params = jax.tree.map(lambda x: np.full(x.shape, 0.1, np.float32), shapes.params)
    inputs = spec.layout.inputs
    output = jax.jit(jax.grad(lambda x: shapes.network.apply(params, inputs(x))[0].sum()))
    assert (output(spec.first_obs) > 0).all()
    assert params["params"]["Conv_0"]["kernel"].shape[2] == (*shape, 1)[2]


def test_the_place_of_the_channels_is_printed_and_can_be_set(capsys):
    train(flags_for(dqn, "PictureAndVector", "--channels first --dry-run"))
    said = " ".join(capsys.readouterr().out.split())
    assert "camera: a 64x64x3 uint8 image, 64 channels first" in said


@pytest.mark.parametrize(
    ("script", "env"), [(dqn, "MixedInfo"), (dqn, "ScalarObs"), (ddpg, "ArrayReward")]
)
def test_trains(script, env):
    flags = flags_for(script, env, LINEAR * (script is dqn))
    assert summary(train(flags, script=script))["updates"] > 0


def test_neither_the_global_generators_nor_processes_change_a_run():
    variants = ["", "", "--env-processes 2", "--seed 2"]
    flags = flags_for(dqn, "BothRandoms", LINEAR)
    runs = [train(f"{flags} {more}").rename(str(n)) for n, more in enumerate(variants)]
    first, again, in_processes, other_seed = (summary(run)["state_digest"] for run in runs)
    assert first == again == in_processes != other_seed


def test_the_minigrid_package_trains_and_its_text_is_left_out(capsys):
    flags = "--env-id minigrid:MiniGrid-Empty-5x5-v0 --hidden-sizes --eval-episodes 1"
    assert summary(train(flags_for(dqn, "Sign", flags)))["updates"] > 0
    said = " ".join(capsys.readouterr().out.split())
    assert "image: a 7x7x3 uint8 grid" in said and "mission is text, and is left out" in said


def test_arguments_and_wrappers_reach_training_and_evaluations_and_info_is_logged(capsys):
    more = "--env-kwargs size=2.5 is_success=true --log-info size --env-wrappers user_envs:plus_one"
    run = train(flags_for(dqn, "Settable", f"{LINEAR} {more}"))
    assert set(column(run, "info/size")) == {2.5}
    assert set(column(run, "charts/success")) == set(column(run, "eval/success")) == {1}
    assert min(column(run, "charts/episodic_return")) >= 10 <= score(run)
    evaluate(f"--evaluate {run}")
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert result["success"] == 1 and min(result["returns"]) >= 10


@each(dqn, a3c)
def test_an_environment_that_opens_once_keeps_its_work(script, capsys):
    flags = flags_for(script, "OpensOnce", "--num-envs 1")
    with pytest.raises(RuntimeError, match="already in use") as raised:
        train(flags, script=script)
    assert "--eval-episodes 0" in " ".join(raised.value.__notes__)
    assert checkpoints("run")[0].step == 320
    assert summary(train(f"{flags} --eval-episodes 0", script=script))["finished"]
    evaluate("--evaluate run --eval-episodes 1", script)
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["lengths"] == [10]


@each(dqn, a3c)
def test_an_infinite_observation_is_blamed_and_the_run_can_go_on(script):
    flags = flags_for(script, "GoesInfinite", "--total-timesteps 2000")
    Path("broken").touch()
    with pytest.raises(FloatingPointError, match=r"environment user_envs:GoesInfinite.*infinite"):
        train(flags, script=script)
    assert 1500 < checkpoints("run")[0].step < 1600
    Path("broken").unlink()
    assert summary(train(flags, script=script))["finished"]


def test_a_worker_that_dies_ends_the_run_with_its_cause_and_a_checkpoint():
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(RuntimeError) as raised:
        train(flags_for(dqn, "Fragile", f"{LINEAR} --env-kwargs deed=die --env-processes 2"))
    assert "killed by SIGKILL" in explanation(raised.value)
    assert checkpoints("run")[0].step >= 16
    assert set(psutil.Process().children(recursive=True)) <= before


def test_the_advice_for_a_slow_simulator_names_processes(capsys):
    train(flags_for(dqn, "Sleepy", f"{LINEAR} --total-timesteps 280 --eval-episodes 0"))
    assert "a larger --env-processes" in " ".join(capsys.readouterr().out.split())


def test_hindsight_learns_a_sparse_reward():
    more = "--her --total-timesteps 2000 --hidden-sizes 32 32 --batch-size 64 --gamma 0.8"
    more += " --learning-rate 5e-3"
    run = train(flags_for(sac, "SparseReach", f"{more} --eval-episodes 40"), script=sac)
    assert np.mean(column(run, "charts/success")[:40]) < 0.3
    assert column(run, "eval/success")[-1] >= 0.8


@each(ddpg, td3, sac)
def test_hindsight_gives_new_goals_and_is_refused_without_any(script, monkeypatch):
    with pytest.raises(UsageError, match="achieved_goal and desired_goal"):
        train(flags_for(script, "ArrayReward", "--her"), script=script)
    assert not Path("run").exists()
    rewards = []
    spy_on_update(monkeypatch, lambda batch, _: rewards.extend(batch.rewards), script)
    train(flags_for(script, "Reach", "--her --n-step 1"), script=script)
    assert np.mean(np.equal(rewards, 0)) > 0.1  # the goal is where that very step ended
