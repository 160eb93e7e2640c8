"""SBEED's formulas by hand and against numerical derivatives, and whole runs with known answers."""

import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import checkpoints, column, evaluate, parse, summary, train, train_until
from jax.flatten_util import ravel_pytree
from scipy import special, stats
from tiny_envs import Luck

import sbeed
from frugalrl import ArraySpec, Spec, UsageError, serialize
from replay import Replay, Sequences

SMALL = "--hidden-sizes 32 --learning-starts 256 --eval-episodes 8"
DISCRETE = Spec(ArraySpec((1,)), np.zeros((1, 1), np.float32), ArraySpec((), np.int32), 2, None)
CONTINUOUS = Spec(DISCRETE.obs, DISCRETE.first_obs, ArraySpec((1,)), 1, np.array([[-1.0], [1.0]]))
BATCH = Sequences(  # a whole one, one that ends in death, and one that a time limit cuts
    obs=np.array([[1, 2, 3], [2, 4, 4], [0, 1, 1]], np.float32)[..., None],
    actions=np.array([[0, 1], [1, 1], [0, 0]], np.int32),
    rewards=np.array([[1, 2], [3, 0], [1, 0]], np.float32),
    mask=np.array([[True, True], [True, False], [True, False]]),
    terminated=np.array([False, True, False]),
    weights=np.ones(3, np.float32),
    indices=np.arange(3),
)


def linear(weights, biases):
    layer = {"kernel": jnp.array(weights, float), "bias": jnp.array(biases, float)}
    return {"params": {"Dense_0": layer}}


def reading_raw(model):
    """With statistics that leave an observation as it is."""
    return model.replace(obs_moments=sbeed.RunningMeanStd(jnp.zeros(1), jnp.ones(1), jnp.ones(())))


def test_the_rewards_scale_leaves_out_the_padding():
    args = sbeed.Args(hidden_sizes=(), n_step=2, batch_size=3, updates_per_call=1)
    state, _ = sbeed.update(args, sbeed.init_state(args, DISCRETE), BATCH, 0.0)
    assert state.model.reward_scale == pytest.approx(math.sqrt((1 + 4 + 9 + 1) / 4))


def test_the_loss_by_hand():
    flags = dict(gamma=0.5, entropy_lambda=2.0, eta=0.25, n_step=2, value_scale=10.0)
    args = sbeed.Args(hidden_sizes=(), **flags)
    model = reading_raw(sbeed.init_state(args, DISCRETE).model)
    params = (
        linear([[0, 0]], [0, math.log(3)]),  # the chances are 1/4 and 3/4
        linear([[0.1]], [0]),  # the value is the observation
        linear([[0], [1], [2], [10], [20]], [0]),  # the observation, then both actions one-hot
    )
    rare, likely = 2 * math.log(4), 2 * math.log(4 / 3)
    deltas = np.array([1 + rare + (2 + likely) / 2 + 3 / 4, 3 + likely, 1 + rare + 1 / 2])
    bellman_error = np.mean((deltas - [1, 2, 0]) ** 2)
    dual_loss = np.mean((deltas - [1 + 1 + 20, 2 + 2, 0 + 1]) ** 2)

    _, metrics = sbeed.sbeed_loss(params, args, model, BATCH)
    assert metrics["losses/bellman_error"] == pytest.approx(bellman_error, rel=1e-5)
    assert metrics["losses/dual_loss"] == pytest.approx(dual_loss, rel=1e-5)
    assert metrics["losses/objective"] == pytest.approx(bellman_error - dual_loss / 4, rel=1e-5)


def test_the_lagged_policy_prices_each_step_by_its_log_ratio():
    flags = dict(gamma=0.5, entropy_lambda=1e-9, kl_weight=2.0, n_step=2)
    args = sbeed.Args(hidden_sizes=(), **flags)
    model = reading_raw(sbeed.init_state(args, DISCRETE).model)
    params = linear([[0, 0]], [0, math.log(3)]), linear([[0]], [0]), linear([[0]] * 5, [0])
    even = linear([[0, 0]], [0, 0])
    rare, likely = -2 * math.log(1 / 2), -2 * math.log(3 / 2)
    deltas = np.array([1 + rare + (2 + likely) / 2, 3 + likely, 1 + rare])
    _, metrics = sbeed.sbeed_loss(params, args, model, BATCH, even)
    assert metrics["losses/bellman_error"] == pytest.approx(np.mean(deltas**2), rel=1e-5)


def test_the_lagged_policy_follows_by_its_rate():
    flags = dict(kl_weight=1.0, lag_rate=0.25, policy_lr=0.1, batch_size=3, updates_per_call=1)
    args = sbeed.Args(hidden_sizes=(), n_step=2, **flags)
    state, _ = sbeed.update(args, sbeed.init_state(args, DISCRETE), BATCH, 0.0)
    moved, lagged = (ravel_pytree(x)[0] for x in (state.model.params, state.lagged_params))
    np.testing.assert_allclose(np.abs(moved), 0.1, rtol=1e-4)  # Adam's first step, from 0
    np.testing.assert_allclose(lagged, moved / 4, rtol=1e-5)


def test_the_gradients_are_those_of_the_saddle_point():
    args = sbeed.Args(
        hidden_sizes=(3,), n_step=2, gamma=0.9, eta=0.7, value_scale=2.0, entropy_lambda=0.1
    )
    rng = np.random.default_rng(0)
    batch = BATCH._replace(actions=rng.uniform(-1, 1, (3, 2, 1)).astype(np.float32))
    state = sbeed.init_state(args, CONTINUOUS)
    shapes = state.model.params, state.value_params, state.dual_params
    params = jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape), shapes)
    grads, _ = jax.jit(jax.grad(sbeed.sbeed_loss, has_aux=True), static_argnums=1)(
        params, args, reading_raw(state.model), batch
    )

    def mlp(params, x):
        first, last = params["params"].values()
        return np.maximum(x @ first["kernel"] + first["bias"], 0) @ last["kernel"] + last["bias"]

    def value(params, step):
        return 2 * mlp(params, batch.obs[:, step])[:, 0]

    def errors(policy_params, value_params, dual_params):
        """Of the value and of rho, which stays where it is as the value moves."""
        peak, spread = np.moveaxis(mlp(policy_params, batch.obs[:, :2]), 2, 0)
        peak, std = np.tanh(peak), 0.1 * 30 ** special.expit(spread + 1)
        cut = stats.truncnorm((-1 - peak) / std, (1 - peak) / std, peak, std)
        soft = (batch.rewards - 0.1 * cut.logpdf(batch.actions[..., 0])) * batch.mask
        deltas = soft @ [1, 0.9] + np.array([0.81, 0, 0.9]) * value(value_params, 2)
        inputs = np.hstack([batch.obs[:, 0], batch.actions[..., 0] * batch.mask])
        rho = value(params[1], 0) + mlp(dual_params, inputs)[:, 0]
        return np.mean((deltas - value(value_params, 0)) ** 2), np.mean((deltas - rho) ** 2)

    for network, weights in enumerate([(1, -0.7), (1, -0.7), (0, 1)]):
        slopes = []
        for leaf in jax.tree.leaves(params[network]):
            for place in np.ndindex(leaf.shape):
                ends = []
                for shift in (1e-6, -2e-6):
                    moved = jax.tree.map(np.copy, params)
                    twins = zip(jax.tree.leaves(params), jax.tree.leaves(moved), strict=True)
                    next(copy for own, copy in twins if own is leaf)[place] += shift
                    ends.append(np.dot(weights, errors(*moved)))
                slopes.append((ends[0] - ends[1]) / 3e-6)
        assert np.abs(slopes).max() > 0.01
        np.testing.assert_allclose(ravel_pytree(grads[network])[0], slopes, rtol=1e-3, atol=1e-4)


def test_samples_follow_the_densities():
    shares = np.linspace(0.005, 0.995, 100, dtype=np.float32)[:, None]
    actions = sbeed.TruncatedGaussian(jnp.full((1, 1), 0.8), jnp.full((1, 1), 0.5)).sample(shares)
    np.testing.assert_allclose(actions, stats.truncnorm.ppf(shares, -3.6, 0.4, 0.8, 0.5), atol=1e-4)
    choices = sbeed.Categorical(jnp.log(jnp.array([[0.2, 0.5, 0.3]]))).sample(shares)
    assert np.bincount(choices).tolist() == [20, 50, 30]


@pytest.mark.slow
def test_eta_1_finds_the_soft_optimal_values_and_eta_0_is_biased():
    exact = np.zeros(2)
    for _ in range(200):
        q = Luck.REWARDS + 0.8 * (exact[0] + Luck.CHANCES * (exact[1] - exact[0]))
        exact = special.logsumexp(q, axis=1)  # lambda is 1

    def learn(eta):
        flags = (
            f"--env-id tiny_envs:Luck-v0 {SMALL} --gamma 0.8 --entropy-lambda 1 --n-step 1 "
            "--value-scale 1 --policy-lr 1e-3 --value-lr 6e-3 --batch-size 256 "
            f"--total-timesteps 2e4 --buffer-size 2e4 --eval-episodes 0 --eta {eta} "
            "--no-normalize-rewards"  # so that lambda is in the task's units
        )
        args, obs = parse(flags, sbeed), np.array([[0], [1]], np.float32)
        saved = checkpoints(train(flags, f"eta-{eta}", sbeed))[0].path / "state.npz"
        state = serialize.load_tree(saved, sbeed.init_state(args, DISCRETE))
        policy = special.softmax(state.model.distribution(obs).logits, axis=1)
        return np.array(sbeed.values(args, state.model, state.value_params, obs)), policy

    values, policy = learn(eta=1)
    assert values == pytest.approx(exact, rel=0.05)
    assert policy == pytest.approx(special.softmax(q, axis=1), abs=0.04)
    values, _ = learn(eta=0)
    assert values[0] > 1.1 * exact[0]  # the variance of the next value draws the two together
    assert np.ptp(values) < 0.75 * np.ptp(exact)


def test_learns_to_aim_within_uneven_bounds_and_plays_again(capsys):
    more = "--total-timesteps 8000 --value-scale 1 --policy-lr 0.01 --entropy-lambda 0.1"
    run = train(f"--env-id tiny_envs:Aim-v0 {SMALL} {more}", script=sbeed)
    assert np.mean(column(run, "charts/episodic_return")[:128]) < -0.7
    evaluate(f"--evaluate {run} --eval-episodes 20", sbeed)
    played = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert played["mean"] > -0.05  # the middle scores -0.3


def test_a_stopped_run_equals_one_never_stopped_and_a_seed_matters():
    flags = f"--env-id tiny_envs:Bandit-v0 {SMALL} --hidden-sizes 4 --total-timesteps 1024"
    ended = summary(train(flags, script=sbeed).rename("straight"))
    assert ended["updates"] == (1024 - 256) / 16
    for step in (64, 400, 700):
        train_until(step, flags, script=sbeed)
    assert summary(train(flags, script=sbeed))["state_digest"] == ended["state_digest"]
    other = train(f"{flags} --seed 2", "other", sbeed)
    assert summary(other)["state_digest"] != ended["state_digest"]


def test_blank_sequences_have_the_shapes_and_types_of_real_ones():
    replay, obs = Replay(4, (3,), action_shape=(2,), action_dtype=np.float32), np.zeros((1, 3))
    replay.add(obs, np.zeros((1, 2)), [0], obs, [False], [False])
    blank, real = replay.blank_sequences(5, 7), replay.sample_sequences(5, 7)
    assert [(x.shape, x.dtype) for x in blank] == [(x.shape, x.dtype) for x in real]


def test_unbounded_actions_are_refused_without_a_limit():
    flags = "--env-id tiny_envs:UnboundedAim-v0 --action-limit None --total-timesteps 1"
    with pytest.raises(UsageError, match="finite bounds"):
        train(flags, script=sbeed)
