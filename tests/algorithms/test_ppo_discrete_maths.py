"""The formulas of ppo.py against values worked out by hand."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from helpers import parse
from made_to_order import make

import ppo

LOG_2, LOG_3 = math.log(2), math.log(3)


def with_outputs(logits, flags="", action_space=None, value=0.0):
    """Args, and a model that gives these logits and this value everywhere."""
    args = parse(f"--mlp-sizes {flags}", ppo)
    action_space = action_space or spaces.Discrete(len(logits))

    def info(_):
        return {"action_mask": [1] * len(logits)}

    with make(action_space=action_space, info=info, actions="choices", structured=True) as envs:
        model = ppo.init_state(args, envs.describe()).model
    layers = {
        name: {"kernel": np.zeros((3, len(bias)), np.float32), "bias": np.float32(bias)}
        for name, bias in {"Dense_0": logits, "Dense_1": [value]}.items()
    }
    return args, model.replace(params={"params": layers})


def seeing(masks):
    """The observations, the carry and the starts."""
    rows = len(masks)
    obs = {"observation": np.zeros((rows, 3), np.float32), "action_mask": np.array(masks, bool)}
    return obs, np.zeros((rows, 2, 0), np.float32), np.zeros(rows, bool)


def samples_of(masks, actions, old_chances, advantages, returns):
    obs, carry, starts = seeing(masks)
    zeros = np.zeros(len(masks))
    steps = ppo.Transition(obs, starts, carry, np.array(actions), np.log(old_chances), *[zeros] * 3)
    return ppo.Samples(steps, np.float32(advantages), np.float32(returns))


@pytest.mark.parametrize(("flags", "value_loss"), [("", 1.25), ("--clip-vloss", 2.21)])
def test_the_loss_and_the_masked_entropy(flags, value_loss):
    """The chances are 1/4 and 3/4 in the first row. In the second, 1/2 and 1/2."""
    args, model = with_outputs([0, LOG_3, 0], f"--no-norm-adv --ent-coef 0.01 {flags}", value=1.0)
    samples = samples_of([[1, 1, 0], [1, 0, 1]], [[1], [2]], [0.5, 0.25], [2, -1], [3, 0])
    loss, metrics = ppo.ppo_loss(model.params, args, model, samples, 0.5)
    policy_loss = -(1.2 * 2 + 2 * -1) / 2  # only the ratio that gains is clipped
    entropy = (2 * LOG_2 - 0.75 * LOG_3 + LOG_2) / 2
    assert metrics["losses/policy_loss"] == pytest.approx(policy_loss)
    assert metrics["losses/value_loss"] == pytest.approx(value_loss)  # clipped: (2.8 ** 2 + 1) / 4
    assert metrics["losses/entropy"] == pytest.approx(entropy)
    assert metrics["losses/approx_kl"] == pytest.approx((1.5 - LOG_3) / 2, rel=1e-5)
    assert loss == pytest.approx(policy_loss + 0.5 * value_loss - 0.01 * entropy, rel=1e-5)


@pytest.mark.parametrize(("progress", "ent_coef"), [(0, 0.1), (0.5, 0.025), (1, 0)])
def test_the_entropy_bonus_is_annealed(progress, ent_coef):
    args, model = with_outputs([0, 0, 0], "--anneal-entropy --ent-coef 0.1 --vf-coef 0")
    samples = samples_of([[1, 1, 0]], [[1]], [0.5], [0], [0])
    loss, _ = ppo.ppo_loss(model.params, args, model, samples, progress)
    assert loss == pytest.approx(-ent_coef * LOG_2)


@pytest.mark.parametrize("head", ["softmax", "mellowmax"])
def test_an_illegal_action_gets_no_gradient(head):
    args, model = with_outputs([0, 1, 500], f"--head {head}")
    samples = samples_of([[1, 1, 0]], [[1]], [0.7], [1], [0])
    gradients = jax.jit(jax.grad(ppo.ppo_loss, has_aux=True), static_argnums=1)
    grads, _ = gradients(model.params, args, model, samples, 0.0)
    assert np.sign(grads["params"]["Dense_0"]["bias"]).tolist() == [1, -1, 0]


def test_choices_of_unlike_sizes_are_independent():
    _, model = with_outputs([0, LOG_3, 0, 0, LOG_2], action_space=spaces.MultiDiscrete([2, 3]))
    log_probs, _, _ = model.outputs(*seeing([[1, 1, 1, 0, 1]]))
    np.testing.assert_allclose(np.exp(log_probs[0]), [[1 / 4, 3 / 4, 0], [1 / 3, 0, 2 / 3]], 1e-6)
    assert ppo.log_prob_of(np.array([[1, 2]]), log_probs) == pytest.approx(-LOG_2)


def test_mellowmax():
    """For q of 0 and log 3, mellowmax is log 2, and 3 ** beta * log 1.5 must equal log 2."""
    beta = math.log(LOG_2 / math.log(1.5)) / LOG_3
    found = ppo.mellowmax_beta(jnp.array([[0, LOG_3, 9]]), jnp.array([[True, True, False]]))
    assert found.item() == pytest.approx(beta, abs=1e-5)
    _, model = with_outputs([0, LOG_3, 9], "--head mellowmax")
    chances = np.exp(model.outputs(*seeing([[1, 1, 0]]))[0][0, 0])
    assert chances @ [0, LOG_3, 9] == pytest.approx(LOG_2, abs=1e-5)


def test_advantages_end_at_death_and_bootstrap_at_a_time_limit_and_at_the_end():
    """Three environments: one goes on, one dies in the first step, and one is cut off there."""
    rollout = ppo.Transition(*[None] * 8)._replace(
        starts=jnp.array([[0, 0, 0], [0, 1, 1]], bool),
        values=jnp.array([[1.0] * 3, [2] * 3]),
        end_values=jnp.array([[99.0, 0, 6], [8, 8, 8]]),
    )
    found = ppo.gae(parse("--gamma 0.5 --gae-lambda 0.5", ppo), rollout, jnp.ones((2, 3)))
    assert found.tolist() == [[1 + 0.25 * 3, 0, 3], [3, 3, 3]]


def test_pixel_statistics_are_those_of_all_rows():
    rows = np.random.default_rng(0).normal(3, 2, (10, 2)).astype(np.float32)
    moments = ppo.PixelStatistics({"x": rows[:1]}, {"x": np.zeros((1, 2))}, jnp.zeros(()))
    moments = moments.including({"x": rows[:3]}).including({"x": rows[3:]})
    np.testing.assert_allclose(moments.mean["x"][0], rows.mean(axis=0), 1e-5)
    np.testing.assert_allclose(moments.var["x"][0], rows.var(axis=0), 1e-5)


def test_self_imitation_counts_only_returns_above_the_value():
    """The value is 1. The second return is below it, and the third did not beat its own value."""
    args, model = with_outputs([0, LOG_3], "--imitation-coef 2 --imitation-vf-coef 0.1", value=1.0)
    samples = samples_of([[1, 1]] * 3, [[0], [1], [1]], [1] * 3, [1, 1, 0], [4, 0, 5])
    loss, grads = jax.value_and_grad(ppo.imitation_loss)(model.params, args, model, samples, None)
    assert loss == pytest.approx(2 * (3 * 2 * LOG_2 + 0.1 * 3**2 / 2) / 3)
    np.testing.assert_allclose(grads["params"]["Dense_0"]["bias"], [-1.5, 1.5], 1e-6)
    np.testing.assert_allclose(grads["params"]["Dense_1"]["bias"], [-0.2], 1e-6)


def test_steps_are_imitated_in_proportion_to_their_gain():
    past = samples_of([[1]] * 4, [[0], [1], [2], [3]], [1] * 4, [1, -5, 0, 3], [0] * 4)
    past = jax.tree.map(jnp.asarray, past)
    drawn = ppo.draw_to_imitate(parse("--imitation-batch-size 4000", ppo), past, jax.random.key(0))
    shares = np.bincount(drawn.steps.actions[:, 0]) / 4000
    assert shares[1:3].tolist() == [0, 0]
    assert shares[3] == pytest.approx(0.75, abs=0.03)


def test_a_past_return_crosses_rollouts_but_no_episodes_end():
    """The episode has rewards of 1, 2 and 4. The next has 8, and is then worth 16."""
    flags = "--imitation-coef 1 --imitation-steps 3 --num-envs 1 --num-steps 2 --num-minibatches 1"
    args = parse(f"{flags} --gamma 0.5 --gae-lambda 0.3", ppo)
    with make(actions="choices") as envs:
        history = ppo.empty_history(args, envs.describe())
    for starts, rewards, end_values in [([1, 0], [1, 2], [9, 9]), ([0, 1], [4, 8], [0, 16])]:
        rollout = jax.tree.map(lambda x: x[:2], history.steps)._replace(
            starts=np.array(starts, bool)[:, None],
            rewards=np.float32(rewards)[:, None],
            values=np.ones((2, 1), np.float32),
            end_values=np.float32(end_values)[:, None],
        )
        history, past = ppo.remember(args, history, rollout)
    assert past.steps.rewards.tolist() == [8, 2, 4]  # the newest step took the oldest one's row
    assert past.returns.tolist() == [16, 4, 4]
    assert past.advantages.tolist() == [15, 3, 3]
