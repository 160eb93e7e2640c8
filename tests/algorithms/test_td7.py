"""TD7's formulas and its order of copies by hand, and whole runs with known answers."""

import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import column, evaluate, parse, rows, summary, train
from test_actor_critic_maths import BATCH, ONES, RAW, SPEC

import td7
from replay import Replay

ARGS = td7.Args(width=2, batch_size=2, updates_per_call=1, **RAW)
SMALL = "--width 16 --batch-size 32 --learning-starts 200 --learning-rate 3e-3"


def network(*layers):
    dense = [{"kernel": jnp.array(w, float), "bias": jnp.array(b, float)} for w, b in layers]
    return {"params": {f"Dense_{index}": layer for index, layer in enumerate(dense)}}


def encoder(slope):
    """For positive inputs zs is N(obs, 1), and zsa is (slope * action, 0) for a positive one."""
    same = (np.eye(2), [0, 0])
    zsa = network(([[0, 0], [0, 0], [1, 0]], [0, 0]), same, (slope * np.eye(2), [0, 0]))
    return {"zs": network(([[1, 0]], [0, 1]), same, same), "zsa": zsa}


def critics(*gains):
    """Each is its gain times zsa[0] + zs[0]."""
    layers = []
    for gain in gains:
        layers += [
            (np.ones((2, 2)), [0, 0]),
            ([[0], [0], [1], [0], [1], [0]] * np.eye(1, 2), [0, 0]),
        ]
        layers += [(np.eye(2), [0, 0]), ([[gain], [0]], [0])]
    return network(*layers)


def actor(action):
    zeros = [(np.zeros((inputs, 2)), [0, 0]) for inputs in (1, 4, 2)]
    return network(*zeros, (np.zeros((2, 1)), [math.atanh(action)]))


@pytest.fixture(scope="module")
def state():
    return td7.init_state(ARGS, SPEC).replace(
        params={"actor": actor(0.5), "encoder": encoder(2)},
        target_params={"actor": actor(0.25), "encoder": encoder(4)},
        encoder_params=encoder(6),
        q_params=critics(1, 3),
        target_q_params=critics(6, 3),
    )


def test_embeddings_have_a_mean_size_of_1():
    assert td7.normalize(jnp.array([[1.0, -3], [0, 0]])).tolist() == [[0.5, -1.5], [0, 0]]


def test_the_encoder_predicts_its_own_next_embedding_and_does_not_move_it(state):
    batch = BATCH._replace(actions=0.5 * ONES)
    loss_and_grads = jax.jit(jax.value_and_grad(td7.encoder_loss))
    loss, grads = loss_and_grads(state.encoder_params, state, batch)
    assert loss == pytest.approx(((3 - 4 / 3) ** 2 + (0 - 2 / 3) ** 2) / 2)
    assert not any(map(np.any, jax.tree.leaves(grads["zs"])))  # this zsa ignores the first zs


@pytest.mark.parametrize(
    ("noise", "value_range", "value"),
    [
        (1, (-99, 99), 3 * (4 * 0.45 + 4 / 3)),  # the second critic is the lower
        (10, (-99, 99), 3 * (4 * 0.75 + 4 / 3)),  # the noise is clipped to 0.5
        (1, (-99, 5), 5),
        (1, (20, 99), 20),
        (1, (0, 0), 0),  # as at the start
    ],
)
def test_targets_come_from_the_target_networks_and_are_clipped(state, noise, value_range, value):
    state = state.replace(value_range=jnp.array(value_range, float))
    assert td7.td_targets(ARGS, state, BATCH, noise * ONES) == pytest.approx([1 + value / 2, 2])


def test_the_critics_read_the_fixed_encoder_and_the_actor_follows_their_mean(state):
    batch = BATCH._replace(actions=0.5 * ONES)  # so the critics say 2 and 6
    targets, paper = jnp.array([2.5, 6]), parse("--preset paper", td7)
    loss, _ = td7.critic_loss(state.q_params, ARGS, state, batch, targets)
    assert loss == pytest.approx(((0.5**2 + 3.5**2) / 2 + 0.5 * (4**2 + 0) / 2) / 2)
    loss, _ = td7.critic_loss(state.q_params, paper, state, batch, targets)  # with no weights
    assert loss == pytest.approx((0.5**2 / 2 + (3.5 - 0.5) + (4 - 0.5) + 0) / 2)
    loss, grads = jax.jit(jax.value_and_grad(td7.actor_loss))(state.params["actor"], state, batch)
    assert loss == pytest.approx(-4)
    assert grads["params"]["Dense_3"]["bias"] == pytest.approx(-2 * 2 * (1 - 0.5**2))  # by zsa


def test_an_update_gives_priorities_and_widens_the_range_only_for_the_next_copy(state):
    batch = BATCH._replace(actions=0.5 * ONES, rewards=np.float32([-3, 4]))
    new, priorities, _ = td7.update(ARGS, state.replace(q_params=critics(1.8, 2.2)), batch)
    assert priorities == pytest.approx([4.4 + 3, 1])
    assert (new.seen_range.tolist(), new.value_range.tolist()) == ([-3, 4], [0, 0])
    np.testing.assert_equal(*jax.device_get((new.params["encoder"], state.params["encoder"])))
    assert td7.update_targets(new).value_range.tolist() == [-3, 4]


def test_the_targets_encoder_is_one_copy_behind(state):
    new, old = jax.device_get((td7.update_targets(state), state))
    np.testing.assert_equal(new.target_params, {"actor": actor(0.5), "encoder": encoder(2)})
    np.testing.assert_equal(new.params, {"actor": actor(0.5), "encoder": encoder(6)})
    np.testing.assert_equal(new.target_q_params, old.q_params)


def test_a_policy_is_kept_if_its_worst_episode_is_the_best_yet():
    args, trials = td7.Args(long_trials_start=100, trial_episodes=3), td7.Trials()

    def play(score, updates):
        trials.updates_earned += 1
        return trials.add(args, score, updates), trials.updates_due

    assert [play(score, 0) for score in (5, 4, 10)] == [(True, 1), (False, 2), (True, 3)]
    # The record is now 9. A trial ends at its first episode below that.
    assert [play(score, 100) for score in (20, 8)] == [(False, 3), (False, 5)]
    assert [play(score, 100) for score in (9.5, 30, 12)] == [(False, 5), (False, 5), (True, 8)]
    assert trials.record == 9.5


def test_new_transitions_get_the_highest_priority_that_is_held():
    replay, obs = Replay(4, (1,), alpha=0.5), np.zeros((2, 1))
    replay.add(obs, [0, 0], [0, 0], obs, [True] * 2, [False] * 2)
    replay.update_priorities([0], [100])
    replay.update_priorities([0, 1], [4, 9])
    replay.reset_max_priority()
    replay.add(obs, [0, 0], [0, 0], obs, [True] * 2, [False] * 2)
    assert replay._tree.get(np.arange(4)) == pytest.approx([2, 3, 3, 3])


def test_values_outgrow_their_range_until_they_are_right(monkeypatch):
    betas, batches = set(), Replay.batches
    monkeypatch.setattr(
        Replay, "batches", lambda *a, beta: betas.add(beta) or batches(*a, beta=beta)
    )
    flags = "--gamma 0.8 --target-network-frequency 40 --total-timesteps 1400 --log-interval 100"
    flags += " --eval-episodes 0"
    run = train(f"--env-id tiny_envs:ContinuousConst-v0 {SMALL} {flags}", script=td7)
    assert column(run, "losses/qf1_values")[-1] == pytest.approx(5, rel=0.03)
    assert summary(run)["updates"] == 1190  # the last episode's would change nothing that is kept
    assert betas == {1}  # so the weights undo the priorities in full


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--no-keep-policy"])
def test_learns_to_aim(flags, capsys):
    flags += " --total-timesteps 1200 --eval-interval 200 --eval-episodes 20"
    run = train(f"--env-id tiny_envs:Aim-v0 {SMALL} {flags}", script=td7)
    assert rows(run, "eval/episodic_return")[0]["eval/episodic_return"] < -0.15
    evaluate(f"--evaluate {run} --eval-episodes 20", td7)
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["mean"] > -0.05
