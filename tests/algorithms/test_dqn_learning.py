"""Whole runs of the script, on tasks with known answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import CATCH, TINY, column, rows, spy_on_update, summary, train
from jax.flatten_util import ravel_pytree

import dqn_atari
from replay import Replay

QUICK = (
    "--learning-rate 2e-3 --train-frequency 2 --target-network-frequency 50 --batch-size 32 "
    "--gamma 0.99 --end-e 0.005"
)
PRIORITIZED = f"{CATCH} --prioritized-replay --total-timesteps 400 --train-frequency 8"


@pytest.mark.parametrize(
    ("flags", "value"),
    [
        ("--env-id tiny_envs:Rich-v0 --n-step 5", 50),
        ("--env-id tiny_envs:Rich-v0 --n-step 1 --clip-rewards always", 10),
    ],
)
def test_a_time_limit_is_not_death(flags, value):
    more = "--learning-rate 1e-2 --target-network-frequency 24 --total-timesteps 1600"
    more += " --no-normalize-obs"  # a constant would read as 0, and only a bias would learn
    run = train(f"{flags} {TINY} {QUICK} {more} --gamma 0.9 --log-interval 200")
    assert column(run, "losses/q_values")[-1] == pytest.approx(value, rel=0.03)


@pytest.mark.slow
def test_learns_catch_from_pixels():
    more = "--total-timesteps 3e3 --exploration-steps 1500 --eval-episodes 50"
    run = train(f"{CATCH} {QUICK} {more}")
    assert np.mean(column(run, "charts/episodic_return")[:50]) < 0
    assert column(run, "eval/episodic_return")[-1] > 0.9


def test_learns_where_the_bar_is_with_the_options_that_are_off_by_default():
    run = train(
        f"{CATCH} {QUICK} --env-id tiny_envs:GreyScreen-v0 --total-timesteps 400 "
        "--prioritized-replay --double-q --no-dueling --activation elu --n-step 1 "
        "--updates-per-call 2 --bfloat16 --eval-episodes 50"
    )
    assert np.mean(column(run, "charts/episodic_return")[:100]) < 0.7  # chance scores 0.5
    assert column(run, "eval/episodic_return")[-1] > 0.9


def test_self_imitation_alone_learns_where_the_bar_is(monkeypatch):
    monkeypatch.setattr(dqn_atari.optax, "huber_loss", jnp.zeros_like)
    run = train(
        f"{CATCH} {QUICK} --env-id tiny_envs:GreyScreen-v0 --total-timesteps 400 --loss huber "
        "--imitation-coef 1 --updates-per-call 2 --eval-episodes 50"
    )
    assert column(run, "eval/episodic_return")[-1] > 0.9  # chance scores 0.5


@pytest.mark.parametrize(("num_envs", "per_call"), [(1, 1), (3, 3), (8, 1)])
def test_schedules_count_steps_whatever_the_number_of_environments(num_envs, per_call, monkeypatch):
    moves, update_target = [], dqn_atari.update_target
    monkeypatch.setattr(
        dqn_atari, "update_target", lambda *a: moves.append(a[2]) or update_target(*a)
    )
    run = train(
        f"--env-id tiny_envs:Const-v0 {TINY} --mlp-sizes --num-envs {num_envs} "
        "--total-timesteps 720 --learning-starts 240 --train-frequency 4 "
        "--target-network-frequency 50 "
        f"--log-interval 20 --eval-interval 180 --updates-per-call {per_call}"
    )
    assert summary(run)["updates"] == 120
    assert moves == [1] * len(range(250, 721, 50))
    for name, period in [("charts/SPS", 20), ("eval/episodic_return", 180)]:
        late = np.array([row["global_step"] for row in rows(run, name)]) - range(
            period, 721, period
        )
        assert ((late >= 0) & (late < num_envs)).all()


@pytest.mark.parametrize("num_envs", [1, 8])
def test_a_target_that_moves_at_every_step_goes_as_far_as_single_moves(num_envs, monkeypatch):
    """From 0 towards weights that stay at 1, 200 moves end at 1 - 0.995 ** 200."""
    targets, init_state, update_target = [], dqn_atari.init_state, dqn_atari.update_target

    def far_apart(args, spec):
        state = init_state(args, spec)
        model = state.model.replace(params=jax.tree.map(jnp.ones_like, state.model.params))
        return state.replace(model=model, target_params=jax.tree.map(jnp.zeros_like, model.params))

    def watched(*given):
        state = update_target(*given)
        targets.append(np.array(ravel_pytree(state.target_params)[0]))
        return state

    monkeypatch.setattr(dqn_atari, "init_state", far_apart)
    monkeypatch.setattr(dqn_atari, "update_target", watched)
    train(
        f"--env-id tiny_envs:Const-v0 {TINY} --num-envs {num_envs} --total-timesteps 264 "
        "--target-network-frequency 1 --tau 0.005 --learning-rate 1e-12 --eval-interval 0 "
        "--mlp-sizes"
    )
    np.testing.assert_allclose(targets[-1], 0.63304, rtol=1e-4)


def test_no_batch_joins_two_episodes_and_every_episode_is_logged(monkeypatch):
    batches = []
    spy_on_update(monkeypatch, lambda batch, _: batches.append(batch))
    run = train(
        f"--env-id tiny_envs:Counter-v0 {TINY} --num-envs 4 --total-timesteps 600 --n-step 2 "
        "--learning-starts 0 --buffer-size 50 --mlp-sizes --eval-episodes 0 --train-frequency 8"
    )
    assert column(run, "charts/episodic_length") == [3] * 200
    assert len(batches) == 75
    for batch in batches:
        assert np.array_equal(batch.obs[:, :2], batch.next_obs[:, :2])
        assert np.array_equal(batch.next_obs[:, 2] - batch.obs[:, 2], np.ceil(batch.rewards))
        assert np.array_equal(batch.discounts == 0, batch.next_obs[:, 2] == 3)


def test_each_batch_gets_its_own_errors_as_priorities(monkeypatch):
    computed, stored, store = [], [], Replay.update_priorities

    def watched_update(batch, result):
        assert batch.obs.dtype == np.uint8  # frames reach the device as they are
        computed.append((batch.indices.tolist(), result[1].tolist()))

    def watched_store(replay, indices, priorities):
        stored.append((indices.tolist(), priorities.tolist()))
        store(replay, indices, priorities)

    spy_on_update(monkeypatch, watched_update)
    monkeypatch.setattr(Replay, "update_priorities", watched_store)
    train(f"{PRIORITIZED} --eval-interval 0")
    assert len(computed) == 25
    assert stored == computed[:-1]  # the run ends before the last ones are needed


def test_a_seed_fixes_the_run_and_bookkeeping_does_not_change_it():
    def digest(name, flags):
        run = train(f"{PRIORITIZED} {flags}", name)
        return summary(run)["state_digest"]

    first = digest("first", "--seed 1")
    assert first == digest("again", "--seed 1 --eval-interval 150 --no-compress-replay")
    assert first != digest("other", "--seed 2")


def test_logged_returns_are_whole_raw_games_though_learning_sees_signs(monkeypatch):
    rewards, add = [], Replay.add_steps
    monkeypatch.setattr(Replay, "add_steps", lambda *a: rewards.extend(a[1].rewards) or add(*a))
    run = train(
        "--env-id SpaceInvadersNoFrameskip-v4 --preset laptop --num-envs 2 --end-e 1 "
        "--total-timesteps 3000 --eval-interval 0 --conv-channels 1 1 --hidden-sizes 4 "
        "--frame-size 8"
    )
    returns = column(run, "charts/episodic_return")
    assert len(rewards) == 3000
    assert set(rewards) == {0, 1}
    assert len(returns) >= 3
    assert all(score > 0 and score % 5 == 0 for score in returns)
    assert min(column(run, "charts/episodic_length")) > 250  # longer than a life
