"""Rainbow's formulas by hand, and whole runs with known answers."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import column, parse, train

import frugalrl
import rainbow_atari as rainbow
from frugalrl import ArraySpec, Spec
from replay import Batch

QUICK = (
    "--num-envs 8 --hidden-size 32 --batch-size 32 --learning-starts 200 --train-frequency 2 "
    "--target-network-frequency 64 --learning-rate 2e-3 --exploration-steps 1000"
)
BATCH = Batch(
    obs=None,
    actions=np.array([0, 1]),
    rewards=np.float32([1, 2]),
    discounts=np.float32([0.5, 0]),
    next_obs=None,
    weights=np.ones(2),
    indices=np.arange(2),
)
NEXT_QUANTILES = jnp.array([[[4.0, 8], [0, 12]]] * 2)  # [batch, quantiles, actions]


def test_the_quantile_loss():
    levels, errors = jnp.array([[0.25, 0.9]]), jnp.array([[[1.0, -5], [4, -0.5]]])
    by_hand = (0.25 * 0.25 + 0.75 * 4) / 2 + (0.9 * 3 + 0.1 * 0.0625) / 2
    losses = rainbow.quantile_losses(rainbow.Args(huber_kappa=2), levels, errors)
    assert losses == pytest.approx([by_hand])


def test_the_plain_target_takes_all_quantiles_of_the_chosen_action():
    args, next_q = rainbow.Args(munchausen=False), jnp.array([[1.0, 0]] * 2)
    targets = rainbow.td_targets(args, BATCH, next_q, next_q, NEXT_QUANTILES)
    assert targets.tolist() == [[3, 1], [2, 2]]


def test_munchausens_target():
    args, quarters = rainbow.Args(munchausen_tau=0.5), [0, 0.5 * math.log(3)]  # 1/4 and 3/4
    q, next_q = jnp.array([quarters, [9, 0]]), jnp.array([quarters] * 2)
    entropy = 0.25 * math.log(4) + 0.75 * math.log(4 / 3)
    first = 1 + 0.9 * 0.5 * math.log(1 / 4) + 0.5 * (np.array([7, 9]) + 0.5 * entropy)
    targets = rainbow.td_targets(args, BATCH, q, next_q, NEXT_QUANTILES)
    np.testing.assert_allclose(targets, [first, [2 - 0.9] * 2], rtol=1e-6)  # the second is clipped


def test_an_illegal_action_adds_nothing_to_munchausens_target():
    q = jnp.array([[0, rainbow.ILLEGAL_Q], [rainbow.ILLEGAL_Q, 0]])
    assert rainbow.td_targets(rainbow.Args(), BATCH, q, q, NEXT_QUANTILES).tolist() == [
        [3, 1],
        [2, 2],
    ]


def test_a_noisy_layer(monkeypatch):
    layer, x = rainbow.NoisyDense(1, std=0.5), jnp.array([[1.0, 2, 0, 0]])
    params = layer.init(jax.random.key(0), x)["params"]
    assert np.unique(params["kernel_std"]) == np.unique(params["bias_std"]) == 0.25
    variables = {"params": params | {"kernel": jnp.ones((4, 1))}}
    assert layer.apply(variables, x) == 3

    monkeypatch.setattr(jax.random, "normal", lambda *_: jnp.array([[4.0, -9, 1, 1, -16]]))
    noisy = layer.apply(variables, x, rngs={"noise": jax.random.key(0)})
    assert noisy == 3 + 0.25 * -4 * (1 * 2 + 2 * -3) + 0.25 * -4


@pytest.mark.parametrize("frequency", [1, 5])
def test_acting_keeps_its_noise_between_draws_but_not_its_random_actions(frequency):
    args = rainbow.Args(
        mlp_sizes=(), hidden_size=8, noisy_std=5, noise_frequency=frequency, normalize_obs=False
    )
    obs = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)
    spec = Spec(ArraySpec((4,)), obs[:1], ArraySpec((), int), num_actions=9, action_bounds=None)
    state = jax.jit(lambda: rainbow.init_state(args, spec))()

    def steps_with_new_actions(epsilon):
        actions = [rainbow.explore(state.model, obs, state.key, epsilon, n) for n in range(16)]
        return [step for step in range(1, 16) if any(actions[step] != actions[step - 1])]

    assert steps_with_new_actions(epsilon=0.0) == list(range(frequency, 16, frequency))
    assert steps_with_new_actions(epsilon=1.0) == list(range(1, 16))


def test_the_spectral_norm_and_its_gradient_are_those_of_the_svd():
    kernel = np.random.default_rng(0).normal(size=(3, 3, 8, 8)).astype(np.float32)
    left, values, right = np.linalg.svd(kernel.reshape(-1, 8))
    value, grad = jax.jit(jax.value_and_grad(rainbow.largest_singular_value))(kernel)
    assert value == pytest.approx(values[0], rel=1e-4)
    np.testing.assert_allclose(grad.reshape(-1, 8), np.outer(left[:, 0], right[0]), atol=0.01)


def test_shifts_reach_each_offset_and_repeat_the_edges():
    pictures = np.tile(np.arange(25.0).reshape(1, 5, 5, 1), (200, 1, 1, 1))
    shifted = np.asarray(rainbow.shift_at_random(jax.random.key(0), pictures, 1))
    assert set(shifted[:, 2, 2, 0]) == {6, 7, 8, 11, 12, 13, 16, 17, 18}
    assert set(shifted[:, 0, 0, 0]) == {0, 1, 5, 6}


def test_the_default_network_has_the_size_of_beyond_the_rainbows():
    args = parse(script=rainbow)
    with rainbow.make_envs(args, num_envs=1, seed=0) as envs:
        spec = envs.describe()
    params = jax.eval_shape(lambda: rainbow.init_state(args, spec)).model.params["params"]
    assert sum(name.startswith("Conv") for name in params) == 15
    assert params["NoisyDense_0"]["kernel"].shape == (6 * 6 * 64, 512)


def test_the_learned_quantiles_are_those_of_the_returns():
    flags = (
        f"--env-id tiny_envs:Dice-v0 {QUICK} --no-munchausen --n-step 1 --gamma 1 --noisy-std 0 "
        "--mlp-sizes 16 --hidden-size 16 --priority-alpha 0 --huber-kappa 0.01 "
        "--batch-size 64 --train-frequency 4 --total-timesteps 3000 --eval-episodes 0"
    )
    model = frugalrl.load(train(flags, script=rainbow)).model
    first_obs, levels = np.float32([[1, 0]]), np.float32([[0.125, 0.375, 0.625, 0.875]])
    quantiles = np.mean(jax.jit(type(model).quantiles)(model, first_obs, levels)[0], axis=1)
    np.testing.assert_allclose(quantiles, [0, 1, 2, 3], atol=0.3)


PLAIN_CONVOLUTIONS = (
    "--no-impala --conv-channels 8 --conv-kernels 4 --conv-strides 4 --no-munchausen "
    "--double-q --layer-norm --normalize-pixels --max-shift 1"
)


@pytest.mark.slow
def test_learns_where_the_bar_is_from_pixels():
    flags = f"{QUICK} {PLAIN_CONVOLUTIONS} --num-quantiles 2 --total-timesteps 400"
    more = "--eval-episodes 50 --eval-e 0"
    run = train(f"--env-id tiny_envs:GreyScreen-v0 {flags} {more}", script=rainbow)
    assert np.mean(column(run, "charts/episodic_return")[:100]) < 0.7  # chance scores 0.5
    assert column(run, "eval/episodic_return")[-1] == 1


@pytest.mark.slow
@pytest.mark.parametrize("flags", [PLAIN_CONVOLUTIONS, "--conv-channels 8"])
def test_learns_catch_from_pixels(flags):
    flags += " --total-timesteps 3e3 --num-quantiles 4 --gamma 0.9 --eval-episodes 50 --eval-e 0"
    run = train(f"--env-id tiny_envs:Catch-v0 {QUICK} {flags}", script=rainbow)
    assert np.mean(column(run, "charts/episodic_return")[:50]) < 0
    assert column(run, "eval/episodic_return")[-1] > 0.9
