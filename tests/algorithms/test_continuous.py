"""Whole runs of PPO, DDPG, TD3 and SAC, on tasks with known answers."""

import json

import jax
import numpy as np
import pytest
from helpers import (
    column,
    evaluate,
    rows,
    spy_on_update,
    summary,
    train,
    train_until,
    video_frames,
)
from jax.flatten_util import ravel_pytree
from test_actor_critic_maths import SPEC

import ddpg
import dqn_atari
import frugalrl
import ppo_continuous as ppo
import sac
import td3
from frugalrl import UsageError, make_envs
from frugalrl.envs.base import Envs
from replay import Replay

OFF_POLICY = [ddpg, td3, sac]
SMALL = {
    ppo: "--num-envs 8 --batch-size 128 --minibatch-size 32 --learning-rate 3e-3",
    **dict.fromkeys(
        OFF_POLICY, "--num-envs 8 --batch-size 32 --learning-starts 128 --learning-rate 1e-2"
    ),
}
LINEAR = "--hidden-sizes --eval-episodes 0"  # for runs that need not learn


def each(*scripts):
    return pytest.mark.parametrize("script", scripts, ids=lambda script: script.__name__)


def flags_for(script, env, more):
    return f"--env-id tiny_envs:{env}-v0 {SMALL[script]} --hidden-sizes 32 --eval-episodes 8 {more}"


@pytest.mark.parametrize(
    "script", [td3, *(pytest.param(x, marks=pytest.mark.slow) for x in (ddpg, sac))]
)
def test_learns_to_aim_within_uneven_bounds(script, monkeypatch):
    actions, step = [], Envs.step
    monkeypatch.setattr(Envs, "step", lambda envs, a: actions.extend(np.array(a)) or step(envs, a))
    run = train(flags_for(script, "Aim", "--total-timesteps 1200"), script=script)
    assert np.mean(column(run, "charts/episodic_return")[:128]) < -0.7
    assert column(run, "eval/episodic_return")[-1] > -0.05  # the middle scores -0.3
    np.testing.assert_allclose(np.min(actions, axis=0) / [1, 20], [0, -0.25], atol=0.03)
    np.testing.assert_allclose(np.max(actions, axis=0) / [1, 20], [1, 0.75], atol=0.03)


@each(*OFF_POLICY)
def test_a_time_limit_is_not_death(script):
    more = "--gamma 0.9 --n-step 3 --tau 0.2 --total-timesteps 1200 --log-interval 200"
    more += " --hidden-sizes 8 --eval-episodes 0"
    more += " --no-autotune --alpha 1e-6" * (script is sac)
    run = train(flags_for(script, "ContinuousConst", more), script=script)
    assert column(run, "losses/qf1_values")[-1] == pytest.approx(10, rel=0.03)


PPO_ON_CONST = flags_for(
    ppo,
    "ContinuousConst",
    "--gamma 0.9 --no-normalize-rewards --no-normalize-obs --total-timesteps 8000",
)


def test_a_time_limit_is_not_death_for_ppo():
    model = frugalrl.load(train(PPO_ON_CONST, script=ppo)).model
    assert model.outputs(np.ones((1, 1), np.float32))[2] == pytest.approx([10], rel=0.03)


def test_ppo_advantages_do_not_cross_a_restart(monkeypatch):
    flags, starts = f"{PPO_ON_CONST} --rebuild-seconds 0", []
    train_until(24, flags, script=ppo)
    spy_on_update(monkeypatch, lambda rollout, _: starts.extend(rollout.starts[:, 0]), ppo)
    train_until(128, flags, script=ppo)
    assert np.flatnonzero(starts).tolist() == [0, 3, 13]


def batches_on_counter(script, more, monkeypatch):
    """Those of a run whose observations count its episodes, and their three steps."""
    batches = []
    spy_on_update(
        monkeypatch, lambda batch, _: batches.append(jax.tree.map(np.array, batch)), script
    )
    train(flags_for(script, "ContinuousCounter", f"{LINEAR} {more}"), script=script)
    return batches


def test_no_ppo_update_joins_two_episodes_and_a_loose_kl_limit_ends_none_early(monkeypatch):
    rollouts = batches_on_counter(ppo, "--total-timesteps 384 --target-kl 1e3", monkeypatch)
    assert column("run", "charts/episodic_length") == [3] * 128
    assert column("run", "charts/epochs") == [10]
    assert len(rollouts) == 3
    for rollout in rollouts:
        assert (rollout.next_obs - rollout.obs).reshape(-1, 3).tolist() == [[0, 0, 1]] * 128
        assert np.array_equal(rollout.terminated, rollout.next_obs[..., 2] == 3)
        assert np.array_equal(rollout.starts, rollout.obs[..., 2] == 0)


def test_a_tight_kl_limit_ends_ppo_updates_early():
    flags = flags_for(ppo, "Aim", f"{LINEAR} --total-timesteps 128 --target-kl 1e-9")
    assert column(train(flags, script=ppo), "charts/epochs") == [1]


@pytest.mark.parametrize(("script", "num_envs"), [(ddpg, 100), (td3, 4), (sac, 1)])
def test_updates_a_step_stay_as_set_and_none_joins_two_episodes(script, num_envs, monkeypatch):
    more = f"--num-envs {num_envs} --total-timesteps 600 --learning-starts 88 --n-step 1"
    batches = batches_on_counter(script, f"{more} --updates-per-step 0.25", monkeypatch)
    assert summary("run")["updates"] == 16 * len(batches) == (600 - 88) / 4
    assert column("run", "charts/episodic_length") == [3] * 200
    for batch in batches:
        assert (batch.next_obs - batch.obs).tolist() == [[0, 0, 1]] * len(batch.obs)
        assert np.array_equal(batch.discounts == 0, batch.next_obs[:, 2] == 3)


@pytest.mark.parametrize(
    ("script", "per_call"), [(dqn_atari, 1), (dqn_atari, 16), (ddpg, 16), (td3, 16), (sac, 16)]
)
def test_importance_weights_do_not_depend_on_the_updates_in_a_call(script, per_call, monkeypatch):
    """Priorities are 1 and 100 in turns, so one row in 101 is a rare one, whose weight is 1.

    Any other row weighs 0.01 if one of the 7 beside it is rare, and else 1. The mean is 0.934.
    Normalised over all 128 rows of a call, it would be 0.294.
    """

    def set_in_turns(replay, indices, errors):
        stored = np.arange(len(replay))
        replay.update_priorities(stored, np.where(stored % 2, 100, 1))

    weights = []
    monkeypatch.setattr(Replay, "defer_priorities", set_in_turns)
    spy_on_update(monkeypatch, lambda batch, _: weights.extend(batch.weights), script)
    own = "--env-id tiny_envs:ContinuousConst-v0 --hidden-sizes"
    if script is dqn_atari:
        own = "--env-id tiny_envs:Const-v0 --mlp-sizes --train-frequency 1"
    train(
        f"{own} --prioritized-replay --priority-alpha 1 --priority-beta 1 --batch-size 8 "
        "--num-envs 8 --learning-starts 400 --total-timesteps 1040 --eval-interval 0 "
        f"--updates-per-call {per_call}",
        script=script,
    )
    assert np.reshape(weights, (-1, 8)).max(axis=1).tolist() == [1] * 640
    assert np.unique(weights) == pytest.approx([0.01, 1])
    assert np.mean(weights) == pytest.approx(0.934, abs=0.03)


@each(*SMALL)
def test_a_seed_decides_the_first_weights(script):
    def weights(seed):
        state = script.init_state(script.Args(hidden_sizes=(), seed=seed), SPEC)
        return ravel_pytree(state.model.params)[0].tolist()

    assert weights(1) == weights(1) != weights(2)


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (
            ppo,
            "--env-id Pendulum-v0 --preset chainerrl --bound-mean --batch-size 64 --capture-video",
        ),
        (ppo, "--env-id Hopper-v4 --preset cleanrl --num-steps 64"),
        (ddpg, "--env-id CheetahRun-v1 --preset cleanrl --learning-starts 96"),
        (td3, "--env-id BipedalWalker-v3 --preset cleanrl --learning-starts 96 --num-envs 2"),
        (sac, "--env-id tiny_envs:GridAim-v0 --preset cleanrl --learning-starts 96"),
    ],
    ids=["classic", "mujoco", "dm_control", "box2d", "own"],
)
@pytest.mark.slow
def test_presets_train_and_evaluate_on_each_family(script, flags, capsys):
    more = "--hidden-sizes --total-timesteps 128 --max-episode-steps 20 --eval-episodes 2"
    run = train(f"{flags} {more}", script=script)
    assert any(name.startswith("losses/") for name in rows(run, "charts/SPS")[-1])
    evaluate(f"--evaluate {run} --eval-episodes 3", script)
    assert len(json.loads(capsys.readouterr().out.splitlines()[-1])["returns"]) == 3
    if "video" in flags:
        assert video_frames(run / "videos/step-128.mp4").std() > 5


def test_dm_control_is_flattened_and_its_reset_is_no_transition():
    with make_envs("WalkerStand-v1", 2, 0, actions="continuous", max_episode_steps=3) as envs:
        steps = [envs.step(np.zeros((2, 6))) for _ in range(6)]
    assert (steps[0].obs.shape, steps[0].obs.dtype) == ((2, 1 + 14 + 9), np.float32)
    assert [step.truncated.all() for step in steps] == [False, False, True] * 2
    assert not any(step.terminated.any() for step in steps)
    assert np.array_equal(steps[1].next_obs, steps[2].obs)
    assert not np.array_equal(steps[2].next_obs, steps[3].obs)
    assert steps[5].episodes[0].score == pytest.approx(sum(step.rewards[0] for step in steps[3:]))


@pytest.mark.parametrize(
    ("env_id", "message"),
    [
        ("CartPole-v1", "continuous actions"),
        ("tiny_envs:UnboundedAim-v0 --action-limit None", "finite bounds.*--action-limit"),
        ("CarRacing-v3 --no-structured-obs", "not images"),
        ("CheetahRunn-v1", "Nearest: CheetahRun-v1"),
    ],
)
def test_a_wrong_kind_of_environment_is_refused(env_id, message):
    with pytest.raises(UsageError, match=message):
        train(f"--env-id {env_id} --total-timesteps 1", script=ddpg)


@each(ppo, ddpg)
def test_a_batch_that_cannot_fit_is_refused_with_one_that_does(script):
    flags = "--env-id Humanoid-v4 --hidden-sizes --num-envs 2 --total-timesteps 1e3"
    with pytest.raises(UsageError, match="It would fit with --batch-size") as refusal:
        train(f"{flags} --batch-size 1e9", script=script)
    remedy = str(refusal.value).rpartition("with ")[2]
    train(f"{flags} {remedy} --dry-run", script=script)
