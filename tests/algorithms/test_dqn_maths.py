"""The script's own functions against values worked out by hand."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import parse

import a3c_pseudocount
import dqn_atari as dqn
from frugalrl import ArraySpec, Inputs, Spec
from frugalrl.envs.observations import spec_by_shape
from replay import Batch, Replay

# No hidden layer: with one-hot states, the kernel is the Q table.
TABLE = "--mlp-sizes --no-dueling --no-normalize-obs"
SMALL = (
    "--mlp-sizes 8 --conv-channels 2 --conv-kernels 4 --conv-strides 4 --hidden-sizes 8 "
    "--batch-size 4"
)
STATES = np.eye(2, dtype=np.float32)
BATCH = Batch(
    obs=STATES[[0, 0]],
    actions=np.array([0, 1]),
    rewards=np.array([1.0, 1.5]),
    discounts=np.array([0.5, 0.0]),
    next_obs=STATES[[1, 1]],
    weights=np.array([1.0, 0.5]),
    indices=np.array([0, 1]),
)


def dense(kernel):
    return {"kernel": jnp.array(kernel, float), "bias": jnp.zeros(len(kernel[0]))}


def spec_of(obs, num_actions):
    action = ArraySpec((), np.int32)
    return Spec(spec_by_shape(obs, "auto", structured=False), obs[:1], action, num_actions, None)


def table_state(args):
    state = dqn.init_state(args, spec_of(STATES, 2))
    return state.replace(
        model=state.model.replace(params={"params": {"Dense_0": dense([[1, 2], [5, 3]])}}),
        target_params={"params": {"Dense_0": dense([[0, 0], [4, 8]])}},
    )


def kernel(params):
    return np.array(params["params"]["Dense_0"]["kernel"])


@pytest.mark.parametrize(
    ("flags", "errors", "loss"),
    [
        # Q is 1 and 2. The targets are 1 + 0.5 * 8 (or 4, the online network's choice) and 1.5.
        ("--loss mse", [4, 0.5], (16 + 0.5 * 0.25) / 2),
        ("--loss huber", [4, 0.5], (3.5 + 0.5 * 0.125) / 2),
        ("--loss mse --double-q", [2, 0.5], (4 + 0.5 * 0.25) / 2),
    ],
)
def test_loss_and_td_errors(flags, errors, loss):
    args = parse(f"{TABLE} {flags}")
    _, td_errors, metrics = dqn.update(args, table_state(args), BATCH)
    assert td_errors.tolist() == errors
    assert metrics == {"losses/td_loss": loss, "losses/q_values": 1.5, "charts/reward_scale": 1}


@pytest.mark.parametrize(("norm", "shrink"), [(0, 1), (1, (2 * (4**2 + 0.25**2)) ** -0.5)])
def test_first_update_moves_only_the_values_acted_on(norm, shrink):
    args = parse(f"{TABLE} --loss mse --learning-rate 0.1 --max-grad-norm {norm}")
    state, *_ = dqn.update(args, table_state(args), BATCH)
    gradient = np.array([[-4, 0.25], [0, 0]]) * shrink
    assert kernel(state.opt_state[1][0].mu) == pytest.approx(0.1 * gradient)
    assert kernel(state.model.params) == pytest.approx(np.array([[1.1, 1.9], [5, 3]]), abs=1e-5)
    assert kernel(state.target_params).tolist() == [[0, 0], [4, 8]]


@pytest.mark.parametrize("unit", [1, 10])
def test_self_imitation_and_its_gradient_by_hand(unit):
    args = parse(f"{TABLE} --imitation-temperature 0.5 --imitation-vf-coef 0.1")
    # The policy is 1/4, 3/4 and 0. The returns beat both Q-values, only the taken one, or neither.
    best = 1 + 0.5 * np.log(3)
    all_q = jnp.tile(jnp.array([1, best, -jnp.inf]), (4, 1))
    returns = unit * np.array([best + 2, 1.5, 0.5, -np.inf])
    batch = SimpleNamespace(actions=np.zeros(4, int), returns=returns)

    def losses(all_q):
        return dqn.imitation_losses(args, SimpleNamespace(reward_unit=unit), unit * all_q, batch)

    first = 2 * 0.5 * np.log(4) + 0.1 * (best + 1) ** 2 / 2
    assert losses(all_q).tolist() == pytest.approx([first, 0.1 * 0.5**2 / 2, 0, 0], rel=1e-5)
    gradient = [[-2 * 0.75 - 0.1 * (best + 1), 2 * 0.75, 0], [-0.05, 0, 0], [0, 0, 0], [0, 0, 0]]
    assert jax.grad(lambda q: losses(q).sum())(all_q) == pytest.approx(np.array(gradient), rel=1e-5)


def test_two_updates_in_a_call_are_those_of_two_calls():
    args, second = parse(f"{TABLE} --learning-rate 0.1"), BATCH._replace(rewards=-BATCH.rewards)
    state, first_errors, _ = dqn.update(args, table_state(args), BATCH)
    state, second_errors, _ = dqn.update(args, state, second)
    args = parse(f"{TABLE} --learning-rate 0.1 --updates-per-call 2")
    both = jax.tree.map(lambda *parts: np.concatenate(parts), BATCH, second)
    together, errors, _ = dqn.update(args, table_state(args), both)
    assert errors.tolist() == pytest.approx([*first_errors.tolist(), *second_errors.tolist()])
    assert kernel(together.model.params) == pytest.approx(kernel(state.model.params))


def lowered_text(obs, per_call):
    args, spec = parse(f"{SMALL} --updates-per-call {per_call}"), spec_of(obs, 2)
    state = jax.eval_shape(lambda: dqn.init_state(args, spec))
    return dqn.update.lower(args, state, dqn.make_replay(args, spec).example_batch()).as_text()


def test_on_vectors_64_updates_in_a_call_make_a_program_as_small_as_2_do():
    few, many = lowered_text(STATES, 2), lowered_text(STATES, 64)
    assert "stablehlo.while" in many
    assert len(many) == pytest.approx(len(few), rel=0.05)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU is slow at them there")
def test_on_a_cpu_flaxs_convolutions_stay_out_of_a_scan(monkeypatch):
    monkeypatch.setattr("frugalrl.Conv", dqn.nn.Conv)
    text = lowered_text(np.zeros((1, 8, 8), np.uint8), 64)
    assert "stablehlo.convolution" in text
    assert "stablehlo.while" not in text


@pytest.mark.parametrize(("shape", "count"), [((3,), 64), ((8, 8), 3)], ids=["vectors", "pictures"])
def test_many_updates_in_a_call_are_those_of_single_calls(shape, count):
    rng, rows = np.random.default_rng(0), 4 * count
    obs, next_obs = rng.random((2, rows, *shape), np.float32)
    rewards, discounts, weights = rng.random((3, rows), np.float32)
    whole = Batch(
        obs, rng.integers(2, size=rows), rewards, discounts, next_obs, weights, np.arange(rows)
    )
    args = parse(SMALL)
    first = jax.jit(lambda: dqn.init_state(args, spec_of(obs, 2)))()

    state, errors, losses = first, [], []
    for at in range(0, rows, 4):
        state, new_errors, metrics = dqn.update(
            args, state, Batch(*(x[at : at + 4] for x in whole))
        )
        errors.extend(new_errors.tolist())
        losses.append(float(metrics["losses/td_loss"]))

    args = parse(f"{SMALL} --updates-per-call {count}")
    together, all_errors, metrics = dqn.update(args, first, whole)
    np.testing.assert_allclose(all_errors, errors, atol=1e-6)
    assert metrics["losses/td_loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-6), together, state)


@pytest.mark.parametrize("script", [dqn, a3c_pseudocount])
def test_bfloat16_is_for_the_hidden_layers_alone(script):
    args, obs = parse("--bfloat16", script), np.zeros((1, 4, 84, 84), np.uint8)
    model = jax.eval_shape(lambda: script.init_state(args, spec_of(obs, 6))).model
    traced = jax.make_jaxpr(model.network.apply)(model.params, model.layout.inputs(obs))
    products = ("conv_general_dilated", "custom_vjp_call", "dot_general")  # the second is a Conv
    layers = [e for e in traced.eqns if e.primitive.name in products]
    types = [str(layer.invars[0].aval.dtype) for layer in layers]
    assert types == ["bfloat16"] * (len(args.conv_channels) + 1) + ["float32"] * 2
    assert {str(x.dtype) for x in [*jax.tree.leaves(model), *traced.out_avals]} == {"float32"}


@pytest.mark.parametrize(("tau", "moved"), [(1, [[1, 2], [5, 3]]), (0.5, [[0.5, 1], [4.5, 5.5]])])
def test_target_moves_by_tau(tau, moved):
    args = parse(f"{TABLE} --tau {tau}")
    assert kernel(dqn.update_target(args, table_state(args), 1).target_params).tolist() == moved


def test_dueling_adds_centred_advantages_to_the_value():
    params = {"params": {"Dense_0": dense([[1, 3], [0, 8]]), "Dense_1": dense([[10], [20]])}}
    q = dqn.QNetwork(parse("--mlp-sizes"), 2).apply(params, Inputs([], [], STATES))
    assert q.tolist() == [[9, 11], [16, 24]]


def test_pixels_are_standardised_floored_and_clipped():
    replay = Replay(2, (1, 3), np.uint8, seed=0)
    frames = np.array([[[0, 51, 51]], [[255, 51, 51]]], np.uint8)
    replay.add(frames, [0, 0], [0, 0], frames, [True, True], [False, False])
    args = parse("--conv-channels --conv-kernels --conv-strides --hidden-sizes --no-dueling")
    model = dqn.fit_pixel_statistics(args, dqn.init_state(args, spec_of(frames, 3)).model, replay)
    identity = model.replace(params={"params": {"Dense_0": dense(np.eye(3))}})
    seen = identity.q_values(np.array([[[255, 68, 255]]], np.uint8))[0]
    assert seen.tolist() == pytest.approx([1, 17 / 255 / 0.05, 5], rel=0.05)


def test_pixels_that_seldom_change_are_dimmed():
    # A ball's pixel, a slow one, one that changes only between episodes, and the background.
    obs = np.array([[[0, 0, 0, 51]], [[255, 255, 255, 51]]], np.uint8)
    next_obs = np.array([[[255, 51, 0, 51]], [[0, 204, 255, 51]]], np.uint8)
    args = parse("--conv-channels --conv-kernels --conv-strides --dim-still-pixels --n-step 2")
    model = dqn.init_state(args, spec_of(obs, 3)).model
    batch = BATCH._replace(obs=obs, next_obs=next_obs)
    step = jax.jit(lambda _, model: dqn.dim_still_pixels(args, model, batch))
    assert step(0, model).pixel_mean.ravel() == pytest.approx([0.0005, 0.0005, 0.0005, 0.0002])

    model = jax.lax.fori_loop(0, 20_000, step, model)
    assert model.pixel_mean.ravel() == pytest.approx([0.5, 0.5, 0.5, 0.2], rel=1e-3)
    # The first three have a standard deviation of 0.5. The slow one's weight is 4 * 0.02 / 0.25.
    assert model.pixel_scale.ravel() == pytest.approx([2, 0.32 * 2, 0.05 * 2, 20], rel=1e-2)


@pytest.mark.parametrize("shape", [(6, 7), (6, 7, 3), (4, 6, 7), (4, 6, 7, 3)])
def test_every_picture_layout_keeps_its_pixels_in_place(shape):
    obs = np.zeros((1, *shape))
    np.moveaxis(obs, [shape.index(6) + 1, shape.index(7) + 1], [0, 1])[2, 5] = 1
    (x,) = spec_of(obs, 2).layout.inputs(jnp.array(obs)).pictures
    assert x.shape[:3] == (1, 6, 7)
    assert x[0, 2, 5].sum() == obs.sum()


def test_policy_explores_with_chance_epsilon_and_anew_each_step():
    model, obs, key = table_state(parse(TABLE)).model, STATES[[0] * 4000], jax.random.key(0)
    actions = partial(dqn.explore, model, obs, key)
    assert actions(0.0, 0).mean() == 1
    assert actions(0.5, 0).mean() == pytest.approx(0.75, abs=0.02)
    assert (actions(1.0, 1) != actions(1.0, 2)).any()


@pytest.mark.parametrize("flags", ["--exploration-steps 100", "--exploration-fraction 0.1"])
def test_epsilon_falls_in_a_line(flags):
    args = parse(f"--total-timesteps 1000 --end-e 0.2 {flags}")
    assert [dqn.epsilon_at(args, t) for t in (0, 50, 100, 900)] == pytest.approx([1, 0.6, 0.2, 0.2])


@pytest.mark.parametrize("env_id", ["BreakoutNoFrameskip-v4", "tiny_envs:Catch-v0"])
def test_cleanrl_preset_has_cleanrls_settings_and_network(env_id):
    args = parse(f"--preset cleanrl --env-id {env_id}")
    expected = dict(
        total_timesteps=10**7, learning_rate=1e-4, num_envs=1, buffer_size=10**6, gamma=0.99, tau=1,
        target_network_frequency=1000, batch_size=32, start_e=1, end_e=0.01, train_frequency=4,
        exploration_fraction=0.1, learning_starts=80_000, n_step=1, loss="mse", adam_eps=1e-8,
        max_grad_norm=0, double_q=False, prioritized_replay=False, normalize_pixels=False,
        activation="relu", episodic_life=True, anneal_steps=0, max_hold=1, clip_rewards="always",
        normalize_obs=False, normalize_rewards=False,
    )  # fmt: skip
    assert {name: getattr(args, name) for name in expected} == expected
    spec = spec_of(np.zeros((1, 4, 84, 84), np.uint8), 6)
    state = jax.eval_shape(lambda: dqn.init_state(args, spec))
    layers = [8 * 8 * 4 * 32 + 32, 4 * 4 * 32 * 64 + 64, 3 * 3 * 64 * 64 + 64, 3137 * 512, 513 * 6]
    assert sum(leaf.size for leaf in jax.tree.leaves(state.model.params)) == sum(layers)
    assert state.model.obs_moments is state.model.reward_scale is None
