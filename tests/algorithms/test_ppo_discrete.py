"""Whole runs of ppo.py, on tasks with known answers."""

import json

import numpy as np
import pytest
from helpers import (
    column,
    evaluate,
    parse,
    spy_on_update,
    train,
    train_until,
    video_frames,
)
from trained import run_of

import ppo
import ppo_continuous
from frugalrl import UsageError
from frugalrl.init_from import init_from

SMALL = (
    "--mlp-sizes 16 --memory-size 16 --hidden-sizes 16 --conv-channels 4 --conv-kernels 8 "
    "--conv-strides 8 --num-envs 8 --num-steps 16 --num-minibatches 2 --learning-rate 1e-2 "
    "--update-epochs 4"
)


def score(run):
    return column(run, "eval/episodic_return")[-1]


@pytest.mark.parametrize(
    ("env", "more"), [("Masked", "--head mellowmax --recurrent"), ("TwoChoices", "")]
)
def test_learns_with_no_illegal_action(env, more):
    flags = f"--env-id user_envs:{env} {SMALL} --gamma 0 --total-timesteps 4096 {more}"
    train_until(1000, flags, script=ppo)
    assert score(train(flags, script=ppo)) >= 9


def test_self_imitation_alone_learns_with_no_illegal_action(monkeypatch):
    monkeypatch.setattr(ppo, "ppo_loss", lambda *_: (0.0, {}))
    imitation = "--imitation-coef 1 --imitation-steps 64 --imitation-vf-coef 1"
    flags = f"--env-id user_envs:Masked {SMALL} --gamma 0 --total-timesteps 4096 {imitation}"
    assert score(train(flags, script=ppo)) > 7.5  # chance has 5, and the best policy 10


def test_init_from_leaves_the_history_behind():
    """Its rewards would come without their actions, as only floats are taken."""
    flags = f"--env-id user_envs:Masked {SMALL} --imitation-coef 1 --imitation-steps 16"
    source = train(f"{flags} --total-timesteps 128 --eval-episodes 0", script=ppo)
    args = parse(flags, ppo)
    with ppo.make_envs(args, num_envs=1, seed=1, structured=True) as envs:
        new = ppo.init_state(args, envs.describe())
    started = init_from(str(source), new).state
    assert started.return_moments.count == 128
    assert not started.history.steps.rewards.any()


@pytest.mark.slow
def test_memory_recalls_a_cue_from_an_earlier_rollout_in_training_evaluations_and_videos(capsys):
    flags = f"--env-id user_envs:Recall {SMALL} --num-steps 6 --total-timesteps 6720"
    run = train(f"{flags} --recurrent --capture-video", script=ppo)
    assert np.mean(column(run, "charts/episodic_return")[-200:]) > 0.95  # chance has 0.5
    assert len(video_frames(next(run.glob("videos/*.mp4")))) == 4
    evaluate(f"--evaluate {run} --eval-episodes 200", ppo)  # several in each environment
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["mean"] > 0.95


def test_ratios_start_at_1_with_images_and_masks(monkeypatch):
    """With one minibatch, the update's metrics are those of the first."""
    seen = []
    spy_on_update(monkeypatch, lambda batch, result: seen.append((batch, result[1])), ppo)
    flags = f"--env-id user_envs:MaskedPicture {SMALL} --update-epochs 1 --num-minibatches 1"
    train(f"{flags} --total-timesteps 256 --eval-episodes 0", script=ppo)
    for batch, metrics in seen:
        assert batch.obs["camera"].dtype == np.uint8
        assert abs(metrics["losses/old_approx_kl"]) < 1e-6 > metrics["losses/approx_kl"]
    assert batch.starts[1:].any()
    assert not batch.carry[0].any()


def test_ratios_start_at_1_with_a_memory_from_an_earlier_rollout():
    """That run has one minibatch too, and rollouts of 8 steps in episodes of 10."""
    run = run_of("ppo")
    for name in ("losses/old_approx_kl", "losses/approx_kl"):
        assert column(run, name) == pytest.approx([0] * 7, abs=1e-6)


def test_a_time_limit_is_not_death(monkeypatch):
    values = []
    spy_on_update(monkeypatch, lambda batch, _: values.append(batch.values.mean()), ppo)
    flags = "--env-id tiny_envs:Const-v0 --gamma 0.9 --no-normalize-rewards --total-timesteps 6400"
    train(f"{SMALL} {flags} --learning-rate 0.05", script=ppo)
    assert values[-1] == pytest.approx(10, rel=0.03)


def test_atari_has_defaults_of_its_own_under_the_presets_and_the_flags():
    def settings(flags):
        args = parse(flags, ppo)
        return args.total_timesteps, args.num_envs, args.clip_coef, args.clip_rewards

    assert settings("") == (500_000, 16, 0.2, False)
    assert settings("--preset cleanrl") == (500_000, 4, 0.2, False)
    assert settings("--env-id ALE/Pong-v5") == (10_000_000, 16, 0.1, True)
    assert settings("--env_id=Pong-v5 --preset cleanrl") == (10_000_000, 8, 0.1, True)
    assert settings("--env-id Pong-v5 --preset laptop --no-clip-rewards") == (5e5, 16, 0.2, False)


def test_each_ppo_names_the_other_and_sizes_must_divide():
    with pytest.raises(UsageError, match=r"ppo_continuous\.py takes these"):
        train("--env-id Pendulum-v1", script=ppo)
    with pytest.raises(UsageError, match=r" ppo\.py takes these"):
        train("--env-id CartPole-v1", script=ppo_continuous)
    with pytest.raises(UsageError, match="--num-minibatches 4 does not divide --num-envs 6"):
        parse("--num-envs 6 --num-minibatches 4 --recurrent", ppo)
    with pytest.raises(UsageError, match="--imitation-steps must hold a rollout"):
        parse("--imitation-coef 1 --imitation-steps 127", ppo)
