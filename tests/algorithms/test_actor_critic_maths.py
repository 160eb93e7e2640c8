"""The formulas of DDPG, TD3 and SAC against values worked out by hand."""

import dataclasses
import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import parse

import ddpg
import sac
import td3
from frugalrl import ArraySpec, Spec
from replay import Batch

ONES = np.ones((2, 1), np.float32)
SPEC = Spec(ArraySpec((1,)), ONES[:1], ArraySpec((1,)), 1, np.array([[-1.0], [1.0]]))
RAW = dict(normalize_obs=False, normalize_rewards=False)
BATCH = Batch(
    obs=ONES,
    actions=np.array([[0.5], [-0.5]], np.float32),
    rewards=np.array([1, 2], np.float32),
    discounts=np.array([0.5, 0], np.float32),
    next_obs=2 * ONES,
    weights=np.array([1, 0.5], np.float32),
    indices=np.arange(2),
)


def linear(*layers):
    """Parameters of networks with no hidden layer, from (weights, biases)."""
    dense = [{"kernel": jnp.array(w, float), "bias": jnp.array(b, float)} for w, b in layers]
    return {"params": {f"Dense_{index}": layer for index, layer in enumerate(dense)}}


def by_hand(script, flags=""):
    """Critics are obs + 2 * action and 4 * action; their targets are 10 times as much.

    The actor gives 0.5, its target -0.5. SAC's has the mean 0 and the log deviation -1.5.
    """
    args = script.Args(hidden_sizes=(), batch_size=2, **RAW, **dict(flags))
    state = script.init_state(args, SPEC)
    critics = linear(([[1], [2]], [0]), ([[0], [4]], [0]))
    critics = linear(([[1], [2]], [0])) if script is ddpg else critics
    state = state.replace(q_params=critics, target_q_params=jax.tree.map(lambda x: 10 * x, critics))
    if script is sac:
        return args, state.replace(model=state.model.replace(params=linear(([[0, 0]], [0, 0]))))
    actor, target = (linear(([[0]], [math.atanh(action)])) for action in (0.5, -0.5))
    return args, state.replace(model=state.model.replace(params=actor), target_params=target)


def test_ddpg():
    args, state = by_hand(ddpg)
    targets = ddpg.td_targets(args, state, BATCH)
    assert targets == pytest.approx([1 + 0.5 * 10 * (2 - 1), 2])
    loss, _ = ddpg.critic_loss(state.q_params, state, BATCH, targets)
    assert loss == pytest.approx(((2 - 6) ** 2 + 0.5 * (0 - 2) ** 2) / 2)
    assert ddpg.actor_loss(state.model.params, args, state, BATCH) == pytest.approx(-2)


@pytest.mark.parametrize(
    ("noise", "settings", "value"),
    [
        (1, {}, 40 * -0.3),  # the second critic is the lower
        (10, {}, 0),  # the noise is clipped to 0.5
        (10, {"noise_clip": 5.0, "policy_noise": 1.0}, 40),  # and the action to 1
    ],
)
def test_td3_targets(noise, settings, value):
    targets = td3.td_targets(*by_hand(td3, settings), BATCH, noise * ONES)
    assert targets == pytest.approx([1 + 0.5 * value, 2], abs=1e-4)


@pytest.mark.parametrize("script", [td3, sac])
def test_both_critics_learn_from_the_same_target(script):
    _, state = by_hand(script)
    loss, q = script.critic_loss(state.q_params, state, BATCH, jnp.array([3.0, 1]))
    assert q.tolist() == [[2, 0], [2, -2]]
    assert loss == pytest.approx((1 + 1 + 0.5 * (1 + 9)) / 2)


def test_td3_actor_follows_the_first_critic():
    args, state = by_hand(td3)
    batch = BATCH._replace(obs=5 * ONES)
    assert td3.actor_loss(state.model.params, args, state, batch) == pytest.approx(-6)


def test_sac():
    args, state = by_hand(sac, {"alpha": 0.5})
    noise = math.atanh(0.5) * math.exp(1.5)  # so that the action is 0.5
    log_prob = -(noise**2) / 2 - math.log(2 * math.pi) / 2 + 1.5 - math.log(1 - 0.5**2)
    targets = sac.td_targets(args, state, BATCH, noise * ONES)
    assert targets == pytest.approx([1 + 0.5 * (min(30, 20) - 0.5 * log_prob), 2], rel=1e-5)
    batch = BATCH._replace(obs=0 * ONES)
    loss, entropy = sac.actor_loss(state.model.params, args, state, batch, noise * ONES)
    assert (loss, entropy) == pytest.approx((0.5 * log_prob - min(1, 2), -log_prob), rel=1e-5)
    assert sac.alpha_loss(jnp.log(0.5), 3, -1) == pytest.approx(2)
    assert np.isfinite(state.model.sample(ONES, 1000 * ONES)[1]).all()  # where tanh is exactly 1


def test_sac_over_three_steps_pays_for_entropy_only_after_the_last():
    args, state = by_hand(sac, {"alpha": 0.5, "gamma": 0.5, "n_step": 3, "updates_per_call": 1})
    replay = sac.make_replay(args, SPEC)
    for obs, reward in [(-1, 1), (0, 4), (1, 16)]:
        replay.add([[obs]], [[0.0]], [reward], [[obs + 1]], [False], [False])
    noise = math.atanh(0.5) * math.exp(1.5)  # so that the action is 0.5
    log_prob = -(noise**2) / 2 - math.log(2 * math.pi) / 2 + 1.5 - math.log(1 - 0.5**2)
    last_value = min(30, 20) - 0.5 * log_prob
    expected = [1 + 2 + 4 + last_value / 8, 4 + 8 + last_value / 4, 16 + last_value / 2]

    targets = {}
    for batch in replay.batches(10):
        found = sac.td_targets(args, state, batch, noise * ONES)
        targets.update(zip(batch.indices.tolist(), found.tolist(), strict=True))
    assert targets == pytest.approx(dict(enumerate(expected)), rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "change"),
    [({"target_entropy": -5.0}, -1e-3), ({"target_entropy": 0.69}, 1e-3), ({"autotune": False}, 0)],
)
def test_sac_temperature_moves_towards_the_target_entropy(settings, change):
    args, state = by_hand(sac, settings)
    after = sac.update_actor(args, BATCH, jnp.array([[1.0], [-1]]), state)
    assert after.log_alpha - state.log_alpha == pytest.approx(change, abs=1e-6)


@pytest.mark.parametrize("script", [ddpg, td3, sac])
def test_one_call_equals_its_updates_one_by_one_and_the_actor_is_delayed(script):
    args, state = by_hand(script, {"tau": 0.25, "updates_per_call": 1})
    batches = [BATCH._replace(rewards=BATCH.rewards * k) for k in (1, -3, 5)]
    states, errors = [state], []
    for batch in batches:
        given = jax.tree.map(jnp.copy, states[-1])  # the update takes its memory
        new, error, _ = script.update(args, given, batch)
        states, errors = [*states, new], [*errors, *error]
    biases = [state.model.params["params"]["Dense_0"]["bias"][0] for state in states]
    assert biases[0] < biases[1] == biases[2] < biases[3]  # larger actions are worth more
    moved, online = (
        p["params"]["Dense_0"]["kernel"] for p in (states[1].target_q_params, states[1].q_params)
    )
    assert moved == pytest.approx(0.25 * online + 0.75 * np.array([[10], [20]]))

    joined = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
    together, all_errors, _ = script.update(
        dataclasses.replace(args, updates_per_call=3), state, joined
    )
    np.testing.assert_allclose(all_errors, errors, rtol=1e-5)
    jax.tree.map(np.testing.assert_allclose, together.q_params, states[-1].q_params)


@pytest.mark.parametrize(("kind", "correlation"), [("gaussian", 0), ("ou", 0.85)])
def test_ddpg_noise(kind, correlation):
    args = parse(f"--preset cleanrl --num-envs 16 --learning-starts 0 --noise {kind}", ddpg)
    model = SimpleNamespace(actions=lambda obs: 0.0)
    with ddpg.make_envs(args, num_envs=16, seed=1) as envs:
        actor = ddpg.init_actor(args, envs)
        noise = np.array([ddpg.collect(args, envs, model, actor, 0).actions for _ in range(400)])
    assert noise.mean() == pytest.approx(0, abs=0.01)
    assert noise.std() == pytest.approx(0.1 / math.sqrt(1 - correlation**2), rel=0.05)
    in_time = np.corrcoef(noise[1:].ravel(), noise[:-1].ravel())[0, 1]
    assert in_time == pytest.approx(correlation, abs=0.02)
    assert np.corrcoef(noise.reshape(-1, 6).T) == pytest.approx(np.eye(6), abs=0.1)
